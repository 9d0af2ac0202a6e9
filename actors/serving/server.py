"""uvicorn, on the gateway's own event loop."""

import asyncio
import socket

import uvicorn

from ..caller import Caller
from .gateway import Gateway
from .metrics import Metrics
from .routes import Admission, Routes

# For the requests in flight when it is stopped.
GRACE_S = 60
# Longer than load balancers keep an idle connection, or it could close under their next request.
KEEP_ALIVE_S = 75


class HttpServer:
    def __init__(
        self, gateway: Gateway, caller: Caller, admission: Admission, listener: socket.socket
    ) -> None:
        config = uvicorn.Config(
            Routes(gateway, Metrics(gateway, caller), admission).app(),
            # It limits the size of headers, and httptools does not.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=GRACE_S,
        )
        self._server = uvicorn.Server(config)
        listener.listen(config.backlog)
        self.running = asyncio.create_task(self._server.serve([listener]))

    async def stop(self) -> None:
        """Takes no new request, and returns when those in flight have their answers."""
        self._server.should_exit = True
        await asyncio.shield(self.running)
