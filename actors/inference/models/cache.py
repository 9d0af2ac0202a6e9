"""The cache of prepared models: a folder for each, named by a hash of all that went into it.

An entry is built under another name and renamed when it is whole. The format version is part of
the hash, so releases that share a cache never read each other's entries by mistake.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ....bus import Bulk, Record, Refused
from ...durable import publish, sync
from ..messages import ModelOrder, ModelReady, ModelSource, PreparedModel
from .target import Target

FORMAT = 1
MANIFEST_FILE = "model.json"
LABELS_FILE = "labels.json"


class Manifest(Record, frozen=True):
    format: int
    model: PreparedModel
    sizes: dict[str, int]


def file_digest(path: bytes | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(source: ModelSource) -> str | None:
    """What identifies the weights, or None if it takes loading the model to know."""
    if source.library == "timm" and ":" in source.name:
        return None  # a user's own repository or folder, which may change under its name
    return file_digest(source.file) if source.file else "as published"


class Entry:
    def __init__(self, folder: Path, source: ModelSource) -> None:
        self.key = folder.name
        self._folder = folder
        self._source = source

    def read(self) -> ModelReady | None:
        """None if the entry is absent or damaged."""
        try:
            text = (self._folder / MANIFEST_FILE).read_bytes()
            manifest = msgspec.json.decode(text, type=Manifest)
            if any((self._folder / n).stat().st_size != size for n, size in manifest.sizes.items()):
                return None
            labels = (self._folder / LABELS_FILE).read_bytes()
        except (OSError, msgspec.DecodeError):
            return None
        model = replace(manifest.model, folder=os.fsencode(self._folder), source=self._source)
        return ModelReady(model, Bulk(labels))

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """An empty folder to build in. Other processes that want this entry wait meanwhile."""
        draft = self._folder.with_suffix(".partial")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with self._folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    yield draft
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        except OSError as error:
            raise Refused(
                f"cannot write to the model cache {draft.parent}: {error.strerror or error}. "
                "SHOAL_CACHE can name another folder."
            ) from error

    def keep(self, draft: Path, model: PreparedModel, labels: list[str]) -> None:
        (draft / LABELS_FILE).write_bytes(msgspec.json.encode(labels))
        sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
        (draft / MANIFEST_FILE).write_bytes(msgspec.json.encode(Manifest(FORMAT, model, sizes)))
        for file in draft.iterdir():
            sync(file)
        shutil.rmtree(self._folder, ignore_errors=True)
        publish(draft, self._folder)


class ModelCache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def entry(self, order: ModelOrder, target: Target, weights_digest: str) -> Entry:
        # The model libraries define the recipes, so their versions stand in for those.
        tools = ["openvino", "torch", "torchvision", "timm", *["nncf"] * bool(order.sample)]
        source = replace(order.source, file=None)
        facts = [FORMAT, source, weights_digest, target, order.sample, [*map(version, tools)]]
        facts += ["torch"] * order.for_torch + ["image"] * (order.kind == "image")
        key = hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:32]
        return Entry(self._root / "models" / key, order.source)
