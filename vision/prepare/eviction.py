"""Listing the cache of prepared models, and removing what no process uses.

`cache.py` describes the locks that make this safe between processes. Only files with the names that
Shoal gives are touched, since SHOAL_CACHE may name a folder that has other things in it.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shoal.bus.file_locks import EXCLUSIVE_IF_FREE, locked

from .cache import DRAFT_SUFFIX, LOCK_SUFFIX, MANIFEST_FILE, MODELS_FOLDER, building_lock
from .thumbnail_cache import fit_thumbnails

_KEY = re.compile("[0-9a-f]{32}")
# Release 0.1.0 kept images and weights that it had fetched from a cluster in these folders.
_FETCHED_FOLDERS = "samples", "weights"
_FETCHED_FILE = re.compile(r"[0-9a-f]{64}|\.shoal-[0-9a-f]{16}\.partial")


@dataclass(frozen=True)
class StoredEntry:
    folder: Path
    size_bytes: int
    # As `time.time()` gives it.
    used_at: float


def list_entries(root: Path) -> list[StoredEntry]:
    """The finished entries, from the least recently used to the most."""
    entries = []
    for folder in _entry_folders(root):
        with suppress(OSError):
            used_at = (folder / MANIFEST_FILE).stat().st_mtime
            entries.append(StoredEntry(folder, size_of(folder), used_at))
    return sorted(entries, key=lambda entry: entry.used_at)


def is_in_use(entry: StoredEntry) -> bool:
    try:
        with locked(entry.folder / MANIFEST_FILE, os.O_RDWR, EXCLUSIVE_IF_FREE):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def evict(entry: StoredEntry) -> bool:
    """Remove the entry unless it is in use, and say whether it was removed. Raises `OSError`."""
    manifest = entry.folder / MANIFEST_FILE
    try:
        with building_lock(entry.folder, EXCLUSIVE_IF_FREE):
            with locked(manifest, os.O_RDWR, EXCLUSIVE_IF_FREE):
                # Without its manifest, the rest is a leftover, even if this process is killed now.
                manifest.unlink()
            shutil.rmtree(entry.folder)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True


def trim(root: Path, limit_bytes: int) -> None:
    """Remove leftovers, and evict the least recently used entries until the rest fit the limit."""
    remove_leftovers(root)
    entries = list_entries(root)
    # An entry that is over the limit by itself must not push all the others out before it goes.
    excess_bytes = sum(e.size_bytes for e in entries if e.size_bytes <= limit_bytes) - limit_bytes
    for entry in entries:
        with suppress(OSError):  # a cache that is read-only, or another user's, still serves
            if entry.size_bytes > limit_bytes:
                evict(entry)
            elif excess_bytes > 0 and evict(entry):
                excess_bytes -= entry.size_bytes
    fit_thumbnails(root, thumbnail_room_bytes(root, limit_bytes))


def thumbnail_room_bytes(root: Path, limit_bytes: int) -> int:
    """Thumbnails are quick to make again, so they get only what the models leave."""
    return max(0, limit_bytes - sum(entry.size_bytes for entry in list_entries(root)))


def remove_leftovers(root: Path, dry_run: bool = False) -> int:
    """Remove what killed conversions and earlier releases left, and return its size in bytes."""
    size_bytes = 0
    for folder in _entry_folders(root):
        with suppress(OSError):
            size_bytes += _remove_unfinished(folder, dry_run)
    for name in _FETCHED_FOLDERS:
        with suppress(OSError):
            for file in filter(_is_fetched_file, list((root / name).iterdir())):
                size_bytes += file.stat().st_size
                if not dry_run:
                    file.unlink()
            if not dry_run:
                (root / name).rmdir()
    return size_bytes


def size_of(folder: Path) -> int:
    """The bytes of the files under a folder. Links are not followed."""
    size_bytes = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                size_bytes += os.lstat(os.path.join(parent, name)).st_size
    return size_bytes


def _remove_unfinished(folder: Path, dry_run: bool) -> int:
    """Remove an entry's drafts, and return their size.

    Raises `BlockingIOError` while it is being built.
    """
    if not (any(_unfinished_parts(folder)) or folder.with_suffix(LOCK_SUFFIX).exists()):
        return 0
    with building_lock(folder, EXCLUSIVE_IF_FREE):
        parts = list(_unfinished_parts(folder))
        size_bytes = sum(map(size_of, parts))
        if not dry_run:
            for part in parts:
                shutil.rmtree(part)
    return size_bytes


def _unfinished_parts(folder: Path) -> Iterator[Path]:
    if folder.with_suffix(DRAFT_SUFFIX).is_dir():
        yield folder.with_suffix(DRAFT_SUFFIX)
    if folder.is_dir() and not (folder / MANIFEST_FILE).exists():
        yield folder


def _entry_folders(root: Path) -> list[Path]:
    """The place of each entry that has a folder, a draft or a lock file."""
    keys = {path.stem for path in (root / MODELS_FOLDER).glob("*") if _KEY.fullmatch(path.stem)}
    return [root / MODELS_FOLDER / key for key in sorted(keys)]


def _is_fetched_file(path: Path) -> bool:
    return _FETCHED_FILE.fullmatch(path.name) is not None
