"""Deciding which of the files that a function has read count for each of its rows.

This finds what the strings in its code do not show: a computed path, an input's sidecar file, or a
folder that it lists. A function may keep what it has read, so a file counts for later rows too,
unless it is named after its input. One from an input's own folder counts for that folder's rows.
"""

import glob
import os
import site
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise

from shoal.vision.images.inputs import IMAGE_SUFFIXES

from .code import FunctionCode
from .file_accesses import FileAccesses, recording
from .file_stamps import MISSING, FileStamps, stamp_of

# Of the files that count for later rows. Beyond it, their folders stand for them.
MAX_REMEMBERED = 16
# The same, where such a folder also holds inputs or outputs, so that it would change too often.
MAX_REMEMBERED_IN_BUSY_FOLDER = 64
_SYSTEM_FOLDERS = (
    *("/proc", "/sys", "/dev", "/etc", "/lib", "/run/secrets", "/var/run"),
    *("/usr/bin", "/usr/lib", "/usr/share", "/usr/local/lib", "/usr/local/share"),
)
_MAX_OUTPUT_FILES = 100
_CODE_SUFFIXES = b".py", b".pyc", b".so"
# A shorter stem, such as "1", is part of too many other names.
_MIN_STEM_INSIDE_NAME = 4


class ReadTracker:
    """Tracks the files of one function in one worker."""

    def __init__(self, code: FunctionCode) -> None:
        self._code = code
        self._hashed_files = set(code.hashed_files)
        self._ignored_prefixes = _ignored_prefixes(code.folder)
        # By the folder whose inputs they count for.
        self._remembered: dict[bytes, FileStamps] = {b"/": {}}
        # Those that it has written an image or an input's own file to, and their parents.
        self._output_folders = set[bytes]()
        # The other files that it has written, such as a log.
        self._output_files = set[bytes]()

    @contextmanager
    def watching(self, input_path: str | None = None) -> Iterator[FileStamps]:
        """Watch one call on this thread. At its end, the dict has the stamps for its row."""
        stamps: FileStamps = {}
        accesses = FileAccesses()
        try:
            with recording(accesses):
                yield stamps
        finally:  # also after a call that fails, since that may have loaded what later ones use
            own = os.path.abspath(os.fsencode(input_path)) if input_path else b""
            stamps.update(self._stamps_after(accesses, own))

    def _stamps_after(self, accesses: FileAccesses, own: bytes) -> FileStamps:
        written = self._note_outputs(accesses, own)
        stamps: FileStamps = {}
        for folder in (b"/", *_parents(own)[:-1]):
            remembered = self._remembered.get(folder, {})
            for path in [p for p in remembered if p in written or p in self._output_folders]:
                del remembered[path]
            stamps |= remembered
        sidecars = self._possible_sidecars(own)
        for path in sorted((sidecars | self._data_paths(accesses, own)) - written - {own}):
            if any(known in stamps for known in (path, *_parents(path))):
                continue
            stamps[path] = stamp_of(path)
            if not (path in sidecars or _is_named_after(path, own)):
                self._remember(path, stamps[path], own)
        return stamps

    def _note_outputs(self, accesses: FileAccesses, own: bytes) -> set[bytes]:
        """Return the files that do not count for this row, because the function writes them."""
        # A copy, since a thread that the function started may still add to it.
        written = accesses.written.copy()
        for path in written:
            if _is_named_after(path, own) or os.fsdecode(path).lower().endswith(IMAGE_SUFFIXES):
                self._output_folders.update(_parents(path))
            elif len(self._output_files) < _MAX_OUTPUT_FILES:
                self._output_files.add(path)
        return written | self._output_files

    def _possible_sidecars(self, own: bytes) -> set[bytes]:
        """Guess the input's sidecar files, since no audit event shows a read in native code."""
        if not own:
            return set()
        replaced = own
        for old, new in self._code.replacements:
            replaced = replaced.replace(old, new)
        name = os.path.basename(own)
        paths = {own, replaced, *(os.path.join(one, name) for one in self._code.named_folders)}
        starts = {own, *(os.path.splitext(path)[0] for path in paths)}
        return paths | {start + ending for start in starts for ending in self._code.name_endings}

    def _data_paths(self, accesses: FileAccesses, own: bytes) -> set[bytes]:
        if not (accesses.read or accesses.listed or accesses.tested):
            return set()
        busy = self._busy_folders(own)
        paths = {path for path in accesses.tested - accesses.databases if not os.path.isdir(path)}
        paths |= accesses.read | set(filter(os.path.isdir, accesses.listed.copy()))
        for pattern in accesses.patterns.copy():
            folder, name = os.path.split(pattern)
            # Of a busy folder, only the names that it looks for count.
            if (folder in busy and name != b"*") or not os.path.isdir(folder):
                paths.add(pattern)
        if own and os.path.dirname(own) in accesses.listed:
            paths.add(glob.escape(os.path.splitext(own)[0]) + b"*")
        return {
            path
            for path in paths - self._hashed_files - busy
            if not (path.endswith(_CODE_SUFFIXES) or path.startswith(self._ignored_prefixes))
        }

    def _busy_folders(self, own: bytes) -> set[bytes]:
        """Return the folders that change for other reasons: of inputs, outputs and modules."""
        modules = (module.path for module in self._code.modules.values())
        folders = {folder for path in (own, *modules) for folder in _parents(path)}
        folders |= {os.path.abspath(os.fsencode(folder)) for folder in (".", *sys.path)}
        return folders | self._output_folders

    def _remember(self, path: bytes, stamp: bytes, own: bytes) -> None:
        is_beside = os.path.dirname(path) == os.path.dirname(own)
        remembered = self._remembered.setdefault(os.path.dirname(own) if is_beside else b"/", {})
        # Temporary files are gone by now, and there may be a new one for each input.
        if stamp == MISSING and len(remembered) >= MAX_REMEMBERED // 2:
            return
        if not any(parent in remembered for parent in _parents(path)):
            remembered[path] = stamp
            if len(remembered) > MAX_REMEMBERED:
                is_full = len(remembered) > MAX_REMEMBERED_IN_BUSY_FOLDER
                _replace_with_folder(remembered, () if is_full else self._busy_folders(own))


def _replace_with_folder(stamps: FileStamps, except_folders: Collection[bytes]) -> None:
    """Replace two or more paths by the deepest folder that holds them, if there is one."""
    paths = sorted(stamps)
    folders = (os.path.commonpath(pair) for pair in pairwise(paths))
    if folder := max((one for one in folders if one not in except_folders), key=len, default=b""):
        for path in paths:
            if folder in _parents(path):
                del stamps[path]
        stamps[folder] = stamp_of(folder)


def _is_named_after(path: bytes, own: bytes) -> bool:
    """Whether the input's name without its suffix is a word in the file's name, or its folder's."""
    if not own:
        return False
    stem = os.path.splitext(os.path.basename(own))[0]
    is_long, folder = len(stem) >= _MIN_STEM_INSIDE_NAME, os.path.dirname(path)
    if is_long and os.path.basename(folder) == stem and folder != os.path.dirname(own):
        return True
    before, found, after = os.path.basename(path).partition(stem)
    is_word = bool(found) and not (before[-1:].isalnum() or after[:1].isalnum())
    return is_word and (is_long or not before)


def _parents(path: bytes) -> list[bytes]:
    """List the folders that hold an absolute path, from the nearest to the root."""
    parents = []
    while (parent := os.path.dirname(path)) != path:
        parents.append(path := parent)
    return parents


def _ignored_prefixes(working_folder: bytes) -> tuple[bytes, ...]:
    """Return where the system and libraries keep their code, downloads, settings and logins."""
    folders = [
        *_SYSTEM_FOLDERS,
        *site.getsitepackages(),
        *(
            os.path.join(p, n)
            for p in (sys.prefix, sys.base_prefix)
            for n in ("lib", "share", "ssl")
        ),
        *filter(None, map(os.getenv, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"))),
    ]
    prefixes = [*(os.path.join(folder, "") for folder in folders), os.path.expanduser("~/.")]
    return tuple(p for p in map(os.fsencode, prefixes) if not working_folder.startswith(p))
