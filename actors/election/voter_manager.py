"""Joins the log to gossip: it founds the cluster, keeps the right nodes voting, and says who leads.

Voters know the leader from Raft. The leader also announces its term by gossip, for the rest.

A cluster is founded by the first node that the file `charter` names, which only `shoal up` and
`shoal init` write. That node waits until it has met a majority of the charter's nodes. If any of
them had belonged to a cluster, it would have taken on that epoch from their first message, and so
founds nothing.

A copy of the charter may have lain unused since before the cluster was founded, and a majority may
have lost their disks since. So with a copy it waits for every node, and then listens for a while.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from shoal.actors.membership.messages import (
    MEMBERSHIP,
    AnnounceLeader,
    LeaderHint,
    ListMembers,
    Member,
    Members,
)
from shoal.actors.monitoring.messages import emit_event
from shoal.bus import Actor, Context, Refused, Unavailable, handles

from .messages import (
    LOG,
    AddVoter,
    Bootstrap,
    ClusterView,
    GetClusterView,
    GetLeader,
    InspectLog,
    LeaderInfo,
    LeadershipChanged,
    LogStatus,
    ReadIndex,
    Voter,
    next_epoch,
    quorum,
)
from .voters import Change, VoterPolicy

REVIEW_S = 1.0
FOUNDING_REVIEW_S = 0.2
# With only some of the charter met, this is the time for the rest to show that a cluster exists.
FOUNDING_WAIT_S = 4.0
# Long enough for two syncs from a node that joined later, which the copied charter does not name.
COPIED_CHARTER_WAIT_S = 6.0


class BootstrapConfig(Protocol):
    """The permission to found a cluster, once, from the file `charter`. The calls may block."""

    def founders(self) -> Sequence[str]: ...

    def is_charter_copied(self) -> bool: ...

    def spend_charter(self) -> None: ...


class VoterManager(Actor):
    def __init__(self, ctx: Context, charter: BootstrapConfig, replace_after_s: float) -> None:
        super().__init__(ctx)
        self._charter, self._replace_after_s = charter, replace_after_s
        self._failures: Counter[str] = Counter()
        self._noted: tuple[str | None, tuple[Voter, ...]] = None, ()
        self._review_due = asyncio.Event()
        self._waiting_since = ctx.now()

    async def start(self) -> None:
        await self._try_to_found()
        self.ctx.start_task(self._serve())

    @handles(LeadershipChanged)
    def _on_lead_changed(self, _: LeadershipChanged) -> None:
        self._review_due.set()

    @handles(GetLeader)
    async def _locate(self, _: GetLeader) -> LeaderInfo:
        status = await self._status()
        return _leadership(status, await self._members([v.name for v in status.voters]))

    @handles(GetClusterView)
    async def _survey(self, request: GetClusterView) -> ClusterView:
        view, status = await self._members(), await self._status()
        if request.of_leader and not status.is_leading:
            raise Unavailable(f"{self.ctx.address.peer} is not the leader")
        if request.of_leader and status.is_steady:
            # One that is cut off goes on leading for a moment after another has been elected.
            await self.ctx.ask(self.ctx.local(LOG), ReadIndex())
        is_settled = status.is_steady and self._policy(status, view.members).is_settled()
        if status.is_steady and not is_settled:
            self._review_due.set()
        return ClusterView(
            _leadership(status, view), view.members, status, is_settled, view.departed
        )

    async def _serve(self) -> None:
        while not await self._try_to_found():
            await self.ctx.sleep(FOUNDING_REVIEW_S)
        await self.ctx.offload(self._charter.spend_charter)
        while True:
            self._review_due.clear()
            status = await self._status()
            self._announce(status)
            if status.is_steady:
                await self._review(status)
            if status.is_leading:
                await self.ctx.wait(self._review_due, REVIEW_S)
            else:
                await self._review_due.wait()

    async def _try_to_found(self) -> bool:
        """Found the cluster if this node should. Returns whether it now belongs to one."""
        founders = () if self.ctx.epoch.current else await self.ctx.offload(self._charter.founders)
        if founders and founders[0] == self.ctx.address.peer:
            met = sum(m.state == "alive" for m in (await self._members(founders)).members)
            if await self.ctx.offload(self._charter.is_charter_copied):
                needed, wait_s = len(founders), COPIED_CHARTER_WAIT_S
            else:
                needed = quorum(len(founders))
                wait_s = FOUNDING_WAIT_S if met < len(founders) else 0.0
            if met < needed:
                self._waiting_since = self.ctx.now()
            elif self.ctx.now() >= self._waiting_since + wait_s:
                await self._ask_log(Bootstrap(next_epoch(0, self.ctx.random)))
        return bool(self.ctx.epoch.current)

    async def _review(self, status: LogStatus) -> None:
        change = self._policy(status, (await self._members()).members).next_change()
        if change and not await self._ask_log(change) and isinstance(change, AddVoter):
            self._failures[change.voter.id] += 1

    def _policy(self, status: LogStatus, members: Sequence[Member]) -> VoterPolicy:
        return VoterPolicy(status, members, self._replace_after_s, self._failures)

    def _announce(self, status: LogStatus) -> None:
        voters = tuple((voter.id, voter.name) for voter in status.voters)
        leader_hint = LeaderHint(status.epoch, status.term, status.voters_index, voters)
        self.ctx.tell(
            self.ctx.local(MEMBERSHIP), AnnounceLeader(leader_hint if status.is_leading else None)
        )
        leader, voters_before = self._noted
        self._noted = status.leader, status.voters
        if status.leader and status.leader != leader:
            emit_event(self.ctx, f"{status.leader} is elected leader")
        elif leader and not status.leader and _is_voter(status):
            emit_event(self.ctx, f"{leader} no longer leads")
        if status.voters != voters_before and status.voters:
            emit_event(
                self.ctx, f"the voters are {', '.join(sorted(v.name for v in status.voters))}"
            )

    async def _ask_log(self, request: Change | Bootstrap) -> bool:
        try:
            await self.ctx.ask(self.ctx.local(LOG), request)
        except Refused:
            return False
        return True

    async def _status(self) -> LogStatus:
        return await self.ctx.ask(self.ctx.local(LOG), InspectLog())

    async def _members(self, names: Sequence[str] | None = None) -> Members:
        request = ListMembers(None if names is None else tuple(names))
        return await self.ctx.ask(self.ctx.local(MEMBERSHIP), request)


def _is_voter(status: LogStatus) -> bool:
    return any(voter.id == status.id for voter in status.voters)


def _leadership(status: LogStatus, view: Members) -> LeaderInfo:
    term, leader, voters = status.term, status.leader, status.voters
    # Within a term, a voter knows better than gossip.
    leader_hint = view.leader_hint
    if (
        leader_hint
        and leader_hint.epoch == status.epoch
        and leader_hint.term >= (term + 1 if _is_voter(status) else term)
    ):
        term, leader = leader_hint.term, view.leader
        voters = tuple(Voter(id, name, "") for id, name in leader_hint.voters)
    wanted = {leader, *(voter.name for voter in voters)}
    endpoints = {member.name: member.endpoints for member in view.members if member.name in wanted}
    return LeaderInfo(
        status.epoch,
        term,
        leader,
        voters,
        status.id,
        endpoints,
        status.is_disk_full,
        status.awaits_refill,
    )
