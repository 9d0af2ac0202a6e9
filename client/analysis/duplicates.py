"""`shoal duplicates`: groups of rows that are resized or recompressed copies of one image.

Embeddings find the candidates. A threshold that keeps nearly all copies also lets in other shots of
the same subject, so by default the candidates' pixels are compared too.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
from PIL import Image

from shoal.bus.batched import batched
from shoal.client.progress import ProgressReporter
from shoal.client.query.columns import IDENTITY, StoredRow
from shoal.client.query.embeddings import all_vectors, require_embeddings, unit
from shoal.client.query.result_set import ResultSet
from shoal.client.query.row_images import is_member, member_name
from shoal.client.query.thumbnails import Thumbnails
from shoal.client.results.types import Progress
from shoal.vision.hardware import usable_cores
from shoal.vision.images.inputs import BadImage
from shoal.vision.loaders.model_spec import SHORT_NAMES, short_name

from .near_pairs import groups_of, linked_components
from .results import DuplicateGroup

# The cosine that 98% of copies reach, from `benchmarks/duplicate_thresholds.py`.
THRESHOLDS = {
    "facebook/dinov2-small": 0.89,
    "google/siglip-base-patch16-224": 0.90,
    "google/vit-base-patch16-224": 0.83,
    "microsoft/resnet-50": 0.76,
    "timm/resnet50.a1_in1k": 0.78,
    "timm/resnet18.a1_in1k": 0.88,
    "timm/inception_v3.tv_in1k": 0.84,
    "timm/mobilenetv3_large_100.ra_in1k": 0.73,
}
OTHER_MODELS_THRESHOLD = 0.85
# Pixels are compared by the cosine of images that are scaled to this side, less their mean level.
SIGNATURE_PX = 12
DECODED_PX = 192
PIXEL_THRESHOLD = 0.995
# In grey levels. It is added as one more dimension, so that noise cannot part two blank images.
LEAST_CONTRAST = 10
ROWS_PER_STEP = 256


def default_threshold(model: str) -> float:
    short = short_name(model)
    name = f"timm/{SHORT_NAMES[short]}" if short else model.lower().partition("@")[0]
    return THRESHOLDS.get(
        name.removeprefix("hf:").replace("timm:", "timm/"), OTHER_MODELS_THRESHOLD
    )


def duplicate_positions(
    results: ResultSet, threshold: float | None, reporter: ProgressReporter
) -> list[np.ndarray]:
    """Return the positions of each group's rows, the largest group first."""
    require_embeddings(results)
    positions, vectors = all_vectors(results.groups)
    least = default_threshold(results.record.model) if threshold is None else threshold
    labels = linked_components(
        vectors, least, lambda done, total: reporter.progress(Progress("matching", total, done))
    )
    del vectors
    positions, labels = _grouped(positions, labels)
    is_own_file = _is_own_file(results, positions)
    positions, labels = _grouped(positions[is_own_file], labels[is_own_file])
    if threshold is None:
        both = np.stack([labels, _pixel_labels(results, positions, reporter)], axis=1)
        labels = np.unique(both, axis=0, return_inverse=True)[1].ravel()
    groups = [positions[members] for members in groups_of(labels)]
    return sorted(groups, key=lambda group: (-len(group), group[0]))


def find_duplicates(
    results: ResultSet, threshold: float | None, reporter: ProgressReporter
) -> list[DuplicateGroup]:
    groups = duplicate_positions(results, threshold, reporter)
    stored = results.groups.take(np.concatenate(groups) if groups else [], IDENTITY)
    members = ([one.row for one in islice(stored, len(group))] for group in groups)
    return [
        DuplicateGroup([r.path for r in rows], [r.index for r in rows], [r.time_s for r in rows])
        for rows in members
    ]


def _grouped(positions: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_shared = np.bincount(labels)[labels] > 1
    return positions[is_shared], labels[is_shared]


def _is_own_file(results: ResultSet, positions: np.ndarray) -> np.ndarray:
    """Choose one row for each file. A link is no copy: deleting its target loses the image."""
    chosen: dict[object, tuple[bool, int]] = {}
    for number, stored in enumerate(results.groups.take(positions, IDENTITY)):
        path = results.images.input_of(stored).path
        real = os.path.realpath(path) if path.startswith(b"/") and b"\0" not in path else path
        key = real or number, member_name(stored.row), stored.row.frame
        own = real != os.path.normpath(path), number
        chosen[key] = min(own, chosen.get(key, own))
    return np.isin(np.arange(len(positions)), [number for _, number in chosen.values()])


def _pixel_labels(
    results: ResultSet, positions: np.ndarray, reporter: ProgressReporter
) -> np.ndarray:
    """Number the rows so that those with like pixels share a number. Unreadable ones get -1."""
    thumbnails, rows = Thumbnails(results.images), results.groups.take(positions, IDENTITY)
    signatures, labels = list[np.ndarray](), np.full(len(positions), -1)
    is_readable = list[bool]()

    def signature_of(stored: StoredRow) -> np.ndarray | None:
        try:
            return pixel_signature(thumbnails.picture(stored, DECODED_PX))
        except BadImage:
            return None

    with ThreadPoolExecutor(usable_cores()) as pool:
        for some in batched(rows, ROWS_PER_STEP):
            # A container's members are quickest to read one after another.
            has_members = any(map(is_member, some))
            found = list((map if has_members else pool.map)(signature_of, some))
            signatures += (one for one in found if one is not None)
            is_readable += (one is not None for one in found)
            reporter.progress(Progress("confirming", len(positions), len(is_readable)))
    if signatures:
        labels[is_readable] = linked_components(np.stack(signatures), PIXEL_THRESHOLD)
    if unread := len(positions) - len(signatures):
        reporter.note(
            f"{unread:,} of the images cannot be read here, so they are compared only with each "
            "other, and only by their embeddings."
        )
    return labels


def pixel_signature(picture: Image.Image) -> np.ndarray:
    small = picture.resize((SIGNATURE_PX, SIGNATURE_PX), Image.Resampling.BILINEAR)
    levels = np.asarray(small, np.float32).ravel()
    # The mean counts a little, so that a black image is no copy of a white one.
    constants = np.array([LEAST_CONTRAST, (levels.mean() - 128) / 8]) * np.sqrt(levels.size)
    return unit(np.concatenate([levels - levels.mean(), constants]))
