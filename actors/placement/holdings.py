"""What the policies ask of a board about a task's inputs."""

from collections.abc import Hashable, Iterable

from .policy import Board, Candidate, Node


def first_free(board: Board[Node]) -> Node | None:
    return next(iter(board.free_nodes()), None)


def input_bytes(task: Candidate) -> int:
    return sum(size for _, size in task.inputs)


def objects_held(board: Board[Node], task: Candidate) -> dict[Node, int]:
    return _tally(board, ((key, 1) for key, _ in task.inputs))


def bytes_held(board: Board[Node], task: Candidate) -> dict[Node, int]:
    return _tally(board, task.inputs)


def fetch_time_s(board: Board[Node], task: Candidate, node: Node) -> float:
    """To bring a node the inputs that it lacks. Copies run in parallel."""
    lacking = [size for key, size in task.inputs if node not in board.holders(key)]
    return board.transfer_s(max(lacking)) if lacking else 0.0


def richest(held: dict[Node, int]) -> list[Node]:
    """The nodes that have the most, the lowest first."""
    most = max(held.values(), default=0)
    return sorted(node for node, amount in held.items() if amount == most)


def _tally(board: Board[Node], inputs: Iterable[tuple[Hashable, int]]) -> dict[Node, int]:
    """What each node has, but for what all have. A node with nothing is left out."""
    held: dict[Node, int] = {}
    everywhere = len(board.nodes())
    for key, amount in inputs:
        if amount and len(holders := board.holders(key)) < everywhere:
            for node in holders:
                held[node] = held.get(node, 0) + amount
    return held
