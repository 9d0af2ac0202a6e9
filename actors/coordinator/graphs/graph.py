"""A task graph as the log describes it: its tasks, and how each has ended.

A task's outputs are committed by one entry, and only the first for a task counts. It is *sealed*
from then until the leader has given them their names in the store, and only then done. So a reader
of the store never sees the outputs of a run that lost.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain

import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.batches.ranges import RangeSet
from shoal.actors.coordinator.entries import PartSaved, TaskPublished, TasksSaved
from shoal.actors.coordinator.job import BaseJob
from shoal.actors.coordinator.messages.jobs import MAX_INPUTS, JobSpec
from shoal.actors.coordinator.placement.registry import POLICIES
from shoal.actors.tasks.messages import (
    MAX_GRAPH_BYTES,
    MAX_TASK_BYTES,
    MAX_TASKS,
    InputsBound,
    NamedFile,
    TaskEnd,
    TaskRun,
    TasksAdded,
    TaskSpec,
)
from shoal.bus import Message

from .gang_ends import MAX_OPEN_GANGS, is_conclusive, summed_up

INPUTS_PER_ENTRY = 400


class TaskPhase(IntEnum):
    """How far a task has got. The numbers are stored."""

    PENDING = 0
    READY = 1
    SEALED = 2
    DONE = 3
    FAILED = 4
    # Something that it needs has failed.
    SKIPPED = 5


@dataclass(slots=True, eq=False)
class GraphTask:
    spec: TaskSpec
    # The number of its first output.
    first_file: int
    depth: int
    # How many of the tasks that it needs are not done.
    blockers: int
    # It runs again while its failures are no more than this.
    allowance: int
    dependents: list[int] = field(default_factory=list)
    phase: TaskPhase = TaskPhase.PENDING
    tries: int = 0
    end: TaskEnd | None = None
    # If it was skipped, the task that failed.
    cause: int = -1
    # Across several nodes: the ends that `end` sums up; and by gang, those of the current try.
    parts: tuple[TaskEnd, ...] = ()
    open_gangs: dict[int, list[TaskEnd]] = field(default_factory=dict)

    @property
    def is_awaited(self) -> bool:
        return bool(self.dependents or self.spec.writes)


class Graph(BaseJob):
    units = "tasks"

    @classmethod
    def refusal(cls, spec: JobSpec) -> str | None:
        if spec.policy not in POLICIES or not spec.is_open:
            return f"this cluster has no policy {spec.policy[:80]!r}"
        return None

    def __init__(self, spec: JobSpec, name: str) -> None:
        super().__init__(spec, name)
        self.tasks: list[GraphTask] = []
        self.indexes: dict[str, int] = {}
        self.inputs: list[NamedFile] = []
        self.sealed: dict[int, None] = {}
        # The tasks whose phases or tries have changed, in order. It is not saved.
        self.changes: list[int] = []
        # The tasks whose latest ends have a note. It is not saved.
        self.noted: dict[int, None] = {}
        self._pages: list[TasksAdded] = []
        self._size_bytes = self._succeeded = self._skipped = 0
        # For each output, its task.
        self._writers: list[int] = []
        self._failures: set[int] = set()

    @property
    def total(self) -> int:
        return len(self.tasks)

    @property
    def done(self) -> int:
        return self._succeeded + self.failed

    @property
    def failed(self) -> int:
        return len(self._failures) + self._skipped

    @property
    def error(self) -> str | None:
        if self.stopped or not self._failures or self.done < self.total:
            return super().error
        first, others = self.tasks[min(self._failures)], len(self._failures) - 1
        assert first.end
        text = (f"task {first.spec.name}: " if self.total > 1 else "") + str(first.end.result.error)
        return text + (f" (and {others:,} more)" if others else "")

    def unneeded(self) -> tuple[int | None, RangeSet] | None:
        is_over = self.state in ("done", "cancelled") and not self.sealed
        return (None, RangeSet(range(MAX_INPUTS))) if is_over else None

    def stands_by(self, index: int, tries: int) -> bool:
        """Whether a run that began after `tries` failures is still wanted, or has succeeded."""
        return not self.stopped and 0 <= index < self.total and self.tasks[index].tries == tries

    def file(self, number: int) -> NamedFile:
        """Return an input, for a negative number, or else an output that has been committed."""
        if number < 0:
            return self.inputs[~number]
        task = self.tasks[self._writers[number]]
        assert task.end
        place = number - task.first_file
        return task.spec.writes[place], task.end.result.outputs[place]

    def bind(self, entry: InputsBound) -> None:
        stop = entry.after + len(entry.inputs)
        fits = (entry.after if self.is_open else stop) <= len(self.inputs)
        if fits and entry.attempt == self.attempt:
            self.inputs[entry.after : stop] = entry.inputs

    def add(self, page: TasksAdded) -> None:
        """Add a page of tasks, unless it is out of order, needs later tasks or passes a limit."""
        size_bytes = self._size_bytes + len(msgspec.msgpack.encode(page.tasks))
        fits = size_bytes <= MAX_GRAPH_BYTES and self.total + len(page.tasks) <= MAX_TASKS
        if self.is_open and page.after == self.total and fits and self._refers_only_back(page):
            self._pages.append(page)
            self._size_bytes, self.is_open = size_bytes, not page.is_last
            for spec in page.tasks:
                self._append(spec)

    def awaits(self, run: TaskRun) -> bool:
        """Whether no run of that try has ended yet."""
        task = self.tasks[run.task] if run.task < self.total else None
        return bool(task and (task.phase, task.tries) == (TaskPhase.READY, run.tries))

    def end(self, end: TaskEnd) -> None:
        if self.awaits(end.run):
            (self._end_part if end.run.gang else self._end_task)(end)

    def _end_part(self, end: TaskEnd) -> None:
        task = self.tasks[end.run.task]
        parts = task.open_gangs.setdefault(end.run.gang, [])
        if all(part.run.rank != end.run.rank for part in parts):
            parts.append(end)
        task.open_gangs = dict([*task.open_gangs.items()][-MAX_OPEN_GANGS:])
        self.changes.append(end.run.task)
        if self.stopped or is_conclusive(parts, task.spec.nodes):
            task.parts = tuple(sorted(parts, key=lambda part: part.run.rank))
            self._end_task(summed_up(parts))
        if not self.awaits(end.run):
            task.open_gangs = {}

    def _end_task(self, end: TaskEnd) -> None:
        index, result, task = end.run.task, end.result, self.tasks[end.run.task]
        if self.stopped:
            self._set_end(index, end)  # for what it printed
        elif result.was_stopped:
            return
        elif result.error:
            self._set_end(index, end)
            task.tries += 1
            self._move(index, TaskPhase.FAILED if task.tries > task.allowance else TaskPhase.READY)
        elif len(result.outputs) == len(task.spec.writes):
            self._set_end(index, end)
            self._move(index, TaskPhase.SEALED if result.outputs else TaskPhase.DONE)

    def publish(self, entry: TaskPublished) -> None:
        if entry.task in self.sealed and (task := self.tasks[entry.task]).tries == entry.tries:
            del self.sealed[entry.task]
            if task.end and entry.set_aside_files:
                result = replace(task.end.result, set_aside_files=entry.set_aside_files)
                self._set_end(entry.task, replace(task.end, result=result))
            if entry.is_lost:
                task.tries += 1
                task.allowance += 1
            self._move(entry.task, TaskPhase.READY if entry.is_lost else TaskPhase.DONE)

    def retry(self) -> None:
        for task in self.tasks:
            task.phase = TaskPhase.PENDING if task.phase is TaskPhase.SKIPPED else task.phase
        for index in sorted(self._failures):
            task = self.tasks[index]
            task.allowance = task.tries + task.spec.retries
            self._move(index, TaskPhase.READY)
        self._failures, self._skipped = set(), 0
        super().retry()

    def save(self) -> Iterator[Message]:
        yield from super().save()
        for start in range(0, len(self.inputs), INPUTS_PER_ENTRY):
            inputs = tuple(self.inputs[start : start + INPUTS_PER_ENTRY])
            yield InputsBound(self.id, self.attempt, start, inputs)
        yield from self._pages
        rows, size_bytes = [], 0
        for index, task in enumerate(self.tasks):
            if task.end:
                rows.append((index, int(task.phase), task.tries, task.allowance, task.end))
                size_bytes += len(msgspec.msgpack.encode(task.end))
            if rows and (size_bytes > MAX_TASK_BYTES or index == self.total - 1):
                yield TasksSaved(self.id, tuple(rows))
                rows, size_bytes = [], 0
            for part in task.parts:
                yield PartSaved(self.id, part, is_open=False)
            for part in chain.from_iterable(task.open_gangs.values()):
                yield PartSaved(self.id, part, is_open=True)

    def restore_part(self, saved: PartSaved) -> None:
        task = self.tasks[saved.end.run.task]
        if saved.is_open:
            task.open_gangs.setdefault(saved.end.run.gang, []).append(saved.end)
        else:
            task.parts += (saved.end,)

    def restore_tasks(self, saved: TasksSaved) -> None:
        for index, phase, tries, allowance, end in saved.rows:
            task = self.tasks[index]
            task.tries, task.allowance = tries, allowance
            self._set_end(index, end)
            self._move(index, TaskPhase(phase))

    def _set_end(self, index: int, end: TaskEnd | None) -> None:
        self.tasks[index].end = end
        if end and end.note:
            self.noted[index] = None
        else:
            self.noted.pop(index, None)

    def _refers_only_back(self, page: TasksAdded) -> bool:
        files = len(self._writers)
        for index, spec in enumerate(page.tasks, page.after):
            reads_nothing_later = all(-len(self.inputs) <= file < files for file in spec.reads)
            if not reads_nothing_later or any(earlier >= index for earlier in spec.after):
                return False
            files += len(spec.writes)
        return True

    def _append(self, spec: TaskSpec) -> None:
        index = self.indexes[spec.name] = self.total
        writers = (self._writers[file] for file in spec.reads if file >= 0)
        needed = [self.tasks[earlier] for earlier in {*writers, *spec.after}]
        depth = max((task.depth + 1 for task in needed), default=0)
        self.tasks.append(GraphTask(spec, len(self._writers), depth, len(needed), spec.retries))
        self._writers += [index] * len(spec.writes)
        for task in needed:
            task.dependents.append(index)
        if not needed:
            self._move(index, TaskPhase.READY)

    def _move(self, index: int, phase: TaskPhase) -> None:
        task = self.tasks[index]
        task.phase = phase
        self.changes.append(index)
        if phase is TaskPhase.SEALED:
            self.sealed[index] = None
        elif phase is TaskPhase.FAILED:
            self._failures.add(index)
            self._skip_dependents(index)
        elif phase is TaskPhase.DONE:
            self._succeeded += 1
            for dependent in task.dependents:
                self.tasks[dependent].blockers -= 1
                if not self.tasks[dependent].blockers:
                    self._move(dependent, TaskPhase.READY)

    def _skip_dependents(self, cause: int) -> None:
        stack = list(self.tasks[cause].dependents)
        while stack:
            task = self.tasks[stack.pop()]
            if task.phase is TaskPhase.PENDING:
                task.phase, task.cause = TaskPhase.SKIPPED, cause
                self._skipped += 1
                stack += task.dependents
