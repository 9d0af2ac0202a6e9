"""An ONNX model as ONNX Runtime runs it. No torch is imported.

A few nodes are added around the graph, so that it takes and gives what every other `Network` does:
float32 images with their channels first, and a row, a picture or rows of boxes for each.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from shoal.bus import Refused
from shoal.vision.engines import Tensors
from shoal.vision.engines.batches import normalise, split_outputs, stack_pixels
from shoal.vision.engines.onnxruntime_import import open_session
from shoal.vision.prepare.generated_images import generate_images
from shoal.vision.records import ModelSource, PreprocessConfig

from . import task_of, yolo
from .network import (
    ASSUMED_NORMALISATION,
    USUAL_SIZE,
    Network,
    brief,
    override,
    usual_preprocess_config,
)
from .onnx_file import GraphTensor, OnnxFile, pack, read_whole

INPUT = "shoal_images"
_CHANNELS = 1, 3
_CHANNELS_FIRST = [0, 3, 1, 2]
# The outputs that hold one embedding for each image, the preferred one first.
_POOLED_NAMES = "image_embed", "embed", "pool"


@dataclass(kw_only=True)
class OnnxNetwork(Network):
    engine = "onnxruntime"

    # The model with the added nodes, serialised.
    content: bytes
    # 0 leaves the number to ONNX Runtime.
    threads: int = 0

    @cached_property
    def _session(self) -> Any:
        return open_session(self.content, self.threads)

    def run_raw(self, inputs: Sequence[Tensors]) -> list[np.ndarray]:
        """Run one batch, and return the outputs in the shapes that the graph gives them."""
        pixels = stack_pixels(inputs, self.fixed_batch)
        return list(self._session.run(None, {INPUT: normalise(pixels, self.preprocess_config)}))

    def run_plain(self, inputs: Sequence[Tensors]) -> list[Tensors]:
        results, size = [], self.fixed_batch or 1
        for start in range(0, len(inputs), size):
            batch = inputs[start : start + size]
            outputs = [
                one.reshape(self.checked_shape(one.shape, size)) for one in self.run_raw(batch)
            ]
            results += split_outputs(outputs, len(batch))
        return results

    def to_openvino(self, size: tuple[int, int], has_free_size: bool) -> Any:
        from shoal.vision.engines.openvino_import import CORE

        # `ov.convert_model` would import torch, to see whether the model is one of its modules.
        return CORE.read_model(self.content)

    def to_onnx(self) -> bytes:
        return self.content

    def save(self, source: ModelSource, path: Path) -> None:
        pack(source, path)


def load(source: ModelSource, makes_pictures: bool) -> OnnxNetwork:
    file = read_whole(source)
    try:
        return _build(file, source, makes_pictures)
    except (Refused, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime has errors of its own
        raise Refused(f"cannot use {file.path}: {brief(error)}") from error


def _build(file: OnnxFile, source: ModelSource, makes_pictures: bool) -> OnnxNetwork:
    task, editor = task_of(source), _GraphEditor(file.model)
    given = _image_input(file)
    batch, channels, height, width = editor.replace_input(given)
    fixed_size = (height, width) if height and width else None
    if fixed_size and source.overrides.size not in (None, fixed_size):
        raise ValueError(f"it takes only {height} x {width} pixels, so leave out --input-size")
    assert channels
    network = OnnxNetwork(
        content=b"",
        embeddings=source.embeddings,
        preprocess_config=usual_preprocess_config(fixed_size or USUAL_SIZE, channels),
        labels=file.class_names(),
        fixed_batch=batch,
        makes_pictures=makes_pictures,
        gives_masks=task == "segment",
        knows_size=bool(fixed_size),
    )
    if task == "detect":
        network.preprocess_config = yolo.letterbox_config(file, fixed_size, channels)
        network.fixed_batch = batch or 1
        outputs = [_box_rows(file, editor, network.fixed_batch)]
    elif network.gives_masks:
        outputs = [file.outputs[0].name]
    elif makes_pictures:
        outputs = [_picture(file, editor)]
    else:
        outputs = _row_outputs(file, editor, source, network)
    _settle_preprocessing(file, source, given, network)
    network.content = editor.finish(outputs)
    if task == "detect":
        config = network.preprocess_config = override(network.preprocess_config, source.overrides)
        network.detector = yolo.detector_config(file, config, network.run_raw)
    elif network.gives_masks:
        network.preprocess_config = override(network.preprocess_config, source.overrides)
        network.content = editor.finish([_mask_logits(file, editor, network)])
    return network


def _picture(file: OnnxFile, editor: "_GraphEditor") -> str:
    """Return the name of an image-to-image model's output, with its channels first."""
    name, _, shape = file.outputs[0]
    has_channels_last = len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)
    return editor.add("Transpose", name, perm=_CHANNELS_FIRST) if has_channels_last else name


def _mask_logits(file: OnnxFile, editor: "_GraphEditor", network: OnnxNetwork) -> str:
    """Return the name of a segmenter's output as batch x classes x height x width.

    With one channel, the object is where it is above 0. Declared shapes are often free, so the
    model is tried on an image.
    """
    name, config = file.outputs[0].name, network.preprocess_config
    _require_scores(file)
    image = generate_images(config.size, len(config.mean), 1)[0]
    # A copy, since the network would keep its session for the graph as it is now.
    (output,) = copy(network).run_raw([{"pixels": image}])
    if output.ndim == 3:
        name = editor.add("Reshape", name, editor.constant([0, 0, 0, 1]))
        output = output[..., None]
    if output.ndim != 4:
        raise ValueError(f"it gives {list(output.shape)}, and not scores for each pixel")

    def distortion(sides: Sequence[int]) -> float:
        return abs(math.log(sides[0] / sides[1] * config.size[1] / config.size[0]))

    if distortion(output.shape[1:3]) < distortion(output.shape[2:]):
        name = editor.add("Transpose", name, perm=_CHANNELS_FIRST)
        output = output.transpose(_CHANNELS_FIRST)
    may_be_bounded = file.final_layer(file.outputs[0].name) not in ("linear", "projection")
    if output.shape[1] == 1 and may_be_bounded and 0 <= output.min() <= output.max() <= 1:
        as_floats = editor.add("Cast", name, to=TensorProto.FLOAT)
        name = editor.add("Sub", as_floats, editor.constant(0.5, np.float32))
    return name


def _require_scores(file: OnnxFile) -> None:
    if file.gives_indexes(file.outputs[0].name):
        raise ValueError("it gives class indexes and no scores; export it without its argmax")


def _image_input(file: OnnxFile) -> GraphTensor:
    given, *others = file.inputs
    shape = given.shape
    if others or len(shape) != 4 or not (shape[1] in _CHANNELS or shape[3] in _CHANNELS):
        takes = " and ".join(
            f"{one.name} {[side or '?' for side in one.shape]}" for one in file.inputs
        )
        raise ValueError(
            f"it takes {takes}, and not one batch of images with 1 or 3 channels, first or last"
        )
    return given


def _settle_preprocessing(
    file: OnnxFile, source: ModelSource, given: GraphTensor, network: OnnxNetwork
) -> None:
    """Change the usual preprocessing where the model's input, task or maker calls for another."""
    config, task = network.preprocess_config, task_of(source)
    takes_bytes = given.element_type == TensorProto.UINT8
    if task == "segment":
        config = replace(config, fit="squash", resize=config.size)
    if file.metadata.get("task") == "classify":  # from Ultralytics
        size = config.size if network.knows_size else yolo.trained_size(file) or config.size
        config = _with_range(replace(config, size=size, resize=size), 1)
    elif task != "segment" and network.makes_pictures:
        config = _with_range(config, 1)
    elif not (task == "detect" or takes_bytes or (source.overrides.mean and source.overrides.std)):
        network.notes.append(ASSUMED_NORMALISATION)
    network.preprocess_config = _with_range(config, 255) if takes_bytes else config


def _with_range(config: PreprocessConfig, white: int) -> PreprocessConfig:
    channels = len(config.mean)
    return replace(config, mean=(0.0,) * channels, std=(1 / white,) * channels)


def _box_rows(file: OnnxFile, editor: "_GraphEditor", batch: int) -> str:
    first = file.outputs[0]
    if len(first.shape) != 2:
        return first.name
    if batch > 1 or not first.shape[1]:
        raise ValueError(
            "it gives the boxes of a whole batch in one table; export it for one image"
        )
    return editor.add("Reshape", first.name, editor.constant([1, -1, first.shape[1]]))


def _row_outputs(
    file: OnnxFile, editor: "_GraphEditor", source: ModelSource, network: OnnxNetwork
) -> list[str]:
    """Return the names of the scores and, if they are wanted, of the features."""
    _require_scores(file)
    first = file.outputs[0]
    network.final_layer = file.final_layer(first.name)
    if not source.embeddings:
        return [first.name]
    has_head = task_of(source) == "classify" or source.is_classifier or file.shows_classes()
    if first.is_row and has_head and (features := file.head_input(first.name)):
        network.notes.append(
            "The model is taken for a classifier, so the embedding is what goes into its last "
            "linear layer."
        )
        return [first.name, editor.add("Flatten", features)]
    network.has_classifier = False
    rows = [output for output in file.outputs if output.is_row]
    named = (row for word in _POOLED_NAMES for row in rows if word in row.name.lower())
    if rows:
        features = next(named, rows[0]).name
    elif len(first.shape) == 3:
        features = editor.add("Gather", first.name, editor.constant(0), axis=1)
        network.notes.append("The model gives a vector for each token. The first token's is used.")
    else:
        features = editor.add("Flatten", editor.add("GlobalAveragePool", first.name))
        network.notes.append("The model gives feature maps. Their averages are used.")
    return [features, features]


class _GraphEditor:
    """Adds nodes before and after a graph, with operators that every opset has."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._count = model, 0

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        self._count += 1
        name = f"shoal_{self._count}"
        self._model.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def replace_input(self, given: GraphTensor) -> list[int | None]:
        """Feed the graph from `INPUT`. Returns that input's batch, channels, height and width."""
        graph, shape = self._model.graph, list(given.shape)
        own_count, name = len(graph.node), INPUT
        if shape[1] not in _CHANNELS:
            name = self.add("Transpose", name, perm=[0, 2, 3, 1])
            shape = [shape[0], shape[3], shape[1], shape[2]]
        if given.element_type == TensorProto.UINT8:  # a cast rounds down
            name = self.add("Add", name, self.constant(0.5, np.float32))
        graph.node.append(helper.make_node("Cast", [name], [given.name], to=given.element_type))
        # Nodes must be listed in an order in which they can run.
        for _ in range(len(graph.node) - own_count):
            graph.node.insert(0, graph.node.pop())
        (declared,) = (value for value in graph.input if value.name == given.name)
        declared.CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, shape))
        return shape

    def finish(self, outputs: Sequence[str]) -> bytes:
        """Make these the graph's only outputs, in float32, and return the serialised model."""
        names = [self.add("Cast", name, to=TensorProto.FLOAT) for name in outputs]
        graph = self._model.graph
        graph.ClearField("output")
        graph.output.extend(
            helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in names
        )
        return bytes(self._model.SerializeToString())
