"""The pipeline of a detector with `--then`: find the boxes, then classify what is in each."""

import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace
from PIL import Image

from shoal.actors.inference.formats import InferenceConfig, InputFile
from shoal.bus.batched import batched
from shoal.vision.engines import Engine, Tensors
from shoal.vision.engines.batches import require_finite
from shoal.vision.images.preprocess import fit
from shoal.vision.kinds.detect import Detect, FoundBox, FoundBoxes
from shoal.vision.records import Result

from .batched import TIMEOUT_STEPS
from .whole_images import Decoded, WholeImagePipeline

# The timeout allows each of an image's `max_detections` boxes this many times the warm-up's box.
BOX_TIMEOUT_STEPS = 2


class BoxPipeline(WholeImagePipeline[Detect]):
    def __init__(
        self, kind: Detect, config: InferenceConfig, engine: Engine, then: Engine, threads: int
    ) -> None:
        super().__init__(kind, config, threads)
        self._engine, self._then = engine, then

    def warm_up(self) -> float:
        """Run both models. Returns how long an image may take, beyond the time for one image."""
        assert self._kind.model.detector
        blank, began = Image.new("RGB", (320, 240)), time.monotonic()
        self._detect(self._kind, blank)
        detected = time.monotonic()
        self._classify(self._kind, blank, [FoundBox(0, 0, (0, 0, *blank.size))])
        box_steps = BOX_TIMEOUT_STEPS * self._kind.model.detector.max_detections
        return TIMEOUT_STEPS * (detected - began) + box_steps * (time.monotonic() - detected)

    def _compute(self, kind: Detect, decoded: Decoded, file: InputFile | None) -> Result:
        found = self._detect(kind, decoded.picture)
        classified = list[FoundBox]()
        for boxes in batched(found.boxes, self._then.batch_size):
            classified += self._classify(kind, decoded.picture, boxes)
        return Result(None, msgspec.msgpack.encode(replace(found, boxes=tuple(classified))))

    def _detect(self, kind: Detect, picture: Image.Image) -> FoundBoxes:
        inputs, geometry = kind.inputs_for(picture, picture.size, self._config.decoding.exact)
        return kind.postprocess(require_finite(self._engine.start([inputs])()[0]), geometry)

    def _classify(
        self, kind: Detect, picture: Image.Image, boxes: Sequence[FoundBox]
    ) -> list[FoundBox]:
        classifier, exact = kind.then(), self._config.decoding.exact
        assert classifier
        config = classifier.model.preprocess_config
        crops: list[Tensors] = [
            {"pixels": fit(picture.crop(box.pixels()), config, exact)} for box in boxes
        ]
        return [
            replace(box, ranking=classifier.postprocess(require_finite(outputs), None))
            for box, outputs in zip(boxes, self._then.start(crops)(), strict=True)
        ]
