"""What every format shares: the options, the rows to export, and the counts for the summary."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from shoal.client.errors import ShoalError
from shoal.client.progress import ProgressReporter
from shoal.client.query.columns import IDENTITY, StoredRow
from shoal.client.query.labels import RANKED_COLUMNS, labels_of
from shoal.client.query.result_set import ResultSet
from shoal.client.results.types import Progress, Row
from shoal.vision.images.inputs import BadImage
from shoal.vision.kinds.base import Detection

SHOWN = 5
PROGRESS_ROWS = 200


class NotExported(Exception):
    """One row cannot be exported. The others go on."""


@dataclass
class ResultsExport:
    results: ResultSet
    place: Path | None
    min_score: float | None
    copy: bool
    sidecar_names: str
    overwrite: bool
    dry_run: bool
    reporter: ProgressReporter
    rows: int = 0
    written: int = 0
    unchanged: int = 0
    failed: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_errors: list[str] = field(default_factory=list)
    first_files: list[Path] = field(default_factory=list)

    def all_rows(self) -> Iterator[StoredRow]:
        groups = self.results.groups
        for stored in groups.all_rows([*IDENTITY, *RANKED_COLUMNS, "width", "height"]):
            if not stored.position % PROGRESS_ROWS:
                self.reporter.progress(Progress("writing", groups.rows, stored.position))
            yield stored

    def labelled_rows(self) -> Iterator[tuple[StoredRow, list[str]]]:
        """Yield the rows that have labels, with those labels."""
        if "label" not in self.results.groups.columns or self.results.kind == "image":
            raise ShoalError(f"{self.results.name} has no labels to export")
        if self.min_score is not None and "score" not in self.results.groups.columns:
            raise ShoalError(f"{self.results.name} has no column of scores for --min-score")
        has_several = self.results.has_several_labels
        for stored in self.all_rows():
            if labels := list(labels_of(stored.row, has_several, self.min_score)):
                yield stored, labels
            elif stored.row.error:
                self.skipped["error rows"] += 1
            else:
                self.skipped["below --min-score" if stored.row.label else "without a label"] += 1

    def rows_with_boxes(self, keeps_errors: bool = False) -> Iterator[StoredRow]:
        """Yield a detector's rows, without the boxes that are below `--min-score`."""
        for stored in self.all_rows():
            if stored.row.error and not keeps_errors:
                self.skipped["error rows"] += 1
                continue
            if not (stored.row.error or (stored.row.width and stored.row.height)):
                raise ShoalError(
                    f"{self.results.name} lacks the width and the height of {stored.row.place}, "
                    "which this format needs"
                )
            yield stored._replace(row=replace(stored.row, detections=self.boxes_of(stored.row)))

    def boxes_of(self, row: Row) -> list[Detection]:
        least = -math.inf if self.min_score is None else self.min_score
        return [
            replace(box, top=[rank for rank in box.top or [] if rank.score >= least] or None)
            for box in row.detections or []
            if box.score >= least
        ]

    def count_file(self, path: Path, is_new: bool) -> None:
        self.written, self.unchanged = self.written + is_new, self.unchanged + (not is_new)
        if is_new and len(self.first_files) < SHOWN:
            self.first_files.append(path)

    @contextmanager
    def counting(self, stored: StoredRow, rows: int = 1) -> Iterator[None]:
        """Count rows as exported, or as failed if the block cannot read or write their files."""
        try:
            yield
        except (NotExported, BadImage, OSError) as error:
            self.failed += rows
            if len(self.first_errors) < SHOWN:
                self.first_errors.append(f"{stored.row.place}: {cause_of(error)}")
        else:
            self.rows += rows


def detector_classes(export: ResultsExport) -> dict[int, str]:
    """Return the name of each of the detector's classes by its index, in order."""
    results = export.results
    if results.kind != "detect" and "detections" not in results.groups.columns:
        raise ShoalError(
            f"this format is for boxes, and {results.name} has none.\n"
            "Labels can be exported with --to folders or --to xmp."
        )
    names = dict(enumerate(results.record.labels))
    for _, table in results.groups.scan(["detections"]):
        if "detections" in table.schema.names:
            boxes = table["detections"].combine_chunks().flatten()
            indexes, labels = (boxes.field(name).to_pylist() for name in ("class_index", "label"))
            names.update(zip(indexes, labels, strict=True))
    return dict(sorted(names.items()))


def cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        name = error.filename2 or error.filename
        return f"{error.strerror}: {name}" if name else error.strerror
    return str(error)
