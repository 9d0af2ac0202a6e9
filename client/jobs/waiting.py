"""Waiting for a job's end."""

from collections.abc import Callable

from ...actors.coordinator.messages import COORDINATOR, ENDED, AwaitJob, JobStatus
from ..connection import Connection
from ..tasks.nesting import without_slots
from .reading import POLL_S


def wait_for_end(
    connection: Connection, job: JobStatus, on_status: Callable[[JobStatus], None] | None = None
) -> JobStatus:
    if job.state in ENDED:
        return job
    with without_slots(connection):
        while job.state not in ENDED:
            if on_status:
                on_status(job)
            wait_s = min(POLL_S if on_status else 2.0, connection.timeout_s / 4)
            job = connection.ask_leader(COORDINATOR, AwaitJob(job.id, wait_s))
    return job
