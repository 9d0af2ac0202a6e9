"""Reading inputs in the client: to hash them, or to hand their bytes to the workers.

Workers read most inputs themselves. The client reads those that cannot be reached by an offset,
such as the members of a compressed tar, so that their container is passed over only once.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from shoal.actors.inference.api.source_check import require_readable_folder_of
from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.messages import BlobRef
from shoal.vision.containers.members import is_read_in_sequence
from shoal.vision.containers.reader import MemberReader
from shoal.vision.images.inputs import (
    DIGEST_BYTES,
    MAX_DOWNLOAD_BYTES,
    TOO_LARGE,
    BadImage,
    Unreadable,
    as_unreadable,
    content_digest,
    error_result,
    file_content_digest,
    is_url,
    is_web,
    locate,
)
from shoal.vision.records import DEFAULT_MAX_PIXELS

from .sources import FolderGone, as_folder_gone

OpenBlob = Callable[[BlobRef], BinaryIO]


def is_handed_over(file: InputFile) -> bool:
    """Whether the client reads this input for the workers, wherever they are."""
    if file.member is None or file.frame:
        return file.content is not None
    # A web server may not take ranges, and a signed URL may expire.
    return file.content is not None or is_read_in_sequence(file.member) or is_web(file.path)


def without_rereadable_content(file: InputFile) -> InputFile:
    """Drop a member's bytes, which can be read again. An image from memory keeps its own."""
    return replace(file, content=None) if file.member else file


def known_digest(file: InputFile) -> bytes:
    """Return the digest of the input's content, or b"" if it would have to be read."""
    if file.blob and not file.digest and (file.member is None or file.is_extracted):
        return file.blob.digest[:DIGEST_BYTES]
    return file.digest


def require_source(file: InputFile, error: Exception) -> None:
    """Raise `FolderGone` if that is why a file that was listed cannot be read."""
    if file.blob or is_url(file.path):
        if str(error) != "no such file":
            why = str(error).removeprefix("cannot read the file: ")
            raise FolderGone(f"cannot read {os.fsdecode(file.path)}: {why}")
    else:
        with as_folder_gone():
            require_readable_folder_of(file.path)


class ContentReader:
    """Reads inputs' bytes, members fastest in their order. Its methods raise `BadImage`."""

    def __init__(
        self,
        open_blob: OpenBlob | None = None,
        skip_missing: bool = False,
        max_pixels: int = DEFAULT_MAX_PIXELS,
    ) -> None:
        self._open_blob, self._skip_missing = open_blob, skip_missing
        self._members = MemberReader(max_pixels)

    def close(self) -> None:
        self._members.close()

    def open(self, file: InputFile, base: bytes = b"") -> BinaryIO:
        """`base` is the folder that its path is relative to, if that is not the working one."""
        if file.error:
            raise BadImage(file.error)
        if file.content is not None:
            return BytesIO(file.content)
        from_store = partial(self._open_blob, file.blob) if file.blob and self._open_blob else None
        member, version = None if file.is_extracted else file.member, (file.version_tag, file.blob)
        return self._members.open(locate(base, file.path), member, version, from_store)

    def read(self, file: InputFile, max_bytes: int = MAX_DOWNLOAD_BYTES) -> bytes:
        """Return at most one byte more than `max_bytes`."""
        with self.open(file) as opened, as_unreadable(file.path):
            return opened.read(max_bytes + 1)

    def digest(self, file: InputFile) -> bytes:
        if digest := known_digest(file):
            return digest
        if (file.size_bytes or 0) > MAX_DOWNLOAD_BYTES:
            raise BadImage(TOO_LARGE)
        with self.open(file) as opened, as_unreadable(file.path):
            return file_content_digest(opened)

    def loaded(self, file: InputFile) -> InputFile:
        """Return the input with its content, or with an error. Raises only `FolderGone`."""
        if file.content is not None or file.error:
            return file
        try:
            content = self.read(file)
        except BadImage as error:
            if isinstance(error, Unreadable) and not self._skip_missing:
                require_source(file, error)
            return replace(file, error=error_result(error).error, blob=None)
        digest = content_digest(content)
        return replace(file, content=content, digest=digest, size_bytes=len(content))

    def as_plain_files(self, files: Iterable[InputFile], folder: Path) -> Iterator[InputFile]:
        """Save in `folder` the inputs that are not whole files at a path or a URL.

        One that cannot be read keeps a path there at which there is no file.
        """
        numbered = list(enumerate(files))
        for number, file in sorted(numbered, key=lambda pair: _position(pair[1])):
            if file.member or file.blob or not file.path:
                path = folder / str(number)
                with suppress(BadImage):
                    path.write_bytes(self.read(file))
                plain = InputFile(os.fsencode(path), b"", listed_path=file.row_path)
                numbered[number] = number, replace(plain, target=file.target)
        return (file for _, file in numbered)


def _position(file: InputFile) -> tuple[bytes, int]:
    return file.path, getattr(file.member, "offset", None) or getattr(file.member, "number", 0)
