"""Where one node keeps its copy of the log. Every call blocks until the disk has the data."""

import errno
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from shoal.actors.deployment.folders import DataFolder
from shoal.bus import Fatal
from shoal.bus.atomic_files import publish, require_format

from . import rows, tables
from .rows import DamagedLog, HardState, HeadRow, LogWrite, PersistedState, StoredChunk
from .salvage import Salvage, best_of, salvage_file
from .tables import FORMAT

# In a folder with a log that was set aside as damaged: what was wrong with it.
DAMAGE_FILE = "damage"
KEPT_DAMAGED_LOGS = 3
_WRITE_VERSION_OFFSET = 18

# SQLITE_ERROR is a table or column that is not there, and SQLITE_TOOBIG a record's wrong length.
_DAMAGE_CODES = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_CORRUPT_INDEX,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_IOERR_CORRUPTFS,
    sqlite3.SQLITE_IOERR_READ,
    sqlite3.SQLITE_IOERR_SHORT_READ,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_TOOBIG,
)


class DiskFull(Fatal):
    """The disk has no room. It is the one failure after which the file is known to be as it was."""


class LogStorage(Protocol):
    """A log on disk.

    Methods raise `DamagedLog` for what is not as it was written, and otherwise `Fatal`.
    """

    def load(self) -> PersistedState:
        """Read the whole log from the disk, and check it."""

    def write(self, write: LogWrite) -> None:
        """Make a change completely or not at all."""

    def write_chunk(self, snapshot: int, number: int, reader: str, content: bytes) -> None: ...

    def read_chunk(self, snapshot: int, number: int) -> StoredChunk | None: ...

    def rewrite(self, saved: PersistedState, chunks: Sequence[StoredChunk]) -> None:
        """Replace the whole log, even a damaged one. A crash leaves the old log or the new."""

    def set_aside(self, damage: str) -> None:
        """Move a damaged log to where only `salvage_set_aside` reads it."""

    def salvage(self) -> Salvage | None:
        """What can be read of this log, once `load` has found it damaged."""

    def salvage_set_aside(self) -> Salvage | None:
        """The most that can be read of any log that was set aside as damaged."""


def load_with_id(storage: LogStorage, new_id: str) -> PersistedState:
    """Load a log, and give it the new id if it is blank."""
    saved = storage.load()
    if not saved.hard_state.id:
        saved = saved._replace(hard_state=replace(saved.hard_state, id=new_id))
        storage.write(LogWrite(saved.hard_state, None, len(saved.entries), ()))
    return saved


class SqliteLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._head = HeadRow()
        self._head_copy: int | None = None
        with suppress(DamagedLog), self._checked():  # the first use raises it again
            self._connection()

    def load(self) -> PersistedState:
        with self._checked():
            # Otherwise it would read SQLite's cache, and the kernel's.
            self.close()
            _drop_from_page_cache(self._path)
            db = self._connection()
            (report,) = db.execute("PRAGMA integrity_check(1)").fetchone()
            if report != "ok":
                raise DamagedLog(f"SQLite reports: {report.splitlines()[-1]}")
            snapshot = self._head.snapshot
            chunks = (
                tables.select_chunk(db, snapshot.last.index, number)
                for number in range(snapshot.chunks)
            )
            return rows.read_log(self._head, tables.select_entries(db), chunks)

    def write(self, write: LogWrite) -> None:
        entries = [rows.entry_row(*placed) for placed in enumerate(write.entries, write.after + 1)]
        with self._checked():
            db, last_index = self._connection(), write.after + len(entries)
            snapshot = write.snapshot or self._head.snapshot
            head = HeadRow(write.hard_state, snapshot, last_index, self._head.writes + 1)
            head_row = rows.head_row(head)
            with db:
                if write.snapshot:
                    db.execute("DELETE FROM entries WHERE id <= ?", [snapshot.last.index])
                    db.execute("DELETE FROM chunks WHERE snapshot < ?", [snapshot.last.index])
                tables.write_head(db, head_row)
                db.execute("DELETE FROM entries WHERE id > ?", [write.after])
                db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entries)
            self._head = head
            self._copy_head(head_row)

    def write_chunk(self, snapshot: int, number: int, reader: str, content: bytes) -> None:
        row = rows.chunk_row(snapshot, number, reader, content)
        with self._checked(), self._connection() as db:
            db.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?, ?)", row)

    def read_chunk(self, snapshot: int, number: int) -> StoredChunk | None:
        with self._checked():
            row = tables.select_chunk(self._connection(), snapshot, number)
            return rows.read_chunk(snapshot, number, row) if row else None

    def rewrite(self, saved: PersistedState, chunks: Sequence[StoredChunk]) -> None:
        draft_path = self._path.with_name(f"{self._path.name}.partial")
        index = saved.snapshot.last.index
        with self._checked():
            _remove_log(draft_path)
            try:
                with closing(SqliteLog(draft_path)) as draft:
                    # The count goes on, or the copy of the old head would be ahead of it.
                    copy = tables.read_head_copy(self._path) or HeadRow()
                    draft._head = HeadRow(HardState(), writes=max(copy.writes, self._head.writes))
                    for number, chunk in enumerate(chunks):
                        draft.write_chunk(index, number, *chunk)
                    draft.write(LogWrite(saved.hard_state, saved.snapshot, index, saved.entries))
                    # Closing does this too, but says nothing if the disk is full.
                    draft._connection().execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self.close()
                tables.write_ahead_log(self._path).unlink(missing_ok=True)
                publish(draft_path, self._path)
            finally:
                _remove_log(draft_path)
            self._connection()
            self._copy_head(rows.head_row(self._head))

    def set_aside(self, damage: str) -> None:
        with self._checked():
            self.close()
            aside = DataFolder(self._path.parent).set_log_aside()
            (aside / DAMAGE_FILE).write_text(f"{damage}\n", errors="replace")
            self._head = HeadRow()
            # Keep the largest too: later logs may have been damaged before they were refilled.
            folders = self._damaged_logs()
            largest = max(folders, key=lambda f: sum(file.stat().st_size for file in f.iterdir()))
            for folder in folders[:-KEPT_DAMAGED_LOGS]:
                if folder != largest:
                    shutil.rmtree(folder)

    def salvage(self) -> Salvage | None:
        with self._checked():
            return salvage_file(self._path)

    def salvage_set_aside(self) -> Salvage | None:
        salvages = (salvage_file(folder / self._path.name) for folder in self._damaged_logs())
        return best_of(salvage for salvage in salvages if salvage)

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            if self._head_copy is not None:
                os.close(self._head_copy)
            self._db = self._head_copy = None

    def _connection(self) -> sqlite3.Connection:
        if self._db:
            return self._db
        copy, wal = tables.read_head_copy(self._path), tables.write_ahead_log(self._path)
        # SQLite would take it for a new database, and delete the write-ahead log.
        if not _size_bytes(self._path) and (copy or _size_bytes(wal)):
            raise DamagedLog("the file is empty or missing")
        if _forbids_writing(self._path):
            raise DamagedLog("file is not a database")
        wal_content = wal.read_bytes() if _size_bytes(wal) else b""
        db = tables.connect(self._path)
        try:
            self._head = self._prepare(db, copy)
        except BaseException:
            db.close()
            # Closing deletes it, with the frames that SQLite dropped and a salvage can use.
            if wal_content and not wal.exists():
                wal.write_bytes(wal_content)
            raise
        self._db = db
        return db

    def _prepare(self, db: sqlite3.Connection, copy: HeadRow | None) -> HeadRow:
        # Without shared memory, the write-ahead log also works on network file systems.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (found_format,) = db.execute("PRAGMA user_version").fetchone()
        # The copy was written in our format, so a number that is one bit off is no newer Shoal's.
        is_garbled = found_format < FORMAT or (found_format ^ FORMAT).bit_count() == 1
        if (copy and is_garbled) or (self._head.writes and found_format != FORMAT):
            raise DamagedLog("its format number has changed")
        require_format(found_format, FORMAT, self._path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        if found_format < FORMAT:
            tables.migrate(db, found_format)
        head = rows.read_head(tables.select_head(db))
        rows.require_latest_writes(head, copy)
        rows.require_latest_writes(head, self._head)
        return head

    def _copy_head(self, row: rows.Row) -> None:
        with suppress(OSError):  # the write itself has succeeded, and an old copy does no harm
            if self._head_copy is None:
                flags = os.O_WRONLY | os.O_CREAT
                self._head_copy = os.open(tables.head_copy(self._path), flags, 0o644)
            os.pwrite(self._head_copy, tables.encode_head_copy(row), 0)

    def _damaged_logs(self) -> list[Path]:
        """List the folders of the logs that were set aside, oldest first."""
        notes = self._path.parent.glob(f"*/{DAMAGE_FILE}")
        return [note.parent for note in sorted(notes, key=lambda note: note.stat().st_mtime_ns)]

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except UnicodeDecodeError as error:  # of an error message that quotes the schema
            raise DamagedLog("its schema is malformed") from error
        except OSError as error:
            if error.errno == errno.EIO:
                raise DamagedLog(error.strerror) from error
            kind = DiskFull if error.errno == errno.ENOSPC else Fatal
            raise kind(f"cannot use the log {self._path}: {error.strerror}") from error
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", None)
            if code in _DAMAGE_CODES:
                raise DamagedLog(str(error)) from error
            kind = DiskFull if code == sqlite3.SQLITE_FULL else Fatal
            raise kind(f"cannot use the log {self._path}: {error}") from error


def _size_bytes(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _forbids_writing(database: Path) -> bool:
    """Whether the file's write version is damaged, which SQLite reports as a read-only disk."""
    with suppress(FileNotFoundError), database.open("rb") as stream:
        return os.pread(stream.fileno(), 1, _WRITE_VERSION_OFFSET) > b"\2"
    return False


def _drop_from_page_cache(file: Path) -> None:
    with suppress(FileNotFoundError), file.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _remove_log(database: Path) -> None:
    for file in (database, tables.write_ahead_log(database), tables.head_copy(database)):
        file.unlink(missing_ok=True)
