"""The cache of thumbnails: one SQLite file beside the prepared models, within the same limit.

Any number of processes may share it. If it cannot be used, thumbnails are only made again.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

# The format version is in the name, so releases that share a cache never read each other's.
FILE_NAME = "thumbnails-1.sqlite"
# A thumbnail's time of use is written again only after this long, so that reading seldom writes.
USE_RESOLUTION_S = 3600
EVICTED_AT_ONCE = 64
_SETUP = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS thumbnails (key BLOB PRIMARY KEY, used_at REAL, jpeg BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON thumbnails (used_at);
"""


class ThumbnailCache:
    """Several threads may use it."""

    def __init__(self, root: Path, room_bytes: int) -> None:
        self._root, self._room_bytes = root, room_bytes
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def get(self, key: bytes) -> bytes | None:
        with self._ignoring_faults():
            database, now = self._open(), time.time()
            query = "SELECT used_at, jpeg FROM thumbnails WHERE key = ?"
            for used_at, jpeg in database.execute(query, [key]).fetchall():
                if used_at < now - USE_RESOLUTION_S:
                    database.execute("UPDATE thumbnails SET used_at = ? WHERE key = ?", [now, key])
                return bytes(jpeg)
        return None

    def put(self, key: bytes, jpeg: bytes) -> None:
        with self._ignoring_faults():
            self._open().execute(
                "REPLACE INTO thumbnails VALUES (?, ?, ?)", [key, time.time(), jpeg]
            )
        self.fit()

    def fit(self) -> None:
        """Evict the least recently used thumbnails until the file fits its room."""
        oldest = f"SELECT rowid FROM thumbnails ORDER BY used_at LIMIT {EVICTED_AT_ONCE}"
        evict = f"DELETE FROM thumbnails WHERE rowid IN ({oldest})"
        with self._ignoring_faults():
            while thumbnail_bytes(self._root) > self._room_bytes:
                if not self._open().execute(evict).rowcount:
                    self._remove()

    def _open(self) -> sqlite3.Connection:
        if not self._database:
            self._root.mkdir(parents=True, exist_ok=True)
            # The photos may be private.
            os.close(os.open(self._root / FILE_NAME, os.O_CREAT, 0o600))
            self._database = sqlite3.connect(
                self._root / FILE_NAME, timeout=1, isolation_level=None, check_same_thread=False
            )
            self._database.executescript(_SETUP)
        return self._database

    def _remove(self) -> None:
        self.close()
        (self._root / FILE_NAME).unlink(missing_ok=True)

    @contextmanager
    def _ignoring_faults(self) -> Iterator[None]:
        with self._lock, suppress(OSError):
            try:
                yield
            except sqlite3.OperationalError:  # it is busy, read-only or full, or has been removed
                self.close()
            except sqlite3.DatabaseError:  # it is damaged
                self._remove()


def thumbnail_bytes(root: Path) -> int:
    try:
        return (root / FILE_NAME).stat().st_size
    except OSError:
        return 0


def fit_thumbnails(root: Path, room_bytes: int) -> None:
    with closing(ThumbnailCache(root, room_bytes)) as cache:
        cache.fit()


def remove_thumbnails(root: Path, unused_since: float, dry_run: bool) -> int:
    """Remove the file unless it has changed since that time, and return the bytes that frees."""
    with suppress(OSError):
        if (status := (root / FILE_NAME).stat()).st_mtime <= unused_since:
            if not dry_run:
                (root / FILE_NAME).unlink()
            return status.st_size
    return 0
