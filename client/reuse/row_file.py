"""A compact file of inputs and their results, from which a later run takes rows.

Its first line has its format, the key of the settings that made the rows, and whether their run
finished. Blocks of up to a page follow, each with its two sizes and a CRC-32, then a `BlockHeader`,
then the packed results one after another. So one row can be read without the rest of its block.
"""

import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from shoal.actors.inference.formats import InputPage, decode_page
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
        self._start = self.file.tell()
        self.is_damaged = not (len(words) > 1 and words[0] == _MAGIC and words[1].isdecimal())
        if not self.is_damaged:
            require_format(int(words[1]), FORMAT, path)
        self.settings_key, self.is_finished = "".join(words[2:3]), words[3:] != ["unfinished"]

    def close(self) -> None:
        self.file.close()

    def blocks(self) -> Iterator[StoredBlock]:
        """Yield the blocks that are intact, and set `is_damaged` if there are others."""
        end = self.file.seek(0, 2)
        position = self.file.seek(self._start)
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
