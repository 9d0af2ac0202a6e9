"""The pipeline of a `PictureKind`: decode an image, have the kind transform it, and write a PNG."""

import errno
import os
import time
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from PIL import Image

from shoal.actors.inference.api.source_check import SourceGone
from shoal.actors.inference.formats import InferenceConfig, InputFile, InputPage
from shoal.vision.engines import Engine, Tensors
from shoal.vision.engines.batches import require_finite
from shoal.vision.images.inputs import BadImage, content_digest, error_result
from shoal.vision.images.picture_files import (
    NameTaken,
    mark_of,
    name_taken,
    with_mark,
    write_picture,
)
from shoal.vision.kinds.base import PictureKind
from shoal.vision.records import Result

from .batched import TIMEOUT_STEPS
from .whole_images import Decoded, WholeImagePipeline

# On photos, zlib's default takes several times as long, to save about a tenth.
PNG_LEVEL = 1
# Errors that one file's name causes. Any other would hit every picture, so the job waits or stops.
_FAULTS_OF_A_NAME = errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.EINVAL


class PicturePipeline(WholeImagePipeline[PictureKind[Any]]):
    def __init__(
        self, kind: PictureKind[Any], config: InferenceConfig, engine: Engine, threads: int
    ) -> None:
        super().__init__(kind, config, threads)
        self._engine = engine

    def warm_up(self) -> float:
        """Transform one small image.

        Returns how long a step may take, beyond the time for one image.
        """
        began = time.monotonic()
        self._kind.transform(Image.new("RGB", (64, 64)), self._run_model)
        return TIMEOUT_STEPS * (time.monotonic() - began)

    def run(self, page: InputPage) -> Iterator[list[Result]]:
        """Compute a job's inputs.

        Each picture is on disk before its result is given. Raises `SourceGone`.
        """
        for file, (result,) in zip(page.files, super().run(page), strict=True):
            yield [result if result.error else self._save(result, page, file)]

    def _run_model(self, inputs: Tensors) -> Tensors:
        return require_finite(self._engine.start([inputs])()[0])

    def _compute(self, kind: PictureKind[Any], decoded: Decoded, file: InputFile | None) -> Result:
        picture = decoded.picture
        limit, size_constraints = self._config.decoding.max_pixels, kind.model.size_constraints
        scale = (size_constraints and size_constraints.scale) or 1
        if picture.width * picture.height * scale**2 > limit:
            raise BadImage(
                f"the picture made would be over the limit of {limit / 1e6:g} MP; "
                "--max-megapixels raises it"
            )
        try:
            made = kind.transform(picture, self._run_model)
        except (RuntimeError, ValueError) as error:  # the warm-up ran, so the size is at fault
            cause = str(error).strip().rpartition("\n")[2]
            size = f"{picture.width} x {picture.height}"
            raise BadImage(f"the model fails on {size} pixels: {cause}") from None
        png = BytesIO()
        made.save(png, "PNG", compress_level=PNG_LEVEL)
        return Result(None, msgspec.msgpack.encode(kind.describe(made)), files=(png.getvalue(),))

    def _save(self, result: Result, page: InputPage, file: InputFile) -> Result:
        assert file.target
        target, content = file.target, with_mark(result.files[0], file.picture_key)
        folder = page.outbox or self._config.pictures
        try:
            if page.outbox:
                Path(os.fsdecode(page.in_outbox(target))).write_bytes(content)
            else:
                os.stat(folder)  # the client made it; if it is missing, this is another disk
                path = Path(os.fsdecode(folder), target)
                write_picture(path, content, file.picture_key, file.overwrites)
        except NameTaken:
            return Result(name_taken(target))
        except OSError as error:
            if error.errno in _FAULTS_OF_A_NAME:
                return error_result(BadImage(f"cannot write {target}: {error.strerror}"))
            raise SourceGone(folder, error.strerror or str(error), "write in") from error
        # The store lists each file's digest. In a folder, the mark is quickest to read.
        picture_id = content_digest(content) if page.outbox else mark_of(content)
        return replace(result, files=(), picture_id=picture_id)
