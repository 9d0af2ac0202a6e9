"""Quantising a transformer's matrix products to int8, for ONNX Runtime.

The weights are rounded once. A layer's input is rounded as the model runs, by its own range, since
ranges that are fixed beforehand ruin such models. A few channels and a few tokens are far larger
than the rest, and would take up all of that range. So each channel is first scaled as in
SmoothQuant (Xiao and others, 2023), and where an MLP narrows again, each token is scaled too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from shoal.vision.engines.onnxruntime_import import open_session

# Without VNNI, a CPU adds two products in 16 bits, which overflows with weights of 8 bits.
WEIGHT_LIMIT = 64
# A channel counts as no smaller than this share of the largest, in case the sample missed it.
LEAST_CHANNEL_SHARE = 0.001
# Scaled channels are about 1 at most. A token that is smaller than this is not enlarged further.
LEAST_TOKEN_SCALE = 0.01
_CONTRIB = "com.microsoft"
_FIRST_OPSET_WITH_AXES_INPUT = 18


def quantise_products(content: bytes, images: Sequence[np.ndarray], threads: int) -> bytes:
    """Return the quantised model. `images` are normalised batches of one, from the sample."""
    model = onnx.load_from_string(content)
    weights = {
        tensor.name: tensor
        for tensor in model.graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type == TensorProto.FLOAT
    }
    products = [n for n in model.graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    if not products:
        raise ValueError("it has no layer that can be quantised")
    peaks = _channel_peaks(model, sorted({node.input[0] for node in products}), images, threads)
    writer, chosen = _NodeWriter(model), {node.output[0] for node in products}
    for node in model.graph.node:
        if node.output and node.output[0] in chosen:
            matrix = numpy_helper.to_array(weights[node.input[1]])
            writer.add_product(node, matrix, peaks[node.input[0]])
        else:
            writer.nodes.append(node)
    return writer.finish()


def _channel_peaks(
    model: onnx.ModelProto, names: list[str], images: Sequence[np.ndarray], threads: int
) -> dict[str, np.ndarray]:
    """Return the largest magnitude of each channel of these tensors."""
    outputs, own_count = model.graph.output, len(model.graph.output)
    outputs.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in names)
    session = open_session(model.SerializeToString(), threads)
    del outputs[own_count:]
    peaks: dict[str, np.ndarray] = {}
    for image in images:
        tensors = session.run(names, {session.get_inputs()[0].name: image})
        for name, tensor in zip(names, tensors, strict=True):
            peak = np.abs(tensor).reshape(-1, tensor.shape[-1]).max(axis=0)
            peaks[name] = np.maximum(peaks.get(name, peak), peak)
    return peaks


class _NodeWriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._constants = model, list[TensorProto]()
        self.nodes: list[onnx.NodeProto] = []

    def add_product(self, node: onnx.NodeProto, matrix: np.ndarray, peaks: np.ndarray) -> None:
        """Add the nodes for a product with `matrix`, which has a row for each channel."""
        channel_scales = np.sqrt(_floored(peaks) / _floored(np.abs(matrix).max(axis=1)))
        channel_scales *= (_floored(peaks) / channel_scales).max()
        matrix = matrix * channel_scales[:, None]
        steps = np.maximum(np.abs(matrix).max(axis=0), np.finfo(np.float32).eps) / WEIGHT_LIMIT
        rounded = self._constant(np.rint(matrix / steps).astype(np.int8))
        given = self._add("Mul", node.input[0], self._constant(1 / channel_scales))
        token_scales = self._token_scales(given) if len(matrix) > len(steps) else None
        if token_scales:
            given = self._add("Div", given, token_scales)
        made = self._add(
            "DynamicQuantizeMatMul", given, rounded, self._constant(steps), domain=_CONTRIB
        )
        if token_scales:
            self._add("Mul", made, token_scales)
        self.nodes[-1].output[0] = node.output[0]

    def finish(self) -> bytes:
        model, graph = self._model, self._model.graph
        count = len(graph.node)
        graph.node.extend(self.nodes)
        del graph.node[:count]
        # ONNX Runtime drops the weights that are no longer used.
        graph.initializer.extend(self._constants)
        if all(opset.domain != _CONTRIB for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        return bytes(model.SerializeToString())

    def _token_scales(self, given: str) -> str:
        """Add the nodes that compute a scale for each token, and return the name of their output.

        The scale is the largest value and not the largest magnitude, since what follows an
        activation is seldom far below zero.
        """
        opset = next(
            one.version for one in self._model.opset_import if one.domain in ("", "ai.onnx")
        )
        if opset >= _FIRST_OPSET_WITH_AXES_INPUT:
            largest = self._add("ReduceMax", given, self._constant(np.array([-1])))
        else:
            largest = self._add("ReduceMax", given, axes=[-1])
        return self._add("Max", largest, self._constant(np.array(LEAST_TOKEN_SCALE, np.float32)))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"shoal_int8_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, values: np.ndarray) -> str:
        name = f"shoal_int8_constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(values, name))
        return name


def _floored(values: np.ndarray) -> np.ndarray:
    floored: np.ndarray = np.maximum(values, LEAST_CHANNEL_SHARE * (values.max() or 1))
    return floored
