"""A running graph's tasks that are ready and at no node, queued in its placement policy.

A policy places tasks of one slot, so there is a policy for each number of slots that tasks need. To
it, a node has as many slots as it could start such tasks. A task for which a node's wall time turns
out too short moves to a policy that sees only the nodes with longer.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import NamedTuple

from shoal.actors.coordinator.placement import Candidate, PlacementView, Policy, make_policy
from shoal.actors.coordinator.placement.estimates import Estimates
from shoal.actors.tasks.messages import TaskSpec

from .folders import FolderFinder, FolderSearch
from .graph import Graph, TaskPhase

# Limits on the work of one call, so that a large graph does not hold up the other actors.
QUEUED_AT_ONCE = 2000
MOVED_AT_ONCE = 200
LINKS_AT_ONCE = 100_000
SEARCHES_AT_ONCE = 200


class ResourceRequest(NamedTuple):
    """What a task needs of a node."""

    cores: int
    # The wall time that the node must have left.
    seconds: float = 0.0
    # For a task with a folder: the nodes that have it. If there are none, any node will do.
    nodes: frozenset[str] | None = None
    # How many such nodes it needs at once.
    parts: int = 1


class ReadyQueue:
    def __init__(self, graph: Graph, estimates: Estimates, folders: FolderFinder) -> None:
        self.graph, self._estimates = graph, estimates
        self._folders, self._folders_revision = folders, folders.revision
        # The tasks that wait for the nodes to say which of them have their folders.
        self._searching: dict[FolderSearch, list[int]] = {}
        # By task: the search whose answers it is about to be queued by.
        self._settled: dict[int, FolderSearch] = {}
        # The numbers of the runs or gangs that are at nodes, by task.
        self.runs: dict[int, int] = {}
        self._seen, self._orders = len(graph.changes), count()
        self._unqueued = deque(
            index for index, t in enumerate(graph.tasks) if t.phase is TaskPhase.READY
        )
        self._policies: dict[ResourceRequest, Policy[str]] = {}
        # By shape: the tasks that its policy has, the oldest first, with their orders.
        self._queued: dict[ResourceRequest, OrderedDict[int, int]] = {}
        # By task: the wall time that it has turned out to need.
        self._least_s: dict[int, float] = {}
        # By file: the nodes that are thought to have it, as a replica or in their caches.
        self._holders: dict[int, set[str]] = {}
        # For each task, the longest path that follows it.
        self._tails_s = [0.0] * graph.total
        self._tracing = self._trace_tails() if graph.spec.policy == "auto" else iter(())
        # By shape: since when nodes have been kept free for it.
        self.reserved_at: dict[ResourceRequest, float] = {}

    def changed(self) -> list[int]:
        """The tasks that the log has moved since the last call."""
        changes, self._seen = self.graph.changes[self._seen :], len(self.graph.changes)
        self._unqueued += changes
        return changes

    def give_back(self, index: int) -> None:
        del self.runs[index]
        self._unqueued.appendleft(index)

    def cut_short(self, index: int, lasted_s: float) -> None:
        """Record that a node's wall time ended during a task, so that it gets a longer one."""
        self._least_s[index] = _rounded_up(max(self._least_s.get(index, 0), 1.05 * lasted_s + 1))

    def shapes(self, now: float) -> list[ResourceRequest]:
        """List the resource requests of the waiting tasks, oldest first, so that narrow tasks do
        not starve wide ones.
        """
        if next(self._tracing, False):
            return []
        self._sync_searches(now)
        for _ in range(min(QUEUED_AT_ONCE, len(self._unqueued))):
            if len(self._searching) >= SEARCHES_AT_ONCE:
                break
            self._queue(self._unqueued.popleft(), now)
        return sorted(self._queued, key=lambda shape: next(iter(self._queued[shape].values())))

    def unplaced_shapes(self) -> list[ResourceRequest]:
        """Return the shape of one task for each folder that the nodes are still looking for."""
        firsts = (self.graph.tasks[indexes[0]] for indexes in self._searching.values())
        return [ResourceRequest(task.spec.cores, parts=task.spec.nodes) for task in firsts]

    def count(self, shape: ResourceRequest) -> int:
        return len(self._queued[shape])

    def take(
        self,
        shape: ResourceRequest,
        view: PlacementView[str],
        times_s: Callable[[str], tuple[float, float]],
        now: float,
    ) -> tuple[int, str] | None:
        """Return the next task and its node, or None if the policy would rather wait.

        `times_s` gives the wall time that a node has left, and all that it had.
        """
        for _ in range(MOVED_AT_ONCE):
            if not (found := self._pop(shape, view, now)):
                return None
            (index, node), spec = found, self.graph.tasks[found[0]].spec
            left_s, life_s = times_s(node)
            # A node may have reported a run of this task since it was queued.
            if self._is_due(index) and (least_s := self._needed_s(spec, life_s)) > left_s:
                self._least_s[index] = _rounded_up(least_s)
                self._queue(index, now)
            elif self._is_due(index):
                for file in spec.reads:
                    self._note_copy(file, node)
                return index, node
        return None

    def holders(self, file: int) -> set[str]:
        if file not in self._holders:
            self._holders[file] = set(self.graph.file(file)[1].homes)
        return self._holders[file]

    def wakes_at(self) -> Iterator[float]:
        return filter(None, (policy.wakes_at() for policy in self._policies.values()))

    def _needed_s(self, spec: TaskSpec, life_s: float) -> float:
        """The wall time that it needs. A mere measurement never rules out a node that is new."""
        measured_s = min(self._estimates.measured_s(spec), life_s / 2)
        return spec.estimate_s or spec.time_limit_s or measured_s

    def _trace_tails(self) -> Iterator[bool]:
        """Compute the longest path that follows each task, yielding now and then to let other work
        run.
        """
        tasks, paths_s, links = self.graph.tasks, [0.0] * self.graph.total, 0
        for index in reversed(range(len(tasks))):
            later = tasks[index].dependents
            self._tails_s[index] = max(map(paths_s.__getitem__, later), default=0.0)
            paths_s[index] = self._tails_s[index] + self._estimates.of(tasks[index].spec)
            links = links + 10 + len(later)
            if links > LINKS_AT_ONCE:
                links = 0
                yield True

    def _pop(
        self, shape: ResourceRequest, view: PlacementView[str], now: float
    ) -> tuple[int, str] | None:
        policy = self._policies.get(shape)
        if not (found := next(policy.place(view, now), None) if policy else None):
            return None
        del self._queued[shape][found[0].id]
        if not self._queued[shape]:
            del self._queued[shape], self._policies[shape]
        return found[0].id, found[1]

    def _note_copy(self, file: int, node: str) -> None:
        holders = self.holders(file)
        if node not in holders:
            holders.add(node)
            for policy in self._policies.values():
                policy.copied(file)

    def _is_due(self, index: int) -> bool:
        return self.graph.tasks[index].phase is TaskPhase.READY and index not in self.runs

    def _sync_searches(self, now: float) -> None:
        """Put back in line the tasks whose folders' nodes have become known, or have changed."""
        again: list[int] = []
        if self._folders_revision != self._folders.revision:
            self._folders_revision = self._folders.revision
            for shape in [shape for shape in self._queued if shape.nodes is not None]:
                again += self._queued.pop(shape)
                del self._policies[shape]
            again += chain.from_iterable(self._searching.values())
            self._searching, self._settled = {}, {}
        for search in [
            search for search in self._searching if self._folders.is_settled(search, now)
        ]:
            indexes = self._searching.pop(search)
            self._settled |= dict.fromkeys(indexes, search)
            again += indexes
        self._unqueued.extendleft(reversed(again))

    def _queue(self, index: int, now: float) -> None:
        task, search, nodes = self.graph.tasks[index], self._settled.pop(index, None), None
        if not self._is_due(index) or any(index in queued for queued in self._queued.values()):
            return
        if task.spec.folder:
            search = search or self._folders.search(task.spec.folder, now)
            if not self._folders.is_settled(search, now):
                self._searching.setdefault(search, []).append(index)
                return
            nodes = self._folders.choose_nodes(search, task.spec.cores)
            if len(nodes) < task.spec.nodes:
                nodes = frozenset()
        least_s = self._least_s.get(index, 0.0)
        shape = ResourceRequest(task.spec.cores, least_s, nodes, task.spec.nodes)
        duration_s = self._estimates.of(task.spec)
        if shape not in self._queued:
            self._queued[shape] = OrderedDict()
            self._policies[shape] = make_policy(self.graph.spec.policy)
        order = self._queued[shape][index] = next(self._orders)
        inputs = [(file, self.graph.file(file)[1].size_bytes) for file in task.spec.reads]
        remaining_s = duration_s + self._tails_s[index]
        self._policies[shape].add(
            Candidate(index, order, now, inputs, task.depth, duration_s, remaining_s)
        )


def _rounded_up(seconds: float) -> float:
    """Round up to two digits, so that there are few different requests."""
    step: float = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return math.ceil(seconds / step) * step
