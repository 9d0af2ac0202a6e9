"""Finding the images in a folder, or that match a glob, in the order of their names."""

import errno
import glob
import os
import stat
from collections.abc import Iterator
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from shoal.actors.inference.formats import MISSING, InputFile
from shoal.actors.replication.api.globs import GlobPattern, is_hidden
from shoal.bus.atomic_files import FORMAT_FILE
from shoal.vision.images.inputs import IMAGE_SUFFIXES

from .filters import EXPORTED, HIDDEN, REPEATED, InputFilter

_FILE, _FOLDER, _LINK = "file", "folder", "link"

MAX_RUN_FILES = 250
# In the folder of an export. Its links to the photos that are being searched are not new inputs.
EXPORT_MARK = ".shoal-export"

Identity = tuple[int, int]
# A path, how much of the glob it matches, and whether it is a file, a folder or a link.
Found = tuple[str, set[int], str]


class UnreadableFolder(NamedTuple):
    path: str
    error: OSError

    def as_input(self) -> InputFile:
        """Return an input whose error row names the folder."""
        reason = f"cannot read the folder: {self.error.strerror or self.error}"
        return InputFile(os.fsencode(self.path), MISSING, error=reason)


class PlainImages(NamedTuple):
    """Neighbouring files in one folder, which are stamped together because that is faster."""

    # The folder, with its slash.
    prefix: str
    names: list[str]


Walked = str | PlainImages | UnreadableFolder


class Walker:
    def __init__(self, input_filter: InputFilter, own_files: set[str]) -> None:
        self._filter = input_filter
        self._own_files = own_files
        self._own_names = {os.path.basename(path) for path in own_files}

    def images_in(self, folder: str) -> Iterator[Walked]:
        return self._search(folder, GlobPattern([]))

    def matches(self, pattern: str) -> Iterator[Walked]:
        """Expand a glob as a shell would, and search each folder that matches."""
        parts = [*Path(pattern).parts, *(["**"] if pattern.endswith("/") else [])]
        fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
        root = os.path.join("", *fixed)
        try:
            os.stat(os.path.join(root, "."))
        except (FileNotFoundError, NotADirectoryError):
            return iter(())
        except OSError as error:
            return iter([UnreadableFolder(root or ".", error)])
        return self._search(root, GlobPattern(parts[len(fixed) :]), pattern)

    def _search(self, root: str, pattern: GlobPattern, text: str = "") -> Iterator[Walked]:
        """Search depth first. Unlike the standard library's glob, this enters no folder twice.

        `text` is the glob as the user gave it.
        """
        real, skipped = Path(os.path.realpath(root)), self._filter.skipped
        # A link to a folder above would bring in everything beside the one that was asked for.
        seen = {_identity(folder) for folder in real.parents}
        stack: list[Iterator[PlainImages | Found]] = [iter([(root, {0}, _FOLDER)])]
        exports: tuple[str, ...] = ()
        while stack:
            if (entry := next(stack[-1], None)) is None:
                stack.pop()
                continue
            if isinstance(entry, PlainImages):
                yield entry
                continue
            path, places, kind = entry
            try:
                identity = _folder_identity(path, kind)
                if (
                    kind is _LINK
                    and not text
                    and path.startswith(exports)
                    and _leads_into(path, real)
                ):
                    skipped[EXPORTED] += 1
                elif identity is None:
                    if pattern.end in places and self._filter.accepts(path, text):
                        yield path
                elif identity in seen:
                    skipped[REPEATED] += 1
                else:
                    seen.add(identity)
                    kinds = _kinds_by_name(path)
                    exports += (os.path.join(path, ""),) if kinds.pop(EXPORT_MARK, None) else ()
                    stack.append(self._entries(root, path, kinds, pattern, places))
            except OSError as error:
                yield UnreadableFolder(path or ".", error)

    def _entries(
        self, root: str, folder: str, kinds: dict[str, str], pattern: GlobPattern, places: set[int]
    ) -> Iterator[PlainImages | Found]:
        """Yield the files that are plainly images in runs, and the other entries one by one."""
        prefix, names = os.path.join(folder, ""), sorted(kinds)
        takes_all = pattern.end in places and not self._filter.has_exclusions
        are_plain = [
            takes_all and kinds[n] is _FILE and n[0] != "." and n.lower().endswith(IMAGE_SUFFIXES)
            for n in names
        ]
        start = 0
        for is_plain, run in groupby(are_plain):
            some = names[start : (start := start + len(list(run)))]
            if is_plain:
                for first in range(0, len(some), MAX_RUN_FILES):
                    yield PlainImages(prefix, some[first : first + MAX_RUN_FILES])
            else:
                for name in (name for name in some if not self._is_own(folder, name)):
                    yield from self._other(root, prefix + name, kinds[name], pattern, places)

    def _other(
        self, root: str, path: str, kind: str, pattern: GlobPattern, places: set[int]
    ) -> Iterator[Found]:
        name = os.path.basename(path)
        if kind is _FOLDER and _is_run_folder(path):
            return
        if reached := pattern.step(places, name):
            if not self._filter.excludes(path, root):
                yield path, reached, kind
        elif is_hidden(name) and pattern.would_match(places, name):
            self._filter.skipped[HIDDEN] += 1

    def _is_own(self, folder: str, name: str) -> bool:
        return (
            name in self._own_names
            and os.path.realpath(os.path.join(folder, name)) in self._own_files
        )


def _leads_into(link: str, folder: Path) -> bool:
    return Path(os.path.realpath(link)).is_relative_to(folder)


def _is_run_folder(path: str) -> bool:
    return path.endswith(".shoal") and os.path.isfile(os.path.join(path, FORMAT_FILE))


def _kinds_by_name(folder: str) -> dict[str, str]:
    with os.scandir(folder or ".") as entries:
        return {
            entry.name: _FILE if entry.is_file(follow_symlinks=False) else _kind(entry)
            for entry in entries
        }


def _kind(entry: os.DirEntry[str]) -> str:
    """Return an entry's type, which most file systems give without another system call."""
    if entry.is_symlink():
        return _LINK
    return _FOLDER if entry.is_dir() else _FILE


def _folder_identity(path: str, kind: str) -> Identity | None:
    """Return None for a file. Raises `OSError` for a folder that cannot be reached."""
    if kind == _FILE:
        return None
    try:
        status = os.stat(path or ".")
    except OSError as error:
        if kind == _FOLDER or _may_lead_to_a_folder(path, error):
            raise
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None


def _may_lead_to_a_folder(link: str, error: OSError) -> bool:
    """Guess from its name whether a broken link led to a folder, as on an unplugged drive."""
    if error.errno == errno.ELOOP or link.lower().endswith(IMAGE_SUFFIXES):
        return False
    return error.errno != errno.ENOENT or not os.path.splitext(link)[1]


def _identity(folder: Path) -> Identity | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino
