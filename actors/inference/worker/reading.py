"""Opening the inputs of a page, wherever their bytes are."""

import os
from io import BytesIO
from typing import BinaryIO

from shoal.actors.inference.formats import InputFile
from shoal.vision.containers.reader import MemberReader
from shoal.vision.images.inputs import (
    MAX_DOWNLOAD_BYTES,
    as_unreadable,
    content_digest,
    file_content_digest,
    locate,
)
from shoal.vision.images.ranges import read_range

# A file up to this size is read once, into memory, for both its digest and its pixels.
IN_MEMORY_BYTES = 32 << 20


def _open(members: MemberReader, base: bytes, file: InputFile) -> BinaryIO:
    """Raises `BadImage`."""
    if file.held:
        return BytesIO(read_range(file.held.path, file.held.offset, file.held.size_bytes))
    return members.open(locate(base, file.path), file.member, file.version_tag)


def open_with_digest(members: MemberReader, base: bytes, file: InputFile) -> tuple[BinaryIO, bytes]:
    """Open an input, and return it with the digest of its content. Raises `BadImage`.

    A file of over 1 GiB is not hashed, and its digest is empty.
    """
    opened = _open(members, base, file)
    if file.digest and (file.held or file.frame):
        return opened, file.digest
    if isinstance(opened, BytesIO):
        return opened, content_digest(opened.getvalue())
    try:
        with as_unreadable(file.path):
            size_bytes = os.fstat(opened.fileno()).st_size
            if size_bytes > IN_MEMORY_BYTES:
                is_huge = size_bytes > MAX_DOWNLOAD_BYTES
                return opened, b"" if is_huge else file_content_digest(opened)
            with opened:
                content = opened.read()
    except BaseException:
        opened.close()
        raise
    return BytesIO(content), content_digest(content)
