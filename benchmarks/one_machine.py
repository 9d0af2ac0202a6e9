"""`shoal run` against a plain PyTorch loop and against its own bare engine.

Prints a Markdown table, and exits with 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import csv
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from shoal.vision.hardware import cpu_has_bf16, usable_cores

from . import photo_sets
from .measuring import Report, interleaved, peak_bytes, report_ratio, run, seconds

HERE = Path(__file__).parent
SHOAL = Path(sys.executable).with_name("shoal")
LOOP = [sys.executable, HERE / "pytorch_loop.py"]
PARTS = ["speed", "large", "start", "memory"]
SPEED_TARGETS = {"auto": 3.5, "fp32": 1.9, "int8": 5.5}
AGREEMENT_TARGETS = {"auto": 0.99, "fp32": 1.0, "int8": 0.99}


class Benchmark:
    def __init__(self, source: Path, folder: Path, rounds: int):
        self.source, self.folder, self.rounds = source, folder, rounds
        self.report = Report()
        self.crops = photo_sets.make_crops(source, folder / "crops")
        os.environ["SHOAL_CACHE"] = str(folder / "cache")
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        # The download is not measured, and neither is asking the hub whether it is current.
        run([sys.executable, "-c", "import timm; timm.create_model('resnet50.a1_in1k', True)"])
        os.environ["HF_HUB_OFFLINE"] = "1"
        self.first_s = seconds(self.shoal(self.crops, "auto", "--limit", 1))
        (self.model_folder,) = (p for p in (folder / "cache/models").iterdir() if p.is_dir())

    def shoal(self, photos, precision="auto", *more):
        output = self.folder / f"{precision}.csv"
        options = "--precision", precision, "--device", "cpu", *more
        return [SHOAL, "run", "resnet50", photos, "-o", output, "--fresh", *options]

    def best_loop(self, photos):
        size, loaders = run([*LOOP, photos]).split()
        options = "--batch-size", size, "--loaders", loaders
        return f"batch {size}, {loaders} loaders", [
            *LOOP,
            photos,
            self.folder / "loop.csv",
            *options,
        ]

    def report_rate(self, what, times, photos):
        self.report(what, f"{len(os.listdir(photos)) / median(times):.1f} images/s")

    def speed(self):
        setting, loop = self.best_loop(self.crops)
        bare = [sys.executable, HERE / "bare_engine.py", self.model_folder, self.crops, self.folder]
        ours = {precision: self.shoal(self.crops, precision) for precision in SPEED_TARGETS}
        seconds(self.shoal(self.crops, "fp32", "--limit", 1))
        uncalibrated_s = seconds(ours["int8"])
        times = interleaved({"bare": bare, "auto": ours["auto"], "loop": loop} | ours, self.rounds)
        self.report_rate(f"PyTorch loop ({setting})", times["loop"], self.crops)
        self.report_rate("Bare engine processes", times["bare"], self.crops)
        for precision, target in SPEED_TARGETS.items():
            self.report_rate(f"Shoal, `{precision}`", times[precision], self.crops)
            report_ratio(
                self.report, f"`{precision}` / loop", times["loop"], times[precision], target
            )
        report_ratio(self.report, "`auto` / bare engine", times["bare"], times["auto"], 0.9)
        self.agreement()
        extra_s = uncalibrated_s - median(times["int8"])
        self.report("Converting and calibrating for `int8`, once", f"{extra_s:.0f} s")

    def headline(self):
        """Only the default against the loop, so that a noisy machine can afford more rounds."""
        setting, loop = self.best_loop(self.crops)
        times = interleaved({"auto": self.shoal(self.crops), "loop": loop}, self.rounds)
        self.report_rate(f"PyTorch loop ({setting})", times["loop"], self.crops)
        self.report_rate("Shoal, `auto`", times["auto"], self.crops)
        report_ratio(
            self.report, "`auto` / loop", times["loop"], times["auto"], SPEED_TARGETS["auto"]
        )

    def agreement(self):
        plain = self.rows("loop")
        for precision, target in AGREEMENT_TARGETS.items():
            pairs = list(zip(self.rows(precision), plain, strict=True))
            assert all(ours["path"] == theirs["path"] for ours, theirs in pairs)
            self.report_agreement(f"Top-1 agreement, `{precision}`", pairs, target)
            if precision == "auto":
                clear = [(a, b) for a, b in pairs if float(b["score"]) - float(b["score_2"]) > 0.1]
                self.report_agreement("The same, where the best scores are 0.1 apart", clear, 0.998)
            if precision == "fp32":
                gap = max(abs(float(a["score"]) - float(b["score"])) for a, b in pairs)
                self.report("Largest score difference, `fp32`", f"{gap:.6f}", "0.001", gap <= 0.001)

    def report_agreement(self, what, pairs, target):
        same = sum(ours["class_index"] == theirs["class_index"] for ours, theirs in pairs)
        share = same / len(pairs)
        self.report(what, f"{share:.1%} ({same} of {len(pairs)})", f"{target:.1%}", share >= target)

    def rows(self, name):
        with (self.folder / f"{name}.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def large(self):
        photos = photo_sets.make_large(self.source, self.folder / "large")
        setting, loop = self.best_loop(photos)
        times = interleaved({"loop": loop, "auto": self.shoal(photos)}, self.rounds)
        self.report_rate(f"12 MP: PyTorch loop ({setting})", times["loop"], photos)
        self.report_rate("12 MP: Shoal, `auto`", times["auto"], photos)
        report_ratio(self.report, "12 MP: `auto` / loop", times["loop"], times["auto"], 4)

    def start(self):
        one = [SHOAL, "run", "resnet50", min(self.crops.iterdir())]
        times = interleaved({"one": one, "help": [SHOAL, "--help"]}, 9)
        one_s, help_s = median(times["one"]), median(times["help"])
        self.report("One image, whole command", f"{one_s:.2f} s", "2.5 s", one_s <= 2.5)
        self.report("`shoal --help`", f"{help_s:.2f} s", "0.4 s", help_s <= 0.4)
        self.report("Converting, once", f"{self.first_s - one_s:.0f} s")

    def memory(self):
        many = photo_sets.make_repeated(self.crops, self.folder / "many", 10)
        small, big = (peak_bytes(self.shoal(p, "auto", "--workers", 2)) for p in (self.crops, many))
        self.report("Peak memory, 2 workers", f"{small / 1e6:.0f} MB", "1,000 MB", small <= 1e9)
        growth = f"{big / 1e6:.0f} MB ({big / small - 1:+.1%})"
        self.report("The same, ten times the photos", growth, "+10%", big <= 1.1 * small)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of about 200 JPEG photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "headline"], default=PARTS)
    args = parser.parse_args()
    if not (args.photos.is_dir() and photo_sets.originals(args.photos)):
        parser.error(f"there are no JPEG photos in {args.photos}")
    with tempfile.TemporaryDirectory(prefix="shoal-benchmark-") as folder:
        print(f"{usable_cores()} cores, {'with' if cpu_has_bf16() else 'without'} bf16\n")
        benchmark = Benchmark(args.photos, Path(folder), args.rounds)
        for part in args.only:
            getattr(benchmark, part)()
    sys.exit(benchmark.report.missed)


if __name__ == "__main__":
    main()
