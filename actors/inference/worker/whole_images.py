"""The base of the pipelines that take one image at a time, decoded at its full size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from msgspec.structs import replace
from PIL import Image

from shoal.actors.inference.api.source_check import SourceCheck
from shoal.actors.inference.formats import InferenceConfig, InputFile, InputPage
from shoal.actors.serving.messages import OnlineImage
from shoal.vision.images.decode import EncodedImage
from shoal.vision.images.decode_budget import process_budget
from shoal.vision.images.inputs import (
    MAX_DOWNLOAD_BYTES,
    TOO_LARGE,
    BadImage,
    Unreadable,
    as_unreadable,
    error_result,
)
from shoal.vision.images.preprocess import open_image
from shoal.vision.kinds.base import Kind
from shoal.vision.records import Result

from .decoding import Decoder

# A larger picture is not decoded ahead, since it would then be kept without a reservation.
MAX_PIXELS_AHEAD = 8_000_000
# For the copies of a picture that are made on its way to the model.
WORKING_PIXEL_BYTES = 10

KindT = TypeVar("KindT", bound=Kind[Any, Any])


class LargeImage(NamedTuple):
    """An image that is decoded only when the model is ready for it."""

    image: EncodedImage
    open_file: ExitStack
    content: bytes | None
    digest: bytes


class Decoded(NamedTuple):
    picture: Image.Image
    # See `EncodedImage.assumed_bits`.
    assumed_bits: int | None
    # The file's bytes, if the pipeline keeps them.
    content: bytes | None
    digest: bytes


class WholeImagePipeline(ABC, Generic[KindT]):
    def __init__(
        self, kind: KindT, config: InferenceConfig, threads: int, keeps_content: bool = False
    ) -> None:
        self._kind, self._config, self._keeps_content = kind, config, keeps_content
        # Whole pictures are large, and decoding is the least of the work.
        self._decoder = Decoder(self._load_ahead, min(threads, 2), config)

    @abstractmethod
    def _compute(self, kind: KindT, decoded: Decoded, file: InputFile | None) -> Result:
        """Compute one image. That of an online request has no `file`. Raises `BadImage`."""

    def run(self, page: InputPage) -> Iterator[list[Result]]:
        """Compute a job's inputs. Raises `SourceGone`."""
        for file, loaded in zip(page.files, self._decoder.files(page, 0), strict=True):
            yield [self._result(self._kind, loaded, file, partial(SourceCheck(page).require, file))]

    def compute_requests(self, images: Sequence[OnlineImage]) -> Iterator[list[Result]]:
        contents = self._decoder.contents([image.content for image in images])
        for image, loaded in zip(images, contents, strict=True):
            kind = self._kind.from_packed(image.params, self._kind.model)
            yield [self._result(kind, loaded, None, lambda: None)]

    def _load_ahead(self, source: BinaryIO, digest: bytes) -> Decoded | LargeImage:
        decoding, content = self._config.decoding, None
        if self._keeps_content:
            with source, as_unreadable(b""):
                content = source.read(MAX_DOWNLOAD_BYTES + 1)
            if len(content) > MAX_DOWNLOAD_BYTES:
                raise BadImage(TOO_LARGE)
            source = BytesIO(content)
        with ExitStack() as open_file:
            opening = open_image(source, decoding.max_pixels, bits=decoding.bits)
            image = open_file.enter_context(opening)
            if image.pixels > MAX_PIXELS_AHEAD:
                return LargeImage(image, open_file.pop_all(), content, digest)
            with process_budget().reserve(image.peak_bytes()):
                return Decoded(image.decode(), image.assumed_bits, content, digest)

    def _result(
        self,
        kind: KindT,
        loaded: Decoded | LargeImage | Result,
        file: InputFile | None,
        require_source: Callable[[], None],
    ) -> Result:
        """A large image's memory stays reserved until the model has finished with it."""
        if isinstance(loaded, Result):
            return loaded
        try:
            with ExitStack() as held:
                if isinstance(loaded, LargeImage):
                    image = loaded.image
                    held.enter_context(loaded.open_file)
                    size_bytes = image.peak_bytes() + image.pixels * WORKING_PIXEL_BYTES
                    held.enter_context(process_budget().reserve(size_bytes))
                    picture = image.decode()
                    loaded = Decoded(picture, image.assumed_bits, loaded.content, loaded.digest)
                result = self._compute(kind, loaded, file)
                return replace(result, assumed_bits=loaded.assumed_bits, digest=loaded.digest)
        except BadImage as error:
            if isinstance(error, Unreadable):
                require_source()
            return error_result(error)
