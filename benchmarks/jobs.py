"""How fairly and how fast 3 local nodes run jobs, what a failure costs, and how far they scale.

PHOTOS, in the environment, names a folder of about 200 JPEGs. Prints a Markdown table, and exits
with 1 if a target is missed. Run nothing else meanwhile.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ListJobs
from shoal.client.transport.connection import connect
from tests.sim.jobs import farming
from tests.sim.world import simulate
from tests.support.processes import SHOAL

from . import photo_sets
from .cluster import new_cluster, spread, timed
from .measuring import ratio, run, run_parts, seconds

HERE = Path(__file__).parent
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
NODES = 3
ROUNDS = 3
ENDLESS = 30_000
# Of the 1,000 photos, for the parts that run many jobs to their end.
SOME = 300
SETTLING_S, MINUTE_S, WINDOW_S, SAMPLE_S = 5, 60, 10, 0.25

scratch = tempfile.TemporaryDirectory(prefix="shoal-benchmark-")


@cache
def photos():
    if not os.environ.get("PHOTOS"):
        sys.exit("PHOTOS must name a folder of JPEGs")
    return photo_sets.make_crops(Path(os.environ["PHOTOS"]), Path(scratch.name, "crops"))


@cache
def inception_weights():
    """Untrained, which takes as long to run."""
    path = Path(scratch.name, "inception.pt")
    build = "timm.create_model('inception_v3').state_dict()"
    run([sys.executable, "-c", f"import timm, torch; torch.save({build}, '{path}')"])
    return path


@contextmanager
def planted(name, **environment):
    (folder := Path(scratch.name, name)).mkdir(exist_ok=True)
    shutil.copy(HERE / f"{name}.py", folder / "sitecustomize.py")
    with patch.dict(os.environ, PYTHONPATH=str(folder), **environment):
        yield


@contextmanager
def cluster_with(*models, nodes=NODES):
    with new_cluster(nodes) as cluster:
        for model in models:
            weights = inception_weights() if model == "inception_v3" else None
            cluster.client.models.add(model, model, weights=weights)
        with connect(cluster.files, 30) as line:
            cluster.rows = lambda: {
                j.id: j.done for j in line.ask_leader(COORDINATOR, ListJobs()).jobs
            }
            cluster.submit = lambda model, **how: (
                cluster.client.jobs.submit(model, photos(), **how).id
            )
            yield cluster


def until_rows(cluster, job, count=1):
    while cluster.rows().get(job, 0) < count:
        time.sleep(0.02)


def fairness(report):
    def gap(first, last, weight):
        one, other = (last[id] - first[id] for id in ids)
        return max(one / weight, other) / min(one / weight, other) - 1

    for other in ("inception_v3", "resnet18"):
        for weight in (1, 3):
            with cluster_with("resnet50", other) as cluster:
                ids = [cluster.submit("resnet50", count=ENDLESS, weight=weight)]
                ids.append(cluster.submit(other, count=ENDLESS))
                began, samples = time.monotonic() + SETTLING_S, []
                for number in range(round(MINUTE_S / SAMPLE_S) + 1):
                    time.sleep(max(0, began + number * SAMPLE_S - time.monotonic()))
                    samples.append(cluster.rows())
            windows = zip(samples, samples[round(WINDOW_S / SAMPLE_S) :], strict=False)
            worst, whole = (
                max(gap(*w, weight) for w in windows),
                gap(samples[0], samples[-1], weight),
            )
            what = f"ResNet50 and {other}, {weight}:1: worst 10 s window; the minute"
            report(what, f"{worst:.1%}; {whole:.1%}", "10%; 3%", worst <= 0.1 and whole <= 0.03)


def first_rows(report):
    def time_to_rows(model):
        known, began, made = cluster.rows(), time.perf_counter(), None
        with psutil.Popen(
            [SHOAL, "job", "submit", model, photos(), "--cluster", cluster.folder], **QUIET
        ):
            while not any(new := [done for id, done in cluster.rows().items() if id not in known]):
                made = made or (time.perf_counter() if new else None)
                time.sleep(0.02)
            took_s = time.perf_counter() - began, time.perf_counter() - made
        cluster.client.jobs.cancel(next(id for id in cluster.rows() if id not in known))
        time.sleep(2)
        return took_s

    times = {
        "added, but not loaded": [],
        "loaded before": [],
        "converted, but not in the store": [],
    }
    for _ in range(ROUNDS):
        for models, kinds in [(["resnet50"], [*times][:2]), ([], [*times][2:])]:
            with cluster_with("resnet18", *models) as cluster:
                until_rows(cluster, cluster.submit("resnet18", count=ENDLESS), 100)
                for kind in kinds:
                    times[kind].append(time_to_rows("resnet50"))
    for kind, pairs in times.items():
        whole, since_made = zip(*pairs, strict=True)
        what = f"First rows, from starting `job submit`; from the job's making. ResNet50 {kind}"
        report(what, f"{spread(whole)}; {spread(since_made)}", "2 s", median(whole) <= 2)


def together(report):
    def run_all(*groups, limit=SOME):
        for models in groups:
            for id in [cluster.submit(model, limit=limit) for model in models]:
                cluster.client.jobs.wait(id)

    for other in ("inception_v3", "resnet18"):
        with cluster_with("resnet50", other) as cluster:
            run_all(["resnet50", other], limit=30)
            apart, at_once = [], []
            for _ in range(ROUNDS):
                apart.append(timed(run_all, ["resnet50"], [other]))
                at_once.append(timed(run_all, ["resnet50", other]))
        share, least, most = ratio(apart, at_once)
        what = f"ResNet50 and {other} together, against one after the other"
        report(what, f"{share:.0%} ({least:.0%} to {most:.0%})", "90%", share >= 0.9)


def against_run(report):
    def on_the_cluster():
        shoal = cluster.shoal
        shoal("job", "submit", "resnet50", photos(), "--name", "a", "--wait")
        shoal("job", "results", "a", "-o", output)

    output, alone, ours = Path(scratch.name, "rows.csv"), [], []
    command = [SHOAL, "run", "resnet50", photos(), "-o", output, "--fresh"]
    run([*command, "--limit", 1])
    for _ in range(ROUNDS):
        alone.append(seconds(command))
        with new_cluster(NODES) as cluster:
            ours.append(timed(on_the_cluster))
    share, least, most = ratio(alone, ours)
    measured = (
        f"{share:.0%} ({least:.0%} to {most:.0%}); {median(ours):.1f} s against {median(alone):.1f}"
    )
    report(
        "Submit and results on a new cluster, against `shoal run`", measured, "85%", share >= 0.85
    )


def failures(report):
    def longest_gap_s(job, fault):
        before, moved_at, gap_s = cluster.rows()[job], time.perf_counter(), 0
        fault()
        for _ in range(10):
            until_rows(cluster, job, before + 1)
            before, then, moved_at = cluster.rows()[job], moved_at, time.perf_counter()
            gap_s = max(gap_s, moved_at - then)
        return gap_s

    def kill_worker():
        psutil.Process(
            next(
                assignment.pid for assignment in cluster.client.jobs.assignments() if assignment.pid
            )
        ).kill()

    faults = {
        "the leader": lambda: cluster.kill(leader),
        "another node": lambda: cluster.kill(cluster.named("voter")[0]),
        "a worker": kill_worker,
    }
    for victim, fault in faults.items():
        gaps, twice, batches = [], [], []
        for _ in range(5 if victim == "the leader" else ROUNDS):
            (diary := Path(scratch.name, "opened")).unlink(missing_ok=True)
            with planted("diary", DIARY=str(diary)), cluster_with("resnet50") as cluster:
                until_rows(cluster, job := cluster.submit("resnet50", limit=SOME), 50)
                leader = cluster.leader
                batches.append(cluster.client.stats()[0].batch_size)
                until_rows(cluster, job, cluster.rows()[job] + 1)
                gaps.append(longest_gap_s(job, fault))
                total = cluster.client.jobs.wait(job).total
            twice.append(diary.stat().st_size - total)
        if victim == "the leader":
            report("Leader killed: longest gap between rows", spread(gaps), "3 s", max(gaps) <= 3)
        # One batch being computed, and one being committed.
        limit = 2 * max(batches)
        measured = f"{min(twice)} to {max(twice)}, with batches of {max(batches)}"
        report(
            f"Images computed twice, {victim} killed", measured, "2 batches", max(twice) <= limit
        )


def simulated(report):
    async def share_busy():
        async with farming(0, 200, 8) as farm:
            farm.slowness = {f"n{number}": 2 for number in range(1, 200, 4)}
            await asyncio.gather(farm.submit("a", 100_000, 0.2), farm.submit("b", 100_000, 0.1))
            before_s = farm.busy_s.total()
            await farm.cluster.pass_time(WINDOW_S)
            assert not any(farm.job(id).has_ended for id in "ab")
            return (farm.busy_s.total() - before_s) / (WINDOW_S * 200 * 8)

    busy = simulate(share_busy())
    report("Simulated 200 nodes of 8 workers: slots busy", f"{busy:.1%}", "95%", busy >= 0.95)


if __name__ == "__main__":
    with scratch:
        run_parts(__doc__, [fairness, first_rows, together, against_run, failures, simulated])
