"""One outgoing connection, made anew whenever it breaks.

ZeroMQ's own reconnection has two faults. A DEALER saves up messages for a dead peer and delivers
them to its replacement, and a socket that was sent an oversized frame never reconnects. So a link
watches its socket, and on any failure reads what has arrived, throws the socket away and dials
again after a pause. Meanwhile messages are dropped. What the watch saw tells the user why.
"""

import asyncio
import itertools
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from .keys import Socket
from .sockets import HIGH_WATER_MARK, Watched

FIRST_REDIAL_S = 0.05
LONGEST_REDIAL_S = 1.0

_FAILURES: dict[int, str] = {
    zmq.EVENT_CONNECT_RETRIED: "nothing is listening at {}",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "{} refused our key",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "{} has another cluster key",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "{} is not a Shoal node",
    zmq.EVENT_DISCONNECTED: "{} closed the connection",
}
_monitor_ids = itertools.count()


class Link:
    def __init__(
        self,
        endpoint: str,
        make_socket: Callable[[], Socket],
        on_frames: Callable[[list[bytes]], None],
    ) -> None:
        self.problem: str | None = None
        self._endpoint = endpoint
        self._make_socket = make_socket
        self._on_frames = on_frames
        self._pause_s = FIRST_REDIAL_S
        self._redial: asyncio.TimerHandle | None = None
        self._topics: list[bytes] = []
        self._dial()

    def send(self, frames: list[bytes]) -> bool:
        return self._redial is None and self._line.send(frames)

    def subscribe(self, topic: bytes) -> None:
        self._topics.append(topic)
        self._set_option(zmq.SUBSCRIBE, topic)

    def unsubscribe(self, topic: bytes) -> None:
        self._topics.remove(topic)
        self._set_option(zmq.UNSUBSCRIBE, topic)

    def close(self) -> None:
        if self._redial:
            self._redial.cancel()
        else:
            self._hang_up()

    def _set_option(self, option: int, value: bytes) -> None:
        if self._redial is None:
            self._line.socket.setsockopt(option, value)
            self._line.look_soon()

    def _dial(self) -> None:
        self._redial = None
        socket = self._make_socket()
        events = sum(_FAILURES) | zmq.EVENT_HANDSHAKE_SUCCEEDED
        monitor = socket.get_monitor_socket(events, f"inproc://monitor-{next(_monitor_ids)}")
        # A monitor that nobody reads freezes every socket of the context.
        self._monitor = Watched(monitor, self._on_event)
        self._line = Watched(socket, self._on_frames)
        for topic in self._topics:
            socket.subscribe(topic)
        socket.connect(self._endpoint)

    def _hang_up(self) -> None:
        self._line.socket.disable_monitor()  # closing without this freezes the context too
        self._monitor.close()
        self._line.close()

    def _on_event(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.problem = None
            self._pause_s = FIRST_REDIAL_S
            return
        self.problem = _FAILURES[event].format(self._endpoint)
        self._line.read(2 * HIGH_WATER_MARK)
        self._hang_up()
        self._redial = asyncio.get_running_loop().call_later(self._pause_s, self._dial)
        self._pause_s = min(2 * self._pause_s, LONGEST_REDIAL_S)
