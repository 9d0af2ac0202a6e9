"""`shoal run` on a GPU, against a tuned DataLoader loop in half precision. It needs no network.

The model is ResNet50 with random weights, which takes as long as with trained ones. Without a GPU,
this is a short rehearsal on the CPU, which has no target.
"""

import json
import sys
import tempfile
from pathlib import Path

import timm
import torch

from shoal.vision.gpus import try_gpus_in_child
from shoal.vision.hardware import usable_cores
from tests.support.pictures import write_crops

from . import photo_sets
from .measuring import Report, interleaved, report_ratio, run, seconds

LOOP = sys.executable, Path(__file__).with_name("pytorch_loop.py")
# Shoal need not be installed; see the Makefile.
SHOAL = sys.executable, "-c", "from shoal.cli.main import main; main()"
PHOTOS_PER_CORE, REHEARSAL_PHOTOS, ROUNDS = 3000, 32, 2


def main(folder):
    has_gpu, cores = try_gpus_in_child().count > 0, usable_cores()
    count = min(PHOTOS_PER_CORE * cores, 50_000) if has_gpu else REHEARSAL_PHOTOS
    crops = write_crops(folder / "crops", 200)
    photos = photo_sets.make_counted(crops, folder / "photos", count)
    few = photo_sets.make_counted(crops, folder / "few", count // 4)
    torch.save(timm.create_model("resnet50").state_dict(), weights := folder / "weights.pt")

    def loop(inputs, batch_size, loaders):
        options = "--weights", weights, "--batch-size", batch_size, "--loaders", loaders, "--half"
        return [*LOOP, inputs, folder / "loop.csv", *options]

    sizes = (64, 256) if has_gpu else (4,)
    settings = [(size, loaders) for size in sizes for loaders in (max(1, cores - 1), cores)]
    best = min(settings, key=lambda setting: seconds(loop(few, *setting)))
    ours = [*SHOAL, "run", "timm:resnet50", photos, "--weights", weights, "--fresh", "--json"]
    ours += "-o", folder / "ours.csv", "--device", "cuda" if has_gpu else "cpu"
    summary = json.loads(run([*ours, "--limit", 1]))  # prepares the model
    times = interleaved({"loop": loop(photos, *best), "ours": ours}, ROUNDS)
    device = torch.cuda.get_device_name() if has_gpu else "No GPU, so only a rehearsal"
    print(f"{device}; {cores} cores, {count:,} photos, Shoal in {summary['precision']}\n")
    report, what = Report(), f"Against the loop, with batches of {best[0]} and {best[1]} loaders"
    report_ratio(report, what, times["loop"], times["ours"], 1.5 if has_gpu else None)
    return report.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="shoal-benchmark-") as temporary:
        sys.exit(main(Path(temporary)))
