"""Zero-shot classification: an image's embedding is scored against those of the classes' prompts.

The prompts are embedded once, when a job is submitted, so a worker holds only the image tower.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from shoal.bus.atomic_files import split_version
from shoal.vision.records import Activation

from . import Engine, Pending, Tensors

FORMAT = 1


class ClassVectors(NamedTuple):
    # A row for each class: its prompt's unit vector, times the model's scale.
    weights: np.ndarray
    bias: float
    activation: Activation

    @classmethod
    def load(cls, path: str) -> Self:
        _, raw = split_version(
            Path(path).read_bytes(), FORMAT, "the embeddings of a model's classes"
        )
        count, weights, bias, activation = msgspec.msgpack.decode(raw)
        return cls(np.frombuffer(weights, "<f4").reshape(count, -1), bias, activation)

    def save(self, path: str) -> None:
        stored = len(self.weights), self.weights.astype("<f4").tobytes(), self.bias, self.activation
        Path(path).write_bytes(msgspec.msgpack.encode([FORMAT, stored]))

    def score(self, outputs: Tensors) -> Tensors:
        """Return one image's outputs, with the classes' logits as the first."""
        features = outputs["features"]
        logits = self.weights @ (features / np.linalg.norm(features)) + np.float32(self.bias)
        return {"output": logits, "features": features}


class ZeroShotEngine:
    """Wraps the engine of an image tower, which then gives logits as a classifier's does."""

    def __init__(self, tower: Engine, vectors: ClassVectors) -> None:
        self._tower, self._vectors = tower, vectors
        self.batch_size, self.steps_ahead = tower.batch_size, tower.steps_ahead

    def start(self, batch: Sequence[Tensors]) -> Pending:
        pending = self._tower.start(batch)
        self.batch_size = self._tower.batch_size
        return lambda: [self._vectors.score(outputs) for outputs in pending()]


def save_embedding_errors(path: str, errors: np.ndarray) -> None:
    """Store how far int8 moved each unit embedding of its sample, and not the embeddings."""
    stored = len(errors), errors.astype("<f4").tobytes()
    Path(path).write_bytes(msgspec.msgpack.encode([FORMAT, stored]))


def load_embedding_errors(path: str) -> np.ndarray:
    _, raw = split_version(Path(path).read_bytes(), FORMAT, "the errors of a model's embeddings")
    count, errors = msgspec.msgpack.decode(raw)
    return np.frombuffer(errors, "<f4").reshape(count, -1)
