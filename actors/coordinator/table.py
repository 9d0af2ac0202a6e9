"""The jobs that the log describes. Pure: the same entries always give the same table.

Every entry may be applied twice, or late, and may name a job that has been removed since.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...bus import Message
from .entries import (
    InputsFreed,
    JobForgotten,
    JobRemoved,
    JobRetried,
    JobSaved,
    JobStopped,
    JobSubmitted,
    ModelSaved,
    PagesAdded,
    RowsCommitted,
    RowsSaved,
    TableSaved,
)
from .jobs import Job
from .messages import BlockCommitted, JobChanged, ModelTuned, Run, Timing

# Far more than can be changed or removed while a repeat is on its way.
REMEMBERED = 1000


@dataclass
class ModelTally:
    count: int = 0
    timing: Timing = field(default_factory=Timing)
    batch_size: int | None = None


class JobTable:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.models: defaultdict[str, ModelTally] = defaultdict(ModelTally)
        # Each with whether it still has claims in the store.
        self.removed: dict[str, bool] = {}
        # Changes with anything but a running job's rows. It is not saved.
        self.revision = 0
        self._submitted = 0
        self._tokens: deque[int] = deque(maxlen=REMEMBERED)

    def find(self, text: str) -> Job | None:
        """By its id; or by its name, an unfinished one first, and then the latest."""
        text = text.strip().lower()
        named = (job for job in reversed(self.jobs.values()) if job.name.lower() == text)
        return self.jobs.get(text) or min(named, key=lambda job: job.has_ended, default=None)

    def batch_size(self, job: Job) -> int | None:
        return job.batch_size or self.models[job.spec.model].batch_size

    def apply(self, entry: Message) -> None:
        """Entries that belong to other actors are passed over."""
        if handler := _HANDLERS.get(type(entry)):
            self.revision += not isinstance(entry, BlockCommitted)
            handler(self, entry)
        elif change := _JOB_HANDLERS.get(type(entry)):
            self.revision += not isinstance(entry, InputsFreed)
            if job := self.jobs.get(entry.job):  # type: ignore[attr-defined]
                change(self, job, entry)

    def save(self) -> Iterator[Message]:
        yield TableSaved(self._submitted, tuple(self._tokens), tuple(self.removed.items()))
        for model, tally in self.models.items():
            yield ModelSaved(model, tally.count, tally.timing, tally.batch_size)
        for job in self.jobs.values():
            yield from job.save()

    def _submit(self, entry: JobSubmitted) -> None:
        spec = entry.spec
        if job := self.jobs.get(spec.id):
            if not spec.is_open and job.spec.pages == spec.pages:
                job.spec, job.stopped, job.batch_size = spec, None, spec.batch_size
            return
        namesake = self.find(spec.name) if spec.name else None
        if spec.id not in self.removed and not (namesake and not namesake.has_ended):
            self._submitted += 1
            self.jobs[spec.id] = Job(spec, spec.name or f"{spec.model}-{self._submitted}")
            self.models.setdefault(spec.model, ModelTally())

    def _commit(self, block: BlockCommitted) -> None:
        for rows in block.rows:
            # An error row from before a retry must not come back.
            if not (job := self.jobs.get(rows.job)) or rows.attempt != job.attempt:
                continue
            if new := sum(job.commit(block.digest, run) for run in rows.runs):
                tally = self.models[job.spec.model]
                tally.count, tally.timing = tally.count + new, tally.timing + rows.timing
                job.remarks |= {block.node: rows.remark} if rows.remark else {}
                self.revision += job.has_ended

    def _tune(self, entry: ModelTuned) -> None:
        if self._is_new(entry.token):
            self.models[entry.model].batch_size = entry.batch_size or None
            for job in self.jobs.values():
                if job.spec.model == entry.model and not job.has_ended:
                    job.batch_size, job.revision = None, job.revision + 1

    def _forget(self, entry: JobForgotten) -> None:
        if entry.job in self.removed:
            self.removed[entry.job] = False
        for id in [id for id, has_claims in self.removed.items() if not has_claims][:-REMEMBERED]:
            del self.removed[id]

    def _add_pages(self, job: Job, entry: PagesAdded) -> None:
        if job.is_open and entry.after == len(job.pages):
            job.add_pages(entry.pages)
            job.is_open = not entry.is_last

    def _commit_one(self, job: Job, old: RowsCommitted) -> None:
        job.commit(old.digest, Run(old.first, old.count, 0, old.failed))

    def _stop(self, job: Job, entry: JobStopped) -> None:
        # A failed job may be cancelled, to free its inputs.
        may_stop = not job.has_ended or (job.state == "failed" and not entry.error)
        if may_stop and entry.attempt in (None, job.attempt):
            job.stopped = entry

    def _retry(self, job: Job, entry: JobRetried) -> None:
        if entry.attempt == job.attempt + 1 and job.state != "cancelled":
            job.retry()

    def _change(self, job: Job, entry: JobChanged) -> None:
        if self._is_new(entry.token):
            job.revision += 1
            job.is_paused = job.is_paused if entry.is_paused is None else entry.is_paused
            job.skips_missing |= entry.skips_missing
            job.weight = entry.weight or job.weight
            job.priority = job.priority if entry.priority is None else entry.priority
            if entry.batch_size is not None:
                job.batch_size = entry.batch_size or None

    def _free(self, job: Job, entry: InputsFreed) -> None:
        if entry.attempt == job.attempt and job.freed is not None:
            job.freed = None if entry.segments is None else max(job.freed, entry.segments)

    def _remove(self, job: Job, _: JobRemoved) -> None:
        del self.jobs[job.id]
        self.removed[job.id] = True

    def _is_new(self, token: int) -> bool:
        if is_new := token not in self._tokens:
            self._tokens.append(token)
        return is_new

    def _restore(self, entry: TableSaved) -> None:
        self._submitted, self.removed = entry.submitted, dict(entry.removed)
        self._tokens.extend(entry.tokens)

    def _restore_model(self, entry: ModelSaved) -> None:
        self.models[entry.model] = ModelTally(entry.count, entry.timing, entry.batch_size)

    def _restore_job(self, entry: JobSaved) -> None:
        self.jobs[entry.spec.id] = Job.restored(entry)
        self.models.setdefault(entry.spec.model, ModelTally())


_HANDLERS: dict[type[Message], Callable[[JobTable, Any], None]] = {
    JobSubmitted: JobTable._submit,
    BlockCommitted: JobTable._commit,
    ModelTuned: JobTable._tune,
    JobForgotten: JobTable._forget,
    TableSaved: JobTable._restore,
    ModelSaved: JobTable._restore_model,
    JobSaved: JobTable._restore_job,
}
# For entries that do nothing without their job.
_JOB_HANDLERS: dict[type[Message], Callable[[JobTable, Job, Any], None]] = {
    PagesAdded: JobTable._add_pages,
    JobStopped: JobTable._stop,
    JobRetried: JobTable._retry,
    JobChanged: JobTable._change,
    InputsFreed: JobTable._free,
    JobRemoved: JobTable._remove,
    RowsCommitted: JobTable._commit_one,
    RowsSaved: lambda _, job, rows: job.restore_rows(rows),
}
