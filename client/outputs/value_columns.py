"""Making columns of the keys of the dicts that a function returned, for CSV and Parquet.

Any row may bring a new key or another type, and a file's columns come before its rows. So the rows
first go to a temporary file, while their keys and types are gathered.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shoal.client.results.types import Row
from shoal.vision.kinds.base import OutputColumn

Record = dict[str, Any]

# With more keys than this, dicts stay whole, as JSON text.
MAX_KEYS = 2000
# An integer up to this is exact as a float.
_MAX_EXACT = 2**53
_INT64 = range(-(2**63), 2**63)

# The type of some values: None if they are all null, the name of a scalar type, MIXED, a list with
# the type of its items, or a dict with the type of each key.
Shape = None | str | list["Shape"] | dict[str, "Shape"]
MIXED = "mixed"
_WIDENED = {frozenset({"int", "float"}): "float", frozenset({"int", "long"}): "long"}


class SpreadRecords(NamedTuple):
    records: Iterator[Record]
    # The columns that took the place of the one with the values.
    shapes: dict[str, Shape]
    # The most bytes that a record took as JSON.
    widest_bytes: int


@contextmanager
def spread(
    records: Iterable[Record], column: str, taken: Iterable[str], folder: Path | None
) -> Iterator[SpreadRecords]:
    """Replace `column` by a column for each key. It stays for the values that are not dicts.

    A key that is among the `taken` names gets the column's name before it, as in "value.path".
    """
    of_dicts: Shape = None
    of_others: Shape = None
    widest_bytes = 0
    with tempfile.TemporaryFile("w+", dir=folder, encoding="ascii") as file:
        for record in records:
            value = record[column]
            if isinstance(value, dict):
                of_dicts = merged_shape(of_dicts, value)
            else:
                of_others = merged_shape(of_others, value)
            widest_bytes = max(widest_bytes, file.write(json.dumps(record) + "\n"))
        file.seek(0)
        if not (isinstance(of_dicts, dict) and of_dicts):
            shape = of_others if of_dicts is None else MIXED
            yield SpreadRecords(map(json.loads, file), {column: shape}, widest_bytes)
            return
        shapes: dict[str, Shape] = {column: of_others} if of_others else {}
        names = _column_names(of_dicts, column, {*taken, *shapes})
        shapes |= {names[key]: shape for key, shape in of_dicts.items()}

        def flattened(record: Record) -> Record:
            value = record.pop(column)
            if not isinstance(value, dict):
                return record if value is None else record | {column: value}
            return record | {names[key]: item for key, item in value.items()}

        yield SpreadRecords(map(flattened, map(json.loads, file)), shapes, widest_bytes)


def as_records(
    rows: Iterable[Row], columns: Sequence[OutputColumn], folder: Path | None
) -> AbstractContextManager[SpreadRecords]:
    names = [column.name for column in columns]
    return spread_records((row.select(names) for row in rows), columns, folder)


@contextmanager
def spread_records(
    given: Iterable[Record], columns: Sequence[OutputColumn], folder: Path | None
) -> Iterator[SpreadRecords]:
    """Yield the records, in which a "json" column has been spread over several."""
    names, records = [column.name for column in columns], iter(given)
    open_column = next((column.name for column in columns if column.type == "json"), None)
    if open_column is None:
        yield SpreadRecords(records, {}, 0)
        return
    taken = {"index", "path", "status", "error", "path_bytes", *names} - {open_column}
    with spread(records, open_column, taken, folder) as table:
        yield table


def arrow_type(shape: Shape) -> Any:
    """Return the Arrow type of such values, or None if only JSON text can hold them."""
    import pyarrow as pa

    if isinstance(shape, list):
        item = arrow_type(shape[0])
        return None if item is None else pa.list_(item)
    if isinstance(shape, dict):
        fields = {key: arrow_type(item) for key, item in shape.items()}
        is_typed = fields and all(field is not None for field in fields.values())
        return pa.struct(fields) if is_typed else None
    scalars = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64()}
    return None if shape == MIXED else scalars.get(shape or "", pa.string())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def merged_shape(shape: Shape, value: Any) -> Shape:
    """Return the type that fits both the values so far and this one."""
    if value is None or shape == MIXED:
        return shape
    if isinstance(value, list) and isinstance(shape, list | None):
        item_shape = shape[0] if shape else None
        for item in value:
            item_shape = merged_shape(item_shape, item)
        return [item_shape]
    if isinstance(value, dict) and isinstance(shape, dict | None):
        fields = shape or {}
        for key, item in value.items():
            fields[key] = merged_shape(fields.get(key), item)
        return fields if len(fields) <= MAX_KEYS else MIXED
    if isinstance(value, list | dict) or isinstance(shape, list | dict):
        return MIXED
    own = type(value).__name__
    if own == "int" and abs(value) > _MAX_EXACT:
        own = "long" if value in _INT64 else MIXED
    return own if shape in (None, own) else _WIDENED.get(frozenset({shape or "", own}), MIXED)


def _column_names(keys: Iterable[str], column: str, taken: set[str]) -> dict[str, str]:
    used, names = {*taken, *keys}, {}
    for key in keys:
        name = key
        while name in used and (name != key or key in taken or not key):
            name = f"{column}.{name}"
        used.add(name)
        names[key] = name
    return names
