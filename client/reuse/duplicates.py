"""Finding the inputs of a job that are identical, while reading as little as possible.

Inputs are told apart by their size, then by a few bytes from their middle or their server's
checksum, and only then by a hash of their content. An input is not read at all until another has
its size. What has been seen is kept in a temporary SQLite file, so that memory does not grow.
"""

import hashlib
import sqlite3
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.bus import Record
from shoal.client.errors import ShoalError
from shoal.client.inputs.content import ContentReader, known_digest
from shoal.vision.images.inputs import BadImage, as_unreadable

PROBE_BYTES = 4096
# The leader remembers each duplicate, and settles all of one original at once.
MAX_DUPLICATES = 1_000_000
MAX_OF_ONE_ORIGINAL = 10_000

_BY_SIZE, _BY_PROBE, _BY_DIGEST = range(3)


class Seen(Record, frozen=True, array_like=True):
    index: int
    file: InputFile
    duplicates: int = 0


class DuplicateFinder:
    def __init__(self, reader: ContentReader) -> None:
        self._reader, self._found = reader, 0
        self._database = sqlite3.connect("")
        # Once a second input has a key, both move to the next level, and `seen` is null.
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -8000;"
            "CREATE TABLE inputs (key BLOB PRIMARY KEY, seen BLOB) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._database.close()

    def original_of(self, index: int, file: InputFile) -> tuple[int | None, InputFile]:
        """Return the index of an earlier input with the same content, if there is one.

        Also returns the input, with its digest if it is a duplicate.
        """
        # Reading a stored file or a frame would show nothing that its digest does not.
        is_known = known_digest(file) and (file.blob or file.frame)
        has_nothing = file.size_bytes is None and not is_known
        if file.error or has_nothing or self._found >= MAX_DUPLICATES:
            return None, file
        try:
            return self._search(index, file, _BY_DIGEST if is_known else _BY_SIZE)
        except BadImage:
            return None, file
        except sqlite3.Error as error:
            raise ShoalError(f"cannot write a temporary file: {error}") from error

    def _search(self, index: int, file: InputFile, first: int) -> tuple[int | None, InputFile]:
        if file.content is not None:  # it may not be possible to read it again
            file = replace(file, checksum=self._probe(file))
        for level in range(first, _BY_DIGEST + 1):
            if level == _BY_DIGEST:
                file = replace(file, digest=self._reader.digest(file))
            key, own = self._key(file, level), Seen(index, replace(file, content=None, kept=b""))
            if self._insert(key, own):
                return None, file
            query = "SELECT seen FROM inputs WHERE key = ?"
            if packed := self._database.execute(query, [key]).fetchone()[0]:
                other = msgspec.msgpack.decode(packed, type=Seen)
                if level == _BY_DIGEST:
                    return self._count_duplicate(key, other, own), file
                self._move_down(key, other, level + 1)
        raise AssertionError("the last level always has an input")

    def _count_duplicate(self, key: bytes, original: Seen, own: Seen) -> int | None:
        if original.duplicates >= MAX_OF_ONE_ORIGINAL:
            self._replace(key, own)
            return None
        self._replace(key, replace(original, duplicates=original.duplicates + 1))
        self._found += 1
        return original.index

    def _move_down(self, key: bytes, seen: Seen, level: int) -> None:
        self._replace(key, None)
        with suppress(BadImage):
            self._insert(self._key(seen.file, level), seen)

    def _key(self, file: InputFile, level: int) -> bytes:
        if level == _BY_DIGEST:
            return b"=" + self._reader.digest(file)
        size = b"%d " % (file.size_bytes or 0)
        return size if level == _BY_SIZE else size + (file.checksum or self._probe(file))

    def _probe(self, file: InputFile) -> bytes:
        with self._reader.open(file) as opened, as_unreadable(file.path):
            opened.seek(max(0, ((file.size_bytes or 0) - PROBE_BYTES) // 2))
            return hashlib.sha256(opened.read(PROBE_BYTES)).digest()[:8]

    def _insert(self, key: bytes, seen: Seen) -> bool:
        """Returns whether the key was new."""
        values = key, msgspec.msgpack.encode(seen)
        return (
            self._database.execute("INSERT OR IGNORE INTO inputs VALUES (?, ?)", values).rowcount
            > 0
        )

    def _replace(self, key: bytes, seen: Seen | None) -> None:
        packed = seen and msgspec.msgpack.encode(seen)
        self._database.execute("UPDATE inputs SET seen = ? WHERE key = ?", [packed, key])
