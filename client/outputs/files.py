"""Writing rows as CSV, JSON Lines, JSON or Parquet, without holding them all."""

import csv
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TextIO

from shoal.bus.atomic_files import publish
from shoal.client.errors import ShoalError, UsageError
from shoal.client.results.rows import RowBlocks, RowCounts
from shoal.client.results.types import Row
from shoal.client.run.run_folder import RECORD_FILE, state_path
from shoal.vision.kinds.base import OutputColumn

from .drafts import draft_beside
from .value_columns import as_records, as_text

# A cell that begins with one of these, even after spaces, may run in a spreadsheet.
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
RANK_FIELDS = "label", "class_index", "score"
# A spreadsheet takes this for a number, and runs nothing.
_NUMBER = re.compile(r"[+-](\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")

Columns = Sequence[OutputColumn]


class WholeFile:
    """A file of the user's that is written completely or not at all."""

    def __init__(self, path: Path) -> None:
        """Check the path now, and raise `ShoalError` if it could not be written later."""
        # Through a link, and not over it.
        self.path = Path(os.path.realpath(path)) if os.path.islink(path) else path
        if not os.path.isdir(self.path.parent):
            raise ShoalError(f"cannot write {path}: there is no folder {self.path.parent}")
        if os.path.exists(path) and not os.path.isfile(path):
            raise ShoalError(f"cannot write {path}: it is a folder or a device")
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise ShoalError(f"cannot write {path}: it is read-only")

    def make(self, write: Callable[[Path], object], draft: Path | None = None) -> None:
        """Write a draft and rename it into place.

        By default the draft is a hidden file beside it.
        """
        try:
            with ExitStack() as closing:
                draft = draft or closing.enter_context(draft_beside(self.path))
                closing.callback(draft.unlink, missing_ok=True)
                write(draft)
                if self.path.exists():
                    shutil.copymode(self.path, draft)
                publish(draft, self.path)
        except OSError as error:
            raise ShoalError(f"cannot write {self.path}: {error.strerror or error}") from error


class Output(WholeFile):
    def __init__(self, path: Path) -> None:
        require_known_suffix(path)
        super().__init__(path)
        self._write_text = _TEXT_WRITERS.get(path.suffix.lower())

    def make(self, write: Callable[[Path], object], draft: Path | None = None) -> None:
        super().make(write, draft)
        # An earlier run's record would name the wrong model for these rows.
        with suppress(OSError):
            (state_path(self.path) / RECORD_FILE).unlink()

    def write(
        self, rows: Iterator[Row], columns: Columns, draft: Path | None = None, record: bytes = b""
    ) -> None:
        """`record` says what made the rows. Only Parquet has a place for it."""
        if write_text := self._write_text:
            self.make(lambda path: write_text(path, rows, columns), draft)
        else:
            from .parquet import write_rows

            self.make(lambda path: write_rows(path, rows, columns, record), draft)

    def write_blocks(
        self, blocks: RowBlocks, counts: RowCounts, draft: Path | None = None, record: bytes = b""
    ) -> None:
        """Write and count rows. Parquet is built a column at a time, if the kind can do that."""
        if not self._write_text:
            from .parquet import has_fast_path, write_blocks

            if has_fast_path(blocks):
                return self.make(lambda path: write_blocks(path, blocks, counts, record), draft)
        return self.write(map(counts.add, blocks.rows()), blocks.columns, draft, record)


def require_known_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"the output {path} must end in {', '.join(SUFFIXES)}")


def _write_csv(path: Path, rows: Iterator[Row], columns: Columns) -> None:
    # A name that is not UTF-8 keeps its bytes, so that the path still opens.
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file).writerows(csv_rows(rows, columns, path.parent))


def csv_rows(rows: Iterable[Row], columns: Columns, folder: Path | None) -> Iterator[list[Any]]:
    """Yield the header, and then each row's cells. `folder` is for a temporary file."""
    columns = [column for column in columns if column.in_csv]
    fixed = [column for column in columns if column.type != "json"]
    with as_records(rows, columns, folder) as table:
        headers = [header for column in fixed for header in _csv_headers(column)]
        headers = [inert(header, "'") for header in headers]
        headers += (inert(name, "'") for name in table.shapes)
        yield ["index", "path", "status", "error", *headers]
        for record in table.records:
            cells = [record["index"], inert(record["path"] or "", "./"), record["status"]]
            cells.append(inert(record["error"] or "", "'"))
            for column in fixed:
                cells += _csv_cells(column, record[column.name])
            yield [*cells, *(_csv_value(record.get(name)) for name in table.shapes)]


def _csv_value(value: Any) -> Any:
    return inert(as_text(value), "'") if isinstance(value, str | list | dict) else value


def _csv_headers(column: OutputColumn) -> list[str]:
    """Predictions get columns from the second rank on, since the best has columns of its own."""
    if column.type != "predictions":
        return [column.name]
    return [f"{name}_{rank}" for rank in range(2, column.length + 1) for name in RANK_FIELDS]


def _csv_cells(column: OutputColumn, value: Any) -> list[Any]:
    if column.type == "predictions":
        cells: list[Any] = []
        for rank in (value or [])[1:]:
            cells += inert(rank["label"], "'"), rank["class_index"], rank["score"]
        return cells + [None] * (len(RANK_FIELDS) * (column.length - 1) - len(cells))
    if column.type == "kept" and isinstance(value, str) and _NUMBER.fullmatch(value):
        return [value]
    if value is not None and column.type == "numbers":
        return [json.dumps(_shortened(value))]
    if value is not None and column.type in ("text", "path"):
        return [inert(value, "./" if column.type == "path" else "'")]
    return [_csv_value(value)]


def inert(text: str, guard: str) -> str:
    """Put `guard` before text that a spreadsheet would otherwise run as a formula."""
    is_risky = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return guard + text if is_risky else text


def _write_jsonl(path: Path, rows: Iterator[Row], columns: Columns) -> None:
    with _open_json(path) as file:
        file.writelines(f"{_as_json(row, columns)}\n" for row in rows)


def _write_json(path: Path, rows: Iterator[Row], columns: Columns) -> None:
    with _open_json(path) as file:
        file.write("[")
        for index, row in enumerate(rows):
            file.write((",\n" if index else "\n") + _as_json(row, columns))
        file.write("\n]\n")


def _open_json(path: Path) -> TextIO:
    # Bytes that are not UTF-8 become \udcXX, which Python reads back as the same path.
    return path.open("w", encoding="utf-8", errors="backslashreplace")


def _as_json(row: Row, columns: Columns) -> str:
    return json.dumps(json_record(row, columns), ensure_ascii=False)


def json_record(row: Row, columns: Columns) -> dict[str, Any]:
    record = row.select(column.name for column in columns)
    for column in columns:
        if column.type == "numbers" and record[column.name]:
            record[column.name] = _shortened(record[column.name])
    return record


def _shortened(embedding: list[float]) -> list[float]:
    """Keep nine digits, which pin down a float32. The rest would double the file."""
    return [float(f"{value:.9g}") for value in embedding]


_TEXT_WRITERS: dict[str, Callable[[Path, Iterator[Row], Columns], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
    ".json": _write_json,
}
SUFFIXES = *_TEXT_WRITERS, ".parquet"
