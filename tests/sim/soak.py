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
from tests.sim.world import simulate

SEEDS_AT_A_TIME = 50


def attempt(seed):
    try:
        return simulate(run_seed(seed))
    except Exception:
        return traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, help="stop after this many")
    parser.add_argument("--minutes", type=float, default=30, help="or after about this long")
    parser.add_argument("--verbose", action="store_true", help="print the nodes' journals")
    options = parser.parse_args()
    if options.verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    deadline = time.monotonic() + 60 * options.minutes
    seeds = itertools.islice(itertools.count(options.first), options.seeds)
    totals, failed = Counter(), []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        while time.monotonic() < deadline and (some := [*itertools.islice(seeds, SEEDS_AT_A_TIME)]):
            for seed, result in zip(some, pool.map(attempt, some), strict=True):
                totals["seeds"] += 1
                if isinstance(result, Counter):
                    totals += result
                else:
                    failed.append(seed)
                    print(f"seed {seed} failed; --first {seed} --seeds 1 replays it\n{result}")
    del totals["trace"]
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()))
    sys.exit(f"failed seeds: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
