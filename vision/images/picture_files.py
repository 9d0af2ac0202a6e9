"""Writing an image-to-image model's pictures without replacing anything of the user's.

Each picture ends with a mark: a private PNG chunk that holds a hash of the rest of the file and of
a key, which stands for the model, the input's folder and the picture's name. So any worker or later
run can tell from a file alone that the same work wrote it, and that nobody has changed it since.
"""

import hashlib
import os
import re
import stat
import struct
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shoal.bus.atomic_files import make_folder, sync

MARK_FORMAT = 1
# A picture waits here, beside its place, when it cannot be written as a file with no name.
DRAFTS_FOLDER = ".shoal-drafts"
# No writer takes this long over one picture.
ABANDONED_AFTER_S = 600.0
# Each further try follows a race with another writer in the same folder.
MAX_DRAFT_TRIES = 20

# The letters' cases tell readers to pass over the chunk, and editors not to copy it.
_MARK_TYPE = b"shOL"
_HASH_BYTES = 16
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
# The mark's length, type, format, hash and checksum, and then the end of the PNG.
_TAIL_BYTES = 4 + 4 + 1 + _HASH_BYTES + 4 + len(_END_CHUNK)
# Release 0.1.0 kept its drafts among the pictures.
_LOOSE_DRAFT = re.compile(r"\.[0-9a-f]{32}\.partial")


class NameTaken(Exception):
    """A picture's name belongs to a file that it may not replace."""


def name_taken(name: str) -> str:
    """Return the reason to give the user for `NameTaken`."""
    return (
        f"{name} is in the way: this run did not write it, or it has been changed since. "
        "Choose another place for the pictures, or add --overwrite to replace it."
    )


def with_mark(png: bytes, key: bytes | None) -> bytes:
    """Add the mark to a PNG. A job that release 0.1.0 submitted has no keys, and gets no marks."""
    if key is None:
        return png
    body = png.removesuffix(_END_CHUNK)
    return body + _tail(body, key)


def has_mark(content: bytes, key: bytes | None) -> bool:
    return key is not None and content[-_TAIL_BYTES:] == _tail(content[:-_TAIL_BYTES], key)


def mark_of(content: bytes) -> bytes:
    """Return the hash in a picture's mark, or b"" if it has none. Its last bytes are enough."""
    tail = content[-_TAIL_BYTES:]
    return tail[9 : 9 + _HASH_BYTES] if tail[4:8] == _MARK_TYPE else b""


def is_still_there(path: str, mark: bytes) -> bool:
    """Whether the picture exists, and no other run has replaced it. The user may have edited it."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return mark_of(file.read()) in (mark, b"")
    except OSError:
        return False


def is_own_picture(path: Path, key: bytes | None) -> bool:
    """Whether the file has the mark of this key. A link or a file that cannot be read has none."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                file.seek(-_TAIL_BYTES, os.SEEK_END)
                if _MARK_TYPE in file.read():  # or a user's file of any size would be read whole
                    file.seek(0)
                    return has_mark(file.read(), key)
    return False


def write_picture(path: Path, content: bytes, key: bytes | None, overwrite: bool) -> None:
    """Put the marked picture on disk, whole or not at all. Raises `NameTaken` or `OSError`."""

    def may_replace() -> bool:
        return overwrite or is_own_picture(path, key) or _has_content(path, content)

    make_folder(path.parent)
    if os.path.lexists(path) or not _write_new_file(path, content):
        _write_through_draft(path, content, may_replace)
    sync(path.parent)


def remove_abandoned_drafts(folder: Path) -> None:
    """Remove what killed workers left in a folder of pictures."""
    with suppress(OSError):
        for name in filter(_LOOSE_DRAFT.fullmatch, os.listdir(folder)):
            (folder / name).unlink()
    _remove_drafts(folder / DRAFTS_FOLDER, None)


def _tail(body: bytes, key: bytes) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(body)
    data = bytes([MARK_FORMAT]) + digest.digest()[:_HASH_BYTES]
    checksum = zlib.crc32(_MARK_TYPE + data)
    return struct.pack(f">I4s{len(data)}sI", len(data), _MARK_TYPE, data, checksum) + _END_CHUNK


def _has_content(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        return path.lstat().st_size == len(content) and path.read_bytes() == content
    return False


def _write_new_file(path: Path, content: bytes) -> bool:
    """Write a file that has no name until it is whole, so that a kill leaves nothing behind.

    Returns False if the name has been taken, or if the file system has no such files, as with NFS.
    """
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        return False
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)
        try:
            # Given any folder descriptor, Python calls linkat, which can follow this link.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        except OSError:
            return False
    return True


def _write_through_draft(path: Path, content: bytes, may_replace: Callable[[], bool]) -> None:
    """Write a hidden draft and rename it.

    Whoever writes the picture again removes an earlier draft.
    """
    drafts = path.parent / DRAFTS_FOLDER
    prefix = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    draft = drafts / f"{prefix}-{uuid.uuid4().hex}.partial"
    try:
        for tries_left in reversed(range(MAX_DRAFT_TRIES)):
            with suppress(FileExistsError):
                os.mkdir(drafts)
            try:
                draft.write_bytes(content)
                sync(draft)
                return _publish(draft, path, may_replace)
            except FileNotFoundError:  # another writer has removed the draft or its empty folder
                if not tries_left:
                    raise
    finally:
        _remove_drafts(drafts, prefix)


def _publish(draft: Path, path: Path, may_replace: Callable[[], bool]) -> None:
    try:
        os.link(draft, path)  # unlike a rename, this never replaces a file
    except OSError:  # the name is taken, or the file system has no links, as with FAT
        if os.path.lexists(path) and not may_replace():
            raise NameTaken from None
        draft.replace(path)


def _remove_drafts(drafts: Path, prefix: str | None) -> None:
    """Remove the drafts with this prefix and the abandoned ones, and then their folder if empty."""
    with suppress(OSError):
        for draft in drafts.glob("*.partial"):
            with suppress(FileNotFoundError):
                is_abandoned = time.time() - draft.lstat().st_mtime > ABANDONED_AFTER_S
                if is_abandoned or draft.name.partition("-")[0] == prefix:
                    draft.unlink()
        drafts.rmdir()
