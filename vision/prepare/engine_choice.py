"""Timing ONNX Runtime against OpenVINO for a model in fp32, and keeping the faster.

Only matrix products can be faster there. In bf16, which ONNX Runtime lacks, OpenVINO always is.
"""

import shutil

from msgspec.structs import replace

from shoal.vision.engines import ENGINES, ONNX_GRAPH_FILE, EngineResources, open_engine
from shoal.vision.hardware import free_memory_bytes
from shoal.vision.loaders.network import Network
from shoal.vision.records import PreparedModel

from . import timing
from .arithmetic import Arithmetic
from .candidates import adopt, candidate_for, folder_of, raise_unless_models_fault
from .parity import ExpectedOutputs

# With fewer multiplications, a model takes less time than decoding a photo does.
LEAST_TIMED = 200_000_000
# A smaller lead may be noise, and should not change the engine from one conversion to the next.
LEAST_LEAD = 1.05
# How many copies of the weights are in memory while a model is exported and saved.
EXPORT_COPIES = 6
# With fewer multiplications, int8 gains less than its close calls cost.
LEAST_FOR_INT8 = 1_000_000_000
INT8_USUAL_SAVING = 0.35


def choose_engine(
    model: PreparedModel,
    network: Network,
    arithmetic: Arithmetic,
    outputs: ExpectedOutputs,
    threads: int,
) -> PreparedModel:
    """Return the model that is prepared for OpenVINO, or a faster one in its place."""
    is_worth_timing = arithmetic.is_like_transformer and arithmetic.total >= LEAST_TIMED
    size_bytes = sum(file.stat().st_size for file in folder_of(model).iterdir())
    has_room = EXPORT_COPIES * size_bytes < free_memory_bytes()
    has_room &= 2 * size_bytes < shutil.disk_usage(folder_of(model)).free
    if not (model.precision == "fp32" and is_worth_timing and has_room and may_export(model)):
        return model
    with candidate_for(model, engine="onnxruntime") as candidate:
        try:
            save_for_onnxruntime(network.to_onnx(), candidate)
            outputs.check(open_engine(candidate, EngineResources(threads)), candidate)
        except Exception as error:
            raise_unless_models_fault(error)
            return model
        own_s, other_s = timing.seconds_per_image([model, candidate], outputs.inputs[0])
        if own_s < LEAST_LEAD * other_s:
            return replace(model, reason=_reason(own_s, other_s, candidate))
        outputs.save(folder_of(candidate))
        return adopt(replace(candidate, reason=_reason(other_s, own_s, model)), model)


def may_export(model: PreparedModel) -> bool:
    """Whether `OnnxRuntimeEngine` takes such a model."""
    gives_rows = not (model.detector or model.size_constraints)
    return gives_rows and model.fixed_batch in (None, 1)


def save_for_onnxruntime(content: bytes, model: PreparedModel) -> None:
    from shoal.vision.engines.onnxruntime_import import save_optimised

    weights = ENGINES["onnxruntime"].weights_file
    save_optimised(content, model.path(ONNX_GRAPH_FILE), weights)
    (folder_of(model) / weights).touch()  # small tensors stay in the graph


def with_int8_saving(
    model: PreparedModel, arithmetic: Arithmetic, outputs: ExpectedOutputs
) -> PreparedModel:
    """Estimate what int8 would save, for the kinds of model on which it dependably gains."""
    if arithmetic.is_like_transformer:
        gains = model.precision == "fp32"
    else:
        gains = not model.source.embeddings
    if not (gains and arithmetic.total >= LEAST_FOR_INT8):
        return model
    (seconds,) = timing.seconds_per_image([model], outputs.inputs[0])
    return replace(model, int8_saving_s=INT8_USUAL_SAVING * seconds)


def _reason(own_s: float, other_s: float, other: PreparedModel) -> str:
    title = ENGINES[other.engine].title
    return (
        f"an image took {own_s * 1000:.0f} ms on one core, and {other_s * 1000:.0f} ms in {title}"
    )
