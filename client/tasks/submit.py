"""Submitting a graph. All that can be wrong with it is found before the cluster has any of it."""

import hashlib
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.api import POLICIES
from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    JobSpec,
    JobStatus,
    RemoveJobs,
    SubmitJob,
)
from shoal.actors.deployment.config import MAX_WORKERS
from shoal.actors.tasks.formats import Step
from shoal.actors.tasks.messages import (
    MAX_GRAPH_BYTES,
    MAX_PATH_BYTES,
    MAX_TASK_BYTES,
    AddTasks,
    BindInputs,
    InputsBound,
    ListGraphInputs,
    TasksAdded,
    TaskSpec,
)
from shoal.bus import NoReply, Refused
from shoal.client.errors import ClusterUnavailable, ShoalError, UsageError
from shoal.client.jobs.validation import check_job_settings, check_name
from shoal.client.pilots.results import statuses
from shoal.client.progress import ProgressReporter
from shoal.client.store.select import missing
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import QUICK_TIMEOUT_S, Connection

from . import pin_inputs, task_context
from .dependencies import ResolvedTask, wire
from .inference_step import StepPackager
from .steps import routine_of, step_of
from .task import Task

INPUTS_PER_PAGE = 400
TASKS_PER_PAGE = 1000


@dataclass(frozen=True)
class GraphRequest:
    tasks: Sequence[Task]
    # Whether it is one task that was submitted by itself.
    is_single: bool
    name: str | None
    policy: str
    weight: float
    priority: int
    # The folder of the graph's TOML file, if it has one.
    folder: Path | None = None

    def __post_init__(self) -> None:
        check_job_settings(self.weight, self.priority, None)
        if self.name is not None:
            check_name(self.name, "a job")
        if self.policy not in POLICIES:
            raise UsageError(
                f"there is no policy {self.policy[:80]!r}; there are {', '.join(POLICIES)}"
            )


class GraphSubmission:
    def __init__(self, order: GraphRequest) -> None:
        self._order, self._wired = order, wire(order.tasks)
        # The names that are read from the store, each with the first task that reads it.
        self._inputs: dict[str, Task] = {}
        for wired in self._wired:
            for name in wired.inputs:
                self._inputs.setdefault(name, wired.task)

    def run(self, connection: Connection, reporter: ProgressReporter) -> str:
        """Submit the graph, and return the job's id."""
        here = task_context.current_task(connection)
        home = self._order.folder or Path(os.fsdecode(here.home) if here else "").absolute()
        with closing(StepPackager(connection, reporter, home)) as shipper:
            return self._submit(connection, shipper, home, is_nested=bool(here))

    def _submit(
        self, connection: Connection, shipper: StepPackager, home: Path, is_nested: bool
    ) -> str:
        order = self._order
        session = StoreSession(connection)
        lineage = task_context.lineage(connection)
        self._check_widths(connection)
        inputs = self._find_inputs(session)
        pages = _in_pages(self._specs(shipper, home, is_nested))
        spec = JobSpec(
            id=secrets.token_hex(5),
            kind="task" if order.is_single else "graph",
            settings=b"",
            pages=(),
            name=order.name or "",
            weight=float(order.weight),
            priority=int(order.priority),
            is_open=True,
            origin=hashlib.sha256(msgspec.msgpack.encode([pages, *self._inputs])).hexdigest(),
            claims_inputs=bool(inputs) or any(wired.task.all_writes for wired in self._wired),
            submitted_at=time.time(),
            lineage=lineage,
            policy=order.policy,
        )
        job = connection.ask_leader(COORDINATOR, SubmitJob(spec))
        if job.id != spec.id:  # an earlier run of this task submitted it
            return job.id
        with removed_on_failure(connection, job.id):
            session.run(shipper.ship(session, job.id))
            for start in range(0, len(inputs), INPUTS_PER_PAGE):
                _bind(connection, job, start, inputs[start : start + INPUTS_PER_PAGE])
            for after, page in zip(accumulate(map(len, pages), initial=0), pages, strict=False):
                entry = TasksAdded(job.id, after, page, is_last=page is pages[-1])
                connection.ask_leader(COORDINATOR, AddTasks(entry))
        return job.id

    def _check_widths(self, connection: Connection) -> None:
        tasks = {(wired.task.cores, wired.task.nodes): wired.task for wired in self._wired}
        if tasks.keys() == {(1, 1)}:
            return
        members = (
            m for m in connection.survey().members if m.intent != "leaving" and not m.is_light
        )
        slots = [member.slots for member in members if member.slots and not member.is_pilot]
        for pilot in (status.pilot for status in statuses(connection)):
            if pilot.desired_state == "stay":
                slots += [pilot.cores or MAX_WORKERS] * pilot.spec.limit * pilot.spec.nodes
        # If the cluster has no slots at all, nothing is refused: the job waits for a pilot.
        for task in tasks.values() if slots else ():
            if task.cores > max(slots):
                raise ShoalError(
                    f"task {task.name} wants {task.cores} cores, and no node or pilot has "
                    f"more than {max(slots)}.\nAsk for fewer, or start a node with more --workers."
                )
            if task.nodes > (large := sum(own >= task.cores for own in slots)):
                raise ShoalError(
                    f"task {task.name} wants {task.nodes} nodes, and the cluster and its pilots "
                    f"have {large} with enough slots.\nAsk for fewer, or add nodes."
                )

    def _find_inputs(self, session: StoreSession) -> list[tuple[str, pin_inputs.Found]]:
        found, inputs = session.run(pin_inputs.find(session.catalog_client, [*self._inputs])), []
        for (name, reader), item in zip(self._inputs.items(), found, strict=True):
            if not item:
                there = str(session.run(missing(session.catalog_client, name))).partition("\n")[2]
                raise ShoalError(
                    f"task {reader.name} reads {name}, which no task writes and the store does "
                    f"not have.\n{there or 'Put it there with `shoal store put`.'}"
                )
            inputs.append((name, item))
        return inputs

    def _specs(self, shipper: StepPackager, home: Path, is_nested: bool) -> Iterator[TaskSpec]:
        inputs = {name: ~number for number, name in enumerate(self._inputs)}
        counts = (len(wired.task.all_writes) for wired in self._wired)
        first_files = list(accumulate(counts, initial=0))
        for wired in self._wired:
            task, step = wired.task, self._step(wired, shipper, home, is_nested)
            outputs = (first_files[writer.index] + place for writer, place in wired.outputs)
            yield TaskSpec(
                name=task.name,
                step=step.encode(),
                routine=routine_of(step),
                reads=(*map(inputs.__getitem__, wired.inputs), *outputs),
                writes=task.all_writes,
                after=tuple(earlier.index for earlier in wired.after),
                cores=int(task.cores),
                retries=int(task.retries),
                estimate_s=float(task.estimate_s or 0),
                time_limit_s=step.time_limit_s,
                folder=step.folder[:MAX_PATH_BYTES],
                nodes=int(task.nodes),
            )

    def _step(
        self, wired: ResolvedTask, shipper: StepPackager, home: Path, is_nested: bool
    ) -> Step:
        task, order = wired.task, self._order
        try:
            step = replace(step_of(task, home, bool(order.folder)), parts=tuple(wired.parts))
            if task.model:
                return shipper.complete(task, step)
        except ClusterUnavailable:
            raise
        except (ShoalError, Refused) as error:
            kind = UsageError if isinstance(error, UsageError) and not order.folder else ShoalError
            raise kind(f"task {task.name}: {error}") from error
        if order.is_single and not (is_nested or step.folder or task.reads or task.writes):
            return replace(step, folder=os.fsencode(home), is_folder_optional=True)
        return step


def rebind(connection: Connection, job: JobStatus) -> None:
    """Pin a graph's inputs to their newest versions before a retry, since one may be the cause."""
    session, index = StoreSession(connection), 0
    while inputs := connection.ask_leader(COORDINATOR, ListGraphInputs(job.id, index)).inputs:
        names = [name for name, _ in inputs]
        found = zip(names, session.run(pin_inputs.find(session.catalog_client, names)), strict=True)
        bound = dict(
            session.run(
                pin_inputs.bind(session.catalog_client, job.id, [(n, f) for n, f in found if f])
            )
        )
        renewed = tuple((name, bound.get(name, old)) for name, old in inputs)
        connection.ask_leader(
            COORDINATOR, BindInputs(InputsBound(job.id, job.attempt, index, renewed))
        )
        index += len(inputs)


def _bind(
    connection: Connection,
    job: JobStatus,
    index: int,
    inputs: Sequence[tuple[str, pin_inputs.Found]],
) -> None:
    session = StoreSession(connection)
    bound = tuple(session.run(pin_inputs.bind(session.catalog_client, job.id, inputs)))
    connection.ask_leader(COORDINATOR, BindInputs(InputsBound(job.id, job.attempt, index, bound)))


def _in_pages(specs: Iterator[TaskSpec]) -> list[tuple[TaskSpec, ...]]:
    pages: list[list[TaskSpec]] = [[]]
    page_bytes = all_bytes = 0
    for spec in specs:
        size_bytes = len(msgspec.msgpack.encode(spec))
        page_bytes, all_bytes = page_bytes + size_bytes, all_bytes + size_bytes + 1
        if size_bytes > MAX_TASK_BYTES or all_bytes > MAX_GRAPH_BYTES:
            raise ShoalError(
                f"task {spec.name} is too large: arguments and names may take "
                f"{MAX_TASK_BYTES >> 10} KiB for a task, and {MAX_GRAPH_BYTES >> 20} MiB for a "
                "graph.\nPut data in the store, and list it in `reads`."
            )
        if page_bytes > MAX_TASK_BYTES or len(pages[-1]) == TASKS_PER_PAGE:
            pages.append([])
            page_bytes = size_bytes
        pages[-1].append(spec)
    return [tuple(page) for page in pages]


@contextmanager
def removed_on_failure(connection: Connection, job: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(Refused, NoReply):
            connection.ask_leader(COORDINATOR, RemoveJobs((job,)), QUICK_TIMEOUT_S)
        raise
