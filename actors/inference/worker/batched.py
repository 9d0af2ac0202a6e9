"""The pipeline of a `BatchedKind`: decode ahead, run the engine on batches, and postprocess."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from msgspec.structs import replace

from shoal.actors.inference.formats import InferenceConfig, InputPage
from shoal.actors.serving.messages import OnlineImage
from shoal.vision.engines import Engine, Pending, Tensors
from shoal.vision.images.preprocess import open_for_model
from shoal.vision.kinds.base import BatchedKind
from shoal.vision.records import Result

from .decoding import SLOW_DECODE_S, Decoder

# A worker may be silent for this many times its warm-up step, beyond the time for one image.
TIMEOUT_STEPS = 10


class Preprocessed(NamedTuple):
    inputs: Tensors
    geometry: Any
    assumed_bits: int | None
    digest: bytes


class BatchedPipeline:
    def __init__(
        self, kind: BatchedKind[Any, Any], config: InferenceConfig, engine: Engine, threads: int
    ) -> None:
        self._kind, self._decoding = kind, config.decoding
        self._engine, self._threads = engine, threads
        self._decoder = Decoder(self._preprocess, threads, config)

    def warm_up(self) -> float:
        """Run one step. Returns how long a step may take, beyond the time for one image."""
        preprocess_config = self._kind.model.preprocess_config
        began = time.monotonic()
        self._engine.start(
            [{"pixels": np.zeros((*preprocess_config.size, len(preprocess_config.mean)), np.uint8)}]
        )()
        in_flight = self._engine.batch_size * (1 + self._engine.steps_ahead)
        decoding_s = (in_flight - 1) / self._threads * SLOW_DECODE_S
        return TIMEOUT_STEPS * (time.monotonic() - began) + decoding_s

    def run(self, page: InputPage) -> Iterator[list[Result]]:
        decoded = self._decoder.files(page, 2 * self._engine.batch_size)
        return self._steps(decoded, repeat(self._kind))

    def compute_requests(self, images: Sequence[OnlineImage]) -> Iterator[list[Result]]:
        decoded = self._decoder.contents([image.content for image in images])
        kinds = (self._kind.from_packed(image.params, self._kind.model) for image in images)
        return self._steps(decoded, kinds)

    def _preprocess(self, source: BinaryIO, digest: bytes) -> Preprocessed:
        with open_for_model(source, self._kind.model.preprocess_config, self._decoding) as image:
            inputs, geometry = self._kind.preprocess(image, self._decoding.exact)
            return Preprocessed(inputs, geometry, image.assumed_bits, digest)

    def _steps(
        self, decoded: Iterator[Preprocessed | Result], kinds: Iterator[BatchedKind[Any, Any]]
    ) -> Iterator[list[Result]]:
        """Start the next step before collecting the last, which keeps a GPU busy."""

        def collect(items: list[Preprocessed | Result], pending: Pending | None) -> list[Result]:
            outputs, results = iter(pending() if pending else ()), []
            for preprocessed, kind in zip(items, kinds, strict=False):
                if isinstance(preprocessed, Result):
                    results.append(preprocessed)
                else:
                    result = kind.result_of(next(outputs), preprocessed.geometry)
                    bits, digest = preprocessed.assumed_bits, preprocessed.digest
                    results.append(replace(result, assumed_bits=bits, digest=digest))
            return results

        steps: deque[tuple[list[Preprocessed | Result], Pending | None]] = deque()
        while items := list(islice(decoded, self._engine.batch_size)):
            batch = [other.inputs for other in items if not isinstance(other, Result)]
            steps.append((items, self._engine.start(batch) if batch else None))
            if len(steps) > self._engine.steps_ahead:
                yield collect(*steps.popleft())
        while steps:
            yield collect(*steps.popleft())
