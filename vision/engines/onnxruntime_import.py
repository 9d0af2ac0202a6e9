"""The one place that imports ONNX Runtime, which would otherwise report its use to Microsoft."""

import os
from typing import Any

# It is read when the library starts. `disable_telemetry_events` comes too late for the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_FATAL_ONLY = 4
_PROVIDERS = ["CPUExecutionProvider"]


def open_session(model: bytes | str, threads: int) -> Any:
    """Load a serialised model, or the one at a path, to run on the CPU."""
    return onnxruntime.InferenceSession(model, _options(threads), providers=_PROVIDERS)


def save_optimised(model: bytes, path: str, weights_name: str) -> None:
    """Save a model with its weights beside it, laid out as the kernels read them.

    A session then maps that file into memory, so all workers share one copy. On a CPU that needs
    another layout, each makes its own.
    """
    options = _options(1)
    # The higher levels are for one kind of CPU, and are applied as the model is loaded.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path
    add = options.add_session_config_entry
    add("session.optimized_model_external_initializers_file_name", weights_name)
    add("session.save_external_prepacked_constant_initializers", "1")
    onnxruntime.InferenceSession(model, options, providers=_PROVIDERS)


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    return options
