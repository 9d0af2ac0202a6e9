"""Writing rows as CSV, JSON Lines, JSON or Parquet, without holding them all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TextIO

from shoal.bus.atomic_files import publish
from shoal.client.errors import ShoalError, UsageError
from shoal.client.results.rows import RowBlocks, RowCounts
from shoal.client.results.types import Row
from shoal.client.run.run_folder import RECORD_FILE, state_path
from shoal.vision.kinds.base import OutputColumn

from . import csv_files
from .csv_files import shortened
from .drafts import draft_beside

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
        """Write and count rows. The commonest kinds are written without making a `Row` of each."""
        if self._write_text is csv_files.write_rows and csv_files.has_fast_path(blocks):
            return self.make(lambda path: csv_files.write_blocks(path, blocks, counts), draft)
        if not self._write_text:
            from .parquet import has_fast_path, write_blocks

            if has_fast_path(blocks):
                return self.make(lambda path: write_blocks(path, blocks, counts, record), draft)
        return self.write(map(counts.add, blocks.rows()), blocks.columns, draft, record)


def require_known_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"the output {path} must end in {', '.join(SUFFIXES)}")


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
            record[column.name] = shortened(record[column.name])
    return record


_TEXT_WRITERS: dict[str, Callable[[Path, Iterator[Row], Columns], None]] = {
    ".csv": csv_files.write_rows,
    ".jsonl": _write_jsonl,
    ".json": _write_json,
}
SUFFIXES = *_TEXT_WRITERS, ".parquet"
