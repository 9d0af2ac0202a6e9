"""COCO's average precision and recall for boxes, to the same digits as pycocotools.

Within one image and class, each detection takes the free true box that it overlaps most, the most
confident detection first. That is done for each IoU threshold and each range of areas. A crowd, or
a box outside the range, is "ignored": a detection that takes it is neither right nor wrong.
"""

from statistics import fmean
from typing import NamedTuple

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_STEPS = np.linspace(0, 1, 101)
AREAS = {"": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MAX_DETECTIONS = 100
_LOWS, _HIGHS = np.array(list(AREAS.values())).T[..., None]
_HALF, _THREE_QUARTERS = 0, 5


class TrueBoxes(NamedTuple):
    # A row for each box: x, y, width, height.
    boxes: np.ndarray
    areas: np.ndarray
    is_crowd: np.ndarray


class ClassCurve:
    """Gathers one class's detections, image by image."""

    def __init__(self) -> None:
        self._scores, self._ranks = [np.empty(0)], [np.empty(0, int)]
        # By range of areas, threshold and detection: 1 is right, -1 is wrong, and 0 is ignored.
        self._outcomes = [np.empty((len(AREAS), len(IOU_THRESHOLDS), 0), np.int8)]
        # By range of areas: the true boxes that count.
        self.support = np.zeros(len(AREAS), int)

    def add(self, boxes: np.ndarray, scores: np.ndarray, truth: TrueBoxes) -> None:
        order = np.argsort(-scores, kind="stable")[:MAX_DETECTIONS]
        is_ignored = truth.is_crowd | _is_outside(truth.areas)
        self.support += (~is_ignored).sum(axis=1)
        if len(order):
            self._scores.append(scores[order])
            self._ranks.append(np.arange(len(order)))
            self._outcomes.append(_outcomes(boxes[order], truth, is_ignored))

    def figures(self) -> dict[str, float]:
        """Return the class's figures by their names. A range without true boxes has none."""
        order = np.argsort(-np.concatenate(self._scores), kind="stable")
        outcomes = np.concatenate(self._outcomes, axis=2)[..., order]
        ranks, figures = np.concatenate(self._ranks)[order], dict[str, float]()
        for area, own, support in zip(AREAS, outcomes, self.support.tolist(), strict=True):
            if not support:
                continue
            precisions = [_average_precision(row, support) for row in own]
            recall = {n: (own[:, ranks < n] > 0).sum(axis=1).mean() / support for n in (1, 10, 100)}
            if area:
                figures |= {f"ap_{area}": fmean(precisions), f"ar_{area}": recall[100]}
            else:
                figures |= {"ap": fmean(precisions), "ap_50": precisions[_HALF]}
                figures |= {"ap_75": precisions[_THREE_QUARTERS]}
                figures |= {f"ar_{limit}": value for limit, value in recall.items()}
        return {name: float(value) for name, value in figures.items()}


def _is_outside(areas: np.ndarray) -> np.ndarray:
    is_outside: np.ndarray = (areas < _LOWS) | (areas > _HIGHS)
    return is_outside


def _outcomes(boxes: np.ndarray, truth: TrueBoxes, is_ignored: np.ndarray) -> np.ndarray:
    unmatched = np.where(_is_outside(boxes[:, 2] * boxes[:, 3]), 0, -1).astype(np.int8)
    outcomes = np.repeat(unmatched[:, None], len(IOU_THRESHOLDS), axis=1)
    overlaps = _overlaps(boxes, truth)
    is_free = np.ones((len(AREAS), len(IOU_THRESHOLDS), len(truth.boxes)), bool)
    for number in np.flatnonzero((overlaps >= IOU_THRESHOLDS[0]).any(axis=1)):
        may_take = is_free & (overlaps[number] >= IOU_THRESHOLDS[:, None])
        counted = may_take & ~is_ignored[:, None]
        is_right = counted.any(axis=2, keepdims=True)
        merits = np.where(np.where(is_right, counted, may_take), overlaps[number], -1)
        # Of equal overlaps, the last wins.
        taken = len(truth.boxes) - 1 - merits[..., ::-1].argmax(axis=2)
        areas, thresholds = np.nonzero(may_take.any(axis=2))
        outcomes[areas, thresholds, number] = is_right[areas, thresholds, 0]
        chosen = taken[areas, thresholds]
        is_free[areas, thresholds, chosen] = truth.is_crowd[chosen]
    return outcomes


def _overlaps(boxes: np.ndarray, truth: TrueBoxes) -> np.ndarray:
    """Return the IoU of each pair. With a crowd, it is the share of the detection that is in it."""
    ours, theirs = boxes[:, None], truth.boxes[None]
    ends = np.minimum(ours[..., :2] + ours[..., 2:], theirs[..., :2] + theirs[..., 2:])
    shared = (ends - np.maximum(ours[..., :2], theirs[..., :2])).clip(0).prod(axis=2)
    own = ours[..., 2:].prod(axis=2)
    union = np.where(truth.is_crowd, own, own + theirs[..., 2:].prod(axis=2) - shared)
    overlaps: np.ndarray = np.divide(shared, union, np.zeros_like(shared), where=shared > 0)
    return overlaps


def _average_precision(outcomes: np.ndarray, support: int) -> float:
    right, wrong = (outcomes > 0).cumsum(), (outcomes < 0).cumsum()
    precisions = right / (right + wrong + np.spacing(1))
    best_from_here = np.append(np.maximum.accumulate(precisions[::-1])[::-1], 0)
    return float(best_from_here[np.searchsorted(right / support, RECALL_STEPS)].mean())
