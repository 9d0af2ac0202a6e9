"""What the videos and tar archives of an earlier run held, so that they need not be read again."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shoal.bus.atomic_files import require_format
from shoal.vision.containers.members import Entry

FORMAT = 1
PART_ENTRIES = 1000


class MemberCache:
    """A SQLite file, which is made when it is first needed. It is emptied if it is damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._used: set[bytes] = set()

    def entries(self, facts: object, read: Callable[[], Iterator[Entry]]) -> Iterator[Entry]:
        """Yield a container's entries, from `read` unless a container with these facts is known."""
        key = hashlib.sha256(msgspec.msgpack.encode(facts)).digest()[:16]
        self._used.add(key)
        if parts := self._parts(key):
            for part in parts:
                yield from msgspec.msgpack.decode(zlib.decompress(part), type=list[Entry])
            return
        entries: list[Entry] = []
        for entry in read():
            entries.append(replace(entry, content=None))
            if len(entries) == PART_ENTRIES:
                parts.append(zlib.compress(msgspec.msgpack.encode(entries)))
                entries.clear()
            yield entry
        parts.append(zlib.compress(msgspec.msgpack.encode(entries)))
        packed = msgspec.msgpack.encode(parts)
        with suppress(sqlite3.Error), self._open() as database:  # only time is lost
            database.execute(
                "REPLACE INTO listings VALUES (?, ?, ?)", [key, packed, zlib.crc32(packed)]
            )

    def drop_unused(self) -> None:
        if not self._used:
            self.clear()
            return
        with suppress(sqlite3.Error):
            with self._open() as database:
                keys = database.execute("SELECT key FROM listings").fetchall()
                unused = [row for row in keys if row[0] not in self._used]
                database.executemany("DELETE FROM listings WHERE key = ?", unused)
            if unused:
                database.execute("VACUUM")

    def clear(self) -> None:
        self.close()
        for path in (self._path, Path(f"{self._path}-journal")):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _parts(self, key: bytes) -> list[bytes]:
        try:
            query = "SELECT parts, checksum FROM listings WHERE key = ?"
            packed, checksum = self._open().execute(query, [key]).fetchone() or (b"", None)
        except sqlite3.Error:
            self.clear()
            return []
        is_intact = checksum == zlib.crc32(packed)
        return msgspec.msgpack.decode(packed, type=list[bytes]) if is_intact else []

    def _open(self) -> sqlite3.Connection:
        if not self._database:
            self._database = database = sqlite3.connect(self._path)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            require_format(version, FORMAT, self._path)
            database.executescript(
                "PRAGMA synchronous = OFF; PRAGMA page_size = 1024;"
                f"PRAGMA user_version = {FORMAT};"
                "CREATE TABLE IF NOT EXISTS listings (key BLOB PRIMARY KEY, parts BLOB, checksum)"
            )
        return self._database
