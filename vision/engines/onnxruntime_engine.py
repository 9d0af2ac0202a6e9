"""The CPU engine for a model that is faster in ONNX Runtime than in OpenVINO. It needs no torch."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from shoal.vision.records import PreparedModel

from . import ENGINES, ONNX_GRAPH_FILE, Pending, Tensors
from .batches import normalise, split_outputs, stack_pixels
from .onnxruntime_import import open_session


class OnnxRuntimeEngine:
    batch_size, steps_ahead = 1, 0

    def __init__(self, model: PreparedModel, threads: int) -> None:
        self._config, self._session = model.preprocess_config, _open(model, threads)
        self._input = self._session.get_inputs()[0].name

    def start(self, batch: Sequence[Tensors]) -> Pending:
        images = normalise(stack_pixels(batch, 1), self._config)
        outputs = [one.reshape(1, -1) for one in self._session.run(None, {self._input: images})]
        return lambda: split_outputs(outputs, 1)


def _open(model: PreparedModel, threads: int) -> Any:
    """The graph names its weights' file without a prefix, so both go in a folder of their own."""

    def open_through(place: Callable[[str, str], object]) -> Any:
        with TemporaryDirectory(prefix="shoal-") as folder:
            for name in (ONNX_GRAPH_FILE, ENGINES["onnxruntime"].weights_file):
                place(os.path.abspath(model.path(name)), os.path.join(folder, name))
            return open_session(os.path.join(folder, ONNX_GRAPH_FILE), threads)

    with suppress(Exception):
        return open_through(os.symlink)
    # ONNX Runtime refuses a link to a file that is held open but has been deleted from the cache.
    return open_through(shutil.copyfile)
