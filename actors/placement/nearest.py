"""For work that nodes ask for, and that is too fine to be worth a wait: inference batches."""

from collections.abc import Iterator
from functools import partial

from .holdings import first_free
from .policy import Board, Candidate, Node, Policy


class Nearest(Policy[Node]):
    """Each free node takes the task of which it misses the fewest bytes. For a few at a time."""

    def __init__(self) -> None:
        self._tasks: list[Candidate] = []

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, task: Candidate) -> None:
        self._tasks.append(task)

    def place(self, board: Board[Node], now: float) -> Iterator[tuple[Candidate, Node]]:
        def distance(task: Candidate, node: Node) -> tuple[int, int]:
            missing = (size for key, size in task.inputs if node not in board.holders(key))
            return sum(missing), task.order

        while self._tasks and (node := first_free(board)) is not None:
            self._tasks.remove(task := min(self._tasks, key=partial(distance, node=node)))
            yield task, node
