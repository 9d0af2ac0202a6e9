"""A manager's link to the coordinator, wherever that is: reports go up, assignments come down."""

import asyncio
from collections.abc import Callable, Mapping

from ...bus import Address, Context, Endpoints, Request
from ...bus.message import ReplyT
from ..caller import FOR_EVER_S, Caller
from ..coordinator.messages import COORDINATOR, NodeReport, Orders, assignment_topic

BUSY_REPORT_S = 0.5
# A leader that has work summons the nodes that it has not heard from.
IDLE_REPORT_S = 10.0
SHORTEST_REPORT_S = 0.02


class Liaison:
    def __init__(self, ctx: Context, seeds: Mapping[str, Endpoints]) -> None:
        self._ctx, self._caller = ctx, Caller(ctx, seeds)
        self._woken = asyncio.Event()
        self._followed: str | None = None
        self._unsubscribe: Callable[[], None] = lambda: None

    async def ask(self, request: Request[ReplyT], actor: str = COORDINATOR) -> ReplyT:
        return await self._caller.ask_leader(actor, request, FOR_EVER_S)

    def report_soon(self) -> None:
        self._woken.set()

    async def keep_reporting(
        self, make_report: Callable[[], NodeReport], on_reply: Callable[[Orders], None]
    ) -> None:
        while True:
            self._woken.clear()
            report = make_report()
            on_reply(await self.ask(report))
            self._follow(self._caller.leader)
            await self._ctx.sleep(SHORTEST_REPORT_S)
            is_busy = report.held or any(not it.is_final for it in report.obstacles)
            await self._ctx.wait(self._woken, BUSY_REPORT_S if is_busy else IDLE_REPORT_S)

    def _follow(self, leader: str | None) -> None:
        if leader and leader != self._followed:
            self._unsubscribe()
            topic, self._followed = assignment_topic(self._ctx.address.peer), leader
            self._unsubscribe = self._ctx.subscribe(Address(leader, COORDINATOR), topic)
