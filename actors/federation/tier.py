"""What the actors for edges and for clients share: learning their parts, and when those end."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from ...bus import Actor, Context, Endpoints, Refused, handles
from ..caller import FOR_EVER_S, Caller
from ..oversight.messages import note
from .depot import Shelf
from .follower import Follower
from .messages import CLOUD
from .plan import Plan
from .wire import Brief, Enlist, Nudge, ReadBrief, Seat

# Without a word from the cloud for this long, a node asks whether it still has a part.
DOUBT_S = 5.0


class Tier(Actor, ABC):
    def __init__(self, ctx: Context, seeds: Mapping[str, Endpoints], staging: Path) -> None:
        super().__init__(ctx)
        self.caller, self.staging, self.node = Caller(ctx, seeds), staging, ctx.address.peer
        self.followers: dict[Seat, Follower] = {}
        # By job: the stamp that was last heard, and the event of hearing one.
        self._stamps: dict[str, int] = {}
        self._heard: dict[str, asyncio.Event] = {}

    async def start(self) -> None:
        await Shelf.clear_all(self.ctx)

    @abstractmethod
    def take_up(self, job: str, plan: Plan, brief: Brief) -> None:
        """Adds the followers that are lacking. It is repeated while the job runs."""

    @abstractmethod
    def lay_down(self, job: str) -> None:
        """Its followers have been closed."""

    @handles(Enlist)
    def _enlist(self, call: Enlist) -> None:
        self._stamps[call.job] = call.stamp
        if call.job not in self._heard:
            self._heard[call.job] = asyncio.Event()
            self.ctx.start_task(self._serve(call.job))
        self._heard[call.job].set()

    @handles(Nudge)
    def _nudge(self, nudge: Nudge) -> None:
        if follower := self.followers.get(nudge.seat):
            follower.woken.set()

    async def _serve(self, job: str) -> None:
        try:
            await self._follow_briefs(job, self._heard[job])
        except Refused as error:
            note(self.ctx, f"cannot take part in job {job}: {error}", is_warning=True)
            await self.ctx.sleep(DOUBT_S)
        for seat in [seat for seat in self.followers if seat.job == job]:
            self.followers.pop(seat).close()
        del self._heard[job], self._stamps[job]
        self.lay_down(job)

    async def _follow_briefs(self, job: str, heard: asyncio.Event) -> None:
        request = ReadBrief(job, self.node)
        while (brief := await self.caller.ask_leader(CLOUD, request, FOR_EVER_S)).plan:
            plan, self._stamps[job] = Plan.decode(brief.plan.data), brief.stamp
            heard.set()
            while heard.is_set() and self._stamps[job] == brief.stamp:
                heard.clear()
                self.take_up(job, plan, brief)
                await self.ctx.wait(heard, DOUBT_S)
