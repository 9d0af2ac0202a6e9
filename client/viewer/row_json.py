"""Rows as the page takes them."""

from typing import Any

import numpy as np

from shoal.client.outputs.arrow_tables import escaped
from shoal.client.outputs.value_columns import as_text
from shoal.client.query.columns import IDENTITY, StoredRow
from shoal.client.query.labels import labels_of
from shoal.client.query.result_set import ResultSet
from shoal.client.results.types import Row
from shoal.vision.images.masks import class_colours
from shoal.vision.kinds.base import as_json_value

TILE_BOXES = 20
TILE_VALUES = 2
MAX_RANKS = 100
MAX_VALUE_CHARS = 2000


def tile_columns(results: ResultSet) -> list[str]:
    names = [*IDENTITY, "label", "score", "detections", "width", "height", "output"]
    if results.kind == "function":
        return names + [f"+{name}" for name in results.extra_names[:TILE_VALUES]]
    return [*names, "top"] if results.has_several_labels else names


def tile_of(
    stored: StoredRow, results: ResultSet, chosen_labels: tuple[str, ...]
) -> dict[str, Any]:
    """Describe a row for the grid. Of several labels, it shows one that it was chosen for."""
    row = stored.row
    labels = labels_of(row, results.has_several_labels)
    label = next((name for name in labels if name in chosen_labels), row.label)
    return {
        **_common(stored),
        "label": label,
        "score": labels.get(label or "", row.score),
        "more_labels": max(0, len(labels) - 1),
        "boxes": [found.box for found in (row.detections or [])[:TILE_BOXES]],
        "values": values_of(row),
    }


def details_of(stored: StoredRow, results: ResultSet) -> dict[str, Any]:
    row = stored.row
    top = as_json_value((row.top or [])[:MAX_RANKS])
    if results.kind == "segment":
        for rank in top:
            rank["colour"] = class_colours(np.array(rank["class_index"])).tolist()
    return {
        **_common(stored),
        "full_path": escaped(results.images.full_path(stored)),
        "label": row.label,
        "score": row.score,
        "top": top,
        "detections": as_json_value(row.detections),
        "values": values_of(row),
    }


def values_of(row: Row) -> dict[str, str]:
    return {name: _shown(value) for name, value in row.extra.items() if value is not None}


def _common(stored: StoredRow) -> dict[str, Any]:
    row = stored.row
    return {
        "id": stored.position,
        "path": escaped(row.path) or f"input {row.index:,}",
        "error": row.error,
        "frame": row.frame,
        "time_s": row.time_s,
        "width": row.width,
        "height": row.height,
        "has_output": bool(row.output),
    }


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    try:
        text = as_text(value)
    except TypeError:  # such as bytes or a date
        text = str(value)
    return text if len(text) <= MAX_VALUE_CHARS else f"{text[:MAX_VALUE_CHARS]}..."
