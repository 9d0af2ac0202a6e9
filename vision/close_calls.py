"""Which of int8's answers cannot be trusted, and are computed again in the default precision.

An answer is a close call if rounding could have swapped its two best classes, or moved a score
across the threshold. How far rounding goes is measured on the calibration sample. The decision
depends on nothing but the image's own outputs, so any worker, in any run, makes the same one.
"""

import math

import numpy as np

from .records import Margins, PreparedModel

# A margin is this many times the root mean square of the errors. A swap of two classes needs both
# a small gap and a large error, and so is rare at the lower figure.
GAP_DEVIATIONS, THRESHOLD_DEVIATIONS = 2.0, 2.5
# The errors are measured on each image's best classes.
MEASURED_CLASSES = 3
# With fewer images, the gap's margin is taken from all of them.
LEAST_TO_CHOOSE_FROM = 40
_TINY = 1e-30


def as_logits(outputs: np.ndarray, model: PreparedModel) -> np.ndarray:
    """Undo the softmax or the sigmoid that a model ends in, if there is one."""
    if not model.gives_probabilities:
        return outputs
    logs: np.ndarray = np.log(np.maximum(outputs, _TINY))
    if model.final_activation == "sigmoid":
        logs -= np.log(np.maximum(1 - outputs, np.finfo(np.float32).eps))
    return logs


def measure_margins(got: np.ndarray, expected: np.ndarray) -> Margins:
    """Set the margins from int8's logits and the default's, each with a row for each image."""
    best = np.argsort(-got, axis=1)[:, :MEASURED_CLASSES]
    errors = np.take_along_axis(got - expected, best, axis=1)
    gap_errors = errors[:, :1] - errors[:, 1:]
    # A large gap has a large error too, which does no harm. So the closer half sets the margin.
    gaps = np.ptp(np.take_along_axis(got, best[:, :2], axis=1), axis=1)
    closer = np.argsort(gaps)[: max(LEAST_TO_CHOOSE_FROM, len(gaps) // 2)]
    return Margins(
        GAP_DEVIATIONS * _spread(gap_errors[closer]),
        THRESHOLD_DEVIATIONS * _spread(gap_errors),
        THRESHOLD_DEVIATIONS * _spread(errors),
    )


def margins_for_classes(embedding_errors: np.ndarray, class_weights: np.ndarray) -> Margins:
    """Set a zero-shot model's margins from the errors of the sample's unit embeddings."""
    errors = embedding_errors @ class_weights.T
    gap = _spread(np.diff(errors, axis=1))
    return Margins(
        GAP_DEVIATIONS * gap, THRESHOLD_DEVIATIONS * gap, THRESHOLD_DEVIATIONS * _spread(errors)
    )


def _spread(errors: np.ndarray) -> float:
    """Return the root mean square, widened if it is from few images, which may have been lucky."""
    return (1 + 4 / len(errors)) * math.sqrt(np.square(errors).mean()) if errors.size else 0.0


def has_close_rival(logits: np.ndarray, margins: Margins) -> bool:
    return bool(np.count_nonzero(logits >= logits.max() - margins.gap) > 1)


def is_near_threshold(
    logits: np.ndarray, margins: Margins, activation: str, threshold: float, count: int
) -> bool:
    """Whether one of the `count` best classes could be on the other side of the threshold."""
    values, margin = np.sort(logits.astype(np.float64))[-count:], margins.logit
    if activation != "raw":
        if not 0 < threshold < 1:
            return False
        threshold = math.log(threshold / (1 - threshold))
    if activation == "softmax":
        # A class's log-odds are its gap to all the others together.
        log_scores = values - np.logaddexp.reduce(logits.astype(np.float64))
        values = log_scores - np.log(np.maximum(-np.expm1(log_scores), _TINY))
        margin = margins.log_odds
    return bool((np.abs(values - threshold) <= margin).any())
