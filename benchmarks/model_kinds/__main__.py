"""Shoal against transformers' pipeline, a PyTorch loop, Ray Data, Daft and other peers.

PHOTOS, in the environment, names a folder of JPEGs. YOLO may name an ONNX file from Ultralytics.
Every time is that of a whole process, in a network namespace that has only loopback. Prints a
Markdown table, and exits with 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image

from shoal.vision.hardware import cpu_has_bf16, usable_cores
from shoal.vision.loaders.hub import download_matching

from .. import photo_sets
from ..measuring import (
    ISOLATED,
    Report,
    imitate_avx2,
    interleaved,
    peak_bytes,
    ratio,
    report_ratio,
    run,
)
from ..peers.contest import QUIET
from . import agreement, workload

SHOAL = Path(sys.executable).with_name("shoal")
CLASSES = "--classes", ",".join(workload.CLASSES)
# The model, the pipeline's task, Shoal's options, and how the results are compared.
MODELS = {
    "vit": ("google/vit-base-patch16-224", "image-classification", (), agreement.labels),
    "dinov2": ("facebook/dinov2-small", "image-feature-extraction", (), agreement.embeddings),
    "siglip": (
        "google/siglip-base-patch16-224",
        "zero-shot-image-classification",
        CLASSES,
        agreement.labels,
    ),
    "detr": ("facebook/detr-resnet-50", "object-detection", (), agreement.boxes),
}
PARTS = ["peers", *MODELS, "yolo", "function", "memory"]
FUNCTION = f"py:{workload.__file__}:measure"
ULTRALYTICS = "ultralytics==8.4.*"
RAY, DAFT = "ray[data]==2.61.*", "daft==0.7.*"
PEERS = {
    "PyTorch loop": "with_loop",
    "transformers' pipeline": "with_pipeline",
    "Ray Data": "with_ray_model",
    "Daft": "with_daft_model",
}
# The peers' batch size, and the most photos. A batch of DETR's is padded to its largest image,
# which only costs time, and the peers take over a second for each of its photos.
PEER_WORKLOADS = {"vit": (8, 200), "dinov2": (8, 200), "detr": (1, 60)}


class Bench:
    def __init__(self, folder, options):
        self.folder, self.options, self.report = folder, options, Report()
        self.photos = self._with_turned_photos(folder / "photos")

    def _with_turned_photos(self, folder):
        """Copy the photos. The first eight are also given each of the EXIF orientations."""
        folder.mkdir()
        for number, path in enumerate(photo_sets.originals(Path(os.environ["PHOTOS"]))):
            if number < 8:
                exif = Image.Exif()
                exif[0x112] = number + 1
                Image.open(path).convert("RGB").save(folder / path.name, exif=exif, quality=95)
            elif number < self.options.count:
                (folder / path.name).write_bytes(path.read_bytes())
        return folder

    def ours(self, model, *options, photos=None):
        output = "-o", self.folder / "ours.jsonl", "--fresh"
        return *ISOLATED, SHOAL, "run", model, photos or self.photos, *options, *output

    def theirs(self, program, *arguments, photos=None, packages=None, output="theirs"):
        settings = [f"PYTHONPATH={packages}:{Path.cwd()}"] if packages else []
        module = sys.executable, "-m", f"{__package__}.programs", program
        files = photos or self.photos, self.folder / f"{output}.json"
        return *ISOLATED, "env", *settings, *module, *files, *arguments

    def install(self, *packages):
        """Install a peer beside Shoal's environment, and not into it."""
        target = tempfile.mkdtemp(dir=self.folder)
        run([sys.executable, "-m", "pip", "install", "--target", target, *packages])
        return target

    def race(self, title, ours, peers, target, count=None):
        """The first peer is judged, and runs last, so that its results are the ones that stay."""
        run([*ours, "--limit", "1"])  # converts the model
        commands = {"Shoal": ours, **dict(reversed(peers.items()))}
        times = interleaved(commands, self.options.rounds)
        rate = (count or len(os.listdir(self.photos))) / min(times["Shoal"])
        for number, name in enumerate(peers):
            middle, low, high = ratio(times[name], times["Shoal"])
            measured = f"{middle:.2f}x ({low:.2f} to {high:.2f}); {rate:.1f} images/s"
            wanted = None if number else target
            self.report(f"{title}, against {name}", measured, wanted or "", middle >= (wanted or 0))

    def compare(self, title, how, is_exact, output="theirs"):
        theirs = json.loads((self.folder / f"{output}.json").read_text())
        rows = map(json.loads, (self.folder / "ours.jsonl").read_text().splitlines())
        pairs = [(row, theirs[row["path"]]) for row in rows]
        assert len(pairs) == len(theirs)
        for what, *rest in how(pairs, is_exact):
            self.report(
                f"{title} in {'fp32' if is_exact else 'the default precision'}: {what}", *rest
            )

    def compare_both(self, title, how, ours):
        self.compare(title, how, is_exact=False)
        if not self.options.only_avx2:
            run([*ours, "--precision", "fp32"])
            self.compare(title, how, is_exact=True)

    def transformers(self, part):
        model, task, options, how = MODELS[part]
        peers = {"the pipeline": self.theirs("with_pipeline", task, model, 1)}
        if part in ("vit", "dinov2"):  # the others do not gain by it
            peers["the pipeline in batches of 8"] = self.theirs("with_pipeline", task, model, 8)
        targets = (1.8, 4) if part == "detr" else (1.1, 3)
        self.race(model, self.ours(model, *options), peers, targets[cpu_has_bf16()])
        self.compare_both(model, how, self.ours(model, *options))

    def peers(self):
        """Classification, embeddings and detection against every peer, each with the same rows."""
        packages = self.install(RAY, DAFT)
        for part, (batch_size, count) in PEER_WORKLOADS.items():
            model, task, _, how = MODELS[part]
            photos = self.folder / f"photos-for-{part}"
            photos.mkdir()
            for path in sorted(self.photos.iterdir())[:count]:
                os.link(path, photos / path.name)
            run([*self.ours(model), "--limit", "1"])  # converts the model
            commands = {"Shoal": self.ours(model, photos=photos)}
            for name, program in PEERS.items():
                own = {"packages": packages} if name in ("Ray Data", "Daft") else {}
                commands[name] = self.theirs(
                    program, task, model, batch_size, photos=photos, output=name, **own
                )
            times = interleaved(commands, self.options.rounds)
            rate = len(os.listdir(photos)) / median(times["Shoal"])
            self.report(f"{model} with Shoal", f"{rate:.1f} images/s")
            for name in PEERS:
                report_ratio(self.report, f"{model}, against {name}", times[name], times["Shoal"])
                self.compare(f"{model} against {name}", how, is_exact=False, output=name)

    def yolo(self):
        packages = self.install("--no-deps", ULTRALYTICS)
        model = os.environ.get("YOLO") or self.folder / "yolo11n.onnx"
        if "YOLO" not in os.environ:
            run(self.theirs("export_yolo", model, packages=packages))
        peers = {"Ultralytics": self.theirs("with_ultralytics", model, packages=packages)}
        self.race("YOLO", self.ours(model), peers, None)
        self.compare_both("YOLO", partial(agreement.boxes, has_nms=True), self.ours(model))

    def function(self):
        packages, count = self.install(RAY), len(os.listdir(self.photos))
        many = photo_sets.make_counted(self.photos, self.folder / "many", 10 * count)
        for photos, total in ((self.photos, count), (many, 10 * count)):
            pool = {"multiprocessing.Pool": self.theirs("with_pool", photos=photos)}
            ray = {"Ray Data": self.theirs("with_ray", photos=photos, packages=packages)}
            title = f"A function of 20 ms on {total:,} photos"
            self.race(title, self.ours(FUNCTION, photos=photos), pool | ray, 0.9, total)

    def memory(self):
        count = len(os.listdir(self.photos))
        crops = photo_sets.make_crops(self.photos, self.folder / "crops")
        for model, few in [(MODELS["dinov2"][0], count // 2), (MODELS["detr"][0], count // 10)]:
            # The crops all differ in size, and each photo's five are spread over the list.
            paths = sorted(crops.iterdir(), key=lambda path: path.stem[-1])
            (self.folder / "list").write_text("".join(f"{path}\n" for path in paths))
            self._weigh(model, self.ours(model, photos=f"@{self.folder}/list"), few)
        self._weigh("A function", self.ours(FUNCTION, photos=crops), count // 2)

    def _weigh(self, title, command, few):
        run([*command, "--limit", "1"])
        small, large = (peak_bytes([*command, "--limit", count]) for count in (few, 10 * few))
        measured = f"{large / small - 1:+.1%}; {large / 1e6:,.0f} MB"
        self.report(
            f"{title}: memory at {10 * few:,} and {few} images",
            measured,
            "10%",
            large <= 1.1 * small,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--count", type=int, default=200, help="use at most this many photos")
    parser.add_argument("--only-avx2", action="store_true", help="imitate a CPU with only AVX2")
    options = parser.parse_args()
    for model, *_ in MODELS.values():
        download_matching(model, "main", ["*.json", "*.model", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= QUIET | {
            "HF_HUB_OFFLINE": "1",
            "YOLO_OFFLINE": "1",
            "YOLO_CONFIG_DIR": folder,
        }
        os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "YOLO_AUTOINSTALL": "0"}
        if options.only_avx2:
            imitate_avx2(Path(folder))
        print(f"{usable_cores()} cores, {'with' if cpu_has_bf16() else 'without'} bf16")
        bench = Bench(Path(folder), options)
        for part in options.only:
            if part in MODELS:
                bench.transformers(part)
            else:
                getattr(bench, part)()
    sys.exit(bench.report.missed)


if __name__ == "__main__":
    main()
