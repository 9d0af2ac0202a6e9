"""Which labels a row has, for one `Row` and for a table of many.

A detector's row has the labels of its boxes, and with `--then` also each box's best class. Where a
row must count once, as in an evaluation, the classifier's label for its best box stands for it.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.client.results.types import Row

from .columns import column, list_items
from .row_groups import RowGroups

RANKED_COLUMNS = "label", "score", "top", "detections"
# The prediction of a row in which no class reaches the threshold.
NO_LABEL = "(no label)"


def labels_of(
    row: Row, has_several: bool, min_score: float | None = None
) -> dict[str, float | None]:
    """Return a row's labels with their best scores, best first."""
    found: list[tuple[str | None, float | None]] = [(row.label, row.score)]
    if row.detections is not None:
        boxes = [one for one in row.detections if min_score is None or one.score >= min_score]
        found = [(box.label, box.score) for box in boxes]
        found += ((box.top[0].label, box.top[0].score) for box in boxes if box.top)
    elif has_several and row.top:
        found = [(one.label, one.score) for one in row.top]
    labels: dict[str, float | None] = {}
    for label, score in sorted(found, key=lambda pair: -(pair[1] or 0)):
        if label and (min_score is None or (score is not None and score >= min_score)):
            labels.setdefault(label, score)
    return labels


def every_label(table: Any) -> Any:
    """Do what `labels_of` does with `has_several`. The result has `row`, `label` and `score`."""
    has_boxes = "detections" in table.schema.names
    items, rows = list_items(table, "detections" if has_boxes else "top")
    parts = [_label_table(items, rows)]
    if has_boxes and (then := _then_rankings(items)) is not None:
        classes, boxes = _first_items(then)
        parts.append(_label_table(classes, rows.take(boxes)))
    best = pa.concat_tables(parts).group_by(["row", "label"]).aggregate([("score", "max")])
    return best.rename_columns({"score_max": "score"})


def ranked_labels(table: Any) -> tuple[Any, Any]:
    """Return the labels that count for top-k accuracy, best first, and the row of each."""
    if "detections" in table.schema.names:
        boxes, rows = _first_items(column(table, "detections"))
        if (then := _then_rankings(boxes)) is not None:
            lacks_top = pc.equal(then.value_lengths().fill_null(0), 0)
            labels = then.flatten().field("label"), boxes.field("label").filter(lacks_top)
            own_rows = rows.take(pc.list_parent_indices(then)), rows.filter(lacks_top)
            return pa.concat_arrays(labels), pa.concat_arrays(own_rows)
    elif "top" in table.schema.names:
        items, rows = list_items(table, "top")
        return items.field("label"), rows
    labels = column(table, "label")
    return labels.drop_null(), pc.indices_nonzero(labels.is_valid()).cast(pa.int64())


def best_labels(table: Any) -> Any:
    """Return the one label that stands for each row, or null."""
    if "detections" not in table.schema.names:
        return column(table, "label")
    labels, rows = ranked_labels(table)
    has_label, firsts = np.unique(rows.to_numpy(), return_index=True)
    places = np.full(len(table), -1)
    places[has_label] = firsts
    return labels.take(pa.array(places, mask=places < 0))


def class_names(groups: RowGroups) -> list[str]:
    """List the labels that the rows have at any rank, for results without a record."""
    names: set[str] = set()
    for _, table in groups.scan(RANKED_COLUMNS):
        names.update(column(table, "label").unique().to_pylist())
        names.update(ranked_labels(table)[0].unique().to_pylist())
        names.update(list_items(table, "detections")[0].field("label").unique().to_pylist())
    return sorted(filter(None, names))


def _label_table(items: Any, rows: Any) -> Any:
    label, score = items.field("label").cast(pa.string()), items.field("score").cast(pa.float64())
    return pa.table({"row": rows, "label": label, "score": score})


def _then_rankings(boxes: Any) -> Any:
    has_field = boxes.type.get_field_index("top") >= 0
    return boxes.field("top") if has_field and len(boxes.field("top").flatten()) else None


def _first_items(lists: Any) -> tuple[Any, Any]:
    firsts = pc.list_slice(lists, 0, 1)
    return firsts.flatten(), pc.list_parent_indices(firsts)
