"""A base model with a linear head on its embeddings, as `shoal train` makes it."""

import os
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file

from shoal.vision.records import ModelSource, Overrides

from . import repository
from .torch_network import TorchNetwork, as_list, load_torch_network
from .trained_folder import BASE_FILE, HEAD_WEIGHT, WEIGHTS_FILE, trained_config


class WithHead(torch.nn.Module):
    def __init__(self, base: torch.nn.Module, width: int, classes: int, embeddings: bool) -> None:
        """`base` gives its embeddings as its last output."""
        super().__init__()
        self.base, self.head, self._embeddings = base, torch.nn.Linear(width, classes), embeddings

    def forward(self, images: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        features = as_list(self.base(images))[-1].flatten(1)
        logits: torch.Tensor = self.head(features)
        return (logits, features) if self._embeddings else logits


@dataclass
class TrainedNetwork(TorchNetwork):
    # Set if the base is a published one, which the folder only names.
    published_base: ModelSource | None = None

    def save(self, source: ModelSource, path: Path) -> None:
        """Workers need no internet, so they get the base too."""
        repository.pack(source, path)
        if self.published_base:
            with TemporaryDirectory() as folder, zipfile.ZipFile(path, "a") as archive:
                base_file = Path(folder, BASE_FILE)
                load_torch_network(self.published_base).save(self.published_base, base_file)
                repository.add_file(archive, base_file)


def with_head(
    base: ModelSource, tensors: dict[str, torch.Tensor], embeddings: bool = False
) -> TorchNetwork:
    """Load the base, and give it the head and whatever else is among the tensors."""
    network = load_torch_network(replace(base, embeddings=True))
    classes, width = tensors[HEAD_WEIGHT].shape
    module = WithHead(network.module, width, classes, embeddings)
    if unknown := module.load_state_dict(tensors, strict=False).unexpected_keys:
        raise ValueError(f"its base model has no tensor {unknown[0]}")
    return TorchNetwork(
        module.eval(),
        embeddings=embeddings,
        preprocess_config=network.preprocess_config,
        # The library's transform knows nothing of the options that the model was trained with.
        transform=None if base.overrides != Overrides() else network.transform,
        may_fold=False,
    )


def load(source: ModelSource, folder: Path) -> TrainedNetwork:
    config = trained_config(repository.read_config(folder), os.fsdecode(source.file or b""))
    with safe_open(folder / WEIGHTS_FILE, "pt") as file:
        if (file.metadata() or {}).get("training_id") != config.training_id:
            raise ValueError("its training was stopped while it saved; run `shoal train` again")
    has_base = (folder / BASE_FILE).exists()
    base = replace(config.base, file=os.fsencode(folder / BASE_FILE) if has_base else None)
    if config.base.file is not None and not has_base:
        raise ValueError(f"its {BASE_FILE} is missing")
    network = with_head(base, load_file(folder / WEIGHTS_FILE), source.embeddings)
    network.labels = config.classes
    own = {field.name: getattr(network, field.name) for field in fields(network)}
    return TrainedNetwork(**own, published_base=None if has_base else base)
