"""A task's processes: a command's, or the executor that calls functions."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgpack

from shoal.bus import Context
from shoal.bus.process_tree import kill_descendants

from . import executor
from .output_buffer import STDERR, STDOUT, OutputBuffer

READ_BYTES = 1 << 16
# The most reads when a pipe is drained. They take more than a pipe holds, so output is cut short
# only if a process keeps printing.
LAST_READS = 32
# Not `-m`, under which a function that imports `TaskError` would get a second class of that name.
START_EXECUTOR = f"from {executor.__name__} import main; main()"


class ProcessResult(NamedTuple):
    error: str | None = None
    exit_code: int | None = None
    value: bytes = b""


class Command:
    """A running command whose output is captured.

    Creating one raises `OSError` if it cannot start.
    """

    def __init__(
        self,
        ctx: Context,
        arguments: Sequence[bytes | str],
        folder: bytes,
        environment: Mapping[bytes, bytes],
        output_buffer: OutputBuffer,
        shared_fds: Sequence[int] = (),
    ) -> None:
        self.output_buffer = output_buffer
        self._loop = asyncio.get_running_loop()
        self._process = process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=environment,
            pass_fds=shared_fds,
        )
        assert process.stdout and process.stderr
        self._pipes = {STDOUT: process.stdout, STDERR: process.stderr}
        for stream, pipe in self._pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe, self._read, stream)
        self.exited = asyncio.ensure_future(ctx.offload(process.wait))

    async def process_result(self) -> ProcessResult:
        code = await asyncio.shield(self.exited)
        return ProcessResult(
            describe_exit(code) if code else None, code if code >= 0 else 128 - code
        )

    async def close(self) -> None:
        """Kill the process and everything that it has started."""
        self._process.kill()
        await asyncio.shield(self.exited)
        kill_descendants()
        self.drain()
        for stream in list(self._pipes):
            self._close_pipe(stream)

    def drain(self) -> None:
        for stream in (STDOUT, STDERR):
            for _ in range(LAST_READS):
                if not self._read(stream):
                    break

    def _read(self, stream: int) -> bool:
        with suppress(BlockingIOError, KeyError):
            if data := os.read(self._pipes[stream].fileno(), READ_BYTES):
                self.output_buffer.add(stream, data)
                return True
            self._close_pipe(stream)
        return False

    def _close_pipe(self, stream: int) -> None:
        pipe = self._pipes.pop(stream)
        self._loop.remove_reader(pipe)
        pipe.close()


class Executor(Command):
    """The process that calls a task's Python function. It is reused for later calls."""

    def __init__(
        self, ctx: Context, environment: Mapping[bytes, bytes], output_buffer: OutputBuffer
    ) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            program = [sys.executable, "-P", "-u", "-c", START_EXECUTOR]
            fd = theirs.fileno()
            super().__init__(ctx, [*program, str(fd)], b"/", environment, output_buffer, [fd])
        self._channel.setblocking(False)
        self._answers = msgpack.Unpacker()
        self._answer: asyncio.Future[ProcessResult] = self._loop.create_future()
        self._loop.add_reader(self._channel, self._receive)
        self.exited.add_done_callback(self._on_exit)

    async def call(self, *call: object) -> ProcessResult:
        """Send a call, with the arguments of `executor._answer`, and wait for its result."""
        self._answer = self._loop.create_future()
        with suppress(ConnectionError):  # its exit will tell why
            await self._loop.sock_sendall(self._channel, msgpack.packb(call))
        if self.exited.done():
            self._on_exit(self.exited)
        return await self._answer

    async def close(self) -> None:
        await super().close()
        self._loop.remove_reader(self._channel)
        self._channel.close()

    def _receive(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._channel.recv(READ_BYTES)
        if not data:
            self._loop.remove_reader(self._channel)
        self._answers.feed(data)
        for error, value in self._answers:
            self.drain()
            if not self._answer.done():
                self._answer.set_result(ProcessResult(error, None, value))

    def _on_exit(self, exited: "asyncio.Future[int]") -> None:
        if not self._answer.done():
            self._answer.set_result(
                ProcessResult(f"its process ended: {describe_exit(exited.result())}")
            )


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"signal {-code}, {str(signal.strsignal(-code)).lower()}"
