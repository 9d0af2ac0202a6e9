"""Which worker has which images, and which image is to blame when a worker dies.

A worker does its slices in order, so only the first can have killed it. The images of that slice
are tried again one by one. An image is given up only after it has killed two workers that had done
nothing else, since earlier work could otherwise be the cause.
"""

import math
from bisect import insort
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count

from shoal.actors.coordinator.messages.batches import Batch
from shoal.actors.inference.formats import InputPage

STRIKES_TO_FAIL = 2


@dataclass(frozen=True)
class BatchSlice:
    """Consecutive inputs of a batch."""

    batch: Batch
    first: int
    page: InputPage
    needs_fresh_worker: bool = False
    strikes: int = 0
    needs_gpu: bool = False

    @property
    def count(self) -> int:
        return len(self.page.files)

    def part(self, offset: int, count: int) -> "BatchSlice":
        return replace(self, first=self.first + offset, page=self.page.part(offset, count))


@dataclass
class WorkerState:
    """What one worker holds, by ticket."""

    slices: dict[int, BatchSlice] = field(default_factory=dict)
    last_ticket: int = 0
    delivered: int = 0  # of the first slice
    loaded_job: str | None = None
    # The job of the last slice that it took.
    latest_job: str | None = None
    # Whether gateways have been told of it, so that a request may be what kills it.
    has_served: bool = False
    # Whether it has a served model now, and so takes a slot whether or not it has slices.
    is_serving: bool = False
    may_use_gpu: bool = True

    def may_take(self, batch_slice: BatchSlice) -> bool:
        return self.may_use_gpu or not batch_slice.needs_gpu

    @property
    def is_fresh(self) -> bool:
        return self.last_ticket == 0 and not self.has_served

    def allow_requests(self) -> bool:
        """Let the worker take online requests, unless it is testing a suspect image.

        Returns whether it may.
        """
        self.has_served |= not any(
            batch_slice.needs_fresh_worker for batch_slice in self.slices.values()
        )
        return self.has_served

    @property
    def current(self) -> BatchSlice | None:
        return next(iter(self.slices.values()), None)

    @property
    def is_loading(self) -> bool:
        """Whether the worker is still starting, or is loading its current slice's model."""
        return self.last_ticket == 0 or (
            self.current is not None and self.current.batch.job != self.loaded_job
        )


class WorkQueue:
    def __init__(self) -> None:
        self.worker_states: dict[str, WorkerState] = {}
        # The most workers that may have slices, while tasks have the other slots.
        self._limit = math.inf
        # The whole assignment, so that what has been done or given up is not begun again.
        self._assigned: set[Batch] = set()
        # Each with its place in the order of work.
        self._wanted: dict[Batch, int] = {}
        self._places = count()
        self._awaited: set[Batch] = set()
        self._queue: list[BatchSlice] = []
        self._for_fresh: deque[BatchSlice] = deque()
        self._times_passed = 0
        self._computed: Counter[Batch] = Counter()
        self._unsaved: Counter[Batch] = Counter()

    def assign(self, batches: Iterable[Batch]) -> list[Batch]:
        """Take the node's whole assignment. Returns the new batches, whose pages `add` needs."""
        batches = list(batches)
        new = [batch for batch in batches if batch not in self._assigned]
        self._assigned = set(batches)
        self._wanted |= zip(new, self._places, strict=False)
        self._awaited.update(new)
        self._keep_only(self._assigned)
        return new

    def give_up(self, job: str, attempt: int) -> None:
        self._keep_only({b for b in self._wanted if (b.job, b.attempt) != (job, attempt)})

    def make_way(self, batch: Batch) -> None:
        """Give up other jobs' later batches that workers took while this one was fetched."""
        taken = (
            batch_slice.batch
            for worker_state in self.worker_states.values()
            for batch_slice in worker_state.slices.values()
        )
        place = self._wanted.get(batch, math.inf)
        later = {b for b in taken if b.job != batch.job and self._wanted.get(b, -1) > place}
        self._keep_only(self._wanted.keys() - later)

    def limit_to(self, workers: float) -> None:
        """Limit how many workers may compute, and give up the batches of the surplus ones."""
        self._limit = workers
        busy = sorted(self._busy(), key=lambda worker_state: not worker_state.is_serving)
        surplus = busy[int(min(workers, len(busy))) :]
        theirs = {
            batch_slice.batch
            for worker_state in surplus
            for batch_slice in worker_state.slices.values()
        }
        self._keep_only(self._wanted.keys() - theirs)

    def wants(self, batch: Batch) -> bool:
        return batch in self._wanted

    def add(self, batch: Batch, page: InputPage, needs_gpu: bool = False) -> None:
        """Queue a batch whose inputs have been fetched. `page` has just those inputs."""
        self._awaited.discard(batch)
        self._put_back([BatchSlice(batch, batch.first, page, needs_gpu=needs_gpu)])

    def held(self) -> dict[Batch, int]:
        """The batches that the node is not done with, and how much of each it has computed."""
        in_hand = (
            batch_slice
            for worker_state in self.worker_states.values()
            for batch_slice in worker_state.slices.values()
            if batch_slice is worker_state.current or self.wants(batch_slice.batch)
        )
        slices = chain(in_hand, self._for_fresh, self._queue)
        batches = chain((batch_slice.batch for batch_slice in slices), self._awaited, self._unsaved)
        held = {batch: self._computed[batch] for batch in sorted(batches, key=lambda b: b.number)}
        self._computed = Counter(held)
        return held

    def unwanted(self) -> Iterator[tuple[str, int]]:
        """The workers and tickets of the slices that should be cancelled."""
        for worker, worker_state in self.worker_states.items():
            yield from (
                (worker, t)
                for t, batch_slice in worker_state.slices.items()
                if not self.wants(batch_slice.batch)
            )

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._for_fresh) + len(self._awaited)

    def next_batch_slice(self) -> BatchSlice | None:
        return next(iter(self._for_fresh or self._queue), None)

    def next_without_worker(self) -> BatchSlice | None:
        """A waiting slice that none of the living workers can ever take."""
        if self._for_fresh and not any(
            worker_state.is_fresh for worker_state in self.worker_states.values()
        ):
            return self._for_fresh[0]
        return None if self.worker_states else self.next_batch_slice()

    def active_workers(self) -> list[str]:
        """List the workers that take a slot, by serving a model or by computing."""
        worker_states = self.worker_states.items()
        return [
            worker
            for worker, worker_state in worker_states
            if worker_state.is_serving or self._is_busy(worker_state)
        ]

    def needs_worker(self, may_use_gpu: bool = True) -> bool:
        """Whether there is work for a new worker, which may or may not be one for a GPU."""
        states = self.worker_states.values()
        room = self._limit - len(self._busy())
        if min(room, len(self._for_fresh)) > sum(one.is_fresh for one in states):
            return True
        for_gpu = sum(batch_slice.needs_gpu for batch_slice in self._queue)
        idle_with_gpu = sum(one.may_use_gpu and not one.slices for one in states)
        if may_use_gpu and min(room, for_gpu) > idle_with_gpu:
            return True
        slices = len(self._queue) + len(self._for_fresh) - (0 if may_use_gpu else for_gpu)
        return min(room, slices) > self._idle()

    def take(self, worker: str, ticket: int) -> BatchSlice | None:
        worker_state = self.worker_states[worker]
        if ticket <= worker_state.last_ticket:
            return worker_state.slices.get(ticket)
        # Every waiting worker asks at each change, and counting the busy ones is not free.
        if not (self._queue or self._for_fresh):
            return None
        room = self._limit - sum(other is not worker_state for other in self._busy())
        if room < 1:
            return None
        if worker_state.is_fresh and self._for_fresh:
            worker_state.slices[ticket] = self._for_fresh.popleft()
        elif not self._has_slot_for(worker):
            return None
        elif (place := self._next_position(worker_state, room)) is not None:
            worker_state.slices[ticket] = self._queue.pop(place)
        else:
            return None
        worker_state.last_ticket = ticket
        worker_state.latest_job = worker_state.slices[ticket].batch.job
        return worker_state.slices[ticket]

    def deliver(self, worker: str, ticket: int, offset: int, count: int) -> BatchSlice | None:
        """Record a worker's results.

        Returns the slice that they are for, or None if they are a repeat.
        """
        worker_state = self.worker_states[worker]
        batch_slice = worker_state.slices.get(ticket)
        if batch_slice is None or offset != worker_state.delivered:
            return None
        assert batch_slice is worker_state.current and offset + count <= batch_slice.count
        worker_state.delivered += count
        if worker_state.delivered == batch_slice.count:
            self.end(worker, ticket)
        return self._answered(batch_slice.part(offset, count))

    def end(self, worker: str, ticket: int) -> BatchSlice | None:
        """Take a slice away from a worker. Returns None if that has been done already."""
        worker_state = self.worker_states[worker]
        if batch_slice := worker_state.slices.pop(ticket, None):
            worker_state.delivered = 0
        return batch_slice

    def settle(self, batch_slice: BatchSlice) -> None:
        """Record that a slice's results have been committed, or never will be."""
        self._unsaved[batch_slice.batch] -= batch_slice.count
        if not self._unsaved[batch_slice.batch]:
            del self._unsaved[batch_slice.batch]

    def handle_exit(self, worker: str, has_other_cause: bool = False) -> BatchSlice | None:
        """Take back a dead worker's slices. Returns the image to give up on, if there is one."""
        worker_state = self.worker_states.pop(worker)
        slices = list(worker_state.slices.values())
        if slices and not worker_state.is_loading:
            suspect = slices.pop(0)
            # A death is a strike against an image only if it was the worker's first slice.
            strikes = suspect.strikes
            if 1 in worker_state.slices and not (worker_state.has_served or has_other_cause):
                strikes += 1
            if suspect.count > 1:
                slices[:0] = [
                    suspect.part(index, 1) for index in range(worker_state.delivered, suspect.count)
                ]
            elif strikes < STRIKES_TO_FAIL:
                slices.insert(0, replace(suspect, needs_fresh_worker=True, strikes=strikes))
            else:
                self._put_back(slices)
                return self._answered(suspect)
        self._put_back(slices)
        return None

    def _answered(self, batch_slice: BatchSlice) -> BatchSlice:
        self._computed[batch_slice.batch] += batch_slice.count
        self._unsaved[batch_slice.batch] += batch_slice.count
        return batch_slice

    def _next_position(self, worker_state: WorkerState, room: float) -> int | None:
        """Choose a worker's next slice, if there is one for it.

        It stays with its job if others will soon take what it passes over.
        """
        places = [index for index, one in enumerate(self._queue) if worker_state.may_take(one)]
        if not places or (places[0] and self._must_free_slot(worker_state)):
            return None
        # No worker gets a slice in reserve while another that could take it has none.
        idle = sum(
            not other.slices and other.may_take(self._queue[places[0]])
            for other in (self.worker_states.values() if worker_state.slices else ())
        )
        if len(places) <= min(idle, room - 1):
            return None
        near = places[: max(0, len(self.worker_states) - self._times_passed)]
        same_job = (i for i in near if self._queue[i].batch.job == worker_state.latest_job)
        place = next(same_job, places[0])
        self._times_passed = self._times_passed + 1 if place != places[0] else 0
        return place

    def _must_free_slot(self, worker_state: WorkerState) -> bool:
        """Whether a slice for a GPU, which this worker would pass over, waits only for a slot."""
        if self._limit == math.inf or worker_state.is_serving:
            return False
        return not any(other.may_use_gpu for other in self._busy())

    def _has_slot_for(self, worker: str) -> bool:
        if self._limit == math.inf or self.worker_states[worker].is_serving:
            return True
        return sum(other != worker for other in self.active_workers()) < self._limit

    def _is_busy(self, worker_state: WorkerState) -> bool:
        """Whether a worker has work that will not be cancelled."""
        return any(self.wants(batch_slice.batch) for batch_slice in worker_state.slices.values())

    def _busy(self) -> list[WorkerState]:
        return list(filter(self._is_busy, self.worker_states.values()))

    def _idle(self) -> int:
        return sum(not worker_state.slices for worker_state in self.worker_states.values())

    def _put_back(self, slices: list[BatchSlice]) -> None:
        for batch_slice in (batch_slice for batch_slice in slices if self.wants(batch_slice.batch)):
            if batch_slice.needs_fresh_worker:
                self._for_fresh.appendleft(batch_slice)
            else:
                insort(
                    self._queue,
                    batch_slice,
                    key=lambda batch_slice: (self._wanted[batch_slice.batch], batch_slice.first),
                )

    def _keep_only(self, batches: set[Batch]) -> None:
        self._wanted = {batch: index for batch, index in self._wanted.items() if batch in batches}
        self._awaited &= batches
        self._queue = [batch_slice for batch_slice in self._queue if batch_slice.batch in batches]
        self._for_fresh = deque(
            batch_slice for batch_slice in self._for_fresh if batch_slice.batch in batches
        )
