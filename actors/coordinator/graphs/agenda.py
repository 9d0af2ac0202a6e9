"""A running graph's tasks that are ready and at no node, in the hands of its policy. Pure.

A policy deals in single slots, so each width of task has one of its own, to which a node has as
many slots as it could start such tasks.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import count

from ...placement import Board, Candidate, Policy, make_policy
from ...tasks.messages import TaskSpec
from .graph import Graph, Phase

# For a routine that has not been measured.
USUAL_S = 1.0
MAX_ROUTINES = 10_000
# So that a large graph does not hold up the other actors.
QUEUED_AT_ONCE = 2000


class Estimates:
    """How long each routine has lately taken, under this leader."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def of(self, spec: TaskSpec) -> float:
        return spec.estimate_s or self._seconds.get(spec.routine, USUAL_S)

    def add(self, spec: TaskSpec, seconds: float) -> None:
        self._seconds[spec.routine] = 0.7 * self._seconds.pop(spec.routine, seconds) + 0.3 * seconds
        if len(self._seconds) > MAX_ROUTINES:
            del self._seconds[next(iter(self._seconds))]


class Agenda:
    def __init__(self, graph: Graph, estimates: Estimates) -> None:
        self.graph, self._estimates = graph, estimates
        # The numbers of the runs that are at nodes, by task.
        self.runs: dict[int, int] = {}
        self._seen, self._orders = len(graph.changes), count()
        self._unqueued = deque(at for at, t in enumerate(graph.tasks) if t.phase is Phase.READY)
        self._policies: dict[int, Policy[str]] = {}
        # By width: the tasks that its policy has, the oldest first, with their orders.
        self._queued: dict[int, OrderedDict[int, int]] = {}
        # By file: the nodes that are thought to have it, as a replica or in their caches.
        self._holders: dict[int, set[str]] = {}
        # For each task, the longest path that follows it.
        self._tails_s = [0.0] * graph.total
        for index in reversed(range(graph.total)):
            for later in graph.tasks[index].dependents:
                path_s = estimates.of(graph.tasks[later].spec) + self._tails_s[later]
                self._tails_s[index] = max(self._tails_s[index], path_s)

    def changed(self) -> list[int]:
        """The tasks that the log has moved since the last call."""
        changes, self._seen = self.graph.changes[self._seen :], len(self.graph.changes)
        self._unqueued += changes
        return changes

    def give_back(self, index: int) -> None:
        del self.runs[index]
        self._unqueued.appendleft(index)

    def widths(self, now: float) -> list[int]:
        """Of the tasks that wait; that of the oldest first, so that narrow ones do not pass it."""
        for _ in range(min(QUEUED_AT_ONCE, len(self._unqueued))):
            self._queue(self._unqueued.popleft(), now)
        return sorted(self._queued, key=lambda width: next(iter(self._queued[width].values())))

    def take(self, width: int, board: Board[str], now: float) -> tuple[int, str] | None:
        """A task and its node; or None, if the policy would rather wait."""
        while (policy := self._policies.get(width)) and (
            found := next(policy.place(board, now), None)
        ):
            index, node = found[0].id, found[1]
            del self._queued[width][index]
            if not self._queued[width]:
                del self._queued[width], self._policies[width]
            # A node may have turned up with it since.
            if self._is_due(index):
                for file in self.graph.tasks[index].spec.reads:
                    self._note_copy(file, node)
                return index, node
        return None

    def holders(self, file: int) -> set[str]:
        if file not in self._holders:
            self._holders[file] = set(self.graph.file(file)[1].homes)
        return self._holders[file]

    def wakes_at(self) -> Iterator[float]:
        return filter(None, (policy.wakes_at() for policy in self._policies.values()))

    def _note_copy(self, file: int, node: str) -> None:
        if node not in (holders := self.holders(file)):
            holders.add(node)
            for policy in self._policies.values():
                policy.copied(file)

    def _is_due(self, index: int) -> bool:
        return self.graph.tasks[index].phase is Phase.READY and index not in self.runs

    def _queue(self, index: int, now: float) -> None:
        task = self.graph.tasks[index]
        width, duration_s = task.spec.cores, self._estimates.of(task.spec)
        if not self._is_due(index) or index in self._queued.get(width, ()):
            return
        if width not in self._queued:
            self._queued[width] = OrderedDict()
            self._policies[width] = make_policy(self.graph.spec.policy)
        order = self._queued[width][index] = next(self._orders)
        inputs = [(file, self.graph.file(file)[1].size_bytes) for file in task.spec.reads]
        remaining_s = duration_s + self._tails_s[index]
        self._policies[width].add(
            Candidate(index, order, now, inputs, task.depth, duration_s, remaining_s)
        )
