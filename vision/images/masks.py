"""Turning a segmentation model's logits into a mask of the image's size."""

import numpy as np
from PIL import Image

# Gives neighbouring classes unlike colours in a viewer.
_COLOUR_STEPS = 223, 101, 163
_PALETTE = [index * step % 256 for index in range(256) for step in _COLOUR_STEPS]
# The most scaled logits that are held at once.
STRIP_VALUES = 1 << 22


def mask_from_logits(logits: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Scale logits (classes x height x width) bilinearly to `size`, and take each pixel's best.

    The mask has a palette, or 16-bit pixels if there are over 256 classes.
    """
    if len(logits) == 1:  # one logit, for class 1 against the background
        logits = np.concatenate([np.zeros_like(logits), logits])
    width, height = size
    left, right, right_share = _between(logits.shape[2], width)
    above, below, below_share = _between(logits.shape[1], height)
    mask = np.empty((height, width), np.uint8 if len(logits) <= 256 else np.uint16)
    for rows in np.split(np.arange(height), np.flatnonzero(np.diff(above)) + 1):
        pair = logits[:, [above[rows[0]], below[rows[0]]]]
        classes = _contenders(pair)
        pair = pair[classes].transpose(1, 2, 0)
        upper, lower = pair[:, left] + (pair[:, right] - pair[:, left]) * right_share[:, None]
        for strip in np.array_split(rows, -(-len(rows) * upper.size // STRIP_VALUES)):
            scaled = upper + (lower - upper) * below_share[strip, None, None]
            mask[strip] = classes[scaled.argmax(axis=2)]
    picture = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        picture.putpalette(_PALETTE)
    return picture


def class_colours(classes: np.ndarray) -> np.ndarray:
    """Return the colour in a mask's palette for each class index, along a new last axis."""
    return classes.astype(np.uint8)[..., None] * np.array(_COLOUR_STEPS, np.uint8)


def _between(have: int, want: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new position: the two old ones around it, and the second's share."""
    positions = ((np.arange(want) + 0.5) * have / want - 0.5).clip(0, have - 1)
    first = positions.astype(int)
    return first, np.minimum(first + 1, have - 1), (positions - first).astype(np.float32)


def _contenders(pair: np.ndarray) -> np.ndarray:
    """Return the classes that can be best anywhere between two rows of logits. Most cannot.

    Between four neighbours, a class's logit stays within the least and the greatest of its four.
    """
    lows, highs = pair.min(axis=1), pair.max(axis=1)
    if pair.shape[2] > 1:
        lows, highs = np.minimum(lows[:, 1:], lows[:, :-1]), np.maximum(highs[:, 1:], highs[:, :-1])
    return np.flatnonzero((highs >= lows.max(axis=0)).any(axis=1))
