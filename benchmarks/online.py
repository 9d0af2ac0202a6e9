"""How fast `shoal serve resnet50` answers: alone, beside a job, through faults and overloaded.

PHOTOS, in the environment, names a folder of about 200 JPEGs. The part `throughput` installs
LitServe in a temporary folder, and needs `unshare` and `ip`. Prints a Markdown table, and exits
with 1 if a target is missed. Run nothing else meanwhile.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median, quantiles

import psutil

from shoal.vision.hardware import child_environment, usable_cores
from tests.support.gateways import serving
from tests.support.processes import SHOAL

from .cluster import spread
from .http_load import Clients
from .jobs import ENDLESS, NODES, ROUNDS, cluster_with, photos, scratch, until_rows
from .measuring import ISOLATED, ratio, run, run_parts

CLIENTS, COUNT, SWEEP_COUNT = 16, 500, 96


@cache
def model_folder():
    """It makes a cache that has only this model."""
    os.environ["SHOAL_CACHE"] = str(Path(scratch.name, "cache"))
    run([SHOAL, "run", "resnet50", photos(), "--limit", 1])
    (folder,) = (item for item in Path(scratch.name, "cache/models").iterdir() if item.is_dir())
    return folder


@contextmanager
def gateway(cluster=None):
    """On that cluster, or by default on a node of its own."""
    bodies = [path.read_bytes() for path in sorted(photos().iterdir())]
    with serving(cluster.folder if cluster else Path(scratch.name, "none"), "resnet50") as site:
        yield site, Clients(site.address, "/predictions/resnet50", bodies)


def p99(times):
    return quantiles(times, n=100, method="inclusive")[-1]


def lone(report):
    async def in_turns():
        direct_s = []
        for path in sorted(photos().iterdir())[:COUNT]:
            print(path, file=bare.stdin, flush=True)
            direct_s.append(float(bare.stdout.readline()))
            await clients.ask()
        return median(direct_s), median(item.took_s for item in clients.log)

    command = [sys.executable, "-m", "benchmarks.bare_engine", model_folder()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | child_environment(1)
    with subprocess.Popen(command, env=environment, **pipes) as bare, gateway() as (_, clients):
        direct_s, served_s = asyncio.run(in_turns())
    extra_ms = 1000 * (served_s - direct_s)
    measured = f"{extra_ms:+.1f} ms; {1000 * served_s:.1f} against {1000 * direct_s:.1f}"
    report("One client's median, against the engine directly", measured, "5 ms", extra_ms <= 5)


def throughput(report):
    async def warm_rate(clients):
        while len({item.worker for item in clients.log}) < usable_cores():
            await clients.rate(CLIENTS, 32)
        return await clients.rate(CLIENTS, COUNT)

    def ours():
        with gateway() as (_, clients):
            return asyncio.run(warm_rate(clients))

    def batch():
        """The rate that it reports, which leaves out the start of its interpreter."""
        output = "-o", Path(scratch.name, "rows.csv"), "--fresh"
        return json.loads(run([SHOAL, "run", "resnet50", photos(), *output, "--json"]))["rate"]

    def peer(engine, workers, batch_size, count=COUNT):
        settings = child_environment(usable_cores() // workers) if engine == "shoal" else {}
        settings |= {"OMP_NUM_THREADS": usable_cores() // workers, "HF_HUB_OFFLINE": 1}
        settings |= {"PYTHONPATH": packages, "MODEL_FOLDER": model_folder(), "DO_NOT_TRACK": 1}
        command = ["env", *(f"{key}={value}" for key, value in settings.items()), sys.executable]
        command += ["-m", "benchmarks.litserve_peer", engine, photos(), workers, batch_size, count]
        return float(run([*ISOLATED, *command]))

    packages = Path(scratch.name, "litserve")
    run([sys.executable, "-m", "pip", "install", "--target", packages, "litserve==0.2.*"])
    settings = [(workers, size) for workers in {1, usable_cores()} for size in (1, 4, 8)]
    best = max(settings, key=lambda setting: peer("pytorch", *setting, SWEEP_COUNT))
    rivals = {
        "`shoal run`": (batch, 0.8),
        f"LitServe with PyTorch, {best[0]} workers, batches of {best[1]}": (
            lambda: peer("pytorch", *best),
            3,
        ),
        "LitServe with our engine": (lambda: peer("shoal", usable_cores(), 1), 1),
    }
    for name, (rival, target) in rivals.items():
        rates = {ours: [], rival: []}
        for number in range(ROUNDS):
            for side in [*rates][:: -1 if number % 2 else 1]:
                rates[side].append(side())
        times, least, most = ratio(*rates.values())
        both = " images/s against ".join(f"{median(rate):.1f}" for rate in rates.values())
        measured = f"{times:.2f}x ({least:.2f} to {most:.2f}); {both}"
        report(f"{CLIENTS} clients, against {name}", measured, f"{target}x", times >= target)


def beside_a_job(report):
    async def now_and_then():
        """With pauses, so that each request finds the workers on the job."""
        for _ in range(300):
            await asyncio.sleep(random.uniform(0.05, 0.3))
            assert (await clients.ask()).status == 200

    for nodes in sorted({min(usable_cores(), NODES), NODES}):
        with cluster_with("resnet50", nodes=nodes) as cluster, gateway(cluster) as (_, clients):
            until_rows(cluster, job := cluster.submit("resnet50", count=ENDLESS), 50)
            rows, began = cluster.rows()[job], time.perf_counter()
            asyncio.run(now_and_then())
            rate = (cluster.rows()[job] - rows) / (time.perf_counter() - began)
        times_ms = [1000 * item.took_s for item in clients.log]
        measured = f"{p99(times_ms):.0f} ms; median {median(times_ms):.0f}; the job, {rate:.1f}/s"
        what = f"One client's p99 beside a job; {nodes} nodes on {usable_cores()} cores"
        report(what, measured, "250 ms", p99(times_ms) <= 250)


def load_step(report):
    async def time_to_new_worker():
        calm = await clients.rate(1, 20) / 5
        async with clients.model_info(calm):
            await asyncio.sleep(5)
        known, began = {item.worker for item in clients.log}, time.perf_counter()
        assert len(known) == 1
        async with clients.model_info(10 * calm):
            while not (new := [item for item in clients.log if item.worker not in {*known, None}]):
                await asyncio.sleep(0.1)
        return new[0].began + new[0].took_s - began

    times_s = []
    for _ in range(5):
        with gateway() as (_, clients):
            times_s.append(asyncio.run(time_to_new_worker()))
    report("Tenfold load, to a new worker's answer", spread(times_s), "3 s", max(times_s) <= 3)


def faults(report):
    async def under_load(fault):
        loading = asyncio.create_task(clients.rate(CLIENTS, 200))
        await asyncio.sleep(2 + random.random())
        await asyncio.to_thread(fault)
        assert not loading.done()
        await loading

    def kill_worker():
        psutil.Process(next(w.pid for w in cluster.client.workers() if w.state == "working")).kill()

    def kill_leader():
        cluster.kill(cluster.leader)

    for victim, fault in [("A worker", kill_worker), ("The leader", kill_leader)]:
        log = []
        for _ in range(ROUNDS):
            with cluster_with("resnet50") as cluster, gateway(cluster) as (_, clients):
                asyncio.run(under_load(fault))
                log += clients.log
        failed = sum(item.status != 200 for item in log)
        measured = (
            f"{failed} of {len(log)}; the slowest took {max(item.took_s for item in log):.1f} s"
        )
        report(f"{victim} killed under load: failed requests", measured, "0", not failed)


def overload(report):
    async def memory_by_the_second():
        await clients.rate(CLIENTS, 100)
        capacity, samples = await clients.rate(CLIENTS, 100), []
        family = [site.process, *site.process.children(recursive=True)]
        clients.log.clear()
        async with clients.model_info(5 * capacity):
            for _ in range(60):
                await asyncio.sleep(1)
                samples.append(sum(process.memory_info().rss for process in family) / 1e6)
        return samples

    with gateway() as (site, clients):
        samples = asyncio.run(memory_by_the_second())
    assert {item.status for item in clients.log} == {200, 503}
    early, late = max(samples[5:15]), max(samples[-10:])
    what = "Five times the capacity: memory of all processes, early and late in the minute"
    report(what, f"{early:.0f} MB; {late:.0f} MB", "flat", late <= 1.02 * early)
    times_ms = [1000 * item.took_s for item in clients.log if item.status == 503]
    measured = f"p99 {p99(times_ms):.1f} ms, worst {max(times_ms):.0f} ms, of {len(times_ms):,}"
    report("Its refusals", measured, "50 ms", p99(times_ms) <= 50)


if __name__ == "__main__":
    with scratch:
        run_parts(__doc__, [lone, throughput, beside_a_job, load_step, faults, overload])
