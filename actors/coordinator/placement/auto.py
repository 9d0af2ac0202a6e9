"""The default policy: the longest remaining path first, where it would finish earliest.

When the first task in line has a better node than any that is free, one of three things happens:

1. A task of nearly its priority, whose inputs are on a free node, goes ahead of it. No slot idles.
2. It waits, if the better node should be free before the copy would be over. The estimate may be
   wrong, so it gives up after twice the copy's time.
3. It starts, and its inputs are copied.

A call looks at a bounded number of tasks: each is filed once under the nodes that suit it best.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heapreplace
from itertools import islice
from math import inf

from .delay_queue import DelayingPolicy
from .locality import bytes_held, fetch_time_s, first_free, richest
from .policy import Candidate, Node, PlacementView
from .task_heap import TaskHeap

# The seconds of remaining path that are given up to save a second of copying.
COPY_WEIGHT = 20
# A task waits at most this many times as long as its copy would take.
MAX_WAIT_FACTOR = 2
# The tasks that may wait for one node.
MAX_BOOKED = 32
# In one decision: the tasks that are filed or set waiting, and the nodes that are looked at.
MAX_STEPS = 256
MAX_NODES = 16

LONGEST_PATH = "it had the longest path still ahead of it"
OVERTOOK = "its inputs were on a free node, and those of the task ahead of it were not"
MOST_BYTES = "no node had more of its input bytes"
ALL_ALIKE = "it was free, and no node had more of its inputs than another"
COPY_IS_QUICKER = "copying its inputs there should be quicker than waiting for a node that had more"
WAIT_RAN_OUT = "it was the best free node when the wait for a better one ran out"


class Auto(DelayingPolicy[Node]):
    batches_updates = True

    def __init__(self) -> None:
        super().__init__()
        self._unfiled: deque[Candidate] = deque()
        self._by_node: dict[Node, TaskHeap] = {}
        self._booked: dict[Node, list[Candidate]] = {}
        # Kept until a task starts, so that waiting again does not extend its deadline.
        self._deadlines: dict[Candidate, float] = {}

    def add(self, task: Candidate) -> None:
        self._tasks.add(task)
        self._heap.add(task, -task.remaining_s)
        if task.inputs:
            self._unfiled.append(task)

    def place(self, view: PlacementView[Node], now: float) -> Iterator[tuple[Candidate, Node]]:
        self._now, self._is_behind = now, False
        while self._tasks and (first := first_free(view)) is not None:
            self._file(view)
            if not (choice := self._choose(view, now, first)):
                return
            self._tasks.remove(choice[0])
            self._deadlines.pop(choice[0], None)
            self._delay_queue.discard(choice[0])
            if not self._tasks:
                self._by_node.clear()
                self._booked.clear()
            yield choice

    def _file(self, view: PlacementView[Node]) -> None:
        for _ in range(min(len(self._unfiled), MAX_STEPS)):
            task = self._unfiled.popleft()
            if task not in self._tasks:
                continue
            for node in richest(bytes_held(view, task))[:MAX_NODES]:
                if node not in self._by_node:
                    self._by_node[node] = TaskHeap(self._tasks)
                self._by_node[node].add(task, fetch_time_s(view, task, node) - task.remaining_s)

    def _choose(
        self, view: PlacementView[Node], now: float, first: Node
    ) -> tuple[Candidate, Node] | None:
        for _ in range(MAX_STEPS):
            for released in self._delay_queue.release(view, now):
                self._heap.add(released, -released.remaining_s)
            if not (task := self._heap.first()):
                return None
            held = bytes_held(view, task)
            node = self._best_free(view, held, first)
            self.task_reason, self.node_reason = LONGEST_PATH, MOST_BYTES if held else ALL_ALIKE
            if not (avoidable_bytes := max(held.values(), default=0) - held.get(node, 0)):
                return task, node
            if rival := self._local_alternative(view, task, view.transfer_s(avoidable_bytes)):
                self.task_reason, self.node_reason = OVERTOOK, MOST_BYTES
                return rival
            if not self._sets_waiting(view, now, task, node, richest(held)[:MAX_NODES]):
                has_waited = now >= self._deadlines.get(task, inf)
                self.node_reason = WAIT_RAN_OUT if has_waited else COPY_IS_QUICKER
                return task, node
            self._heap.pop()
        self._is_behind = True
        return None

    def _best_free(self, view: PlacementView[Node], held: dict[Node, int], first: Node) -> Node:
        """Choose the free node that has most of a task's inputs, preferring one that no other task
        suits.
        """
        free = {node: amount for node, amount in held.items() if view.free(node) > 0}
        for node in islice(richest(free) or view.free_nodes(), MAX_NODES):
            if node not in self._by_node or not self._by_node[node].first():
                return node
        return richest(free)[0] if free else first

    def _local_alternative(
        self, view: PlacementView[Node], task: Candidate, saved_s: float
    ) -> tuple[Candidate, Node] | None:
        """The best task that a free node suits, if it is important enough to go before `task`."""
        heads = [
            (head, node)
            for node in islice(view.free_nodes(), MAX_NODES)
            if node in self._by_node and (head := self._by_node[node].first()) and head is not task
        ]
        best = min(heads, key=lambda each: (-each[0].remaining_s, each[0].order), default=None)
        least_s = task.remaining_s - COPY_WEIGHT * saved_s
        return best if best and best[0].remaining_s >= least_s else None

    def _sets_waiting(
        self, view: PlacementView[Node], now: float, task: Candidate, free: Node, better: list[Node]
    ) -> bool:
        """Make a task wait for a better node, if that should be free before a copy ends."""
        fetch_s = fetch_time_s(view, task, free)
        deadline = self._deadlines.get(task, now + MAX_WAIT_FACTOR * fetch_s)
        if now >= deadline or task in self._delay_queue:
            return False
        begins_at, node = min(
            (self._next_turn(view, now, node) + fetch_time_s(view, task, node), node)
            for node in better
        )
        if begins_at >= now + fetch_s:
            return False
        self._deadlines[task] = deadline
        self._booked[node].append(task)
        self._delay_queue.add(task, better, deadline, -task.remaining_s)
        return True

    def _next_turn(self, view: PlacementView[Node], now: float, node: Node) -> float:
        """Estimate when a node will have a free slot, once the tasks that wait for it have had
        theirs.
        """
        booked = [task for task in self._booked.get(node, ()) if task in self._delay_queue]
        self._booked[node] = booked
        # A task that is late is taken to need as long again.
        ends = sorted(now + abs(end - now) for end in view.freed_at(node))
        if not ends or len(booked) >= MAX_BOOKED:
            return inf
        for task in booked:
            heapreplace(ends, ends[0] + task.duration_s)
        return ends[0]
