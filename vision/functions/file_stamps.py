"""Stamps of the files that a function read for a row, which say whether the row is still current.

A worker stores them with the row, and the client compares them before it reuses the row.
"""

import glob
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice

MISSING = b""
# For a folder with too many files to look at. It never counts as unchanged.
UNKNOWN = b"?"
MAX_FILES_IN_FOLDER = 100_000

# By absolute path.
FileStamps = dict[bytes, bytes]


def stamp_of(path: bytes) -> bytes:
    """Hash the size and modification time of a file, or of all the files under a folder.

    A path with a `*` that names no file is a glob pattern, and stands for the files that match it.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        if b"*" in path and b"\0" not in path:
            return _stamp_of_all(glob.iglob(path))
        return MISSING
    if stat.S_ISDIR(status.st_mode):
        return _stamp_of_all(_files_under(path))
    return _hash(b"%d %d" % (status.st_size, status.st_mtime_ns))


def _stamp_of_all(paths: Iterator[bytes]) -> bytes:
    files = sorted(islice(filter(os.path.isfile, paths), MAX_FILES_IN_FOLDER + 1))
    if len(files) > MAX_FILES_IN_FOLDER:
        return UNKNOWN
    return _hash(b"\0".join(file + stamp_of(file) for file in files))


def _hash(facts: bytes) -> bytes:
    return hashlib.sha256(facts).digest()[:8]


def _files_under(folder: bytes) -> Iterator[bytes]:
    visited = set[bytes]()  # links may form a cycle
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        yield from (os.path.join(parent, name) for name in names)


class StampChecker:
    """Compares stored stamps with the files as they are now."""

    def __init__(self) -> None:
        # Most rows name the same few files.
        self._stamp_of = lru_cache(1024)(stamp_of)

    def first_changed(self, stamps: Mapping[bytes, bytes]) -> bytes | None:
        """Return the path of a file that has changed, if any has."""
        for path, stamp in stamps.items():
            if stamp == UNKNOWN or stamp != self._stamp_of(path):
                return path
        return None
