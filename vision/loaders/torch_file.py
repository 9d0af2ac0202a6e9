"""Models saved whole, by torch.export or as TorchScript.

Such a file names no classes and no preprocessing, so the usual ImageNet preprocessing is assumed
until the user says otherwise. If it ends in a classifier's head, its features are whatever goes
into that layer; otherwise its output is its features. An image-to-image model is assumed to take
and give levels from 0 to 1.
"""

import os
from typing import Any, BinaryIO

import torch
from msgspec.structs import replace
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

from shoal.bus import Refused
from shoal.vision.records import ModelSource

from .final_layer import find_final_layer
from .network import (
    ASSUMED_NORMALISATION,
    HEADS,
    MIN_EMBEDDING_WIDTH,
    USUAL_SIZE,
    brief,
    raise_if_short_of_resources,
    usual_preprocess_config,
)
from .pt2_archive import load_on_cpu
from .torch_network import TorchNetwork, as_list

aten = torch.ops.aten
# The layers that act differently in training, and which of their arguments says so.
_TRAINING_FLAGS = {"batch_norm": 5, "dropout": 2, "dropout_": 2}
_CONVOLUTIONS = ("aten::conv2d", "aten::_convolution")


class _Unfit(Exception):
    """The file loads, but cannot be used."""


_IN_TRAINING = "it was saved in training mode; call model.eval() before saving it"
_NO_FEATURES = "it has no linear layer, so --embeddings cannot tell what its features are"


def load(source: ModelSource, device: str, makes_pictures: bool) -> TorchNetwork:
    assert source.file
    name = os.fsdecode(source.file)
    loader = _load_export if source.library == "export" else _load_torchscript
    try:
        with open(source.file, "rb") as file:
            network = loader(file, source, torch.device(device), makes_pictures)
    except _Unfit as error:
        raise Refused(f"cannot use {name}: {error}") from error
    except Exception as error:
        raise_if_short_of_resources(error)
        form = "a .pt2" if source.library == "export" else "a TorchScript"
        # Any other archive, such as one from torch.save, lacks this member.
        cause = "" if "constants.pkl" in str(error) else f": {brief(error)}"
        raise Refused(
            f"{name} is not {form} model{cause}.\n"
            "Save a model with torch.export.save as .pt2, or pass a state dict with --weights."
        ) from error
    network.device = torch.device(device)
    if makes_pictures:
        channels = len(network.preprocess_config.mean)
        network.preprocess_config = replace(
            network.preprocess_config, mean=(0.0,) * channels, std=(1.0,) * channels
        )
        network.makes_pictures = True
        if source.library == "export":
            # Most are exported at one size, but work at any. The probes find out.
            network.module.validate_inputs = False  # type: ignore[assignment]
    elif not (source.overrides.mean and source.overrides.std):
        network.notes.append(ASSUMED_NORMALISATION)
    return network


def _inspect_output(
    network: TorchNetwork, module: Any, source: ModelSource, device: torch.device
) -> int:
    """Note in `network` what ends the model. Returns the index of the output that is used."""
    index = width = 0

    def pick(output: Any) -> torch.Tensor:
        nonlocal index, width
        outputs = as_list(output)
        if source.embeddings:
            # A transformer may give its tokens first, and then the pooled embedding.
            index = next((index for index, output in enumerate(outputs) if _is_rows(output)), 0)
        width = outputs[index][0].numel()
        return outputs[index]

    size = source.overrides.size or network.preprocess_config.size
    images = torch.zeros(
        network.fixed_batch or 1, len(network.preprocess_config.mean), *size, device=device
    )
    try:
        network.final_layer = find_final_layer(module, images, pick)
    except Exception:  # the probes meet the same error, and explain it
        return 0
    if not source.embeddings:
        return index
    if source.is_classifier or network.final_layer in HEADS or width < MIN_EMBEDDING_WIDTH:
        network.notes.append(
            f"The model is taken for a classifier of {width:,} classes, so the embedding is what "
            "goes into its last linear layer."
        )
    else:
        network.has_classifier = False
        network.notes.append(
            "The model does not end in a classifier, so its output is the embedding. "
            "If its outputs are classes after all, pass --labels or --scores."
        )
    return index


def _is_rows(output: object) -> bool:
    return isinstance(output, torch.Tensor) and output.dim() > 1 and output[0].squeeze().dim() <= 1


def _load_export(
    file: BinaryIO, source: ModelSource, device: torch.device, makes_pictures: bool
) -> TorchNetwork:
    program = move_to_device_pass(load_on_cpu(file), device)
    module = program.module(check_guards=False)
    shapes: list[Any] = [
        getattr(n.meta["val"], "shape", ()) for n in module.graph.find_nodes(op="placeholder")
    ]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (1, 3):
        raise _Unfit("it must take one tensor: batch x 1 or 3 channels x height x width")
    batch, channels, height, width = (n if isinstance(n, int) else None for n in shapes[0])
    for layer, flag in _TRAINING_FLAGS.items():
        nodes = module.graph.find_nodes(op="call_function", target=getattr(aten, layer).default)
        if any(node.args[flag] is True for node in nodes):
            raise _Unfit(_IN_TRAINING)
    preprocess_config = usual_preprocess_config(
        (height or USUAL_SIZE[0], width or USUAL_SIZE[1]), channels or 3
    )
    network = TorchNetwork(
        module,
        embeddings=source.embeddings,
        preprocess_config=preprocess_config,
        fixed_batch=batch,
        knows_size=bool(height and width),
    )
    bounds = None if batch else program.range_constraints.get(shapes[0][0].node.expr)
    if bounds and bounds.upper.is_Integer:
        network.max_batch = int(bounds.upper)
    if not makes_pictures:
        index = _inspect_output(network, module, source, device)
        if source.embeddings:
            _expose_export_features(module, index, network.has_classifier)
    return network


def _expose_export_features(module: torch.fx.GraphModule, index: int, has_head: bool) -> None:
    graph = module.graph
    output = graph.output_node()
    logits = features = tree_leaves(output.args)[index]
    if has_head:
        features_argument = {aten.linear.default: 0, aten.addmm.default: 1}
        heads = [node for node in graph.nodes if node.target in features_argument]
        if not heads:
            raise _Unfit(_NO_FEATURES)
        features = heads[-1].args[features_argument[heads[-1].target]]
    output.args = ((logits, features),)
    graph.set_codegen(torch.fx.graph.CodeGen())  # the saved one expects the old outputs
    module.recompile()


def _load_torchscript(
    file: BinaryIO, source: ModelSource, device: torch.device, makes_pictures: bool
) -> TorchNetwork:
    unfrozen = torch.jit.load(file, map_location=device).eval().float()
    module: Any = torch.jit.freeze(unfrozen)
    for layer, flag in _TRAINING_FLAGS.items():
        nodes = module.graph.findAllNodes(f"aten::{layer}", True)
        if any(node.inputsAt(flag).toIValue() is True for node in nodes):
            raise _Unfit(_IN_TRAINING)
    convolutions = [n for n in module.graph.nodes() if n.kind() in _CONVOLUTIONS]
    kernel = convolutions[0].inputsAt(1).toIValue() if convolutions else None
    is_grey = kernel is not None and kernel.shape[1] == 1
    network = TorchNetwork(
        module,
        embeddings=source.embeddings,
        preprocess_config=usual_preprocess_config(USUAL_SIZE, 1 if is_grey else 3),
    )
    if not makes_pictures:
        # Once a module has run, changes to its graph are ignored, so another copy is inspected.
        index = _inspect_output(network, unfrozen, source, device)
        if source.embeddings:
            _expose_torchscript_features(module.graph, index, network.has_classifier)
    return network


def _expose_torchscript_features(graph: Any, index: int, has_head: bool) -> None:
    logits = next(graph.outputs())
    parts = list(logits.node().inputs())
    if logits.node().kind() in ("prim::TupleConstruct", "prim::ListConstruct"):
        logits = parts[index]
    elif logits.node().kind() == "prim::DictConstruct":
        logits = parts[1::2][index]  # keys and values take turns
    features = logits
    if has_head:
        heads = graph.findAllNodes("aten::linear", False)
        if not heads:
            raise _Unfit(_NO_FEATURES)
        features = heads[-1].inputsAt(0)
    pair = graph.appendNode(graph.create("prim::TupleConstruct", [logits, features]))
    pair.output().setType(torch.TupleType([torch.TensorType.get()] * 2))
    graph.eraseOutput(0)
    graph.registerOutput(pair.output())
