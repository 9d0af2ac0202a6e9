"""Finding the images in a folder, or that match a glob, in the order of their names."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from ..actors.globs import Pattern
from ..actors.vision.sources import IMAGE_SUFFIXES

HIDDEN = "hidden"
NOT_IMAGES = "without an image extension"
REPEATED = "already searched"
UNREADABLE = "unreadable"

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
        return self._search(folder, Pattern([]))

    def matches(self, pattern: str) -> Iterator[str]:
        """As a shell would expand it; a folder that matches is then searched."""
        parts = [*Path(pattern).parts, *["**"] * pattern.endswith("/")]
        fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
        return self._search(os.path.join("", *fixed), Pattern(parts[len(fixed) :]))

    def _search(self, root: str, pattern: Pattern) -> Iterator[str]:
        """Depth first. Unlike the standard library's glob, it enters no folder twice."""
        real = Path(os.path.realpath(root))
        # A link to a folder above would bring in everything beside the one that was asked for.
        seen = {_identity(folder) for folder in [real, *real.parents]}
        stack = [self._entries(root, pattern, {0})]
        while stack:
            if (entry := next(stack[-1], None)) is None:
                stack.pop()
                continue
            path, places = entry
            if not os.path.isdir(path):
                if pattern.end in places and is_wanted(path, self._skipped):
                    yield path
            elif (identity := _identity(path)) in seen:
                self._skipped[REPEATED] += 1
            else:
                seen.add(identity)
                stack.append(self._entries(path, pattern, places))

    def _entries(
        self, folder: str, pattern: Pattern, places: set[int]
    ) -> Iterator[tuple[str, set[int]]]:
        for name in self._names(folder):
            if reached := pattern.step(places, name):
                yield os.path.join(folder, name), reached
            elif name.startswith(".") and pattern.step(places, name.lstrip(".")):
                self._skipped[HIDDEN] += 1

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
