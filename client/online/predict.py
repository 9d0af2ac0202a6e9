"""`shoal predict`: a gateway without HTTP, which sends images to workers over the bus."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from shoal.actors.coordinator.messages.jobs import MAX_INPUTS
from shoal.actors.inference.formats import InputFile
from shoal.actors.serving.api import Reply
from shoal.actors.serving.messages import MAX_IMAGE_BYTES, TimedResult
from shoal.client.errors import ShoalError, UsageError, public_errors, require_whole
from shoal.client.inputs.arguments import Inputs
from shoal.client.inputs.content import ContentReader
from shoal.client.inputs.filters import EXCLUDED
from shoal.client.inputs.listing import Listing
from shoal.client.options import Model, Options, PathLike
from shoal.client.outputs.pictures import PictureDestination, model_key_of
from shoal.client.results.rows import to_row
from shoal.vision.images.inputs import BadImage
from shoal.vision.images.picture_files import NameTaken, name_taken, with_mark, write_picture
from shoal.vision.kinds.base import Detection, Prediction
from shoal.vision.records import Result

from .session import GatewaySession

# Workers stay for this long after a `predict`, so that the next call finds them ready.
LEASE_S = 60.0
IN_FLIGHT, IN_FLIGHT_BYTES = 64, 128 << 20


@dataclass(frozen=True, slots=True)
class Predicted:
    """The result for one image that was answered online. Its fields are like those of a `Row`."""

    index: int
    # None for one that was given in memory.
    path: str | None
    status: Literal["ok", "error"]
    error: str | None
    label: str | None
    class_index: int | None
    score: float | None
    top: list[Prediction] | None
    # Of an image-to-image model: the file that was written; or without a folder, its content.
    output: str | None
    png: bytes | None
    compute_s: float
    embedding: list[float] | None = None
    # By name: the columns from `--keep`, and the kind's columns that are not fields here.
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    width: int | None = None
    height: int | None = None
    detections: list[Detection] | None = None
    value: Any = field(default=None, hash=False)
    frame: int | None = None
    time_s: float | None = None


@dataclass(frozen=True)
class PendingPrediction:
    file: InputFile
    size_bytes: int
    replies: Future[list[Reply]]


class Predictor:
    """A connection to one model's workers. Several threads may use it at once."""

    def __init__(self, session: GatewaySession, model: Model, options: Options) -> None:
        self._session, self._model_info = session, session.model_infos[0]
        self._model_key, self._overwrite = model_key_of(model), options.overwrite
        self._options = options
        self.kind = self._model_info.kind.name
        self.makes_pictures = self._model_info.kind.makes_pictures

    def predict(
        self,
        images: Inputs,
        output: PathLike | None = None,
        *,
        overwrite: bool = False,
        max_images: int | None = None,
    ) -> list[Predicted]:
        """Compute images, which may be given in any of the ways that `run` takes.

        Pictures go to the folder `output`. With `overwrite`, they may replace files there that this
        model did not make from them.
        """
        if max_images is not None:
            require_whole("max_images", max_images, 1, MAX_INPUTS)
        if output is not None and not self.makes_pictures:
            raise UsageError(f"-o is for pictures, and {self._model_info.name} makes none")
        destination = None
        if output is not None:
            destination = PictureDestination(
                output, False, self._model_key, overwrite or self._overwrite
            )
        listing = Listing(images, destination.own_files if destination else set(), self._options)
        inputs: Iterable[InputFile] = _listed(listing, destination)
        if destination or max_images:
            inputs = list(islice(inputs, max_images and max_images + 1))
            if max_images and len(inputs) > max_images:
                raise UsageError(
                    f"over {max_images:,} images are a job; use `shoal run` or `job submit`"
                )
        if destination:
            destination.require_free(inputs)
            destination.make()
        with public_errors(), closing(listing.reader):
            answered = enumerate(self._answered(inputs, listing.reader))
            return [
                self._result(index, sent, timed, destination) for index, (sent, timed) in answered
            ]

    def _answered(
        self, inputs: Iterable[InputFile], reader: ContentReader
    ) -> Iterator[tuple[PendingPrediction, TimedResult]]:
        flying: deque[PendingPrediction] = deque()
        try:
            for last in chain(inputs, [None]):
                flying += [self._send(last, reader)] if last else []
                while flying and (not last or _is_full(flying)):
                    yield flying[0], self._session.connection.finish(flying[0].replies)[0].timed
                    flying.popleft()
        finally:
            for sent in flying:
                sent.replies.cancel()

    def _send(self, file: InputFile, reader: ContentReader) -> PendingPrediction:
        try:
            content = _content(file, reader)
        except (BadImage, OSError) as error:
            refused: Future[list[Reply]] = Future()
            refused.set_result([Reply(TimedResult(Result(str(error))), "")])
            return PendingPrediction(file, 0, refused)
        asking = self._session.gateway.predict_by_name(self._model_info.name, content)
        return PendingPrediction(file, len(content), self._session.connection.start(asking))

    def _result(
        self,
        index: int,
        sent: PendingPrediction,
        timed: TimedResult,
        destination: PictureDestination | None,
    ) -> Predicted:
        result = timed.result
        png = result.files[0] if result.files else None
        if png and destination:
            path = f"{destination.prefix}{sent.file.target}"
            try:
                _write(path, png, sent.file)
            except NameTaken:
                result = Result(name_taken(path))
        folder = os.fsencode(destination.prefix) if destination else b""
        row = to_row(index, sent.file, result, self._model_info.kind, folder)
        return Predicted(
            index=index,
            path=row.path,
            status=row.status,
            error=row.error,
            label=row.label,
            class_index=row.class_index,
            score=row.score,
            top=row.top,
            output=row.output,
            png=None if destination else png,
            compute_s=timed.compute_s,
            embedding=row.embedding,
            extra=row.extra,
            width=row.width,
            height=row.height,
            detections=row.detections,
            value=row.value,
            frame=row.frame,
            time_s=row.time_s,
        )


def _listed(listing: Listing, destination: PictureDestination | None) -> Iterator[InputFile]:
    """With a destination, each image gets the name of its picture."""
    inputs = destination.name(listing.rooted()) if destination else listing.rooted()
    if not (first := next(inputs, None)):
        is_excluded = listing.skipped[EXCLUDED]
        raise ShoalError("--exclude leaves no image") if is_excluded else listing.emptiness()
    return (file for _, file in chain([first], inputs))


def _is_full(flying: deque[PendingPrediction]) -> bool:
    return (
        len(flying) >= IN_FLIGHT
        or sum(prediction.size_bytes for prediction in flying) >= IN_FLIGHT_BYTES
    )


def _content(file: InputFile, reader: ContentReader) -> bytes:
    content = reader.read(file, MAX_IMAGE_BYTES)
    if len(content) > MAX_IMAGE_BYTES:
        raise BadImage(f"the file is over {MAX_IMAGE_BYTES >> 20} MiB; a job takes larger ones")
    return content


def _write(path: str, png: bytes, file: InputFile) -> None:
    key = file.picture_key
    try:
        write_picture(Path(path), with_mark(png, key), key, file.overwrites)
    except OSError as error:
        raise ShoalError(f"cannot write {path}: {error.strerror}") from error
