"""The coordinator: writes jobs and rows to the log, and publishes what each node should do.

Published messages get lost. So each carries a node's whole assignment, and it is published again
when the node subscribes, and at intervals until the node has acknowledged it.

Every voter's coordinator keeps the table of jobs. Only the leader's acts on it.
"""

import asyncio
from collections import defaultdict

from ...bus import Actor, Context, Done, Refused, Subscribed, handles
from ..replica import Replica
from .dispatch import Dispatch
from .jobs import Job, JobRetried, JobStopped, JobSubmitted, JobTable, RowsCommitted
from .messages import (
    Assignment,
    AwaitJob,
    CommitRows,
    DescribeJob,
    Jobs,
    JobSpec,
    JobStatus,
    ListJobs,
    ListRows,
    NodeReport,
    RetryJob,
    Segments,
    Stamp,
    StopJob,
    SubmitJob,
    assignment_topic,
)
from .pace import Pace

REPUBLISH_S = 0.5
SEGMENTS_PER_REPLY = 1000


class Coordinator(Actor):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._replica = Replica(ctx, JobTable, self._on_change)
        self._dispatch = Dispatch(self._replica.state)
        self._stamp = Stamp()
        self._unacknowledged: dict[str, None] = {}
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._endings: dict[str, asyncio.Event] = {}

    async def start(self) -> None:
        self.ctx.every(REPUBLISH_S, self._republish)

    @handles(SubmitJob)
    async def _submit(self, request: SubmitJob) -> JobStatus:
        spec = request.spec
        await self._replica.record(JobSubmitted(spec))
        if self._job(spec.id).spec.pages != spec.pages:
            raise Refused(f"job {spec.id} exists, with other inputs")
        return self._status(self._job(spec.id))

    @handles(RetryJob)
    async def _retry(self, request: RetryJob) -> JobStatus:
        await self._current_job(request.job)
        await self._replica.record(JobRetried(request.job, request.attempt))
        return self._status(self._job(request.job))

    @handles(StopJob)
    async def _stop(self, request: StopJob) -> Done:
        if (await self._current_job(request.job)).state == "running":
            await self._replica.record(JobStopped(request.job, request.error))
        return Done()

    @handles(CommitRows)
    async def _commit(self, rows: CommitRows) -> Done:
        if not self._replica.reign:
            await self._replica.confirm()
        job, span = self._job(rows.job), range(rows.first, rows.first + rows.count)
        if span.stop > job.total:
            raise Refused(f"job {rows.job} has no input {span.stop - 1}")
        if not job.missing.within(span):
            return Done()
        if rows.seconds is not None:
            self._dispatch.measure(rows.job, rows.count, rows.seconds)
            self._paces[rows.job].add(rows.count, rows.seconds, self.ctx.now())
        entry = RowsCommitted(rows.job, rows.first, rows.count, rows.digest, rows.failed)
        await self._replica.record(entry)
        return Done()

    @handles(AwaitJob)
    async def _await(self, request: AwaitJob) -> JobStatus:
        if (await self._current_job(request.job)).state == "running":
            ending = self._endings.setdefault(request.job, asyncio.Event())
            await self.ctx.wait(ending, request.wait_s)
        return self._status(self._job(request.job))

    @handles(DescribeJob)
    async def _describe(self, request: DescribeJob) -> JobSpec:
        return (await self._current_job(request.job)).spec

    @handles(ListJobs)
    async def _list_jobs(self, _: ListJobs) -> Jobs:
        await self._replica.confirm()
        return Jobs(tuple(map(self._status, self._replica.state.jobs.values())))

    @handles(ListRows)
    async def _list_rows(self, request: ListRows) -> Segments:
        job = await self._current_job(request.job)
        return Segments(tuple(job.segments(request.start, SEGMENTS_PER_REPLY)))

    @handles(NodeReport)
    def _on_report(self, report: NodeReport) -> None:
        if not self._replica.reign:
            return
        name, held = report.node, report.assignment
        if held.stamp.term == self._stamp.term:
            # After a restart within a term, our stamps must pass those of our earlier life.
            self._stamp = max(self._stamp, held.stamp)
        self._dispatch.offer(name, report.slots, held.batches)
        self._plan()
        if list(held.batches) == self._dispatch.nodes[name].batches:
            self._unacknowledged.pop(name, None)
        elif name not in self._unacknowledged:
            self._publish(name)

    @handles(Subscribed)
    def _on_subscribed(self, subscribed: Subscribed) -> None:
        for name in self._dispatch.nodes:
            if subscribed.topic == assignment_topic(name):
                self._publish(name)

    def _on_change(self) -> None:
        reign, jobs = self._replica.reign, self._replica.state.jobs
        if reign != self._stamp.term:
            self._stamp, self._dispatch = Stamp(reign), Dispatch(self._replica.state)
            self._unacknowledged.clear()
        if reign:
            self._plan()
        for id in [id for id in self._endings if not reign or jobs[id].state != "running"]:
            self._endings.pop(id).set()

    def _plan(self) -> None:
        for name in self._dispatch.plan():
            self._publish(name)

    def _republish(self) -> None:
        for name in list(self._unacknowledged):
            self._publish(name)

    def _publish(self, name: str) -> None:
        self._stamp = Stamp(self._stamp.term, self._stamp.sequence + 1)
        self._unacknowledged[name] = None
        batches = tuple(self._dispatch.nodes[name].batches)
        self.ctx.publish(assignment_topic(name), Assignment(self._stamp, batches))

    async def _current_job(self, id: str) -> Job:
        await self._replica.confirm()
        return self._job(id)

    def _job(self, id: str) -> Job:
        if id not in self._replica.state.jobs:
            raise Refused(f"there is no job {id}")
        return self._replica.state.jobs[id]

    def _status(self, job: Job) -> JobStatus:
        id, error = job.spec.id, job.stopped.error if job.stopped else None
        rate = self._paces[id].rate
        return JobStatus(id, job.state, job.total, job.done, job.failed, rate, error, job.attempt)
