"""Choosing the engine for a model: the fastest one whose answers match its own library's.

On a CPU that is OpenVINO, in the precision wanted or else the next that passes its check; or ONNX
Runtime, where `engine_choice.py` or `quantisation.py` finds that faster. Failing that, it is the
model's own library: PyTorch, which also serves a GPU, or ONNX Runtime. Whatever was passed over,
the user is told why. torch is imported only for a model that needs it.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache as cache_result
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from shoal.bus import Refused
from shoal.vision.engines import ENGINES
from shoal.vision.engines.openvino_engine import OpenVinoEngine
from shoal.vision.gpus import Gpus, try_gpus
from shoal.vision.hardware import cpu_has_bf16
from shoal.vision.kinds import KINDS
from shoal.vision.loaders.network import Network, brief, load_network
from shoal.vision.records import (
    CLASS_VECTORS_FILE,
    NO_PREPROCESSING,
    ModelReady,
    ModelRequest,
    PreparedModel,
)

from . import conversion, winograd
from .arithmetic import count_arithmetic
from .cache import (
    KEEPS_VANISHING,
    PREPARE_ATTEMPTS,
    EntryRemoved,
    ModelCache,
    file_digest,
    source_digest,
)
from .calibration import CalibrationSample
from .candidates import raise_unless_models_fault
from .engine_choice import choose_engine, with_int8_saving
from .probes import Probes
from .quantisation import Quantiser
from .target import Target, choose_target, may_use_gpu, not_used_note


class Conversion(NamedTuple):
    """One attempt to prepare a model."""

    model_request: ModelRequest
    sample: CalibrationSample = CalibrationSample()
    # How an earlier attempt crashed its process, if one did. OpenVINO is then not tried again.
    crash: str | None = None
    # The prompts whose digest is `ModelRequest.prompts_digest`.
    prompts: Sequence[str] = ()
    # See `PrepareModel`.
    may_try_onnx: bool = True


def prepare(request: Conversion, cache: ModelCache, threads: int) -> ModelReady:
    for _ in range(PREPARE_ATTEMPTS):
        with suppress(EntryRemoved):
            return _prepare_once(request, cache, threads)
    raise Refused(KEEPS_VANISHING)


def _prepare_once(request: Conversion, cache: ModelCache, threads: int) -> ModelReady:
    model_request, source = request.model_request, request.model_request.source
    gpus = try_gpus() if may_use_gpu(model_request) else Gpus()
    target = choose_target(model_request, gpus)
    load = cache_result(
        lambda: load_network(source, target.device, KINDS[model_request.kind].makes_pictures)
    )
    digest = source_digest(source)
    if digest is None:
        from .torch_tuning import network_digest

        digest = network_digest(load())
    entry = cache.entry(model_request, target, digest)
    if found := entry.read():
        return _on_this_machine(found, gpus)
    if model_request.prompts_digest:
        return entry.build(lambda draft: (_class_vectors(request, draft), []))
    loaded = load()

    def convert(draft: Path) -> tuple[PreparedModel, list[str]]:
        model = _build(request, loaded, target, draft, threads)
        return _with_fingerprint(model, entry.key, draft), loaded.labels

    return _on_this_machine(entry.build(convert), gpus)


def _on_this_machine(ready: ModelReady, gpus: Gpus) -> ModelReady:
    """Add what may be otherwise the next time, and so is not cached."""
    notes = [f"The CPU is used, since {gpus.obstacle}."] if gpus.obstacle else []
    model = replace(ready.model, notes=(*ready.model.notes, *notes))
    return replace(ready, model=model, gpus=gpus.count)


def _build(
    request: Conversion, network: Network, target: Target, draft: Path, threads: int
) -> PreparedModel:
    probes = KINDS[request.model_request.kind].probe(network)
    model = PreparedModel(
        folder=os.fsencode(draft),
        source=request.model_request.source,
        fingerprint="",
        engine="openvino",
        reason="the fastest engine on a CPU",
        device=target.device,
        precision=target.precision,
        preprocess_config=network.preprocess_config,
        classes=probes.classes,
        gives_probabilities=probes.final_activation is not None,
        final_activation=probes.final_activation or "softmax",
        size_bytes=0,
        fixed_batch=network.fixed_batch,
        tuned=False,
        notes=(*network.notes, *probes.notes, *filter(None, [target.note])),
        size_constraints=probes.size_constraints,
        kind=request.model_request.kind,
        published_activation=network.published_activation,
        detector=network.detector,
    )
    if model.precision not in probes.outputs.tolerances:
        is_asked_for = request.model_request.precision != "auto"
        notes = [not_used_note(model.precision, "it cannot be checked")] if is_asked_for else []
        model = replace(model, precision="fp32", notes=(*model.notes, *notes))
    if target.device == "cuda" or request.model_request.for_torch:
        return _unconverted(replace(model, reason="the engine for CUDA"), network, probes, draft)
    return _for_cpu(model, request, network, probes, draft, threads)


def _for_cpu(
    model: PreparedModel,
    request: Conversion,
    network: Network,
    probes: Probes,
    draft: Path,
    threads: int,
) -> PreparedModel:
    # int8 is measured against the default precision, and recomputes its close calls in that.
    if wants_int8 := model.precision == "int8":
        by_default = replace(request.model_request, precision="auto", device="cpu")
        model = replace(model, precision=choose_target(by_default, Gpus()).precision)
    try:
        if request.crash:
            raise ValueError(f"converting it crashed ({request.crash})")
        graph = conversion.convert(network, model.size_constraints)
        arithmetic = count_arithmetic(graph)
        converted = _for_openvino(model, graph, network, probes, draft, threads)
    except Exception as error:
        raise_unless_models_fault(error)
        notes = [not_used_note("int8", "it needs OpenVINO")] if wants_int8 else []
        reason = f"OpenVINO cannot run this model: {brief(error)}"
        model = replace(model, reason=reason, notes=(*model.notes, *notes))
        return _unconverted(model, network, probes, draft)
    model = converted
    if request.may_try_onnx:
        model = choose_engine(model, network, arithmetic, probes.outputs, threads)
    if wants_int8:
        quantiser = Quantiser(model, network, graph, probes.outputs, threads)
        return quantiser.quantise(request.sample, request.may_try_onnx)
    if KINDS[model.kind].may_use_int8:
        return with_int8_saving(model, arithmetic, probes.outputs)
    return model


def _for_openvino(
    model: PreparedModel, graph: Any, network: Network, probes: Probes, draft: Path, threads: int
) -> PreparedModel:
    probes.outputs.save(draft)
    if model.precision == "fp32" and not (
        network.makes_pictures or model.preprocess_config.has_free_size
    ):
        with suppress(ValueError, RuntimeError):  # the plain graph may still do
            conversion.save(winograd.rewrite(graph), network, draft)
            probes.outputs.check(OpenVinoEngine(model, threads), model)
            return model
    conversion.save(graph, network, draft)
    # The conversion is judged in fp32, where a fault cannot pass for rounding.
    exact = replace(model, precision="fp32")
    probes.outputs.check(OpenVinoEngine(exact, threads), exact)
    # Where this machine lacks bf16, the model is for other nodes, which check it themselves.
    if model.precision == "bf16" and cpu_has_bf16():
        try:
            probes.outputs.check(OpenVinoEngine(model, threads), model)
        except Exception as error:
            raise_unless_models_fault(error)
            return replace(exact, notes=(*model.notes, not_used_note("bf16", brief(error))))
    return model


def _unconverted(
    model: PreparedModel, network: Network, probes: Probes, draft: Path
) -> PreparedModel:
    """Prepare the model for the engine of its own library."""
    for leftover in draft.iterdir():
        leftover.unlink()
    probes.outputs.save(draft)
    # Workers get their own copy: they need no internet, and the user's file may change.
    network.save(model.source, draft / ENGINES[network.engine].weights_file)
    model = replace(model, engine=network.engine)
    if network.engine != "torch":
        return replace(model, precision="fp32")
    from .torch_tuning import tune

    return tune(model, network, probes.outputs)


def _with_fingerprint(model: PreparedModel, key: str, draft: Path) -> PreparedModel:
    files = sorted({*draft.glob("*weights"), *draft.glob("*.bin")})
    again = repr(model.recomputation)
    facts = " ".join([key, model.engine, model.precision, again, *map(file_digest, files)])
    fingerprint = hashlib.sha256(facts.encode()).hexdigest()
    return replace(model, fingerprint=fingerprint, size_bytes=sum(f.stat().st_size for f in files))


def _class_vectors(request: Conversion, draft: Path) -> PreparedModel:
    """Embed a zero-shot model's prompts. The entry that holds them has no network."""
    from shoal.vision.loaders.text_tower import embed_classes

    source = request.model_request.source
    vectors = embed_classes(source, request.prompts)
    vectors.save(str(draft / CLASS_VECTORS_FILE))
    return PreparedModel(
        folder=os.fsencode(draft),
        source=source,
        fingerprint=file_digest(draft / CLASS_VECTORS_FILE),
        engine="torch",
        reason="",
        device="cpu",
        precision="fp32",
        preprocess_config=NO_PREPROCESSING,
        classes=len(request.prompts),
        gives_probabilities=False,
        size_bytes=vectors.weights.nbytes,
        fixed_batch=None,
        tuned=False,
        notes=(),
        kind="classify",
        published_activation=vectors.activation,
        is_zero_shot=True,
    )
