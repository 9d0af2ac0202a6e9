"""Answers for the node's process and machine."""

import asyncio
from typing import Protocol

from msgspec.structs import replace

from ...bus import Actor, Address, Context, Done, NoReply, Refused, handles
from .messages import JOURNAL, ListEvents, LogLines, ReadLogFile, Retire, TakeVitals, Vitals

REACH_TIMEOUT_S = 1.5


class Premises(Protocol):
    """The calls may block."""

    def vitals(self) -> Vitals: ...

    def log_tail(self, lines: int) -> str: ...

    def mark_retired(self) -> None: ...


class Caretaker(Actor):
    def __init__(self, ctx: Context, premises: Premises, stop: asyncio.Event) -> None:
        super().__init__(ctx)
        self._premises, self._stop = premises, stop

    @handles(TakeVitals)
    async def _take_vitals(self, request: TakeVitals) -> Vitals:
        problems = await asyncio.gather(*map(self._problem, request.peers))
        unreachable = {peer: why for peer, why in zip(request.peers, problems, strict=True) if why}
        vitals = await self.ctx.offload(self._premises.vitals)
        return replace(vitals, dropped=dict(self.ctx.dropped()), unreachable=unreachable)

    @handles(ReadLogFile)
    async def _read_log(self, request: ReadLogFile) -> LogLines:
        return LogLines(await self.ctx.offload(self._premises.log_tail, request.lines))

    @handles(Retire)
    async def _retire(self, _: Retire) -> Done:
        await self.ctx.offload(self._premises.mark_retired)
        self._stop.set()
        return Done()

    async def _problem(self, peer: str) -> str | None:
        try:
            await self.ctx.ask(Address(peer, JOURNAL), ListEvents(), REACH_TIMEOUT_S)
        except (NoReply, Refused):
            return str(self.ctx.problem(peer) or "no answer")
        return None
