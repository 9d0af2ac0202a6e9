"""Made-up pictures, and the check that an engine answers them as plain PyTorch does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ....bus import Refused
from ...vision.network import Network, brief
from ..engines import Engine, Outputs
from ..messages import Precision

# The error, as a share of the outputs' own spread. A wrong conversion is off by about 1.
TOLERANCE = {"fp32": 0.002, "fp16": 0.25, "bf16": 0.25}
# Cells across, darkest and brightest level: unlike enough to take different branches of a model.
_PATTERNS = [(3, 0, 255), (8, 0, 255), (24, 0, 255), (64, 60, 200), (6, 0, 70), (12, 180, 255)]


@dataclass(frozen=True)
class Probes:
    pixels: list[np.ndarray]
    expected: Outputs

    @property
    def classes(self) -> int:
        return int(self.expected[0].shape[1])

    @property
    def are_probabilities(self) -> bool:
        """Then the model ends in a softmax, and a second one would flatten its scores."""
        scores = self.expected[0]
        return bool((scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=1e-3))

    def notes(self) -> Iterator[str]:
        scores = self.expected[0]
        if scores.shape[1] == 1:
            yield "The model has one output, so the score is its sigmoid."
        if ((scores >= 0) & (scores <= 1)).all() and not self.are_probabilities:
            yield "The outputs are taken as logits. If the model ends in a sigmoid, leave that out."

    def check(self, engine: Engine, precision: Precision) -> None:
        """Raises `ValueError` if the engine's answers are off."""
        for got, expected in zip(run_engine(engine, self.pixels), self.expected, strict=True):
            spread = np.linalg.norm(expected - expected.mean(axis=1, keepdims=True))
            error = np.linalg.norm(got - expected) / (spread or np.linalg.norm(expected) or 1)
            if not error <= TOLERANCE[precision]:
                raise ValueError(f"its {precision} outputs are {error:.1%} off plain PyTorch's")


def probe(network: Network) -> Probes:
    """Also finds out whether the model runs at all, and whether it takes batches."""
    pixels = made_up_pictures(network.recipe.size, len(network.recipe.mean))
    try:
        expected = run_plain(network, pixels)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise Refused("there is too little free memory to run the model") from error
    except Exception as error:
        if network.fixed_batch is None:
            network.fixed_batch = 1  # tracing can bake the example's batch size in
            return probe(network)
        height, width = network.recipe.size
        raise Refused(
            f"the model does not classify a {height} x {width} image: {brief(error)}.\n"
            "--input-size must be a size that it takes; one that gives pictures needs --kind image."
        ) from error
    if not all(np.isfinite(output).all() for output in expected):
        raise Refused("the model's outputs are not finite numbers; its weights may be damaged")
    return Probes(pixels, expected)


def run_plain(network: Network, pixels: list[np.ndarray]) -> Outputs:
    images = network.normalise(torch.from_numpy(np.stack(pixels)).to(network.device))
    return [output.numpy() for output in network.run_any(images)]


def run_engine(engine: Engine, pixels: list[np.ndarray]) -> Outputs:
    size = engine.batch_size
    steps = [engine.start(pixels[at : at + size])() for at in range(0, len(pixels), size)]
    return [np.concatenate(parts) for parts in zip(*steps, strict=True)]


def made_up_pictures(size: tuple[int, int], channels: int) -> list[np.ndarray]:
    random, (height, width) = np.random.default_rng(0), size
    pictures = []
    for cells, low, high in _PATTERNS:
        blots = Image.fromarray(random.integers(low, high, (cells, cells, 3), np.uint8))
        smooth = np.asarray(blots.resize((width, height), Image.Resampling.BICUBIC))
        pictures.append(smooth[..., :channels])
    return pictures
