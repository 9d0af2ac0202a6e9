"""The default policy: the longest remaining path first, where it would finish earliest."""

from collections.abc import Iterator

from .holdings import bytes_held, first_free, richest
from .line import Line
from .policy import Board, Candidate, Node, Policy


class Auto(Policy[Node]):
    gathers_news = True

    def __init__(self) -> None:
        self._tasks: set[Candidate] = set()
        self._line = Line(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, task: Candidate) -> None:
        self._tasks.add(task)
        self._line.add(task, -task.remaining_s)

    def place(self, board: Board[Node], now: float) -> Iterator[tuple[Candidate, Node]]:
        while (first := first_free(board)) is not None and (task := self._line.pop()):
            held = {node: n for node, n in bytes_held(board, task).items() if board.free(node) > 0}
            self._tasks.remove(task)
            yield task, richest(held)[0] if held else first
