"""`Cluster.tasks`: every `shoal task` command. `Cluster.jobs` waits, cancels and retries."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from shoal.actors.coordinator.api import DEFAULT_POLICY, POLICIES
from shoal.actors.coordinator.messages.jobs import ENDED
from shoal.actors.tasks.api import unpacked
from shoal.actors.tasks.messages import MAX_TASKS
from shoal.client.errors import ShoalError, UsageError
from shoal.client.folders import as_path
from shoal.client.jobs.details import Job, details_of, status_of
from shoal.client.jobs.reader import require_done
from shoal.client.jobs.results import JobDetails
from shoal.client.jobs.wait import wait_for_end
from shoal.client.options import PathLike
from shoal.client.outputs.files import WholeFile
from shoal.client.progress import ProgressReporter
from shoal.client.results.types import Progress
from shoal.client.transport.connection import Connect

from .choices import matching_name
from .graph_file import read_graph
from .reader import GraphReader
from .results import TaskInfo, TaskOutput, task_info
from .submit import GraphRequest, GraphSubmission
from .task import Task
from .task_context import without_slots


class Tasks:
    """A task or a graph is a job. A `job` is its id, its name, or what `submit` returned."""

    def __init__(
        self,
        connect: Connect,
        on_note: Callable[[str], None],
    ) -> None:
        self._connect, self._on_note = connect, on_note

    def submit(
        self,
        tasks: Task | Iterable[Task],
        *,
        name: str | None = None,
        policy: str = DEFAULT_POLICY,
        weight: float = 1,
        priority: int = 0,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> JobDetails:
        """Submit one task or a graph. A lone task without files runs in the current folder."""
        listed = [tasks] if isinstance(tasks, Task) else list(islice(tasks, MAX_TASKS + 1))
        if not all(isinstance(task, Task) for task in listed):
            raise UsageError("submit a Task, or a list of them")
        order = GraphRequest(listed, isinstance(tasks, Task), name, _tidy(policy), weight, priority)
        return self._submit(GraphSubmission(order), on_progress)

    def submit_file(
        self,
        file: PathLike,
        *,
        name: str | None = None,
        policy: str | None = None,
        weight: float = 1,
        priority: int = 0,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> JobDetails:
        """Submit the graph in a TOML file. `name` and `policy` replace those in the file."""
        path = as_path(file)
        graph = read_graph(path)
        policy, folder = _tidy(policy or graph.policy or DEFAULT_POLICY), path.absolute().parent
        order = GraphRequest(
            graph.tasks, False, name or graph.name, policy, weight, priority, folder
        )
        return self._submit(GraphSubmission(order), on_progress)

    def ls(self, job: Job) -> list[TaskInfo]:
        """List a job's tasks, each after those that it depends on."""
        with self._connect() as connection:
            return [*map(task_info, GraphReader(connection, status_of(connection, job)).tasks())]

    def logs(
        self, job: Job, task: str | None = None, *, follow: bool = False
    ) -> Iterator[TaskOutput]:
        """Yield what one task, or each in turn, has printed.

        With `follow`, go on until they end.
        """
        with self._connect() as connection:
            reader = GraphReader(connection, status_of(connection, job))
            for status in reader.tasks(None if task is None else _printable(task)):
                if follow and status.state not in ENDED:
                    with without_slots(connection):
                        yield from reader.follow(status.name)
                else:
                    yield from reader.output(status)

    def values(self, job: Job) -> dict[str, Any]:
        """Wait for the job, and return each function's value by task.

        Raise unless the job is done.
        """
        with self._connect() as connection:
            status = wait_for_end(connection, status_of(connection, job))
            require_done(status)
            reader = GraphReader(connection, status)
            packed = (
                (t.name, reader.artifacts(t.end.result).value) for t in reader.tasks() if t.end
            )
            return {name: unpacked(value) if value else None for name, value in packed}

    def trace(self, job: Job, output: PathLike | None = None) -> dict[str, Any]:
        """Return a finished graph's trace for `simulate`, and write it to `output` as JSON."""
        file = WholeFile(as_path(output)) if output else None
        with self._connect() as connection:
            status = status_of(connection, job)
            if status.state != "done":
                raise ShoalError(f"job {status.name} has no trace: its state is {status.state}")
            trace = GraphReader(connection, status).trace()
        if file:
            file.make(lambda path: path.write_text(json.dumps(trace) + "\n"))
        return trace

    def _submit(
        self, submission: GraphSubmission, on_progress: Callable[[Progress], None] | None
    ) -> JobDetails:
        with self._connect() as connection:
            id = submission.run(connection, ProgressReporter(on_progress, self._on_note))
            return details_of(connection, id)


def _tidy(policy: str) -> str:
    return matching_name(POLICIES, str(policy)) or str(policy)


def _printable(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable()):
        raise UsageError(f"{name!r} is not a task's name")
    return name[:1000]
