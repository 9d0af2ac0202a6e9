"""A heap of tasks with lazy deletion, since a task in it may be taken from elsewhere."""

from collections.abc import Collection
from heapq import heapify, heappop, heappush

from .policy import Candidate

# The rank, the order, and an identity that keeps tasks themselves from being compared.
Entry = tuple[float, int, int, Candidate]


class TaskHeap:
    """A heap of the tasks that are still in `present`. The others are dropped as they are met."""

    def __init__(self, present: Collection[Candidate]) -> None:
        self._present = present
        self._heap: list[Entry] = []

    def add(self, task: Candidate, rank: float = 0.0) -> None:
        """Add a task.

        The lowest rank is first, and among equals the task that became runnable first.
        """
        heappush(self._heap, (rank, task.order, id(task), task))
        # Compact the heap, or removed tasks would pile up behind one that stays at the top.
        if len(self._heap) > 64 + 2 * len(self._present):
            self._heap = list({entry for entry in self._heap if entry[-1] in self._present})
            heapify(self._heap)

    def first(self) -> Candidate | None:
        heap = self._heap
        while heap and heap[0][-1] not in self._present:
            heappop(heap)
        return heap[0][-1] if heap else None

    def pop(self) -> Candidate | None:
        return heappop(self._heap)[-1] if self.first() else None

    def firsts(self, count: int) -> list[Candidate]:
        """Return the first tasks without removing them."""
        entries: list[Entry] = []
        while len(entries) < count and self.first():
            entry = heappop(self._heap)
            if not entries or entries[-1] != entry:  # one that left and came back is there twice
                entries.append(entry)
        for entry in entries:
            heappush(self._heap, entry)
        return [entry[-1] for entry in entries]
