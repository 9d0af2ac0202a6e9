"""`Cluster.jobs`: every `shoal job` command."""

import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, overload

from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    ENDED,
    GRAPH_KINDS,
    TRAINING,
    ChangeJobs,
    JobChanged,
    JobStatus,
    RetryJob,
    StopJob,
    has_rows,
)
from shoal.client.durations import age_s
from shoal.client.errors import ShoalError, UsageError
from shoal.client.inputs.arguments import Inputs, as_arguments
from shoal.client.options import Model, Options, PathLike
from shoal.client.outputs.files import json_record
from shoal.client.progress import ProgressReporter
from shoal.client.results.rows import RowCounts
from shoal.client.results.types import Progress, Row
from shoal.client.tasks.submit import rebind
from shoal.client.tasks.task_context import without_slots
from shoal.client.transport.connection import Connect

from . import export, remove, stats
from .details import Job, details_of, status_of, statuses_of
from .reader import JobReader
from .results import BatchAssignment, JobDetails, JobInfo, JobSummary, Written, job_info, unit_of
from .submit import Submission, SubmitRequest
from .validation import check_job_settings
from .wait import wait_for_end


class Jobs:
    """The cluster's jobs. A `job` is an id, a name, or what another of these methods returned."""

    def __init__(
        self,
        connect: Connect,
        on_note: Callable[[str], None],
    ) -> None:
        self._connect, self._on_note = connect, on_note

    def submit(
        self,
        model: Model,
        inputs: Inputs,
        *,
        name: str | None = None,
        weight: float = 1,
        priority: int = 0,
        count: int | None = None,
        in_place: bool | None = None,
        update: Job | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        **options: Any,
    ) -> JobDetails:
        """Start an inference job, and return once the cluster has all its inputs.

        If this is cut short, the same call resumes. `in_place=False` uploads local files. With
        `update`, unchanged inputs get that job's rows. The other keywords are those of `run`.
        """
        arguments, checked = as_arguments(inputs), Options(**options)
        order = SubmitRequest(
            model, arguments, checked, name, weight, priority, count, in_place, update
        )
        with self._connect() as connection:
            id = Submission(connection, order, ProgressReporter(on_progress, self._on_note)).run()
            return details_of(connection, id)

    def ls(self) -> list[JobInfo]:
        """List the jobs, oldest first."""
        with self._connect() as connection:
            return [job_info(job) for job in stats.all_jobs(connection)]

    def show(self, job: Job) -> JobDetails:
        """Describe one job, with what it waits on."""
        with self._connect() as connection:
            return details_of(connection, job)

    def wait(self, job: Job, *, on_progress: Callable[[JobInfo], None] | None = None) -> JobDetails:
        """Wait until a job is done, has failed or is cancelled. The result's `state` says which."""
        with self._connect() as connection:
            show = (lambda status: on_progress(job_info(status))) if on_progress else None
            status = wait_for_end(connection, status_of(connection, job), show)
            return details_of(connection, status.id)

    def rows(self, job: Job, *, partial: bool = False) -> Generator[Row, None, None]:
        """Yield a job's rows in input order. The job must be done, unless `partial` is true."""
        with self._connect() as connection:
            reader = JobReader(connection, _readable(status_of(connection, job), partial).id)
            yield from reader.in_order()

    def records(self, job: Job, *, partial: bool = False) -> Iterator[dict[str, Any]]:
        """Yield what `rows` does, as the objects of a JSON Lines file."""
        with self._connect() as connection:
            rows = JobReader(connection, _readable(status_of(connection, job), partial).id).rows()
            yield from (json_record(row, rows.columns) for row in rows.rows())

    def summary(self, job: Job, *, max_rows: int | None = None) -> JobSummary:
        """Find the commonest labels and the first errors among the first `max_rows` rows."""
        counts = RowCounts()
        with closing(self.rows(job, partial=True)) as rows:
            for row in islice(rows, max_rows):
                counts.add(row)
        return JobSummary(counts.rows, counts.commonest_labels(), counts.first_errors)

    def stream(self, job: Job) -> Iterator[Row]:
        """Yield every row as it is committed. Raises at the end unless the job is done."""
        with self._connect() as connection, without_slots(connection):
            yield from JobReader(connection, status_of(connection, job).id).as_committed()

    def results(
        self,
        job: Job,
        output: PathLike,
        *,
        partial: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Written:
        """Write a job's rows to a .csv, .jsonl, .json or .parquet file."""
        write = export.results_to(output)
        with self._connect() as connection:
            status = _readable(status_of(connection, job), partial)
            return write(connection, status, ProgressReporter(on_progress, self._on_note))

    def report(
        self, job: Job, output: PathLike, *, on_progress: Callable[[Progress], None] | None = None
    ) -> Written:
        """Write an HTML page about a job's rows so far."""
        write = export.report_to(output)
        with self._connect() as connection:
            return write(
                connection, status_of(connection, job), ProgressReporter(on_progress, None)
            )

    def set(
        self,
        job: Job,
        *,
        batch_size: int | None = None,
        weight: float | None = None,
        priority: int | None = None,
        skip_missing: bool = False,
    ) -> JobDetails:
        """Change a running job. A `batch_size` of 0 goes back to the model's.

        With `skip_missing`, it no longer waits for a source that has gone, until it is retried.
        """
        check_job_settings(weight, priority, batch_size)
        if (batch_size, weight, priority) == (None, None, None) and not skip_missing:
            raise UsageError("give --batch-size, --weight, --priority or --skip-missing")
        return self._change(
            job,
            batch_size=batch_size and int(batch_size),
            weight=weight and float(weight),
            priority=priority and int(priority),
            skips_missing=bool(skip_missing),
        )

    def pause(self, job: Job) -> JobDetails:
        """Stop a job's work until it is resumed."""
        return self._change(job, is_paused=True)

    def resume(self, job: Job) -> JobDetails:
        """Let a paused job carry on."""
        return self._change(job, is_paused=False)

    @overload
    def cancel(self, job: Job) -> JobDetails: ...

    @overload
    def cancel(self, job: list[str] | list[JobInfo] | list[Job]) -> list[JobDetails]: ...

    def cancel(self, job: Job | Iterable[Job]) -> JobDetails | list[JobDetails]:
        """End a job for good.

        Its rows stay, and its uploads are freed. A job that is done stays done. A list of jobs
        gives a list. If one of them does not exist, none is cancelled.
        """
        with self._connect() as connection:
            statuses = statuses_of(connection, job)
            for status in statuses:
                connection.ask_leader(COORDINATOR, StopJob(status.id))
            cancelled = [details_of(connection, status.id) for status in statuses]
            return cancelled[0] if isinstance(job, Job) else cancelled

    def retry(self, job: Job) -> JobDetails:
        """Run the inputs with error rows, or the failed tasks, again. A failed job carries on."""
        with self._connect() as connection:
            status = status_of(connection, job)
            if status.state == "cancelled":
                raise ShoalError(f"job {status.name} was cancelled.\nSubmit it anew.")
            if status.failed or status.error:
                if status.kind in GRAPH_KINDS:
                    rebind(connection, status)
                connection.ask_leader(COORDINATOR, RetryJob(status.id, status.attempt + 1))
            else:
                self._on_note(f"No {unit_of(status.kind)} of {status.name} has failed.")
            return details_of(connection, status.id)

    @overload
    def rm(self, job: Job) -> JobInfo: ...

    @overload
    def rm(
        self,
        job: list[str] | list[JobInfo] | list[Job] | None = None,
        *,
        ended: bool = False,
        older_than: str | float | None = None,
    ) -> list[JobInfo]: ...

    def rm(
        self,
        job: Job | Iterable[Job] | None = None,
        *,
        ended: bool = False,
        older_than: str | float | None = None,
    ) -> JobInfo | list[JobInfo]:
        """Delete jobs that have ended, with their rows, logs and checkpoints.

        Give one job; or a list, of which none is deleted if one cannot be; or `ended=True` for all
        that have ended, and with `older_than` ("30d", or seconds) were submitted that long ago.
        """
        if (job is not None) == bool(ended):
            raise UsageError("name the jobs to remove, or pass --ended for all that have ended")
        if older_than is not None and not ended:
            raise UsageError("--older-than goes with --ended")
        least_age_s = age_s(older_than)
        with self._connect() as connection:
            if job is None:
                statuses = remove.ended_families(stats.all_jobs(connection), least_age_s)
            else:
                statuses = statuses_of(connection, job)
            remove.remove(connection, statuses)
        removed = [job_info(status) for status in statuses]
        return removed[0] if isinstance(job, Job) else removed

    def assignments(self) -> list[BatchAssignment]:
        """List which worker has which batch."""
        with self._connect() as connection:
            nodes = list(stats.list_workers(connection))
            return stats.assignments(nodes, stats.all_jobs(connection))

    def _change(self, job: Job, **changes: Any) -> JobDetails:
        with self._connect() as connection:
            status = status_of(connection, job)
            if status.state in ENDED:
                raise ShoalError(f"job {status.name} has ended: its state is {status.state}")
            if changes.get("batch_size") and status.kind == TRAINING:
                raise ShoalError("a training's batch size is in its file, and cannot be changed")
            change = JobChanged(status.id, secrets.randbits(63), **changes)
            connection.ask_leader(COORDINATOR, ChangeJobs(change))
            return details_of(connection, status.id)


def _readable(job: JobStatus, is_partial: bool) -> JobStatus:
    if job.state != "done" and has_rows(job.kind) and not is_partial:
        step = (
            "Go on with `shoal job resume`"
            if job.state == "paused"
            else "Wait with `shoal job wait`"
        )
        advice = "" if job.state in ENDED else f"{step}, or "
        raise ShoalError(
            f"job {job.name} is not done: its state is {job.state}, with {job.done:,} of "
            f"{job.total:,} rows.\n{(advice + 'pass --partial for those.').capitalize()}"
        )
    return job
