"""Finding the images in a folder, or that match a glob, in the order of their names."""

import fnmatch
import glob
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif"),
    *(".tif", ".tiff", ".bmp", ".avif", ".heic", ".heif", ".hif"),
)

HIDDEN = "hidden"
NOT_IMAGES = "not images"
REPEATED = "links to folders already searched"
UNREADABLE = "unreadable folders"

Identity = tuple[int, int]


def is_wanted(name: str, skipped: Counter[str]) -> bool:
    if not name.lower().endswith(IMAGE_SUFFIXES):
        skipped[NOT_IMAGES] += 1
        return False
    return True


class Walker:
    def __init__(self, skipped: Counter[str], own_files: set[str]) -> None:
        self._skipped = skipped
        self._own_files = own_files
        self._own_names = {os.path.basename(path) for path in own_files}

    def images_in(self, folder: str) -> Iterator[str]:
        for path, is_folder in self._walk(folder):
            if not is_folder and is_wanted(path, self._skipped):
                yield path

    def matches(self, pattern: str) -> Iterator[str]:
        """As a shell would expand it; a folder that matches is then searched."""
        root, parts = "/" * pattern.startswith("/"), [part for part in pattern.split("/") if part]
        while parts[-2:] == ["**", "*"] or parts[-1:] == ["**"]:
            parts.pop()  # which leaves the folder that they would search
        is_recursive = "**" in parts
        # The standard library's `**` follows links round and round.
        paths = dict.fromkeys(self._expand(root, parts))
        for path in sorted(paths, key=lambda path: path.split("/")):
            if not os.path.isdir(path or "."):
                yield from [path] * is_wanted(path, self._skipped)
            elif not is_recursive or not glob.has_magic(parts[-1]):
                yield from self.images_in(path)

    def _expand(self, folder: str, parts: list[str]) -> Iterator[str]:
        if not parts:
            yield folder
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            # Only what the whole pattern passes over counts as skipped.
            quiet = Walker(Counter(), self._own_files)
            found = [folder, *(path for path, is_folder in quiet._walk(folder) if is_folder)]
        elif glob.has_magic(part):
            names = fnmatch.filter(self._names(folder), part)
            shown = [name for name in names if part.startswith(".") or not name.startswith(".")]
            self._skipped.update([HIDDEN] * (len(names) - len(shown)))
            found = [os.path.join(folder, name) for name in shown]
        else:
            found = [os.path.join(folder, part)]
        for path in found:
            if os.path.isdir(path or ".") if rest else os.path.lexists(path):
                yield from self._expand(path, rest)

    def _walk(self, root: str) -> Iterator[tuple[str, bool]]:
        """Every file and folder below, depth first. No folder is entered twice."""
        real = Path(root).resolve()
        # A link to a folder above would bring in everything beside the one that was asked for.
        seen = {_identity(folder) for folder in [real, *real.parents]}
        stack = [self._entries(root)]
        while stack:
            path, is_folder = next(stack[-1], (None, False))
            if path is None:
                stack.pop()
            elif not is_folder:
                yield path, False
            elif (identity := _identity(path)) is None:
                self._skipped[UNREADABLE] += 1
            elif identity in seen:
                self._skipped[REPEATED] += 1
            else:
                seen.add(identity)
                yield path, True
                stack.append(self._entries(path))

    def _entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        for name in self._names(folder):
            if name.startswith("."):
                self._skipped[HIDDEN] += 1
            else:
                path = os.path.join(folder, name)
                yield path, os.path.isdir(path)

    def _names(self, folder: str) -> list[str]:
        try:
            names = sorted(os.listdir(folder or "."))
        except OSError:
            self._skipped[UNREADABLE] += 1
            return []
        return [name for name in names if not self._is_own(folder, name)]

    def _is_own(self, folder: str, name: str) -> bool:
        return (
            name in self._own_names
            and os.path.realpath(os.path.join(folder, name)) in self._own_files
        )


def _identity(folder: str | Path) -> Identity | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino
