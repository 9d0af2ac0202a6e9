"""Reads a segmentation mask's file as an array of class indexes."""

import os

import numpy as np
from PIL import Image

from shoal.vision.images.decode_budget import process_budget
from shoal.vision.images.inputs import BadImage
from shoal.vision.images.preprocess import open_image
from shoal.vision.records import DEFAULT_MAX_PIXELS

IGNORED = -1
# For the arrays in which a mask is checked.
WORKING_PIXEL_BYTES = 24


def read_mask(
    path: str | None, classes: int, ignore: int | None, size: tuple[int, int] | None = None
) -> np.ndarray:
    """Read a mask, or raise `BadImage`.

    With two classes and no `ignore`, black and white is accepted.
    """
    if not path:
        raise BadImage("it has no mask")
    with (
        open_image(os.fsencode(path), DEFAULT_MAX_PIXELS) as image,
        process_budget().reserve(image.peak_bytes() + image.pixels * WORKING_PIXEL_BYTES),
    ):
        return _classes_of(image.decode(as_stored=True), classes, ignore, size)


def _classes_of(
    image: Image.Image, classes: int, ignore: int | None, size: tuple[int, int] | None
) -> np.ndarray:
    values = np.atleast_3d(np.asarray(image)).astype(np.int32)
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise BadImage("its mask is in colour; a mask is grey, or has a palette")
    is_in_alpha = (
        image.mode.endswith("A") and np.ptp(values[..., -1]) and not np.ptp(values[..., 0])
    )
    mask = values[..., -1 if is_in_alpha else 0]
    # Only 0, 1 and 255 mean class indexes. A JPEG's noise may have ones too, but also other values.
    has_indexes = (mask == 1).any() and np.isin(mask, (0, 1, 255)).all()
    if classes == 2 and ignore is None and mask.max() >= 128 and not has_indexes:
        mask = (mask >= 128).astype(np.int32)
    if size:
        mask = np.asarray(Image.fromarray(mask).resize(size[::-1], Image.Resampling.NEAREST))
    is_ignored = mask == (255 if ignore is None else ignore)
    strange = mask[~is_ignored & ((mask >= classes) | (mask < 0))]
    if strange.size:
        raise BadImage(f"its mask has the value {strange[0]}, but {classes} classes are named")
    return np.where(is_ignored, IGNORED, mask).astype(np.int16)
