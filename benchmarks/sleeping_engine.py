"""Planted in workers as `sitecustomize`: each image takes 10 ms, and no CPU time."""

import sys
import time

IMAGE_S = 0.01


class Sleeping:
    def run(self, page):
        ranking = msgspec.msgpack.encode(Ranking((1, 2, 3, 4, 5), (0.5, 0.2, 0.1, 0.1, 0.1)))
        began = time.monotonic()
        for number in range(1, len(page.files) + 1):
            # From the start, so that waking late is not counted as the engine's time.
            time.sleep(max(0, began + number * IMAGE_S - time.monotonic()))
            yield [Result(None, ranking)]


if sys.orig_argv[-1].startswith("worker-"):
    import msgspec

    from shoal.actors.inference.worker import actor
    from shoal.vision.kinds.classify import Ranking
    from shoal.vision.records import Result

    actor.open_pipeline = lambda *_: (Sleeping(), 1.0)
