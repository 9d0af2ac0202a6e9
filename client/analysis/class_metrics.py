"""`shoal eval` for classes: accuracy, the figures of each class, and the confusion matrix."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.client.errors import ShoalError
from shoal.client.query.columns import column
from shoal.client.query.labels import (
    NO_LABEL,
    RANKED_COLUMNS,
    best_labels,
    class_names,
    ranked_labels,
)
from shoal.client.query.result_set import ResultSet

from .class_matching import ClassMatcher
from .results import Accuracy
from .true_classes import TrueClasses

SCANNED_ROWS = 50_000

# By true class and predicted class: the number of rows.
PairCounts = Mapping[tuple[str, str], int]


def evaluate_classes(results: ResultSet, truth: TrueClasses) -> Accuracy:
    if "label" not in results.groups.columns or results.kind == "image":
        raise ShoalError(f"{results.name} has no labels to evaluate")
    matcher = matcher_of(results)
    pairs, names = Counter[tuple[str, str]](), dict[str, str | None]()
    failed = in_top = most_ranks = 0
    example = ""
    wanted = [*RANKED_COLUMNS, "error", *truth.columns]
    for _, table in results.groups.scan(wanted, least_rows=SCANNED_ROWS):
        is_error = column(table, "error").is_valid()
        failed, example = failed + is_error.true_count, column(table, "path")[0].as_py() or ""
        spelt = pc.dictionary_encode(pc.if_else(is_error, None, truth.of(table)))
        texts = spelt.dictionary.to_pylist()
        names |= truth.model_names([text for text in texts if text not in names], matcher)
        true = pa.array([names[text] or text for text in texts], pa.string()).take(spelt.indices)
        pairs.update(_pair_counts(true, best_labels(table).fill_null(NO_LABEL)))
        ranked, rows = ranked_labels(table)
        in_top += pc.count_distinct(rows.filter(pc.equal(ranked, true.take(rows)))).as_py()
        most_ranks = max(most_ranks, int(np.bincount(rows.to_numpy()).max(initial=0)))
    if not pairs:
        all_failed = ShoalError(f"{results.name} has only error rows")
        raise all_failed if 0 < failed == results.groups.rows else truth.absence(example)
    if not any(names.values()):
        raise truth.mismatch(names, matcher)
    count, per_class = pairs.total(), class_figures(pairs)
    confusion: dict[str, dict[str, int]] = {}
    for (true_class, predicted), number in sorted(pairs.items()):
        confusion.setdefault(true_class, {})[predicted] = number
    return Accuracy(
        count=count,
        accuracy=sum(n for (true_class, label), n in pairs.items() if true_class == label) / count,
        top_k_accuracy=in_top / count,
        per_class=per_class,
        confusion=confusion,
        failed=failed,
        without_truth=results.groups.rows - failed - count,
        top_k=most_ranks,
        macro={
            name: fmean(figures[name] for figures in per_class.values())
            for name in ("precision", "recall", "f1")
        },
        unknown_classes=sorted(text for text, name in names.items() if not name),
    )


def matcher_of(results: ResultSet, seen: Sequence[str] = ()) -> ClassMatcher:
    """Without a record, the model's names are those `seen`, or else all that the rows have."""
    record = results.record
    recorded = record.then_labels or record.labels
    return ClassMatcher(
        recorded or seen or class_names(results.groups), in_class_order=bool(recorded)
    )


def class_figures(pairs: PairCounts) -> dict[str, dict[str, float]]:
    """Measure each class that is true or predicted. A share of nothing is 0."""
    true, predicted = Counter[str](), Counter[str]()
    for (true_class, label), number in pairs.items():
        true[true_class] += number
        predicted[label] += number
    figures = {}
    for name in sorted(true.keys() | predicted.keys() - {NO_LABEL}):
        hits = pairs.get((name, name), 0)
        figures[name] = {
            "precision": hits / (predicted[name] or 1),
            "recall": hits / (true[name] or 1),
            "f1": 2 * hits / (true[name] + predicted[name]),
            "support": true[name],
        }
    return figures


def _pair_counts(true: Any, predicted: Any) -> PairCounts:
    judged = pa.table({"true": true, "predicted": predicted}).drop_null()
    counts = judged.group_by(["true", "predicted"]).aggregate([([], "count_all")])
    return {(one["true"], one["predicted"]): one["count_all"] for one in counts.to_pylist()}
