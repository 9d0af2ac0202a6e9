"""Telling a result's own columns from the user's, whatever wrote the table.

A column counts as Shoal's own by its name and type, so a function that returns a `label` and a
`score` is treated like a classifier. Any other column gets `EXTRA` before its name.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.client.inputs.kept import arrow_values
from shoal.client.outputs.csv_files import RANK_FIELDS
from shoal.client.results.types import Row
from shoal.vision.kinds.base import Detection, Prediction

EXTRA = "+"
# A job's rows have this too: the packed `InputFile`, which says where the image can be read.
INPUT = "\0input"
SCALAR_TYPES = {
    **dict.fromkeys(["path", "status", "error", "label", "output"], pa.string()),
    **dict.fromkeys(["index", "class_index", "width", "height", "frame"], pa.int64()),
    **dict.fromkeys(["score", "time_s"], pa.float64()),
    **dict.fromkeys(["path_bytes", INPUT], pa.binary()),
}
# The columns that say which image a row is for.
IDENTITY = "index", "path", "path_bytes", "error", "frame", "time_s", INPUT


class StoredRow(NamedTuple):
    # Its place among the rows as they were read. Unlike `index`, it is always unique.
    position: int
    row: Row
    packed_input: bytes | None


def standard_names(schema: Any) -> dict[str, str]:
    """Map each column's stored name to its name in a standard table."""
    own = {field.name for field in schema if _fits(field.name, field.type)}
    has_picture = {"output", "width", "height"} <= own
    if not has_picture:
        own -= {"output"} if "detections" in own else {"output", "width", "height"}
    if not {"frame", "time_s"} <= own:
        own -= {"frame", "time_s"}
    return {name: name if name in own else EXTRA + name for name in schema.names}


def column(table: Any, name: str) -> Any:
    """Return a column as one array, of its standard type. A table that lacks it gives nulls."""
    wanted = SCALAR_TYPES.get(name)
    if name not in table.schema.names:
        return pa.nulls(len(table), wanted or pa.null())
    values = table[name].combine_chunks()
    return values if wanted is None else values.cast(wanted, safe=False)


def with_every_error(table: Any) -> Any:
    """Give a cause to each error row that lacks one, as when the user has deleted the column."""
    errors = column(table, "error")
    lacks_cause = pc.and_(pc.equal(column(table, "status"), "error"), errors.is_null())
    if not lacks_cause.true_count:
        return table
    others = table.select([name for name in table.schema.names if name != "error"])
    return others.append_column("error", pc.if_else(lacks_cause, "it failed", errors))


def list_items(table: Any, name: str) -> tuple[Any, Any]:
    """Return the items of a column of lists, and for each the number of its row in the table."""
    lists = column(table, name)
    if pa.types.is_null(lists.type):
        rank = pa.struct([("label", pa.string()), ("score", pa.float64())])
        return pa.array([], rank), pa.array([], pa.int64())
    return lists.flatten(), pc.list_parent_indices(lists)


def folders_of(paths: Any) -> Any:
    """Return each path up to its last / or ::, which it includes."""
    if pc.any(pc.match_substring(paths, "::")).as_py():
        return pc.replace_substring_regex(
            paths, r"(?s)^(.*(?:/|::))?.*$", r"\1", max_replacements=1
        )
    # This is several times as fast.
    parts = pc.split_pattern(paths, "/", max_splits=1, reverse=True)
    folders = pc.binary_join_element_wise(pc.list_element(parts, 0), "", "/")
    return pc.if_else(pc.equal(parts.value_lengths(), 1), "", folders)


def rows_of(table: Any, positions: Any) -> Iterator[StoredRow]:
    names = [name for name in table.schema.names if name != "status"]
    columns = (arrow_values(column(table, name)) for name in names)
    for position, *values in zip(positions, *columns, strict=True):
        own = dict(zip(names, values, strict=True))
        extra = {name[1:]: own.pop(name) for name in names if name.startswith(EXTRA)}
        packed_input = own.pop(INPUT, None)
        yield StoredRow(int(position), _row(int(position), own, extra), packed_input)


def _row(position: int, own: dict[str, Any], extra: dict[str, Any]) -> Row:
    index, error = own.pop("index", None), own.pop("error", None)
    exact_path, path = own.pop("path_bytes", None), own.pop("path", None)
    if own.get("top") is not None:
        own["top"] = _predictions(own["top"])
    if own.get("detections") is not None:
        own["detections"] = [
            Detection(
                *(one["label"], one["class_index"], one["score"], one["box"]),
                _predictions(one["top"]) if one.get("top") else None,
            )
            for one in own["detections"]
        ]
    path = os.fsdecode(exact_path) if exact_path else path
    index = position if index is None else index
    return Row(index, path, "error" if error else "ok", error, **own, extra=extra)


def _predictions(ranks: list[dict[str, Any]]) -> list[Prediction]:
    return [Prediction(one["label"], one["class_index"], one["score"]) for one in ranks]


def is_text(arrow_type: Any) -> bool:
    if pa.types.is_dictionary(arrow_type):
        return is_text(arrow_type.value_type)
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def is_number(arrow_type: Any) -> bool:
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type))


def _fits(name: str, found: Any) -> bool:
    if name == "label" and (pa.types.is_integer(found) or pa.types.is_boolean(found)):
        return True
    if wanted := SCALAR_TYPES.get(name):
        is_alike = is_text(found) if is_text(wanted) else is_number(wanted) and is_number(found)
        return is_alike or found in (wanted, pa.null())
    if not (pa.types.is_list(found) or pa.types.is_large_list(found)):
        return name == "embedding" and pa.types.is_fixed_size_list(found)
    if name == "embedding":
        return is_number(found.value_type)
    needed = {"top": {*RANK_FIELDS}, "detections": {*RANK_FIELDS, "box"}}.get(name)
    is_struct = pa.types.is_struct(found.value_type)
    return bool(needed and is_struct and needed <= {field.name for field in found.value_type})
