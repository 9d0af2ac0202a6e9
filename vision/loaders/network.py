"""A model as its own library runs it. Every engine is checked against this."""

import math
import re
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from shoal.bus import Refused
from shoal.bus.limits import describe_failure, is_shortage
from shoal.vision.engines import Tensors
from shoal.vision.records import (
    Activation,
    DetectorConfig,
    ModelSource,
    Overrides,
    PreprocessConfig,
)

from . import LOADERS

# "linear" has a bias, as the head of a classifier does. "projection" is a linear map without one,
# as at the end of CLIP's image encoder. "bounded" is any other function that limits its values.
FinalLayer = Literal["linear", "projection", "softmax", "sigmoid", "bounded", "other"]
HEADS: tuple[FinalLayer, ...] = "linear", "softmax", "sigmoid"
# Fewer outputs than this are classes, whatever layer gives them.
MIN_EMBEDDING_WIDTH = 16

# The preprocessing of a model file that says nothing of its own.
USUAL_SIZE = 224, 224
USUAL_CROP = 0.875
USUAL_MEAN = 0.485, 0.456, 0.406
USUAL_STD = 0.229, 0.224, 0.225
ASSUMED_NORMALISATION = (
    "A model file does not say how to normalise images, so ImageNet's values are assumed; "
    "--mean and --std set others."
)


@dataclass(kw_only=True)
class Network(ABC):
    """Takes normalised images, channels first. Gives one output, then features if `embeddings`."""

    # The key in `ENGINES` of the engine that runs it without conversion.
    engine: ClassVar[str]

    preprocess_config: PreprocessConfig
    embeddings: bool = False
    labels: list[str] = field(default_factory=list)
    has_classifier: bool = True
    # What gives the first output. The libraries' classifiers all give logits.
    final_layer: FinalLayer = "linear"
    published_activation: Activation | None = None
    fixed_batch: int | None = None
    max_batch: int = sys.maxsize
    makes_pictures: bool = False
    # Its picture has a channel of logits for each class.
    gives_masks: bool = False
    detector: DetectorConfig | None = None
    # Whether `preprocess_config.size` is the model's own or the user's, and no guess.
    knows_size: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def output_count(self) -> int:
        return 2 if self.embeddings else 1

    @abstractmethod
    def run_plain(self, inputs: Sequence[Tensors]) -> list[Tensors]:
        """Run any number of images of one size, in fp32."""

    @abstractmethod
    def to_openvino(self, size: tuple[int, int], has_free_size: bool) -> Any:
        """Convert the network to an OpenVINO graph. `size` is a height and width that it takes."""

    @abstractmethod
    def to_onnx(self) -> bytes:
        """Return the network as a serialised ONNX model, for one image of its usual size."""

    @abstractmethod
    def save(self, source: ModelSource, path: Path) -> None:
        """Write the one file that, as `source.file`, loads this network on any machine."""

    def checked_shape(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        """Return the shape that an output for `count` images is to have. Raises `ValueError`."""
        if self.makes_pictures:
            is_batch = len(shape) == 4 and shape[0] == count
            if not (is_batch and (self.gives_masks or shape[1] in (1, 3, 4))):
                raise ValueError(f"it gives {list(shape)}, not batch x 1, 3 or 4 x height x width")
        if self.makes_pictures or self.detector:
            return tuple(shape)
        # A model with one output may give a number, and not a row, for each image.
        rows = shape if len(shape) > 1 else (math.prod(shape), 1)
        if rows[0] != count or sum(side > 1 for side in rows[1:]) > 1:
            raise ValueError(f"it gives {list(rows)}, not one row for each image")
        return count, -1


def usual_preprocess_config(size: tuple[int, int], channels: int) -> PreprocessConfig:
    mean, std = (USUAL_MEAN, USUAL_STD) if channels == 3 else ((0.449,), (0.226,))
    return PreprocessConfig(size, resize_for(size, USUAL_CROP), "center", "bilinear", mean, std)


def override(config: PreprocessConfig, changes: Overrides) -> PreprocessConfig:
    """Apply the user's changes to a model's preprocessing."""
    channels = len(config.mean)
    if config.fit == "whole" and (changes.fit or changes.size):
        raise Refused("this model scales images by itself, so it takes no --fit or --input-size")
    if changes.fit and changes.fit != config.fit:
        # Squashing and padding are meant to keep the whole image, so nothing is cropped.
        resize = config.resize if changes.fit == "center" else config.size
        config = replace(config, fit=changes.fit, resize=resize, multiple=1)
    if changes.size and config.fit == "aspect":
        shorter, longer = sorted(changes.size)
        if shorter == longer:  # one number, which sets the shorter side
            longer = round(shorter * config.resize[1] / config.resize[0])
        config = replace(config, size=(shorter, longer), resize=(shorter, longer))
    elif changes.size or changes.crop:
        size = changes.size or config.size
        crop = changes.crop or config.size[0] / config.resize[0]
        config = replace(config, size=size, resize=resize_for(size, crop))
    for name, values in [("mean", changes.mean), ("std", changes.std)]:
        if values and len(values) not in (1, channels):
            raise Refused(f"--{name} has {len(values)} values, but the model takes {channels}")
        if values:
            config = replace(config, **{name: values * (channels // len(values))})
    return replace(config, interpolation=changes.interpolation or config.interpolation)


def resize_for(size: tuple[int, int], crop: float) -> tuple[int, int]:
    return math.floor(size[0] / crop), math.floor(size[1] / crop)


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """TorchScript raises every error anew as a plain `RuntimeError`, and so do cuBLAS and cuDNN."""
    words = "out of memory", "_STATUS_ALLOC_FAILED"
    is_named = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, RuntimeError) and (is_named or any(w in str(error) for w in words))


def raise_if_short_of_resources(error: Exception) -> None:
    """Fail on a lack of memory, threads or open files, for which the model is not to blame."""
    if isinstance(error, MemoryError):
        raise Refused("there is too little free memory for the model") from error
    if is_out_of_gpu_memory(error):
        raise Refused("the GPU has too little free memory for the model") from error
    if is_shortage(error):
        raise Refused(f"cannot prepare the model: {describe_failure(error)}") from error


def brief(error: BaseException) -> str:
    """Return the line of an error that names its cause.

    TorchScript and OpenVINO put a traceback before it.
    """
    lines = [line.strip("- \t") for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith(("Check '", "Exception from src/"))]
    causes = [line for line in lines if re.match(r"\w+Error: |No conversion rule", line)]
    sentence = (causes[-1:] or lines or [type(error).__name__])[0].partition(". ")[0]
    return textwrap.shorten(sentence, 200, placeholder=" ...").rstrip(".:")


def load_network(source: ModelSource, device: str = "cpu", makes_pictures: bool = False) -> Network:
    """Build the network, with the user's changes to its preprocessing."""
    load = LOADERS[source.library].load
    assert load, "a function has no network"
    network = load(source, device, makes_pictures)
    network.knows_size |= bool(source.overrides.size)
    network.preprocess_config = override(network.preprocess_config, source.overrides)
    return network
