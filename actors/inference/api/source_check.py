"""Telling a file that cannot be read from a source that has gone, such as a drive or a server.

A bad file gets an error row. A source that has gone would give one to every input in it, so its
job waits instead, and `shoal run` stops. A local file's source is the folder that holds it, at
any depth: that folder has gone if it is missing, if its device fails, or if it is empty, as a mount
point is once its drive is unplugged.
"""

import errno
import os
import socket
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from urllib.parse import urlsplit

from shoal.actors.inference.formats import MISSING, InputFile, InputPage
from shoal.vision.images.inputs import container_of, is_url, is_web, locate

# A slow read has its source looked at no more often.
RECHECK_S = 10.0
# How many files of a folder are tried before its device is blamed for a failed read.
NEIGHBOURS_TRIED = 8

# What a drive or a share that has gone gives for every file. One bad sector also gives EIO.
DEVICE_ERRORS = frozenset(
    {
        *(errno.EIO, errno.ENODEV, errno.ENXIO, errno.ENOMEDIUM, errno.EREMOTEIO),
        *(errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.ETIMEDOUT),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
        *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET),
    }
)


class SourceGone(Exception):
    def __init__(self, what: bytes, why: str, verb: str = "read") -> None:
        super().__init__(f"cannot {verb} {what.decode(errors='backslashreplace')}: {why}")


class SourceCheck:
    """Checks the sources of a page's files. Each method blocks briefly, and raises `SourceGone`."""

    def __init__(self, page: InputPage) -> None:
        self._page = page
        self._next_check_at = 0.0

    def require_folders(self) -> None:
        """Check the folders before any file is read, since a read from a dead share would hang."""
        page = self._page
        first_by_root: dict[bytes | None, InputFile] = {}
        for file in page.files:
            if file.version_tag != MISSING and not (file.error or file.held or is_url(file.path)):
                first_by_root.setdefault(self._root(file), file)
        for file in first_by_root.values():
            self._require(file, require_folder_of)
        if page.probe_paths:
            check = partial(_require_any, page.probe_paths)
            _within_time(check, page.probe_paths[0], page.source_timeout_s)

    def require(self, file: InputFile) -> None:
        """Check the source of a file that could not be read."""
        self._require(file, require_readable_folder_of)

    def require_unless(self, file: InputFile, has_arrived: Callable[[], bool]) -> None:
        """Check the source of a file that is slow to read, unless the file arrives meanwhile."""
        if time.monotonic() >= self._next_check_at and file.version_tag != MISSING:
            self._next_check_at = time.monotonic() + RECHECK_S
            try:
                self._require(file, require_folder_of)
            except SourceGone:
                if not has_arrived():
                    raise

    def blame_source(self, file: InputFile, why: str) -> None:
        """Raise `SourceGone` for the file's folder or server.

        Does nothing if the file is under none of the page's `roots`.
        """
        if (root := self._root(file)) is not None:
            raise SourceGone(root, why)

    def _require(self, file: InputFile, check_folder: Callable[[bytes, bool], None]) -> None:
        page, root = self._page, self._root(file)
        if file.held or (page.skips_missing and root is None):
            return
        location = container_of(locate(page.base, file.path))
        folder = _folder_of(location)
        is_only_file = file.path in page.only_files
        if root is not None and is_url(root):
            require_url(root, page.source_timeout_s)
        elif root is not None:
            # The dot makes the call fail for a folder that this node may not enter.
            _within_time(partial(os.stat, root + b"."), root, page.source_timeout_s)
        path = local_path(location)
        if path is not None:
            _within_time(partial(check_folder, path, is_only_file), folder, page.source_timeout_s)
        elif root not in (None, folder) and not is_only_file and not is_web(location):
            require_url(folder, page.source_timeout_s)

    def _root(self, file: InputFile) -> bytes | None:
        location = container_of(locate(self._page.base, file.path))
        roots = (locate(self._page.base, root) for root in self._page.roots)
        return max((root for root in roots if location.startswith(root)), key=len, default=None)


def local_path(location: bytes) -> bytes | None:
    """Return the path of a local file or a file:// URL, and None for any other URL."""
    path = location.removeprefix(b"file://")
    return None if is_url(path) else path


def only_files(files: Iterable[InputFile]) -> frozenset[bytes]:
    """Return the paths whose folder holds none of the other files, at any depth."""
    folders = {file.path: _folder_of(file.path) for file in files}
    counts = Counter(folders.values())
    parents = set()
    for folder in counts:
        while folder:
            folder = _parent_of(folder)
            if folder in parents:
                break
            parents.add(folder)
    return frozenset(
        path for path, folder in folders.items() if counts[folder] == 1 and folder not in parents
    )


def require_folder_of(path: bytes, is_only_file: bool = False) -> None:
    """Raise `SourceGone` if the folder that held the file, or the target of a link, has gone.

    Deleting a folder's only file leaves it empty, so with `is_only_file` that proves nothing.
    """
    folder = _real_folder_of(path)
    try:
        if not is_empty(folder) or is_only_file or os.path.exists(path):
            return
    except PermissionError:
        return  # the folder is there, and each file's row says why it cannot be read
    except OSError as error:
        raise _highest_gone(folder, error) from None
    raise SourceGone(folder, "it is empty")


def require_readable_folder_of(path: bytes, is_only_file: bool = False) -> None:
    """Do what `require_folder_of` does, and also raise if the folder's device fails for every file
    tried.

    The kernel may go on listing a folder from memory after its device has gone.
    """
    require_folder_of(path, is_only_file)
    error = _device_error(path)
    if error is None:
        return
    folder, name = _real_folder_of(path), os.path.basename(os.path.realpath(path))
    neighbours = []
    with suppress(OSError), os.scandir(folder) as entries:
        others = (entry for entry in entries if entry.name != name and not entry.is_dir())
        neighbours = [entry.path for entry in islice(others, NEIGHBOURS_TRIED)]
    if all(map(_device_error, neighbours)) and (neighbours or error.errno != errno.EIO):
        raise SourceGone(folder, error.strerror or str(error))


def require_url(url: bytes, timeout_s: float) -> None:
    """Raise `SourceGone` unless the web server answers, or the prefix exists."""
    if is_web(url):
        _within_time(partial(_require_server, url, timeout_s), url, timeout_s)
    else:
        _within_time(partial(_require_prefix, url), url, timeout_s)


def is_empty(folder: bytes) -> bool:
    """Hidden files do not count, since a mount point may hold one such as `.keep`."""
    with os.scandir(folder) as entries:
        return all(entry.name.startswith(b".") for entry in entries)


def _folder_of(path: bytes) -> bytes:
    return path[: path.rfind(b"/") + 1]


def _parent_of(folder: bytes) -> bytes:
    return _folder_of(folder.rstrip(b"/"))


def _real_folder_of(path: bytes) -> bytes:
    return _folder_of(os.path.realpath(path) if os.path.islink(path) else path) or b"./"


def _highest_gone(folder: bytes, error: OSError) -> SourceGone:
    """Name the top of what has gone, since that is what the user must bring back."""
    while True:
        parent = _parent_of(folder)
        if not parent:
            break
        try:
            if is_empty(parent):
                return SourceGone(parent, "it is empty")
            break
        except PermissionError:
            break
        except OSError as parents_error:
            folder, error = parent, parents_error
    return SourceGone(folder, error.strerror or str(error))


def _device_error(path: bytes) -> OSError | None:
    """Read the file's first byte from its device, and return the error if the device fails."""
    try:
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                file.read(1)
    except OSError as error:
        if error.errno in DEVICE_ERRORS:
            return error
    return None


def _require_any(paths: tuple[bytes, ...]) -> None:
    if not any(map(os.path.lexists, paths)):
        raise OSError("neither it nor the job's other files are here")


def _require_server(url: bytes, timeout_s: float) -> None:
    from urllib.request import getproxies, proxy_bypass  # slow to import

    parts = urlsplit(os.fsdecode(url))
    proxy = getproxies().get(parts.scheme)
    if proxy and not proxy_bypass(parts.hostname or ""):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    socket.create_connection((parts.hostname, port), timeout_s).close()


def _require_prefix(url: bytes) -> None:
    import fsspec

    system, path = fsspec.url_to_fs(os.fsdecode(url))
    system.invalidate_cache()
    if not system.exists(path):
        raise OSError("it does not exist")


def _within_time(check: Callable[[], object], what: bytes, timeout_s: float) -> None:
    def run() -> None:
        try:
            check()
            outcome.set_result(None)
        except Exception as error:  # each file system has errors of its own
            outcome.set_exception(error)

    outcome: Future[None] = Future()
    threading.Thread(target=run, daemon=True).start()
    why = "it does not answer"
    with suppress(TimeoutError):
        if (error := outcome.exception(timeout_s)) is None:
            return
        if isinstance(error, SourceGone):
            raise error
        why = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise SourceGone(what, why)
