"""Reading a CSV file of results back, as Shoal wrote it or as a spreadsheet has saved it since."""

import csv
import io
import re
from collections.abc import Generator
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from shoal.client.errors import ShoalError
from shoal.client.inputs.csv_tables import MAX_TITLE_ROWS, SEPARATORS
from shoal.client.inputs.tables import MAX_LINE_CHARS
from shoal.client.outputs.arrow_tables import type_of
from shoal.client.outputs.csv_files import FORMULA_STARTS, RANK_FIELDS
from shoal.vision.kinds.base import OutputColumn

from .columns import SCALAR_TYPES, is_number

BLOCK_BYTES = 8 << 20
_STATUSES = "ok", "error"
# Finds the apostrophe that `csv_files.inert` puts before a cell that looks like a formula.
_GUARDED = rf"^'([\t\r\n]|\s*[{re.escape(''.join(FORMULA_STARTS))}])"
_JSON_TYPES = {
    "embedding": type_of(OutputColumn("", "numbers")),
    "detections": type_of(OutputColumn("", "detections", 1)),
}


def csv_tables(path: Path) -> Generator[Any, None, None]:
    """Yield the rows as Arrow tables. The columns that are not Shoal's own stay text."""
    with path.open("rb") as file:
        names, separator, is_spaced = _header(file, path)
        if not file.peek(1):
            return

        def on_uneven_row(row: Any) -> str:
            """A blank line or a total is skipped, and a row that has lost cells is an error."""
            cells = {cell.strip(' "').lower() for cell in row.text.split(separator)}
            return "skip" if cells.isdisjoint(_STATUSES) else "error"

        batches = arrow_csv.open_csv(
            file,
            arrow_csv.ReadOptions(column_names=names, block_size=BLOCK_BYTES, use_threads=False),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=on_uneven_row
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=["", " "] if is_spaced else [""],
                strings_can_be_null=True,
            ),
        )
        for batch in batches:
            if is_spaced:
                cells = [pc.replace_substring_regex(one, "^ ", "") for one in batch.columns]
                batch = pa.record_batch(cells, names)
            yield _typed(_with_status(batch, path), separator != ",", path)


def _header(file: io.BufferedReader, path: Path) -> tuple[list[str], str, bool]:
    """Return the columns' names, the separator, and whether a space follows it."""
    for _ in range(MAX_TITLE_ROWS + 1):
        line = file.readline(MAX_LINE_CHARS).decode("utf-8-sig", "replace")
        if "\0" in line:
            raise ShoalError(f"{path} is UTF-16 or not text; save it as UTF-8")
        for separator in SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator), [])
                names = [cell.strip() or str(number) for number, cell in enumerate(cells, 1)]
                # Normalise only a retyped header, so that a function's Label and label stay apart.
                if "status" not in names or "class index" in map(str.lower, names):
                    names = [re.sub(r"\s+", "_", name.lower()) for name in names]
                if {"path", "status"} <= set(names) and len(set(names)) == len(names):
                    is_spaced = all(cell.startswith(" ") for cell in cells[1:])
                    return [name.removeprefix("'") for name in names], separator, is_spaced
    raise not_results(path)


def _with_status(batch: Any, path: Path) -> Any:
    """Drop what has no status: a blank row, a total, or the header of a file that was joined."""
    statuses = pc.utf8_lower(pc.utf8_trim_whitespace(_as_text(batch["status"])))
    for odd in set(statuses.unique().to_pylist()) - {*_STATUSES, "status", "", None}:
        raise ShoalError(f"{path} has the status {odd[:40]!r}, which is neither ok nor error")
    batch = batch.set_column(batch.schema.get_field_index("status"), "status", statuses)
    return batch.filter(pc.is_in(statuses, pa.array(_STATUSES)))


def not_results(path: Path) -> ShoalError:
    return ShoalError(
        f"{path} does not have the columns path and status, as Shoal's results do.\n"
        "Give a file that `shoal run -o` or `shoal job results -o` wrote."
    )


def _typed(batch: Any, has_decimal_commas: bool, path: Path) -> Any:
    columns = {name: _as_text(batch[name]) for name in batch.schema.names}
    # A file's name need not be UTF-8.
    is_exact = pc.equal(columns["path"].cast(pa.binary()), batch["path"])
    for name in columns.keys() - {"path"}:
        if pc.any(pc.starts_with(columns[name], "'")).as_py():
            columns[name] = pc.replace_substring_regex(columns[name], _GUARDED, r"\1")
    columns["path_bytes"] = pc.if_else(is_exact, None, batch["path"])
    ranks = ["", *list(takewhile(lambda n: f"label{n}" in columns, (f"_{n}" for n in count(2))))]
    numbers = {name: wanted for name, wanted in SCALAR_TYPES.items() if is_number(wanted)}
    numbers |= {name + rank: numbers[name] for name in RANK_FIELDS[1:] for rank in ranks}
    for name in numbers.keys() & columns.keys():
        text = (
            pc.replace_substring(columns[name], ",", ".") if has_decimal_commas else columns[name]
        )
        try:
            number = text.cast(pa.float64())
            columns[name] = number if pa.types.is_floating(numbers[name]) else number.cast("int64")
        except pa.ArrowInvalid as error:
            # A function may give a text of this name, and a model cannot.
            if "class_index" in columns and name.startswith(RANK_FIELDS[1:]):
                raise ShoalError(
                    f"the column {name} of {path} must have numbers: {error}"
                ) from None
    for name in _JSON_TYPES.keys() & columns.keys():
        with suppress(msgspec.DecodeError, pa.ArrowException):
            values = [cell and msgspec.json.decode(cell) for cell in columns[name].to_pylist()]
            columns[name] = pa.array(values, _JSON_TYPES[name])
    needed = [name + rank for name in RANK_FIELDS[1:] for rank in ranks]
    is_ranking = all(name in columns and is_number(columns[name].type) for name in needed)
    if is_ranking and "label" in columns and "detections" not in columns:
        columns["top"] = _top(columns, ranks)
    return pa.table(columns)


def _as_text(cells: Any) -> Any:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        texts = [cell and cell.decode(errors="backslashreplace") for cell in cells.to_pylist()]
        return pa.array(texts, pa.string())


def _top(columns: dict[str, Any], ranks: list[str]) -> Any:
    """Gather the columns of the ranks into one of lists. Only the best rank keeps its own."""
    by_rank = [
        pa.StructArray.from_arrays(
            [(columns.pop if rank else columns.get)(name + rank) for name in RANK_FIELDS],
            RANK_FIELDS,
        )
        for rank in ranks
    ]
    is_there = np.stack([one.field("label").is_valid().to_numpy(False) for one in by_rank], axis=1)
    rows, places = np.nonzero(is_there)
    items = pa.concat_arrays(by_rank).take(places * len(is_there) + rows)
    offsets = np.concatenate([[0], is_there.sum(axis=1).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items, mask=pc.equal(columns["status"], "error"))
