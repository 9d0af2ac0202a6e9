"""What runs a prepared model. Each engine is imported only by the process that uses it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ..messages import PreparedModel

# The logits, then the features if they were asked for; float32, with a row for each image.
# Or one array of pictures, channels first.
Outputs = list[np.ndarray]
Pending = Callable[[], Outputs]


class Engine(Protocol):
    # The most images for one step. It may shrink.
    batch_size: int
    # How many steps are worth starting before the first is collected.
    steps_ahead: int

    def start(self, pixels: Sequence[np.ndarray]) -> Pending:
        """Takes uint8 images, height x width x channels. Calling the result waits for it."""


def open_engine(model: PreparedModel, threads: int, gpu: int, batch_size: int | None) -> Engine:
    if model.engine == "openvino":
        from .on_openvino import OpenVinoEngine

        return OpenVinoEngine(model, threads)
    from .on_torch import TorchEngine

    return TorchEngine.open(model, threads, gpu, batch_size)


def as_batch(pixels: Sequence[np.ndarray], size: int | None) -> np.ndarray:
    """Stack the images, repeating the first to fill a batch of a fixed size."""
    return np.stack([*pixels, *[pixels[0]] * ((size or len(pixels)) - len(pixels))])
