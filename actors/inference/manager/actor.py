"""The worker manager, which turns a node's assigned batches into committed rows.

`prefetcher.py` fetches what a batch needs, `worker_pool.py` keeps the workers, `work_queue.py` says
which of them has what, and `committer.py` commits their results. If something blocks a job on this
node, that is reported and its batches go back, while the other jobs carry on.
`online/replica_manager.py` uses the same workers for online requests.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence

from shoal.actors.coordinator.messages.batches import (
    Assignment,
    AssignmentVersion,
    Batch,
    BatchProgress,
    BatchReport,
    NodeReportReply,
    RequestReport,
    ReserveSlots,
)
from shoal.actors.coordinator.messages.rows import Timing
from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.inference.formats import encode_page, encode_results
from shoal.actors.inference.messages import (
    FATAL_IMAGE,
    Loaded,
    PullBatch,
    ReturnBatch,
    SubmitResults,
    WaitsForMemory,
    Work,
)
from shoal.actors.inference.online.replica_manager import ReplicaManager
from shoal.actors.monitoring.messages import emit_event
from shoal.actors.pilots.messages import ReadUsage, Usage
from shoal.actors.serving.messages import NodeServingReport, ScaleModel, ServedPools, SetDemand
from shoal.bus import Actor, Bulk, Context, Done, Endpoints, Refused, handles
from shoal.bus.errors import OutOfResources
from shoal.bus.limits import shortage_behind
from shoal.bus.process_pool import IDLE
from shoal.vision.records import Result

from .committer import Committer, ResultPart
from .coordinator_client import CoordinatorClient
from .job_context import JobContext
from .prefetcher import Prefetcher
from .work_queue import BatchSlice, WorkerState, WorkQueue
from .worker_pool import WorkerHandle, WorkerPool

MAX_FAILED_LOADS = 5
FIRST_BACKOFF_S = 0.1
# How long a job is remembered after its last batch here.
MEMORY_S = 60.0
# The most blockers in a report, so that it fits a message.
MAX_BLOCKERS = 1000


class WorkerManager(Actor):
    def __init__(self, ctx: Context, seeds: Mapping[str, Endpoints], plan: WorkerPlan) -> None:
        super().__init__(ctx)
        self._plan, self._version, self._reserved_slots = plan, AssignmentVersion(), 0
        self._work_queue = WorkQueue()
        self._coordinator = CoordinatorClient(ctx, seeds)
        self._prefetcher = Prefetcher(ctx, self._coordinator, plan.capabilities)
        self._committer = Committer(ctx, self._coordinator, self._on_committed, self._on_delay)
        self._workers = WorkerPool(
            ctx, plan, self._work_queue, self._on_death, self._start_needed_workers
        )
        self._replica_manager = ReplicaManager(
            ctx,
            plan,
            self._workers,
            self._work_queue,
            self._prefetcher,
            self._coordinator.report_soon,
        )
        self._job_contexts: dict[tuple[str, int], JobContext] = {}
        self._changed = asyncio.Event()
        self._worked_at: float | None = None
        self._has_only_gpu_work = False

    async def start(self) -> None:
        await self._prefetcher.clear()
        self.ctx.start_task(self._coordinator.keep_reporting(self._report, self._on_reply))
        self.ctx.start_task(self._committer.run())
        self.ctx.start_task(self._prefetcher.keep_checking_models())

    @handles(RequestReport)
    def _on_report_request(self, _: RequestReport) -> None:
        self._coordinator.report_soon()

    @handles(Assignment)
    def _on_assignment(self, assignment: Assignment) -> None:
        if assignment.version <= self._version:
            return
        self._version, before = assignment.version, self._work_queue.held()
        for batch in self._work_queue.assign(assignment.batches):
            self.ctx.start_task(self._fetch(batch))
        if not before or not all(map(self._work_queue.wants, before)):
            self._cancel_unwanted()

    @handles(ReserveSlots)
    def _on_reserved_slots(self, reserved_slots: ReserveSlots) -> None:
        if reserved_slots.slots != self._reserved_slots:
            self._reserved_slots = reserved_slots.slots
            self._replica_manager.reserve_slots(reserved_slots.slots)
            self._work_queue.limit_to(
                max(0, self._plan.workers - reserved_slots.slots)
                if reserved_slots.slots
                else math.inf
            )
            if self._work_queue.held():
                self._cancel_unwanted()

    @handles(ReadUsage)
    def _read_usage(self, _: ReadUsage) -> Usage:
        idle_s = None if self._worked_at is None else self.ctx.now() - self._worked_at
        busy = sum(
            bool(worker_state.slices) for worker_state in self._work_queue.worker_states.values()
        )
        return Usage(busy, bool(self._work_queue.held()), idle_s)

    @handles(SetDemand)
    async def _on_demands(self, request: SetDemand) -> NodeServingReport:
        return await self._replica_manager.keep_workers(request)

    @handles(ScaleModel)
    def _scale_model(self, request: ScaleModel) -> ServedPools:
        return self._replica_manager.scale(request)

    @handles(PullBatch)
    async def _on_pull(self, pull: PullBatch) -> Work:
        while (batch_slice := self._take(pull)) is None:
            await self._changed.wait()
        self._start_needed_workers()
        if self._work_queue.queued < self._plan.workers:
            self._coordinator.report_soon()
        # Without settings, the slice has been given up, and is about to be cancelled.
        settings = self._job_context(batch_slice.batch).packed or b""
        return Work(batch_slice.batch.job, settings, Bulk(encode_page(batch_slice.page)))

    @handles(Loaded)
    def _on_loaded(self, loaded: Loaded) -> Done:
        worker_state = self._worker_state(loaded.worker)
        if batch_slice := worker_state.slices.get(loaded.ticket):
            job_context = self._job_context(batch_slice.batch)
            process = self._workers.processes[loaded.worker]
            assert job_context.settings
            worker_state.loaded_job = job_context.job
            job_context.failed_loads = 0
            process.model = job_context.model
            process.image_limit_s = job_context.settings.image_timeout_s + loaded.allowance_s
            process.silent_s = 0
        return Done()

    @handles(WaitsForMemory)
    def _on_wait_for_memory(self, wait: WaitsForMemory) -> None:
        if process := self._workers.processes.get(wait.worker):
            process.silent_s = 0

    @handles(SubmitResults)
    def _on_deliver(self, part: SubmitResults) -> Done:
        self._worker_state(part.worker)
        if batch_slice := self._work_queue.deliver(
            part.worker, part.ticket, part.offset, part.count
        ):
            job_context = self._job_context(batch_slice.batch)
            process = self._workers.processes[part.worker]
            process.silent_s, process.served = 0, process.served + part.count
            self._worked_at = self.ctx.now()
            job_context.has_seen_files |= bool(batch_slice.page.probe_paths)
            self._committer.add(
                ResultPart(job_context, batch_slice, part.results.data, part.failed, part.timing)
            )
            if (
                not (job_context.has_rows and self._work_queue.wants(batch_slice.batch))
                or not self._work_queue.queued
            ):
                self._committer.hurry()
            self._start_needed_workers()
        return Done()

    @handles(ReturnBatch)
    def _on_give_back(self, rest: ReturnBatch) -> Done:
        self._worker_state(rest.worker)
        if batch_slice := self._work_queue.end(rest.worker, rest.ticket):
            self._workers.processes[rest.worker].silent_s = 0
            if rest.unreadable and self._work_queue.wants(batch_slice.batch):
                self._block(self._job_context(batch_slice.batch), rest.unreadable)
            elif rest.unloadable and self._work_queue.wants(batch_slice.batch):
                reason = f"the model cannot be loaded: {rest.unloadable}"
                self._drop_variant(self._job_context(batch_slice.batch), reason)
            self._cancel_unwanted()
        return Done()

    def _take(self, pull: PullBatch) -> BatchSlice | None:
        worker_state = self._worker_state(pull.worker)
        if pull.ticket <= worker_state.last_ticket and pull.ticket not in worker_state.slices:
            raise Refused(f"pull {pull.ticket} of {pull.worker} is over")
        process, was_idle = self._workers.processes[pull.worker], not worker_state.slices
        process.has_started = True
        batch_slice = (
            None if process.kill_reason else self._work_queue.take(pull.worker, pull.ticket)
        )
        if batch_slice and was_idle:
            process.silent_s = 0
        return batch_slice

    def _worker_state(self, worker: str) -> WorkerState:
        if worker not in self._work_queue.worker_states:
            raise Refused(f"{worker} is not a living worker")
        return self._work_queue.worker_states[worker]

    def _job_context(self, batch: Batch) -> JobContext:
        key = batch.job, batch.attempt
        job_context = self._job_contexts[key] = self._job_contexts.get(key) or JobContext(*key)
        job_context.used_at = self.ctx.now()
        return job_context

    async def _fetch(self, batch: Batch) -> None:
        job_context = self._job_context(batch)
        if job_context.is_blocked(self.ctx.now()):
            self._give_up(job_context)
            return
        try:
            is_new = not job_context.packed
            await self._prefetcher.fetch_model(job_context)
            if self._work_queue.wants(batch):
                page = await self._prefetcher.inputs(job_context, batch)
                self._work_queue.add(batch, page, job_context.needs_gpu)
            if is_new:
                self._work_queue.make_way(batch)
                self._cancel_unwanted()
        except Refused as error:
            if self._work_queue.wants(batch):
                self._block(job_context, str(error))
        self._start_needed_workers()

    def _on_committed(self, parts: list[ResultPart], problem: str | None) -> None:
        for part in parts:
            self._work_queue.settle(part.batch_slice)
            if problem:
                self._block(part.job_context, f"its rows cannot be stored: {problem}")
                continue
            # The coordinator assigns more once it knows the cost, or that the way is clear.
            if not part.job_context.has_rows or part.job_context.blocker(self.ctx.now()):
                self._coordinator.report_soon()
            part.job_context.has_rows = True
            part.job_context.clear(self.ctx.now())
        if not self._work_queue.queued or not all(
            self._work_queue.wants(p.batch_slice.batch) for p in parts
        ):
            self._coordinator.report_soon()

    def _on_delay(self, parts: Sequence[ResultPart], problem: str) -> None:
        for job_context in dict.fromkeys(
            part.job_context for part in parts if part.job_context.waits
        ):
            self._block(job_context, f"its rows cannot be stored: {problem}")

    async def _on_death(self, worker: str, process: WorkerHandle, cause: str) -> None:
        worker_state, unloaded = self._work_queue.worker_states[worker], None
        has_other_cause = self._replica_manager.handle_exit(worker, process, cause) or cause == IDLE
        if shortage_behind(process.child.exited.result()):
            has_other_cause = True
        if worker_state.is_loading and not has_other_cause:
            unloaded = worker_state.current or (
                None if worker_state.has_served else self._work_queue.next_batch_slice()
            )
        if worker_state.slices or unloaded:
            emit_event(self.ctx, f"a worker {cause}", is_warning=True)
        if failed_slice := self._work_queue.handle_exit(worker, has_other_cause):
            result = Result(f"{FATAL_IMAGE}; the last {cause}")
            job_context = self._job_context(failed_slice.batch)
            self._committer.add(
                ResultPart(job_context, failed_slice, encode_results([result]), (0,), Timing())
            )
        self._coordinator.report_soon()
        if unloaded and self._work_queue.wants(unloaded.batch):
            job_context = self._job_context(unloaded.batch)
            failures = job_context.failed_loads = job_context.failed_loads + 1
            if failures >= MAX_FAILED_LOADS:
                reason = f"{failures} workers in a row failed to start; the last {cause}"
                self._drop_variant(job_context, reason)
            await self.ctx.sleep(FIRST_BACKOFF_S * 2**job_context.failed_loads)

    def _drop_variant(self, job_context: JobContext, reason: str) -> None:
        """Go on to the job's next variant, or block the job for good if there is none."""
        job_context.variants = job_context.variants[1:]
        job_context.packed = None
        job_context.failed_loads = 0
        if not job_context.variants:
            self._block(job_context, reason, is_final=True)
            return
        model = job_context.variants[0].model
        instead = f"{model.precision} on the {model.device.upper()}"
        emit_event(
            self.ctx, f"job {job_context.job} uses {instead} here, since {reason}", is_warning=True
        )
        self._give_up(job_context)

    def _block(self, job_context: JobContext, reason: str, is_final: bool = False) -> None:
        if job_context.block(reason, self.ctx.now(), is_final or not job_context.waits):
            emit_event(self.ctx, f"cannot run job {job_context.job}: {reason}", is_warning=True)
        self._give_up(job_context)

    def _give_up(self, job_context: JobContext) -> None:
        self._work_queue.give_up(job_context.job, job_context.attempt)
        self._cancel_unwanted()

    def _cancel_unwanted(self) -> None:
        """Cancel the work that is no longer wanted, and report so that the coordinator can reassign
        it.
        """
        self._workers.cancel_unwanted()
        self._committer.hurry()
        self._coordinator.report_soon()
        self._start_needed_workers()

    def _start_needed_workers(self) -> None:
        """Start the workers that are needed, and wake the pulls that wait."""
        try:
            self._workers.start_needed()
        except OutOfResources as error:
            # While some worker can take its batches, a job only runs more slowly.
            if batch_slice := self._work_queue.next_without_worker():
                self._block(self._job_context(batch_slice.batch), str(error))
        self._changed.set()
        self._changed = asyncio.Event()

    def _report(self) -> BatchReport:
        now, held = self.ctx.now(), self._work_queue.held()
        in_use = {self._job_context(batch) for batch in held}
        self._job_contexts = {
            key: job_context
            for key, job_context in self._job_contexts.items()
            if job_context in in_use
            or now < job_context.used_at + MEMORY_S
            or job_context.blocker(now)
        }
        # A worker may begin a slice before it hears of its cancellation, and must find the files.
        in_hand = (
            p.batch
            for worker_state in self._work_queue.worker_states.values()
            for p in worker_state.slices.values()
        )
        batches = {*held, *in_hand}
        removed = self._prefetcher.keep_only(
            batches, self._job_contexts.values(), self._replica_manager.job_contexts
        )
        if removed and not batches:
            # A worker keeps its latest models' files open, and so their bytes on the disk.
            self._workers.kill_idle()
        pids = {
            worker_state.current.batch: self._workers.processes[worker].child.pid
            for worker, worker_state in self._work_queue.worker_states.items()
            if worker_state.current
        }
        blockers = filter(
            None, (job_context.blocker(now) for job_context in self._job_contexts.values())
        )
        return BatchReport(
            node=self.ctx.address.peer,
            slots=self._plan.workers,
            version=self._version,
            held=tuple(
                BatchProgress(batch, computed, pids.get(batch)) for batch, computed in held.items()
            ),
            blockers=tuple(blockers)[:MAX_BLOCKERS],
            workers=self._workers.states(),
            capabilities=self._plan.capabilities,
            gpu_slots=self._gpu_slots(in_use),
        )

    def _gpu_slots(self, in_use: set[JobContext]) -> int | None:
        """Return the number of GPUs, if only their workers can take the node's current work.

        While the node holds no batch, the last answer stays, or it would be sent too many batches.
        """
        if known := [job_context for job_context in in_use if job_context.variants]:
            self._has_only_gpu_work = all(job_context.needs_gpu for job_context in known)
        return (
            self._plan.gpus if self._plan.has_worker_per_gpu and self._has_only_gpu_work else None
        )

    def _on_reply(self, reply: NodeReportReply) -> None:
        in_use = {(batch.job, batch.attempt) for batch in self._work_queue.held()}
        for key in (key for key in reply.over if key not in in_use):
            self._job_contexts.pop(key, None)
        if reply.assignment:
            self._on_assignment(reply.assignment)
