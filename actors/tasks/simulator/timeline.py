"""Writes a replay as Chrome trace events for Perfetto. Nodes are processes, and slots threads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Protocol

import msgspec

Event = dict[str, object]


class Timed(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def node(self) -> int: ...
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...
    @property
    def waits(self) -> Sequence[tuple[float, float]]: ...


def timeline(tasks: Iterable[Timed]) -> bytes:
    by_node: defaultdict[int, list[Timed]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (task.start, task.end)):
        by_node[task.node].append(task)
    events: list[Event] = []
    threads = 0
    for node, own in sorted(by_node.items()):
        # Perfetto keeps id 0 for the idle process, and takes a thread's id to be unique.
        pid = node + 1
        events.append(_label("process_name", f"node {node}", pid, 0))
        for slot, lane in enumerate(_lanes(own)):
            tid = max(by_node) + 2 + threads
            threads += 1
            events.append(_label("thread_name", f"slot {slot}", pid, tid))
            events += (event | {"pid": pid, "tid": tid} for task in lane for event in _spans(task))
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"})


def _lanes(tasks: list[Timed]) -> list[list[Timed]]:
    """The fewest rows in which none overlaps another, since a thread's events must nest."""
    lanes: list[list[Timed]] = []
    busy: list[tuple[float, int]] = []
    idle: list[int] = []
    for task in tasks:
        while busy and busy[0][0] <= task.start:
            heappush(idle, heappop(busy)[1])
        if not idle:
            idle.append(len(lanes))
            lanes.append([])
        lane = heappop(idle)
        lanes[lane].append(task)
        heappush(busy, (task.end, lane))
    return lanes


def _label(kind: str, name: str, pid: int, tid: int) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _spans(task: Timed) -> Iterator[Event]:
    yield _span(task.id, "task", task.start, task.end)
    yield from (_span("waiting for inputs", "wait", *wait) for wait in task.waits)


def _span(name: str, category: str, start: float, end: float) -> Event:
    start_us, end_us = round(start * 1e6), round(end * 1e6)
    return {"ph": "X", "name": name, "cat": category, "ts": start_us, "dur": end_us - start_us}
