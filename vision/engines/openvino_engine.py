"""The CPU engine. It runs a converted model, and needs no torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from shoal.vision.hardware import cpu_has_bf16
from shoal.vision.records import PreparedModel

from . import Pending, Tensors
from .batches import split_outputs, stack_pixels
from .openvino_import import CORE

MODEL_FILE = "model.xml"
# If a model has this file, its graph takes the first one's outputs, and always runs in fp32.
FP32_PART_FILE = "fp32-part.xml"
# OpenVINO keeps the kernels that it has made for each layer and size of input. Its default of 5,000
# lets the memory grow with every new shape of image.
KEPT_KERNELS = 300
_ONEDNN_CACHE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"


class OpenVinoEngine:
    steps_ahead = 0

    def __init__(self, model: PreparedModel, threads: int) -> None:
        self._request = _compile(model, MODEL_FILE, model.precision, threads).create_infer_request()
        self._fp32_part = None
        if os.path.exists(model.path(FP32_PART_FILE)):
            self._fp32_part = _compile(
                model, FP32_PART_FILE, "fp32", threads
            ).create_infer_request()
        self.batch_size = model.fixed_batch or 1
        self._gives_rows = not (model.size_constraints or model.detector)

    def start(self, batch: Sequence[Tensors]) -> Pending:
        _set_pixels(self._request, stack_pixels(batch, self.batch_size))
        results = self._request.infer()
        if self._fp32_part:
            results = self._fp32_part.infer(results.to_tuple(), share_inputs=True)
        outputs = [
            output.reshape(self.batch_size, -1) if self._gives_rows else output
            for output in results.values()
        ]
        return lambda: split_outputs(outputs, len(batch))


class OpenVinoStreams:
    """Computes an image on each thread, with one copy of the weights. For models that give rows."""

    def __init__(self, model: PreparedModel, threads: int) -> None:
        self._compiled = _compile(model, MODEL_FILE, model.precision, threads, streams=threads)
        self._free_requests: list[Any] = []
        self.batch_size = model.fixed_batch or 1
        # Steps are collected in order, so a thread that finishes early needs one in reserve.
        self.steps_ahead = 2 * threads - 1

    def start(self, batch: Sequence[Tensors]) -> Pending:
        free = self._free_requests
        request = free.pop() if free else self._compiled.create_infer_request()
        _set_pixels(request, stack_pixels(batch, self.batch_size))
        request.start_async()

        def collect() -> list[Tensors]:
            request.wait()
            outputs = [
                one.data.reshape(self.batch_size, -1).copy() for one in request.output_tensors
            ]
            free.append(request)
            return split_outputs(outputs, len(batch))

        return collect


def _compile(
    model: PreparedModel, file: str, precision: str, threads: int, streams: int = 1
) -> Any:
    # Some layers of an int8 model are not quantised.
    is_half = precision == "bf16" or (precision == "int8" and cpu_has_bf16())
    settings = {
        # Left alone, OpenVINO takes bf16 wherever it can.
        "INFERENCE_PRECISION_HINT": "bf16" if is_half else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": streams,
        # Or every worker pins itself to the same core.
        "ENABLE_CPU_PINNING": False,
        "CPU_RUNTIME_CACHE_CAPACITY": KEPT_KERNELS,
    }
    graph = CORE.read_model(model.path(file))
    with _without_onednn_cache() if graph.is_dynamic() else nullcontext():
        return CORE.compile_model(graph, "CPU", settings)


def _set_pixels(request: Any, pixels: np.ndarray) -> None:
    """Fill the request's own input, which spares OpenVINO's slower checks of what it is passed."""
    tensor = request.get_input_tensor()
    tensor.shape = pixels.shape
    tensor.data[...] = pixels


@contextmanager
def _without_onednn_cache() -> Iterator[None]:
    """Keep oneDNN, inside OpenVINO, from holding another 1,024 kernels for sizes that are past.

    It reads the variable once. PyTorch has a oneDNN of its own, which needs its cache.
    """
    is_ours = _ONEDNN_CACHE not in os.environ
    os.environ.setdefault(_ONEDNN_CACHE, "0")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_ONEDNN_CACHE, None)
