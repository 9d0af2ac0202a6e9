"""Turning stored results into the rows that users see, and counting rows as they pass."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shoal.actors.inference.formats import InputFile
from shoal.client.inputs.kept import unpack_kept
from shoal.vision.kinds.base import Kind, OutputColumn
from shoal.vision.records import Result

from .types import Row

FIRST_ERRORS = 5
COMMONEST_LABELS = 5
KEPT_PREFIX = "input_"
_OWN_COLUMNS = "index", "path", "status", "error", "path_bytes", "frame", "time_s"
# Readers of results take these for a model's answers, whatever its kind.
_ANSWER_COLUMNS = "label", "class_index", "score", "top", "embedding", "detections"
_CSV_RANK = re.compile(r"(label|class_index|score)_\d+")
# The columns that `Row` has as attributes. Any other goes into `Row.extra`.
_ROW_FIELDS = (
    "label",
    "class_index",
    "score",
    "top",
    "embedding",
    "output",
    "width",
    "height",
    "detections",
    "value",
)


def to_row(
    index: int, file: InputFile, result: Result, kind: Kind[Any, Any], pictures: bytes = b""
) -> Row:
    """`pictures` is the folder or prefix of the job's output images."""
    path, own = os.fsdecode(file.row_path) or None, dict[str, Any]()
    if frame := file.frame:
        own = {"frame": frame.number, "time_s": frame.time_s}
    kept = {kept_name(name, kind): value for name, value in unpack_kept(file.kept).items()}
    if result.error:
        return Row(index, path, "error", result.error, extra=kept, **own)
    fields = kind.fields(kind.payload_of(result))
    if file.target:
        fields["output"] = os.fsdecode(pictures) + file.target
    known = {name: fields.pop(name) for name in _ROW_FIELDS if name in fields}
    own |= {"assumed_bits": result.assumed_bits, "is_recomputed": result.is_recomputed}
    return Row(index, path, "ok", None, **known, **own, extra=fields | kept)


@lru_cache(1024)
def kept_name(name: str, kind: Kind[Any, Any]) -> str:
    """Return the name that a column of the user's has in the rows, which have some of their own."""
    own = {*_OWN_COLUMNS, *_ANSWER_COLUMNS, *(column.name for column in kind.columns())}
    is_taken = name.lower() in own or _CSV_RANK.fullmatch(name)
    return KEPT_PREFIX + name if is_taken else name


class RowBlock(NamedTuple):
    """Some inputs with their results, in the order of their rows."""

    indexes: Sequence[int]
    files: Sequence[InputFile]
    results: Sequence[Result]


class RowBlocks(NamedTuple):
    """All the rows of a run or a job, before they are turned into `Row`s."""

    blocks: Iterator[RowBlock]
    kind: Kind[Any, Any]
    columns: Sequence[OutputColumn]
    # The folder or prefix of the output images.
    pictures: bytes

    def rows(self) -> Iterator[Row]:
        for block in self.blocks:
            for index, file, result in zip(*block, strict=True):
                yield to_row(index, file, result, self.kind, self.pictures)


class RowCounts:
    """What a summary says of the rows that have been added."""

    def __init__(self) -> None:
        self.rows = self.failed = self.detections = self.recomputed = 0
        self.labels: Counter[str] = Counter()
        self.first_errors: list[Row] = []
        self.assumed_bits: Counter[int] = Counter()

    def commonest_labels(self) -> list[tuple[str, int]]:
        return self.labels.most_common(COMMONEST_LABELS)

    def add_marks(self, results: Sequence[Result]) -> None:
        """Count what is noted of results that are written without being made into `Row`s."""
        self.assumed_bits.update([one.assumed_bits for one in results if one.assumed_bits])
        self.recomputed += sum([one.is_recomputed for one in results])

    def add(self, row: Row) -> Row:
        """Count the row, and return it."""
        self.rows += 1
        self.recomputed += row.is_recomputed
        if row.assumed_bits:
            self.assumed_bits[row.assumed_bits] += 1
        if row.detections is not None:
            self.detections += len(row.detections)
            self.labels.update(
                found.top[0].label if found.top else found.label for found in row.detections
            )
        elif row.label is not None:
            self.labels[row.label] += 1
        if row.error:
            self.failed += 1
            if len(self.first_errors) < FIRST_ERRORS:
                self.first_errors.append(row)
        return row


def recomputed_in_words(count: int, rows: int) -> str:
    return (
        f"Close calls in int8, recomputed in the default precision: {count:,} ({count / rows:.1%})."
    )


def assumed_bits_in_words(counts: Mapping[int, int]) -> str:
    depths = ", ".join(f"{count:,} as {bits}-bit" for bits, count in sorted(counts.items()))
    return (
        f"16- or 32-bit images that declare no depth were read by their values: {depths}. "
        "--bits sets one depth for all."
    )
