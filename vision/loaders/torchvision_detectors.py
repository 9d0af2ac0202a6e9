"""Detectors from torchvision. Each scales and normalises its input itself, and does its own NMS."""

from typing import Any

import torch
from torchvision import models

from shoal.vision.records import DetectorConfig, ModelSource, PreprocessConfig

from .state_dicts import fit_names, load_state
from .torch_network import TorchNetwork
from .torchvision_models import find_weights
from .weights import State, read_checkpoint, unreachable

# Lower than torchvision's own, so that `--threshold` decides, and the check of an engine has boxes
# to compare. The boxes with higher scores stay the same.
LOWEST_SCORE = 0.001
MAX_DETECTIONS = 300
_SCORERS = "cls_score", "classification_head"
_WITHOUT_EPSILON = (
    *("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn"),
    *("keypointrcnn_resnet50_fpn", "retinanet_resnet50_fpn"),
)
# PyTorch refuses 0, and this adds nothing to a 32-bit variance.
_NO_EPSILON = 1e-30


class BoxRows(torch.nn.Module):
    """Gives one image's detections as rows of corners, score and class."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        (found,) = self.model([images[0]])
        columns = found["boxes"], found["scores"].unsqueeze(1), found["labels"].unsqueeze(1)
        return torch.cat([column.float() for column in columns], dim=1).unsqueeze(0)


def load(source: ModelSource) -> TorchNetwork:
    name, weights = find_weights(source.name, models.detection, "detection")
    labels, notes = list(weights.meta["categories"]), []
    classes = len(labels)
    if source.file:
        checkpoint = read_checkpoint(source.file)
        model = _build(name, classes, checkpoint.state)
        state = fit_names(checkpoint, model, head="")
        classes = _class_count(state, model.state_dict(), classes)
        if classes != len(labels):
            model = _build(name, classes, state)
        load_state(model, state, checkpoint.path, f"torchvision:{name}")
        labels, notes = checkpoint.class_names, checkpoint.notes
    else:
        try:
            model = models.get_model(name, weights=weights, progress=False)
        except Exception as error:
            raise unreachable(f"torchvision:{name}", error) from error
    heads = getattr(model, "roi_heads", model)
    heads.score_thresh = LOWEST_SCORE
    for unused in ("mask_roi_pool", "keypoint_roi_pool"):  # without it, that head is not run
        if hasattr(heads, unused):
            setattr(heads, unused, None)
    size = model.transform.fixed_size or (model.transform.min_size[-1], model.transform.max_size)
    return TorchNetwork(
        BoxRows(model).eval(),
        preprocess_config=PreprocessConfig(size, size, "whole", "bilinear", (0.0,) * 3, (1.0,) * 3),
        labels=labels,
        fixed_batch=1,
        detector=DetectorConfig("corners", classes, MAX_DETECTIONS),
        notes=notes,
        published=model,
        may_fold=False,
    )


def _build(name: str, classes: int, state: State) -> Any:
    """Build the model as it was when these weights were trained.

    Built from published weights, torchvision gives some backbones frozen batch norms. They have no
    counter of batches, and in the first ResNet-50 detectors no epsilon.
    """
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    is_frozen = not any(key.endswith("num_batches_tracked") for key in state)
    if is_frozen and name in _WITHOUT_EPSILON:
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eps = _NO_EPSILON
    return model


def _class_count(state: State, own: State, own_count: int) -> int:
    """Work out the checkpoint's number of classes, from the layer that scores them."""
    scorers = [key for key in own if key.endswith("bias") and any(w in key for w in _SCORERS)]
    last = scorers[-1]
    return len(state[last]) * own_count // len(own[last]) if last in state else own_count
