"""Routing within one process: addresses to mailboxes, replies to askers, events to subscribers.

Messages between two actors of one process go through the codec too, so that nothing works locally
that would fail across a network.

A message that was sent with another key than this process's own must pass the access rule before
any actor sees it.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import NamedTuple, cast

from . import codec
from .codec import Envelope, EnvelopeKind
from .epoch import Epoch
from .errors import BadMessage, Incompatible, NoReply, Oversized, Refused, Unavailable
from .interfaces import Host, PeerError, Transport
from .keys import KeyHolder
from .message import FILES, Address, Failure, Message, ReplyT, Request, Subscribed, reply_type

FIRST_RESEND_S = 0.25
# The pauses double, up to this many times the first.
RESEND_GROWTH = 4
MAX_INCOMPATIBLE_PEERS = 1024

log = logging.getLogger(__name__)

# Takes the sending peer and the envelope; says whether there was room.
Inbox = Callable[[str, Envelope], bool]
# Takes the holder of the sender's key and the envelope; says why it is not allowed, unless it is.
AccessRule = Callable[[KeyHolder, Envelope], str | None]


def no_sites(holder: KeyHolder, _: Envelope) -> str | None:
    """The access rule of a process that has no part in trainings."""
    return "a site's key is not accepted here" if holder.role == "site" else None


class _PendingRequest(NamedTuple):
    """A request that awaits its reply.

    This is a record, since a closure that schedules itself would form a reference cycle, and keep
    the request and its reply in memory until a full garbage collection.
    """

    to: Address
    envelope: Envelope
    answer: asyncio.Future[Message]
    timeout_s: float
    resend_s: float
    # The timer of the next attempt.
    timers: list[asyncio.TimerHandle]


class Router:
    def __init__(
        self, peer: str, transport: Transport, host: Host, random: Random, epoch: Epoch
    ) -> None:
        self.peer = peer
        self.inboxes: dict[str, Inbox] = {}
        self.dropped: Counter[str] = Counter()
        self.sent_bytes: Counter[type[Message]] = Counter()
        self.epoch = epoch
        self.access_rule: AccessRule = no_sites
        self.introduce, self.listen = transport.introduce, transport.listen_for_messages
        self.forget, self._transport = transport.forget, transport
        self._host = host
        # A random start keeps a restarted peer from taking a late reply for its own.
        self._request_ids = itertools.count(random.getrandbits(62))
        self._asks: dict[int, _PendingRequest] = {}
        self._subscribers: dict[tuple[str, str], list[str]] = {}
        self._incompatible: dict[str, PeerError] = {}
        transport.attach(self)

    def send(self, peer: str, envelope: Envelope) -> None:
        frames = codec.encode(envelope, self.epoch.current)
        if peer == self.peer:
            self.on_message(peer, frames, None)
        else:
            self.sent_bytes[type(envelope.message)] += sum(map(len, frames))
            is_reply = envelope.kind is EnvelopeKind.REPLY
            is_file = (envelope.sender if is_reply else envelope.target).startswith(FILES)
            self._transport.send(peer, frames, is_reply=is_reply, is_file=is_file)

    async def ask(
        self, sender: str, to: Address, request: Request[ReplyT], timeout_s: float, resend_s: float
    ) -> ReplyT:
        envelope = Envelope(EnvelopeKind.ASK, sender, to.actor, next(self._request_ids), request)
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        timers: list[asyncio.TimerHandle] = []
        self._asks[envelope.request_id] = _PendingRequest(
            to, envelope, answer, timeout_s, resend_s, timers
        )
        try:
            self._attempt(self._asks[envelope.request_id], 0.0, resend_s)
            reply = await answer
        finally:
            del self._asks[envelope.request_id]
            while timers:
                timers.pop().cancel()
        if isinstance(reply, Failure):
            raise (Unavailable if reply.is_temporary else Refused)(reply.reason)
        if not isinstance(reply, reply_type(request)):
            raise BadMessage(f"{to} answered {type(request).__name__} with {type(reply).__name__}")
        return reply

    def publish(self, sender: str, topic: str, message: Message) -> None:
        frames = codec.encode(
            Envelope(EnvelopeKind.TELL, sender, "", 0, message), self.epoch.current
        )
        self._transport.publish(f"{sender}/{topic}", frames)

    def subscribe(self, actor: str, publisher: Address, topic: str) -> Callable[[], None]:
        """Deliver a topic's events to an actor. Returns a function that unsubscribes."""
        key = publisher.peer, f"{publisher.actor}/{topic}"
        self._subscribers.setdefault(key, []).append(actor)
        self._transport.subscribe(*key)

        def end() -> None:
            self._subscribers[key].remove(actor)
            if not self._subscribers[key]:
                del self._subscribers[key]
            self._transport.unsubscribe(*key)

        return end

    def problem(self, peer: str, is_file: bool = False) -> PeerError | None:
        return self._transport.problem(peer, is_file) or self._incompatible.get(peer)

    def on_message(self, peer: str, frames: list[bytes], holder: KeyHolder | None) -> None:
        envelope = self._open(peer, frames, holder)
        if envelope is None:
            return
        if envelope.kind is EnvelopeKind.REPLY:
            self._take_reply(peer, envelope, holder)
        elif holder and (reason := self.access_rule(holder, envelope)):
            self.dropped["not allowed"] += 1
            if envelope.kind is EnvelopeKind.ASK:
                self.send(peer, _failure(envelope, reason))
        else:
            self._deliver(peer, envelope)

    def on_event(
        self, peer: str, topic: str, frames: list[bytes], holder: KeyHolder | None
    ) -> None:
        if envelope := self._open(peer, frames, holder):
            for actor in self._subscribers.get((peer, topic), ()):
                event = envelope._replace(kind=EnvelopeKind.TELL, target=actor)
                if holder and self.access_rule(holder, event):
                    self.dropped["not allowed"] += 1
                else:
                    self._deliver(peer, event)

    def refusal(self, frames: list[bytes], reason: str) -> list[bytes] | None:
        self.dropped["not allowed"] += 1
        with suppress(BadMessage):
            envelope = codec.decode(frames, 0)
            if envelope.kind is EnvelopeKind.ASK:
                return codec.encode(_failure(envelope, reason), 0)
        return None

    def on_subscription(self, topic: str) -> None:
        actor, _, own_topic = topic.partition("/")
        self._deliver(
            self.peer, Envelope(EnvelopeKind.TELL, actor, actor, 0, Subscribed(own_topic))
        )

    def _attempt(self, asking: _PendingRequest, waited_s: float, pause_s: float) -> None:
        """Send a request, and schedule its repeat or its timeout.

        Pauses are added up, not read off the clock, so that time spent suspended does not count.
        """
        to, envelope, answer, timeout_s, resend_s, timers = asking
        if answer.done():
            return
        if waited_s >= timeout_s:
            answer.set_exception(NoReply(self._silence(to, timeout_s)))
            return
        self.send(to.peer, envelope)
        next_pause_s = min(2 * pause_s, RESEND_GROWTH * resend_s)
        again = partial(self._attempt, asking, waited_s + pause_s, next_pause_s)
        timers[:] = [self._host.call_later(min(pause_s, timeout_s - waited_s), again)]

    def _take_reply(self, peer: str, envelope: Envelope, holder: KeyHolder | None) -> None:
        asking = self._asks.get(envelope.request_id)
        if asking is None or asking.answer.done():
            return
        if holder and holder.role == "site":
            # Request ids can be guessed, and a reply of another type would crash the asker.
            request, reply = cast(Request[Message], asking.envelope.message), envelope.message
            is_expected = type(reply) is Failure or isinstance(reply, reply_type(request))
            if peer != asking.to.peer or not is_expected:
                self.dropped["not allowed"] += 1
                return
        asking.answer.set_result(envelope.message)

    def _open(self, peer: str, frames: list[bytes], holder: KeyHolder | None) -> Envelope | None:
        # A node that hears of a newer epoch stops, so a site's word for one counts for nothing.
        may_set_epoch = holder is None or holder.role != "site"
        try:
            envelope = codec.decode(frames, self.epoch.current)
        except Incompatible as error:
            self.dropped["incompatible"] += 1
            if may_set_epoch:
                self.epoch.observe(error.epoch)
            if error.epoch and error.epoch == self.epoch.current:
                return None  # we have followed it there, and the request will be repeated
            if len(self._incompatible) >= MAX_INCOMPATIBLE_PEERS:
                self._incompatible.clear()
            self._incompatible[peer] = PeerError(str(error), is_refusal=True)
            if not codec.is_notice(frames):
                self._transport.send(peer, codec.notice(self.epoch.current), is_reply=True)
            return None
        except BadMessage as error:
            self.dropped["oversized" if isinstance(error, Oversized) else "malformed"] += 1
            log.debug("dropped a message from %r: %s", peer, error)
            return None
        if may_set_epoch and not self.epoch.current:
            self.epoch.observe(codec.epoch_of(frames))
        self._incompatible.pop(peer, None)
        return envelope

    def _deliver(self, peer: str, envelope: Envelope) -> None:
        inbox = self.inboxes.get(envelope.target)
        if inbox is None:
            self.dropped["no such actor"] += 1
        elif not inbox(peer, envelope):
            self.dropped["mailbox full"] += 1

    def _silence(self, to: Address, timeout_s: float) -> str:
        cause = self.problem(to.peer, to.actor.startswith(FILES))
        return f"no answer from {to} in {timeout_s:g} s" + (f": {cause}" if cause else "")


def _failure(request: Envelope, reason: str) -> Envelope:
    reply = Failure(reason)
    return Envelope(EnvelopeKind.REPLY, request.target, request.sender, request.request_id, reply)
