"""Pilots on a real Slurm on loopback: time to first rows, expiry, short commands, and leaks.

Prints a Markdown table, and exits with 1 if a target is missed. It needs root, and photos in
PHOTOS. Run nothing else meanwhile.
"""

import os
import tempfile
import time
from contextlib import contextmanager
from statistics import median

from shoal.client import Task
from tests.hosts.network import run
from tests.hosts.slurm import CORES, running_slurm
from tests.support.processes import wait_for

from .cluster import new_cluster, spread, timed
from .measuring import run_parts

MODEL = "resnet50"
ROUNDS = 3
COMMANDS = 200
# Long enough for a job to outlive three allocations.
WORK_S = 200


@contextmanager
def site():
    with running_slurm() as slurm, new_cluster() as cluster:
        cluster.up(3, workers=0)
        yield slurm, cluster


def now_and_then(condition, timeout_s=1200):
    return wait_for(lambda: condition() or time.sleep(0.1), timeout_s)


def first_rows(report):
    times, left = [], []
    with site() as (slurm, cluster):
        client = cluster.client
        for _ in range(ROUNDS):
            job = client.jobs.submit(MODEL, os.environ["PHOTOS"], in_place=False)
            pilot = client.pilots.add("slurm", max=1, cores=CORES)
            now_and_then(lambda job=job: client.jobs.show(job).done)
            seen_at, id = time.time(), slurm.jobs()[0][0]
            began = run("env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", f"-j{id}", "-o%S")
            times.append(seen_at - int(began))
            client.pilots.rm(pilot, now=True)
            left += slurm.jobs()
            client.jobs.cancel(job)
        report("Allocation running, to first rows", spread(times), "10 s", max(times) <= 10)

        pilot = client.pilots.add("slurm", max=2, cores=1, idle_timeout_s=3)
        client.jobs.wait(client.tasks.submit([Task(n, command=["sleep", "5"]) for n in "ab"]))
        now_and_then(lambda: client.pilots.show(pilot).state == "idle")
        left += slurm.jobs()
        client.pilots.add("slurm", count=5, cores=1)
        now_and_then(lambda: len(slurm.jobs()) == 5 and len(slurm.jobs("RUNNING")) == 4)
        client.down()
        left += slurm.jobs()
    report("Allocations left after `pilot rm`, idleness and `down`", len(left), "0", not left)


def expiry(report):
    with site() as (_, cluster):
        client, photos = cluster.client, os.environ["PHOTOS"]
        count = round(WORK_S * client.run(MODEL, photos).rate)
        job = client.jobs.submit(MODEL, photos, count=count)
        pilot = client.pilots.add("slurm", cores=CORES, walltime_s=60)
        ended = client.jobs.wait(job)
        outlived = len(cluster.allocations("ended", id=pilot.id))
        indexes = [row.index for row in client.jobs.rows(job) if not row.error]
        client.pilots.rm(pilot)
    measured = f"{len(indexes):,} rows for {count:,} inputs, {ended.failed} failed"
    is_met = outlived >= 3 and indexes == list(range(count))
    report(f"A job that outlived {outlived} 1-minute allocations", measured, "exact", is_met)


def commands(report):
    def through_a_pilot():
        job = client.tasks.submit([Task(f"t{n}", command=["true"]) for n in range(COMMANDS)])
        pilot = client.pilots.add("slurm", nodes=2, cores=CORES)
        assert client.jobs.wait(job).state == "done"
        pilots.append(pilot)

    def through_sbatch():
        for _ in range(COMMANDS):
            run("sbatch", "--output=/dev/null", f"--chdir={tempfile.gettempdir()}", "--wrap=true")
        now_and_then(lambda: not slurm.jobs())

    with site() as (slurm, cluster):
        client, pilots, ours = cluster.client, [], []
        for number in range(ROUNDS):
            ours.append(timed(through_a_pilot))
            client.pilots.rm(pilots.pop())
            if not number:
                theirs = timed(through_sbatch)
    gain = theirs / median(ours)
    measured = f"{gain:.0f} times; {median(ours):.1f} s against {theirs:.0f}"
    what = f"{COMMANDS} short commands through one pilot, against one `sbatch` each"
    report(what, measured, "10 times", gain >= 10)


if __name__ == "__main__":
    run_parts(__doc__, [first_rows, expiry, commands])
