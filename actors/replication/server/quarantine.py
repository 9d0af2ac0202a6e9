"""Where a node keeps the blobs that the catalog does not know, in case the catalog is wrong.

A blob in quarantine is no replica, and does not count as one. It leaves in one of four ways: it is
asked for, and becomes an ordinary copy again; the catalog orders it deleted; it has been there for
a day; or its space is needed. Every call blocks, and raises `OSError` if the disk fails.
"""

import errno
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from shoal.bus.atomic_files import sync_all

from .blob_files import blob_path, list_digests, move_blob

QUARANTINE_S = 24 * 3600.0
LISTED_AT_ONCE = 1000


class Quarantine(Protocol):
    blobs: int
    size_bytes: int

    def recount(self) -> None:
        """Measure it afresh, since a user may have emptied it by hand."""

    def digests(self, after: bytes, limit: int) -> list[bytes]: ...

    def age_s(self, digest: bytes) -> float:
        """For how long the blob has been here; 0 if it is not."""

    def restore(self, digests: Iterable[bytes]) -> int:
        """Move back the quarantined blobs that have no ordinary copy, and return their number."""

    def purge(self, digests: Iterable[bytes]) -> int:
        """Delete those that are here, and return their size."""


def purge_expired(quarantine: Quarantine) -> int:
    """Delete the blobs whose day is over, and return their size."""
    quarantine.recount()
    expired = (digest for digest in _all(quarantine) if quarantine.age_s(digest) >= QUARANTINE_S)
    return sum(quarantine.purge([digest]) for digest in expired)


def purge_early(quarantine: Quarantine, wanted_bytes: int) -> int:
    """Delete blobs until this much is freed or none is left, and return what was freed."""
    freed_bytes = 0
    for digest in _all(quarantine):
        if freed_bytes >= wanted_bytes:
            break
        freed_bytes += quarantine.purge([digest])
    else:
        quarantine.recount()
    return freed_bytes


def _all(quarantine: Quarantine) -> Iterator[bytes]:
    after = b""
    while page := quarantine.digests(after, LISTED_AT_ONCE):
        yield from page
        after = page[-1]


class QuarantineFolder:
    """The folder `quarantine` among the blobs. A file's modification time is when it came here."""

    def __init__(self, blob_folder: Path) -> None:
        self._blob_folder, self._folder = blob_folder, blob_folder / "quarantine"
        self._lock = threading.Lock()
        self.recount()

    def recount(self) -> None:
        with self._lock:
            digests = _all(self) if self._folder.exists() else ()
            sizes = [os.path.getsize(blob_path(self._folder, digest)) for digest in digests]
            self.blobs, self.size_bytes = len(sizes), sum(sizes)

    def digests(self, after: bytes, limit: int) -> list[bytes]:
        return list_digests(self._folder, after, limit)

    def age_s(self, digest: bytes) -> float:
        with suppress(FileNotFoundError):
            return time.time() - os.path.getmtime(blob_path(self._folder, digest))
        return 0.0

    def admit(self, digests: Iterable[bytes]) -> None:
        """Move these ordinary copies here."""
        for digest in digests:
            source = blob_path(self._blob_folder, digest)
            try:
                os.utime(source)
                self.purge([digest])
                with self._lock:
                    size_bytes = os.path.getsize(source)
                    move_blob(source, blob_path(self._folder, digest))
                    self._count(size_bytes, 1)
            except OSError as error:
                # On a full disk the copy stays where it is until the next reconciliation. A failed
                # order would hold up the later ones, which make room.
                if error.errno not in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
                    raise

    def restore(self, digests: Iterable[bytes]) -> int:
        restored = []
        for digest in digests:
            source, target = blob_path(self._folder, digest), blob_path(self._blob_folder, digest)
            with self._lock:
                if os.path.exists(source) and not os.path.exists(target):
                    size_bytes = os.path.getsize(source)
                    move_blob(source, target)
                    self._count(size_bytes, -1)
                    restored.append(target)
        if restored:
            folders = {str(self._blob_folder), *map(os.path.dirname, restored)}
            sync_all(folders, self._blob_folder)
        return len(restored)

    def purge(self, digests: Iterable[bytes]) -> int:
        freed_bytes = 0
        for digest in digests if self.blobs else ():
            path = blob_path(self._folder, digest)
            with self._lock, suppress(FileNotFoundError):
                size_bytes = os.path.getsize(path)
                os.unlink(path)
                self._count(size_bytes, -1)
                freed_bytes += size_bytes
        return freed_bytes

    def _count(self, size_bytes: int, sign: int) -> None:
        self.blobs += sign
        self.size_bytes += sign * size_bytes
