"""The actor that submits and cancels allocations on one node, through a child process.

It polls the leader for what is desired, so each answer is newer than the last. While the node has
no allocations, it sends nothing and starts no child.
"""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path

from shoal.actors.election.api.leader_client import FOR_EVER_S, LeaderClient
from shoal.actors.membership.messages import MEMBERSHIP, ListMembers
from shoal.bus import (
    Actor,
    ChildDied,
    ChildSpec,
    Context,
    Done,
    Endpoints,
    PooledProcess,
    ProcessPool,
    Refused,
    Request,
    handles,
)
from shoal.bus.message import ReplyT

from .messages import (
    PILOT_AUTOSCALER,
    AllocationLog,
    AllocationStatus,
    BackendProcessSettings,
    CheckBackend,
    DesiredAllocations,
    ReadAllocationLog,
    Reconcile,
    ReportAllocations,
    WakeAgent,
)
from .submissions import SubmissionLog

REPORT_S = 1.0
BACKEND_PROCESS_IDLE_S = 30.0
MAX_SEEDS = 16


def make_backend_process(ctx: Context, settings: BackendProcessSettings) -> Actor:
    from .backend_process import BackendProcess

    return BackendProcess(ctx, settings)


class SubmitAgent(Actor):
    def __init__(
        self, ctx: Context, seeds: Mapping[str, Endpoints], folder: Path, key_file: Path
    ) -> None:
        super().__init__(ctx)
        self._leader_client, self._submissions = LeaderClient(ctx, seeds), SubmissionLog(folder)
        settings = BackendProcessSettings(os.fsencode(folder), os.fsencode(key_file))
        spec = ChildSpec("backend", make_backend_process, settings)
        self._backends = ProcessPool(
            ctx, PooledProcess, lambda slot: spec, idle_timeout_s=BACKEND_PROCESS_IDLE_S
        )
        # By pilot: what the back-end process last saw, and the task in which it is looking.
        self._statuses: dict[str, tuple[AllocationStatus, ...]] = {}
        self._reconciling: dict[str, asyncio.Task[None]] = {}
        self._woken = asyncio.Event()

    async def start(self) -> None:
        self.ctx.start_task(self._keep_reporting())

    @handles(WakeAgent)
    def _on_wake(self, _: WakeAgent) -> None:
        self._woken.set()

    @handles(CheckBackend)
    async def _check(self, request: CheckBackend) -> Done:
        return await self._ask_backend_process(request)

    @handles(ReadAllocationLog)
    async def _read_log(self, request: ReadAllocationLog) -> AllocationLog:
        return await self._ask_backend_process(request)

    async def _keep_reporting(self) -> None:
        node, has_desired_by_pilot = self.ctx.address.peer, False
        while True:
            # Pilots with open submissions here. Those that the leader's reply omits are cancelled.
            unwanted = await self.ctx.offload(self._submissions.open_by_pilot)
            if not (unwanted or has_desired_by_pilot):
                await self._woken.wait()
            self._woken.clear()
            statuses = tuple(status for some in self._statuses.values() for status in some)
            request = ReportAllocations(node, statuses)
            wanted = (
                await self._leader_client.ask_leader(PILOT_AUTOSCALER, request, FOR_EVER_S)
            ).desired_by_pilot
            desired_by_pilot = unwanted | {allocations.pilot: allocations for allocations in wanted}
            has_desired_by_pilot = bool(wanted)
            self._statuses = {
                id: observed for id, observed in self._statuses.items() if id in desired_by_pilot
            }
            self._reconciling = {
                id: task for id, task in self._reconciling.items() if not task.done()
            }
            for id in (id for id in desired_by_pilot if id not in self._reconciling):
                self._reconciling[id] = self.ctx.start_task(self._reconcile(desired_by_pilot[id]))
            await self.ctx.sleep(REPORT_S / 10)
            await self.ctx.wait(self._woken, REPORT_S)

    async def _reconcile(self, desired: DesiredAllocations) -> None:
        members = (await self.ctx.ask(self.ctx.local(MEMBERSHIP), ListMembers())).members
        present = [m for m in members if m.is_present and not m.is_guest][:MAX_SEEDS]
        try:
            request = Reconcile(desired, {member.name: member.endpoints for member in present})
            seen = (await self._ask_backend_process(request)).statuses
        except Refused as error:
            seen = tuple(
                AllocationStatus(allocation.tag, "requested", problem=str(error))
                for allocation in desired.allocations
            )
        if seen != self._statuses.get(desired.pilot):
            self._statuses[desired.pilot] = seen
            self._woken.set()

    async def _ask_backend_process(self, request: Request[ReplyT]) -> ReplyT:
        try:
            return await self._backends.ask(request)
        except ChildDied as death:
            raise Refused(f"the process that runs back ends ended: {death}") from death
