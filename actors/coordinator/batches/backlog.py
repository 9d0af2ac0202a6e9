"""A running job's inputs that have no row and are at no node, and which of them go next.

First go those that a node has given back, then those on the asking node's disk, and then the lowest
indexes. So a node never waits for the sake of locality.
"""

from collections import defaultdict, deque

from shoal.actors.coordinator.messages.batches import Batch
from shoal.actors.coordinator.throughput import CostEstimate

from .job import InferenceJob
from .ranges import RangeSet


class Backlog:
    def __init__(self, job: InferenceJob) -> None:
        self.job, self.attempt = job, job.attempt
        self.cost = CostEstimate()
        self._returned, self._fresh = RangeSet(), RangeSet()
        self._homes: defaultdict[str, deque[range]] = defaultdict(deque)
        self._pages, self._total, self._released = 0, 0, len(job.released)
        self.sync()

    @property
    def size(self) -> int:
        return self._returned.size + self._fresh.size

    def sync(self) -> None:
        """Take in the job's new pages, and the duplicates that must be computed after all."""
        job, added = self.job, range(self._total, self.job.total)
        for span in job.missing.within(added):
            self._fresh.add(span)
        for span in job.waiting.within(added):
            self._fresh.remove(span)
        for index in job.released[self._released :]:
            self._fresh.add(range(index, index + 1))
        self._released = len(job.released)
        for number in range(self._pages, len(job.pages)):
            start = job.page_starts[number]
            for node, count in job.pages[number].homes:
                self._homes[node].append(range(start, start := start + count))
        self._pages, self._total = len(job.pages), job.total

    def remove(self, span: range) -> bool:
        """Take indexes out of the backlog. Returns whether any was in it."""
        return bool(self._returned.remove(span) + self._fresh.remove(span))

    def give_back(self, span: range) -> int:
        """Put back the indexes that have no row yet. Returns how many there were."""
        parts = self.job.missing.within(span)
        for part in parts:
            self._fresh.remove(part)
            self._returned.add(part)
        return sum(map(len, parts))

    def take(self, node: str, size: int, number: int) -> Batch | None:
        while span := self._next_span(node):
            first = self.job.missing.first_from(span.start)
            if first == span.start:
                batch = self.job.batch(self.job.missing.within(span[:size])[0], number)
                self.remove(batch.span)
                return batch
            # Rows have arrived for indexes that this coordinator never assigned.
            self.remove(range(span.start, self.job.total if first is None else first))
        return None

    def _next_span(self, node: str) -> range | None:
        runs = self._homes[node]
        while runs and not self._fresh.within(runs[0]):
            runs.popleft()
        at_home = self._fresh.within(runs[0])[0] if runs else None
        return next(iter(self._returned), None) or at_home or next(iter(self._fresh), None)
