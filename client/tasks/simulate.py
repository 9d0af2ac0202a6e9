"""Replaying a trace of tasks on a simulated cluster. None of it needs a real one."""

import difflib
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from shoal.actors.coordinator.api import DEFAULT_POLICY, POLICIES, make_policy
from shoal.actors.tasks.api.simulator import (
    DEFAULT_LOCAL_POLICY,
    LOCAL_POLICIES,
    MAX_SECONDS,
    BadTrace,
    Deadlock,
    Explanation,
    NodePlan,
    Scenario,
    quoted,
)
from shoal.client.errors import ShoalError, UsageError
from shoal.client.folders import as_path
from shoal.client.options import PathLike

from .choices import matching_name

MAX_NODES = 10_000
MAX_WORKERS = 10_000


@dataclass(frozen=True, slots=True)
class SimulatedTask:
    id: str
    node: int  # from 0
    start: float  # in seconds, as all times here
    end: float
    waits: tuple[tuple[float, float], ...]  # when it held its slot, waiting for inputs


@dataclass(frozen=True, slots=True)
class Simulation:
    policy: str
    local_policy: str
    nodes: int  # with those that join
    workers: int  # the most that a node has
    makespan: float
    bytes_moved: int
    utilisation: float  # the share of all slots' time in which tasks computed
    lower_bound: float  # the larger of the critical path, and the work over the slots
    critical_path: float
    tasks: list[SimulatedTask] = field(repr=False)  # in the trace's order
    node_workers: list[int]  # of each node
    true_durations: bool
    restarts: int  # the runs that were cut off when their nodes left
    explanation: Explanation | None = field(repr=False)

    def write_timeline(self, file: PathLike) -> None:
        """Write the schedule as JSON trace events, which Perfetto opens."""
        from shoal.actors.tasks.api.simulator import timeline

        try:
            as_path(file).write_bytes(timeline(self.tasks))
        except OSError as error:
            raise ShoalError(f"cannot write the timeline {file}: {error.strerror}") from error


@dataclass(frozen=True, slots=True)
class Comparison:
    runs: list[Simulation]  # the shortest makespan first
    deadlocks: dict[str, str]  # for each policy under which the trace never ends, the report


def simulate(trace: PathLike, *, policy: str = DEFAULT_POLICY, **cluster: Any) -> Simulation:
    """Replay a trace under one policy. The other keywords are those of `compare_policies`."""
    return compare_policies(trace, policies=[policy], **cluster).runs[0]


def compare_policies(
    trace: PathLike,
    *,
    policies: Collection[str] = POLICIES,
    local_policy: str = DEFAULT_LOCAL_POLICY,
    nodes: int | None = None,
    workers: int | Sequence[int] = 4,
    join: Iterable[tuple[int, float]] = (),
    leave: Iterable[tuple[int, float]] = (),
    max_delay_s: float = 1.0,
    seconds_per_byte: float = 1e-8,
    message_delay_s: float = 0.001,
    threshold_low: float | None = None,
    threshold_high: float | None = None,
    true_durations: bool = False,
    explain: str | int | None = None,
) -> Comparison:
    """Replay a trace under each global policy. It is an error if all of them deadlock.

    `workers` may list each node's slots. `join` has the slots and the time of each further node,
    and `leave` the number and the time of each that goes. `explain` is a task's id.
    """
    names = list(dict.fromkeys(_one_of(POLICIES, name, "policy") for name in policies))
    if not names:
        raise UsageError("there are no policies to compare")
    local = _one_of(LOCAL_POLICIES, local_policy, "local policy")
    plans = _node_plans(nodes, workers, join, leave)
    _check_thresholds(local, threshold_low, threshold_high)
    _check_seconds("the longest delay", max_delay_s)
    _check_seconds("the transfer cost", seconds_per_byte)
    _check_seconds("the message delay", message_delay_s)
    limits = threshold_low, threshold_high
    scenario = Scenario(plans, seconds_per_byte, message_delay_s, *limits, bool(true_durations))
    replayer = _Replayer(trace, scenario, explain)
    runs, deadlocks = [], {}
    for name in names:
        try:
            runs.append(replayer.run(name, local, max_delay_s))
        except Deadlock as error:
            deadlocks[name] = str(error)
    if not runs:
        raise ShoalError(f"{trace}: {deadlocks[names[0]]}\nGive it more nodes or workers.")
    return Comparison(sorted(runs, key=lambda run: (run.makespan, run.bytes_moved)), deadlocks)


class _Replayer:
    def __init__(self, file: PathLike, scenario: Scenario, explain: str | int | None) -> None:
        # Not at the top, since every command imports the client.
        from shoal.actors.tasks.api.simulator import measure, read_trace

        self._scenario = scenario
        try:
            self._trace = read_trace(as_path(file))
            self._paths = measure(self._trace)
        except BadTrace as error:
            raise ShoalError(f"{file}: {error}") from error
        except OSError as error:
            raise ShoalError(f"cannot read the trace {file}: {error.strerror}") from error
        self._explained = None if explain is None else self._index_of(str(explain))

    def _index_of(self, id: str) -> int:
        ids = [task.id for task in self._trace.tasks]
        if id in ids:
            return ids.index(id)
        close = difflib.get_close_matches(id[:200], ids[:5000], 1)
        hint = f"Did you mean {quoted(close[0])}?" if close else "--json lists their ids."
        raise UsageError(f"the trace has no task {quoted(id)}\n{hint}")

    def run(self, name: str, local: str, max_delay_s: float) -> Simulation:
        from shoal.actors.tasks.api.simulator import replay

        trace, paths, scenario = self._trace, self._paths, self._scenario
        policy = make_policy(name, max_delay_s)
        outcome = replay(trace, paths, scenario, policy, LOCAL_POLICIES[local], self._explained)
        makespan, slots = max(stay.end for stay in outcome.spans), [n.slots for n in scenario.nodes]
        return Simulation(
            policy=name,
            local_policy=local,
            nodes=len(slots),
            workers=max(slots),
            makespan=makespan,
            bytes_moved=outcome.bytes_moved,
            utilisation=min(paths.work_s / scenario.slot_seconds(makespan), 1.0)
            if makespan
            else 0.0,
            lower_bound=max(paths.critical_s, scenario.time_for(paths.work_s)),
            critical_path=paths.critical_s,
            tasks=[
                SimulatedTask(task.id, stay.node, stay.start, stay.end, tuple(stay.waits))
                for task, stay in zip(trace.tasks, outcome.spans, strict=True)
            ],
            node_workers=slots,
            true_durations=scenario.true_durations,
            restarts=outcome.restarts,
            explanation=outcome.explanation,
        )


def _node_plans(
    nodes: int | None,
    workers: int | Sequence[int],
    join: Iterable[tuple[int, float]],
    leave: Iterable[tuple[int, float]],
) -> tuple[NodePlan, ...]:
    if not isinstance(workers, list | tuple):
        _check_count("nodes", nodes := 4 if nodes is None else nodes, MAX_NODES)
        plans = [NodePlan(cast(int, workers))] * nodes
    elif not workers or nodes not in (None, len(workers)):
        raise UsageError(
            f"workers lists {len(workers)} nodes; give one number, or one for each node"
        )
    else:
        plans = [*map(NodePlan, workers)]
    plans += (NodePlan(*one) for one in sorted(join, key=lambda one: one[1]))
    _check_count("nodes", len(plans), MAX_NODES)
    for plan in plans:
        _check_count("workers", plan.slots, MAX_WORKERS)
        _check_seconds("the time of joining", plan.joins_at)
    for node, moment in leave:
        _check_seconds("the time of leaving", moment)
        if node not in range(len(plans)):
            raise UsageError(f"node {node} cannot leave: the nodes are 0 to {len(plans) - 1}")
        if moment <= plans[node].joins_at or plans[node].leaves_at < math.inf:
            raise UsageError(f"node {node} can leave only once, and after it has joined")
        plans[node] = replace(plans[node], leaves_at=moment)
    return tuple(plans)


def _check_thresholds(local: str, low: float | None, high: float | None) -> None:
    given = [limit for limit in (low, high) if limit is not None]
    if given and local != "threshold":
        raise UsageError("the threshold's limits are for the local policy threshold; choose that")
    if not all(limit >= 0 for limit in given) or given != sorted(given):
        raise UsageError("the threshold's limits must be at least 0, and the low one the lower")


def _one_of(names: Collection[str], given: str, what: str) -> str:
    if name := matching_name(names, given):
        return name
    raise UsageError(f"{quoted(given)} is not a {what}\nChoose one of {', '.join(names)}.")


def _check_count(what: str, count: int, most: int) -> None:
    if not isinstance(count, int) or not 1 <= count <= most:
        raise UsageError(f"{what} must be a whole number from 1 to {most:,}, not {count}")


def _check_seconds(what: str, seconds: float) -> None:
    if not 0 <= seconds <= MAX_SECONDS:
        raise UsageError(f"{what} must be from 0 to {MAX_SECONDS:,.0f} seconds, not {seconds}")
