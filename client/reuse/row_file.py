"""A compact file of inputs and their results, from which a later run takes rows.

Its first line has its format, the key of the settings that made the rows, and whether their run
finished. Blocks of up to a page follow, each with its two sizes and a CRC-32, then a `BlockHeader`,
then the packed results one after another. So one row can be read without the rest of its block.
"""

import os
import struct
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from shoal.actors.inference.formats import InputFile, InputPage, decode_page
from shoal.bus import Record
from shoal.bus.atomic_files import require_format
from shoal.vision.images.inputs import DIGEST_BYTES
from shoal.vision.records import Result

FORMAT = 1
NO_ROW, SUCCEEDED, FAILED = range(3)
NO_DIGEST = bytes(DIGEST_BYTES)
_MAGIC = "shoal-rows"
_FRAME = struct.Struct("<IQI")
_NO_RESULT = Result("")
_DAMAGE = OSError, struct.error, zlib.error, msgspec.DecodeError
CACHED_PAGES = 8


class BlockHeader(Record, frozen=True, array_like=True):
    # An encoded page, compressed with zlib.
    page: bytes
    # For each input: `NO_ROW`, `SUCCEEDED` or `FAILED`; its content's digest; and the size of its
    # result as a little-endian uint32. Only results that succeeded are kept.
    states: bytes
    digests: bytes
    lengths: bytes


class StoredBlock(NamedTuple):
    header: BlockHeader
    # Where its first result is in the file.
    offset: int

    def page(self) -> InputPage:
        return decode_page(zlib.decompress(self.header.page))


class RowFileWriter:
    """Writes a row file, compressing its blocks on another thread. Its methods raise `OSError`."""

    def __init__(self, path: Path, settings_key: str, is_finished: bool) -> None:
        self._file = path.open("wb")
        state = "finished" if is_finished else "unfinished"
        self._file.write(f"{_MAGIC} {FORMAT} {settings_key} {state}\n".encode())
        self._thread = ThreadPoolExecutor(1, "row-file")
        self._writing: Future[None] | None = None

    def add(self, encoded_page: bytes, results: Sequence[Result | None]) -> None:
        encode = msgspec.msgpack.Encoder().encode
        states = bytes([NO_ROW if r is None else FAILED if r.error else SUCCEEDED for r in results])
        packed = [b"" if r is None or r.error else encode(r) for r in results]
        digests = b"".join([(r or _NO_RESULT).digest or NO_DIGEST for r in results])
        header = BlockHeader(b"", states, digests, array("I", map(len, packed)).tobytes())
        self._wait()
        self._writing = self._thread.submit(self._write, header, encoded_page, b"".join(packed))

    def close(self) -> None:
        with self._file, self._thread:
            self._wait()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, header: BlockHeader, encoded_page: bytes, results: bytes) -> None:
        page = zlib.compress(encoded_page, 1)
        packed = msgspec.msgpack.encode(msgspec.structs.replace(header, page=page))
        frame = _FRAME.pack(len(packed), len(results), zlib.crc32(results, zlib.crc32(packed)))
        self._file.writelines([frame, packed, results])


class RowFile:
    """An open file of rows. Its methods raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("rb")
        words = self.file.readline(200).decode(errors="replace").split()
        self.start = self.file.tell()
        self.is_damaged = not (len(words) > 1 and words[0] == _MAGIC and words[1].isdecimal())
        if not self.is_damaged:
            require_format(int(words[1]), FORMAT, path)
        self.settings_key, self.is_finished = "".join(words[2:3]), words[3:] != ["unfinished"]

    def close(self) -> None:
        self.file.close()

    def blocks(self) -> Iterator[StoredBlock]:
        """Yield the blocks that are intact, and set `is_damaged` if there are others."""
        end = self.file.seek(0, 2)
        position = self.file.seek(self.start)
        while position < end:
            frame = self.file.read(_FRAME.size).ljust(_FRAME.size, b"\xff")
            header_bytes, results_bytes, checksum = _FRAME.unpack(frame)
            offset = position + _FRAME.size + header_bytes
            position = offset + results_bytes
            if position > end or not header_bytes:
                self.is_damaged = True
                return
            packed = self.file.read(header_bytes)
            if zlib.crc32(self.file.read(results_bytes), zlib.crc32(packed)) == checksum:
                yield StoredBlock(msgspec.msgpack.decode(packed, type=BlockHeader), offset)
            else:
                self.is_damaged = True


class RowFileInputs:
    """Looks up a finished run's inputs by their rows' indexes. Several threads may use it."""

    def __init__(self, path: Path) -> None:
        self._rows = RowFile(path)
        self._files_at = lru_cache(CACHED_PAGES)(self._read_files)

    def close(self) -> None:
        self._rows.close()

    def input_at(self, index: int) -> InputFile | None:
        """Return None if the file lacks that row, or is damaged there."""
        starts, places = self._blocks
        number = bisect_right(starts, index) - 1
        if 0 <= number < len(places):
            with suppress(*_DAMAGE, IndexError):
                return self._files_at(places[number])[index - starts[number]]
        return None

    @cached_property
    def _blocks(self) -> tuple[list[int], list[tuple[int, int]]]:
        """Each block's first index, and where its header is. The results are not read."""
        starts, places, offset = [0], [], self._rows.start
        end = os.fstat(self._rows.file.fileno()).st_size
        with suppress(*_DAMAGE):
            while not self._rows.is_damaged and offset < end:
                header_bytes, results_bytes, _ = _FRAME.unpack(self._read(offset, _FRAME.size))
                place = offset + _FRAME.size, min(header_bytes, end - offset)
                starts.append(starts[-1] + len(self._header(place).states))
                places.append(place)
                offset = sum(place) + results_bytes
        return starts, places

    def _read_files(self, place: tuple[int, int]) -> tuple[InputFile, ...]:
        return StoredBlock(self._header(place), 0).page().files

    def _header(self, place: tuple[int, int]) -> BlockHeader:
        return msgspec.msgpack.decode(self._read(*place), type=BlockHeader)

    def _read(self, offset: int, size_bytes: int) -> bytes:
        return os.pread(self._rows.file.fileno(), size_bytes, offset)
