"""The real network: ROUTER/DEALER for messages, XPUB/SUB for events, all under CURVE.

A process that listens has a ROUTER and an XPUB. It reaches a peer on a DEALER if it knows where
that peer listens, and otherwise on the connection that the peer opened, so a worker or a client
needs no port. Everything is TCP: an ipc path is short, and a second bind steals it silently.
"""

import asyncio
from functools import partial

import zmq

from .errors import Refused
from .keys import AUTHENTICATOR_ENDPOINT, ClusterKey, Socket
from .link import Link
from .message import Endpoints
from .sockets import HandshakeWatch, Watched, new_socket
from .world import Problem, Receiver

MAX_SOCKETS = 8192
# Subscriptions match by prefix, so without this the topic "n1" would also get "n10".
TOPIC_END = b"\0"
# Gossip reaches every node in turn, and a link costs five file descriptors.
IDLE_LINK_S = 60.0


class ZeroMQTransport:
    def __init__(self, peer: str, key: ClusterKey) -> None:
        self._peer = peer
        self._key = key
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)  # only possible before the first socket
        self._directory: dict[str, Endpoints] = {}
        self._links: dict[tuple[str, int], Link] = {}
        self._listeners: dict[int, Watched] = {}
        self._monitors: list[HandshakeWatch] = []

    def attach(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def listen(
        self, host: str = "127.0.0.1", message_port: int = 0, event_port: int = 0
    ) -> Endpoints:
        """Port 0 takes a free one."""
        authenticator = new_socket(self._context, zmq.REP)
        authenticator.bind(AUTHENTICATOR_ENDPOINT)
        self._listeners[zmq.REP] = Watched(authenticator, self._authenticate)

        router = new_socket(self._context, zmq.ROUTER)
        router.router_handover = 1  # or a restarted peer of the same name is ignored
        router.router_mandatory = 1  # or a message to an absent peer vanishes unnoticed
        self._listeners[zmq.ROUTER] = Watched(router, self._on_routed)

        publisher = new_socket(self._context, zmq.XPUB)
        publisher.xpub_verbose = 1  # report every subscription, not only a topic's first
        self._listeners[zmq.XPUB] = Watched(publisher, self._on_subscription)

        own = Endpoints(
            self._bind(router, host, message_port), self._bind(publisher, host, event_port)
        )
        self._directory[self._peer] = own
        return own

    def introduce(self, peer: str, endpoints: Endpoints) -> None:
        """Say where a peer listens. It is dialled when first needed."""
        if peer == self._peer or self._directory.get(peer) == endpoints:
            return
        self._directory[peer] = endpoints
        if link := self._links.get((peer, zmq.DEALER)):
            link.move(endpoints.messages)
        if link := self._links.get((peer, zmq.SUB)):
            link.move(endpoints.events)

    def dial(self, peer: str) -> None:
        """Connect now, so that the peer can speak first."""
        self._link(peer, zmq.DEALER).keep()

    def send(self, peer: str, frames: list[bytes], *, is_reply: bool) -> None:
        can_dial = peer in self._directory
        if (is_reply or not can_dial) and (router := self._listeners.get(zmq.ROUTER)):
            can_dial &= not router.send([peer.encode(errors="surrogateescape"), *frames])
        if can_dial:
            self._link(peer, zmq.DEALER).send(frames)

    def publish(self, topic: str, frames: list[bytes]) -> None:
        self._listeners[zmq.XPUB].send([topic.encode() + TOPIC_END, *frames])

    def subscribe(self, peer: str, topic: str) -> None:
        self._link(peer, zmq.SUB).subscribe(topic.encode() + TOPIC_END)

    def unsubscribe(self, peer: str, topic: str) -> None:
        self._link(peer, zmq.SUB).unsubscribe(topic.encode() + TOPIC_END)

    def problem(self, peer: str) -> Problem | None:
        link = self._links.get((peer, zmq.DEALER))
        return link.problem if link else None

    def hears_events(self, peer: str) -> bool:
        link = self._links.get((peer, zmq.SUB))
        return link is not None and link.is_connected

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        while self._monitors:
            self._monitors.pop().close()
        for listener in self._listeners.values():
            listener.close()
        self._links.clear()
        self._listeners.clear()
        self._context.term()

    def _bind(self, socket: Socket, host: str, port: int) -> str:
        self._key.lock_listener(socket)
        self._monitors.append(HandshakeWatch(socket, self._on_failed_handshake))
        try:
            socket.bind(f"tcp://{host}:{port or '*'}")
        except zmq.ZMQError as error:
            reason = zmq.strerror(error.errno or 0)
            raise Refused(f"cannot listen on {host}:{port or 'any port'}: {reason}") from error
        return socket.getsockopt_string(zmq.LAST_ENDPOINT).replace("//0.0.0.0:", "//127.0.0.1:")

    def _link(self, peer: str, socket_type: int) -> Link:
        if (peer, socket_type) not in self._links:
            self._close_idle_links()
            endpoints = self._directory[peer]
            make_socket = partial(self._new_dialler, socket_type)
            self._links[peer, socket_type] = (
                Link(endpoints.messages, make_socket, partial(self._receiver.on_message, peer))
                if socket_type == zmq.DEALER
                else Link(endpoints.events, make_socket, partial(self._on_event, peer))
            )
        return self._links[peer, socket_type]

    def _close_idle_links(self) -> None:
        long_ago = asyncio.get_running_loop().time() - IDLE_LINK_S
        for key, link in list(self._links.items()):
            if link.used_at < long_ago and not link.is_kept:
                self._links.pop(key).close()

    def _new_dialler(self, socket_type: int) -> Socket:
        socket = new_socket(self._context, socket_type)
        socket.routing_id = self._peer.encode()
        self._key.lock_dialler(socket)
        return socket

    def _authenticate(self, request: list[bytes]) -> None:
        self._listeners[zmq.REP].send(self._key.authenticate(request))

    def _on_failed_handshake(self) -> None:
        self._receiver.dropped["failed handshake"] += 1

    def _on_routed(self, frames: list[bytes]) -> None:
        self._receiver.on_message(frames[0].decode(errors="surrogateescape"), frames[1:])

    def _on_event(self, peer: str, frames: list[bytes]) -> None:
        self._receiver.on_event(peer, _topic(frames[0]), frames[1:])

    def _on_subscription(self, frames: list[bytes]) -> None:
        if frames[0].startswith(b"\1"):
            self._receiver.on_subscription(_topic(frames[0][1:]))


def _topic(frame: bytes) -> str:
    return frame.removesuffix(TOPIC_END).decode(errors="replace")
