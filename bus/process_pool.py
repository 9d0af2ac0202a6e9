"""A pool of child processes of one kind. Every actor that has children keeps them in one.

The pool starts processes, hands out idle ones, ends those that stay idle, and backs off while the
machine lacks the files, threads or memory for another. Its owner decides how many it needs.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .context import Context
from .errors import ChildDied, OutOfResources, Refused
from .interfaces import Child, ChildSpec
from .limits import shortage_behind
from .message import ReplyT, Request

# How long no process is started after one could not be.
RETRY_START_S = 1.0
# A shortage that comes back after this long is reported again.
SHORTAGE_OVER_S = 60.0
MAX_CRASHES = 3
IDLE = "was idle"


@dataclass(eq=False)
class PooledProcess:
    """One child of a pool. An owner that keeps facts about each process subclasses this."""

    child: Child
    # The lowest number that no other process of the pool had when this one started.
    slot: int
    # How many times it has been acquired and not yet released.
    users: int = 0
    idle_since: float = 0.0
    kill_reason: str | None = None

    @property
    def is_alive(self) -> bool:
        return not (self.kill_reason or self.child.exited.done())

    def kill(self, reason: str) -> None:
        """End the process. Only the first reason is kept."""
        if not self.kill_reason:
            self.kill_reason = reason
            self.child.kill()


ProcessT = TypeVar("ProcessT", bound=PooledProcess)
T = TypeVar("T")


class ProcessPool(Generic[ProcessT]):
    def __init__(
        self,
        ctx: Context,
        process_type: type[ProcessT],
        spec_for_slot: Callable[[int], ChildSpec[Any]],
        *,
        idle_timeout_s: float | None = None,
        on_shortage: Callable[[str], None] = lambda reason: None,
        on_exit: Callable[[ProcessT], Awaitable[None]] | None = None,
        on_free_slot: Callable[[], None] = lambda: None,
    ) -> None:
        """The slot of a process that has exited stays taken until `on_exit` returns."""
        self._ctx, self._process_type, self._spec_for_slot = ctx, process_type, spec_for_slot
        self._idle_timeout_s = idle_timeout_s
        self._on_shortage, self._on_exit, self._on_free_slot = on_shortage, on_exit, on_free_slot
        # By the name that each has on the bus.
        self.processes: dict[str, ProcessT] = {}
        self.taken_slots: set[int] = set()
        self._shortage, self._retry_at = "", 0.0
        self._waiting_requests = 0
        # The processes for which an idle timer is running.
        self._timed: set[ProcessT] = set()

    @property
    def shortage(self) -> str:
        """Why a request is waiting for a process to start. Empty if no request is."""
        return self._shortage if self._waiting_requests else ""

    def living(self) -> list[ProcessT]:
        return [process for process in self.processes.values() if process.is_alive]

    def idle(self) -> list[ProcessT]:
        """Return the processes that nobody has acquired, the longest idle first."""
        unused = (process for process in self.living() if not process.users)
        return sorted(unused, key=lambda process: process.idle_since)

    @property
    def next_slot(self) -> int:
        return next(slot for slot in itertools.count() if slot not in self.taken_slots)

    def spawn(self) -> ProcessT:
        """Start one more process. Raises `OutOfResources`."""
        if self._shortage and self._ctx.now() < self._retry_at:
            raise OutOfResources(self._shortage)
        slot = self.next_slot
        spec = self._spec_for_slot(slot)
        try:
            process = self._process_type(self._ctx.spawn(spec), slot)
        except OutOfResources as error:
            self._back_off(str(error))
            raise
        self.taken_slots.add(slot)
        self.processes[process.child.address.peer] = process
        # A callback runs before any request that is waiting on the child learns of its exit.
        process.child.exited.add_done_callback(lambda _: self._check_exit(process, spec.kind))
        self._ctx.start_task(self._clean_up_after(process))
        return process

    def acquire(self, process: ProcessT | None) -> ProcessT:
        """Mark a process as in use, or start one if none is given. Raises `OutOfResources`."""
        process = process or self.spawn()
        process.users += 1
        return process

    def release(self, process: ProcessT) -> None:
        """Undo one `acquire`. The process is killed if it then stays idle for the timeout."""
        process.users -= 1
        process.idle_since = self._ctx.now()
        is_timed = self._idle_timeout_s is not None and not self._ctx.is_closing
        if is_timed and not process.users and process not in self._timed:
            self._timed.add(process)
            self._ctx.start_task(self._kill_when_idle(process))

    def kill_all(self, reason: str = IDLE) -> None:
        for process in self.living():
            process.kill(reason)

    def warm_up(self) -> None:
        """Start a process ahead of the first request, if there is none and there is room."""
        if not self.living():
            with suppress(OutOfResources):
                self.spawn()

    async def ask(self, request: Request[ReplyT]) -> ReplyT:
        """Ask the one process that all requests share. Raises `ChildDied` and `OutOfResources`."""
        process = self.acquire(next(iter(self.living()), None))
        try:
            return await self._ctx.ask_child(process.child, request)
        finally:
            self.release(process)

    async def ask_with_retries(self, request: Request[ReplyT]) -> ReplyT:
        """Ask the shared process, and start it again as `with_retries` describes."""
        return await self.with_retries(lambda: self.ask(request))

    async def with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat an attempt while no process can be started, and when its process crashes.

        Raises `Refused` after `MAX_CRASHES` crashes that no shortage explains.
        """
        crashes = 0
        while True:
            try:
                return await attempt()
            except ChildDied as death:
                if not shortage_behind(death.exit_status):
                    crashes += 1
                if crashes == MAX_CRASHES:
                    kind = self._spec_for_slot(0).kind
                    raise Refused(f"its {kind} ended {crashes} times: {death}") from death
            except OutOfResources:
                self._waiting_requests += 1
                try:
                    await self._ctx.sleep(RETRY_START_S)
                finally:
                    self._waiting_requests -= 1

    def _back_off(self, shortage: str) -> None:
        if shortage != self._shortage or self._ctx.now() > self._retry_at + SHORTAGE_OVER_S:
            self._on_shortage(shortage)
        self._shortage, self._retry_at = shortage, self._ctx.now() + RETRY_START_S

    def _check_exit(self, process: ProcessT, kind: str) -> None:
        cause = shortage_behind(process.child.exited.result())
        if cause:
            self._back_off(f"cannot start the {kind} process: {cause}")

    async def _clean_up_after(self, process: ProcessT) -> None:
        await asyncio.shield(process.child.exited)
        del self.processes[process.child.address.peer]
        if self._on_exit:
            await self._on_exit(process)
        self.taken_slots.remove(process.slot)
        self._on_free_slot()

    async def _kill_when_idle(self, process: ProcessT) -> None:
        assert self._idle_timeout_s is not None
        while process.is_alive and not process.users:
            left_s = process.idle_since + self._idle_timeout_s - self._ctx.now()
            if left_s > 0:
                # At least a millisecond, since rounding could otherwise leave the clock short.
                await self._ctx.sleep(max(left_s, 0.001))
            else:
                process.kill(IDLE)
        self._timed.remove(process)
