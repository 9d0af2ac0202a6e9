"""The ceiling: Shoal's decoding and engine in one process a core, with no bus, log or store.

Usage: bare_engine.py MODEL_FOLDER PHOTOS OUTPUT_FOLDER
With MODEL_FOLDER alone, it prints the seconds that each photo named on its input takes.
"""

import io
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import msgspec

from shoal.vision.engines import EngineResources, open_engine
from shoal.vision.hardware import child_environment, usable_cores
from shoal.vision.kinds.classify import Classify, ClassifyParams
from shoal.vision.prepare.cache import MANIFEST_FILE, Manifest
from shoal.vision.records import DecodeConfig


class Bare:
    def __init__(self, model_folder):
        from shoal.vision.images.preprocess import load_pixels

        text = Path(model_folder, MANIFEST_FILE).read_bytes()
        model = msgspec.json.decode(text, type=Manifest).model
        model = msgspec.structs.replace(model, folder=os.fsencode(model_folder))
        self._engine = open_engine(model, EngineResources(threads=1))
        self._kind = Classify(ClassifyParams(), model)
        self._load = partial(
            load_pixels, preprocess_config=model.preprocess_config, decoding=DecodeConfig()
        )

    def classify(self, source):
        (outputs,) = self._engine.start([{"pixels": self._load(source)}])()
        return self._kind.postprocess(outputs, None)


def work(model_folder, photos, output, number, count):
    bare = Bare(model_folder)
    with Path(output, f"bare-{number}.txt").open("w") as file:
        for path in sorted(Path(photos).iterdir())[int(number) :: int(count)]:
            print(path, bare.classify(os.fsencode(path)), file=file)


def time_each(model_folder):
    bare = Bare(model_folder)
    for line in sys.stdin:
        content, began = Path(line.rstrip("\n")).read_bytes(), time.perf_counter()
        bare.classify(io.BytesIO(content))
        print(time.perf_counter() - began, flush=True)


def main():
    count, environment = usable_cores(), os.environ | child_environment(1)
    workers = [
        subprocess.Popen([sys.executable, *sys.argv, str(number), str(count)], env=environment)
        for number in range(count)
    ]
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    arguments = sys.argv[1:]
    main() if len(arguments) == 3 else (work if arguments[1:] else time_each)(*arguments)
