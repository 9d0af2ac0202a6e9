"""The cache of prepared models: a folder for each, named by a hash of all that went into it.

An entry is built under another name and renamed when it is whole. The format version is part of
the hash, so releases that share a cache never read each other's entries by mistake.

Two locks let any number of processes share the cache. Whoever builds or removes an entry holds
KEY.lock exclusively. Whoever uses an entry holds a shared lock on its manifest, which keeps it from
being evicted, and sets the manifest's time, by which `eviction.py` orders the entries.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shoal.bus import Bulk, Record, Refused
from shoal.bus.atomic_files import publish, sync
from shoal.bus.file_locks import EXCLUSIVE, SHARED, is_still_at, locked
from shoal.vision.gpus import Gpus
from shoal.vision.hardware import cpu_kind, may_have_gpu
from shoal.vision.loaders.repository import model_files
from shoal.vision.records import ModelReady, ModelRequest, ModelSource, PreparedModel

from .target import Target, choose_target, may_use_gpu

FORMAT = 3
MODELS_FOLDER = "models"
DRAFT_SUFFIX = ".partial"
LOCK_SUFFIX = ".lock"
MANIFEST_FILE = "model.json"
LABELS_FILE = "labels.json"
_TORCH_PACKAGES = "torch", "torchvision", "timm"
# By loader, where they are not just those.
_PACKAGES = {"repository": (*_TORCH_PACKAGES, "transformers"), "onnx": ("onnx",)}
# How often a model is converted if the cache is deleted meanwhile, and the error after that.
PREPARE_ATTEMPTS = 3
KEEPS_VANISHING = (
    "something keeps deleting the model cache while the model is converted.\n"
    "SHOAL_CACHE can name another folder."
)


class Manifest(Record, frozen=True):
    format: int
    model: PreparedModel
    sizes: dict[str, int]


class EntryRemoved(Exception):
    """Someone removed the entry, or the whole cache, while the entry was being built."""


def file_digest(path: bytes | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(source: ModelSource, known_file_digest: str | None = None) -> str | None:
    """What identifies the weights, or None if it takes loading the model to know."""
    if source.library == "timm" and ":" in source.name:
        return None  # a user's own repository or folder, which may change under its name
    if known_file_digest:
        return known_file_digest
    if not source.file:
        return "as published"
    path = Path(os.fsdecode(source.file))
    if path.is_dir():
        files = model_files(path)
    elif source.library == "onnx":
        from shoal.vision.loaders.onnx_file import OnnxFile  # slow to import

        files = [path, *OnnxFile(path).data_files()]
    else:
        files = [path]
    try:
        if files == [path]:
            return file_digest(path)
        digests = [(os.fsencode(file.name), file_digest(file)) for file in files]
    except OSError as error:
        raise Refused(f"cannot read {os.fsdecode(error.filename)}: {error.strerror}") from error
    return hashlib.sha256(msgspec.msgpack.encode(digests)).hexdigest()


def read_manifest(folder: Path) -> Manifest | None:
    """Read an entry's manifest. Returns None if the entry is absent or the manifest is damaged."""
    try:
        return msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=Manifest)
    except (OSError, msgspec.DecodeError):
        return None


@contextmanager
def building_lock(folder: Path, operation: int) -> Iterator[None]:
    """Exclude the other processes that would build or remove the entry in `folder`."""
    path = folder.with_suffix(LOCK_SUFFIX)
    with locked(path, os.O_RDWR | os.O_CREAT, operation) as descriptor:
        try:
            yield
        finally:
            if is_still_at(descriptor, path):
                path.unlink(missing_ok=True)


@contextmanager
def holding(model: PreparedModel, links: Path) -> Iterator[PreparedModel]:
    """Keep a cached model's files open, and yield the model with `links` as its folder.

    The links lead to this process's descriptors, so its children can load the model at any later
    time, even if the cache has been deleted. Raises `FileNotFoundError` if that happened already.
    """
    folder = Path(os.fsdecode(model.folder))
    descriptors = Path("/proc/self/fd").resolve()
    with ExitStack() as closing:
        lock = closing.enter_context(locked(folder / MANIFEST_FILE, os.O_RDONLY, SHARED))
        manifest = read_manifest(folder)
        if not manifest or manifest.model.fingerprint != model.fingerprint:
            raise FileNotFoundError(f"{folder} has been replaced")
        for name in manifest.sizes:
            file = closing.enter_context((folder / name).open("rb"))
            (links / name).symlink_to(descriptors / str(file.fileno()))
        _mark_used(lock)
        closing.callback(_mark_used, lock)
        yield replace(model, folder=os.fsencode(links))


def _mark_used(manifest_descriptor: int) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(manifest_descriptor)


class CacheEntry:
    def __init__(self, folder: Path, source: ModelSource) -> None:
        self.key = folder.name
        self._folder = folder
        self._source = source

    def read(self) -> ModelReady | None:
        """Return the prepared model, or None if the entry is absent or damaged."""
        manifest = read_manifest(self._folder)
        if manifest is None:
            return None
        try:
            if any((self._folder / n).stat().st_size != size for n, size in manifest.sizes.items()):
                return None
            labels = (self._folder / LABELS_FILE).read_bytes()
        except OSError:
            return None
        model = replace(manifest.model, folder=os.fsencode(self._folder), source=self._source)
        return ModelReady(model, Bulk(labels))

    def build(self, convert: Callable[[Path], tuple[PreparedModel, list[str]]]) -> ModelReady:
        """Make the entry, unless another process does so first. Raises `EntryRemoved`.

        `convert` fills an empty folder, and returns the model and its class names.
        """
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            with building_lock(self._folder, EXCLUSIVE):
                if not self.read():
                    self._build_in_draft(convert)
                ready = self.read()
        except OSError as error:
            raise Refused(
                f"cannot write to the model cache {self._folder.parent}: "
                f"{error.strerror or error}. SHOAL_CACHE can name another folder."
            ) from error
        if ready is None:
            raise EntryRemoved
        return ready

    def _build_in_draft(self, convert: Callable[[Path], tuple[PreparedModel, list[str]]]) -> None:
        draft = self._folder.with_suffix(DRAFT_SUFFIX)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        descriptor = os.open(draft, os.O_RDONLY)
        try:
            model, labels = convert(draft)
            # An engine that missed its files may have been passed over for a slower one.
            if not is_still_at(descriptor, draft):
                raise EntryRemoved
            self._publish(draft, model, labels)
        except Exception:
            if is_still_at(descriptor, draft):
                raise
            raise EntryRemoved from None
        finally:
            os.close(descriptor)
            shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path, model: PreparedModel, labels: list[str]) -> None:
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

    def entry(self, model_request: ModelRequest, target: Target, weights_digest: str) -> CacheEntry:
        # The model libraries define the preprocessing, so their versions stand in for those.
        tools = [
            "openvino",
            "onnxruntime",
            *_PACKAGES.get(model_request.source.library, _TORCH_PACKAGES),
        ]
        if model_request.sample:
            tools.append("nncf")
        source = replace(model_request.source, file=None)
        # The target stands for the hardware, so that "auto" shares an entry with what it chooses.
        wanted = replace(
            model_request, source=source, precision="auto", device="auto", has_bf16=None
        )
        # An entry is checked and timed on one kind of CPU, and machines may share a cache.
        facts = FORMAT, wanted, target, weights_digest, [*map(version, tools)], cpu_kind()
        key = hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:32]
        return CacheEntry(self._root / MODELS_FOLDER / key, model_request.source)


def look_up(
    model_request: ModelRequest, cache: Path, file_digest: str | None = None
) -> ModelReady | None:
    """Find a prepared model without importing torch. Returns None if that is not possible.

    With `file_digest`, the model's file or weights need not be on this machine.
    """
    if may_use_gpu(model_request) and may_have_gpu():
        return None
    target = choose_target(model_request, Gpus())
    digest = source_digest(model_request.source, file_digest)
    return ModelCache(cache).entry(model_request, target, digest).read() if digest else None
