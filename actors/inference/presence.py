"""Telling a file that cannot be read from a source that has gone, such as a share or a server.

The first gets an error row. The second would give every input one, so its job waits instead.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from ..vision.sources import is_url, locate
from .blobs import MISSING, InputFile, InputPage

ANSWER_S = 2.5
# A slow read has its source looked at no more often.
RECHECK_S = 10.0


class SourceGone(Exception):
    def __init__(self, what: bytes, why: str, verb: str = "read") -> None:
        super().__init__(f"cannot {verb} {what.decode(errors='backslashreplace')}: {why}")


class Presence:
    """Its methods block, but not for long, and raise `SourceGone`."""

    def __init__(self, page: InputPage) -> None:
        self._page = page
        self._next_check_at = 0.0

    def require_folders(self) -> None:
        """Before any is read, since a read from a dead share would hang, and blame its image."""
        page = self._page
        files = (f for f in page.files if f.stamp != MISSING and not (f.error or is_url(f.path)))
        for root in {self._root(file) for file in files} - {None}:
            assert root is not None
            _within_time(partial(_require_folder, root), root)
        if page.witnesses:
            _within_time(partial(_require_any, page.witnesses), page.witnesses[0])

    def require(self, file: InputFile) -> None:
        if (root := self._root(file)) is None:
            return
        if not is_url(root):
            _within_time(partial(_require_folder, root), root)
        else:
            is_web = root.lower().startswith(b"http")
            _within_time(partial(_require_server if is_web else _require_prefix, root), root)

    def require_unless(self, file: InputFile, has_arrived: Callable[[], bool]) -> None:
        if time.monotonic() >= self._next_check_at:
            self._next_check_at = time.monotonic() + RECHECK_S
            try:
                self.require(file)
            except SourceGone:
                if not has_arrived():
                    raise

    def blame_source(self, file: InputFile, why: str) -> None:
        """Returns if it has none."""
        if (root := self._root(file)) is not None:
            raise SourceGone(root, why)

    def _root(self, file: InputFile) -> bytes | None:
        location = locate(self._page.base, file.path)
        roots = (locate(self._page.base, root) for root in self._page.roots)
        return max((root for root in roots if location.startswith(root)), key=len, default=None)


def _require_folder(folder: bytes) -> None:
    with os.scandir(folder) as entries:
        if next(entries, None) is None:  # as a mount point is
            raise OSError("it is empty")


def _require_any(paths: tuple[bytes, ...]) -> None:
    if not any(map(os.path.lexists, paths)):
        raise OSError("neither it nor the job's other files are here")


def _require_server(url: bytes) -> None:
    parts = urlsplit(os.fsdecode(url))
    port = parts.port or (443 if parts.scheme == "https" else 80)
    socket.create_connection((parts.hostname, port), ANSWER_S).close()


def _require_prefix(url: bytes) -> None:
    import fsspec

    system, path = fsspec.url_to_fs(os.fsdecode(url))
    system.invalidate_cache()
    if not system.exists(path):
        raise OSError("it does not exist")


def _within_time(check: Callable[[], None], what: bytes) -> None:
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
        if (error := outcome.exception(ANSWER_S)) is None:
            return
        why = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise SourceGone(what, why)
