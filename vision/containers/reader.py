"""Reading any input's bytes: a whole file, or a member of a container."""

import errno
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from io import BytesIO
from typing import Any, BinaryIO, TypeVar

from shoal.vision.images.inputs import BadImage, Unreadable, as_unreadable, is_web, open_input
from shoal.vision.images.ranges import open_seekable, read_range
from shoal.vision.images.video_frames import FrameReader

from .members import (
    Member,
    ParquetRow,
    ReadRange,
    TarMember,
    VideoFrame,
    ZipMember,
    is_read_in_sequence,
)
from .parquet_files import ParquetImages
from .tar_files import BLOCK_BYTES, TarStream, read_tar_member
from .zip_files import read_zip_member

T = TypeVar("T")
# A list may name a compressed tar's members out of order, and each step back starts it again.
# After this many starts it is decompressed to a temporary file, or the time would be quadratic.
MAX_PASSES = 3
OpenContainer = Callable[[], BinaryIO]


class MemberReader:
    """Keeps its place in the last container, so that members in order cost one pass over it.

    Several threads may use it. Only members that can be read by offset are read in parallel.
    """

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._lock, self._open_file = threading.Lock(), ExitStack()
        self._key: Hashable = None
        self._cursor: Any = None
        # By compressed tar: how often it has been started, and where it lies in the temporary file.
        self._passes: Counter[Hashable] = Counter()
        self._spool: BinaryIO | None = None
        self._spooled: dict[Hashable, int] = {}
        self._lacks_room = False

    def close(self) -> None:
        self._close_cursor()
        self._close_spool()

    def _close_spool(self) -> None:
        if self._spool:
            with suppress(OSError):  # closing writes what is buffered
                self._spool.close()
        self._spool, self._spooled = None, {}

    def _close_cursor(self) -> None:
        self._key = self._cursor = None
        self._open_file.close()

    def open(
        self,
        location: bytes,
        member: Member | None,
        version: Hashable = None,
        open_container: OpenContainer | None = None,
    ) -> BinaryIO:
        """Open an input. Raises `BadImage`. A video's frame is given as a PPM file.

        `version` differs whenever the file at the location may. `open_container` is for a file
        that cannot be opened by its location.
        """
        if member is None:
            return open_container() if open_container else open_input(location)
        with as_unreadable(location):
            if not (open_container or is_web(location) or is_read_in_sequence(member)):
                if isinstance(member, ZipMember):
                    return BytesIO(read_zip_member(partial(read_range, location), member, True))
                if isinstance(member, TarMember):
                    return BytesIO(read_tar_member(partial(read_range, location), member))
            with self._lock:
                opening = open_container or partial(open_seekable, location)
                try:
                    return BytesIO(self._read_at_cursor((location, version), member, opening))
                except (OSError, Unreadable):
                    self._close_cursor()  # its file is stale if a share was mounted again
                    raise

    def _read_at_cursor(self, key: Hashable, member: Member, opening: OpenContainer) -> bytes:
        def cursor(make: Callable[[BinaryIO], T]) -> T:
            if self._key != (key, type(member)):
                self._close_cursor()
                self._cursor = make(self._open_file.enter_context(opening()))
                self._key = key, type(member)
            made: T = self._cursor
            return made

        if isinstance(member, VideoFrame):
            return cursor(self._frame_reader).read(member)
        if isinstance(member, ParquetRow):
            return cursor(ParquetImages).read(member)
        if isinstance(member, ZipMember):
            return read_zip_member(partial(_read_from, cursor(lambda file: file)), member, False)
        if self._key != (key, TarMember) or self._cursor.position > member.offset:
            self._close_cursor()
            self._passes[key] += member.is_compressed
        if self._passes[key] > MAX_PASSES and not self._lacks_room:
            try:
                return read_tar_member(self._unpacked(key, opening), member)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                self._lacks_room = True  # so members are read from the start, which is only slow
                self._close_spool()
        return read_tar_member(cursor(TarStream).read_range, member)

    def _unpacked(self, key: Hashable, opening: OpenContainer) -> ReadRange:
        """Decompress a tar into a temporary file, unless that has been done."""
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        spool = self._spool
        if key not in self._spooled:
            start = spool.seek(0, os.SEEK_END)
            with opening() as file:
                try:
                    # A read that meets damage gives nothing, so each is small.
                    spool.writelines(iter(partial(TarStream(file).read, BLOCK_BYTES), b""))
                except Unreadable:
                    raise
                except BadImage:
                    pass  # the members before the damage are still good
            self._spooled[key] = start
        start = self._spooled[key]
        return lambda offset, size_bytes: _read_from(spool, start + offset, size_bytes)

    def _frame_reader(self, file: BinaryIO) -> FrameReader:
        reader = FrameReader(file, self._max_pixels)
        self._open_file.callback(reader.close)
        return reader


def _read_from(file: BinaryIO, offset: int, size_bytes: int) -> bytes:
    file.seek(offset)
    return file.read(size_bytes)
