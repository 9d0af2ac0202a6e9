"""Where one node keeps its copy of the log. Every call blocks until the disk has the data."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from ...bus import Fatal, Record
from ..durable import require_format
from .messages import Snapshot, Voter
from .wire import Entry

# Each takes the file from one format to the next.
_MIGRATIONS = (
    """
    CREATE TABLE entries (id INTEGER PRIMARY KEY, term INTEGER NOT NULL, command BLOB NOT NULL);
    CREATE TABLE facts (name TEXT PRIMARY KEY, value);
    INSERT INTO facts VALUES ('term', 0);
    """,
    """
    ALTER TABLE entries ADD COLUMN voters BLOB;
    CREATE TABLE chunks (snapshot, number, reader, content, PRIMARY KEY (snapshot, number));
    """,
)
FORMAT = len(_MIGRATIONS)


class DiskFull(Fatal):
    """The one failure after which the file is known to be as it was."""


class Facts(Record, frozen=True):
    id: str = ""
    epoch: int = 0
    term: int = 0
    vote: str | None = None
    # The term of the leader that began to fill this log. Up to there it is only history.
    first_term: int = 0


class Saved(NamedTuple):
    facts: Facts = Facts()
    snapshot: Snapshot = Snapshot()
    # Those that follow the snapshot.
    entries: Sequence[Entry] = ()


class Write(NamedTuple):
    facts: Facts
    # It replaces the entries up to its last, and the chunks of earlier snapshots.
    snapshot: Snapshot | None
    # These replace every entry after that position.
    after: int
    entries: Sequence[Entry]


class LogStorage(Protocol):
    """Any failure is `Fatal`: what the disk then holds is unknown."""

    def load(self) -> Saved: ...

    def write(self, write: Write) -> None:
        """All of it or none."""

    def write_chunk(self, snapshot: int, number: int, reader: str, content: bytes) -> None: ...

    def read_chunk(self, snapshot: int, number: int) -> tuple[str, bytes] | None: ...


def load_with_id(storage: LogStorage, new_id: str) -> Saved:
    """A blank disk takes the new id."""
    saved = storage.load()
    if not saved.facts.id:
        saved = saved._replace(facts=msgspec.structs.replace(saved.facts, id=new_id))
        storage.write(Write(saved.facts, None, len(saved.entries), ()))
    return saved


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
            if steps := "".join(_MIGRATIONS[found:]):
                self._db.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;")

    def load(self) -> Saved:
        with self._failing_fatally():
            facts = dict(self._db.execute("SELECT name, value FROM facts"))
            packed = facts.pop("snapshot", None)
            snapshot = msgspec.msgpack.decode(packed, type=Snapshot) if packed else Snapshot()
            rows = self._db.execute("SELECT term, command, voters FROM entries ORDER BY id")
            entries = [Entry(term, command, _unpack_voters(v)) for term, command, v in rows]
            return Saved(msgspec.convert(facts, Facts), snapshot, entries)

    def write(self, write: Write) -> None:
        facts = msgspec.structs.asdict(write.facts)
        rows = [
            (
                position,
                entry.term,
                entry.command,
                entry.voters and msgspec.msgpack.encode(entry.voters),
            )
            for position, entry in enumerate(write.entries, write.after + 1)
        ]
        with self._failing_fatally(), self._db:
            if write.snapshot:
                facts["snapshot"] = msgspec.msgpack.encode(write.snapshot)
                last = write.snapshot.last.position
                self._db.execute("DELETE FROM entries WHERE id <= ?", [last])
                self._db.execute("DELETE FROM chunks WHERE snapshot < ?", [last])
            self._db.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())
            self._db.execute("DELETE FROM entries WHERE id > ?", [write.after])
            self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)

    def write_chunk(self, snapshot: int, number: int, reader: str, content: bytes) -> None:
        with self._failing_fatally(), self._db:
            row = snapshot, number, reader, content
            self._db.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?)", row)

    def read_chunk(self, snapshot: int, number: int) -> tuple[str, bytes] | None:
        query = "SELECT reader, content FROM chunks WHERE snapshot = ? AND number = ?"
        with self._failing_fatally():
            row: tuple[str, bytes] | None = self._db.execute(query, [snapshot, number]).fetchone()
        return row

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _failing_fatally(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            is_full = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
            raise (DiskFull if is_full else Fatal)(
                f"cannot use the log {self._path}: {error}"
            ) from error


def _unpack_voters(packed: bytes | None) -> tuple[Voter, ...] | None:
    return msgspec.msgpack.decode(packed, type=tuple[Voter, ...]) if packed else None
