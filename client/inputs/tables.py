"""Tables of inputs: CSV, TSV, JSON Lines and Parquet files, and pandas and Arrow tables."""

import dataclasses
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from shoal.actors.inference.formats import KeptColumn
from shoal.client.errors import ShoalError
from shoal.vision.containers.parquet_files import ParquetImages, as_parquet_damage
from shoal.vision.images.inputs import IMAGE_SUFFIXES, BadImage, as_unreadable, is_url
from shoal.vision.images.ranges import open_seekable

from .csv_tables import read_csv
from .kept import arrow_values, declared_column
from .table_columns import PATH_HEADINGS, heading, looks_like_input, named_column
from .text_files import read_lines

TABLE_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"
MAX_LINE_CHARS = 1 << 20
SAMPLE_ROWS = 100
# A key that none of this many first lines of a JSON Lines file has is taken for a mistake.
KEY_SAMPLE_LINES = 1000
_BATCH_ROWS = 256

# A row's number, and its values by column.
TableRow = tuple[int, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class UserTable:
    # For messages.
    name: str
    columns: Sequence[str]
    sample: Sequence[dict[str, Any]]
    # Yields all rows, with at least these columns. It can be called once.
    rows: Callable[[Sequence[str]], Iterator[TableRow]]
    # Describes a column that is kept under a name.
    describe: Callable[[str, str], KeptColumn] = lambda column, name: KeptColumn(name)
    row_noun: str = "row"


class IsPlainList(Exception):
    """The file has a table's suffix, but is a list with a path on each line."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = lines


class IsDataSet(Exception):
    """The Parquet file has the images themselves."""


@contextmanager
def open_table(path: str, named: Sequence[str]) -> Iterator[UserTable]:
    """Open a file or a URL. `named` are the columns that the user has asked for."""
    location = os.fsencode(path)
    with _as_shoal_error(path):
        # A pipe can be a table too.
        file = open_seekable(location) if is_url(location) else _open_local(path)
    with file:
        with _as_shoal_error(path):
            if path.lower().endswith(".parquet"):
                table = _parquet_table(ParquetImages(file), path, named)
            else:
                table = _text_table(_lines(file, path), path, named)
        yield table


def memory_table(table: Any) -> UserTable:
    """Wrap a pandas DataFrame, or anything that converts to an Arrow table."""
    import pyarrow as pa

    if not hasattr(table, "iloc"):
        table = pa.table(table)
        return _arrow_table(
            "the table", table.schema, lambda names: table.select(names).to_batches(_BATCH_ROWS)
        )
    columns = [str(name) for name in table.columns]

    def as_arrow(column: str) -> Any:
        try:
            return pa.array(table.iloc[:, columns.index(column)], from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):  # such as PIL images
            return None

    def values(column: str, count: int) -> list[Any]:
        series = table.iloc[:count, columns.index(column)]
        if series.dtype != object and (array := as_arrow(column)) is not None:
            return arrow_values(array[:count])
        return [None if gap else value for value, gap in zip(series, series.isna(), strict=True)]

    def rows(names: Sequence[str], count: int = len(table)) -> Iterator[TableRow]:
        cells = zip(*(values(name, count) for name in names), strict=True)
        return enumerate(dict(zip(names, row, strict=True)) for row in cells)

    def describe(column: str, name: str) -> KeptColumn:
        array = as_arrow(column)
        return KeptColumn(name) if array is None else declared_column(name, array.type)

    sample = [row for _, row in rows(columns, SAMPLE_ROWS)]
    return UserTable("the table", columns, sample, rows, describe)


def _arrow_table(
    name: str, schema: Any, batches: Callable[[Sequence[str]], Iterator[Any]]
) -> UserTable:
    import pyarrow as pa

    def rows(names: Sequence[str]) -> Iterator[TableRow]:
        return enumerate(arrow_rows(batches(names), name))

    def describe(column: str, kept_name: str) -> KeptColumn:
        return declared_column(kept_name, schema.field(column).type)

    # The sample is for finding the inputs, which no number or time can be.
    unique = [field for field in schema if schema.names.count(field.name) == 1]
    possible = [field.name for field in unique if not pa.types.is_primitive(field.type)]
    sample = [row for _, row in islice(rows(possible or schema.names[:1]), SAMPLE_ROWS)]
    return UserTable(name, schema.names, sample, rows, describe)


def arrow_rows(batches: Iterator[Any], table: str) -> Iterator[dict[str, Any]]:
    with _as_shoal_error(table), as_parquet_damage():
        for batch in batches:
            for row in zip(*map(arrow_values, batch.columns), strict=True):
                yield dict(zip(batch.schema.names, row, strict=True))


def _parquet_table(parquet: ParquetImages, path: str, named: Sequence[str]) -> UserTable:
    """The first of `named` is `--path-column`, or is empty. Paths go before images."""
    table = _arrow_table(
        path,
        parquet.schema,
        lambda names: parquet.file.iter_batches(_BATCH_ROWS, None, names, use_threads=False),
    )
    columns = [named_column(table.columns, named[0], path)] if named[0] else table.columns
    without_images = [
        {name: row[name] for name in columns if name in row and not _has_bytes(row[name])}
        for row in table.sample
    ]
    has_paths = any(looks_like_input(value) for row in without_images for value in row.values())
    if not has_paths and any(map(parquet.can_hold_images, columns)):
        raise IsDataSet
    return dataclasses.replace(table, sample=without_images)


def _has_bytes(value: Any) -> bool:
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def _text_table(lines: Iterator[str], path: str, named: Sequence[str]) -> UserTable:
    first = next(lines, "")
    if not any(named) and _is_whole_path(first.strip()):
        if os.path.isfile(path):
            raise IsPlainList(read_lines(Path(path), "list"))
        # A pipe or a URL is not opened again.
        raise IsPlainList([line.rstrip("\r\n") for line in chain([first], lines) if line.strip()])
    rows: Iterator[TableRow]
    lines = chain([first], lines)
    if path.lower().endswith((".jsonl", ".ndjson")):
        rows = _json_rows(lines, path)
        start = list(islice(rows, KEY_SAMPLE_LINES))
        columns = list(dict.fromkeys(key for _, row in start for key in row))
    else:
        columns, rows = read_csv(lines, path, named)
        start = list(islice(rows, SAMPLE_ROWS))
    sample = [row for _, row in start[:SAMPLE_ROWS]]
    return UserTable(path, columns, sample, lambda _: chain(start, rows), row_noun="line")


def _is_whole_path(line: str) -> bool:
    """A list's paths may have commas, with no quotes around them."""
    if is_url(os.fsencode(line)):
        return line.lower().endswith(IMAGE_SUFFIXES) and line.count("://") == 1
    return os.path.isfile(line) or (os.path.isdir(line) and heading(line) not in PATH_HEADINGS)


def _json_rows(lines: Iterator[str], path: str) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is nested too deeply, or has a huge number")
            raise ShoalError(f"line {number:,} of {path} is not valid JSON: {why}") from None
        if not isinstance(row, dict | str):
            raise ShoalError(f"line {number:,} of {path} is neither a JSON object nor a path")
        yield number, row if isinstance(row, dict) else {"path": row}


def _lines(file: BinaryIO, path: str) -> Iterator[str]:
    """Bytes that are not UTF-8 are kept, since a file's name may have them."""
    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
    with _as_shoal_error(path):
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARS), ""), 1):
            if "\0" in line:
                raise ShoalError(f"the table {path} is UTF-16 or not text; save it as UTF-8")
            if len(line) == MAX_LINE_CHARS:
                raise ShoalError(f"line {number:,} of {path} has over a million characters")
            yield line


def _open_local(path: str) -> BinaryIO:
    with as_unreadable(os.fsencode(path)):
        return open(path, "rb")


@contextmanager
def _as_shoal_error(path: str) -> Iterator[None]:
    try:
        yield
    except (BadImage, OSError) as error:
        why = getattr(error, "strerror", None) or str(error).removeprefix("cannot read the file: ")
        raise ShoalError(f"cannot read the table {path}: {why}") from error
