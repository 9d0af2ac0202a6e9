"""Recording the paths that a function uses during one call, through Python's audit events."""

import glob
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

_CHANGING_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class FileAccesses:
    """The absolute paths that were used in one call."""

    def __init__(self) -> None:
        self.read, self.listed, self.written = set[bytes](), set[bytes](), set[bytes]()
        # Those that it asked about, as with `os.path.exists`, and its glob patterns.
        self.tested, self.patterns = set[bytes](), set[bytes]()
        # SQLite's files. Only the code's strings show whether it reads or writes them.
        self.databases = set[bytes]()


# A worker runs one function at a time, but its other threads read files meanwhile.
_current: FileAccesses | None = None
_function_threads = WeakSet[threading.Thread]()
_original_stat, _original_start = os.stat, threading.Thread.start


@contextmanager
def recording(accesses: FileAccesses) -> Iterator[None]:
    """Record what this thread does, and the threads that it starts or has started."""
    global _current
    _install_hook()
    _function_threads.add(threading.current_thread())
    # These two have no audit event. Every test of whether a file exists calls `os.stat`.
    os.stat, threading.Thread.start = _recording_stat, _recording_start  # type: ignore[method-assign]
    _current = accesses
    try:
        yield
    finally:
        _current = None
        os.stat, threading.Thread.start = _original_stat, _original_start  # type: ignore[method-assign]


@cache
def _install_hook() -> None:
    """Add the audit hook once, since it cannot be removed."""
    sys.addaudithook(_on_audit_event)
    # `shutil` looks `os.stat` up in these.
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        functions.add(_recording_stat)


def _recording_stat(path: Any, **options: Any) -> os.stat_result:
    if (accesses := _current) and options.get("dir_fd") is None and _is_own_call():
        _add(accesses.tested, path)
    return _original_stat(path, **options)


def _is_own_call() -> bool:
    """Whether the user's code is asking. A library looks in dozens of places as it is imported."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
            return "-packages/" not in frame.f_code.co_filename
    return True


def _recording_start(self: threading.Thread) -> None:
    if threading.current_thread() in _function_threads:
        _function_threads.add(self)
    _original_start(self)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if not (accesses := _current):
        return
    if event == "open":
        _add(accesses.written if args[2] & _CHANGING_FLAGS else accesses.read, args[0])
    elif event in ("os.listdir", "os.scandir"):
        _add(accesses.listed, args[0])
    elif event == "os.rename":
        _add(accesses.written, args[1])
    elif event == "sqlite3.connect":
        _add(accesses.databases, args[0])
    elif event == "glob.glob" and _is_own_call():
        _add(accesses.patterns, args[0])
    elif event == "pathlib.Path.glob" and _is_own_call():
        _add(accesses.patterns, os.path.join(glob.escape(os.path.abspath(args[0])), args[1]))


def _add(paths: set[bytes], path: object) -> None:
    is_path = isinstance(path, str | bytes | os.PathLike)  # and not a file descriptor
    if is_path and threading.current_thread() in _function_threads:
        paths.add(os.path.abspath(os.fsencode(path)))  # type: ignore[arg-type]
