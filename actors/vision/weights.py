"""Reading a user's weights, and fitting them to an architecture."""

import os
import pickle
from collections.abc import Mapping

import safetensors.torch
import torch

from ...bus import Refused
from .network import brief

State = dict[str, torch.Tensor]

# Where training scripts put the weights within a checkpoint, and what wrappers put before names.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
# Inception's and GoogLeNet's side heads, and a loss's class weights: only training uses them.
_TRAINING_ONLY = ("AuxLogits.", "aux1.", "aux2.", "criterion.", "loss.", "loss_fn.")
# What checkpoints often hold beside the weights: the script's arguments, and NumPy numbers.
_BYSTANDERS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


class _Ignored:
    """Is loaded in the place of a bystander, whose own code is never run."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_state(path: bytes) -> State:
    name = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
            file.seek(0)
            if is_safetensors:
                loaded = safetensors.torch.load(file.read())
            else:
                with torch.serialization.safe_globals([(_Ignored, name) for name in _BYSTANDERS]):
                    loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Refused(
            f"{name} is not a file of weights alone, and loading more could run code.\n"
            "Save model.state_dict() with torch.save, or as safetensors."
        ) from error
    except Exception as error:
        if "TorchScript" in str(error):
            raise Refused(f"{name} is a whole model; give it as MODEL, not as --weights") from error
        raise Refused(f"{name} is not safetensors or a state dict: {brief(error)}") from error
    return _unwrap(loaded, name)


def _unwrap(loaded: object, name: str) -> State:
    if not isinstance(loaded, Mapping):
        raise Refused(f"{name} holds a {type(loaded).__name__}, not a state dict")
    inner = (loaded[key] for key in _CHECKPOINT_KEYS if isinstance(loaded.get(key), Mapping))
    state = {str(key): value for key, value in next(inner, loaded).items()}
    if not (state and all(isinstance(value, torch.Tensor) for value in state.values())):
        raise Refused(
            f"{name} is not a state dict, and has none under {', '.join(_CHECKPOINT_KEYS)}; "
            f"its keys begin {list(loaded)[:5]}"
        )
    while True:
        state = {key: value for key, value in state.items() if not key.startswith(_TRAINING_ONLY)}
        shared = [p for p in _WRAPPER_PREFIXES if all(key.startswith(p) for key in state)]
        if not (state and shared):
            return state
        state = {key.removeprefix(shared[0]): value for key, value in state.items()}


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
        f"cannot fetch the weights of {model}: {brief(error)}.\n"
        "Check the network, or download them elsewhere and pass --weights FILE."
    )
