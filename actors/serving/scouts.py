"""A gateway's dealings with the nodes: who is there, by any node's gossip, and their workers."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count

from ...bus import Address, Context, Endpoints, NoReply, Refused
from ..coordinator.messages import MANAGER
from ..membership.messages import MEMBERSHIP, ListMembers, Member
from .messages import PULSE_S, SILENT_S, Demand, KeepWorkers
from .switchboard import Desk, Switchboard

ROLL_CALL_S = 1.0
FAREWELL_S = 1.0
STALE_S = 5.0


class Scouts:
    def __init__(
        self,
        ctx: Context,
        seeds: Mapping[str, Endpoints],
        board: Switchboard,
        lease_s: float,
        on_staffing: Callable[[list[Desk]], None],
    ) -> None:
        self._ctx, self._board, self._lease_s, self._on_staffing = ctx, board, lease_s, on_staffing
        self.members: tuple[Member, ...] = ()
        self._met_at = -math.inf
        self._informants = list(seeds)
        self._sequences = count()
        # Of the nodes that take requests.
        self._hosts: dict[str, str] = {}
        self._talks: dict[str, tuple[tuple[Demand, ...], asyncio.Task[None]]] = {}
        self._silent_s: dict[str, float] = {}
        self._refusal: str | None = None
        self._has_left = False
        for name, endpoints in seeds.items():
            ctx.introduce(name, endpoints)

    async def run(self) -> None:
        while True:
            try:
                informant = Address(self._informants[0], MEMBERSHIP)
                self._meet((await self._ctx.ask(informant, ListMembers(), PULSE_S)).members)
                await self._ctx.sleep(ROLL_CALL_S)
            except (NoReply, Refused):
                self._informants.append(self._informants.pop(0))

    @property
    def is_informed(self) -> bool:
        """Whether `members` is recent."""
        return self._ctx.now() < self._met_at + STALE_S

    def obstacle(self) -> str:
        if self.members and not self._hosts:
            return "no node has a slot for one; see `shoal up --workers`"
        return self._refusal or ("none has started yet" if self._board.nodes else "no node answers")

    def pass_time(self, seconds: float) -> None:
        """Ticks are counted, not read off the clock: time suspended is no node's silence."""
        self._silent_s = {node: self._silent_s[node] + seconds for node in self._board.nodes}
        for node, silent_s in self._silent_s.items():
            if silent_s > SILENT_S:
                self._on_staffing(self._board.hear(node, "", None))

    def follow_demands(self) -> None:
        """Tell each node at once if what we want of it has changed."""
        wanted = self._board.demands(self._ctx.now())
        for node in self._hosts if not self._has_left else ():
            demands = wanted.get(node, wanted[""])
            if node not in self._talks or self._talks[node][0] != demands:
                self._hang_up(node)
                self._talks[node] = demands, self._ctx.start_task(self._talk(node, demands))

    async def leave(self) -> None:
        """Let the nodes retire their workers now, and not when the leases lapse."""
        self._has_left = True
        await asyncio.gather(*(self._release(node) for node in list(self._talks)))

    def _meet(self, members: tuple[Member, ...]) -> None:
        self.members, self._met_at, before = members, self._ctx.now(), self._hosts
        present = [it for it in members if it.is_present and not it.is_guest]
        for member in present:
            self._ctx.introduce(member.name, member.endpoints)
        self._informants = list(dict.fromkeys([*self._informants, *(it.name for it in present)]))
        # One node's opinion does not take away another that answers us.
        self._hosts = {
            it.name: it.host
            for it in members
            if it.slots and not (it.is_guest or it.intent)
            if it.is_present or it.name in self._board.nodes
        }
        for node in (node for node in before if node not in self._hosts):
            self._ctx.start_task(self._release(node))
            self._on_staffing(self._board.hear(node, "", None))
        self.follow_demands()

    async def _talk(self, node: str, demands: tuple[Demand, ...]) -> None:
        manager, revision = Address(node, MANAGER), -1
        while node in self._hosts:
            name, sequence = self._ctx.address.peer, next(self._sequences)
            request = KeepWorkers(name, sequence, demands, self._lease_s, revision)
            try:
                staffing = await self._ctx.ask(manager, request, resend_s=PULSE_S / 2)
            except Refused as error:
                self._refusal = f"on {node}, {error}"
                await self._ctx.sleep(PULSE_S)
                continue
            if node not in self._hosts:
                return
            is_news, revision = staffing.revision != revision, staffing.revision
            self._silent_s[node] = 0.0
            self._on_staffing(self._board.hear(node, self._hosts[node], staffing))
            # Asking again for a worker that has just come would start another.
            if is_news and any(demand.queued for demand in demands):
                self.follow_demands()
                if node not in self._talks or self._talks[node][0] != demands:
                    return

    async def _release(self, node: str) -> None:
        self._hang_up(node)
        request = KeepWorkers(self._ctx.address.peer, next(self._sequences), (), 0)
        with suppress(NoReply, Refused):
            await self._ctx.ask(Address(node, MANAGER), request, FAREWELL_S)

    def _hang_up(self, node: str) -> None:
        if talk := self._talks.pop(node, None):
            talk[1].cancel()
