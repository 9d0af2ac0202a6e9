"""The part of a confusion matrix that fits a page."""

from collections import Counter
from typing import Any

from shoal.client.analysis.class_metrics import PairCounts, class_figures

MAX_ROWS = 30
# Columns for predicted classes that have no row.
MAX_OTHER_COLUMNS = 10
MAX_LISTED_CLASSES = 1000


def confusion_json(pairs: PairCounts) -> dict[str, Any]:
    """With too many classes, the matrix has those with the most mistakes."""
    totals, mistakes = Counter[str](), Counter[str]()
    for (truth, predicted), count in pairs.items():
        totals[truth] += count
        mistakes[truth] += count * (truth != predicted)
    worst_first = sorted(totals, key=lambda name: (-mistakes[name], -totals[name], name))
    rows, others = sorted(worst_first[:MAX_ROWS], key=str.casefold), Counter[str]()
    for (truth, predicted), count in pairs.items():
        if truth in rows and predicted not in rows:
            others[predicted] += count
    commonest = sorted(others, key=lambda name: (-others[name], name))[:MAX_OTHER_COLUMNS]
    columns, figures = rows + commonest, class_figures(pairs)
    return {
        "count": totals.total(),
        "mistakes": mistakes.total(),
        "classes": len(totals),
        "columns": columns,
        "rows": [
            {
                "name": truth,
                "total": totals[truth],
                "counts": [pairs.get((truth, predicted), 0) for predicted in columns],
            }
            for truth in rows
        ],
        "per_class": [
            {"name": name, "mistakes": mistakes[name], **figures[name]}
            for name in worst_first[:MAX_LISTED_CLASSES]
        ],
    }
