"""Which node has which batch. Pure, and never logged: a new coordinator learns it from the nodes.

Each index of a running job that has no row yet is either waiting here or in one node's batch. A
batch leaves its node when all its rows are committed. Jobs are served oldest first.
"""

import math
from dataclasses import dataclass, field

from .jobs import Job, JobTable
from .messages import Batch
from .ranges import RangeSet

# For each slot: one running, one waiting in the worker, and one whose rows are being committed.
BATCHES_PER_SLOT = 3
# Long enough to hide the cost of a commit; short enough that an interruption loses little.
BATCH_SECONDS = 1.0
LAST_BATCH_SECONDS = 0.1
FIRST_BATCH_SIZE = 4
COST_SMOOTHING = 0.2


@dataclass
class _Node:
    slots: int
    batches: list[Batch] = field(default_factory=list)


class Dispatch:
    def __init__(self, table: JobTable) -> None:
        self._jobs = table.jobs
        self.nodes: dict[str, _Node] = {}
        self._waiting: dict[tuple[str, int], RangeSet] = {}  # by job and attempt
        self._seconds_per_input: dict[str, float] = {}

    def offer(self, name: str, slots: int, held: tuple[Batch, ...]) -> None:
        if name in self.nodes:
            self.nodes[name].slots = slots
            return
        self._follow_jobs()
        # What an earlier coordinator assigned stays put, so that it is not computed twice.
        kept = [
            batch
            for batch in filter(self._is_wanted, held)
            if self._waiting[batch.job, batch.attempt].remove(_span(batch))
        ]
        self.nodes[name] = _Node(slots, kept)

    def measure(self, job: str, count: int, seconds: float) -> None:
        cost = self._seconds_per_input.get(job, seconds / count)
        self._seconds_per_input[job] = cost + COST_SMOOTHING * (seconds / count - cost)

    def plan(self) -> list[str]:
        """Retire finished batches and hand out new ones. Returns the nodes that are affected."""
        self._follow_jobs()
        before = {name: node.batches for name, node in self.nodes.items()}
        for node in self.nodes.values():
            node.batches = [batch for batch in node.batches if self._is_wanted(batch)]
        # Level by level, so that a small job spreads over the nodes.
        for level in range(1, BATCHES_PER_SLOT + 1):
            for node in self.nodes.values():
                while len(node.batches) < level * node.slots and (batch := self._next_batch()):
                    node.batches.append(batch)
        return [name for name, node in self.nodes.items() if node.batches != before[name]]

    def _follow_jobs(self) -> None:
        running = (
            ((id, job.attempt), job) for id, job in self._jobs.items() if job.state == "running"
        )
        self._waiting = {
            key: self._waiting[key] if key in self._waiting else job.missing.copy()
            for key, job in running
        }

    def _is_wanted(self, batch: Batch) -> bool:
        is_current = (batch.job, batch.attempt) in self._waiting
        return is_current and bool(self._jobs[batch.job].missing.within(_span(batch)))

    def _next_batch(self) -> Batch | None:
        for (id, _), waiting in self._waiting.items():
            job = self._jobs[id]
            while waiting.size:
                span = next(iter(waiting))
                if (first := job.missing.first_from(span.start)) == span.start:
                    batch = job.batch(
                        job.missing.within(span[: self._batch_size(job, waiting.size)])[0]
                    )
                    waiting.remove(_span(batch))
                    return batch
                # Rows have arrived for indexes that this coordinator never assigned.
                waiting.remove(range(span.start, job.total if first is None else first))
        return None

    def _batch_size(self, job: Job, waiting: int) -> int:
        cost = self._seconds_per_input.get(job.spec.id)
        size = job.spec.batch_size or (BATCH_SECONDS / cost if cost else FIRST_BATCH_SIZE)
        # Batches shrink towards the end, so that the workers finish together.
        share = waiting / (BATCHES_PER_SLOT * sum(node.slots for node in self.nodes.values()))
        return math.ceil(min(size, max(share, LAST_BATCH_SECONDS / cost if cost else 1)))


def _span(batch: Batch) -> range:
    return range(batch.first, batch.first + batch.count)
