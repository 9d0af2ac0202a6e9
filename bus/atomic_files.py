"""Files that survive a power cut, and the format version on everything stored."""

import ctypes
import os
from collections.abc import Collection
from pathlib import Path

import msgspec

from . import Fatal

FORMAT_FILE = "format"
# From this many files, one sync of their whole file system is quicker than one for each.
MANY_FILES = 16

_libc = ctypes.CDLL(None, use_errno=True)


class UnreadableFormat(Fatal):
    """Stored data that this release must not touch."""


def require_format(found: int, known: int, what: object) -> None:
    """Raise `UnreadableFormat` if stored data has a newer format than this release reads."""
    if found > known:
        raise UnreadableFormat(
            f"{what} has format {found}, from a newer Shoal; this one reads up to {known}. "
            "Upgrade Shoal to use it."
        )


def split_version(packed: bytes, known: int, what: object) -> tuple[int, msgspec.Raw]:
    """Split msgpack of [version, content]. Raises `UnreadableFormat` for a newer version."""
    version, content = msgspec.msgpack.decode(packed, type=tuple[int, msgspec.Raw])
    require_format(version, known, what)
    return version, content


def claim_folder(folder: Path, kind: str, version: int) -> None:
    """Mark a folder as holding `kind`, or check the mark that it has."""
    mark = folder / FORMAT_FILE
    if not mark.exists():
        make_folder(folder)
        write_whole(mark, f"{kind} {version}\n".encode(), folder / f"{FORMAT_FILE}.partial")
    found_kind, _, found = mark.read_text(errors="replace").strip().rpartition(" ")
    if found_kind != kind or not found.isdecimal():
        raise UnreadableFormat(f"{folder} is not a {kind}. Move it away or remove it.")
    require_format(int(found), version, folder)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        sync(folder.parent)


def write_whole(path: Path, data: bytes, draft: Path) -> None:
    """Write a file durably. A crash leaves it either as it was or complete."""
    try:
        draft.write_bytes(data)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Sync a finished draft, and rename it to `path`."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(paths: Collection[str], file_system: Path) -> None:
    if len(paths) < MANY_FILES:
        for path in paths:
            sync(path)
        return
    descriptor = os.open(file_system, os.O_RDONLY)
    try:
        if _libc.syncfs(descriptor):
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
    finally:
        os.close(descriptor)
