"""The job's images on which int8 is calibrated, and what they show of a quantised model."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shoal.bus import Refused
from shoal.vision.close_calls import as_logits, has_close_rival, measure_margins
from shoal.vision.engines import Engine, Tensors
from shoal.vision.images.inputs import BadImage
from shoal.vision.images.preprocess import decode_and_fit, fitted_preview, open_for_model
from shoal.vision.kinds import KINDS
from shoal.vision.kinds.classify import Classify, ClassifyParams
from shoal.vision.records import CalibrationReport, DecodeConfig, Margins, PreparedModel

from .generated_images import generate_images
from .parity import TOLERANCES, ParityError, run_engine

CALIBRATION_IMAGES = 128
LEAST_CHECKED_IMAGES = 6
# With fewer in the sample, their error is not known well enough, and no preview is used.
LEAST_PREVIEWS = 8
# An embedding is never recomputed, so on the mean it must be this near to the default's.
LEAST_COSINE = 0.99


class CalibrationSample(NamedTuple):
    """The images from which int8 is calibrated and tested."""

    locations: Sequence[bytes] = ()
    decoding: DecodeConfig = DecodeConfig()


class SampleImage(NamedTuple):
    inputs: Tensors
    decode_s: float = 0.0
    preview: Tensors | None = None
    preview_s: float = 0.0


class Measurement(NamedTuple):
    """How a quantised model did on the sample."""

    report: CalibrationReport
    margins: Margins | None = None
    preview_margins: Margins | None = None
    # For each image of the sample: whether it would be recomputed.
    close_calls: Sequence[bool] = ()
    # A row for each image: how far its unit embedding moved.
    embedding_errors: np.ndarray | None = None


class DecodedSample:
    """The sample's pixels, and the default precision's outputs for them."""

    def __init__(
        self, sample: CalibrationSample, model: PreparedModel, engine: Engine, threads: int
    ) -> None:
        self._model, self._decoding = model, sample.decoding
        with ThreadPoolExecutor(threads) as pool:
            self.images = list(filter(None, pool.map(self._decode, sample.locations)))
        if not self.images:
            count = len(sample.locations)
            raise Refused(f"int8 needs images to calibrate on, but none of {count} is readable")
        if sum(image.preview is not None for image in self.images) < LEAST_PREVIEWS:
            self.images = [SampleImage(image.inputs, image.decode_s) for image in self.images]
        count = min(CALIBRATION_IMAGES, max(1, 2 * len(self.images) // 3))
        # The ranges are set from these. The others test the result.
        self.for_ranges = [image.inputs for image in self.images[:count]]
        # Generated images fall outside the calibrated ranges. They only fill up a sample that is
        # too small to show how the outputs vary from image to image.
        config, missing = model.preprocess_config, LEAST_CHECKED_IMAGES - len(self.images)
        fillers = generate_images(config.size, len(config.mean))[: max(0, missing)]
        self._inputs = [*(image.inputs for image in self.images), *({"pixels": f} for f in fillers)]
        self._expected = run_engine(engine, self._inputs)

    def measure(self, engine: Engine, model: PreparedModel) -> Measurement:
        """Compare a quantised model with the default. Raises `ParityError` if it is too far off."""
        got = run_engine(engine, self._inputs)
        error = KINDS[model.kind].output_error(got, self._expected, model)
        if not error <= TOLERANCES["int8"]:
            raise ParityError(f"its outputs are {error:.1%} off the default precision's")
        found = Measurement(CalibrationReport(len(self.for_ranges), 0, 0, error))
        got = got[: len(self.images)]
        if "features" in got[0]:
            found = self._with_embeddings(found, got)
        is_classifier = model.kind == Classify.name and model.classes
        return self._with_classes(found, got, engine) if is_classifier else found

    def _decode(self, location: bytes) -> SampleImage | None:
        model, began = self._model, time.thread_time()
        try:
            with open_for_model(location, model.preprocess_config, self._decoding) as image:
                # An embedding from a preview would never be corrected.
                may_preview = model.classes > 1 and not model.source.embeddings
                preview = fitted_preview(image, model.preprocess_config) if may_preview else None
                previewed = time.thread_time()
                inputs = {"pixels": decode_and_fit(image, model.preprocess_config, exact=False)}
        except BadImage:  # it gets its error row later
            return None
        if preview is None:
            return SampleImage(inputs, time.thread_time() - began)
        return SampleImage(
            inputs, time.thread_time() - previewed, {"pixels": preview}, previewed - began
        )

    def _with_embeddings(self, found: Measurement, got: list[Tensors]) -> Measurement:
        ours, theirs = (_unit_embeddings(one) for one in (got, self._expected[: len(got)]))
        cosine = float(1 - np.square(ours - theirs).sum(axis=1).mean() / 2)
        if not cosine >= LEAST_COSINE:
            raise ParityError(f"its embeddings have a cosine of only {cosine:.3f} to the default's")
        return found._replace(
            report=replace(found.report, cosine=cosine), embedding_errors=ours - theirs
        )

    def _with_classes(self, found: Measurement, got: list[Tensors], engine: Engine) -> Measurement:
        expected, preview_margins = self._expected[: len(got)], None
        margins = measure_margins(self._logits(got), self._logits(expected))
        close_calls = [has_close_rival(row, margins) for row in self._logits(got)]
        if previews := {i: one.preview for i, one in enumerate(self.images) if one.preview}:
            outputs = run_engine(engine, list(previews.values()))
            logits = self._logits(outputs)
            preview_margins = measure_margins(logits, self._logits(expected)[list(previews)])
            for index, one, row in zip(previews, outputs, logits, strict=True):
                got[index], close_calls[index] = one, has_close_rival(row, preview_margins)
        kind = Classify(ClassifyParams(top_k=1), self._model)
        agreed, score_errors = [], []
        for ours, theirs, is_close in zip(got, expected, close_calls, strict=True):
            first, default = kind.postprocess(ours, None), kind.postprocess(theirs, None)
            agreed.append(is_close or first.classes == default.classes)
            score_errors += [] if is_close else [abs(first.scores[0] - default.scores[0])]
        tested = agreed[len(self.for_ranges) :]
        report = replace(
            found.report,
            tested=len(tested),
            agreed=sum(tested),
            recomputed_share=sum(close_calls) / len(got),
            mean_score_error=float(np.mean(score_errors or 0)),
            max_score_error=max(score_errors, default=0.0),
        )
        return Measurement(report, margins, preview_margins, close_calls, found.embedding_errors)

    def _logits(self, outputs: Sequence[Tensors]) -> np.ndarray:
        return as_logits(np.stack([one["output"] for one in outputs]), self._model)


def _unit_embeddings(outputs: Sequence[Tensors]) -> np.ndarray:
    rows = np.stack([one["features"] for one in outputs])
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    units: np.ndarray = rows / np.maximum(lengths, np.finfo(np.float32).tiny)
    return units
