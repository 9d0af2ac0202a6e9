"""Models from timm, with the preprocessing that their model cards give."""

from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.data.transforms_factory import create_transform

from ....bus import Refused
from ..messages import ModelSource, Recipe
from .from_torchvision import imagenet_names
from .names import suggest
from .network import Network, resize_for
from .weights import class_count, load_state, read_state, unreachable


class WithFeatures(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = self.model.forward_features(images)
        return self.model.forward_head(maps), self.model.forward_head(maps, pre_logits=True)


def load(source: ModelSource) -> Network:
    name = source.name if ":" in source.name else _registered(source.name)
    try:
        model: Any = timm.create_model(name, pretrained=source.file is None)
    except Exception as error:
        raise unreachable(f"timm:{name}", error) from error
    labels = _published_names(name, model)
    if source.file:
        state, heads = read_state(source.file), model.pretrained_cfg["classifier"] or ""
        classes = class_count(state, heads if isinstance(heads, str) else heads[0])
        if classes not in (None, model.num_classes):
            model, labels = timm.create_model(name, num_classes=classes), []
        load_state(model, state, source.file, f"timm:{name}")
    config = resolve_model_data_config(model)
    size = config["input_size"][1], config["input_size"][2]
    recipe = Recipe(
        size=size,
        resize=resize_for(size, config["crop_pct"]),
        fit=config["crop_mode"],
        interpolation=config["interpolation"],
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
    )
    return Network(
        module=(WithFeatures(model) if source.embeddings else model).eval(),
        embeddings=source.embeddings,
        recipe=recipe,
        labels=labels,
        published=model,
        transform=create_transform(**config, is_training=False),
        has_classifier=model.num_classes > 0,
    )


def _registered(name: str) -> str:
    architectures, tagged = timm.list_models(), timm.list_pretrained()
    known = {known.lower(): known for known in [*architectures, *tagged]}
    if name.lower() not in known:
        near = suggest(name, tagged if "." in name else architectures, "timm:")
        raise Refused(f"timm has no model {name!r}.{near}")
    return known[name.lower()]


def _published_names(name: str, model: Any) -> list[str]:
    own = model.pretrained_cfg.get("label_names")
    if isinstance(own, list):
        return [str(label) for label in own]
    # timm guesses the data set from the class count, which is safe only for its own models.
    is_timms = ":" not in name or name.partition(":")[2].startswith("timm/")
    subset = infer_imagenet_subset(model) if is_timms else None
    if subset == "imagenet-1k":
        return imagenet_names()
    if subset:
        return [text.partition(",")[0] for text in ImageNetInfo(subset).label_descriptions()]
    return []
