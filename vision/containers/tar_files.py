"""Listing a tar archive in one pass, and reading one member from its offset.

`tarfile.TarFile` remembers every member, reads a long name of any size, and takes a damaged header
for the archive's end. So only its parser of headers is used.
"""

import bz2
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from shoal.vision.images.inputs import BadImage, content_digest, is_read_error

from .members import (
    EXPANDS_TOO_MUCH,
    HAS_CHANGED,
    MAX_MEMBER_BYTES,
    MAX_NAME_BYTES,
    MEMBER_TOO_LARGE,
    Entry,
    ReadRange,
    TarMember,
    expands_too_much,
)

BLOCK_BYTES = 512
MAX_EXTENDED_HEADER_BYTES = 1 << 20
# Each member counts as this much more expansion, as a small file can hold millions of empty ones.
MEMBER_COST_BYTES = 8 << 10
_SKIP_BYTES = 1 << 20
_ZEROS = bytes(BLOCK_BYTES)
_EXTENDED_TYPES = b"L", b"K", b"x", b"X", b"g"
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|size|GNU\.sparse\.name)=([^\n]*)")
_CUT_SHORT = "the archive is cut short"


class TarStream:
    """The uncompressed bytes of a tar archive, read forwards. Its methods raise `BadImage`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stream = file, _decompressing(file)
        self.is_compressed = self._stream is not file
        self.position = self.members = 0

    def read(self, size_bytes: int) -> bytes:
        with _as_damage():
            content = self._stream.read(size_bytes)
        self.position += len(content)
        expanded_bytes = self.position + self.members * MEMBER_COST_BYTES
        if self.is_compressed and expands_too_much(expanded_bytes, self._file.tell()):
            raise BadImage(EXPANDS_TOO_MUCH)
        return content

    def skip_to(self, position: int) -> bool:
        """Returns whether the archive is that long."""
        if not self.is_compressed and position > self.position + 1:
            self.position = self._stream.seek(position - 1)
        while self.position < position:
            if not self.read(min(_SKIP_BYTES, position - self.position)):
                return False
        return True

    def read_range(self, offset: int, size_bytes: int) -> bytes:
        """A `ReadRange`, for offsets that have not been passed."""
        return self.read(size_bytes) if self.skip_to(offset) else b""


def list_tar(
    file: BinaryIO, is_wanted: Callable[[bytes], bool], is_slow_to_reread: bool = False
) -> Iterator[Entry]:
    """Yield an entry for each file. In a compressed archive, a wanted one has its content."""
    stream = TarStream(file)
    for header in _headers(stream):
        if isinstance(header, Entry):
            yield header
            continue
        name, info, block = header
        stream.members += 1
        offset, end = stream.position - BLOCK_BYTES, stream.position + info.size
        member = TarMember(offset, info.size, zlib.crc32(block), stream.is_compressed)
        entry = Entry(name, member)
        try:
            if fault := _fault_of(info):
                entry = Entry(name, error=fault)
            elif (stream.is_compressed or is_slow_to_reread) and is_wanted(name):
                content = stream.read(info.size)
                entry = Entry(name, member, None, content_digest(content), content)
            if not stream.skip_to(end):
                raise BadImage(_CUT_SHORT)
        except BadImage as error:
            if type(error) is BadImage:
                yield Entry(name, error=str(error))
            raise
        if not info.isdir():
            yield entry
        stream.skip_to(_padded(end))


def read_tar_member(read: ReadRange, member: TarMember) -> bytes:
    """Raises `BadImage`."""
    record = read(member.offset, BLOCK_BYTES + member.size_bytes)
    is_whole = len(record) == BLOCK_BYTES + member.size_bytes
    if not is_whole or zlib.crc32(record[:BLOCK_BYTES]) != member.header_crc:
        raise BadImage(HAS_CHANGED)
    return record[BLOCK_BYTES:]


def _headers(stream: TarStream) -> Iterator[tuple[bytes, tarfile.TarInfo, bytes] | Entry]:
    """Yield each member's name, header and header block, and an error for each damaged stretch.

    The caller moves the stream past the member's data. Zeros do not end the listing, since archives
    may have been joined, and a compressed one has its checksum at the very end.
    """
    extended: dict[bytes, bytes] = {}
    has_ended = has_members = is_in_damage = False
    while block := stream.read(BLOCK_BYTES):
        if block == _ZEROS[: len(block)]:
            has_ended = True
        elif (info := _parsed(block)) is None:
            if not has_members:
                raise BadImage("not a tar archive, or its start is damaged")
            if not is_in_damage:
                at = stream.position - len(block)
                yield Entry(b"", error=f"the archive is damaged at byte {at:,}; a member is lost")
            is_in_damage, extended = True, {}
        elif info.type in _EXTENDED_TYPES:
            has_members, has_ended = True, False
            extended |= _extended_fields(stream, info)
        else:
            has_members, has_ended, is_in_damage = True, False, False
            yield _with_extended(info, extended), info, block
            extended = {}
    if not has_ended:
        raise BadImage(_CUT_SHORT if has_members else "the file is empty")
    if not (has_members or stream.is_compressed):
        raise BadImage("the file has only zeros; if it was downloaded, that did not finish")


def _parsed(block: bytes) -> tarfile.TarInfo | None:
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return None
    return info if 0 <= info.size < 1 << 62 else None


def _extended_fields(stream: TarStream, info: tarfile.TarInfo) -> dict[bytes, bytes]:
    """Read what a GNU or pax header says of the next member."""
    if info.size > MAX_EXTENDED_HEADER_BYTES:
        raise BadImage("the archive has a header of over 1 MiB")
    content = stream.read(_padded(info.size))[: info.size]
    if info.type == tarfile.GNUTYPE_LONGNAME:
        return {b"path": content.rstrip(b"\0")}
    return dict(_PAX_FIELD.findall(content)) if info.type in (b"x", b"X") else {}


def _with_extended(info: tarfile.TarInfo, extended: dict[bytes, bytes]) -> bytes:
    """Apply the extended fields to a header, and return the member's name."""
    if (size := extended.get(b"size", b"")[:18]).isdigit():
        info.size = int(size)
    if not info.isreg() and info.type in tarfile.SUPPORTED_TYPES:
        info.size = 0  # no data follows, whatever the header says
    if sparse_name := extended.get(b"GNU.sparse.name"):
        info.type = tarfile.GNUTYPE_SPARSE
    own = info.name.encode(errors="surrogateescape")
    return (sparse_name or extended.get(b"path") or own or b"?")[:MAX_NAME_BYTES]


def _fault_of(info: tarfile.TarInfo) -> str | None:
    if info.islnk() or info.issym():
        return "it is a link, which is not followed in an archive"
    if not info.isreg() or info.type == tarfile.GNUTYPE_SPARSE:
        return "not a regular file"
    return MEMBER_TOO_LARGE if info.size > MAX_MEMBER_BYTES else None


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % BLOCK_BYTES


def _decompressing(file: BinaryIO) -> BinaryIO:
    """Return a stream that decompresses the file, or the file itself if it is not compressed.

    The first bytes decide and not the suffix, since a download is often decompressed and keeps its
    name.
    """
    start = file.read(BLOCK_BYTES)
    file.seek(0)
    if _parsed(start):
        return file
    if start.startswith(b"\x1f\x8b"):
        return cast(BinaryIO, gzip.GzipFile(fileobj=file))
    if start.startswith(b"BZh"):
        return cast(BinaryIO, bz2.BZ2File(file))
    if start.startswith(b"\xfd7zXZ"):
        return cast(BinaryIO, lzma.LZMAFile(file))
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        return cast(BinaryIO, pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd"))
    return file


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise BadImage(_CUT_SHORT) from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if is_read_error(error):
            raise
        raise BadImage(f"the archive is damaged: {error}") from None
