"""The images of a training: finding them in class folders, embedding them, and splitting them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyarrow.parquet import ParquetFile

from shoal.actors.federation.api.files import DataSet, open_set
from shoal.client.errors import ShoalError
from shoal.client.progress import ProgressReporter
from shoal.client.query.columns import column
from shoal.client.query.row_groups import RowGroups
from shoal.client.results.types import RunResult


class ClassFolders(NamedTuple):
    classes: list[str]
    paths: list[str]
    targets: np.ndarray
    # For each image, if the folder has validation images of its own.
    is_validation: np.ndarray | None


class EmbeddedExamples(NamedTuple):
    paths: list[str]
    targets: np.ndarray
    embeddings: np.ndarray

    def part(self, is_chosen: np.ndarray) -> "EmbeddedExamples":
        paths = [path for path, is_in in zip(self.paths, is_chosen, strict=True) if is_in]
        return EmbeddedExamples(paths, self.targets[is_chosen], self.embeddings[is_chosen])


def find_images(folder: Path, reporter: ProgressReporter) -> ClassFolders:
    """Take FOLDER/CLASS/, or FOLDER/train/CLASS/ with FOLDER/val/CLASS/. A test split is unused."""
    data: DataSet = open_set(folder.absolute())
    if data.layout != "folders":
        raise ShoalError(f"{folder} must have a folder of images for each class")
    present = np.unique(data.splits["train"].targets)
    if len(present) < 2:
        raise ShoalError(f"{folder} needs at least two folders of images, one for each class")
    if empty := [name for index, name in enumerate(data.classes) if index not in present]:
        reporter.note(f"Left out, since they have no training images: {', '.join(empty[:10])}.")
    parts = [data.splits["train"], *filter(None, [data.splits.get("validation")])]
    parts = [part[np.isin(part.targets, present)] for part in parts]
    targets = np.searchsorted(present, np.concatenate([part.targets for part in parts]))
    is_validation = np.arange(len(targets)) >= len(parts[0]) if len(parts) > 1 else None
    paths = [path for part in parts for path in part.images]
    return ClassFolders([data.classes[index] for index in present], paths, targets, is_validation)


def embedded(
    images: ClassFolders, file: Path, run: Callable[[list[str], Path], RunResult]
) -> tuple[EmbeddedExamples, np.ndarray, RunResult]:
    """Return the images that have embeddings, whether each image is one, and the run's summary."""
    result = run(images.paths, file)
    if result.failed == result.total:
        first = result.first_errors[0]
        raise ShoalError(f"no image can be used; {first.place}: {first.error}")
    assert result.total == len(images.paths), "each path names one image"
    has_vector, vectors = list[np.ndarray](), list[np.ndarray]()
    with closing(RowGroups(str(file))) as groups:
        groups.add_parquet(ParquetFile(file.open("rb")))
        for _, table in groups.scan(["embedding"]):
            lists: Any = column(table, "embedding")
            has_vector.append(lists.is_valid().to_numpy(False))
            vectors.append(lists.flatten().to_numpy())
    is_usable = np.concatenate(has_vector)
    paths = [path for path, is_in in zip(images.paths, is_usable, strict=True) if is_in]
    embeddings = np.concatenate(vectors).reshape(len(paths), -1)
    return EmbeddedExamples(paths, images.targets[is_usable], embeddings), is_usable, result


def held_out(examples: EmbeddedExamples, folder: Path, share: float, seed: int) -> np.ndarray:
    """Choose that share of each class for validation, leaving it at least one image to train on.

    The draw goes by a hash of the path, so it hardly changes when photos are added. Identical
    images stay together, or the accuracy would count images that were trained on.
    """
    copies = defaultdict[bytes, list[int]](list)
    for number, vector in enumerate(examples.embeddings):
        copies[hashlib.sha256(vector).digest()].append(number)
    by_class = defaultdict[int, list[tuple[bytes, list[int]]]](list)
    for numbers in copies.values():
        target = examples.targets[numbers[0]]
        name = os.fsencode(os.path.relpath(examples.paths[numbers[0]], folder))
        by_class[target].append((hashlib.sha256(b"%d %s" % (seed, name)).digest(), numbers))
    is_held_out = np.zeros(len(examples.paths), bool)
    for images in by_class.values():
        count = min(max(share > 0, round(share * len(images))), len(images) - 1)
        for _, numbers in sorted(images)[:count]:
            is_held_out[numbers] = True
    return is_held_out
