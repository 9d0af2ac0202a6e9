"""Random changes to training images that leave their classes as they are."""

import math

import numpy as np
from PIL import Image

# A crop keeps at least this share of the image's area.
LEAST_AREA = 0.6
MAX_STRETCH = 4 / 3


def augmented(
    pixels: np.ndarray, size: tuple[int, int], flips: bool, random: np.random.Generator
) -> np.ndarray:
    """Scale a random part of each image to `size`, and with `flips` mirror half of them."""
    return np.stack([_one(image, size, flips, random) for image in pixels])


def _one(
    image: np.ndarray, size: tuple[int, int], flips: bool, random: np.random.Generator
) -> np.ndarray:
    scale = math.sqrt(random.uniform(LEAST_AREA, 1))
    stretch = MAX_STRETCH ** random.uniform(-0.5, 0.5)
    height, width = image.shape[:2]
    kept = np.minimum([scale * stretch, scale / stretch], 1) * (width, height)
    left, top = random.random(2) * ((width, height) - kept)
    box = left, top, min(width, left + kept[0]), min(height, top + kept[1])
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    made = np.atleast_3d(np.asarray(picture.resize(size[::-1], Image.Resampling.BILINEAR, box)))
    return made[:, ::-1] if flips and random.random() < 0.5 else made
