"""`shoal eval`: choosing between classes and boxes, by the file of truths."""

from pathlib import Path

from shoal.client.errors import UsageError
from shoal.client.progress import ProgressReporter
from shoal.client.query.result_set import ResultSet

from .box_metrics import evaluate_boxes
from .class_metrics import evaluate_classes
from .coco_truth import is_coco
from .results import Accuracy
from .true_classes import TrueClasses


def evaluate_results(
    results: ResultSet, truth: Path | None, truth_column: str | None, reporter: ProgressReporter
) -> Accuracy:
    if truth and is_coco(truth):
        if truth_column:
            raise UsageError("--truth-column is for a table, and not for a COCO file")
        return evaluate_boxes(results, truth, reporter)
    return evaluate_classes(results, TrueClasses(results, truth, truth_column))
