"""Small ONNX models, built node by node in the layouts that exporters write."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIDE, STRIDE = 64, 8
COLOURS = ["red", "green", "blue"]


class Graph:
    def __init__(self):
        self.nodes, self.weights = [], []

    def __call__(self, operator, *inputs, name=None, **attributes):
        """Add a node. An input that is not a name becomes a weight."""
        names = [one if isinstance(one, str) else self._weight(one) for one in inputs]
        name = name or f"node{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def _weight(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def save(self, path, shape, outputs, dtype=TensorProto.FLOAT, metadata=None, external=False):
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("images", dtype, shape)],
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in outputs.items()],
            self.weights,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
        location = f"{path.name}.data"
        onnx.save(model, path, save_as_external_data=external, location=location, size_threshold=0)
        return path


def classifier(path, shape=("n", 3, 32, 32), dtype=TensorProto.FLOAT, ending="head", **options):
    """It ends in "head", "wide", "softmax", "argmax", "features", "tokens" or "unconvertible"."""
    random, add = np.random.default_rng(0), Graph()
    images = add("Cast", "images", to=TensorProto.FLOAT)
    if shape[3] == 3:
        images = add("Transpose", images, perm=[0, 3, 1, 2])
    if dtype == TensorProto.UINT8:
        images = add("Div", images, 255.0)
    maps = add("Relu", add("Conv", images, random.normal(0, 0.3, (24, 3, 4, 4)), strides=[4, 4]))
    if ending == "tokens":
        tokens = add("Reshape", maps, [0, 24, -1])
        output = add("Transpose", tokens, perm=[0, 2, 1], name="last_hidden_state")
        return add.save(path, shape, {output: [shape[0], "t", 24]}, dtype, **options)
    output = add("Flatten", add("GlobalAveragePool", maps))
    if ending == "unconvertible":  # OpenVINO has no determinant
        scale = add("Det", add("Add", add("ReduceMean", output, keepdims=0), np.eye(2)))
        output = add("Mul", output, scale)
    if ending == "wide":
        output = add("Gemm", output, random.normal(0, 1, (24, 32)), random.normal(0, 1, 32))
        return add.save(path, shape, {output: [shape[0], 32]}, dtype, **options)
    if ending != "features":
        output = add("Gemm", output, random.normal(0, 1, (24, 5)), random.normal(0, 1, 5))
    if ending == "argmax":
        output = add("Cast", add("ArgMax", output, axis=1), to=TensorProto.FLOAT)
        return add.save(path, shape, {output: [shape[0], 1]}, dtype, **options)
    if ending == "softmax":
        output = add("Softmax", output)
    width = 24 if ending == "features" else 5
    return add.save(path, shape, {output: [shape[0], width]}, dtype, **options)


def yolo(path, layout="v8", names=COLOURS, is_free=False, **metadata):
    """A detector that works: each cell of 8 x 8 pixels that is red, green or blue gives a box.

    The box is three cells wide, so those of neighbouring cells overlap with an IoU of 0.5.
    """
    add = Graph()
    cells = add("AveragePool", "images", kernel_shape=[STRIDE] * 2, strides=[STRIDE] * 2)
    purity = (12 * np.eye(3) - 6 * (1 - np.eye(3))).reshape(3, 3, 1, 1)
    scores = add("Sigmoid", add("Conv", cells, purity, np.full(3, -8.0)))
    ones = add("Add", add("Mul", add("ReduceMean", cells, axes=[1]), 0.0), 1.0)
    x, y = (
        add("Mul", add("Sub", add("CumSum", ones, axis), 0.5), float(STRIDE)) for axis in (3, 2)
    )
    side = add("Mul", ones, 3.0 * STRIDE)
    parts, width = [x, y, side, side, scores], 7
    if layout == "v5":
        parts, width = [x, y, side, side, add("Mul", ones, 0.9), scores], 8
    if layout in ("end2end", "v7"):
        corners = [add(op, centre, 1.5 * STRIDE) for op in ("Sub", "Add") for centre in (x, y)]
        best = add("ReduceMax", scores, axes=[1])
        index = add("Cast", add("ArgMax", scores, axis=1), to=TensorProto.FLOAT)
        is_v7 = layout == "v7"
        parts = [add("Mul", ones, 0.0), *corners, index, best] if is_v7 else [*corners, best, index]
        width = len(parts)
    output = add("Reshape", add("Concat", *parts, axis=1), [1, width, -1])
    count = "anchors" if is_free else (SIDE // STRIDE) ** 2
    shape = [1, width, count]
    if layout != "v8":
        output, shape = add("Transpose", output, perm=[0, 2, 1]), [1, count, width]
    if layout == "v7":
        output, shape = add("Reshape", output, [-1, 7]), ["boxes", 7]
    if names:
        metadata = {"names": dict(enumerate(names)), "task": "detect", **metadata}
    sides = ["height", "width"] if is_free else [SIDE, SIDE]
    return add.save(path, [1, 3, *sides], {output: shape}, metadata=metadata)


def colour_segmenter(path, ending="classes first"):
    """Each pixel's class is its strongest channel. With one output, blue is the object."""
    add = Graph()
    output, shape = add("Conv", "images", np.eye(3).reshape(3, 3, 1, 1)), [1, 3, SIDE, SIDE]
    if ending == "classes last":
        output, shape = add("Transpose", output, perm=[0, 2, 3, 1]), [1, SIDE, SIDE, 3]
    if ending == "indexes":
        output, shape = add("Cast", add("ArgMax", output, axis=1), to=1), [1, 1, SIDE, SIDE]
    if ending in ("logit", "probability", "no channel"):
        blue = add("Conv", output, np.reshape([-5.0, -5, 5], (1, 3, 1, 1)))
        output, shape = blue if ending == "logit" else add("Sigmoid", blue), [1, 1, SIDE, SIDE]
    if ending == "no channel":
        output, shape = add("Squeeze", output, [1]), [1, SIDE, SIDE]
    return add.save(path, [1, 3, SIDE, SIDE], {output: shape})
