"""Writing fetched files. Each appears whole or not at all, and never outside its folder."""

import errno
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.actors.replication.api.blob_writer import PartialBlob
from shoal.actors.replication.messages import BlobRef
from shoal.client.errors import ShoalError
from shoal.client.outputs.drafts import (
    create_draft,
    lock_draft,
    new_draft_path,
    remove_abandoned_drafts,
)

WRITE_BEHIND_BYTES = 16 << 20


class NewFile:
    """A file that gets its name only in `keep`.

    Until then it is unnamed (`O_TMPFILE`), or where that fails, a draft (`outputs/drafts.py`).
    """

    def __init__(self, path: str) -> None:
        self._path, folder = path, os.path.dirname(path)
        self._draft: Path | None = None
        try:
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
        except OSError:  # NFS, for one, has no such files
            descriptor, self._draft = create_draft(folder)
        self.file = os.fdopen(descriptor, "r+b")

    def append(self, content: bytes) -> None:
        if (self.file.tell() + self.file.write(content)) % WRITE_BEHIND_BYTES == 0:
            # Starts the write-out, and lets go of what is on disk, so that memory is used again.
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def keep(self) -> None:
        self.file.flush()
        if not self._draft:
            with suppress(FileExistsError):
                return self._link(self._path)
        with suppress(FileNotFoundError):
            mode = os.lstat(self._path).st_mode
            if stat.S_ISREG(mode):
                os.fchmod(self.file.fileno(), mode & 0o777)
            # Or a power cut could leave neither the old content nor the new.
            os.fsync(self.file.fileno())
        # NFS reports a full disk only when a descriptor is closed.
        os.close(os.dup(self.file.fileno()))
        if not self._draft:
            lock_draft(self.file.fileno())
            self._draft = new_draft_path(os.path.dirname(self._path))
            self._link(self._draft)
        return os.replace(self._draft, self._path)

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        if self._draft:
            self._draft.unlink(missing_ok=True)

    def _link(self, path: str | Path) -> None:
        # Any folder's descriptor makes Python call linkat, which can follow the link.
        descriptor = self.file.fileno()
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


class FileSink:
    """The destination for one batch of files. Its methods block."""

    def __init__(
        self, paths: dict[str, BlobRef], folder: str | None, swept: set[str] | None = None
    ) -> None:
        """`paths` are absolute. No link may lead one of them out of `folder`, which is resolved."""
        swept = set() if swept is None else swept
        self.failures: dict[str, str] = {}
        self.paths: defaultdict[BlobRef, list[str]] = defaultdict(list)
        made = set()
        for path, blob in paths.items():
            with self.attempting(path):
                parent = os.path.dirname(path)
                if parent not in made:
                    if folder and not Path(parent).resolve().is_relative_to(folder):
                        raise OSError(f"a link leads out of {folder}")
                    os.makedirs(parent, exist_ok=True)
                    made.add(parent)
                if parent not in swept:
                    swept.add(parent)
                    remove_abandoned_drafts(parent)
                self.paths[blob].append(path)

    def write(self, blobs: Sequence[tuple[BlobRef, bytes]]) -> None:
        for blob, content in blobs:
            for path in self.paths[blob]:
                with self.attempting(path), _whole(path) as new:
                    new.file.write(content)

    def draft(self, blob: BlobRef) -> PartialBlob:
        return LargeFile(self, self.paths[blob])

    @contextmanager
    def attempting(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror or error}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # so would all the rest
                raise ShoalError(problem) from error
            self.failures[path] = problem


class LargeFile:
    """A blob that arrives in chunks. It is fetched once, however many paths it goes to."""

    def __init__(self, landing: FileSink, paths: list[str]) -> None:
        self._landing, self._paths = landing, list(paths)
        self._new: NewFile | None = None
        while self._paths and not self._new:
            self._path = self._paths.pop()
            with landing.attempting(self._path):
                self._new = NewFile(self._path)

    def append(self, content: bytes) -> None:
        if self._new and self._path not in self._landing.failures:
            with self._landing.attempting(self._path):
                self._new.append(content)

    def keep(self) -> None:
        failures = self._landing.failures
        if not self._new or self._path in failures:
            failures.update(dict.fromkeys(self._paths, failures[self._path]))
            return
        for path in self._paths:
            with self._landing.attempting(path), _whole(path) as copy:
                self._new.file.seek(0)
                shutil.copyfileobj(self._new.file, copy.file)
        with self._landing.attempting(self._path):
            self._new.keep()

    def discard(self) -> None:
        if self._new:
            self._new.discard()


@contextmanager
def _whole(path: str) -> Iterator[NewFile]:
    new = NewFile(path)
    try:
        yield new
        new.keep()
    finally:
        new.discard()
