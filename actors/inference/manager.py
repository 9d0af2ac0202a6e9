"""The worker manager: turns a node's assignment into committed rows.

It starts a worker when work is waiting and a slot is free, feeds the workers, stores what they
deliver and commits it, and replaces one that dies or falls silent. `roster.py` keeps the books.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass

from ...bus import Actor, Address, Bulk, Child, Context, Done, Launch, Refused, handles, unpack
from ..coordinator.messages import (
    Assignment,
    Batch,
    CommitRows,
    DescribeJob,
    NodeReport,
    Stamp,
    StopJob,
    assignment_topic,
)
from ..replication.messages import STORE, GetBlob, PutBlob
from .blobs import Answer, InputPage, decode_page, encode_answers, encode_page
from .messages import (
    DELIVER_EVERY_S,
    CannotLoad,
    Classification,
    Deliver,
    Loaded,
    Pull,
    Work,
    WorkerSettings,
)
from .resources import WorkerPlan, child_environment
from .roster import Hand, Piece, Roster

TICK_S = 0.5
LOAD_TIMEOUT_S = 300.0
MAX_FAILED_LOADS = 5
FIRST_BACKOFF_S = 0.1


@dataclass
class _Process:
    child: Child
    slot: int
    image_limit_s: float = 0.0
    silent_s: float = 0.0
    verdict: str | None = None  # why the manager killed it


class Manager(Actor):
    def __init__(self, ctx: Context, coordinator: Address, plan: WorkerPlan) -> None:
        super().__init__(ctx)
        self._coordinator = coordinator
        self._plan = plan
        self._assignment = Assignment(Stamp(), ())
        self._roster = Roster()
        self._processes: dict[str, _Process] = {}
        self._free_slots = list(range(plan.workers))
        self._settings: dict[str, bytes] = {}
        self._failed_loads: Counter[str] = Counter()
        self._last_page: tuple[bytes, InputPage] | None = None
        self._fetching = asyncio.Lock()
        self._changed = asyncio.Event()

    async def start(self) -> None:
        self.ctx.subscribe(self._coordinator, assignment_topic(self.ctx.address.peer))
        self._report()
        self.ctx.every(TICK_S, self._report)
        self.ctx.every(TICK_S, self._end_the_stuck)

    @handles(Assignment)
    def _on_assignment(self, assignment: Assignment) -> None:
        if assignment.stamp > self._assignment.stamp:
            self._assignment = assignment
            self._report()
            if new := self._roster.assign(assignment.batches):
                self.ctx.start_task(self._fetch(new))

    @handles(Pull)
    async def _on_pull(self, pull: Pull) -> Work:
        while (piece := self._take(pull)) is None:
            await self._changed.wait()
        self._react()
        job = piece.batch.job
        return Work(job, self._settings[job], Bulk(encode_page(piece.page)))

    @handles(Loaded)
    def _on_loaded(self, loaded: Loaded) -> Done:
        hand = self._hand(loaded.worker)
        if piece := hand.pieces.get(loaded.ticket):
            hand.loaded_job = piece.batch.job
            del self._failed_loads[piece.batch.job]
            process = self._processes[loaded.worker]
            job = unpack(self._settings[piece.batch.job])
            assert isinstance(job, Classification)
            process.image_limit_s, process.silent_s = job.image_timeout_s + loaded.allowance_s, 0
        return Done()

    @handles(CannotLoad)
    async def _on_cannot_load(self, report: CannotLoad) -> Done:
        if piece := self._hand(report.worker).current:
            await self._fail(piece.batch.job, f"the model cannot be loaded: {report.reason}")
        return Done()

    @handles(Deliver)
    def _on_deliver(self, part: Deliver) -> Done:
        self._hand(part.worker)
        if piece := self._roster.deliver(part.worker, part.ticket, part.offset, part.count):
            self._processes[part.worker].silent_s = 0
            self.ctx.start_task(self._commit(piece, part.answers, part.failed, part.seconds))
            self._react()
        return Done()

    def _take(self, pull: Pull) -> Piece | None:
        hand = self._hand(pull.worker)
        if pull.ticket <= hand.last_ticket and pull.ticket not in hand.pieces:
            raise Refused(f"pull {pull.ticket} of {pull.worker} is over")
        if not hand.pieces:
            self._processes[pull.worker].silent_s = 0
        return self._roster.take(pull.worker, pull.ticket)

    def _hand(self, worker: str) -> Hand:
        if worker not in self._roster.hands:
            raise Refused(f"{worker} is not a living worker")
        return self._roster.hands[worker]

    async def _fetch(self, batches: list[Batch]) -> None:
        async with self._fetching:
            for batch in batches:
                try:
                    await self._learn_settings(batch.job)
                    self._roster.add(batch, await self._page(batch.page))
                except Refused as error:
                    await self._fail(batch.job, str(error))
            self._react()

    async def _learn_settings(self, job: str) -> None:
        if job not in self._settings:
            spec = await self.ctx.ask(self._coordinator, DescribeJob(job))
            self._settings[job] = spec.settings

    async def _page(self, digest: bytes) -> InputPage:
        if self._last_page is None or self._last_page[0] != digest:
            blob = await self.ctx.ask(self.ctx.local(STORE), GetBlob(digest))
            self._last_page = digest, decode_page(blob.content.data)
        return self._last_page[1]

    async def _commit(
        self, piece: Piece, answers: Bulk, failed: tuple[int, ...], seconds: float | None
    ) -> None:
        job, failed = piece.batch.job, tuple(piece.first + offset for offset in failed)
        try:
            stored = await self.ctx.ask(self.ctx.local(STORE), PutBlob(answers, job))
        except Refused as error:
            await self._fail(job, str(error))
        else:
            rows = CommitRows(job, piece.first, piece.count, stored.digest, failed, seconds)
            await self.ctx.ask(self._coordinator, rows)

    async def _fail(self, job: str, reason: str) -> None:
        await self.ctx.ask(self._coordinator, StopJob(job, reason))

    def _react(self) -> None:
        """Start the workers that are needed, and wake the pulls that wait."""
        while self._free_slots and self._roster.needs_worker():
            slot = self._free_slots.pop(0)
            settings = WorkerSettings(self.ctx.address, self._plan.threads, self._plan.gpu(slot))
            entry, environment = f"{__package__}.worker:Worker", child_environment(settings.threads)
            child = self.ctx.spawn(Launch("worker", entry, settings, environment))
            self._processes[child.address.peer] = _Process(child, slot)
            self._roster.hands[child.address.peer] = Hand()
            self.ctx.start_task(self._attend(child.address.peer))
        self._changed.set()
        self._changed = asyncio.Event()

    async def _attend(self, worker: str) -> None:
        ending = await asyncio.shield(self._processes[worker].child.exited)
        process, hand = self._processes.pop(worker), self._roster.hands[worker]
        cause = process.verdict or f"crashed: {ending}"
        unloaded = (hand.current or self._roster.next_piece()) if hand.is_loading else None
        if hopeless := self._roster.bury(worker):
            answer = Answer(f"two fresh workers failed on this image alone; the last {cause}")
            self.ctx.start_task(self._commit(hopeless, Bulk(encode_answers([answer])), (0,), None))
        if unloaded:
            await self._back_off(unloaded.batch.job, cause)
        self._free_slots.append(process.slot)
        self._react()

    async def _back_off(self, job: str, cause: str) -> None:
        self._failed_loads[job] += 1
        if (failures := self._failed_loads[job]) >= MAX_FAILED_LOADS:
            await self._fail(job, f"{failures} workers in a row failed to start; the last {cause}")
        await self.ctx.sleep(FIRST_BACKOFF_S * 2 ** min(failures, MAX_FAILED_LOADS))

    def _end_the_stuck(self) -> None:
        for worker, process in self._processes.items():
            hand = self._roster.hands[worker]
            if hand.is_loading:
                limit_s = LOAD_TIMEOUT_S
            elif hand.current:
                limit_s = process.image_limit_s
            else:
                continue
            # Ticks are counted, not read off the clock: time spent suspended is no worker's fault.
            process.silent_s += TICK_S
            if process.silent_s > limit_s + DELIVER_EVERY_S + TICK_S:
                process.verdict = f"hung for {limit_s:.0f} s"
                process.child.kill()

    def _report(self) -> None:
        report = NodeReport(self.ctx.address.peer, self._plan.workers, self._assignment)
        self.ctx.tell(self._coordinator, report)
