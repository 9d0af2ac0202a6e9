"""Models from timm, with the preprocessing that their model cards give."""

import os
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from msgspec.structs import replace
from timm.data.config import resolve_model_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.data.transforms_factory import create_transform

from shoal.bus import Refused
from shoal.vision.records import ModelSource, PreprocessConfig

from .class_names import names_by_index
from .model_spec import suggest
from .network import brief, resize_for
from .repository import CONFIG_FILE, is_timm_encoder
from .state_dicts import class_count, fit_names, load_state
from .torch_network import TorchNetwork
from .torchvision_models import imagenet_names
from .weights import read_checkpoint, unreachable

_SAVED_CONFIG = "/shoal-timm-config.json"


class TimmNetwork(TorchNetwork):
    # Set if it was loaded from a file that `save` wrote.
    saved_config: bytes | None = None

    def save(self, source: ModelSource, path: Path) -> None:
        """A model from the Hub or a folder takes its config along, since workers have neither."""
        if ":" not in source.name:
            return super().save(source, path)
        assert self.published
        with path.open("wb") as file:
            torch.save(self.published.state_dict(), file)
        # PyTorch's file is a zip with one folder, and it ignores what else is in that.
        with zipfile.ZipFile(path, "a") as archive:
            name = archive.namelist()[0].partition("/")[0] + _SAVED_CONFIG
            archive.writestr(zipfile.ZipInfo(name), self.saved_config or _config_of(source.name))
        return None


class TimmWithFeatures(torch.nn.Module):
    def __init__(self, model: Any, head_is_projection: bool) -> None:
        super().__init__()
        self.model, self._head_is_projection = model, head_is_projection

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = self.model.forward_features(images)
        output = self.model.forward_head(maps)
        if self._head_is_projection:
            return output, output
        return output, self.model.forward_head(maps, pre_logits=True)


def load(source: ModelSource, is_timms_own: bool = False) -> TorchNetwork:
    """`is_timms_own` says that a folder is a copy of one of timm's own repositories."""
    if not (saved_config := _saved_config(source)):
        return _load(source, is_timms_own)
    with TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_bytes(saved_config)
        network = _load(replace(source, name=f"local-dir:{folder}"), is_timms_own)
    network.saved_config = saved_config
    return network


def _saved_config(source: ModelSource) -> bytes | None:
    if not (":" in source.name and source.file and zipfile.is_zipfile(os.fsdecode(source.file))):
        return None
    with zipfile.ZipFile(os.fsdecode(source.file)) as archive:
        names = [name for name in archive.namelist() if name.endswith(_SAVED_CONFIG)]
        return archive.read(names[0]) if names else None


def _config_of(name: str) -> bytes:
    """Read the config.json of a model that timm has just loaded from the Hub or from a folder."""
    scheme, _, place = name.partition(":")
    if scheme == "local-dir":
        return Path(place, CONFIG_FILE).read_bytes()
    repository, _, revision = place.partition("@")
    path = hf_hub_download(
        repository, CONFIG_FILE, revision=revision or None, local_files_only=True
    )
    return Path(path).read_bytes()


def _load(source: ModelSource, is_timms_own: bool) -> TimmNetwork:
    name = _registered(source.name)
    model = create(name, is_pretrained=source.file is None)
    labels, notes = _published_names(name, model, is_timms_own), []
    if source.file:
        checkpoint, head = read_checkpoint(source.file), _heads(model)[0]
        state = fit_names(checkpoint, model, head)
        classes = class_count(state, head)
        if classes not in (None, model.num_classes):
            model = timm.create_model(name, num_classes=classes)
        load_state(model, state, checkpoint.path, f"timm:{name}")
        # Even with the published number of classes, they may be other classes.
        labels, notes = checkpoint.class_names, checkpoint.notes
    is_encoder = is_timm_encoder(model.pretrained_cfg, model.num_classes)
    return TimmNetwork(
        module=(TimmWithFeatures(model, is_encoder) if source.embeddings else model).eval(),
        embeddings=source.embeddings,
        preprocess_config=_preprocess_config(model),
        labels=labels,
        published=model,
        transform=create_transform(**resolve_model_data_config(model), is_training=False),
        has_classifier=model.num_classes > 0 and not is_encoder,
        notes=notes,
    )


def blank(name: str, classes: int) -> tuple[torch.nn.Module, PreprocessConfig, tuple[str, ...]]:
    """Build an untrained model. Returns it with its preprocessing and the names of its heads."""
    model = create(name, is_pretrained=False, num_classes=classes)
    return model, _preprocess_config(model), _heads(model)


def create(name: str, is_pretrained: bool, **options: Any) -> Any:
    name = _registered(name)
    try:
        return timm.create_model(name, pretrained=is_pretrained, **options)
    except Exception as error:
        if is_pretrained or ":" in name:
            raise unreachable(f"timm:{name}", error) from error
        raise Refused(f"cannot build timm:{name}: {brief(error)}") from error


def _heads(model: Any) -> tuple[str, ...]:
    heads = model.pretrained_cfg["classifier"] or ""
    return (heads,) if isinstance(heads, str) else tuple(heads)


def _preprocess_config(model: Any) -> PreprocessConfig:
    config = resolve_model_data_config(model)
    size = config["input_size"][1], config["input_size"][2]
    return PreprocessConfig(
        size=size,
        resize=resize_for(size, config["crop_pct"]),
        fit=config["crop_mode"],
        interpolation=config["interpolation"],
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
    )


def _registered(name: str) -> str:
    if ":" in name:
        return name
    architectures, tagged = timm.list_models(), timm.list_pretrained()
    known = {known.lower(): known for known in [*architectures, *tagged]}
    if name.lower() not in known:
        near = suggest(name, tagged if "." in name else architectures, "timm:")
        raise Refused(f"timm has no model {name!r}.{near}")
    return known[name.lower()]


def _published_names(name: str, model: Any, is_timms_own: bool) -> list[str]:
    own = model.pretrained_cfg.get("label_names")
    if isinstance(own, list):
        return [str(label) for label in own]
    if isinstance(own, dict):  # by index, and timm allows gaps
        by_index = {str(index): str(label) for index, label in own.items()}
        if not all(index.isdecimal() for index in by_index):
            return names_by_index(own)
        return [by_index.get(str(index), f"class_{index}") for index in range(model.num_classes)]
    # timm guesses the data set from the class count, which is safe only for its own models.
    is_timms = is_timms_own or ":" not in name or name.partition(":")[2].startswith("timm/")
    subset = infer_imagenet_subset(model) if is_timms else None
    if subset == "imagenet-1k":
        return imagenet_names()
    if subset:
        return [text.partition(",")[0] for text in ImageNetInfo(subset).label_descriptions()]
    return []
