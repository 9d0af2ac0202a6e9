"""The folder that `shoal train` writes. This module imports no torch.

config.json names the classes, and the base model whose embeddings they are scored on.
model.safetensors has the head, and every tensor of the base that training has changed. A published
base is loaded by its name and revision. Any other lies beside these two, as one file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from shoal.bus import Refused
from shoal.bus.atomic_files import require_format
from shoal.vision.records import ModelSource

FORMAT = 1
FORMAT_KEY = "shoal_format"
WEIGHTS_FILE = "model.safetensors"
BASE_FILE = "base.model"
HEAD_WEIGHT, HEAD_BIAS = "head.weight", "head.bias"


class TrainedConfig(msgspec.Struct, frozen=True, rename={"format": FORMAT_KEY}):
    format: int
    classes: list[str]
    base: ModelSource
    # Also in the metadata of the weights, which shows that the two files belong together.
    training_id: str
    validation_accuracy: float | None = None


def is_trained(config: Mapping[str, Any]) -> bool:
    return FORMAT_KEY in config


def trained_config(config: Mapping[str, Any], folder: Path | str) -> TrainedConfig:
    try:
        require_format(config[FORMAT_KEY], FORMAT, folder)
        return msgspec.convert(config, TrainedConfig)
    except (msgspec.ValidationError, TypeError) as error:
        raise Refused(f"the config.json of {folder} is damaged: {error}") from None
