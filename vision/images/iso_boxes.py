"""Reading the boxes that HEIF and JPEG XL files consist of, as ISO/IEC 14496-12 lays them out.

A box begins with its size and a type of four letters. Its body may consist of further boxes.
"""

import os
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

MAX_BOXES = 10_000
_HEADER, _LONG_HEADER = struct.Struct(">I4s"), struct.Struct(">I4sQ")
# The sizes that mean "up to the end" and "a 64-bit size follows the type".
_TO_END, _LONG = 0, 1


class IsoBox(NamedTuple):
    type: bytes
    # The offsets of its body. In a truncated file, the end lies beyond the file's.
    start: int
    end: int


def boxes_in(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the body of each box."""
    for box in _walk(lambda at: bytes(content[at : at + _LONG_HEADER.size]), len(content)):
        yield box.type, content[box.start : box.end]


def truncated_box(file: BinaryIO) -> bytes | None:
    """Return the type of the box that the file ends within, if any. Only headers are read."""

    def header_at(offset: int) -> bytes:
        file.seek(offset)
        return file.read(_LONG_HEADER.size)

    end = file.seek(0, os.SEEK_END)
    return next((box.type for box in _walk(header_at, end) if box.end > end), None)


def _walk(header_at: Callable[[int], bytes], end: int) -> Iterator[IsoBox]:
    offset = 0
    for _ in range(MAX_BOXES):
        if offset + _HEADER.size > end:
            return
        header = header_at(offset).ljust(_LONG_HEADER.size, b"\0")
        size, box_type, long_size = _LONG_HEADER.unpack(header)
        start = offset + (_LONG_HEADER if size == _LONG else _HEADER).size
        size = {_TO_END: end - offset, _LONG: long_size}.get(size, size)
        offset = max(start, offset + size)
        yield IsoBox(box_type, start, offset)
    raise ValueError(f"it has {MAX_BOXES:,} boxes or more")
