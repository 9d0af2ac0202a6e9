"""A ZeroMQ socket on the event loop, with the limits that every Shoal socket has.

Nothing here ever awaits a socket. Cancelling an awaited receive can lose a message, and an awaited
send makes later ones wait behind it. Instead the loop says when to look, and each socket has one
reader that takes what is there.
"""

import asyncio
from collections.abc import Callable

import zmq

from .codec import MAX_MESSAGE_BYTES
from .keys import Socket

# Memory is this times the message size, for each peer and direction; the default is 1,000.
HIGH_WATER_MARK = 256
READS_PER_TURN = 32


def new_socket(context: zmq.Context[Socket], socket_type: int) -> Socket:
    socket = context.socket(socket_type)
    socket.linger = 0  # the default hangs the exit while a peer is away
    socket.sndhwm = socket.rcvhwm = HIGH_WATER_MARK
    socket.maxmsgsize = MAX_MESSAGE_BYTES + 1024  # room for CURVE's own bytes
    # ZeroMQ's heartbeats abort the process when a queue is full; the kernel's are harmless.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 10
    socket.tcp_keepalive_cnt = 3
    return socket


class Watched:
    """Passes each message that the socket receives to `on_frames`."""

    def __init__(self, socket: Socket, on_frames: Callable[[list[bytes]], None]) -> None:
        self.socket = socket
        self._on_frames = on_frames
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._look_due = False
        self._loop.add_reader(self._descriptor, self._look)
        self.look_soon()

    def send(self, frames: list[bytes]) -> bool:
        """False if the peer is unknown or its queue is full."""
        try:
            self.socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        finally:
            self.look_soon()
        return True

    def look_soon(self) -> None:
        """Any call on a socket can use up the one signal that a message has arrived."""
        if not self._look_due:
            self._look_due = True
            self._loop.call_soon(self._look)

    def read(self, limit: int) -> bool:
        """Says whether more may be waiting."""
        for _ in range(limit):
            if self.socket.closed or not int(self.socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                return False
            self._on_frames(self.socket.recv_multipart(zmq.NOBLOCK))
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self.socket.close()

    def _look(self) -> None:
        self._look_due = False
        more = True
        try:
            more = self.read(READS_PER_TURN)
        finally:
            if more:
                self.look_soon()
