"""Delay scheduling: a task waits a while for the node that has most of its inputs.

A task that waits is filed under what could end its wait: its nodes, its inputs and its deadline.
So a call looks only at tasks for which something has changed, however many wait.
"""

from collections.abc import Hashable, Iterator
from itertools import islice

from .holdings import first_free, objects_held, richest
from .line import Line
from .policy import Board, Candidate, Node, Policy

# The tasks that one call may set waiting, and that one new copy may stir.
MAX_STEPS = 2_000


class Delay(Policy[Node]):
    def __init__(self, max_delay_s: float = 1.0) -> None:
        self._max_delay_s = max_delay_s
        self._unseen: set[Candidate] = set()
        self._waiting: set[Candidate] = set()
        self._arrivals = Line(self._unseen)
        self._by_age = Line(self._waiting)
        self._by_node: dict[Node, Line] = {}
        self._by_input: dict[Hashable, dict[Candidate, None]] = {}
        self._now = 0.0
        self._is_behind = False

    def __len__(self) -> int:
        return len(self._unseen) + len(self._waiting)

    def add(self, task: Candidate) -> None:
        self._unseen.add(task)
        self._arrivals.add(task)

    def copied(self, key: Hashable) -> None:
        for task in list(islice(self._by_input.get(key, ()), MAX_STEPS)):
            self._remove(task)
            self.add(task)

    def place(self, board: Board[Node], now: float) -> Iterator[tuple[Candidate, Node]]:
        self._now, self._is_behind = now, False
        steps = 0
        while (first := first_free(board)) is not None and (task := self._next(board)):
            best = richest(objects_held(board, task))
            node = next((node for node in best if board.free(node) > 0), None)
            self._remove(task)
            if node is not None:
                yield task, node
            elif not best or now >= self._deadline(task):
                yield task, first
            else:
                self._wait(task, best)
                if (steps := steps + 1) == MAX_STEPS:
                    self._is_behind = True
                    return

    def wakes_at(self) -> float | None:
        if self._is_behind:
            return self._now
        # One whose wait is over lacks only a free slot.
        oldest = self._by_age.first()
        return self._deadline(oldest) if oldest and self._deadline(oldest) > self._now else None

    def _deadline(self, task: Candidate) -> float:
        return task.runnable_at + self._max_delay_s

    def _next(self, board: Board[Node]) -> Candidate | None:
        """The earliest task that is new, or whose wait may be over. It leaves its line."""
        lines = [self._arrivals]
        if (oldest := self._by_age.first()) and self._now >= self._deadline(oldest):
            lines.append(self._by_age)
        elif not oldest:
            self._by_node.clear()
        for node in self._awaited_and_free(board):
            if self._by_node[node].first():
                lines.append(self._by_node[node])
            else:
                del self._by_node[node]
        heads = [(task.order, at) for at, line in enumerate(lines) if (task := line.first())]
        return lines[min(heads)[1]].pop() if heads else None

    def _awaited_and_free(self, board: Board[Node]) -> list[Node]:
        # Either may be thousands of nodes, so the shorter is gone through.
        free = list(islice(board.free_nodes(), len(self._by_node) + 1))
        if len(free) <= len(self._by_node):
            return [node for node in free if node in self._by_node]
        present = board.nodes()
        return [node for node in self._by_node if node in present and board.free(node) > 0]

    def _wait(self, task: Candidate, nodes: list[Node]) -> None:
        self._waiting.add(task)
        self._by_age.add(task, task.runnable_at)
        for node in nodes:
            if node not in self._by_node:
                self._by_node[node] = Line(self._waiting)
            self._by_node[node].add(task)
        for key, _ in task.inputs:
            self._by_input.setdefault(key, {})[task] = None

    def _remove(self, task: Candidate) -> None:
        self._unseen.discard(task)
        if task in self._waiting:
            self._waiting.remove(task)
            for key in {key for key, _ in task.inputs}:
                del self._by_input[key][task]
                if not self._by_input[key]:
                    del self._by_input[key]
