"""The coordinator: writes jobs and rows to the log, and publishes what each node should do.

Published messages get lost. So each carries a node's whole assignment, and it is published again
when the node subscribes, and at intervals until the node has acknowledged it.
"""

import asyncio
from collections import defaultdict

from ...bus import Actor, Bulk, Context, Done, Message, Refused, Subscribed, handles, pack, unpack
from ..election.messages import LOG, Append, ReadLog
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
        self._table = JobTable()
        self._dispatch = Dispatch(self._table)
        self._applied = 0
        self._reading = asyncio.Lock()
        self._stamp = Stamp()
        self._unacknowledged: dict[str, None] = {}
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._endings: dict[str, asyncio.Event] = {}

    async def start(self) -> None:
        log = await self.ctx.ask(self.ctx.local(LOG), ReadLog(0))
        self._stamp = Stamp(log.term)
        await self._catch_up(log.committed)
        self.ctx.every(REPUBLISH_S, self._republish)

    @handles(SubmitJob)
    async def _submit(self, request: SubmitJob) -> JobStatus:
        spec = request.spec
        await self._record(JobSubmitted(spec))
        if self._job(spec.id).spec.pages != spec.pages:
            raise Refused(f"job {spec.id} exists, with other inputs")
        return self._status(self._job(spec.id))

    @handles(RetryJob)
    async def _retry(self, request: RetryJob) -> JobStatus:
        job = self._job(request.job)
        await self._record(JobRetried(request.job, request.attempt))
        return self._status(job)

    @handles(StopJob)
    async def _stop(self, request: StopJob) -> Done:
        if self._job(request.job).state == "running":
            await self._record(JobStopped(request.job, request.error))
        return Done()

    @handles(CommitRows)
    async def _commit(self, rows: CommitRows) -> Done:
        job, span = self._job(rows.job), range(rows.first, rows.first + rows.count)
        if span.stop > job.total:
            raise Refused(f"job {rows.job} has no input {span.stop - 1}")
        if not job.missing.within(span):
            return Done()
        if rows.seconds is not None:
            self._dispatch.measure(rows.job, rows.count, rows.seconds)
            self._paces[rows.job].add(rows.count, rows.seconds, self.ctx.now())
        entry = RowsCommitted(rows.job, rows.first, rows.count, rows.digest, rows.failed)
        await self._record(entry)
        return Done()

    @handles(AwaitJob)
    async def _await(self, request: AwaitJob) -> JobStatus:
        job = self._job(request.job)
        if job.state == "running":
            ending = self._endings.setdefault(request.job, asyncio.Event())
            await self.ctx.wait(ending, request.wait_s)
        return self._status(job)

    @handles(DescribeJob)
    def _describe(self, request: DescribeJob) -> JobSpec:
        return self._job(request.job).spec

    @handles(ListJobs)
    def _list_jobs(self, _: ListJobs) -> Jobs:
        return Jobs(tuple(map(self._status, self._table.jobs.values())))

    @handles(ListRows)
    def _list_rows(self, request: ListRows) -> Segments:
        return Segments(tuple(self._job(request.job).segments(request.start, SEGMENTS_PER_REPLY)))

    @handles(NodeReport)
    def _on_report(self, report: NodeReport) -> None:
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

    async def _record(self, entry: Message) -> None:
        appended = await self.ctx.ask(self.ctx.local(LOG), Append(Bulk(pack(entry))))
        await self._catch_up(appended.index)
        self._plan()
        for id in [id for id in self._endings if self._job(id).state != "running"]:
            self._endings.pop(id).set()

    async def _catch_up(self, index: int) -> None:
        async with self._reading:
            while self._applied < index:
                entries = await self.ctx.ask(self.ctx.local(LOG), ReadLog(self._applied))
                for command in entries.commands():
                    self._table.apply(unpack(command))
                    self._applied += 1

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

    def _job(self, id: str) -> Job:
        if id not in self._table.jobs:
            raise Refused(f"there is no job {id}")
        return self._table.jobs[id]

    def _status(self, job: Job) -> JobStatus:
        id, error = job.spec.id, job.stopped.error if job.stopped else None
        rate = self._paces[id].rate
        return JobStatus(id, job.state, job.total, job.done, job.failed, rate, error, job.attempt)
