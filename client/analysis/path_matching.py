"""Finding a row's entry in a file of truths, whose paths seldom start where the rows' do."""

import os
import re
import unicodedata
from typing import Generic, TypeVar

from shoal.client.errors import ShoalError

T = TypeVar("T")
_SEPARATORS = re.compile(r"[/\\]+|::")


class PathTable(Generic[T]):
    """A row gets the entry with the longest path that its own ends in, with or without its suffix.

    Failing that, it gets the one entry whose path ends in the row's. Letter case counts only where
    the table needs it to tell two paths apart.
    """

    def __init__(self, name: str, base: str) -> None:
        """`name` is the table's, and `base` the folder that the rows' relative paths start from."""
        self._name, self._base = name, _parts(base)
        self._entries: dict[str, T] = {}
        # From a path in lower case to its entry, or to None if several have it.
        self._by_lower: dict[str, str | None] = {}
        # Likewise from the paths' ends, by their number of parts.
        self._by_end: dict[int, dict[str, str | None]] = {}
        self._depths: set[int] = set()
        # By entry: the row's path that it has gone to.
        self._taken: dict[str, str] = {}

    def setdefault(self, path: str, value: T) -> T:
        """Add an entry unless the path has one, and return the path's value."""
        parts = _parts(path)
        if (key := "/".join(parts)) not in self._entries:
            self._by_lower[key.lower()] = None if key.lower() in self._by_lower else key
            self._depths.add(len(parts))
        return self._entries.setdefault(key, value)

    @property
    def first_path(self) -> str:
        return next(iter(self._entries), "")

    def get(self, path: str) -> T | None:
        """Raises `ShoalError` if the entry has also gone to a row with another path."""
        own = _parts(path)
        whole = own if os.path.isabs(path) or "://" in path else self._base + own
        if not (key := self._ending(whole) or self._longer(own)):
            return None
        if self._taken.setdefault(key, full := "/".join(whole)) != full:
            raise ShoalError(
                f"{key} in {self._name} could be {path} or /{self._taken[key]}.\n"
                "Give its paths with their folders."
            )
        return self._entries[key]

    def _ending(self, parts: list[str]) -> str | None:
        for depth in sorted(self._depths, reverse=True):
            ending = "/".join(parts[-depth:])
            for key in (ending, os.path.splitext(ending)[0]):
                if found := key if key in self._entries else self._by_lower.get(key.lower()):
                    return found
        return None

    def _longer(self, parts: list[str]) -> str | None:
        """The table may have been written on another machine, or from a folder higher up."""
        if (depth := len(parts)) not in self._by_end:
            ends = self._by_end[depth] = {}
            for key in self._entries:
                end = "/".join(key.split("/")[-depth:])
                ends[end] = None if end in ends else key
        return self._by_end[depth].get("/".join(parts))


def _parts(path: str) -> list[str]:
    parts = _SEPARATORS.split(unicodedata.normalize("NFC", path.strip()))
    return [part for part in parts if part not in ("", ".", "..")]
