"""A node's cache of tasks' files, named by digest and shared by its runners. Every call blocks.

A task gets copies, so nothing that it does can spoil the cache, or the replicas linked into it.
"""

import os
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shoal.actors.replication.messages import BlobRef

MAX_BYTES = 20 << 30
# The cache's largest share of the space that would be free without it.
MAX_SHARE = 0.25
# The cache is swept again once this many bytes have been copied out of it or moved into it.
SWEEP_BYTES = 128 << 20
# A file used more recently is never deleted, since it may be about to be copied to a task.
MIN_AGE_S = 30.0


class TaskFileCache:
    def __init__(self, folder: Path) -> None:
        # A sweep is due at once, or runners that each live for one small task would never sweep.
        self._folder, self._passed_bytes = folder, SWEEP_BYTES

    def copy_out(self, files: Iterable[tuple[Path, BlobRef]]) -> bool:
        """Copy cached files to these paths. Return False if one is no longer in the cache."""
        for path, blob in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                cached = self._folder / blob.digest.hex()
                os.utime(cached)
                shutil.copyfile(cached, path)
            except FileNotFoundError:
                return False
            self._count(blob)
        return True

    def take_in(self, files: Iterable[tuple[Path, BlobRef]]) -> None:
        """Move a task's output files into the cache.

        Links are skipped: their targets are not ours.
        """
        for path, blob in files:
            with suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and path.resolve() == path:
                    self._folder.mkdir(exist_ok=True)
                    os.utime(path)
                    path.replace(self._folder / blob.digest.hex())
                    self._count(blob)

    def sweep(self) -> None:
        """Delete the least recently used files until the cache is within its limit."""
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        size_bytes = sum(size for _, size, _ in files)
        limit = min(MAX_BYTES, MAX_SHARE * (shutil.disk_usage(self._folder).free + size_bytes))
        for used_at, size, path in sorted(files):
            if size_bytes <= limit or used_at > time.time() - MIN_AGE_S:
                break
            path.unlink(missing_ok=True)
            size_bytes -= size

    def _count(self, blob: BlobRef) -> None:
        self._passed_bytes += blob.size_bytes
        if self._passed_bytes > SWEEP_BYTES:
            self._passed_bytes = 0
            self.sweep()
