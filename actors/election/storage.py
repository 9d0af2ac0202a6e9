"""Where one node keeps its copy of the log. Every call blocks until the disk has the data."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from ...bus import Fatal
from ..durable import require_format

FORMAT = 1

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE entries (id INTEGER PRIMARY KEY, term INTEGER NOT NULL, command BLOB NOT NULL);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value);
    INSERT INTO facts VALUES ('term', 0);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


class Entry(NamedTuple):
    position: int
    term: int
    command: bytes


class LogStorage(Protocol):
    """Any failure is `Fatal`: what the disk then holds is unknown."""

    def term(self) -> int: ...

    def save_term(self, term: int) -> None: ...

    def last_index(self) -> int: ...

    def append(self, entries: Sequence[Entry]) -> None:
        """All of them or none."""

    def read(self, after: int, enough_bytes: int) -> list[Entry]:
        """Stops with the entry that brings the total to `enough_bytes`."""


class SqliteLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        with self._failing_fatally():
            self._db = sqlite3.connect(path, check_same_thread=False)
            # Without shared memory, the write-ahead log also works on network file systems.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            require_format(found, FORMAT, path)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            if found == 0:
                self._db.executescript(_SCHEMA)

    def term(self) -> int:
        return self._number("SELECT value FROM facts WHERE name = 'term'")

    def save_term(self, term: int) -> None:
        with self._failing_fatally(), self._db:
            self._db.execute("UPDATE facts SET value = ? WHERE name = 'term'", [term])

    def last_index(self) -> int:
        return self._number("SELECT coalesce(max(id), 0) FROM entries")

    def append(self, entries: Sequence[Entry]) -> None:
        with self._failing_fatally(), self._db:
            self._db.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)

    def read(self, after: int, enough_bytes: int) -> list[Entry]:
        entries: list[Entry] = []
        with self._failing_fatally():
            for row in self._db.execute("SELECT * FROM entries WHERE id > ? ORDER BY id", [after]):
                entries.append(Entry(*row))
                enough_bytes -= len(entries[-1].command)
                if enough_bytes <= 0:
                    break
        return entries

    def close(self) -> None:
        self._db.close()

    def _number(self, query: str) -> int:
        with self._failing_fatally():
            return int(self._db.execute(query).fetchone()[0])

    @contextmanager
    def _failing_fatally(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise Fatal(f"cannot use the log {self._path}: {error}") from error
