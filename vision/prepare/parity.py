"""Checking that an engine gives the outputs that the original model gives. It needs no torch.

Generated images and the original model's outputs for them are saved beside a converted model, and
travel with it. How a reduced precision rounds depends on the hardware, so each worker of a cluster
repeats the check on the variant that it is about to run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from shoal.bus import Record
from shoal.bus.atomic_files import split_version
from shoal.bus.batched import batched
from shoal.vision.detections import QUERY_LAYOUTS
from shoal.vision.engines import Engine, Tensors
from shoal.vision.kinds import KINDS
from shoal.vision.records import PARITY_FILE, Precision, PreparedModel

FORMAT = 1
# The largest error that passes; `output_error` says what it is a share of.
TOLERANCES: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.1, "bf16": 0.1, "int8": 0.5}
EXACT_TOLERANCES: dict[Precision, float] = {"fp32": TOLERANCES["fp32"]}
# Most of a DETR's queries find nothing in a generated image, and those move the most.
QUERY_TOLERANCES: dict[Precision, float] = TOLERANCES | {"fp16": 0.2, "bf16": 0.2}
IMAGE_TOLERANCES: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.05, "bf16": 0.05}
COMPARED_BOXES = 20


class ParityError(ValueError):
    """An engine's outputs are too far from the original model's."""


class _StoredArray(Record, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    content: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.str, array.shape, array.tobytes())

    def to_array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class _StoredOutputs(Record, frozen=True):
    inputs: list[dict[str, _StoredArray]]
    expected: list[dict[str, _StoredArray]]
    tolerances: dict[Precision, float]


@dataclass(frozen=True)
class ExpectedOutputs:
    """Some images, and what the original model gives for each of them in fp32."""

    inputs: list[Tensors]
    expected: list[Tensors]
    tolerances: dict[Precision, float]

    @classmethod
    def load(cls, model: PreparedModel) -> Self:
        blob = Path(model.path(PARITY_FILE)).read_bytes()
        _, content = split_version(blob, FORMAT, "a model's expected outputs")
        stored = msgspec.msgpack.decode(content, type=_StoredOutputs)
        inputs, expected = (
            [{name: array.to_array() for name, array in image.items()} for image in images]
            for images in (stored.inputs, stored.expected)
        )
        return cls(inputs, expected, stored.tolerances)

    def save(self, folder: Path) -> None:
        inputs, expected = (
            [{name: _StoredArray.of(array) for name, array in image.items()} for image in images]
            for images in (self.inputs, self.expected)
        )
        stored = _StoredOutputs(inputs, expected, self.tolerances)
        (folder / PARITY_FILE).write_bytes(msgspec.msgpack.encode([FORMAT, stored]))

    def check(self, engine: Engine, model: PreparedModel) -> None:
        """Raise `ParityError` if the engine's outputs are too far from the expected ones."""
        if model.precision not in self.tolerances:
            raise ParityError(f"its {model.precision} outputs cannot be checked")
        error = self.error(engine, model)
        if not error <= self.tolerances[model.precision]:  # NaN fails too
            raise ParityError(
                f"its {model.precision} outputs are {error:.1%} off the original model's"
            )

    def check_on_node(self, engine: Engine, model: PreparedModel) -> None:
        """Run `check`. In fp32 nothing is rounded, so one image shows whether the engine works."""
        count = 1 if model.precision == "fp32" else len(self.inputs)
        some = ExpectedOutputs(self.inputs[:count], self.expected[:count], self.tolerances)
        some.check(engine, model)

    def error(self, engine: Engine, model: PreparedModel) -> float:
        got = run_engine(engine, self.inputs)
        return KINDS[model.kind].output_error(got, self.expected, model)


def error_of_rows(
    got: Sequence[Tensors], expected: Sequence[Tensors], precision: Precision
) -> float:
    """Return the `output_error` of the output that is furthest off, where each is a vector."""

    def rows(images: Sequence[Tensors], name: str) -> np.ndarray:
        return np.stack([outputs[name] for outputs in images])

    errors = [
        output_error(rows(got, name), rows(expected, name), precision) for name in expected[0]
    ]
    return float(np.max(errors))


def error_of_boxes(
    got: Sequence[Tensors], expected: Sequence[Tensors], model: PreparedModel
) -> float:
    """Return the `output_error` of a detector's boxes or of its scores, whichever is larger."""
    assert model.detector
    layout, errors = model.detector.layout, []
    tables = [
        [one["output"].T if model.detector.is_transposed else one["output"] for one in pair]
        for pair in zip(got, expected, strict=True)
    ]
    if "corners" in layout:
        return float(np.max([_error_of_chosen(*pair) for pair in tables]))
    # The number of rows may depend on the image's size.
    for _, group in groupby(tables, key=lambda pair: pair[1].shape):
        ours, plain = (np.stack(side) for side in zip(*group, strict=True))
        if layout in QUERY_LAYOUTS:
            ours = np.stack([_nearest_rows(*pair) for pair in zip(ours, plain, strict=True)])
        for columns in (slice(4), slice(4, None)):
            rows = (table[..., columns].reshape(len(table), -1) for table in (ours, plain))
            errors.append(output_error(next(rows), next(rows), model.precision))
    return float(np.max(errors))


def _error_of_chosen(got: np.ndarray, expected: np.ndarray) -> float:
    """Return the median error of the boxes that a model has chosen itself.

    Near-ties may change which boxes it chooses, so only most of them have to match.
    """
    if not (len(got) and len(expected)):
        return float(len(got) != len(expected))
    scale = np.maximum(np.abs(expected).max(axis=0), np.finfo(np.float32).eps)
    best = expected[:COMPARED_BOXES] / scale
    return float(np.median(np.abs(_nearest_rows(got / scale, best) - best).max(axis=1)))


def _nearest_rows(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each expected row, return the nearest that was got, since a model may sort its rows."""
    return got[[np.square(got - row).sum(axis=1).argmin() for row in expected]]


def error_of_pictures(got: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """Return the error of the picture that is furthest off, as a share of that picture's norm."""
    errors = []
    for ours, plain in zip(got, expected, strict=True):
        if ours["output"].shape != plain["output"].shape:
            raise ParityError("its pictures have other sizes than the original model's")
        difference = np.linalg.norm(ours["output"] - plain["output"])
        errors.append(difference / (np.linalg.norm(plain["output"]) or 1))
    return float(np.max(errors))


def output_error(got: np.ndarray, expected: np.ndarray, precision: Precision) -> float:
    """How far rows of outputs are off, as a share.

    Rounding is set against how much the outputs differ from image to image, since only that part
    says anything about an image, and a large part that is constant would hide the error. In fp32
    the question is only whether the conversion is right, so each row is set against its own size.
    """
    if precision == "fp32":
        sizes = np.maximum(np.linalg.norm(expected, axis=1), 1)
        return float(np.max(np.linalg.norm(got - expected, axis=1) / sizes))
    variation = np.linalg.norm(expected - expected.mean(axis=0))
    return float(np.linalg.norm(got - expected) / max(variation, np.finfo(np.float32).eps))


def run_engine(engine: Engine, inputs: Sequence[Tensors]) -> list[Tensors]:
    """Run any number of images, in batches of those that are next to each other and of one size."""
    outputs: list[Tensors] = []
    for _, images in groupby(inputs, key=lambda image: image["pixels"].shape):
        for batch in batched(images, engine.batch_size):
            outputs += engine.start(batch)()
    return outputs
