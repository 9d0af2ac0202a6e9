"""What the user means by MODEL."""

import difflib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from ...bus import Refused
from ..inference.messages import ModelSource, Overrides

SHORT_NAMES = {
    "resnet50": "resnet50.a1_in1k",
    "resnet18": "resnet18.a1_in1k",
    "inception_v3": "inception_v3.tv_in1k",
}
_FILE_SUFFIXES = {".pt2", ".pt", ".pth", ".ts", ".torchscript", ".jit", ".safetensors"}


class UnknownModel(Refused):
    """Nothing on this machine has that name, though something on a cluster may."""


def parse_model(
    model: str, weights: Path | None, overrides: Overrides, embeddings: bool
) -> ModelSource:
    prefix, _, name = model.partition(":")
    short = SHORT_NAMES.get(short_name(model) or "")
    if short or (name and prefix.lower() == "timm"):
        return ModelSource("timm", short or name, _existing(weights), overrides, embeddings)
    if name and prefix.lower() == "torchvision":
        return ModelSource("torchvision", name, _existing(weights), overrides, embeddings)
    path = Path(os.path.expanduser(model))
    if not (os.path.isfile(path) or path.suffix.lower() in _FILE_SUFFIXES):
        if os.path.isdir(path):
            raise Refused(f"unknown model {model!r}: it is a folder. The model comes first.")
        example = model if model.isidentifier() else "NAME"
        raise UnknownModel(
            f"unknown model {model!r}.{suggest(_folded(model), SHORT_NAMES)}\n"
            f"Use {', '.join(SHORT_NAMES)}, a .pt2 or TorchScript file, or a library's name for "
            f"one, as in timm:{example} or torchvision:{example}."
        )
    if path.suffix.lower() == ".safetensors":
        raise Refused(
            f"{model} holds only weights. Name their architecture as the model, as in: "
            f"resnet18 --weights {model}"
        )
    if weights:
        raise Refused(f"{model} holds its own weights; --weights goes with a model's name")
    is_export = path.suffix.lower() == ".pt2"
    file = _existing(path, "model")
    return ModelSource("export" if is_export else "torchscript", "", file, overrides, embeddings)


def short_name(model: str) -> str | None:
    return {_folded(short): short for short in SHORT_NAMES}.get(_folded(model))


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    near = difflib.get_close_matches(name.lower(), sorted(known))
    return f" Did you mean {' or '.join(prefix + match for match in near)}?" if near else ""


def _folded(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "")


def _existing(path: Path | None, role: str = "weights") -> bytes | None:
    if path is None:
        return None
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Refused(f"the {role} file {path} is a folder or a device")
        path.open("rb").close()
    except OSError as error:
        raise Refused(f"cannot read the {role} file {path}: {error.strerror}") from error
    return os.fsencode(path.absolute())
