"""The gateway's HTTP connections: a limit on their number, and on how long a client may stall.

uvicorn accepts without limit, and times a connection out only between requests. So connections are
accepted here. At the limit, the one that has waited longest for its client makes way for a new one;
if none has stalled, new ones wait in the kernel's queue, where they take no descriptor.
"""

import asyncio
import logging
import socket
from collections import OrderedDict
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from shoal.bus.limits import is_shortage, spare_open_files

MAX_CONNECTIONS = 4096
# For a new connection to send the headers of its first request.
FIRST_REQUEST_TIMEOUT_S = 10.0
# Longer than load balancers keep an idle connection, or it could close under their next request.
KEEP_ALIVE_S = 75
# A connection is not closed to make way unless its client has stalled for this long.
STALLED_S = 0.5
# Fewer bytes are no progress, or a client could keep its place by sending one at a time.
PROGRESS_BYTES = 4096
SWEEP_EVERY_S = 1.0
RETRY_ACCEPT_S = 0.02

log = logging.getLogger(__name__)


def connection_limit() -> int:
    """Return the most connections to accept. Half of the spare descriptors are left for the bus."""
    return max(1, min(MAX_CONNECTIONS, spare_open_files() // 2))


class HttpConnection(H11Protocol):
    """uvicorn's HTTP/1.1, which limits the size of headers, and a record of the client's pace."""

    def __init__(self, server: uvicorn.Server, by_progress: "OrderedDict[HttpConnection, float]"):
        super().__init__(server.config, server.server_state, {})
        self._by_progress = by_progress
        self._bytes_since_progress = 0
        by_progress[self] = self.loop.time()

    @property
    def waits_for_client(self) -> bool:
        """Whether the client is due to send a request or the rest of one, or to read an answer."""
        if not self.transport:
            return False
        if not self.cycle or self.flow.write_paused or self.transport.is_closing():
            return True
        return self.cycle.more_body or self.cycle.response_complete

    @property
    def timeout_s(self) -> float:
        return KEEP_ALIVE_S if self.cycle else FIRST_REQUEST_TIMEOUT_S

    def data_received(self, data: bytes) -> None:
        earlier_request = self.cycle
        super().data_received(data)
        self._bytes_since_progress += len(data)
        if self.cycle is not earlier_request or self._bytes_since_progress >= PROGRESS_BYTES:
            self._note_progress()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_progress()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._by_progress.pop(self, None)
        super().connection_lost(exc)

    def abort(self) -> None:
        """Close at once. An orderly close would wait for the client to read what is left."""
        del self._by_progress[self]
        self.transport.abort()

    def _note_progress(self) -> None:
        self._bytes_since_progress = 0
        if self in self._by_progress:
            self._by_progress[self] = self.loop.time()
            self._by_progress.move_to_end(self)


class Acceptor:
    """Accepts a listening socket's connections for a uvicorn server."""

    def __init__(self, server: uvicorn.Server, listener: socket.socket, limit: int) -> None:
        self._server, self._listener, self._limit = server, listener, limit
        self._loop = asyncio.get_running_loop()
        # Each open connection with the time of its last progress, the earliest first.
        self._by_progress: OrderedDict[HttpConnection, float] = OrderedDict()
        self._opening: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        """Accept connections and time out stalled ones, until cancelled."""
        self._listener.setblocking(False)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_accepting())
            group.create_task(self._keep_sweeping())

    async def _keep_accepting(self) -> None:
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(self._listener)
            except OSError as error:  # unless it is a shortage, one client has gone
                if is_shortage(error):
                    log.warning("The gateway cannot accept a connection: %s.", error.strerror)
                    self._close_most_stalled()
                await asyncio.sleep(RETRY_ACCEPT_S)
                continue
            self._open(accepted)
            while len(self._by_progress) > self._limit:
                has_closed_one = self._close_most_stalled()
                # An aborted connection's descriptor is freed on the loop's next turn.
                await asyncio.sleep(0 if has_closed_one else RETRY_ACCEPT_S)

    def _open(self, accepted: socket.socket) -> None:
        connection = HttpConnection(self._server, self._by_progress)
        task = asyncio.create_task(self._loop.connect_accepted_socket(lambda: connection, accepted))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _close_most_stalled(self) -> bool:
        """Close the connection that has waited longest for its client.

        Returns whether there was one.
        """
        for connection, progress_at in self._by_progress.items():
            if self._loop.time() < progress_at + STALLED_S:
                break
            if connection.waits_for_client:
                connection.abort()
                return True
        return False

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            now = self._loop.time()
            for connection, progress_at in list(self._by_progress.items()):
                if connection.waits_for_client and now > progress_at + connection.timeout_s:
                    connection.abort()
