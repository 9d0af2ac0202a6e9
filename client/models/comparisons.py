"""Comparing two rows for the same image, by whichever columns they have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.client.results.types import Row
from shoal.vision.kinds.base import Detection, Prediction

# Two best scores that are this far apart are no near-tie.
CLEAR_MARGIN = 0.1
CLEAR_BOX_SCORE = 0.7
MIN_IOU = 0.9
MIN_COSINE = 0.995
# Of 255, in an output image that is no mask.
MAX_LEVEL_DIFFERENCE = 2


@dataclass
class Tally:
    agreed: int = 0
    total: int = 0

    def add(self, agreed: int, total: int = 1) -> None:
        self.agreed, self.total = self.agreed + agreed, self.total + total

    @property
    def share(self) -> float | None:
        return self.agreed / self.total if self.total else None


@dataclass
class RowComparison:
    """How far Shoal's rows agree with the reference's."""

    # The reference's boxes with a lower score need no match.
    min_box_score: float
    compared: str = "labels"
    all: Tally = field(default_factory=Tally)
    clear: Tally = field(default_factory=Tally)
    score_differences: list[float] = field(default_factory=list)
    cosines: list[float] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)

    def add(self, ours: Row, theirs: Row) -> None:
        missed = self.all.total - self.all.agreed
        if ours.detections is not None and theirs.detections is not None:
            self._add_boxes(ours.detections, theirs.detections)
        elif ours.output and theirs.output:
            self._add_pictures(ours.output, theirs.output, is_mask=ours.top is not None)
        elif ours.top and theirs.top:
            self._add_labels(ours.top, theirs.top)
        elif ours.embedding and theirs.embedding:
            self.compared = "embeddings"
            self.cosines.append(_cosine(ours.embedding, theirs.embedding))
            self.all.add(self.cosines[-1] >= MIN_COSINE)
        else:
            self.compared = "values" if not theirs.error else self.compared
            self.all.add(
                (ours.value, ours.extra, None) == (theirs.value, theirs.extra, theirs.error)
            )
        if self.all.total - self.all.agreed > missed:
            self.differing.append(ours.place)

    def _add_labels(self, ours: list[Prediction], theirs: list[Prediction]) -> None:
        best, is_same = theirs[0], ours[0].class_index == theirs[0].class_index
        self.all.add(is_same)
        if best.score - sum(second.score for second in theirs[1:2]) > CLEAR_MARGIN:
            self.clear.add(is_same)
        same_class = (one.score for one in ours if one.class_index == best.class_index)
        self.score_differences.append(abs(best.score - next(same_class, 0.0)))

    def _add_boxes(self, ours: list[Detection], theirs: list[Detection]) -> None:
        import numpy as np

        from shoal.vision.detections import iou

        self.compared = "boxes"
        for wanted in (box for box in theirs if box.score >= self.min_box_score):
            alike = [box for box in ours if _classes_of(box) == _classes_of(wanted)]
            overlaps = iou(np.array(wanted.box), np.reshape([box.box for box in alike], (-1, 4)))
            is_matched = bool(alike and overlaps.max() >= MIN_IOU)
            self.all.add(is_matched)
            if wanted.score > CLEAR_BOX_SCORE:
                self.clear.add(is_matched)
            if is_matched:
                self.score_differences.append(abs(alike[overlaps.argmax()].score - wanted.score))

    def _add_pictures(self, ours: str, theirs: str, is_mask: bool) -> None:
        import numpy as np
        from PIL import Image

        self.compared = "pixels"
        with Image.open(ours) as our_picture, Image.open(theirs) as their_picture:
            first, second = np.atleast_3d(np.asarray(our_picture), np.asarray(their_picture))
        differences = (np.maximum(first, second) - np.minimum(first, second)).max(axis=2)
        is_same = differences <= (0 if is_mask else MAX_LEVEL_DIFFERENCE)
        self.all.add(int(is_same.sum()), is_same.size)


def _classes_of(box: Detection) -> tuple[int, int | None]:
    return box.class_index, box.top[0].class_index if box.top else None


def _cosine(ours: Sequence[float], theirs: Sequence[float]) -> float:
    lengths = math.hypot(*ours) * math.hypot(*theirs)
    product = sum(first * second for first, second in zip(ours, theirs, strict=True))
    return product / lengths if lengths else float(ours == theirs)
