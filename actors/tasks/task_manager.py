"""The actor that runs the tasks assigned to a node, and commits their results.

Each task runs under a runner, a child that does all that is heavy. The task manager reports what
the node holds, keeps tasks within its slots, and commits their ends in groups. Trainers borrow
their slots through it.
"""

import asyncio
import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from shoal.actors.coordinator.messages.batches import MANAGER, RequestReport, ReserveSlots
from shoal.actors.coordinator.messages.jobs import COORDINATOR
from shoal.actors.election.api.leader_client import FOR_EVER_S, LeaderClient
from shoal.actors.monitoring.messages import emit_event
from shoal.actors.pilots.messages import ReadUsage, RunningStats, Usage, WalltimeNotice
from shoal.bus import (
    Actor,
    Bulk,
    Child,
    ChildDied,
    Context,
    Done,
    Endpoints,
    NoReply,
    Refused,
    Request,
    handles,
)
from shoal.bus.errors import OutOfResources
from shoal.bus.limits import shortage_behind
from shoal.bus.message import ReplyT

from .folder_checks import FolderChecks
from .messages import (
    AwaitGang,
    CommitTasks,
    GangAddresses,
    HeldTask,
    PartAddress,
    PeekTask,
    ReleaseSlot,
    ReserveSlot,
    RunState,
    RunTask,
    SlotReservation,
    StopTask,
    TaskEnd,
    TaskLog,
    TaskOrder,
    TaskOrders,
    TaskReport,
    TaskResult,
    TasksEnded,
    TaskWaits,
)
from .runner_pool import RunnerConfig, RunnerPool
from .slots import Slots

BUSY_REPORT_S = 0.5
# A leader that has work asks the nodes that it has not heard from.
IDLE_REPORT_S = 10.0
# Ends that nothing waits for gather for this long, since a commit costs more than a short task.
GATHER_S = 0.25
ENTRY_BYTES = 256 << 10
# A task that has not repeated that it waits for this long takes its slots back.
WAIT_LEASE_S = 5.0
STOP_S = 5.0
# A scheduler signals all of an allocation's processes within this long.
SIGNALS_S = 0.5
# After a process could not be started, for want of open files, threads or memory.
RETRY_START_S = 2.0


@dataclass(eq=False)
class RunningTask:
    order: TaskOrder
    began_at: float
    runner: Child | None = None
    is_stopping: bool = False
    is_over: bool = False
    # By token: when each wait lapses, which is at once for one that has ended.
    waits: dict[int, float] = field(default_factory=dict)
    is_waiting: bool = False
    # The fields below are only for a part of a gang.
    address: PartAddress | None = None
    gang: GangAddresses | None = None
    may_go_on: asyncio.Event = field(default_factory=asyncio.Event)
    is_aborted: bool = False
    is_committed: bool = False
    is_lending: bool = False

    def held(self, now: float) -> HeldTask:
        awaits_gang = bool(self.address) and not self.may_go_on.is_set()
        elapsed_s = now - self.began_at
        return HeldTask(
            self.order.run, self.order.cores, self.state, elapsed_s, self.address, awaits_gang
        )

    @property
    def state(self) -> RunState:
        if self.is_over or self.is_stopping:
            return "over" if self.is_over else "stopping"
        return "waiting" if self.is_waiting else "running"


class TaskManager(Actor):
    def __init__(
        self, ctx: Context, seeds: Mapping[str, Endpoints], runner_config: RunnerConfig
    ) -> None:
        super().__init__(ctx)
        self._leader_client = LeaderClient(ctx, seeds)
        self._runners = RunnerPool(ctx, runner_config)
        self._slots = Slots(runner_config.slots)
        self._runs: dict[int, RunningTask] = {}
        self._reservations: dict[int, tuple[str, asyncio.Event]] = {}
        self._ends: deque[TaskEnd] = deque()
        self._report_wanted, self._has_ends = asyncio.Event(), asyncio.Event()
        self._is_urgent = asyncio.Event()
        # The number of reserved slots that the worker manager was last told, and when.
        self._reserved_slots, self._reserved_slots_at = -1, 0.0
        self._walltime = WalltimeNotice(math.inf, math.inf, runner_config.has_walltime, False)
        self._dispatch = RunningStats()
        self._worked_at: float | None = None
        self._shortage: str | None = None
        self._folder_checks = FolderChecks(ctx, runner_config.has_folder, self._report_wanted.set)

    async def start(self) -> None:
        self.ctx.start_task(self._keep_reporting())
        self.ctx.start_task(self._keep_committing())

    @handles(RequestReport)
    def _on_report_request(self, _: RequestReport) -> None:
        self._report_wanted.set()

    @handles(WalltimeNotice)
    def _on_walltime(self, walltime: WalltimeNotice) -> None:
        old, self._walltime = self._walltime, walltime
        if (walltime.life_s, walltime.is_draining) != (old.life_s, old.is_draining):
            self._report_wanted.set()

    @handles(ReadUsage)
    def _read_usage(self, _: ReadUsage) -> Usage:
        idle_s = None if self._worked_at is None else self.ctx.now() - self._worked_at
        return Usage(
            self._slots.used, bool(self._runs or self._reservations), idle_s, self._dispatch
        )

    @handles(PeekTask)
    async def _peek(self, request: PeekTask) -> TaskLog:
        run = self._runs.get(request.number)
        if run and run.runner:
            with suppress(ChildDied):
                return await self.ctx.ask_child(run.runner, request)
        return TaskLog(None)

    @handles(TaskWaits)
    async def _on_wait(self, request: TaskWaits) -> Done:
        run = self._runs.get(request.number)
        if run and not run.is_over and run.waits.get(request.token) != 0:
            run.waits[request.token] = 0 if request.is_over else self.ctx.now() + WAIT_LEASE_S
            self._follow_waits(run)
        if request.is_over:
            await self._slots.granted(request.number)
        return Done()

    @handles(AwaitGang)
    async def _await_gang(self, request: AwaitGang) -> GangAddresses:
        if run := self._runs.get(request.number):
            if not run.address:
                run.address = request.address
                self._report_wanted.set()
            await run.may_go_on.wait()
        if not (run and run.gang):
            raise Refused("it has ended")
        return run.gang

    @handles(ReserveSlot)
    async def _reserve_slots(self, request: ReserveSlot) -> Done:
        _, granted = self._reservations.setdefault(request.number, (request.job, asyncio.Event()))
        self._report_wanted.set()
        await granted.wait()
        await self._slots.granted(request.number)
        return Done()

    @handles(ReleaseSlot)
    async def _release_slot(self, request: ReleaseSlot) -> Done:
        """Release reserved slots. It is async, so that it cannot overtake its own `ReserveSlot`."""
        for number in [
            reservation
            for reservation in self._reservations
            if request.number in (None, reservation)
        ]:
            self._reservations.pop(number)[1].set()
            self._slots.release(number)
            self._worked_at = self.ctx.now()
            self._report_wanted.set()
        return Done()

    def _follow_waits(self, run: RunningTask) -> None:
        now, number = self.ctx.now(), run.order.run.number
        is_waiting = any(now < lapses_at for lapses_at in run.waits.values())
        if is_waiting != run.is_waiting and not run.is_over:
            run.is_waiting = is_waiting
            if run.gang:
                self._hold_or_lend(run)
            elif is_waiting:
                self._slots.release(number)
            else:
                self._slots.ask(number, run.order.cores)
            self._report_wanted.set()

    def _hold_or_lend(self, part: RunningTask) -> None:
        """A part that has begun never queues for its slots, or two gangs could block each other."""
        if part.is_waiting or part.is_lending:
            self._slots.release(part.order.run.number)
        else:
            self._slots.take(part.order.run.number, part.order.cores)

    async def _keep_reporting(self) -> None:
        node, life, sequence = self.ctx.address.peer, self.ctx.random.getrandbits(62), 0
        while True:
            for run in self._runs.values():
                self._follow_waits(run)
            self._report_wanted.clear()
            now, sequence = self.ctx.now(), sequence + 1
            held = tuple(run.held(now) for run in self._runs.values())
            walltime = self._walltime
            slots = 0 if walltime.is_draining else self._slots.total
            reservations = tuple(
                SlotReservation(job, n, reservation.is_set())
                for n, (job, reservation) in self._reservations.items()
            )
            report = TaskReport(
                node,
                slots,
                life,
                sequence,
                held,
                walltime.left_s,
                walltime.life_s,
                reservations,
                self._shortage,
                self._folder_checks.take_answers(),
            )
            self._follow_orders(await self._ask(report))
            is_busy = self._runs or self._reservations or self._reserved_slots
            await self.ctx.wait(self._report_wanted, BUSY_REPORT_S if is_busy else IDLE_REPORT_S)

    def _follow_orders(self, orders: TaskOrders) -> None:
        now = self.ctx.now()
        self._follow_run_orders(orders)
        for order in msgspec.msgpack.decode(orders.start.data, type=list[TaskOrder]):
            if order.run.number not in self._runs:
                run = self._runs[order.run.number] = RunningTask(order, now)
                self._slots.ask(order.run.number, order.cores)
                self.ctx.start_task(self._run_to_end(run))
        self._folder_checks.ask(orders.folder_questions)
        for number in orders.reservations:
            if (
                number in self._reservations
                and not (granted := self._reservations[number][1]).is_set()
            ):
                self._slots.ask(number, 1)
                granted.set()
        if self._ends and all(run.is_over for run in self._runs.values()):
            self._is_urgent.set()
        # Repeated, since the worker manager may have been restarted.
        if orders.reserved_slots != self._reserved_slots or (
            orders.reserved_slots and now > self._reserved_slots_at + BUSY_REPORT_S
        ):
            self._reserved_slots, self._reserved_slots_at = orders.reserved_slots, now
            self.ctx.tell(self.ctx.local(MANAGER), ReserveSlots(orders.reserved_slots))

    def _follow_run_orders(self, orders: TaskOrders) -> None:
        for number, run in list(self._runs.items()):
            if number in orders.gangs:
                run.gang = orders.gangs[number]
                run.may_go_on.set()
            if run.gang and not run.is_over:
                run.is_lending = number in orders.lend
                self._hold_or_lend(run)
            if number in orders.stop or number in orders.abort:
                run.is_aborted = number in orders.abort
                if not (run.is_stopping or run.is_over):
                    run.is_stopping = True
                    self.ctx.start_task(self._stop(run))
            if run.is_committed and number in orders.release:
                del self._runs[number]

    async def _run_to_end(self, run: RunningTask) -> None:
        order = run.order
        await self._slots.granted(order.run.number)
        result = TaskResult(was_stopped=True) if run.is_stopping else await self._run(run)
        if result.error and self._walltime.life_s < math.inf:
            # The end of an allocation is not the task's failure.
            await self.ctx.sleep(SIGNALS_S)
            result = replace(
                result, was_stopped=result.was_stopped or self._walltime.is_terminating
            )
        if run.is_aborted and result.was_stopped and not self._walltime.is_terminating:
            result = replace(result, was_aborted=True)
        run.is_over, self._worked_at = True, self.ctx.now()
        run.may_go_on.set()
        self._slots.release(order.run.number)
        self._ends.append(TaskEnd(order.run, self.ctx.address.peer, result))
        self._has_ends.set()
        if order.is_awaited or result.error:
            self._is_urgent.set()
        if not order.is_awaited or result.was_stopped:
            self._report_wanted.set()

    async def _run(self, run: RunningTask) -> TaskResult:
        family, request = run.order.family, RunTask(Bulk(msgspec.msgpack.encode(run.order)))
        try:
            runner = self._runners.take(family)
            run.runner = runner.child
            over = await self.ctx.ask_child(runner.child, request)
        except OutOfResources as error:
            return self._give_back_task(str(error))
        except ChildDied as death:
            if shortage := shortage_behind(death.exit_status):
                return self._give_back_task(f"cannot start the runner process: {shortage}")
            return TaskResult(
                f"the process that looks after it ended: {death}", was_stopped=run.is_stopping
            )
        finally:
            run.runner = None
        if over.shortage:
            runner.kill("ran out of resources")
            return self._give_back_task(over.shortage)
        if over.age_s is not None:
            self._dispatch += RunningStats.of(
                max(0, run.order.age_s + self.ctx.now() - run.began_at - over.age_s)
            )
        if over.result.was_stopped:
            runner.kill("was stopped")  # a thread of it may still be copying files
        else:
            self._runners.give_back(runner)
        return over.result

    def _give_back_task(self, shortage: str) -> TaskResult:
        """Report a run as stopped, which costs no try, so that another node gets the task."""
        if not self._shortage:
            emit_event(self.ctx, shortage, is_warning=True)
            self.ctx.start_task(self._wait_for_room())
        self._shortage = shortage
        return TaskResult(was_stopped=True)

    async def _wait_for_room(self) -> None:
        """Take no task until there is a runner for one."""
        while True:
            await self.ctx.sleep(RETRY_START_S)
            with suppress(OutOfResources):
                self._runners.give_back(self._runners.take(""))
                break
        self._shortage = None
        self._report_wanted.set()

    async def _stop(self, run: RunningTask) -> None:
        number = run.order.run.number
        if not (runner := run.runner):
            self._slots.release(number)
            return
        try:
            await self.ctx.ask_child(runner, StopTask(number), STOP_S)
        except (NoReply, ChildDied):
            if run.runner is runner:
                runner.kill()

    async def _keep_committing(self) -> None:
        while await self._has_ends.wait():
            began, ends, size_bytes = self.ctx.now(), list[TaskEnd](), 0
            while self._ends and size_bytes < ENTRY_BYTES:
                ends.append(self._ends.popleft())
                size_bytes += len(msgspec.msgpack.encode(ends[-1]))
            if not self._ends:
                self._has_ends.clear()
                self._is_urgent.clear()
            await self._ask(CommitTasks(TasksEnded(tuple(ends))))
            for end in ends:
                self._runs[end.run.number].is_committed = True
                if not end.run.gang:
                    del self._runs[end.run.number]
            await self.ctx.wait(self._is_urgent, began + GATHER_S - self.ctx.now())

    async def _ask(self, request: Request[ReplyT]) -> ReplyT:
        return await self._leader_client.ask_leader(COORDINATOR, request, FOR_EVER_S)
