"""Models in Hugging Face's layout: a repository on the Hub, or a folder with the same files.

This module imports neither torch nor transformers, so that a command can tell at once what such a
model is. It reads that from config.json, which names the task class that the model was saved from.
To travel to other machines, the files are packed into one zip archive.
"""

import fnmatch
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from shoal.bus import Refused
from shoal.bus.atomic_files import require_format
from shoal.vision.records import ModelSource, ModelTask

from .trained_folder import BASE_FILE, is_trained, trained_config

ARCHIVE_FORMAT = 1
CONFIG_FILE = "config.json"
MAX_CONFIG_BYTES = 64 << 20
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", re.ASCII)

_SETTINGS_FILES = (
    *(CONFIG_FILE, BASE_FILE, "*processor_config.json", "*.index.json"),
    *("*token*.json", "*.model", "vocab.*", "merges.txt"),
)
# The forms of weights, the preferred one first.
_WEIGHTS_FILES = ("model.safetensors", "model-*.safetensors"), ("pytorch_model*.bin",)
_TASK_CLASSES: dict[str, ModelTask] = {
    "ForImageClassification": "classify",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
}
_CLIP_FAMILIES = "clip", "pe_core"
_CLIP_WIDTHS = 384, 512, 640, 768, 1024, 1152, 1280


def from_hub(text: str) -> ModelSource:
    """Resolve ORG/NAME or ORG/NAME@REVISION to a commit. Raises `Refused`."""
    from .hub import download_file  # slow to import

    name, _, revision = text.strip().partition("@")
    config_file = download_file(name, revision or None, CONFIG_FILE)
    if config_file is None:
        raise Refused(
            f"{name} has no {CONFIG_FILE}, so it is not a model of transformers or timm.\n"
            "If it has an ONNX file, download that, and give its path."
        )
    task = _task_of(read_config(config_file.parent))
    return ModelSource("repository", name, task=task, revision=config_file.parent.name)


def from_folder(folder: Path) -> ModelSource:
    if not os.path.isfile(folder / CONFIG_FILE):
        raise Refused(
            f"unknown model {str(folder)!r}: it is a folder without a {CONFIG_FILE}. "
            "The model comes first."
        )
    if is_trained(config := read_config(folder)):
        trained_config(config, folder)  # refuses one that is newer or damaged
    return ModelSource("repository", "", os.fsencode(folder.absolute()), task=_task_of(config))


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_FILE
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over {MAX_CONFIG_BYTES >> 20} MiB")
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refused(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(config, dict):
        raise Refused(f"cannot read {path}: it is not a JSON object")
    return config


def is_timm(config: Mapping[str, Any]) -> bool:
    """Whether timm saved it. transformers saves the timm models that it wraps with a type."""
    return "architecture" in config and "model_type" not in config


def is_timm_encoder(pretrained_config: Mapping[str, Any], classes: int) -> bool:
    """Whether a timm model's head projects into the space that a CLIP model shares with text.

    timm counts that space's dimensions as classes. A fine-tuned model has another count.
    """
    name = f"{pretrained_config.get('architecture', '')}.{pretrained_config.get('tag', '')}"
    is_published_head = classes == pretrained_config.get("num_classes")
    is_from_clip = any(word in name for word in _CLIP_FAMILIES)
    has_classes = pretrained_config.get("label_names") or classes not in _CLIP_WIDTHS
    return bool(is_from_clip and is_published_head and not has_classes)


def _task_of(config: Mapping[str, Any]) -> ModelTask:
    if is_trained(config):
        return "classify"
    if is_timm(config):
        classes, published = config.get("num_classes", 1), config.get("pretrained_cfg")
        settings = {**(published if isinstance(published, dict) else {}), **config}
        return "embed" if not classes or is_timm_encoder(settings, classes) else "classify"
    for task_class, task in _TASK_CLASSES.items():
        if task_class in str(config.get("architectures")):
            return task
    return "zero-shot" if {"text_config", "vision_config"} <= config.keys() else "embed"


def model_files(folder: Path) -> list[Path]:
    """List the files that make up the model, without those such as a training's optimiser state."""
    weights = (files for form in _WEIGHTS_FILES if (files := _matching(folder, form)))
    return sorted({*_matching(folder, _SETTINGS_FILES), *next(weights, [])})


def has_weights(folder: Path) -> bool:
    return any(_matching(folder, form) for form in _WEIGHTS_FILES)


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    names = os.listdir(folder)
    found = (folder / name for pattern in patterns for name in fnmatch.filter(names, pattern))
    return [path for path in found if path.is_file()]


@contextmanager
def opened(source: ModelSource, with_weights: bool = True) -> Iterator[Path]:
    """Yield a folder with the model's files, which are downloaded or unpacked if need be."""
    if source.file is None:
        from .hub import download_matching

        folder = download_matching(source.name, source.revision, _SETTINGS_FILES)
        # A form that has been begun is completed, since a download may have been interrupted.
        begun = [form for form in _WEIGHTS_FILES if _matching(folder, form)]
        for form in (begun or _WEIGHTS_FILES) if with_weights else ():
            download_matching(source.name, source.revision, form)
            if has_weights(folder):
                break
        yield folder
    elif os.path.isdir(source.file):
        yield Path(os.fsdecode(source.file))
    else:
        with _unpacked(source.file) as folder:
            yield folder


def pack(source: ModelSource, target: Path) -> None:
    """Write the model's files as one archive. The same files always give the same bytes."""
    with opened(source) as folder, zipfile.ZipFile(target, "w") as archive:
        archive.comment = b"%d" % ARCHIVE_FORMAT
        for path in model_files(folder):
            add_file(archive, path)


def add_file(archive: zipfile.ZipFile, path: Path) -> None:
    member = zipfile.ZipInfo(path.name)
    with path.open("rb") as file, archive.open(member, "w", force_zip64=True) as packed:
        shutil.copyfileobj(file, packed)


@contextmanager
def _unpacked(path: bytes) -> Iterator[Path]:
    """Unpack a model archive, and yield a temporary folder with its files.

    The folder holds only links to unnamed temporary files, so a killed process leaves no weights.
    """
    with ExitStack() as closing:
        archive = closing.enter_context(zipfile.ZipFile(os.fsdecode(path)))
        require_format(int(archive.comment), ARCHIVE_FORMAT, "a packed model")
        folder = Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="shoal-model-")))
        for name in archive.namelist():
            file = closing.enter_context(tempfile.TemporaryFile())
            with archive.open(name) as packed:
                shutil.copyfileobj(packed, file)
            file.flush()
            (folder / os.path.basename(name)).symlink_to(f"/proc/self/fd/{file.fileno()}")
        yield folder
