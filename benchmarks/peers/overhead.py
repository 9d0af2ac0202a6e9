"""The share of a run's CPU time that goes to anything but decoding and the engine."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ..jobs import planted, scratch
from .contest import Contest
from .task import Task

# The steady state is between these shares of the rows.
WINDOW = 0.2, 0.9


def share_outside_the_engine(contest: Contest, task: Task) -> float:
    def reading(share):
        while not running.done() and answered() < share * len(os.listdir(task.photos)):
            time.sleep(0.05)
        everything = psutil.Process().children(recursive=True)
        inside_s = sum(map(float, stopwatch.read_text().split()))
        return inside_s, sum(sum(process.cpu_times()[:4]) for process in everything)

    def answered():
        return stopwatch.exists() and len(stopwatch.read_text().split()) / 2

    stopwatch = Path(scratch.name, "stopwatch.txt")
    with planted("stopwatch", STOPWATCH=str(stopwatch)), ThreadPoolExecutor() as pool:
        running = pool.submit(contest.run, task)
        early, late = map(reading, WINDOW)
        running.result()
    return 1 - (late[0] - early[0]) / (late[1] - early[1])
