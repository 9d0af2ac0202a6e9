"""Reading a user's weights, and fitting them to an architecture."""

import os
import pickle
from collections.abc import Mapping

import safetensors.torch
import torch

from ....bus import Refused
from .network import brief

State = dict[str, torch.Tensor]

# Where training scripts put the weights within a checkpoint, and what wrappers put before names.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
# Inception's and GoogLeNet's side heads, which only training uses.
_TRAINING_ONLY = ("AuxLogits.", "aux1.", "aux2.")


def read_state(path: bytes) -> State:
    name = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
            file.seek(0)
            if is_safetensors:
                loaded = safetensors.torch.load(file.read())
            else:
                loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Refused(
            f"{name} is not a file of weights alone, and loading more could run code.\n"
            "Save model.state_dict() with torch.save, or as safetensors."
        ) from error
    except Exception as error:
        raise Refused(f"{name} is not safetensors or a state dict: {brief(error)}") from error
    return _unwrap(loaded, name)


def _unwrap(loaded: object, name: str) -> State:
    if isinstance(loaded, Mapping):
        inner = (loaded[key] for key in _CHECKPOINT_KEYS if isinstance(loaded.get(key), Mapping))
        state = {str(key): value for key, value in next(inner, loaded).items()}
        if state and all(isinstance(value, torch.Tensor) for value in state.values()):
            while prefix := next((p for p in _WRAPPER_PREFIXES if _all_begin(state, p)), None):
                state = {key.removeprefix(prefix): value for key, value in state.items()}
            return {key: v for key, v in state.items() if not key.startswith(_TRAINING_ONLY)}
    raise Refused(f"{name} holds no state dict")


def _all_begin(state: State, prefix: str) -> bool:
    return all(key.startswith(prefix) for key in state)


def class_count(state: State, head: str) -> int | None:
    weight = state.get(f"{head}.weight")
    return None if weight is None else len(weight)


def load_state(module: torch.nn.Module, state: State, path: bytes, model: str) -> None:
    own = module.state_dict()
    faults = [f"{key} is not in the model" for key in state if key not in own]
    for key, value in own.items():
        if key not in state and not key.endswith("num_batches_tracked"):
            faults.append(f"{key} is missing")
        elif key in state and state[key].shape != value.shape:
            faults.append(f"{key} is {list(state[key].shape)}, not {list(value.shape)}")
    if faults:
        more = f", and {len(faults) - 1} more" if faults[1:] else ""
        raise Refused(
            f"{os.fsdecode(path)} does not fit {model}: {faults[0]}{more}.\n"
            "Name the architecture that was trained, or export the whole model as a .pt2 file."
        )
    module.load_state_dict(state, strict=False)


def unreachable(model: str, error: Exception) -> Refused:
    return Refused(
        f"cannot fetch the weights of {model}: {brief(error)[:160]}.\n"
        "Check the network, or download them elsewhere and pass --weights FILE."
    )
