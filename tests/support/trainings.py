"""Small data sets that a small network learns in a moment, and files that train on them."""

import numpy as np
import tomlkit
from PIL import Image

SIDE = 12
CLASSES = "bar", "dot", "pole"


def shape(label, random):
    """A noisy picture, and where its shape is."""
    where, at = np.zeros((SIDE, SIDE), bool), random.integers(1, SIDE - 4)
    band = slice(at, at + 3)
    where[[(band, slice(None)), (band, band), (slice(None), band)][label]] = True
    return (random.integers(0, 60, where.shape) + 190 * where).astype(np.uint8), where


def write_shapes(folder, train=30, test=12, seed=0, classes=CLASSES, with_masks=False):
    random = np.random.default_rng(seed)
    for split, count in {"train": train, "test": test}.items():
        for number in range(count):
            pixels, where = shape(label := number % len(classes), random)
            files = (
                {"images": pixels, "masks": 255 * where} if with_masks else {classes[label]: pixels}
            )
            for name, values in files.items():
                (folder / split / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values.astype(np.uint8)).save(
                    folder / split / name / f"{number}.png"
                )
    return folder


def write_config(path, **table):
    usual = {"rounds": 2, "model": {"input_size": SIDE}, "optimiser": {"batch_size": 8}}
    path.write_text(tomlkit.dumps(usual | table), "utf-8")
    return path
