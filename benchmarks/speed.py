"""int8, small models and phones' photos: `shoal run` against its peers and an earlier commit.

PHOTOS, in the environment, names a folder of about 200 JPEGs. Prints a Markdown table, and exits
with 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import numpy as np

from shoal.vision.hardware import cpu_has_bf16, usable_cores
from shoal.vision.loaders.hub import download_matching
from tests.support import always_int8

from . import photo_sets
from .measuring import Report, imitate_avx2, interleaved, report_ratio, run
from .one_machine import LOOP, SHOAL

RELEASE = "7455c3f"
MOBILENET = "mobilenetv3_large_100.ra_in1k"
VIT = "google/vit-base-patch16-224"
ENCODERS = "facebook/dinov2-small", "google/siglip-base-patch16-224"
TRANSFORMER_PHOTOS, HEIC_PHOTOS = 300, 200
PARTS = "resnet50", "mobilenet", "vit", "encoders", "jpeg", "heic"


class SpeedBench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.report = folder, rounds, Report()
        self.originals = photo_sets.from_environment()

    def photos(self, name, make, *sources):
        return (
            path if (path := self.folder / name).exists() else make(sources[0], path, *sources[1:])
        )

    @property
    def crops(self):
        return self.photos("crops", photo_sets.make_crops, self.originals)

    @property
    def hard(self):
        return self.photos("hard", photo_sets.make_hard, self.originals)

    @property
    def large(self):
        return self.photos("large", photo_sets.make_large, self.originals)

    def some(self, photos):
        """Photos of as many different originals as there are."""
        if not (folder := self.folder / f"some-{photos.name}").exists():
            folder.mkdir()
            paths = sorted(photos.iterdir(), key=lambda path: (path.stem[-1], path.name))
            for path in paths[:TRANSFORMER_PHOTOS]:
                os.link(path, folder / path.name)
        return folder

    def ours(self, model, photos, precision, *options):
        """Run it once, so that the model is prepared, and return the command."""
        output = "-o", self.folder / f"{precision}.jsonl", "--fresh", "--precision", precision
        command = [SHOAL, "run", model, photos, *output, *options, "--json"]
        self.summary = json.loads(run(command))
        return command

    def rows(self, precision):
        return map(json.loads, (self.folder / f"{precision}.jsonl").read_text().splitlines())

    def int8(self, what, model, photos, least_agreement, *options):
        """Compare int8's rows with the default's. Returns the two commands."""
        commands = {one: self.ours(model, photos, one, *options) for one in ("auto", "int8")}
        pairs = list(zip(self.rows("auto"), self.rows("int8"), strict=True))
        used = f"in {self.summary['engine']}, {self.summary['precision']}"
        if "embedding" in pairs[0][0]:
            vectors = np.array([[row["embedding"] for row in pair] for pair in pairs])
            vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
            share = (vectors[:, 0] * vectors[:, 1]).sum(axis=1).mean()
            measured = f"a mean cosine of {share:.4f}, {used}"
        else:
            share = np.mean([one["class_index"] == other["class_index"] for one, other in pairs])
            errors = [abs(one["score"] - other["score"]) for one, other in pairs]
            measured = (
                f"{share:.1%}, {used}; {self.summary['recomputed'] / len(pairs):.1%} recomputed; "
                f"top score off by {np.mean(errors):.3f}, and by {np.quantile(errors, 0.99):.2f} "
                "at the 99th percentile"
            )
        self.report(
            f"{what}: `int8` and the default", measured, least_agreement, share >= least_agreement
        )
        return commands

    def always_int8(self):
        """With many close calls int8 is no faster, and is not used unless it is forced."""
        (site := self.folder / "site").mkdir(exist_ok=True)
        shutil.copy(always_int8.__file__, site / "sitecustomize.py")
        return patch.dict(os.environ, PYTHONPATH=str(site))

    def race(self, what, peer, commands, targets):
        times = interleaved({"peer": peer, **commands}, self.rounds)
        for name in commands:
            report_ratio(
                self.report, f"{what}: `{name}`", times["peer"], times[name], targets.get(name)
            )

    def loop(self, model):
        size, loaders = run([*LOOP, self.crops, "--model", model]).split()
        options = "--model", model, "--batch-size", size, "--loaders", loaders
        return [*LOOP, self.crops, self.folder / "loop.csv", *options]

    def pipeline(self, task, model, photos):
        program = sys.executable, "-m", "benchmarks.model_kinds.programs"
        arguments = (task, model, 1) if task else (model,)
        name = "with_pipeline" if task else "with_image_tower"
        return [*program, name, photos, self.folder / "theirs.json", *arguments]

    @cached_property
    def release_folder(self):
        (source := self.folder / "release/shoal").mkdir(parents=True, exist_ok=True)
        run(["git", "archive", "-o", self.folder / "release.tar", RELEASE])
        run(["tar", "-xf", self.folder / "release.tar", "-C", source])
        return source.parent

    def released(self, photos):
        output = "-o", self.folder / "released.jsonl"  # it keeps no rows for the next run
        command = [
            "env",
            f"PYTHONPATH={self.release_folder}",
            SHOAL,
            "run",
            "resnet50",
            photos,
            *output,
        ]
        run([*command, "--limit", 1])
        return command

    def resnet50(self):
        with self.always_int8():
            self.int8("ResNet50, hard photos", "resnet50", self.hard, 0.995)
        commands = self.int8("ResNet50", "resnet50", self.crops, 0.995)
        targets = {"int8": 5.5 if cpu_has_bf16() else 2.6}
        self.race("ResNet50, against the loop", self.loop("resnet50.a1_in1k"), commands, targets)

    def mobilenet(self):
        commands = {"auto": self.ours(f"timm:{MOBILENET}", self.crops, "auto")}
        targets = {} if cpu_has_bf16() else {"auto": 3.3}
        self.race("MobileNetV3, against the loop", self.loop(MOBILENET), commands, targets)

    def vit(self):
        with self.always_int8():
            self.int8("ViT-B, hard photos", VIT, self.some(self.hard), 0.99)
        commands = self.int8("ViT-B", VIT, photos := self.some(self.crops), 0.99)
        peer = self.pipeline("image-classification", VIT, photos)
        self.race(
            "ViT-B, against the pipeline", peer, commands, {"int8": 4 if cpu_has_bf16() else 2}
        )

    def encoders(self):
        for model, task in zip(ENCODERS, ("image-feature-extraction", None), strict=True):
            commands = self.int8(
                model, model, photos := self.some(self.crops), 0.99, "--kind", "embed"
            )
            targets = {} if cpu_has_bf16() else {"int8": 1.7}
            self.race(
                f"{model}, against transformers",
                self.pipeline(task, model, photos),
                commands,
                targets,
            )

    def jpeg(self):
        photos = self.photos("many-large", photo_sets.make_counted, self.large, 600)
        commands = {"auto": self.ours("resnet50", photos, "auto")}
        self.race(f"12 MP JPEG, against {RELEASE}", self.released(photos), commands, {"auto": 1.15})

    def heic(self):
        photos = self.photos("heic", photo_sets.make_heic, self.large, HEIC_PHOTOS)
        commands, targets = (
            self.int8("12 MP HEIC", "resnet50", photos, 0.995),
            {"auto": 1.3, "int8": 4},
        )
        self.race(f"12 MP HEIC, against {RELEASE}", self.released(photos), commands, targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-avx2", action="store_true", help="imitate a CPU with only AVX2")
    parser.add_argument("--folder", type=Path, help="keep the photos and the cache here")
    options = parser.parse_args()
    for model in (VIT, *ENCODERS, "timm/resnet50.a1_in1k", f"timm/{MOBILENET}"):
        download_matching(model, "main", ["*.json", "*.model", "model.safetensors"])
    with tempfile.TemporaryDirectory(prefix="shoal-benchmark-") as temporary:
        (folder := options.folder or Path(temporary)).mkdir(exist_ok=True)
        os.environ |= {"HF_HUB_OFFLINE": "1", "SHOAL_CACHE": str(folder / "cache")}
        if options.only_avx2:
            imitate_avx2(folder)
        print(f"{usable_cores()} cores, {'with' if cpu_has_bf16() else 'without'} bf16\n")
        bench = SpeedBench(folder, options.rounds)
        for part in options.only:
            getattr(bench, part)()
    sys.exit(bench.report.missed)


if __name__ == "__main__":
    main()
