"""The longest paths through a trace, or the cycle that it has.

The graph's vertices are the starts of phases. An edge says that one phase begins at least so long
after another: through the order of a task's phases, a submit, or an object.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from .errors import BadTrace, quoted
from .trace import Trace

SHOWN_STEPS = 8

# The later phase; the seconds until it; and 1 for a submit or an object, which add to the depth.
Edge = tuple[int, float, int]


@dataclass(frozen=True, slots=True)
class Paths:
    # By task.
    depths: list[int]
    remaining_s: list[float]
    critical_s: float
    # The sum of the tasks' durations, without the root task, which has a slot of its own.
    work_s: float


def measure(trace: Trace) -> Paths:
    firsts = [0, *accumulate(len(task.phases) for task in trace.tasks)]
    edges = _edges(trace, firsts)
    order = _in_order(edges)
    if len(order) < len(edges):
        raise BadTrace(_describe(_cycle(edges, set(order)), trace, firsts))
    depths = [0] * len(edges)
    for position in order:
        for later, _, step in edges[position]:
            depths[later] = max(depths[later], depths[position] + step)
    remaining_s = [phase.duration_s for task in trace.tasks for phase in task.phases]
    for position in reversed(order):
        for later, gap_s, _ in edges[position]:
            remaining_s[position] = max(remaining_s[position], gap_s + remaining_s[later])
    return Paths(
        depths=[depths[index] for index in firsts[:-1]],
        remaining_s=[remaining_s[index] for index in firsts[:-1]],
        critical_s=remaining_s[firsts[trace.root]],
        work_s=sum(
            task.duration_s for index, task in enumerate(trace.tasks) if index != trace.root
        ),
    )


def _edges(trace: Trace, firsts: list[int]) -> list[list[Edge]]:
    edges: list[list[Edge]] = []
    sources: dict[int, tuple[int, float]] = {}
    for task in trace.tasks:
        for phase in task.phases:
            index = len(edges)
            edges.append([(firsts[child], offset_s, 1) for child, offset_s in phase.submits])
            sources.update((key, (index, offset_s)) for key, offset_s in phase.creates)
            if phase is task.phases[-1]:
                sources.update((key, (index, phase.duration_s)) for key in task.results)
            else:
                edges[index].append((index + 1, phase.duration_s, 0))
    for index, phase in enumerate(phase for task in trace.tasks for phase in task.phases):
        for key in phase.needs:
            source, offset_s = sources[key]
            edges[source].append((index, offset_s, 1))
    return edges


def _in_order(edges: list[list[Edge]]) -> list[int]:
    """Sort the phases topologically. Those in or behind a cycle are left out."""
    awaited = [0] * len(edges)
    for outgoing in edges:
        for later, _, _ in outgoing:
            awaited[later] += 1
    order = [index for index, count in enumerate(awaited) if not count]
    for position in order:
        for later, _, _ in edges[position]:
            awaited[later] -= 1
            if not awaited[later]:
                order.append(later)
    return order


def _cycle(edges: list[list[Edge]], ordered: set[int]) -> list[int]:
    """Phases of which each waits for the next, and the last for the first."""
    awaits = {
        edge[0]: index for index, out in enumerate(edges) if index not in ordered for edge in out
    }
    walked: dict[int, int] = {}
    position = min(awaits)
    while position not in walked:
        walked[position] = len(walked)
        position = awaits[position]
    return list(walked)[walked[position] :]


def _describe(cycle: list[int], trace: Trace, firsts: list[int]) -> str:
    def name(index: int) -> str:
        place = bisect_right(firsts, index) - 1
        task = trace.tasks[place]
        return f"task {quoted(task.id)}" + (
            f" (phase {index - firsts[place]})" if len(task.phases) > 1 else ""
        )

    steps = [name(index) for index in cycle[:SHOWN_STEPS]]
    if len(cycle) > SHOWN_STEPS:
        steps.append(f"{len(cycle) - SHOWN_STEPS:,} more")
    return f"a cycle, in which each waits for the next: {' -> '.join([*steps, steps[0]])}"
