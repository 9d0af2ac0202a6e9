"""Timing engines against each other on one core."""

import math
import time
from collections.abc import Sequence

from shoal.vision.engines import Engine, EngineResources, Tensors, open_engine
from shoal.vision.records import PreparedModel

LEAST_ROUNDS, MOST_ROUNDS = 3, 20
ENOUGH_S = 1.0


def seconds_per_image(models: Sequence[PreparedModel], image: Tensors) -> list[float]:
    """Return each model's shortest time. It is CPU time, which a busy machine changes little."""
    engines: list[Engine] = [open_engine(model, EngineResources(1)) for model in models]
    shortest, began = [math.inf] * len(engines), time.process_time()
    for number in range(MOST_ROUNDS):
        if number >= LEAST_ROUNDS and time.process_time() - began > ENOUGH_S:
            break
        for index, engine in enumerate(engines):
            start = time.process_time()
            engine.start([image] * engine.batch_size)()
            shortest[index] = min(
                shortest[index], (time.process_time() - start) / engine.batch_size
            )
    return shortest
