"""Making a model's int8 form, and using it only if it is right enough and faster.

A convolutional network goes to `static_int8.py`, for OpenVINO, and a transformer to
`dynamic_int8.py`, for ONNX Runtime. For a mix of the two, both are timed.
"""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from msgspec.structs import replace

from shoal.vision.engines import EngineResources, Tensors, open_engine
from shoal.vision.engines.batches import normalise, stack_pixels
from shoal.vision.engines.zero_shot import save_embedding_errors
from shoal.vision.loaders.network import Network, brief
from shoal.vision.records import DEFAULT_PREFIX, EMBEDDING_ERRORS_FILE, PreparedModel, Recomputation

from . import conversion, timing, winograd
from .arithmetic import count_arithmetic
from .calibration import CalibrationSample, DecodedSample, Measurement
from .candidates import adopt, candidate_for, folder_of, raise_unless_models_fault
from .engine_choice import may_export, save_for_onnxruntime
from .parity import TOLERANCES, ExpectedOutputs
from .static_int8 import quantise_layers
from .target import not_used_note

# A node's error in int8 may be this many times the error where the model was quantised.
NODE_INT8_MARGIN = 1.5
# A smaller gain may be noise, and is not worth less exact scores.
LEAST_SPEEDUP = 1.05
# Only the sizes of a transformer's channels are taken from the sample, and a few images show those.
SMOOTHING_IMAGES = 16


class Quantiser:
    def __init__(
        self,
        default: PreparedModel,
        network: Network,
        graph: Any,
        outputs: ExpectedOutputs,
        threads: int,
    ) -> None:
        """`default` is the model in its default precision, and `graph` is its OpenVINO graph."""
        self._default, self._network, self._graph = default, network, graph
        self._outputs, self._threads = outputs, threads

    def quantise(self, sample: CalibrationSample, may_try_onnx: bool) -> PreparedModel:
        """Return the int8 model, or else the default one with a note that says why."""
        default, resources = self._default, EngineResources(self._threads)
        decoded = DecodedSample(sample, default, open_engine(default, resources), self._threads)
        passed: list[tuple[float, PreparedModel, Measurement]] = []
        obstacle = "this model cannot be converted for ONNX Runtime"
        with ExitStack() as removing:
            for engine, save in self._methods(may_try_onnx).items():
                changes = {"engine": engine, "precision": "int8", "int8_saving_s": 0.0}
                model = removing.enter_context(candidate_for(default, **changes))
                try:
                    save(model, decoded.for_ranges)
                    found = decoded.measure(open_engine(model, resources), model)
                    passed.append((speedup(default, model, decoded, found), model, found))
                except Exception as error:
                    raise_unless_models_fault(error)
                    obstacle = brief(error)
            if passed:
                gain, model, found = max(passed, key=lambda one: one[0])
                if gain >= LEAST_SPEEDUP:
                    return self._finish(model, found, gain)
                obstacle = (
                    f"on this CPU and these images it has {gain:.2f} times the default's speed"
                )
        return replace(default, notes=(*default.notes, not_used_note("int8", obstacle)))

    def _methods(
        self, may_try_onnx: bool
    ) -> dict[str, Callable[[PreparedModel, list[Tensors]], None]]:
        arithmetic, methods = count_arithmetic(self._graph), {}
        if arithmetic.is_convolutional:
            methods["openvino"] = self._save_with_fixed_ranges
        if may_try_onnx and arithmetic.is_like_transformer and may_export(self._default):
            methods["onnxruntime"] = self._save_with_dynamic_ranges
        return dict(methods)

    def _save_with_fixed_ranges(self, model: PreparedModel, images: list[Tensors]) -> None:
        size, config = model.fixed_batch or 1, model.preprocess_config
        starts = range(0, len(images), size)
        batches = [normalise(stack_pixels(images[at : at + size], size), config) for at in starts]
        graph = quantise_layers(self._graph, batches)
        if self._default.precision == "fp32":
            with suppress(ValueError, RuntimeError):  # for the layers that are not quantised
                graph = winograd.rewrite(graph)
        conversion.save(graph, self._network, folder_of(model))

    def _save_with_dynamic_ranges(self, model: PreparedModel, images: list[Tensors]) -> None:
        from .dynamic_int8 import quantise_products

        config = model.preprocess_config
        batches = [normalise(stack_pixels([one], 1), config) for one in images[:SMOOTHING_IMAGES]]
        content = quantise_products(self._network.to_onnx(), batches, self._threads)
        save_for_onnxruntime(content, model)

    def _finish(self, model: PreparedModel, found: Measurement, gain: float) -> PreparedModel:
        # The user's photos do not stay with the model, so other nodes have only the generated
        # images. They must do about as well on those as this machine, which passed on the photos.
        error = self._outputs.error(open_engine(model, EngineResources(self._threads)), model)
        tolerances = dict(TOLERANCES)
        tolerances["int8"] = max(TOLERANCES["int8"], NODE_INT8_MARGIN * error)
        dataclasses.replace(self._outputs, tolerances=tolerances).save(folder_of(model))
        default, has_text_tower = self._default, model.source.task == "zero-shot"
        reason = f"{gain:.1f} times as fast as {default.precision} on a sample"
        model = replace(model, reason=reason, calibration=replace(found.report, speedup=gain))
        if not (found.margins or has_text_tower):
            return adopt(model, default)
        if has_text_tower:
            assert found.embedding_errors is not None
            save_embedding_errors(model.path(EMBEDDING_ERRORS_FILE), found.embedding_errors)
        again = Recomputation(
            default.engine, default.precision, found.margins, found.preview_margins
        )
        return adopt(replace(model, recomputation=again), default, DEFAULT_PREFIX)


def speedup(
    default: PreparedModel, model: PreparedModel, sample: DecodedSample, found: Measurement
) -> float:
    """How many times faster int8 gets through the sample, with its decoding and its close calls."""
    default_s, int8_s = timing.seconds_per_image([default, model], sample.for_ranges[0])
    close_calls = found.close_calls or [False] * len(sample.images)
    before_s = after_s = 0.0
    for image, is_close in zip(sample.images, close_calls, strict=True):
        before_s += image.decode_s + default_s
        after_s += image.preview_s + int8_s + (default_s if is_close else 0)
        after_s += image.decode_s if is_close or not image.preview else 0
    return before_s / after_s
