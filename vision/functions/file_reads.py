"""Watching which files a function reads, through Python's audit events.

This finds what the strings in its code do not show: a computed path, an input's sidecar file, or a
folder that it lists. A function may keep what it has read, so a file counts for later rows too,
unless it is named after its input. One from an input's own folder counts for that folder's rows.
"""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

from .code import FunctionCode
from .file_stamps import MISSING, FileStamps, stamp_of

# Of the files that count for later rows. Beyond it, their folders stand for them.
MAX_REMEMBERED = 16
_LISTING_EVENTS = "os.listdir", "os.scandir"
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR
_SYSTEM_FOLDERS = "/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/lib"
_CODE_SUFFIXES = b".py", b".pyc", b".so"


class _Accesses:
    """The absolute paths that were used in one call."""

    def __init__(self) -> None:
        self.read, self.listed, self.written = set[bytes](), set[bytes](), set[bytes]()


# Its `accesses` is set while a function runs on that thread.
_thread = threading.local()


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event != "open" and event not in _LISTING_EVENTS:
        return
    accesses = getattr(_thread, "accesses", None)
    if accesses is None or not isinstance(args[0], str | bytes | os.PathLike):
        return
    if event == "open":
        paths = accesses.written if args[2] & _WRITING_FLAGS else accesses.read
    else:
        paths = accesses.listed
    paths.add(os.path.abspath(os.fsencode(args[0])))


@cache
def _install_hook() -> None:
    """Add the audit hook once, since it cannot be removed."""
    sys.addaudithook(_on_audit_event)


class ReadTracker:
    """Tracks the files of one function in one worker."""

    def __init__(self, code: FunctionCode) -> None:
        _install_hook()
        self._code = code
        self._hashed_files = set(code.hashed_files)
        self._library_folders = _library_folders()
        # By the folder whose inputs they count for.
        self._remembered: dict[bytes, FileStamps] = {b"/": {}}

    @contextmanager
    def watching(self, input_path: str | None = None) -> Iterator[FileStamps]:
        """Watch one call on this thread. At its end, the dict has the stamps for its row."""
        stamps: FileStamps = {}
        _thread.accesses = accesses = _Accesses()
        try:
            yield stamps
        finally:  # also after a call that fails, since that may have loaded what later ones use
            _thread.accesses = None
            own = os.path.abspath(os.fsencode(input_path)) if input_path else b""
            stamps.update(self._stamps_after(accesses, own))

    def _stamps_after(self, accesses: _Accesses, own: bytes) -> FileStamps:
        folders = [b"/", *_parents(own)[:-1]]
        stamps: FileStamps = {}
        for remembered in (self._remembered.get(folder, {}) for folder in folders):
            for path in accesses.written:
                remembered.pop(path, None)
            stamps |= remembered
        sidecars = self._possible_sidecars(own)
        for path in sorted(sidecars | self._data_paths(accesses, own)):
            if path in accesses.written or path == own:
                continue
            if any(known in stamps for known in (path, *_parents(path))):
                continue
            stamps[path] = stamp_of(path)
            if not _is_named_after(path, own):
                is_beside = os.path.dirname(path) == os.path.dirname(own)
                self._remember(os.path.dirname(own) if is_beside else b"/", path, stamps[path])
        return stamps

    def _possible_sidecars(self, own: bytes) -> set[bytes]:
        """No audit event shows a test of whether a file exists, or a read in native code."""
        if not own:
            return set()
        stem = _stem(own)
        folders = os.path.dirname(own), *self._code.named_folders
        starts = own, *(os.path.join(folder, stem) for folder in folders)
        return {start + ending for start in starts for ending in self._code.name_endings}

    def _data_paths(self, accesses: _Accesses, own: bytes) -> set[bytes]:
        if not (accesses.read or accesses.listed):
            return set()
        files = {path for path in accesses.read if not path.endswith(_CODE_SUFFIXES)}
        # Imports list the folders of modules. The others here also hold the inputs or the output.
        modules = (module.path for module in self._code.modules.values())
        broad = {folder for path in (own, *modules) for folder in _parents(path)}
        broad |= {os.path.abspath(os.fsencode(folder)) for folder in (".", *sys.path)}
        return {
            path
            for path in (files | accesses.listed) - self._hashed_files - broad
            if not path.startswith(self._library_folders)
        }

    def _remember(self, folder: bytes, path: bytes, stamp: bytes) -> None:
        remembered = self._remembered.setdefault(folder, {})
        is_full = len(remembered) >= MAX_REMEMBERED
        # Temporary files are gone by now, and there may be a new one for each input.
        if stamp == MISSING and len(remembered) >= MAX_REMEMBERED // 2:
            return
        if not any(parent in remembered for parent in _parents(path)):
            remembered[path] = stamp
            if is_full:
                _replace_with_folder(remembered)


def _replace_with_folder(stamps: FileStamps) -> None:
    """Replace two or more paths by the deepest folder that holds them."""
    paths = sorted(stamps)
    folder = max((os.path.commonpath(pair) for pair in pairwise(paths)), key=len)
    for path in paths:
        if folder in _parents(path):
            del stamps[path]
    stamps[folder] = stamp_of(folder)


def _stem(path: bytes) -> bytes:
    return os.path.splitext(os.path.basename(path))[0]


def _is_named_after(path: bytes, own: bytes) -> bool:
    name, stem = os.path.basename(path), _stem(own)
    return bool(own) and name.startswith(stem) and not name[len(stem) :][:1].isalnum()


def _parents(path: bytes) -> list[bytes]:
    """List the folders that hold an absolute path, from the nearest to the root."""
    parents = []
    while (parent := os.path.dirname(path)) != path:
        parents.append(path := parent)
    return parents


def _library_folders() -> tuple[bytes, ...]:
    """Return the folders of the system, of installed packages, and of their downloads."""
    folders = [
        *_SYSTEM_FOLDERS,
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        os.path.expanduser("~/.cache"),
        *filter(None, map(os.getenv, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"))),
    ]
    return tuple(os.path.join(os.fsencode(folder), b"") for folder in folders)
