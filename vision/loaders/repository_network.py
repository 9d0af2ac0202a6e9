"""Loading a Hugging Face repository or a folder, with the library that saved it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from msgspec.structs import replace

from shoal.bus import Refused
from shoal.bus.limits import is_shortage
from shoal.vision.records import ModelSource

from . import repository
from .network import brief
from .torch_network import TorchNetwork
from .trained_folder import is_trained


class RepositoryNetwork(TorchNetwork):
    def save(self, source: ModelSource, path: Path) -> None:
        repository.pack(source, path)


def load(source: ModelSource) -> TorchNetwork:
    with model_folder(source) as folder:
        if is_trained(config := repository.read_config(folder)):
            from . import trained_network

            return trained_network.load(source, folder)
        if repository.is_timm(config):
            from . import timm_models

            local = replace(source, name=f"local-dir:{folder}", file=None)
            network = timm_models.load(local, is_timms_own=source.name.startswith("timm/"))
        else:
            from . import transformers_models

            network = transformers_models.load(source, folder)
    return RepositoryNetwork(
        **{field.name: getattr(network, field.name) for field in fields(network)}
    )


@contextmanager
def model_folder(source: ModelSource) -> Iterator[Path]:
    """Yield the model's folder, and turn a failure to load from it into `Refused`."""
    name = source.name or os.fsdecode(source.file or b"")
    try:
        if source.file is None:  # so that weights which would be refused are not downloaded
            with repository.opened(source, with_weights=False) as folder:
                _require_suitable(source, folder)
        with repository.opened(source) as folder:
            _require_suitable(source, folder)
            if not repository.has_weights(folder):
                raise ValueError("it has no model.safetensors or pytorch_model.bin")
            yield folder
    except (Refused, MemoryError):
        raise
    except Exception as error:
        if is_shortage(error):
            raise
        raise Refused(f"cannot use {name}: {brief(error)}") from error


def _require_suitable(source: ModelSource, folder: Path) -> None:
    if is_trained(config := repository.read_config(folder)):
        if source.file is None:  # it could name any other model as its base
            raise ValueError("a model from `shoal train` is loaded only from a folder")
    elif not repository.is_timm(config):
        from . import transformers_models

        transformers_models.require_suitable(source, folder)
