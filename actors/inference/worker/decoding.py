"""Decoding a worker's inputs ahead of its engine. An input that fails becomes an error result."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from io import BytesIO
from itertools import islice
from typing import BinaryIO, Generic, TypeVar

from shoal.actors.inference.api.source_check import SourceCheck
from shoal.actors.inference.formats import MISSING, InferenceConfig, InputFile, InputPage
from shoal.vision.containers.reader import MemberReader
from shoal.vision.images.inputs import (
    BadImage,
    ServerBusy,
    Unreadable,
    error_result,
    is_url,
)
from shoal.vision.records import Result

from .reading import open_with_digest

SLOW_DECODE_S = 1.0
# Downloads that are under way at once, so that the engine does not wait for a server.
URL_THREADS = 8

T = TypeVar("T")


class Decoder(Generic[T]):
    def __init__(
        self, load: Callable[[BinaryIO, bytes], T], threads: int, config: InferenceConfig
    ) -> None:
        """`load` takes an open file, which it closes, and the digest of its content.

        In a job that waits, a busy server raises `SourceGone`, like a source that has gone.
        """
        self._load, self._threads, self._waits = load, threads, config.waits
        self._members = MemberReader(config.decoding.max_pixels)
        # Threads start only when they are needed.
        self._decoders = ThreadPoolExecutor(threads, "decode")
        self._downloaders = ThreadPoolExecutor(max(threads, URL_THREADS), "download")

    def contents(self, images: Sequence[bytes]) -> Iterator[T | Result]:
        if min(self._threads, len(images)) == 1:
            return map(self._content, images)
        return self._decoders.map(self._content, images)

    def files(self, page: InputPage, least_ahead: int) -> Iterator[T | Result]:
        presence = SourceCheck(page)
        has_urls = any(is_url(file.path) and not file.held for file in page.files)
        # Frames that were decoded out of order would each start again from their keyframe.
        if (self._threads == 1 and not has_urls) or any(file.frame for file in page.files):
            yield from (self._file(page, file, presence) for file in page.files)
            return
        pool = self._downloaders if has_urls else self._decoders
        futures = ((f, pool.submit(self._file, page, f, presence)) for f in page.files)
        depth = max(least_ahead, 2 * self._threads, 2 * URL_THREADS if has_urls else 0)
        ahead: deque[tuple[InputFile, Future[T | Result]]] = deque(islice(futures, depth))
        try:
            while ahead:
                file, future = ahead.popleft()
                while not wait([future], SLOW_DECODE_S).done:
                    presence.require_unless(file, future.done)
                yield future.result()
                ahead.extend(islice(futures, 1))
        finally:
            for _, future in ahead:
                future.cancel()

    def _content(self, image: bytes) -> T | Result:
        try:
            return self._load(BytesIO(image), b"")
        except BadImage as error:
            return error_result(error)

    def _file(self, page: InputPage, file: InputFile, presence: SourceCheck) -> T | Result:
        if file.error:
            return Result(file.error)

        def load() -> T:
            return self._load(*open_with_digest(self._members, page.base, file))

        try:
            try:
                return load()
            except Unreadable:
                if file.version_tag == MISSING:
                    raise
            presence.require(file)
            return load()  # its source may have come back just now
        except BadImage as error:
            if self._waits and isinstance(error, ServerBusy):
                presence.blame_source(file, str(error))
            return error_result(error)
