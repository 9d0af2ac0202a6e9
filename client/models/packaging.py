"""Packaging a MODEL so that a cluster's nodes can run it without the internet or a conversion."""

import os
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from shoal.actors.inference.formats import (
    CONVERTED_FORMAT,
    ConvertedModel,
    ModelBundle,
    ModelVersion,
    Variant,
)
from shoal.actors.replication.api.upload import UploadItem
from shoal.actors.replication.messages import BlobRef
from shoal.bus import Bulk, unpack
from shoal.bus.atomic_files import require_format
from shoal.client.errors import UsageError
from shoal.client.options import Model, Options, model_text
from shoal.client.progress import ProgressReporter
from shoal.client.results.run_record import run_record
from shoal.client.store import blobs
from shoal.client.transport.connection import Connection
from shoal.vision.kinds.function import Function
from shoal.vision.labels import encode_labels
from shoal.vision.loaders.model_spec import short_name
from shoal.vision.prepare.cache import LABELS_FILE, MANIFEST_FILE
from shoal.vision.records import ModelReady, ModelRequest

from .added import prepare_for_cluster, read_blob
from .samples import SampleFiles

MAX_LABEL_CHARS = 100


@dataclass(frozen=True)
class PackagedModel:
    bundle: ModelBundle
    converted: ConvertedModel
    # Its blobs: those to upload, and those that the store has for an added model.
    upload_items: list[UploadItem]
    stored: list[BlobRef]
    labels: list[str]


def label_of(model: Model) -> str:
    """Return the name that statistics use for a model that has not been added."""
    text = model_text(model)
    if os.path.exists(text) or text.lower().startswith("py:"):
        text = os.path.basename(text.rstrip("/")).removeprefix("py:")
    label = short_name(text) or text
    return label.encode(errors="backslashreplace").decode()[:MAX_LABEL_CHARS]


class ModelPackager:
    """Builds one model's bundle. The files that it packs can be read until it is closed."""

    def __init__(
        self,
        connection: Connection,
        model: Model,
        options: Options,
        reporter: ProgressReporter,
        registered: ModelVersion | None,
        is_one_of_several: bool = False,
    ) -> None:
        """With `is_one_of_several`, the options that only other kinds have are ignored."""
        self._connection, self._registered = connection, registered
        self.label = registered.name if registered else label_of(model)
        self.preparation = prepare_for_cluster(
            connection, model, options, reporter, registered, is_one_of_several
        )

    def close(self) -> None:
        self.preparation.close()

    def pack(
        self,
        capabilities: Sequence[Collection[str]],
        sample: SampleFiles | None = None,
        pictures: str = "",
        is_one_host: bool = False,
        earlier: ModelBundle | None = None,
    ) -> PackagedModel:
        """Prepare the variants that the nodes can run. `capabilities` has each node's capabilities.

        If `earlier` is the same model in int8, its calibration is kept.
        """
        has_bf16 = (
            any("bf16" in capability for capability in capabilities) if capabilities else None
        )
        may_choose = self.preparation.request.device == "auto" and self.preparation.may_use_gpu
        has_gpu = may_choose and any("cuda" in capability for capability in capabilities)
        source = replace(self.preparation.request.source, file=None)
        upload_items = list[UploadItem]()
        model_request = replace(
            self.preparation.request,
            source=source,
            sample=sample.encoded if sample else None,
            has_bf16=has_bf16,
        )
        made, additions = self._converted(), self.preparation.additions_digest()
        wanted = model_request, has_gpu, additions
        if made and (made.model_request, made.has_gpu, made.additions_digest) == wanted:
            ready = ModelReady(made.variants[-1].model, Bulk(b"[]"))
            variants = made.variants
        else:
            ready, here = self._convert(model_request, has_gpu, upload_items, sample, earlier)
            made = ConvertedModel(
                model_request,
                has_gpu,
                tuple(self._portable(v, False) for v in here),
                additions_digest=additions,
            )
            variants = tuple(self._portable(variant, is_one_host) for variant in here)
        uploaded = {upload_item.blob for upload_item in upload_items}
        needed = dict.fromkeys(blob for variant in variants for _, blob in variant.files)
        stored = [blob for blob in needed if blob not in uploaded]
        names = self.preparation.labels(ready)
        labels = blobs.upload_item_of_bytes(encode_labels(names))
        upload_items.append(labels)
        settings = self.preparation.settings(made.variants[0].model, waits=True, pictures=pictures)
        version = self._registered.version if self._registered else None
        name = f"{self.label}@{version}" if version else self.preparation.name
        record = blobs.upload_item_of_bytes(
            run_record(name, self.preparation.options, settings.model, names, bool(version))
        )
        upload_items.append(record)
        bundle = ModelBundle(settings, variants, labels.blob, version, record=record.blob)
        return PackagedModel(bundle, made, upload_items, stored, names)

    def _convert(
        self,
        model_request: ModelRequest,
        has_gpu: bool,
        upload_items: list[UploadItem],
        sample: SampleFiles | None,
        earlier: ModelBundle | None,
    ) -> tuple[ModelReady, list[Variant]]:
        """Prepare the variants, in the order that a node tries them. The last is in fp32."""
        variants, needs_gpu = list[Variant](), model_request.device == "cuda"
        if self.preparation.kind is Function:
            ready = self.preparation.ready(model_request)
            files = _files(ready, upload_items)
            return ready, [Variant(ready.model, files, ("cuda",) if needs_gpu else ())]
        if needs_gpu and not self.preparation.may_use_gpu:
            raise UsageError("an ONNX model runs on CPUs only; leave out --device cuda")
        if model_request.precision == "int8":
            # For a node on which int8 fails its check.
            fallback = replace(
                model_request, precision="auto", device="cpu", sample=None, sample_bits=None
            )
            int8 = self._int8_variants(model_request, fallback, upload_items, sample, earlier)
            if isinstance(int8, ModelReady):
                return int8, _cpu_variants(int8, upload_items)
            variants, model_request = int8, fallback
        if needs_gpu or (has_gpu and model_request.device != "cpu"):
            on_torch = replace(
                model_request, device="cpu", precision="fp32", has_bf16=None, for_torch=True
            )
            ready = self.preparation.ready(on_torch)
            is_half_by_default = (
                model_request.precision == "auto" and not self.preparation.kind.makes_pictures
            )
            allows_half = model_request.precision == "bf16" or is_half_by_default
            files = _files(ready, upload_items)
            for precision in ("bf16", "fp16", "fp32") if allows_half else ("fp32",):
                model = ready.model.changed(device="cuda", precision=precision)
                variants.append(Variant(model, files, ("cuda",)))
        if not needs_gpu:
            ready = self.preparation.ready(replace(model_request, device="cpu"))
            variants += _cpu_variants(ready, upload_items)
        return ready, variants

    def _int8_variants(
        self,
        model_request: ModelRequest,
        fallback: ModelRequest,
        upload_items: list[UploadItem],
        sample: SampleFiles | None,
        earlier: ModelBundle | None,
    ) -> list[Variant] | ModelReady:
        """Return the int8 variants, or the model that is used instead if int8 is of no use."""
        if earlier and earlier.variants[0].model.precision == "int8":
            # The fallback shows whether the earlier job had the same model.
            is_same = earlier.variants[-1].model.fingerprint == self._fingerprint(fallback)
            if is_same and earlier.settings.decoding.bits == model_request.sample_bits:
                return [one for one in earlier.variants if one.model.precision == "int8"]
        fetch_sample = sample.fetched if sample else nullcontext
        on_cpu = replace(model_request, device="cpu")
        ready = self.preparation.ready(on_cpu, fetch_sample=fetch_sample)
        if ready.model.precision != "int8":
            return ready
        files, again = _files(ready, upload_items), ready.model.recomputation
        if not again or again.precision != "bf16":
            return [Variant(ready.model, files)]
        in_fp32 = replace(ready.model, recomputation=replace(again, precision="fp32"))
        return [Variant(ready.model, files, ("bf16",)), Variant(in_fp32, files)]

    def _fingerprint(self, model_request: ModelRequest) -> str:
        return self.preparation.ready(model_request).model.fingerprint

    def _portable(self, variant: Variant, is_one_host: bool) -> Variant:
        nearby = self.preparation.held.folder_in_cache(variant.model.folder) if is_one_host else b""
        return replace(variant, model=variant.model.without_paths(), nearby=nearby)

    def _converted(self) -> ConvertedModel | None:
        # A function needs no conversion, and its data files may have changed since it was added.
        if (
            not (self._registered and self._registered.converted)
            or self.preparation.kind is Function
        ):
            return None
        made = unpack(read_blob(self._connection, self._registered.converted, self.label))
        assert isinstance(made, ConvertedModel)
        require_format(made.format, CONVERTED_FORMAT, f"the model {self.label}")
        return made if made.format == CONVERTED_FORMAT else None


def _cpu_variants(ready: ModelReady, upload_items: list[UploadItem]) -> list[Variant]:
    files = _files(ready, upload_items)
    in_fp32 = Variant(ready.model.changed(precision="fp32"), files)
    if any(model and model.precision == "bf16" for model in (ready.model, ready.model.then)):
        return [Variant(ready.model, files, ("bf16",)), in_fp32]
    return [in_fp32]


def _files(ready: ModelReady, upload_items: list[UploadItem]) -> tuple[tuple[str, BlobRef], ...]:
    folder = os.fsdecode(ready.model.folder)
    names = sorted(set(os.listdir(folder)) - {MANIFEST_FILE, LABELS_FILE})
    own = [blobs.upload_item_of_file(os.path.join(folder, name)) for name in names]
    upload_items += own
    return tuple((name, upload_item.blob) for name, upload_item in zip(names, own, strict=True))
