"""Reading a user's weights from a checkpoint, without running any code that it names."""

import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import safetensors.torch
import torch

from shoal.bus import Refused

from .class_names import names_by_index
from .network import brief, raise_if_short_of_resources

State = dict[str, torch.Tensor]

# Where training scripts put the weights, and where wrappers of averaged weights put those.
_CHECKPOINT_KEYS = "state_dict", "model_state_dict", "model", "net"
_WRAPPED_KEYS = *_CHECKPOINT_KEYS, "module"
_CLASS_NAME_KEYS = "class_to_idx", "idx_to_class", "id2label", "class_names", "classes"
# What a checkpoint may hold beside the weights, for the old format whose contents cannot be listed.
_USUAL_EXTRAS = (
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "numpy.dtype"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
)


@dataclass
class WeightsFileContents:
    path: str
    # With the names that the file gives them; `state_dicts.py` matches those to a model's.
    state: State
    # Empty unless the checkpoint names its classes.
    class_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Ignored:
    """Stands in for any class or function that PyTorch does not know to be safe to load."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _IgnoredMapping:
    """Stands in for an unknown kind of dict.

    PyTorch lets a file add items only to the usual kinds.
    """

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _IgnoredList:
    """Stands in for an unknown kind of list."""

    def __new__(cls, *_: object) -> Any:
        return []


def read_checkpoint(path: bytes) -> WeightsFileContents:
    name = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
            file.seek(0)
            loaded = safetensors.torch.load(file.read()) if is_safetensors else _unpickle(file)
    except pickle.UnpicklingError as error:
        raise _needs_code(name) from error
    except Exception as error:
        raise_if_short_of_resources(error)
        if "TorchScript" in str(error):
            raise Refused(f"{name} is a whole model; give it as MODEL, not as --weights") from error
        raise Refused(f"{name} is not safetensors or a state dict: {brief(error)}") from error
    if isinstance(loaded, _Ignored):
        raise _needs_code(name)
    if not isinstance(loaded, Mapping):
        raise Refused(f"{name} holds a {type(loaded).__name__}, not a state dict")
    return _unwrap(loaded, name)


def unreachable(model: str, error: Exception) -> Refused:
    return Refused(
        f"cannot fetch the weights of {model}: {brief(error)}.\n"
        "Check the network, or download them elsewhere and pass --weights FILE."
    )


def _unpickle(file: BinaryIO) -> object:
    unknown = set(_USUAL_EXTRAS)
    with suppress(ValueError):  # the old format, or a TorchScript model
        unknown.update(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    file.seek(0)
    stand_ins: list[Any] = [(_stand_in_for(name), name) for name in unknown]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(file, map_location="cpu", weights_only=True)


def _stand_in_for(name: str) -> type:
    class_name = name.rpartition(".")[2].lower()
    is_mapping = class_name.endswith("dict") or class_name in ("cfgnode", "munch", "box")
    if is_mapping:
        return _IgnoredMapping
    return _IgnoredList if class_name.endswith(("list", "deque")) else _Ignored


def _needs_code(name: str) -> Refused:
    return Refused(
        f"{name} is not a file of weights alone, and loading more could run code.\n"
        "Save model.state_dict() with torch.save, or as safetensors."
    )


def is_averaged(name: str) -> bool:
    """Whether a key or a prefix, such as model_ema, stands for an average of past weights."""
    return "ema" in re.split(r"[._]", name.lower())


def _unwrap(loaded: Mapping[Any, Any], name: str) -> WeightsFileContents:
    """Find the state dict in a checkpoint. Averaged weights are preferred, as in timm's loader."""
    if _is_state(loaded):
        return WeightsFileContents(name, _tensors_in(loaded))
    states = (loaded[key] for key in _CHECKPOINT_KEYS if _is_state(loaded.get(key)))
    checkpoint = WeightsFileContents(name, _tensors_in(next(states, {})), _class_names(loaded))
    needed = sum(tensor.is_floating_point() for tensor in checkpoint.state.values())
    # In the reverse of the alphabet, state_dict_ema comes before model_ema, as it does in timm.
    for key in sorted((key for key in loaded if is_averaged(str(key))), key=str, reverse=True):
        averaged = _averaged_state(loaded[key])
        if averaged and len(averaged) >= needed:
            checkpoint.state = averaged
            checkpoint.notes = [f"The checkpoint's averaged weights, {key}, are used."]
            break
        if averaged or isinstance(loaded[key], _Ignored):
            checkpoint.notes = [f"The checkpoint's {key} is no whole state dict, and is not used."]
    if checkpoint.state:
        return checkpoint
    if any(isinstance(loaded.get(key), _Ignored) for key in _CHECKPOINT_KEYS):
        raise _needs_code(name)
    raise Refused(
        f"{name} is not a state dict, and has none under {', '.join(_CHECKPOINT_KEYS)}; "
        f"its keys begin {list(loaded)[:5]}"
    )


def _averaged_state(value: object) -> State:
    if not isinstance(value, Mapping):
        return {}
    return _tensors_in(next((value[k] for k in _WRAPPED_KEYS if _is_state(value.get(k))), value))


def _is_state(value: object) -> bool:
    if not (isinstance(value, Mapping) and value):
        return False
    return all(isinstance(item, torch.Tensor) for item in value.values())


def _tensors_in(state: Mapping[Any, Any]) -> State:
    return {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def _class_names(checkpoint: Mapping[Any, Any]) -> list[str]:
    settings = checkpoint.get("hyper_parameters")  # Lightning's
    for place in (checkpoint, settings if isinstance(settings, Mapping) else {}):
        for key in _CLASS_NAME_KEYS:
            if names := names_by_index(place.get(key)):
                return names
    return []
