"""Timing whole processes, weighing them, and reporting on it."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

SAMPLE_INTERVAL_S = 0.05
# Before a command: it runs in a network namespace that has only loopback.
ISOLATED = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"


class Report:
    """Prints a Markdown table, row by row."""

    def __init__(self):
        self.missed = False
        print("| | Measured | Target |\n|---|---|---|")

    def __call__(self, what, measured, target="", met=True):
        self.missed |= not met
        print(f"| {what} | {measured} | {target}{'' if met else ' (missed)'} |", flush=True)


def report_ratio(report, what, slow, fast, target=None):
    middle, low, high = ratio(slow, fast)
    measured = f"{middle:.2f}x ({low:.2f} to {high:.2f}); {statistics.median(fast):.1f} s"
    report(what, measured, f"{target}x" if target else "", middle >= (target or 0))


def run_parts(description, parts):
    """A benchmark's command line. Each part is a function that takes the report."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name)
    chosen, report = parser.parse_args().only, Report()
    random.seed(0)
    for name in chosen:
        by_name[name](report)
    sys.exit(report.missed)


def imitate_avx2(folder: Path) -> None:
    """Make the processes that are started from here on see a CPU with nothing newer than AVX2."""
    library = folder / "only_avx2.so"
    run(["cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("only_avx2.c")])
    # Shoal itself goes by /proc/cpuinfo, and by the second variable.
    os.environ |= {"LD_PRELOAD": str(library), "ONEDNN_MAX_CPU_ISA": "AVX2"}


def run(command) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def seconds(command) -> float:
    began = time.perf_counter()
    run(command)
    return time.perf_counter() - began


def interleaved(commands: dict, rounds: int) -> dict[str, list[float]]:
    """Each command in turn, round after round, so that a slow spell falls on them all."""
    times = {name: [] for name in commands}
    for number in range(rounds):
        for name in list(commands)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(commands[name]))
            print(f"  {name}: {times[name][-1]:.2f} s", file=sys.stderr)
    return times


def ratio(slow: list[float], fast: list[float]) -> tuple[float, float, float]:
    """The median, least and greatest of the rounds' own ratios."""
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return statistics.median(ratios), min(ratios), max(ratios)


def peak_bytes(command) -> int:
    """The most that all its processes had resident together. Shared pages count in each."""
    peak = 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(list(map(str, command)), **quiet) as parent:
        while parent.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(SAMPLE_INTERVAL_S)
    if parent.returncode:
        sys.exit(f"{command} failed")
    return peak
