"""The pipeline of a `BatchedKind`: decode ahead, run the engine on batches, and postprocess."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from msgspec.structs import replace

from shoal.actors.inference.api.source_check import SourceGone
from shoal.actors.inference.formats import InferenceConfig, InputPage
from shoal.actors.serving.messages import OnlineImage
from shoal.vision.engines import Engine, Tensors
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
    # The file's bytes, if `inputs` are from its preview.
    previewed: bytes | None = None


class Computed(NamedTuple):
    """An image that has been through an engine."""

    image: Preprocessed
    kind: BatchedKind[Any, Any]
    outputs: Tensors
    is_recomputed: bool = False

    def result(self) -> Result:
        image, own = self.image, self.kind.result_of(self.outputs, self.image.geometry)
        bits, is_recomputed = image.assumed_bits, self.is_recomputed
        return replace(own, assumed_bits=bits, digest=image.digest, is_recomputed=is_recomputed)


# Calling it waits for one step of an engine. An image that has failed is a `Result` already.
Step = Callable[[], list[Computed | Result]]


def started_ahead(steps: Iterator[Step], count: int) -> Iterator[list[Computed | Result]]:
    """Start `count` more steps before collecting one, which keeps a GPU or several threads busy."""
    started: deque[Step] = deque()
    try:
        for step in steps:
            started.append(step)
            if len(started) > count:
                yield started.popleft()()
    except SourceGone:  # the images that were read before that still get their rows
        yield from (step() for step in started)
        raise
    yield from (step() for step in started)


class BatchedPipeline:
    def __init__(
        self, kind: BatchedKind[Any, Any], config: InferenceConfig, engine: Engine, threads: int
    ) -> None:
        self._kind, self._decoding = kind, config.decoding
        self._engine, self._threads = engine, threads
        self._decoder = Decoder(self._preprocess, threads, config)

    def warm_up(self) -> float:
        """Run one step. Returns how long a step may take, beyond the time for one image."""
        return self._warm_up(self._engine)

    def _warm_up(self, engine: Engine) -> float:
        config, began = self._kind.model.preprocess_config, time.monotonic()
        engine.start([{"pixels": np.zeros((*config.size, len(config.mean)), np.uint8)}])()
        in_flight = engine.batch_size * (1 + engine.steps_ahead)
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
        for step in self._computed(decoded, kinds):
            yield [one if isinstance(one, Result) else one.result() for one in step]

    def _computed(
        self, decoded: Iterator[Preprocessed | Result], kinds: Iterator[BatchedKind[Any, Any]]
    ) -> Iterator[list[Computed | Result]]:
        def start(items: list[Preprocessed | Result]) -> Step:
            batch = [one.inputs for one in items if not isinstance(one, Result)]
            pending = self._engine.start(batch) if batch else list

            def collect() -> list[Computed | Result]:
                outputs = iter(pending())
                return [
                    one if isinstance(one, Result) else Computed(one, kind, next(outputs))
                    for one, kind in zip(items, kinds, strict=False)
                ]

            return collect

        batches = iter(lambda: list(islice(decoded, self._engine.batch_size)), [])
        return started_ahead(map(start, batches), self._engine.steps_ahead)
