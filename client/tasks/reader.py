"""Reading a graph's tasks from the cluster: their states, what they printed, and their trace."""

from collections.abc import Iterator
from typing import Any

import msgspec

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ENDED, AwaitJob, JobStatus
from shoal.actors.tasks.api import STDOUT, frames
from shoal.actors.tasks.formats import TaskArtifacts
from shoal.actors.tasks.messages import (
    ListGraphInputs,
    ListTasks,
    NamedFile,
    PeekTask,
    TaskResult,
    TaskStatus,
)
from shoal.client.jobs.reader import POLL_S
from shoal.client.store import blobs
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection

from .results import TaskOutput, ends_of

TRACE_FORMAT = 1


class GraphReader:
    def __init__(self, connection: Connection, job: JobStatus) -> None:
        self._connection, self._session, self._job = connection, StoreSession(connection), job

    def tasks(self, name: str | None = None) -> Iterator[TaskStatus]:
        start = 0
        while True:
            reply = self._connection.ask_leader(COORDINATOR, ListTasks(self._job.id, start, name))
            page = msgspec.msgpack.decode(reply.tasks.data, type=list[TaskStatus])
            yield from page
            start += len(page)
            if name is not None or not page or start >= self._job.total:
                return

    def artifacts(self, result: TaskResult) -> TaskArtifacts:
        content, session = result.artifacts, self._session
        if blob := result.artifacts_blob:
            content = session.run(
                blobs.read_all(session.catalog_client, [blob.digest], "its output")
            )[0]
        return TaskArtifacts.decode(content) if content else TaskArtifacts()

    def output(self, task: TaskStatus) -> Iterator[TaskOutput]:
        """Yield the output of the task's current run, or else of its last, one rank at a time."""
        current = [(rank, self._peek(node, number, 0)) for node, number, rank in task.running]
        if any(printed is not None for _, printed in current):
            for rank, printed in current:
                yield from _output_chunks(task, rank, printed or b"")
            return
        for end in ends_of(next(self.tasks(task.name)) if task.running else task):
            yield from _output_chunks(task, end.run.rank, self.artifacts(end.result).output_buffer)

    def follow(self, name: str) -> Iterator[TaskOutput]:
        """Yield the output of each of the task's runs as it comes, until the task has ended."""
        # By run number: the bytes yielded so far, or None once the run's output is all yielded.
        offsets: dict[int, int | None] = {}
        while True:
            task = next(self.tasks(name))
            for end in ends_of(task):
                if (offset := offsets.get(end.run.number, 0)) is not None:
                    offsets[end.run.number] = None
                    printed = self.artifacts(end.result).output_buffer[offset:]
                    yield from _output_chunks(task, end.run.rank, printed)
            if task.state in ENDED:
                return
            for node, number, rank in task.running:
                if (offset := offsets.get(number, 0)) is not None:
                    printed = self._peek(node, number, offset) or b""
                    offsets[number] = offset + len(printed)
                    yield from _output_chunks(task, rank, printed)
            self._connection.ask_leader(COORDINATOR, AwaitJob(self._job.id, POLL_S))

    def trace(self) -> dict[str, Any]:
        """Build the graph's trace. A root task makes the inputs and submits every other task."""
        tasks, inputs = list(self.tasks()), self._inputs()
        outputs = [name for task in tasks for name in task.writes]
        has_dependents = {index for task in tasks for index in task.after}
        root, names = "(submit)", {task.name for task in tasks}
        while root in names:
            root += "'"
        phase = _phase([], 0.0)
        phase["submits"] = [{"taskId": task.name, "timeOffset": 0.0} for task in tasks]
        phase["creates"] = [
            {"objectId": name, "size": file.size_bytes, "timeOffset": 0.0} for name, file in inputs
        ]
        traced = [{"taskId": root, "phases": [phase], "results": []}]
        for index, task in enumerate(tasks):
            assert task.end
            # File numbers count the outputs from 0 up, and the graph's inputs from -1 down.
            needs = [inputs[-file - 1][0] if file < 0 else outputs[file] for file in task.reads]
            # `after` becomes an empty object called /TASK, which cannot be a file's name.
            needs += (f"/{tasks[earlier].name}" for earlier in task.after)
            sizes = zip(
                task.writes, (output.size_bytes for output in task.end.result.outputs), strict=True
            )
            made = list(sizes)
            if index in has_dependents:
                made.append((f"/{task.name}", 0))
            results = [{"objectId": name, "size": size} for name, size in made]
            phases = [_phase(needs, round(task.end.result.seconds, 6))]
            traced.append({"taskId": task.name, "phases": phases, "results": results})
        return {
            "format": TRACE_FORMAT,
            "rootTask": root,
            "tasks": traced,
            "routines": {task.name: task.routine for task in tasks},
            "estimates": {task.name: task.estimate_s for task in tasks if task.estimate_s},
        }

    def _inputs(self) -> list[NamedFile]:
        inputs: list[NamedFile] = []
        while True:
            request = ListGraphInputs(self._job.id, len(inputs))
            if not (page := self._connection.ask_leader(COORDINATOR, request).inputs):
                return inputs
            inputs += page

    def _peek(self, node: str, number: int, offset: int) -> bytes | None:
        printed = self._connection.ask_leader(
            COORDINATOR, PeekTask(node, number, offset)
        ).output_buffer
        return printed.data if printed else None


def _output_chunks(task: TaskStatus, rank: int, output_buffer: bytes) -> Iterator[TaskOutput]:
    for stream, data in frames(output_buffer):
        yield TaskOutput(task.name, "stdout" if stream == STDOUT else "stderr", data, rank)


def _phase(needs: list[str], duration_s: float) -> dict[str, Any]:
    return {"phaseId": 0, "dependsOn": needs, "duration": duration_s, "submits": [], "creates": []}
