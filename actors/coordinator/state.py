"""What the coordinator's handler groups share: the job table, and the current term's schedulers."""

import difflib
from collections.abc import Callable
from typing import Any, TypeVar

from shoal.actors.election.api.replicated_state import ReplicatedState
from shoal.bus import Context, Refused, Unavailable

from .batches.service import BatchService
from .graphs.service import TaskService
from .job import BaseJob
from .messages.jobs import JobStatus, lacks
from .status import Activity, JobMeters
from .table import JobTable

JobT = TypeVar("JobT", bound=BaseJob)


class CoordinatorState:
    def __init__(self, ctx: Context, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the table changes, and when leadership is gained or lost."""
        self.ctx = ctx
        self.replica = ReplicatedState(ctx, JobTable, on_change)
        # By the class of job: how to find out what a job is doing. Each handler group adds its own.
        self.activity_of: dict[type[BaseJob], Callable[[Any], Activity]] = {}
        self.reset_for_term()

    def reset_for_term(self) -> None:
        """Drop all that is not in the log. A new leader learns it again from the nodes."""
        # The term in which this node leads, or 0.
        self.leader_term = self.replica.leader_term
        self.batches = BatchService(self.ctx, self.replica)
        self.tasks = TaskService(self.ctx, self.replica, self.batches)
        self.meters = JobMeters(self.table, self.ctx.now())
        # What the pilots say of nodes that are on their way, for the status of a job that has none.
        self.prospect = ""

    @property
    def table(self) -> JobTable:
        return self.replica.state

    def require_leader(self) -> None:
        if not self.leader_term or self.leader_term != self.replica.leader_term:
            raise Unavailable("this node does not lead")

    def status(self, job: BaseJob) -> JobStatus:
        return self.meters.status(job, self.activity_of[type(job)](job), self.ctx.now())

    async def known_job(self, id: str) -> BaseJob:
        """Look a job up without confirming leadership, so the answer may be a moment behind."""
        job = self.table.jobs.get(id)
        return job if job and self.replica.leader_term else await self.current_job(id)

    async def current_job(self, text: str) -> BaseJob:
        """Look a job up by its id or name, with every acknowledged change applied."""
        await self.replica.confirm()
        if job := self.table.find(text):
            return job
        names = [job.name for job in self.table.jobs.values()][-1000:]
        near = difflib.get_close_matches(text[:100], names) or names[-3:]
        there = f"Did you mean {' or '.join(dict.fromkeys(near))}? See" if near else "See"
        raise Refused(f"there is no job {text[:100]}.\n{there} `shoal job ls`.")


def require_class(job: BaseJob, job_class: type[JobT]) -> JobT:
    """Refuse a request about rows, tasks or rounds for a job that has another of those."""
    if not isinstance(job, job_class):
        raise Refused(lacks(job.spec.kind, job.name, job.id, job_class.units))
    return job
