"""A node's agent: has its clerk do what the leader wants of the allocations that it looks after.

It asks, rather than being told, so each answer is newer than the last. It needs no clerk, and
says nothing, while it has no allocations.
"""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path

from ...bus import (
    Actor,
    Child,
    ChildDied,
    Context,
    Done,
    Endpoints,
    Launch,
    Refused,
    Request,
    handles,
)
from ...bus.message import ReplyT
from ..caller import FOR_EVER_S, Caller
from ..membership.messages import MEMBERSHIP, ListMembers
from .dockets import Dockets
from .messages import (
    HARBOURMASTER,
    AllocationLog,
    Charge,
    CheckBackend,
    ClerkSettings,
    ReadAllocationLog,
    ReportAllocations,
    Sighting,
    Tend,
    WakeAgent,
)

REPORT_S = 1.0
CLERK_IDLE_S = 30.0
MOST_SEEDS = 16


class Agent(Actor):
    def __init__(
        self, ctx: Context, seeds: Mapping[str, Endpoints], folder: Path, key_file: Path
    ) -> None:
        super().__init__(ctx)
        self._caller, self._dockets = Caller(ctx, seeds), Dockets(folder)
        self._settings = ClerkSettings(os.fsencode(folder), os.fsencode(key_file))
        self._clerk: Child | None = None
        self._errands = 0
        # By pilot: what the clerk last saw, and the task in which it is looking.
        self._sightings: dict[str, tuple[Sighting, ...]] = {}
        self._tending: dict[str, asyncio.Task[None]] = {}
        self._woken = asyncio.Event()

    async def start(self) -> None:
        self.ctx.start_task(self._keep_reporting())

    @handles(WakeAgent)
    def _on_wake(self, _: WakeAgent) -> None:
        self._woken.set()

    @handles(CheckBackend)
    async def _check(self, request: CheckBackend) -> Done:
        return await self._ask_clerk(request)

    @handles(ReadAllocationLog)
    async def _read_log(self, request: ReadAllocationLog) -> AllocationLog:
        return await self._ask_clerk(request)

    async def _keep_reporting(self) -> None:
        node, has_charges = self.ctx.address.peer, False
        while True:
            # Those that it has open, with nothing wanted of them unless the leader says so.
            unwanted = await self.ctx.offload(self._dockets.open_charges)
            if not (unwanted or has_charges):
                await self._rest()
            self._woken.clear()
            sightings = tuple(it for some in self._sightings.values() for it in some)
            request = ReportAllocations(node, sightings)
            wanted = (await self._caller.ask_leader(HARBOURMASTER, request, FOR_EVER_S)).charges
            charges, has_charges = unwanted | {it.pilot: it for it in wanted}, bool(wanted)
            self._sightings = {id: it for id, it in self._sightings.items() if id in charges}
            self._tending = {id: task for id, task in self._tending.items() if not task.done()}
            for id in (id for id in charges if id not in self._tending):
                self._tending[id] = self.ctx.start_task(self._tend(charges[id]))
            await self.ctx.sleep(REPORT_S / 10)
            await self.ctx.wait(self._woken, REPORT_S)

    async def _rest(self) -> None:
        while not self._woken.is_set():
            await self.ctx.wait(self._woken, CLERK_IDLE_S)
            if self._clerk and not (self._errands or self._woken.is_set()):
                self._clerk.kill()
                self._clerk = None

    async def _tend(self, charge: Charge) -> None:
        members = (await self.ctx.ask(self.ctx.local(MEMBERSHIP), ListMembers())).members
        present = [m for m in members if m.is_present and not m.is_guest][:MOST_SEEDS]
        try:
            request = Tend(charge, {member.name: member.endpoints for member in present})
            seen = (await self._ask_clerk(request)).sightings
        except Refused as error:
            seen = tuple(
                Sighting(it.tag, "requested", problem=str(error)) for it in charge.allocations
            )
        if seen != self._sightings.get(charge.pilot):
            self._sightings[charge.pilot] = seen
            self._woken.set()

    async def _ask_clerk(self, request: Request[ReplyT]) -> ReplyT:
        if not self._clerk or self._clerk.exited.done():
            self._clerk = self.ctx.spawn(
                Launch("clerk", f"{__package__}.clerk:Clerk", self._settings)
            )
        self._errands += 1
        try:
            return await self.ctx.ask_child(self._clerk, request)
        except ChildDied as death:
            raise Refused(f"the process that deals with back ends ended: {death}") from death
        finally:
            self._errands -= 1
