"""Rows as Arrow tables, for a Parquet file and for `RunResult.to_arrow`."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from shoal.bus.batched import batched
from shoal.client.errors import ShoalError
from shoal.client.inputs.kept import declared_type, typed_array
from shoal.client.results.types import Row
from shoal.vision.kinds.base import OutputColumn

from .value_columns import Record, SpreadRecords, arrow_type, as_records, as_text, spread_records

GROUP_ROWS = 20_000
GROUP_WIDE_ROWS = 500
# For a function's values, measured as JSON.
GROUP_BYTES = 16 << 20

Columns = Sequence[OutputColumn]

_RANK = [("label", pa.string()), ("class_index", pa.int64()), ("score", pa.float64())]
_TYPES = {
    "text": pa.string(),
    "path": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "numbers": pa.list_(pa.float32()),
    "predictions": pa.list_(pa.struct(_RANK)),
}


def table_of_rows(rows: Iterable[Row], columns: Columns) -> Any:
    with as_records(rows, columns, None) as records:
        return _one_table(records, columns)


def table_of_file(path: Path, columns: Columns) -> Any:
    """Read an output back. From CSV, it has that file's columns."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            with path.open("rb") as parquet:
                return ParquetFile(parquet).read()
        if suffix == ".csv":
            return _table_of_csv(path, columns)
        with path.open(encoding="utf-8") as file:
            lines = json.load(file) if suffix == ".json" else map(json.loads, file)
            with spread_records(lines, columns, None) as records:
                return _one_table(records, columns)
    except (OSError, ValueError, KeyError) as error:
        raise ShoalError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def data_frame_of(table: Any) -> Any:
    """Integers with nulls among them stay integers, since floats would round a large id."""
    import pandas

    frame = table.to_pandas()
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type):
            dtype = str(column.type).replace("uint", "UInt").replace("int", "Int")
            frame[name] = pandas.array(column.to_pylist(), dtype)
    return frame


@contextmanager
def tables_of(
    rows: Iterable[Row], columns: Columns, folder: Path
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yield the rows' schema, and a table for each row group. `folder` is for a temporary file."""
    with as_records(rows, columns, folder) as records:
        yield _grouped(records, columns)


def schema_of(columns: Columns, spread: dict[str, Any] | None = None) -> Any:
    """`spread` has the types of the columns that a function's values make."""
    types = {column.name: type_of(column) for column in columns if column.type != "json"}
    own = [
        (name, pa.string() if found is None else found)
        for name, found in (types | (spread or {})).items()
    ]
    texts = [(name, pa.string()) for name in ("path", "status", "error")]
    return pa.schema([("index", pa.int64()), *texts, *own, ("path_bytes", pa.binary())])


def group_rows(columns: Columns) -> int:
    is_wide = any(one.type in ("numbers", "detections") or one.length > 20 for one in columns)
    return GROUP_WIDE_ROWS if is_wide else GROUP_ROWS


def escaped(path: str | None) -> str | None:
    """Arrow's strings must be UTF-8, so any other path is also given as bytes."""
    return path and os.fsencode(path).decode(errors="backslashreplace")


def path_bytes(path: str | None) -> bytes | None:
    """Return None for a path that `escaped` leaves as it is."""
    return os.fsencode(path) if path and escaped(path) != path else None


def _one_table(records: SpreadRecords, columns: Columns) -> Any:
    schema, tables = _grouped(records, columns)
    return pa.concat_tables([schema.empty_table(), *tables])


def _grouped(records: SpreadRecords, columns: Columns) -> tuple[Any, Iterator[Any]]:
    spread = {name: arrow_type(shape) for name, shape in records.shapes.items()}
    schema = schema_of(columns, spread)
    kept = {column.name: type_of(column) for column in columns if column.type == "kept"}
    untyped = {name for name, found in (spread | kept).items() if found is None}
    paths = {"path", *(column.name for column in columns if column.type == "path")}
    size = max(1, min(group_rows(columns), GROUP_BYTES // max(1, records.widest_bytes)))

    def array_of(group: Sequence[Record], field: Any) -> Any:
        if field.name == "path_bytes":
            return pa.array([path_bytes(record["path"]) for record in group], field.type)
        values = [record.get(field.name) for record in group]
        if field.name in paths:
            values = list(map(escaped, values))
        elif field.name in untyped:
            values = [None if value is None else as_text(value) for value in values]
        return (typed_array if field.name in kept else pa.array)(values, field.type)

    def tables() -> Iterator[Any]:
        for group in batched(records.records, size):
            yield pa.Table.from_arrays([array_of(group, field) for field in schema], schema=schema)

    return schema, tables()


def type_of(column: OutputColumn) -> Any:
    """Return None if only JSON text can hold the column's values."""
    if column.type == "kept":
        is_declared = isinstance(column.kept_type, bytes)
        return (declared_type if is_declared else arrow_type)(column.kept_type)
    if column.type != "detections":
        return _TYPES[column.type]
    top = [("top", _TYPES["predictions"])] if column.length else []
    return pa.list_(pa.struct([*_RANK, ("box", pa.list_(pa.float64())), *top]))


def _table_of_csv(path: Path, columns: Columns) -> Any:
    from pyarrow import csv

    # Left to guess, Arrow would turn a label or an id such as 007 into a number.
    texts = ["path", "status", "error"]
    for column in columns:
        if column.type in ("text", "path") or column.kept_type == "str":
            texts.append(column.name)
        elif column.type == "predictions":
            texts += (f"label_{rank}" for rank in range(2, column.length + 1))
    conversion = csv.ConvertOptions(
        column_types=dict.fromkeys(texts, pa.string()), null_values=[""], strings_can_be_null=True
    )
    with path.open("rb") as file:
        return csv.read_csv(file, None, csv.ParseOptions(newlines_in_values=True), conversion)
