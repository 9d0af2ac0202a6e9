"""What runs a prepared model. To add an engine, write a file here and list it in `ENGINES`.

An engine's module is imported only by the process that uses it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from shoal.vision.records import ModelSource, PreparedModel

if TYPE_CHECKING:
    import numpy as np

# One image's tensors, by name. The input is "pixels": uint8, height x width x channels. The outputs
# are float32: "output" is a row of logits, a picture with its channels first, or a detector's rows
# of boxes. "features" is there if the model's source asks for embeddings.
Tensors = dict[str, "np.ndarray"]
OUTPUT_NAMES = "output", "features"
# Calling it waits for a batch, and returns each image's outputs.
Pending = Callable[[], list[Tensors]]
# A model for ONNX Runtime has this file if it has been converted, and is not the user's own file.
ONNX_GRAPH_FILE = "graph.onnx"


class EngineResources(NamedTuple):
    """What a worker gives its engine."""

    threads: int
    gpu: int = 0
    # From `--batch-size`.
    batch_size: int | None = None
    # Whether each thread may compute an image of its own, instead of all sharing each image's work.
    has_streams: bool = False


class Engine(Protocol):
    # The most images for one step. It may shrink if memory runs out.
    batch_size: int
    # How many steps are worth starting before the first is collected.
    steps_ahead: int

    def start(self, batch: Sequence[Tensors]) -> Pending:
        """Begin one step, on images of equal size."""


@dataclass(frozen=True)
class EngineInfo:
    """What is known of an engine without importing it."""

    # A function runs without an engine, and has None.
    open: Callable[[PreparedModel, EngineResources], Engine] | None
    # Its name for people, and its platform in the Open Inference Protocol.
    title: str
    platform: str
    # The file of a prepared model that holds the weights.
    weights_file: str
    # A worker's memory without a model, and how many times the weights' size comes on top.
    base_memory_bytes: int
    model_copies: int


def _open_openvino(model: PreparedModel, resources: EngineResources) -> Engine:
    from .openvino_engine import OpenVinoEngine, OpenVinoStreams

    has_streams = resources.has_streams and resources.threads > 1
    return (OpenVinoStreams if has_streams else OpenVinoEngine)(model, resources.threads)


def _open_torch(model: PreparedModel, resources: EngineResources) -> Engine:
    from .torch_engine import TorchEngine

    return TorchEngine.open(model, resources.threads, resources.gpu, resources.batch_size)


def _open_onnxruntime(model: PreparedModel, resources: EngineResources) -> Engine:
    if os.path.exists(model.path(ONNX_GRAPH_FILE)):
        from .onnxruntime_engine import OnnxRuntimeEngine

        return OnnxRuntimeEngine(model, resources.threads)
    from shoal.vision.loaders.network import load_network
    from shoal.vision.loaders.onnx_network import OnnxNetwork

    from .plain_engine import PlainEngine

    network = load_network(saved_source(model), "cpu", model.size_constraints is not None)
    assert isinstance(network, OnnxNetwork)
    return PlainEngine(dataclasses.replace(network, threads=resources.threads))


# The keys are stored, as `PreparedModel.engine`.
ENGINES = {
    "openvino": EngineInfo(_open_openvino, "OpenVINO", "openvino", "model.bin", 150 << 20, 2),
    "torch": EngineInfo(_open_torch, "PyTorch", "pytorch", "weights", 800 << 20, 3),
    "onnxruntime": EngineInfo(_open_onnxruntime, "ONNX Runtime", "onnx", "weights", 200 << 20, 4),
    "python": EngineInfo(None, "Python", "python", "function", 150 << 20, 2),
}


def open_engine(model: PreparedModel, resources: EngineResources) -> Engine:
    opener = ENGINES[model.engine].open
    assert opener, "a function has no engine"
    return opener(model, resources)


def saved_source(model: PreparedModel) -> ModelSource:
    """Return the source of a model that is not converted, with its prepared copy as the file."""
    path = model.path(ENGINES[model.engine].weights_file)
    return msgspec.structs.replace(model.source, file=os.fsencode(path))
