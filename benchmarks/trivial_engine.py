"""Planted in workers as `sitecustomize`: they answer without reading a file or running a model."""

import sys


class Trivial:
    def run(self, page):
        yield [Answer(None, (1, 2, 3, 4, 5), (0.5, 0.2, 0.1, 0.1, 0.1))] * len(page.files)


if sys.orig_argv[-1].startswith("worker-"):
    from shoal.actors.inference import worker
    from shoal.actors.inference.blobs import Answer

    worker.open_runner = lambda *_: (Trivial(), 1.0)
