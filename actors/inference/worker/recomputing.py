"""The pipeline of a classifier in int8, which computes its close calls a second time."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any, BinaryIO

from shoal.actors.inference.formats import InferenceConfig
from shoal.vision.close_calls import margins_for_classes
from shoal.vision.engines import Engine
from shoal.vision.engines.batches import is_finite
from shoal.vision.engines.zero_shot import ClassVectors, load_embedding_errors
from shoal.vision.images.inputs import BadImage, error_result
from shoal.vision.images.preprocess import fitted_preview, open_for_model
from shoal.vision.kinds.base import BatchedKind
from shoal.vision.records import CLASS_VECTORS_FILE, EMBEDDING_ERRORS_FILE, Result

from .batched import BatchedPipeline, Computed, Preprocessed, Step, started_ahead


class RecomputingPipeline(BatchedPipeline):
    def __init__(
        self,
        kind: BatchedKind[Any, Any],
        config: InferenceConfig,
        engine: Engine,
        default_engine: Engine,
        threads: int,
    ) -> None:
        super().__init__(kind, config, engine, threads)
        model, self._default_engine = config.model, default_engine
        assert model.recomputation
        self._preview_margins = model.recomputation.preview_margins
        self._margins = model.recomputation.margins or margins_for_classes(
            load_embedding_errors(model.path(EMBEDDING_ERRORS_FILE)),
            ClassVectors.load(model.path(CLASS_VECTORS_FILE)).weights,
        )

    def warm_up(self) -> float:
        return super().warm_up() + self._warm_up(self._default_engine)

    def _preprocess(self, source: BinaryIO, digest: bytes) -> Preprocessed:
        # Previews are for phones' photos, which are small enough to have been read into memory.
        if not (self._preview_margins and isinstance(source, BytesIO)):
            return super()._preprocess(source, digest)
        config = self._kind.model.preprocess_config
        with open_for_model(source, config, self._decoding) as image:
            if (pixels := fitted_preview(image, config)) is not None:
                return Preprocessed({"pixels": pixels}, None, None, digest, source.getvalue())
            inputs, geometry = self._kind.preprocess(image, self._decoding.exact)
            return Preprocessed(inputs, geometry, image.assumed_bits, digest)

    def _computed(
        self, decoded: Iterator[Preprocessed | Result], kinds: Iterator[BatchedKind[Any, Any]]
    ) -> Iterator[list[Computed | Result]]:
        firsts = (one for step in super()._computed(decoded, kinds) for one in step)
        return started_ahead(map(self._start_again, firsts), self._default_engine.steps_ahead)

    def _start_again(self, first: Computed | Result) -> Step:
        if isinstance(first, Result) or not self._is_close_call(first):
            return lambda: [first]
        image, kind = first.image, first.kind
        if image.previewed:
            try:
                image = super()._preprocess(BytesIO(image.previewed), image.digest)
            except BadImage as error:
                failure = error_result(error)
                return lambda: [failure]
        pending = self._default_engine.start([image.inputs])
        return lambda: [Computed(image, kind, pending()[0], is_recomputed=True)]

    def _is_close_call(self, first: Computed) -> bool:
        margins = (first.image.previewed and self._preview_margins) or self._margins
        return not is_finite(first.outputs) or first.kind.is_close_call(first.outputs, margins)
