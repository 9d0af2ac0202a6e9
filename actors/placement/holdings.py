"""What the policies ask of a board about a task's inputs."""

from .policy import Board, Candidate, Node


def first_free(board: Board[Node]) -> Node | None:
    return next(iter(board.free_nodes()), None)


def input_bytes(task: Candidate) -> int:
    return sum(size for _, size in task.inputs)


def objects_held(board: Board[Node], task: Candidate) -> dict[Node, int]:
    """How many of its inputs each node has. One with none is left out."""
    held: dict[Node, int] = {}
    for key, _ in task.inputs:
        for node in board.holders(key):
            held[node] = held.get(node, 0) + 1
    return held


def bytes_held(board: Board[Node], task: Candidate) -> dict[Node, int]:
    """How many bytes of its inputs each node has. One with none is left out."""
    held: dict[Node, int] = {}
    for key, size in task.inputs:
        for node in board.holders(key) if size else ():
            held[node] = held.get(node, 0) + size
    return held


def richest(held: dict[Node, int]) -> list[Node]:
    """The nodes that have the most, the lowest first."""
    most = max(held.values(), default=0)
    return sorted(node for node, amount in held.items() if amount == most)
