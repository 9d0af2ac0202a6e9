"""From a mask's file to each pixel's class."""

import os

import numpy as np
from PIL import Image

from ...inference.messages import DEFAULT_MAX_PIXELS
from ...vision.images import decode
from ...vision.sources import BadImage, open_input

IGNORED = -1


def read_mask(
    path: str | None, classes: int, ignore: int | None, size: tuple[int, int] | None = None
) -> np.ndarray:
    """Raises `BadImage`. With two classes and no `ignore`, black and white will do too."""
    if not path:
        raise BadImage("it has no mask")
    with open_input(os.fsencode(path)) as file:
        picture = decode(file, DEFAULT_MAX_PIXELS, as_stored=True)
    if size:
        picture = picture.resize(size[::-1], Image.Resampling.NEAREST)
    values = np.atleast_3d(np.asarray(picture)).astype(np.int32)
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise BadImage("its mask is in colour; a mask is grey, or has a palette")
    mask = values[..., 0]
    if classes == 2 and ignore is None and mask.max() >= 128:
        mask = (mask >= 128).astype(np.int32)
    is_ignored = mask == (255 if ignore is None else ignore)
    if (strange := mask[~is_ignored & ((mask >= classes) | (mask < 0))]).size:
        raise BadImage(f"its mask has the value {strange[0]}, and there are {classes} classes")
    return np.where(is_ignored, IGNORED, mask).astype(np.int16)
