"""Routing within one process: addresses to mailboxes, replies to askers, events to subscribers.

Messages between two actors of one process go through the codec too, so that nothing works locally
that would fail across a network.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

from . import codec
from .codec import Envelope, Kind
from .epoch import Epoch
from .errors import BadMessage, Incompatible, NoReply, Oversized, Refused, Unavailable
from .message import FILES, Address, Failure, Message, ReplyT, Request, Subscribed, reply_type
from .world import Host, Problem, Transport

FIRST_RESEND_S = 0.25
# The pauses double, up to this many times the first.
RESEND_GROWTH = 4
MAX_INCOMPATIBLE_PEERS = 1024

log = logging.getLogger(__name__)

# Takes the sending peer and the envelope; says whether there was room.
Inbox = Callable[[str, Envelope], bool]


class _Asking(NamedTuple):
    """Not a closure: one that refers to itself keeps both messages until a full collection."""

    to: Address
    envelope: Envelope
    answer: asyncio.Future[Message]
    timeout_s: float
    resend_s: float
    # That of the next attempt.
    timers: list[asyncio.TimerHandle]


class Post:
    def __init__(
        self, peer: str, transport: Transport, host: Host, random: Random, epoch: Epoch
    ) -> None:
        self.peer = peer
        self.inboxes: dict[str, Inbox] = {}
        self.dropped: Counter[str] = Counter()
        self.sent_bytes: Counter[type[Message]] = Counter()
        self.epoch = epoch
        self.introduce, self.listen = transport.introduce, transport.listen_for_messages
        self.forget, self._transport = transport.forget, transport
        self._host = host
        # A random start keeps a restarted peer from taking a late reply for its own.
        self._request_ids = itertools.count(random.getrandbits(62))
        self._asks: dict[int, asyncio.Future[Message]] = {}
        self._subscribers: dict[tuple[str, str], list[str]] = {}
        self._incompatible: dict[str, Problem] = {}
        transport.attach(self)

    def send(self, peer: str, envelope: Envelope) -> None:
        frames = codec.encode(envelope, self.epoch.current)
        if peer == self.peer:
            self.on_message(peer, frames)
        else:
            self.sent_bytes[type(envelope.message)] += sum(map(len, frames))
            is_reply = envelope.kind is Kind.REPLY
            is_file = (envelope.sender if is_reply else envelope.target).startswith(FILES)
            self._transport.send(peer, frames, is_reply=is_reply, is_file=is_file)

    async def ask(
        self, sender: str, to: Address, request: Request[ReplyT], timeout_s: float, resend_s: float
    ) -> ReplyT:
        envelope = Envelope(Kind.ASK, sender, to.actor, next(self._request_ids), request)
        answer = self._asks[envelope.request_id] = asyncio.get_running_loop().create_future()

        timers: list[asyncio.TimerHandle] = []
        try:
            self._attempt(_Asking(to, envelope, answer, timeout_s, resend_s, timers), 0.0, resend_s)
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
        frames = codec.encode(Envelope(Kind.TELL, sender, "", 0, message), self.epoch.current)
        self._transport.publish(f"{sender}/{topic}", frames)

    def subscribe(self, actor: str, publisher: Address, topic: str) -> Callable[[], None]:
        """Returns the function that ends the subscription."""
        key = publisher.peer, f"{publisher.actor}/{topic}"
        self._subscribers.setdefault(key, []).append(actor)
        self._transport.subscribe(*key)

        def end() -> None:
            self._subscribers[key].remove(actor)
            if not self._subscribers[key]:
                del self._subscribers[key]
            self._transport.unsubscribe(*key)

        return end

    def problem(self, peer: str, is_file: bool = False) -> Problem | None:
        return self._transport.problem(peer, is_file) or self._incompatible.get(peer)

    def on_message(self, peer: str, frames: list[bytes]) -> None:
        envelope = self._open(peer, frames)
        if envelope is None:
            return
        if envelope.kind is not Kind.REPLY:
            self._deliver(peer, envelope)
        elif (answer := self._asks.get(envelope.request_id)) and not answer.done():
            answer.set_result(envelope.message)

    def on_event(self, peer: str, topic: str, frames: list[bytes]) -> None:
        if envelope := self._open(peer, frames):
            for actor in self._subscribers.get((peer, topic), ()):
                self._deliver(peer, envelope._replace(kind=Kind.TELL, target=actor))

    def on_subscription(self, topic: str) -> None:
        actor, _, own_topic = topic.partition("/")
        self._deliver(self.peer, Envelope(Kind.TELL, actor, actor, 0, Subscribed(own_topic)))

    def _attempt(self, asking: _Asking, waited_s: float, pause_s: float) -> None:
        """Pauses are added up, not read off the clock: time spent suspended is nobody's silence."""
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

    def _open(self, peer: str, frames: list[bytes]) -> Envelope | None:
        try:
            envelope = codec.decode(frames, self.epoch.current)
        except Incompatible as error:
            self.dropped["incompatible"] += 1
            self.epoch.hear(error.epoch)
            if error.epoch and error.epoch == self.epoch.current:
                return None  # we have followed it there, and the request will be repeated
            if len(self._incompatible) >= MAX_INCOMPATIBLE_PEERS:
                self._incompatible.clear()
            self._incompatible[peer] = Problem(str(error), is_refusal=True)
            if not codec.is_notice(frames):
                self._transport.send(peer, codec.notice(self.epoch.current), is_reply=True)
            return None
        except BadMessage as error:
            self.dropped["oversized" if isinstance(error, Oversized) else "malformed"] += 1
            log.debug("dropped a message from %r: %s", peer, error)
            return None
        if not self.epoch.current:
            self.epoch.hear(codec.epoch_of(frames))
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
