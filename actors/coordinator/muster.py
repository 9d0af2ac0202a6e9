"""Calling on the nodes that compute, until each has reported."""

import asyncio
from collections.abc import Callable

from ...bus import Address, Context
from ..membership.messages import MEMBERSHIP, ListMembers, Member
from .messages import Summon


class Muster:
    def __init__(self, ctx: Context, actor: str, is_known: Callable[[str], bool]) -> None:
        """`actor` is the one on each node that should report."""
        self._ctx, self._actor, self._is_known = ctx, actor, is_known
        # Those with slots, whatever their state.
        self.members: list[Member] = []
        self._answered = asyncio.Event()

    @property
    def draining(self) -> set[str]:
        return {member.name for member in self.members if member.intent}

    @property
    def absent(self) -> set[str]:
        return {member.name for member in self.members if not member.is_present}

    def unheard(self) -> list[str]:
        at_work = (m.name for m in self.members if m.is_present and not m.intent)
        return [name for name in at_work if not self._is_known(name)]

    def note_answer(self) -> None:
        self._answered.set()

    async def call(self, patience_s: float) -> None:
        """Returns once all have reported, or the time is up."""
        view = await self._ctx.ask(self._ctx.local(MEMBERSHIP), ListMembers())
        self.members = [member for member in view.members if member.slots]
        for name in self.unheard():
            self._ctx.tell(Address(name, self._actor), Summon())
        deadline = self._ctx.now() + patience_s
        while self.unheard() and (left_s := deadline - self._ctx.now()) > 0:
            self._answered.clear()
            await self._ctx.wait(self._answered, left_s)
