"""Runs seeds of the simulator on every core: python -m tests.sim.soak --seeds 300."""

import argparse
import itertools
import logging
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.sim.chaos import run_seed
from tests.sim.job_chaos import run_job_seed
from tests.sim.online_chaos import run_online_seed
from tests.sim.rot_chaos import run_rot_seed
from tests.sim.site_chaos import run_site_seed
from tests.sim.store_chaos import run_store_seed
from tests.sim.task_chaos import run_task_seed
from tests.sim.training_chaos import run_training_seed
from tests.sim.update_chaos import run_update_seed
from tests.sim.world import simulate

SEEDS_AT_A_TIME = 10
SCENARIOS = {
    "log": run_seed,
    "store": run_store_seed,
    "rot": run_rot_seed,
    "jobs": run_job_seed,
    "updates": run_update_seed,
    "online": run_online_seed,
    "tasks": run_task_seed,
    "trainings": run_training_seed,
    "sites": run_site_seed,
}


def attempt(seed, scenario):
    try:
        return simulate(scenario(seed))
    except Exception:
        return traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, help="stop after this many")
    parser.add_argument("--minutes", type=float, default=30, help="or after about this long")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=[*SCENARIOS])
    parser.add_argument("--verbose", action="store_true", help="print the nodes' journals")
    options = parser.parse_args()
    if options.verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    deadline = time.monotonic() + 60 * options.minutes
    seeds = itertools.islice(itertools.count(options.first), options.seeds)
    totals, failed = Counter(), []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        while time.monotonic() < deadline and (some := [*itertools.islice(seeds, SEEDS_AT_A_TIME)]):
            totals["seeds"] += len(some)
            runs = itertools.product(some, options.only)
            futures = {run: pool.submit(attempt, run[0], SCENARIOS[run[1]]) for run in runs}
            for (seed, name), future in futures.items():
                result = future.result()
                if isinstance(result, Counter):
                    totals += result
                else:
                    failed.append(seed)
                    print(f"failed; --only {name} --first {seed} --seeds 1 replays it\n{result}")
    del totals["trace"]
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()))
    sys.exit(f"failed seeds: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
