"""The policy that matches tasks to free slots all together, so that the fewest bytes move."""

from collections.abc import Iterator
from heapq import nsmallest
from itertools import islice

from shoal.vision.installation import is_light

from .locality import bytes_held, first_free, input_bytes, richest
from .policy import Candidate, Node, PlacementView, Policy
from .task_heap import TaskHeap

# The tasks in one assignment problem. With more free slots, the largest tasks choose first.
MAX_TASKS = 256


class TransferCost(Policy[Node]):
    task_reason = "it was among those with the most input bytes"
    node_reason = "that assignment of the tasks to the free slots moved the fewest bytes in all"

    def __init__(self) -> None:
        self._tasks: dict[Candidate, int] = {}
        self._largest = TaskHeap(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, task: Candidate) -> None:
        self._tasks[task] = input_bytes(task)
        self._largest.add(task, -self._tasks[task])

    def place(self, view: PlacementView[Node], now: float) -> Iterator[tuple[Candidate, Node]]:
        while self._tasks and first_free(view) is not None:
            for task, node in self._plan(view):
                if view.free(node) <= 0:  # the caller gave an earlier task several slots
                    break
                del self._tasks[task]
                yield task, node

    def _plan(self, view: PlacementView[Node]) -> list[tuple[Candidate, Node]]:
        # A light installation lacks the solver, so there the largest task always chooses first.
        most = min(len(self._tasks), 1 if is_light() else MAX_TASKS)
        room = {node: view.free(node) for node in islice(view.free_nodes(), most)}
        tasks = sorted(self._largest.firsts(min(most, sum(room.values()))), key=lambda t: t.order)
        held: list[dict[Node, int]] = []
        for task in tasks:
            free = {node: n for node, n in bytes_held(view, task).items() if view.free(node) > 0}
            # However the others are placed, one of its best `len(tasks)` nodes has room.
            best = nsmallest(len(tasks), ((-amount, node) for node, amount in free.items()))
            held.append({node: free[node] for _, node in best})
            room.update((node, view.free(node)) for _, node in best)
        room = dict(sorted(room.items()))
        return list(zip(tasks, _first_choices(held, room) or _solve(held, room), strict=True))


def _first_choices(held: list[dict[Node, int]], room: dict[Node, int]) -> list[Node] | None:
    """Give each task a node that is best for it, or return None if they conflict."""
    left, nodes = dict(room), []
    for amounts in held:
        node = next((node for node in richest(amounts) or left if left[node]), None)
        if node is None:
            return None
        left[node] -= 1
        nodes.append(node)
    return nodes


def _solve(held: list[dict[Node, int]], room: dict[Node, int]) -> list[Node]:
    # Imported here, so that a node's control process loads them only for this policy.
    import numpy as np
    from scipy.optimize import linear_sum_assignment

    count, nodes = len(held), list(room)
    places = {node: index for index, node in enumerate(nodes)}
    saved = np.zeros((count, len(nodes)))
    for row, amounts in enumerate(held):
        saved[row, [places[node] for node in amounts]] = list(amounts.values())
    # A tie-break of under a byte in all: among equal plans, earlier tasks get the lower nodes.
    saved -= np.outer(np.arange(count, 0, -1), np.arange(len(nodes))) / (count**2 * len(nodes))
    slots = np.repeat(np.arange(len(nodes)), [min(free, count) for free in room.values()])
    _, columns = linear_sum_assignment(saved[:, slots], maximize=True)
    return [nodes[at] for at in slots[columns]]
