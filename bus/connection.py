"""One outgoing connection, made anew whenever it breaks.

ZeroMQ's own reconnection has two faults. A DEALER saves up messages for a dead peer and delivers
them to its replacement, and a socket that was sent an oversized frame never reconnects. So a
connection watches its socket, and on any failure reads what has arrived and throws the socket away.
During a pause, messages are dropped; the first one after it dials again. The last failure is kept
as `problem`, to tell the user why the peer cannot be reached.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from socket import gethostbyname

import zmq

from .interfaces import PeerError
from .keys import Socket
from .limits import describe_failure, is_shortage
from .message import host_and_port
from .sockets import HIGH_WATER_MARK, STALL_S, AsyncSocket, Monitor

FIRST_REDIAL_S = 0.05
LONGEST_REDIAL_S = 0.4

_ABSENT = "nothing is listening at {}"
_CLOSED = "{} closed the connection"
_NOT_ACCEPTED = "{} refused our key"
_SILENT = "{} does not answer"
_FAILURES: dict[int, str] = {
    zmq.EVENT_CONNECT_RETRIED: _ABSENT,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: _NOT_ACCEPTED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "{} has another cluster key",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "{} is not a Shoal node",
    zmq.EVENT_DISCONNECTED: _CLOSED,
}


class PeerConnection:
    def __init__(
        self,
        endpoint: str,
        make_socket: Callable[[], Socket],
        on_frames: Callable[[list[bytes]], None],
    ) -> None:
        self.problem: PeerError | None = None
        # Whether to dial again with nothing to send, because the peer may speak first.
        self.is_kept = False
        self.is_connected = False
        self._loop = asyncio.get_running_loop()
        self.used_at = self._loop.time()
        self._address = host_and_port(endpoint)
        self._make_socket = make_socket
        self._on_frames = on_frames
        self._pause_s = FIRST_REDIAL_S
        self._pause: asyncio.TimerHandle | None = None
        self._last_failure = ""
        self._topics: list[bytes] = []
        self._socket: AsyncSocket | None = None
        self._dial()

    def send(self, frames: list[bytes]) -> bool:
        self.used_at = self._loop.time()
        self._dial_if_due()
        return self._socket is not None and self._socket.send(frames)

    def keep(self) -> None:
        self.is_kept = True
        self._dial_if_due()

    def subscribe(self, topic: bytes) -> None:
        self.keep()
        self._topics.append(topic)
        self._set_option(zmq.SUBSCRIBE, topic)

    def unsubscribe(self, topic: bytes) -> None:
        self._topics.remove(topic)
        self._set_option(zmq.UNSUBSCRIBE, topic)
        self.is_kept = bool(self._topics)

    def move(self, endpoint: str) -> None:
        self.close()
        self._address, self.problem = host_and_port(endpoint), None
        self._dial()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        if self._socket:
            self._monitor.close()
            self._socket.close()
            self._socket, self.is_connected = None, False

    def _set_option(self, option: int, value: bytes) -> None:
        if self._socket:
            self._socket.socket.setsockopt(option, value)
            self._socket.look_soon()

    def _dial_if_due(self) -> None:
        if self._socket is None and self._pause is None:
            self._dial()

    def _dial(self) -> None:
        try:
            self._open_socket()
        except (zmq.ZMQError, RuntimeError) as error:
            if not is_shortage(error):
                raise
            # Whoever is sending must not crash: to it, this is one more lost message.
            self.close()
            self.problem = PeerError(
                f"cannot connect to {self._address}: {describe_failure(error)}"
            )
            self._pause = self._loop.call_later(LONGEST_REDIAL_S, self._end_pause, False)

    def _open_socket(self) -> None:
        socket = self._make_socket()
        events = sum(_FAILURES) | zmq.EVENT_HANDSHAKE_SUCCEEDED
        try:
            self._monitor = Monitor(socket, events, self._on_event)
        except zmq.ZMQError:
            socket.close()
            raise
        self._socket = AsyncSocket(socket, self._on_frames)
        self._dialled_at = self._loop.time()
        for topic in self._topics:
            socket.subscribe(topic)
        host = self._address.rpartition(":")[0]
        if host.replace(".", "").isdecimal():
            self._connect(socket, host)
        else:
            # ZeroMQ would look the name up on the one thread that serves every connection.
            threading.Thread(target=self._resolve, args=[socket, host], daemon=True).start()

    def _resolve(self, socket: Socket, host: str) -> None:
        found = None
        with suppress(OSError, UnicodeError):
            found = gethostbyname(host)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._connect, socket, found)

    def _connect(self, socket: Socket, ip: str | None) -> None:
        if socket.closed:
            return
        if ip:
            socket.connect(f"tcp://{ip}:{self._address.rpartition(':')[2]}")
        else:
            self._fail("the host name in {} is unknown")

    def _on_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.problem, self._last_failure, self._pause_s = None, "", FIRST_REDIAL_S
            self.is_connected = True
        elif event != zmq.EVENT_DISCONNECTED and self._loop.time() > self._dialled_at + STALL_S / 2:
            self._fail(_SILENT)
        else:
            self._fail(_FAILURES[event], may_be_refusal=_FAILURES[event] not in (_ABSENT, _CLOSED))

    def _fail(self, failure: str, may_be_refusal: bool = False) -> None:
        # A peer that dies during a handshake looks, once, like one that has another key.
        is_refusal = may_be_refusal and failure == self._last_failure
        shown = _CLOSED if may_be_refusal and not is_refusal else failure
        self.problem = PeerError(shown.format(self._address), is_refusal, shown == _NOT_ACCEPTED)
        self._last_failure = failure
        assert self._socket
        self._socket.read(2 * HIGH_WATER_MARK)
        self.close()
        self._pause = self._loop.call_later(self._pause_s, self._end_pause, shown != failure)
        self._pause_s = min(2 * self._pause_s, LONGEST_REDIAL_S)

    def _end_pause(self, is_in_doubt: bool) -> None:
        self._pause = None
        if self.is_kept or is_in_doubt:
            self._dial()
