"""The rows of earlier runs, indexed by their inputs' names, stamps and content.

The index holds a few 64-bit hashes for each row, and the rows stay on disk. The hashes are Python's
own, which differ from one process to the next, and so are never stored.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np

from shoal.actors.inference.formats import MISSING, InputFile, InputPage
from shoal.vision.images.inputs import DIGEST_BYTES
from shoal.vision.records import Result

from .planner import TO_COMPUTE
from .row_file import FAILED, NO_DIGEST, NO_ROW, SUCCEEDED, RowFile, StoredBlock

# What a row depends on besides its input's content, such as the name of its picture.
RowContext = Callable[[InputFile], object]
Reason = Literal["new", "changed", "retried"]

_COLUMNS = np.dtype(
    [
        *(("name", "i8"), ("stamp", "i8"), ("content", "i8"), ("size", "i8")),
        *(("offset", "i8"), ("length", "u4"), ("file", "u2"), ("state", "u1")),
    ]
)


class HashIndex:
    """Finds rows by one of their hashes."""

    def __init__(self, hashes: np.ndarray, is_included: np.ndarray) -> None:
        rows = np.flatnonzero(is_included).astype(np.int32)
        self._rows = rows[np.argsort(hashes[rows])]
        self._hashes = hashes[self._rows]

    def first_of_each(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self._rows):
            return np.full(len(hashes), TO_COMPUTE, np.int32)
        # Searching in order keeps more of the index in the CPU's cache.
        order, places = hashes.argsort(), np.empty(len(hashes), np.intp)
        places[order] = self._hashes.searchsorted(hashes[order]).clip(max=len(self._rows) - 1)
        return np.where(self._hashes[places] == hashes, self._rows[places], TO_COMPUTE)

    def all_of(self, value: int) -> np.ndarray:
        start, stop = (self._hashes.searchsorted(value, side) for side in ("left", "right"))
        return self._rows[start:stop]


class EarlierRows:
    """Finds the rows of some row files, and numbers them. Its methods raise `OSError`."""

    def __init__(
        self, files: Sequence[RowFile], settings_key: str, context: RowContext | None
    ) -> None:
        self._files, self._context = files, context
        blocks = [
            self._indexed(block, number)
            for number, file in enumerate(files)
            for block in file.blocks()
        ]
        self._rows = np.concatenate([np.empty(0, _COLUMNS), *blocks])
        has_same_settings = np.array([file.settings_key == settings_key for file in files], bool)
        self._has_row = self._rows["state"] != NO_ROW
        self._is_reusable = has_same_settings[self._rows["file"]] & (
            self._rows["state"] == SUCCEEDED
        )
        self.has_other_settings = bool(self._has_row.any() and not has_same_settings.any())
        self.has_unfinished_run = not all(file.is_finished for file in files)
        # The rows whose inputs are in the present listing, under whatever name.
        self._is_seen = np.zeros(len(self._rows), bool)
        self._by_stamp = HashIndex(self._rows["stamp"], self._is_reusable)

    def by_stamp(self, files: Sequence[InputFile], base: bytes) -> np.ndarray:
        """Find the row of each input that has the same name and stamp, or `TO_COMPUTE`."""
        names, stamps = self._hashes(files, base)
        rows = self._by_stamp.first_of_each(stamps)
        if len(self._rows):
            rows[self._rows["name"][rows] != names] = TO_COMPUTE
        self._is_seen[rows[rows != TO_COMPUTE]] = True
        return rows

    def may_have_content(self, file: InputFile, base: bytes) -> bool:
        """Whether reading the input could find a row: one of its size, or else of its name."""
        if file.size_bytes is None:
            return bool(self._is_reusable[self._by_name.all_of(_name_hash(file, base))].any())
        return len(self._by_size.all_of(file.size_bytes)) > 0

    def by_content(self, file: InputFile, digest: bytes) -> int:
        rows = self._by_content.all_of(self._content_hash(file, digest))
        if len(rows) and not self._is_seen[rows[-1]]:
            self._is_seen[rows] = True
        return int(rows[0]) if len(rows) else TO_COMPUTE

    def reasons(self, files: Sequence[InputFile], base: bytes) -> list[Reason]:
        """Say why each of these inputs would be computed, and note that its name is in use."""
        reasons: list[Reason] = []
        for file in files:
            rows = self._by_name.all_of(_name_hash(file, base))[-100:]
            # A listed file that is missing may be on a drive that has been unplugged.
            self._is_seen[rows] |= (
                file.version_tag != MISSING or self._rows["state"][rows] == FAILED
            )
            states = self._rows["state"][rows].tolist()
            known: Reason = "changed" if SUCCEEDED in states else "new"
            reasons.append("retried" if FAILED in states else known)
        return reasons

    def _packed_results(self, rows: Sequence[int]) -> bytes:
        """Read the results of these rows, with one call for each run of neighbours."""
        chosen = self._rows[np.array(rows, np.intp)]
        starts, ends = chosen["offset"], chosen["offset"] + chosen["length"]
        is_first = np.ones(len(rows) + 1, bool)
        is_first[1:-1] = (starts[1:] != ends[:-1]) | (chosen["file"][1:] != chosen["file"][:-1])
        edges = np.flatnonzero(is_first)
        runs = zip(chosen["file"][edges[:-1]], starts[edges[:-1]], ends[edges[1:] - 1], strict=True)
        return b"".join(
            os.pread(self._files[file].file.fileno(), end - start, start)
            for file, start, end in runs
        )

    def results(self, rows: Sequence[int]) -> list[Result]:
        array_header = b"\xdd" + len(rows).to_bytes(4, "big")
        return msgspec.msgpack.decode(array_header + self._packed_results(rows), type=list[Result])

    def count_dropped(self) -> int:
        """Count the inputs that had rows, and that the listing has not had."""
        return len(np.unique(self._rows["name"][self._is_gone() & self._has_row]))

    def gone_pages(self) -> Iterator[tuple[InputPage, list[bool], bool]]:
        """Yield each page with inputs that the listing has not had, which those are, and whether
        its run finished.
        """
        is_gone, start = self._is_gone(), 0
        for file in self._files if is_gone.any() else ():
            for block in file.blocks():
                own = is_gone[start : (start := start + len(block.header.states))]
                if own.any():
                    yield block.page(), own.tolist(), file.is_finished

    def _is_gone(self) -> np.ndarray:
        is_gone, names = ~self._is_seen, self._rows["name"]
        if is_gone.any():  # a name may have several rows, of which one was found
            also_seen = names[self._is_seen & np.isin(names, names[is_gone])]
            is_gone[is_gone] = ~np.isin(names[is_gone], also_seen)
        return is_gone

    @cached_property
    def _by_name(self) -> HashIndex:
        return HashIndex(self._rows["name"], np.ones(len(self._rows), bool))

    @cached_property
    def _by_size(self) -> HashIndex:
        return HashIndex(self._rows["size"], self._is_reusable & (self._rows["content"] != 0))

    @cached_property
    def _by_content(self) -> HashIndex:
        return HashIndex(self._rows["content"], self._is_reusable & (self._rows["content"] != 0))

    def _indexed(self, block: StoredBlock, file_number: int) -> np.ndarray:
        header, page = block.header, block.page()
        files, rows = page.files, np.empty(len(page.files), _COLUMNS)
        rows["name"], rows["stamp"] = self._hashes(files, page.base)
        # A file that was missing when it was listed has no stamp to go by.
        rows["stamp"][[file.version_tag in (MISSING, b"") for file in files]] = 0
        digests = np.frombuffer(header.digests, f"V{DIGEST_BYTES}")
        if self._context:
            rows["content"] = list(map(self._content_hash, files, digests.tolist()))
        else:
            rows["content"] = digests.view("<i8")[::2]
        rows["content"][digests == np.void(NO_DIGEST)] = 0
        rows["size"] = [-1 if file.size_bytes is None else file.size_bytes for file in files]
        rows["length"] = lengths = np.frombuffer(header.lengths, "<u4")
        rows["offset"] = block.offset + lengths.cumsum(dtype=np.int64) - lengths
        rows["file"], rows["state"] = file_number, np.frombuffer(header.states, np.uint8)
        return rows

    def _hashes(self, files: Sequence[InputFile], base: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Hash each input's name, and that together with all else that its row depends on."""
        prefix, paths = os.path.join(base, b""), [file.path for file in files]
        others = [file for file in files if file.member or file.listed_path]
        if others or b"://" in b"\0".join(paths):
            names = [_name_hash(file, base) for file in files]
        else:  # the same, but faster
            names = [hash(path if path[:1] == b"/" else prefix + path) for path in paths]
        parts: list[Any] = [names, [f.version_tag for f in files], [f.member for f in files]]
        if self._context:
            parts.append(map(self._context, files))
        stamps = np.fromiter(map(hash, zip(*parts, strict=True)), np.int64, len(files))
        return np.array(names, np.int64), stamps

    def _content_hash(self, file: InputFile, digest: bytes) -> int:
        if self._context:
            return hash((digest, self._context(file)))
        return int.from_bytes(digest[:8], "little", signed=True)


def _name_hash(file: InputFile, base: bytes) -> int:
    path = file.path if b"://" in file.path else os.path.join(base, file.path)
    if file.frame:
        return hash((path, file.frame.number))
    _, is_member, name = (file.listed_path or b"").partition(b"::")
    return hash((path, name) if is_member else path)
