"""The images on which int8 is calibrated."""

import hashlib
import heapq
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile, InputPage, decode_page, encode_page
from shoal.client.inputs.content import ContentReader
from shoal.client.scratch import scratch_folder
from shoal.vision.images.inputs import is_url

SAMPLE_SIZE = 228
# The sample travels inside a message.
MAX_SAMPLE_BYTES = 512 << 10


class SampleChanged(Exception):
    """An earlier sample cannot be read again, since some of its images have changed or gone."""


class SampleFiles:
    """Distinct inputs from all over a job. Adding a few files seldom changes the draw."""

    def __init__(self, files: Iterable[InputFile], reader: ContentReader) -> None:
        # Only an image from memory cannot be read again.
        self._reader, self._chosen = reader, dict[InputFile, bytes | None]()
        for file in files:
            if not file.error:
                self._chosen[_steady(file)] = None if file.path else file.content
            if len(self._chosen) >= 2 * SAMPLE_SIZE:
                self._keep_lowest(SAMPLE_SIZE)
        self._keep_lowest(SAMPLE_SIZE)
        while len(encoded := _encoded(self._chosen)) > MAX_SAMPLE_BYTES:
            self._keep_lowest(len(self._chosen) - 1)
        # It is part of the cache's key.
        self.encoded = encoded

    @contextmanager
    def fetched(self) -> Iterator[bytes | None]:
        """Yield the sample with the paths of temporary files, for a process that reads only those.

        A file that cannot be fetched is left out of the calibration, and gets its error row later.
        """
        with scratch_folder() as folder:
            files = (replace(file, content=content) for file, content in self._chosen.items())
            yield _encoded(self._reader.as_plain_files(files, folder))

    def _keep_lowest(self, count: int) -> None:
        self._chosen = {f: self._chosen[f] for f in heapq.nsmallest(count, self._chosen, _rank)}


class EarlierSample:
    """The sample of an earlier run, whose calibrated model is usually still in the cache."""

    def __init__(self, encoded: bytes, files: Iterable[InputFile], reader: ContentReader) -> None:
        self.encoded, self._files, self._reader = encoded, files, reader

    @contextmanager
    def fetched(self) -> Iterator[bytes | None]:
        """Raises `SampleChanged`."""
        wanted = set(decode_page(self.encoded).files)
        again = SampleFiles((f for f in self._files if _steady(f) in wanted), self._reader)
        if again.encoded != self.encoded:
            raise SampleChanged
        with again.fetched() as fetched:
            yield fetched


def _steady(file: InputFile) -> InputFile:
    """Keep what identifies the image. A URL's stamp may be new every time."""
    version_tag = b"" if is_url(file.path) else file.version_tag
    return InputFile(file.path, version_tag, file.blob, member=file.member)


def _encoded(files: Iterable[InputFile]) -> bytes:
    return encode_page(InputPage(os.getcwdb(), tuple(files)))


def _rank(file: InputFile) -> bytes:
    """The name counts before the folder, so a collection gives the same draw wherever it lies."""
    member = repr(file.member).encode() if file.member else b""
    name = os.path.basename(file.path) or file.version_tag
    digests = (hashlib.sha256(text).digest() for text in (name + member, file.path))
    return b"".join(digests) + file.version_tag
