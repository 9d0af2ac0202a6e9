"""The ceiling: Shoal's decoding and engine in one process a core, with no bus, log or store.

Usage: bare_engine.py MODEL_FOLDER PHOTOS OUTPUT_FOLDER
"""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from shoal.actors.inference.models.cache import MANIFEST_FILE, Manifest
from shoal.actors.inference.resources import child_environment, usable_cores


def work(model_folder, photos, output, number, count):
    from shoal.actors.inference.classifier import rank
    from shoal.actors.inference.engines import open_engine
    from shoal.actors.inference.messages import DEFAULT_MAX_PIXELS
    from shoal.actors.inference.preprocess import load_pixels

    text = Path(model_folder, MANIFEST_FILE).read_bytes()
    model = msgspec.json.decode(text, type=Manifest).model
    model = msgspec.structs.replace(model, folder=os.fsencode(model_folder))
    engine = open_engine(model, threads=1, gpu=0, batch_size=None)
    with Path(output, f"bare-{number}.txt").open("w") as file:
        for path in sorted(Path(photos).iterdir())[int(number) :: int(count)]:
            pixels = load_pixels(os.fsencode(path), model.recipe, DEFAULT_MAX_PIXELS, exact=False)
            print(path, rank(engine.start([pixels])(), model, 5), file=file)


def main():
    count, environment = usable_cores(), os.environ | child_environment(1)
    workers = [
        subprocess.Popen([sys.executable, *sys.argv, str(number), str(count)], env=environment)
        for number in range(count)
    ]
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    work(*sys.argv[1:]) if len(sys.argv) > 4 else main()
