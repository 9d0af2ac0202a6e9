"""The child process that runs one task at a time, from fetching inputs to storing outputs.

Whatever a command starts ends with it, as it does with the runner and with the node. The executor
lives on for further functions of the same family, and so do its processes, such as a pool.
"""

import asyncio
import os
import sys
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgpack
import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import input_owner
from shoal.bus import Actor, Address, Bulk, Context, Done, Refused, handles
from shoal.bus.atomic_files import UnreadableFormat
from shoal.bus.limits import describe_failure, is_shortage

from .formats import INFERENCE_STEP, Step, TaskArtifacts, stream_names
from .gang_environment import gang_environment, own_address
from .leftovers import FileSignature
from .messages import (
    TASK_MANAGER,
    AwaitGang,
    FileRef,
    PeekTask,
    RunnerSettings,
    RunTask,
    StopTask,
    TaskContext,
    TaskLog,
    TaskOrder,
    TaskOver,
    TaskResult,
)
from .output_buffer import OutputBuffer
from .processes import Command, Executor, ProcessResult
from .stream_files import StreamFile, open_stream_files
from .workspace import Leftovers, Workspace

# A task's output and returned value go into the log up to this size, and otherwise to the store.
INLINE_BYTES = 512
MAX_ERROR_CHARS = 500
# Tasks run at a lower priority than the inference workers, which answer online requests too.
EXTRA_NICENESS = 5

# The executor imports these by name, as it does a user's function.
BUILT_IN_FUNCTIONS = {INFERENCE_STEP: "shoal.client.tasks.inference_step:run"}


@dataclass
class TaskExecution:
    # Once the step has been read, its `writes` are without the names of stdout and stderr.
    order: TaskOrder
    output_buffer: OutputBuffer = field(default_factory=OutputBuffer)
    process_result: ProcessResult = field(default_factory=ProcessResult)
    outputs: tuple[FileRef, ...] = ()
    started_at: float = 0.0
    seconds: float = 0.0
    shortage: str | None = None
    lacked_folder: bool = False
    # The files in the scratch folder at the start. None unless leftover files must be stored.
    input_signatures: dict[str, FileSignature] | None = None
    leftovers: Leftovers = field(default_factory=Leftovers)
    stream_files: dict[str, StreamFile] = field(default_factory=dict)
    streams: dict[str, FileRef] = field(default_factory=dict)

    def add_error(self, text: str) -> None:
        error = "; ".join(filter(None, [self.process_result.error, text]))
        self.process_result = self.process_result._replace(error=error)


class TaskRunner(Actor):
    def __init__(self, ctx: Context, settings: RunnerSettings) -> None:
        super().__init__(ctx)
        self._settings, self._workspace = settings, Workspace(ctx, settings.node)
        self._process: Command | None = None
        # For an executor: its family, cores, environment and home. It is reused while they match.
        self._purpose: object = None
        self._execution: TaskExecution | None = None
        self._to_stop: int | None = None
        self._work: asyncio.Task[None] | None = None
        self._result: asyncio.Future[TaskResult] = asyncio.Future()
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        os.nice(EXTRA_NICENESS)
        await self._workspace.open()

    @handles(RunTask)
    async def _on_order(self, request: RunTask) -> TaskOver:
        order = msgspec.msgpack.decode(request.order.data, type=TaskOrder)
        if not (self._execution and self._execution.order.run == order.run):
            self._execution, self._result = TaskExecution(order), asyncio.Future()
            self.ctx.start_task(self._run_to_end(self._execution, self._result))
        execution = self._execution
        result = await asyncio.shield(self._result)
        age_s = time.time() - result.started_at if result.started_at else None
        return TaskOver(result, age_s, execution.shortage)

    @handles(StopTask)
    def _on_stop(self, request: StopTask) -> Done:
        self._to_stop = request.number
        if self._work and self._execution and self._execution.order.run.number == request.number:
            self._work.cancel()
        return Done()

    @handles(PeekTask)
    def _peek(self, request: PeekTask) -> TaskLog:
        if self._execution and self._execution.order.run.number == request.number:
            return TaskLog(Bulk(bytes(self._execution.output_buffer.content[request.offset :])))
        return TaskLog(None)

    async def _run_to_end(
        self, execution: TaskExecution, result: asyncio.Future[TaskResult]
    ) -> None:
        async with self._turn:
            was_stopped = self._to_stop == execution.order.run.number
            if not was_stopped:
                self._work = work = asyncio.create_task(self._try(execution))
                await asyncio.wait([work])
                was_stopped = work.cancelled()
                if was_stopped:
                    await self._end_process()
                else:
                    work.result()
                self._work = None
                await self._store_streams(execution)
                await self._store_leftovers(execution, was_stopped)
            result.set_result(await self._build_result(execution, was_stopped))
            await self._workspace.clear()

    async def _try(self, execution: TaskExecution) -> None:
        order, workspace = execution.order, self._workspace
        try:
            step = Step.decode(order.step)
            streams = stream_names(step.stdout, step.stderr, order.run.rank)
            writes = order.writes[: len(order.writes) - order.nodes * len(streams)]
            order = execution.order = replace(order, writes=writes)
            await workspace.prepare(
                order.inputs if step.is_staged else (), step.parts, order.writes
            )
            execution.stream_files = open_stream_files(
                streams, workspace.private, execution.output_buffer
            )
            execution.process_result = await self._perform(execution, step)
            if order.writes and not (execution.process_result.error or order.run.rank):
                execution.outputs = await workspace.collect(order, bool(step.folder))
        except (Refused, UnreadableFormat) as error:
            execution.process_result = execution.process_result._replace(error=str(error))
        except OSError as error:
            if is_shortage(error) and not execution.started_at:
                execution.shortage = f"cannot start a task's process: {describe_failure(error)}"
            where = f": {os.fsdecode(error.filename)}" if error.filename else ""
            execution.process_result = execution.process_result._replace(
                error=f"{error.strerror}{where}"
            )

    async def _perform(self, execution: TaskExecution, step: Step) -> ProcessResult:
        folder = os.fsencode(self._workspace.path)
        is_there = bool(step.folder) and await self.ctx.offload(os.path.isdir, step.folder)
        if is_there:
            folder = step.folder
        elif step.folder and not step.is_folder_optional:
            raise Refused(f"{self._settings.node} has no folder {os.fsdecode(step.folder)}")
        else:
            execution.lacked_folder = bool(step.folder)
        order = execution.order
        # Only rank 0's outputs get their names, so those of the others are kept as leftovers.
        keeps_leftovers = order.run.rank > 0 if order.writes else not is_there
        if keeps_leftovers:
            execution.input_signatures = (await self._workspace.scan()).signatures
        if order.run.gang:
            step = await self._with_gang(order, step)
        begin = self._call if step.function else self._command
        process_result = await begin(execution, step, folder)
        execution.started_at, began = time.time(), self.ctx.now()
        try:
            async with asyncio.timeout(step.time_limit_s or None):
                found = await process_result
        except TimeoutError:
            found = ProcessResult(f"it passed its time limit of {step.time_limit_s:g} s")
        finally:
            execution.seconds = self.ctx.now() - began
        # A function that has failed may have left its process in any state.
        if found.error or order.run.gang or not self._purpose:
            await self._end_process()
        return found

    async def _with_gang(self, order: TaskOrder, step: Step) -> Step:
        """Wait until every part is ready, and add to the step what it must know of the others."""
        address = await self.ctx.offload(own_address, self._settings.hosts)
        manager = Address(self._settings.node, TASK_MANAGER)
        gang = await self.ctx.ask(manager, AwaitGang(order.run.number, address))
        host_file = self._workspace.private / "hostfile"
        variables = await self.ctx.offload(
            gang_environment, gang.by_rank, order.run.rank, order.cores, host_file
        )
        return replace(step, environment=(*variables.items(), *step.environment))

    async def _store_streams(self, execution: TaskExecution) -> None:
        owner = input_owner(execution.order.run.job, 0)
        for name, file in execution.stream_files.items():
            file.close()
            if file.error:
                execution.add_error(f"cannot write all of {name}: {file.error.strerror}")
            try:
                execution.streams[name] = await self._workspace.keep_file(name, file.path, owner)
            except Refused as error:
                execution.add_error(f"{name} cannot be stored: {error}")

    async def _store_leftovers(self, execution: TaskExecution, was_stopped: bool) -> None:
        """Store what a task without `writes` left behind, even if it failed: that may be hours of
        work.
        """
        if execution.input_signatures is None or not execution.started_at:
            return
        try:
            storing = self._workspace.store_leftovers(
                execution.order, execution.input_signatures, was_stopped
            )
            execution.leftovers = await storing
        except (Refused, OSError) as error:
            execution.leftovers = Leftovers(problem=str(error))
        if problem := execution.leftovers.problem:
            try:
                kept = self._workspace.keep_on_disk(execution.order.run.job)
                location = f"are kept on {self._settings.node} in {kept}"
            except OSError as error:
                location = f"cannot be kept on its node either: {error.strerror}"
            text = f"some files that it left are not stored ({problem}), and {location}"
            execution.add_error(text)

    async def _command(
        self, execution: TaskExecution, step: Step, folder: bytes
    ) -> Coroutine[Any, Any, ProcessResult]:
        """Start a command.

        Return a coroutine that waits for it, to which the time limit applies.
        """
        await self._end_process()
        environment = self._environment(execution.order, step) | self._task_variables(
            execution.order, step
        )
        environment[b"PWD"], name = folder, os.fsdecode(step.command[0])
        try:
            self._process = Command(
                self.ctx, step.command, folder, environment, execution.output_buffer
            )
        except FileNotFoundError:
            path = os.path.join(folder, step.command[0])
            if "/" in name and await self.ctx.offload(os.path.isfile, path):
                raise Refused(
                    f"cannot run {name!r}: {self._settings.node} lacks the interpreter in its #! "
                    "line, or the file has Windows line endings"
                ) from None
            advice = "; for a whole command line, ask for a shell" if " " in name else ""
            raise Refused(f"{self._settings.node} has no command {name!r}{advice}") from None
        except OSError as error:
            if is_shortage(error):
                raise
            raise Refused(f"cannot run {name!r}: {error.strerror}") from None
        return self._process.process_result()

    async def _call(
        self, execution: TaskExecution, step: Step, folder: bytes
    ) -> Coroutine[Any, Any, ProcessResult]:
        order, executor = execution.order, self._process
        purpose = order.family, order.cores, step.environment, step.home
        is_new = purpose != self._purpose or not executor or executor.exited.done()
        if is_new or not isinstance(executor, Executor):
            await self._end_process()
            executor = Executor(self.ctx, self._environment(order, step), execution.output_buffer)
            self._process, self._purpose = executor, purpose
        executor.output_buffer, arguments = execution.output_buffer, step.arguments
        if not step.is_staged:
            args, kwargs = msgpack.unpackb(arguments)
            arguments = msgpack.packb([[msgspec.msgpack.encode(order.inputs), *args], kwargs])
        search: list[bytes] = []
        if is_new or order.inputs:
            search = [os.fsencode(self._workspace.path), *filter(None, [step.home])]
        function = BUILT_IN_FUNCTIONS.get(step.function, step.function)
        return executor.call(function, arguments, folder, search, self._task_variables(order, step))

    def _environment(self, order: TaskOrder, step: Step) -> dict[bytes, bytes]:
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        ours = {
            b"PATH": os.fsencode(path),
            b"OMP_NUM_THREADS": b"%d" % (order.cores * self._settings.threads),
            b"SHOAL_CORES": b"%d" % order.cores,
            b"SHOAL_NODE": self._settings.node.encode(),
            b"SHOAL_SCRATCH": os.fsencode(self._workspace.path),
        }
        return {**os.environb, **ours, **dict(step.environment)}

    def _task_variables(self, order: TaskOrder, step: Step) -> dict[bytes, bytes]:
        settings = self._settings
        context = TaskContext(
            settings.cluster_folder, settings.node, order.run, order.depth, step.home
        )
        return {b"SHOAL_TASK": msgspec.json.encode(context)}

    async def _end_process(self) -> None:
        """Kill the task's process. If this is cancelled, a later call finishes the work."""
        self._purpose = None
        if process := self._process:
            await process.close()
            self._process = None

    async def _build_result(self, execution: TaskExecution, was_stopped: bool) -> TaskResult:
        error, exit_code, value = execution.process_result
        is_final = not (error or was_stopped or execution.order.run.gang)
        streams = execution.streams if execution.started_at and not is_final else {}
        result = TaskResult(
            error=error and _for_the_log(error),
            exit_code=exit_code,
            outputs=(*execution.outputs, *execution.streams.values()),
            started_at=execution.started_at,
            seconds=execution.seconds,
            fetched_bytes=self._workspace.fetched_bytes,
            was_stopped=was_stopped,
            lacked_folder=execution.lacked_folder,
            left_files=execution.leftovers.stored,
            left_under=execution.leftovers.folder,
            set_aside_files=execution.leftovers.set_aside,
            streams=tuple((name, file.blob) for name, file in streams.items()),
        )
        output_buffer = execution.output_buffer.closed()
        if not (output_buffer or value):
            return result
        artifacts = TaskArtifacts(output_buffer=output_buffer, value=value).encode()
        if len(artifacts) <= INLINE_BYTES:
            return replace(result, artifacts=artifacts)
        try:
            blob = await self._workspace.put(artifacts, execution.order.run.job)
        except Refused as refusal:
            error = error or f"its output cannot be stored: {refusal}"
            return replace(result, error=_for_the_log(error), outputs=())
        return replace(result, artifacts_blob=blob)


def _for_the_log(error: str) -> str:
    line = " ".join(error[: 2 * MAX_ERROR_CHARS].split())
    return line.encode(errors="backslashreplace").decode()[:MAX_ERROR_CHARS]
