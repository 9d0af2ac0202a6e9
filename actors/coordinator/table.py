"""The jobs that the log describes. The same entries always give the same table.

Every entry may be applied twice, or late, and may name a job that has been removed since.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec.structs import replace

from shoal.actors.federation.messages import PlanSet, RoundCommitted, TrainingFinished
from shoal.actors.tasks.messages import InputsBound, TasksAdded, TasksEnded
from shoal.bus import Message

from .batches.job import InferenceJob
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
    PartSaved,
    RowsSaved,
    ShortcutsSaved,
    TableSaved,
    TaskPublished,
    TasksSaved,
)
from .graphs.graph import Graph
from .job import BaseJob
from .messages.jobs import GRAPH_KINDS, TRAINING, JobChanged, JobSpec, ModelTuned, ParentTask
from .messages.rows import BlockCommitted, Timing
from .trainings.job import TrainingJob

# How many changes and removals are remembered, so that a repeated request is recognised. It is far
# more than can happen between a request and its repeat.
REMEMBERED = 1000
# The latest models keep their statistics even when all their jobs have been removed.
REMEMBERED_MODELS = 1000
_CLASSES: dict[str, type[BaseJob]] = {**dict.fromkeys(GRAPH_KINDS, Graph), TRAINING: TrainingJob}


def job_class(kind: str) -> type[BaseJob]:
    """Any other kind than a graph's or a training's is a kind of inference."""
    return _CLASSES.get(kind, InferenceJob)


@dataclass
class ModelTotals:
    count: int = 0
    timing: Timing = field(default_factory=Timing)
    batch_size: int | None = None


class JobTable:
    def __init__(self) -> None:
        self.jobs: dict[str, BaseJob] = {}
        self.models: defaultdict[str, ModelTotals] = defaultdict(ModelTotals)
        # The removed jobs, each with whether it still has claims in the store.
        self.removed: dict[str, bool] = {}
        # Changes with anything but a running job's rows, tasks or rounds. It is not saved.
        self.revision = 0
        # The graphs whose tasks have changed, until the leader takes them. It is not saved.
        self.dirty: dict[str, None] = {}
        # How many of the jobs were submitted by tasks.
        self.nested_count = 0
        # These spare each change a walk over every job. None of them is saved.
        self._positions: dict[str, int] = {}
        self._next_position = count()
        self._maybe_unfinished: set[str] = set()
        # By the id of a job, and then by its task: the jobs that the task has submitted.
        self._nested: dict[str, dict[int, dict[str, BaseJob]]] = {}
        self._submitted = 0
        self._tokens: deque[int] = deque(maxlen=REMEMBERED)

    def find(self, text: str) -> BaseJob | None:
        """Find a job by its id or its name.

        Among namesakes, an unfinished one comes first, and then the latest.
        """
        text = text.strip().lower()
        named = (job for job in reversed(self.jobs.values()) if job.name.lower() == text)
        return self.jobs.get(text) or min(named, key=lambda job: job.has_ended, default=None)

    def made_for(self, spec: JobSpec) -> BaseJob | None:
        """Return the job that submitting this spec has created, if it has."""
        if spec.id in self.jobs or not spec.lineage:
            return self.jobs.get(spec.id)
        children = self._siblings(spec.lineage)
        return next((job for job, lineage in children if lineage.alias == spec.id), None)

    def unfinished(self) -> list[BaseJob]:
        """List the jobs that have not ended, in the order of their submission."""
        self._maybe_unfinished = {
            id for id in self._maybe_unfinished if not self.jobs[id].has_ended
        }
        return self._in_order(self._maybe_unfinished)

    def stale_models(self) -> list[str]:
        """List the older models that have neither a job nor a batch size that a user set."""
        older = list(self.models)[:-REMEMBERED_MODELS]
        in_use = {job.spec.model for job in self.jobs.values()} if older else set()
        return [name for name in older if name not in in_use and not self.models[name].batch_size]

    def root_of(self, job: BaseJob) -> BaseJob:
        while job.spec.lineage and job.spec.lineage.job in self.jobs:
            job = self.jobs[job.spec.lineage.job]
        return job

    def batch_size(self, job: BaseJob) -> int | None:
        totals = self.models.get(job.spec.model)
        return job.batch_size or (totals.batch_size if totals else None)

    def apply(self, entry: Message) -> None:
        """Apply a log entry. Entries that belong to other actors are passed over."""
        if handler := _HANDLERS.get(type(entry)):
            if not isinstance(entry, BlockCommitted | TasksEnded):
                self.revision += 1
            handler(self, entry)
        elif found := _JOB_HANDLERS.get(type(entry)):
            if not isinstance(entry, InputsFreed | TaskPublished | RoundCommitted):
                self.revision += 1
            kind, change = found
            job = self.jobs.get(entry.job)  # type: ignore[attr-defined]
            if isinstance(job, kind):
                change(self, job, entry)

    def save(self) -> Iterator[Message]:
        yield TableSaved(self._submitted, tuple(self._tokens), tuple(self.removed.items()))
        for model, totals in self.models.items():
            yield ModelSaved(model, totals.count, totals.timing, totals.batch_size)
        for job in self.jobs.values():
            yield from job.save()

    def _submit(self, entry: JobSubmitted) -> None:
        spec = entry.spec
        if job := self.made_for(spec):
            # Logs of release 0.1.0 have such entries, from a `shoal run` that resumed.
            if not spec.is_open and job.spec.pages == spec.pages:
                job.spec, job.stopped, job.batch_size = spec, None, spec.batch_size
                self._maybe_unfinished.add(job.id)
            return
        if spec.id in self.removed or self.is_disowned(spec) or self._adopt(spec):
            return
        namesake = self.find(spec.name) if spec.name else None
        if not (namesake and not namesake.has_ended):
            self._submitted += 1
            job = self._enter(spec, spec.name or f"{spec.model or spec.kind}-{self._submitted}")
            job.is_paused = bool(spec.lineage and self.jobs[spec.lineage.job].is_paused)

    def _enter(self, spec: JobSpec, name: str) -> BaseJob:
        job = self.jobs[spec.id] = job_class(spec.kind)(spec, name)
        self._positions[job.id] = next(self._next_position)
        self._maybe_unfinished.add(job.id)
        if lineage := spec.lineage:
            self._nested.setdefault(lineage.job, {}).setdefault(lineage.task, {})[job.id] = job
            self.nested_count += 1
        if isinstance(job, InferenceJob):
            self.models.setdefault(spec.model, ModelTotals())
        return job

    def _adopt(self, spec: JobSpec) -> bool:
        """Give a task that runs again, after its node was lost, the job that its earlier run
        submitted.
        """
        if not (asker := spec.lineage):
            return False
        for job, lineage in self._siblings(asker):
            is_forerunner = (lineage.task, lineage.tries, lineage.rank) == (
                asker.task,
                asker.tries,
                asker.rank,
            )
            if not is_forerunner or lineage.run == asker.run or job.stopped:
                continue
            if job.spec.origin == spec.origin and not (job.is_open or job.error):
                job.spec = replace(job.spec, lineage=replace(asker, alias=spec.id))
                return True
            if job.is_open or (job.name == spec.name and not job.has_ended):
                self._stop(job, JobStopped(job.id, None))
        return False

    def is_disowned(self, spec: JobSpec) -> bool:
        """Whether the task that submitted a job has since failed or been cancelled."""
        if not (lineage := spec.lineage):
            return False
        parent = self.jobs.get(lineage.job)
        return not (isinstance(parent, Graph) and parent.stands_by(lineage.task, lineage.tries))

    def _cancel_the_disowned(self) -> None:
        """Cancel the jobs whose parent task has ended.

        A job follows its parent, so one pass reaches all.
        """
        for job in self.unfinished():
            if self.is_disowned(job.spec):
                job.stopped = JobStopped(job.id, None)
                self.revision += 1

    def _siblings(self, lineage: ParentTask) -> list[tuple[BaseJob, ParentTask]]:
        """The jobs that any run of the same task has submitted."""
        jobs = self._nested.get(lineage.job, {}).get(lineage.task, {}).values()
        return [(job, job.spec.lineage) for job in jobs if job.spec.lineage]

    def _in_order(self, ids: Iterable[str]) -> list[BaseJob]:
        return [self.jobs[id] for id in sorted(ids, key=self._positions.__getitem__)]

    def _end_tasks(self, entry: TasksEnded) -> None:
        for end in entry.ends:
            graph = self.jobs.get(end.run.job)
            if isinstance(graph, Graph):
                graph.end(end)
                self._mark_dirty(graph)
        if any(end.result.error for end in entry.ends):
            self._cancel_the_disowned()

    def _publish(self, graph: Graph, entry: TaskPublished) -> None:
        graph.publish(entry)
        self._mark_dirty(graph)

    def _mark_dirty(self, graph: Graph) -> None:
        self.dirty[graph.id] = None
        if graph.has_ended:
            self.revision += 1

    def _commit(self, block: BlockCommitted) -> None:
        for rows in block.rows:
            # An error row from before a retry must not come back.
            job = self.jobs.get(rows.job)
            if not isinstance(job, InferenceJob) or rows.attempt != job.attempt:
                continue
            released = len(job.released)
            if new := sum(job.commit(block.digest, run) for run in rows.runs):
                totals = self.models[job.spec.model]
                totals.count, totals.timing = totals.count + new, totals.timing + rows.timing
                job.remarks |= {block.node: rows.remark} if rows.remark else {}
                if job.has_ended or len(job.released) > released:
                    self.revision += 1

    def _tune(self, entry: ModelTuned) -> None:
        if self._is_new(entry.token):
            self.models[entry.model].batch_size = entry.batch_size or None
            for job in self.jobs.values():
                if job.spec.model == entry.model and not job.has_ended:
                    job.batch_size, job.revision = None, job.revision + 1

    def _forget(self, entry: JobForgotten) -> None:
        for model in entry.models:
            self.models.pop(model, None)
        for id in (entry.job, *entry.others):
            if id in self.removed:
                self.removed[id] = False
        for id in [id for id, has_claims in self.removed.items() if not has_claims][:-REMEMBERED]:
            del self.removed[id]

    def _add_pages(self, job: InferenceJob, entry: PagesAdded) -> None:
        if job.is_open and entry.after == len(job.pages):
            job.add_pages(entry.pages)
            job.is_open = not entry.is_last
            if entry.shortcuts:
                job.take_shortcuts(entry.shortcuts)

    def _stop(self, job: BaseJob, entry: JobStopped) -> None:
        # A failed job may be cancelled, to free its inputs.
        may_stop = not job.has_ended or (job.state == "failed" and not entry.error)
        if may_stop and entry.attempt in (None, job.attempt):
            job.stopped = entry
            self._cancel_the_disowned()

    def _retry(self, job: BaseJob, entry: JobRetried) -> None:
        if entry.attempt == job.attempt + 1 and job.state != "cancelled":
            job.retry()
            self._maybe_unfinished.add(job.id)
            if isinstance(job, Graph):
                self._mark_dirty(job)

    def _change(self, job: BaseJob, entry: JobChanged) -> None:
        if self._is_new(entry.token):
            job.skips_missing |= entry.skips_missing
            if entry.batch_size is not None:
                job.batch_size = entry.batch_size or None
            for base_job in self._family(job):
                base_job.revision += 1
                base_job.is_paused = (
                    base_job.is_paused if entry.is_paused is None else entry.is_paused
                )
                base_job.weight = entry.weight or base_job.weight
                base_job.priority = base_job.priority if entry.priority is None else entry.priority

    def _family(self, job: BaseJob) -> list[BaseJob]:
        """List a job and the jobs that its tasks have submitted, at any depth."""
        ids = [job.id]
        for id in ids:
            for submitted in self._nested.get(id, {}).values():
                ids += submitted
        return self._in_order(ids)

    def _free(self, job: BaseJob, entry: InputsFreed) -> None:
        if entry.attempt == job.attempt and job.freed is not None:
            job.freed = None if entry.segments is None else max(job.freed, entry.segments)

    def _remove(self, job: BaseJob, _: JobRemoved) -> None:
        family = self._family(job)
        for member in reversed(family):  # children before their parents
            del self.jobs[member.id], self._positions[member.id]
            self._maybe_unfinished.discard(member.id)
            self._nested.pop(member.id, None)
            if lineage := member.spec.lineage:
                del self._nested[lineage.job][lineage.task][member.id]
                self.nested_count -= 1
            self.dirty.pop(member.id, None)
        self.removed |= {member.id: True for member in family}

    def _is_new(self, token: int) -> bool:
        if is_new := token not in self._tokens:
            self._tokens.append(token)
        return is_new

    def _restore(self, entry: TableSaved) -> None:
        self._submitted, self.removed = entry.submitted, dict(entry.removed)
        self._tokens.extend(entry.tokens)

    def _restore_model(self, entry: ModelSaved) -> None:
        self.models[entry.model] = ModelTotals(entry.count, entry.timing, entry.batch_size)

    def _restore_job(self, entry: JobSaved) -> None:
        self._enter(entry.spec, entry.name).restore(entry)


_HANDLERS: dict[type[Message], Callable[[JobTable, Any], None]] = {
    JobSubmitted: JobTable._submit,
    BlockCommitted: JobTable._commit,
    TasksEnded: JobTable._end_tasks,
    ModelTuned: JobTable._tune,
    JobForgotten: JobTable._forget,
    TableSaved: JobTable._restore,
    ModelSaved: JobTable._restore_model,
    JobSaved: JobTable._restore_job,
}
# For entries that do nothing without their job, which must be of this class.
_JOB_HANDLERS: dict[type[Message], tuple[type[BaseJob], Callable[[JobTable, Any, Any], None]]] = {
    JobStopped: (BaseJob, JobTable._stop),
    JobRetried: (BaseJob, JobTable._retry),
    JobChanged: (BaseJob, JobTable._change),
    InputsFreed: (BaseJob, JobTable._free),
    JobRemoved: (BaseJob, JobTable._remove),
    PagesAdded: (InferenceJob, JobTable._add_pages),
    RowsSaved: (InferenceJob, lambda _, job, rows: job.restore_rows(rows)),
    ShortcutsSaved: (InferenceJob, lambda _, job, saved: job.restore_shortcuts(saved)),
    InputsBound: (Graph, lambda _, graph, entry: graph.bind(entry)),
    TasksAdded: (Graph, lambda _, graph, entry: graph.add(entry)),
    TaskPublished: (Graph, JobTable._publish),
    TasksSaved: (Graph, lambda _, graph, entry: graph.restore_tasks(entry)),
    PartSaved: (Graph, lambda _, graph, entry: graph.restore_part(entry)),
    PlanSet: (TrainingJob, lambda _, training, entry: training.set_plan(entry)),
    RoundCommitted: (TrainingJob, lambda _, training, entry: training.commit(entry)),
    TrainingFinished: (TrainingJob, lambda _, training, __: training.finish()),
}
