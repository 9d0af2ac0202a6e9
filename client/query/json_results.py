"""Reading a JSON or JSON Lines file of results back, without holding all of it."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from shoal.client.errors import ShoalError
from shoal.client.outputs.arrow_tables import escaped, path_bytes, type_of
from shoal.client.outputs.value_columns import as_text
from shoal.vision.kinds.base import OutputColumn

from .csv_results import not_results

CHUNK_CHARS = 4 << 20
MAX_ROW_CHARS = 64 << 20
_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
_OWN_KEYS = {"index", "path", "status", "error", "path_bytes"}
_LIST_TYPES = {
    "top": type_of(OutputColumn("", "predictions")),
    "detections": type_of(OutputColumn("", "detections", 1)),
    "embedding": type_of(OutputColumn("", "numbers")),
}


def json_tables(path: Path) -> Generator[Any, None, None]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for records in _records(file, path):
            if not all(
                isinstance(one, dict) and {"path", "status"} <= one.keys() for one in records
            ):
                raise not_results(path)
            yield _table_of(list(map(_spread, records)))


def _records(file: TextIO, path: Path) -> Iterator[list[Any]]:
    """Yield the objects of an array or of JSON Lines, as many at a time as a chunk has."""
    decode, rest, count, fault = json.JSONDecoder().raw_decode, "", 0, ""
    while len(rest) < MAX_ROW_CHARS and (chunk := file.read(CHUNK_CHARS)):
        text, records, start = rest + chunk, [], 0
        while (start := _next_row(text, start)) < len(text):
            try:
                record, start = decode(text, start)
            except (ValueError, RecursionError) as error:  # it may go on in the next chunk
                fault = getattr(error, "msg", "it is nested too deeply")
                break
            records.append(record)
        rest, count = text[start:], count + len(records)
        if records:
            yield records
    if rest:
        raise ShoalError(f"row {count + 1:,} of {path} is not valid JSON: {fault}")


def _next_row(text: str, start: int) -> int:
    between = _BETWEEN_ROWS.match(text, start)
    assert between
    return between.end()


def _spread(record: dict[str, Any]) -> dict[str, Any]:
    """Give each key of a function's dict a column, as CSV and Parquet files have."""
    if isinstance(record.get("value"), dict):
        taken = record.keys() - {"value"} | _OWN_KEYS
        for key, item in record.pop("value").items():
            record[f"value.{key}" if key in taken else key] = item
    return record


def _table_of(records: list[dict[str, Any]]) -> Any:
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: _array(name, [record.get(name) for record in records]) for name in names}
    paths = [record["path"] and str(record["path"]) for record in records]
    columns["path"] = pa.array(map(escaped, paths), pa.string())
    return pa.table(columns | {"path_bytes": pa.array(map(path_bytes, paths), pa.binary())})


def _array(name: str, values: list[Any]) -> Any:
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return pa.array(values, _LIST_TYPES.get(name))
    texts = (None if value is None else as_text(value) for value in values)
    return pa.array(
        [text and text.encode(errors="backslashreplace") for text in texts], pa.string()
    )
