"""`shoal eval` for a detector: its boxes against those in a COCO file."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np

from shoal.client.errors import ShoalError
from shoal.client.progress import ProgressReporter
from shoal.client.query.columns import IDENTITY
from shoal.client.query.labels import class_names
from shoal.client.query.result_set import ResultSet
from shoal.vision.kinds.base import Detection
from shoal.vision.kinds.detect import DetectParams

from .average_precision import ClassCurve, TrueBoxes
from .class_matching import ClassMatcher
from .coco_truth import CocoBox, CocoFile, Id, read_coco
from .path_matching import PathTable
from .results import Accuracy

# In the order of pycocotools' summary.
FIGURES = (
    *("ap", "ap_50", "ap_75", "ap_small", "ap_medium", "ap_large"),
    *("ar_1", "ar_10", "ar_100", "ar_small", "ar_medium", "ar_large"),
)
# Above this, leaving out the less confident boxes lowers the figures noticeably.
LOW_THRESHOLD = 0.05


def evaluate_boxes(results: ResultSet, path: Path, reporter: ProgressReporter) -> Accuracy:
    if results.kind != "detect" and "detections" not in results.groups.columns:
        raise ShoalError(
            f"{results.name} has no boxes to compare with a COCO file.\n"
            "For true classes, give a CSV file with the columns path and label."
        )
    coco = read_coco(path)
    names, unknown, uses_then = _model_names(results, coco, path)
    positions, failed = _positions_by_image(results, coco, path)
    true_boxes = defaultdict[Id, defaultdict[Id, list[CocoBox]]](lambda: defaultdict(list))
    for box in (box for box in coco.annotations if box.bbox):
        true_boxes[box.image_id][box.category_id].append(box)
    curves = {category.id: ClassCurve() for category in coco.categories}
    # Equal scores are ranked by their images' ids.
    images = sorted(positions, key=lambda id: (isinstance(id, str), id))
    rows = results.groups.take([positions[image] for image in images], ["detections"])
    for image, stored in zip(images, rows, strict=True):
        found = defaultdict[Id | None, list[list[float]]](list)
        for label, numbers in _scored_boxes(stored.row.detections or [], uses_then):
            found[names.get(label)].append(numbers)
        for category in curves.keys() & {*found, *true_boxes[image]}:
            own = np.array(found[category]).reshape(-1, 5)
            curves[category].add(own[:, :4], own[:, 4], _as_arrays(true_boxes[image][category]))
    _note_threshold(results, reporter)
    return _summary(coco, curves, len(images), failed, results.groups.rows, unknown)


def _model_names(
    results: ResultSet, coco: CocoFile, path: Path
) -> tuple[dict[str, Id], list[str], bool]:
    """Return the category of each of the model's names, the categories that it lacks, and whether
    the names are those of the classifier of `--then`.
    """
    record = results.record
    choices = []
    for uses_then, labels in enumerate(
        [record.labels or class_names(results.groups), record.then_labels]
    ):
        matcher = ClassMatcher(labels, in_class_order=False)
        matched = {one.id: matcher.match(one.name) for one in coco.categories}
        names = {name: id for id, name in matched.items() if name}
        unknown = [one.name for one in coco.categories if not matched[one.id]]
        choices.append((names, unknown, bool(uses_then), matcher))
    names, unknown, uses_then, _ = max(choices, key=lambda choice: len(choice[0]))
    if not names:
        advice = "Run the model with --labels, to give its classes your names."
        raise choices[0][3].mismatch(unknown, f"{path} has", advice)
    return names, unknown, uses_then


def _positions_by_image(
    results: ResultSet, coco: CocoFile, path: Path
) -> tuple[dict[Id, int], int]:
    """Return the row of each image that has a result, and the number of error rows."""
    images = PathTable[dict[int | None, Id]](str(path), os.fsdecode(results.images.base))
    for image in coco.images:
        images.setdefault(image.file_name, {})[image.frame] = image.id
    positions, failed, example = {}, 0, None
    for position, row, _ in results.groups.all_rows(IDENTITY):
        failed, example = failed + bool(row.error), example or row.path
        frames = images.get(row.path) if row.path and not row.error else None
        if frames and row.frame in frames:
            positions[frames[row.frame]] = position
    if not positions:
        raise ShoalError(
            f"no image in {path} has a result: it has {images.first_path!r}, and "
            f"{results.name} has {example!r}"
        )
    return positions, failed


def _scored_boxes(found: list[Detection], uses_then: bool) -> Iterator[tuple[str, list[float]]]:
    for one in found:
        left, top, right, bottom = one.box
        label = one.top[0].label if uses_then and one.top else one.label
        yield label, [left, top, right - left, bottom - top, one.score]


def _as_arrays(annotations: list[CocoBox]) -> TrueBoxes:
    boxes = np.array([one.bbox for one in annotations], float).reshape(-1, 4)
    given = np.array([one.area for one in annotations], float)
    areas = np.where(np.isnan(given), boxes[:, 2] * boxes[:, 3], given)
    return TrueBoxes(boxes, areas, np.array([one.iscrowd for one in annotations], bool))


def _summary(
    coco: CocoFile,
    curves: dict[Id, ClassCurve],
    count: int,
    failed: int,
    rows: int,
    unknown: list[str],
) -> Accuracy:
    figures = {id: curve.figures() for id, curve in curves.items()}
    present = [one for one in coco.categories if figures[one.id]]
    if not present:
        raise ShoalError("the COCO file has no boxes for the images that have results")
    values = {name: [own[name] for own in figures.values() if name in own] for name in FIGURES}
    means = {name: fmean(own) if own else None for name, own in values.items()}
    return Accuracy(
        count=count,
        accuracy=None,
        top_k_accuracy=None,
        per_class={
            one.name: {
                "ap": figures[one.id]["ap"],
                "ap_50": figures[one.id]["ap_50"],
                "support": int(curves[one.id].support[0]),
            }
            for one in present
        },
        confusion=None,
        failed=failed,
        without_truth=rows - failed - count,
        unknown_classes=sorted({one.name for one in present}.intersection(unknown)),
        map=means["ap"],
        coco=means,
    )


def _note_threshold(results: ResultSet, reporter: ProgressReporter) -> None:
    threshold = results.record.options.get("threshold", DetectParams().threshold)
    if results.record.model and threshold > LOW_THRESHOLD:
        reporter.note(
            f"The rows have only boxes that score {threshold:g} or more. Published figures count "
            "all boxes: to compare with those, run with --threshold 0.001."
        )
