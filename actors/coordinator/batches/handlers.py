"""The coordinator's requests about inference jobs: their pages, batches and rows."""

from shoal.actors.coordinator.entries import PagesAdded
from shoal.actors.coordinator.messages.batches import (
    BatchReport,
    ListWorkers,
    NodeReportReply,
    NodeWork,
    WorkerList,
)
from shoal.actors.coordinator.messages.jobs import MAX_INPUTS, AddPages, JobStatus, ListPages, Pages
from shoal.actors.coordinator.messages.rows import (
    CommitRows,
    FollowRows,
    ListRows,
    RowSegments,
    RowsTaken,
    Timing,
)
from shoal.actors.coordinator.state import CoordinatorState, require_class
from shoal.bus import HandlerGroup, Refused, Subscribed, handles

from .job import PAGES_PER_ENTRY, InferenceJob
from .status import batch_activity

SEGMENTS_PER_REPLY = 1000

# The most batches and workers that one reply lists.
WORK_PER_REPLY = 2000


class BatchHandlers(HandlerGroup):
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        state.activity_of[InferenceJob] = lambda job: batch_activity(
            job, state.batches, state.prospect
        )

    @handles(AddPages)
    async def _add_pages(self, request: AddPages) -> JobStatus:
        job = require_class(await self._state.known_job(request.job), InferenceJob)
        after, pages = request.after, request.pages
        self._state.meters.fed_at[job.id] = self._state.ctx.now()
        if (pages or request.is_last) and job.state != "cancelled":
            if (
                job.page_starts[min(after, len(job.pages))] + sum(p.count for p in pages)
                > MAX_INPUTS
            ):
                raise Refused(f"a job takes at most {MAX_INPUTS:,} inputs; split them into several")
            entry = PagesAdded(job.id, after, pages, request.is_last, request.shortcuts)
            await self._state.replica.record(entry)
            if tuple(job.pages[after : after + len(pages)]) != pages:
                raise Refused(f"another submit has taken over job {job.name}")
        return self._state.status(job)

    @handles(CommitRows)
    async def _commit(self, request: CommitRows) -> RowsTaken:
        block, jobs = request.block, self._state.table.jobs
        if not self._state.replica.leader_term or any(rows.job not in jobs for rows in block.rows):
            await self._state.replica.confirm()
            jobs = self._state.table.jobs
        commits = [
            (job, rows, sum(len(p) for r in rows.runs for p in job.missing.within(r.span)))
            for rows in block.rows
            if isinstance(job := jobs.get(rows.job), InferenceJob) and job.attempt == rows.attempt
        ]
        if any(new for *_, new in commits):
            await self._state.replica.record(block)
        for job, rows, new in commits:
            self._measure(block.node, job, rows.timing, new)
        return RowsTaken(tuple(rows.job for rows in block.rows if rows.job not in jobs))

    @handles(ListPages)
    async def _list_pages(self, request: ListPages) -> Pages:
        job = require_class(await self._state.current_job(request.job), InferenceJob)
        return Pages(tuple(job.pages[request.start : request.start + PAGES_PER_ENTRY]))

    @handles(ListRows)
    async def _list_rows(self, request: ListRows) -> RowSegments:
        job = require_class(await self._state.current_job(request.job), InferenceJob)
        span = range(request.start, request.stop)
        return RowSegments(tuple(job.segments(span, SEGMENTS_PER_REPLY)), job.attempt)

    @handles(FollowRows)
    async def _follow_rows(self, request: FollowRows) -> RowSegments:
        job = require_class(await self._state.current_job(request.job), InferenceJob)
        start = request.start
        return RowSegments(tuple(job.history[start : start + SEGMENTS_PER_REPLY]), job.attempt)

    @handles(ListWorkers)
    async def _list_workers(self, request: ListWorkers) -> WorkerList:
        await self._state.replica.confirm()
        batch_service = self._state.batches
        await batch_service.collect_reports()
        nodes, room = [], WORK_PER_REPLY
        for name, node in sorted(batch_service.scheduler.nodes.items()):
            if name > request.after and room > 0:
                report = node.report
                held = tuple(
                    progress for progress in report.held if progress.computed < progress.batch.count
                )
                nodes.append(
                    NodeWork(name, node.offered, report.capabilities, report.workers, held)
                )
                room -= 1 + len(held) + len(report.workers)
        return WorkerList(tuple(nodes))

    @handles(BatchReport)
    def _on_report(self, report: BatchReport) -> NodeReportReply:
        self._state.require_leader()
        return self._state.batches.on_report(report)

    @handles(Subscribed)
    def _on_subscribed(self, subscribed: Subscribed) -> None:
        self._state.batches.on_subscription(subscribed.topic)

    def _measure(self, node: str, job: InferenceJob, timing: Timing, new_rows: int) -> None:
        count, seconds = timing.count + timing.failed, timing.sum_s + timing.failed_s
        if not count:
            return
        if backlog := self._state.batches.scheduler.backlogs.get(job.id):
            backlog.cost.add(node, count, seconds)
        self._state.meters.add_rows(job, new_rows, seconds, self._state.ctx.now())
