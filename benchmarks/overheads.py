"""What Shoal itself costs for each image, and how many workers and rows one node can feed.

PHOTOS, in the environment, names a folder of about 200 JPEGs. Prints a Markdown table, and exits
with 1 if a target is missed. Run nothing else meanwhile.
"""

import os
import resource
import time
from functools import cache
from pathlib import Path
from statistics import median

import psutil

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ListJobs
from shoal.client.transport.connection import connect
from tests.support.models import Small, save_export
from tests.support.pictures import write_swatches
from tests.support.processes import SHOAL

from . import photo_sets
from .cluster import new_cluster, timed
from .jobs import QUIET, cluster_with, photos, planted, scratch
from .measuring import run, run_parts, seconds
from .sleeping_engine import IMAGE_S
from .store import peak_of

FOLDER = Path(scratch.name)
WORKERS, WINDOW_S = 64, 20


@cache
def tiny_model():
    return save_export(Small(), FOLDER / "tiny.pt2", size=(32, 32))


def tiny(report):
    """The difference of two runs leaves the start out."""

    def cpu_s(count):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        run([*command, "--limit", count, "--fresh"])
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(after[:2]) - sum(before[:2])

    swatches = write_swatches(FOLDER / "swatches", 200_000)
    many = photo_sets.make_counted(photos(), FOLDER / "photos", 21_000)
    for what, inputs in [("a photo of 0.2 MP", many), ("a tiny image", swatches)]:
        command = [SHOAL, "run", tiny_model(), inputs, "-o", FOLDER / "tiny.csv"]
        cpu_s(1)
        each_ms = median((cpu_s(21_000) - cpu_s(1_000)) / 20 for _ in range(3))
        report(
            f"CPU time for {what} with a tiny model", f"{each_ms:.2f} ms", "0.5 ms", each_ms <= 0.5
        )
    run([*command, "--limit", 199_999, "--fresh"])
    report("200,000 inputs, of which one is new: the whole command", f"{seconds(command):.1f} s")


def million(report):
    took_s = {}
    for count in (100_000, 1_000_000):
        root = FOLDER / "many"
        for folder in (root / f"{number:04}" for number in range(count // 1000)):
            if not folder.exists():
                folder.mkdir(parents=True)
                for photo in photos().iterdir():
                    os.link(photo, folder / photo.name)
        with planted("trivial_engine"), cluster_with("resnet18") as cluster:
            began = time.perf_counter()
            # With --count, the links to one photo are all computed.
            options = "--count", str(count), "--cluster", cluster.folder
            with psutil.Popen([SHOAL, "job", "submit", "resnet18", root, *options], **QUIET):
                while not any(cluster.rows().values()):
                    time.sleep(0.05)
                first_s = time.perf_counter() - began
            job = cluster.client.jobs.wait(next(iter(cluster.rows())))
            took_s[count] = time.perf_counter() - began
            peak = peak_of(cluster.process(cluster.leader))
            assert job.done == count, job
            writing_s = {
                suffix: timed(
                    cluster.shoal, "job", "results", job.id, "-o", FOLDER / f"rows.{suffix}"
                )
                for suffix in ("csv", "parquet")
            }
    rate, growth = count / took_s[count], took_s[count] / took_s[100_000]
    report("1,000,000 files, trivial engine: first rows", f"{first_s:.1f} s", "5 s", first_s <= 5)
    report("Listed, scheduled and committed", f"{rate:,.0f}/s", "40,000/s", rate >= 40_000)
    report("The leader's peak memory", f"{peak / 1e6:.0f} MB", "500 MB", peak <= 500e6)
    report("Its time against that of 100,000", f"{growth:.1f}x", "about 10x", growth <= 12)
    for suffix, took in writing_s.items():
        report(f"`job results` to {suffix}", f"{took:.1f} s", "8 s", took <= 8)


def many_workers(report):
    def rows():
        return line.ask_leader(COORDINATOR, ListJobs()).jobs[0].done

    with (
        planted("sleeping_engine"),
        new_cluster(1, workers=WORKERS) as cluster,
        connect(cluster.files, 30) as line,
    ):
        cluster.client.jobs.submit(tiny_model(), photos(), count=1_000_000)
        node = cluster.process(cluster.leader)
        while rows() < 100_000:
            time.sleep(0.5)
        first, began, cpu_s = rows(), time.perf_counter(), sum(node.cpu_times()[:2])
        time.sleep(WINDOW_S)
        last, took_s = rows(), time.perf_counter() - began
        load = (sum(node.cpu_times()[:2]) - cpu_s) / took_s
    busy = (last - first) * IMAGE_S / WORKERS / took_s
    measured = f"{busy:.1%}; the node's own process takes {load:.0%} of a core"
    report(f"{WORKERS} workers at 10 ms an image: slots busy", measured, "95%", busy >= 0.95)


def shared_weights(report):
    """Proportional sets count a shared page once among the processes that share it."""

    def peak_and_time(*options):
        command = [SHOAL, "run", model, photos(), "--limit", "100", "--fresh", *options]
        run(command := [*command, "-o", FOLDER / "rows.csv"])
        began, peak = time.perf_counter(), 0
        with psutil.Popen(command, **QUIET) as parent:
            while parent.poll() is None:
                try:
                    family = parent.children(recursive=True)
                    peak = max(peak, sum(one.memory_full_info().pss for one in family))
                except psutil.NoSuchProcess:
                    pass
                time.sleep(0.5)
        return f"{peak / 1e6:,.0f} MB in {time.perf_counter() - began:.1f} s"

    model = "google/vit-base-patch16-224"
    for what, *options in [("default",), ("`int8`", "--precision", "int8")]:
        measured = "; ".join(peak_and_time(*options, "--workers", str(count)) for count in (1, 2))
        report(f"ViT-B, {what}: memory of 1 and 2 workers", measured)


if __name__ == "__main__":
    with scratch:
        run_parts(__doc__, [tiny, million, many_workers, shared_weights])
