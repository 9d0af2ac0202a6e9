"""The device and precision to prepare a model for, given what was asked and what is here."""

from importlib.util import find_spec

from shoal.bus import Record, Refused
from shoal.vision.gpus import Gpus
from shoal.vision.hardware import cpu_has_bf16
from shoal.vision.kinds import KINDS
from shoal.vision.loaders import LOADERS
from shoal.vision.records import Device, ModelRequest, Precision


class Target(Record, frozen=True):
    device: Device
    precision: Precision
    note: str | None = None


def may_use_gpu(model_request: ModelRequest) -> bool:
    """Whether the model would run on a GPU, if there is one."""
    is_for_cpu = model_request.device == "cpu" or model_request.precision == "int8"
    return LOADERS[model_request.source.library].uses_torch and not is_for_cpu


def choose_target(model_request: ModelRequest, gpus: Gpus) -> Target:
    wanted = model_request.precision
    if wanted == "int8":
        if find_spec("nncf") is None:
            raise Refused(
                "int8 needs NNCF. Install Shoal with its int8 extra, or: pip install nncf"
            )
        return Target("cpu", "int8")
    if model_request.device == "cuda" and not LOADERS[model_request.source.library].uses_torch:
        raise Refused("an ONNX model runs on CPUs only; leave out --device cuda")
    if model_request.device == "cuda" and not gpus.count:
        obstacle = gpus.obstacle or "PyTorch finds no CUDA device on this machine"
        raise Refused(f"{obstacle}; use --device cpu")
    device: Device = "cuda" if gpus.count and model_request.device != "cpu" else "cpu"
    # Half precision, which seldom changes a label, shows as noise in a picture.
    if wanted == "fp32" or (wanted == "auto" and KINDS[model_request.kind].makes_pictures):
        return Target(device, "fp32")
    on_cpu = cpu_has_bf16() if model_request.has_bf16 is None else model_request.has_bf16
    if gpus.have_bf16 if device == "cuda" else on_cpu:
        return Target(device, "bf16")
    instead: Precision = "fp16" if device == "cuda" else "fp32"
    note = f"This hardware has no bf16, so {instead} is used." if wanted == "bf16" else None
    return Target(device, instead, note)


def not_used_note(precision: Precision, reason: str) -> str:
    return f"{precision} is not used for this model, since {reason}."
