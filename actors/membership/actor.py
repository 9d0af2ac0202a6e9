"""The actor that runs SWIM, and the full syncs by which nodes find each other.

A node joins by swapping views with any address that it knows. It goes on doing so with a member now
and then, which repairs what updates missed, and with the absent, which heals a partition of any
length. Addresses are kept on disk, so that a node can rejoin when those in its config are gone.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import Protocol

from msgspec.structs import replace

from shoal.actors.monitoring.messages import NODE_ADMIN, Decommission, emit_event
from shoal.bus import (
    Actor,
    Address,
    Context,
    Done,
    Endpoints,
    NoReply,
    Refused,
    Unavailable,
    handles,
)

from .event_text import describe_changes
from .leases import Leases
from .messages import (
    HAS_LEFT,
    MEMBERSHIP,
    AnnounceLeader,
    Expel,
    GossipReport,
    InspectGossip,
    Leave,
    ListMembers,
    Member,
    Members,
    RemoveMember,
    RenewLease,
    SetDepartures,
    SetIntent,
    SetSites,
    has_left,
)
from .swim import Swim
from .timing import RESYNC_S, RETRY_ABSENT_S, TICK_S, sync_interval_s
from .wire import PACKETS, MemberUpdate, Packet, Sync, Synced

SYNC_TIMEOUT_S = 1.5
# How many addresses a node that knows nobody tries at once.
JOIN_FANOUT = 8
ANNOUNCEMENT_FANOUT = 8
TRAFFIC_SAMPLES = 30


class PeerSource(Protocol):
    def known_peers(self) -> Mapping[str, Endpoints]:
        """Return the peers that were remembered, and those in the config. It may block."""

    def remember_peers(self, peers: Mapping[str, Endpoints]) -> None:
        """Save the peers' addresses for the next start. It may block."""

    def load(self) -> float: ...


class Membership(Actor):
    def __init__(self, ctx: Context, me: Member, peer_source: PeerSource) -> None:
        super().__init__(ctx)
        self._peer_source = peer_source
        self._swim = Swim(me, ctx.random)
        self._view = self._swim.view
        self._leases = Leases(ctx)
        self._departures: dict[str, str] = {}
        self._peers: dict[str, Endpoints] = {}
        self._are_peers_saved = True
        self._sync_due = 0.0
        self._reported_problems: dict[str, str] = {}
        self._traffic: deque[tuple[float, int, int]] = deque(maxlen=TRAFFIC_SAMPLES)

    async def start(self) -> None:
        for name, endpoints in (await self.ctx.offload(self._peer_source.known_peers)).items():
            if name != self._view.me.name:
                self._peers[name] = endpoints
                self.ctx.introduce(name, endpoints)
        self._measure()
        self.ctx.every(TICK_S, self._tick)
        self.ctx.every(RETRY_ABSENT_S, self._measure)
        self.ctx.start_task(self._keep_syncing_with_absent())

    @handles(*PACKETS)
    def _on_packet(self, packet: Packet) -> None:
        self._swim.on_packet(packet)
        self._process_changes()

    @handles(Sync)
    def _on_sync(self, sync: Sync) -> Synced:
        self._merge(sync.members)
        return Synced(self._whole_view())

    @handles(ListMembers)
    def _list(self, request: ListMembers) -> Members:
        leader_hint, holder = self._view.leader_hint or (None, "")
        leader = self._view.get(holder)
        is_held = leader and leader.state == "alive" and leader.leader_hint == leader_hint
        if request.names is None:
            guests = (g for g in self._leases.guests() if not self._view.get(g.name))
            members = (*self._whole_view(), *guests)
        else:
            names = dict.fromkeys(
                [*request.names, *(name for _, name in (leader_hint.voters if leader_hint else ()))]
            )
            members = tuple(filter(None, map(self._view.get, names)))
        if self._departures:
            members = tuple(map(self._with_departure, members))
        departed = tuple(self._departures) if request.names is None else ()
        return Members(members, leader_hint, holder if is_held else None, departed)

    @handles(AnnounceLeader)
    def _announce_leader(self, request: AnnounceLeader) -> None:
        if request.leader_hint != self._view.me.leader_hint:
            self._view.update_me(leader_hint=request.leader_hint)
            if request.leader_hint is None:
                self._leases.forget_guests()

    @handles(SetIntent)
    def _set_intent(self, request: SetIntent) -> Done:
        if request.intent != self._view.me.intent:
            self._announce(intent=request.intent)
        return Done()

    @handles(Leave)
    def _say_goodbye(self, _: Leave) -> Done:
        self._announce(state="left", leader_hint=None)
        return Done()

    @handles(RemoveMember)
    def _remove_member(self, request: RemoveMember) -> Done:
        member = self._view.get(request.member.name) or request.member
        if request.member.is_guest:
            self._leases.renew(replace(request.member, state="left"))
        elif member is not self._view.me:
            self._view.apply_update(
                MemberUpdate(replace(member, state="left", intent="leaving")), self._swim.now
            )
            self._process_changes()
        return Done()

    @handles(RenewLease)
    def _renew(self, request: RenewLease) -> Done:
        if not self._view.me.leader_hint:
            raise Unavailable("this node does not lead")
        if request.guest.is_present and has_left(request.guest, self._departures):
            raise Refused(HAS_LEFT)
        member = self._view.get(request.guest.name)
        if member and member.state != "left":
            raise Refused(f"the cluster already has a node named {member.name}")
        self._leases.renew(request.guest)
        return Done()

    @handles(SetSites)
    def _set_sites(self, request: SetSites) -> None:
        self._leases.set_sites(request.names)

    @handles(SetDepartures)
    def _set_departures(self, request: SetDepartures) -> None:
        self._departures = request.join_tokens

    @handles(Expel)
    def _expel(self, order: Expel) -> None:
        if has_left(self._view.me, {self._view.me.name: order.join_token}):
            self._set_intent(SetIntent("leaving"))
            self.ctx.tell(self.ctx.local(NODE_ADMIN), Decommission())

    @handles(InspectGossip)
    def _inspect(self, _: InspectGossip) -> GossipReport:
        then, now = self._traffic[0], self._sample_traffic()
        seconds, gossip_bytes, sync_bytes = (b - a for a, b in zip(then, now, strict=True))
        seconds = max(seconds, TICK_S)
        rates = gossip_bytes / seconds, sync_bytes / seconds
        doubt = self._swim.local_health
        return GossipReport(
            self._view.me, *rates, local_health=doubt, has_lease=False, **self._swim.counts
        )

    def _tick(self) -> None:
        self._swim.tick()
        self._process_changes()
        if self._swim.now >= self._sync_due and self._view.present:
            self._sync_due = self._swim.now + sync_interval_s(self._view.size) * self._jitter()
            self.ctx.start_task(self._sync(self.ctx.random.choice(self._view.present)))

    def _measure(self) -> None:
        me = self._view.me
        self._view.me = replace(me, reading=me.reading + 1, load=self._peer_source.load())
        self._traffic.append(self._sample_traffic())
        self._leases.expire(RETRY_ABSENT_S)

    async def _keep_syncing_with_absent(self) -> None:
        while True:
            absent = self._absent_peers()
            count = 1 if self._view.present else JOIN_FANOUT
            chosen = self.ctx.random.sample(absent, min(count, len(absent)))
            await asyncio.gather(
                *map(self._sync, chosen), self.ctx.sleep(RETRY_ABSENT_S * self._jitter())
            )
            if not self._are_peers_saved:
                self._are_peers_saved = True
                await self.ctx.offload(self._peer_source.remember_peers, dict(self._peers))

    def _absent_peers(self) -> list[str]:
        present = set(self._view.present)
        return [name for name in self._peers if name not in present]

    async def _sync(self, name: str) -> None:
        try:
            # An absent node is tried often, and seldom answers. It only needs to learn what we
            # believe of it.
            known = filter(None, [self._view.me, self._view.get(name)])
            request = Sync(self._whole_view() if self._view.is_present(name) else tuple(known))
            reply = await self.ctx.ask(Address(name, MEMBERSHIP), request, SYNC_TIMEOUT_S)
        except (NoReply, Refused):
            problem = self.ctx.problem(name)
            if problem and problem.is_refusal and self._reported_problems.get(name) != problem.text:
                self._reported_problems[name] = problem.text
                emit_event(self.ctx, f"cannot join {name}: {problem}", is_warning=True)
        else:
            self._merge(reply.members)

    def _merge(self, members: tuple[Member, ...]) -> None:
        for index, member in enumerate(members):
            self._view.apply_update(MemberUpdate(member), self._swim.now, is_fresh=index == 0)
        if any(before is None for before, _ in self._view.changes[1:]):
            # The sync brought unknown nodes, so another may bring more.
            self._sync_due = min(self._sync_due, self._swim.now + RESYNC_S)
        self._process_changes()

    def _process_changes(self) -> None:
        changes = self._swim.take_changes()
        for _, member in changes:
            self._follow_address(member)
        for text in describe_changes(changes):
            emit_event(self.ctx, text)
        outbox, self._swim.outbox = self._swim.outbox, []
        for name, packet in outbox:
            self.ctx.tell(Address(name, MEMBERSHIP), packet)

    def _follow_address(self, member: Member) -> None:
        if member.intent == "leaving" and not member.is_present:
            self._are_peers_saved &= self._peers.pop(member.name, None) is None
        elif self._peers.get(member.name) != member.endpoints:
            self._peers[member.name], self._are_peers_saved = member.endpoints, False
            self.ctx.introduce(member.name, member.endpoints)

    def _announce(self, **fields: object) -> None:
        before = self._view.me
        self._view.update_me(**fields)
        for text in describe_changes([(before, self._view.me)]):
            emit_event(self.ctx, text)
        self._swim.gossip(ANNOUNCEMENT_FANOUT)
        self._process_changes()

    def _with_departure(self, member: Member) -> Member:
        """Mark a node that has left as leaving, so that it gets no vote and no files even while it
        runs.
        """
        if not has_left(member, self._departures):
            return member
        return replace(
            member, intent="leaving", state=member.state if member.is_present else "left"
        )

    def _whole_view(self) -> tuple[Member, ...]:
        return self._view.me, *self._view.others.values()

    def _sample_traffic(self) -> tuple[float, int, int]:
        return self.ctx.now(), self.ctx.sent_bytes(*PACKETS), self.ctx.sent_bytes(Sync, Synced)

    def _jitter(self) -> float:
        return self.ctx.random.uniform(0.5, 1.5)
