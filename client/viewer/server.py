"""Serving the viewer on a loopback port, from a thread of its own."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import uvicorn

from shoal.client.errors import ShoalError
from shoal.vision.hardware import usable_cores

from .answers import ViewerAnswers
from .indexed_results import IndexedResults
from .results import Viewer
from .web_app import ViewerApp

HOST = "127.0.0.1"
QUERY_THREADS = 8
MAX_IMAGE_THREADS = 6
SHUTDOWN_S = 1
# Without one of these there is no browser with a window, and one for the terminal is no use.
_BROWSER_VARIABLES = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME"


@contextmanager
def listening(port: int) -> Iterator[socket.socket]:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise ShoalError(
            f"cannot listen on {HOST}:{port}: {why}.\nChoose another --port."
        ) from None
    with listener:
        # Connections inherit this. Without it, an answer's body waits 40 ms behind its header.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener


@contextmanager
def serving(indexed: IndexedResults, listener: socket.socket, opens: bool) -> Iterator[Viewer]:
    with ExitStack() as held:
        pools = [
            ThreadPoolExecutor(QUERY_THREADS, "queries"),
            ThreadPoolExecutor(min(max(2, usable_cores()), MAX_IMAGE_THREADS), "images"),
        ]
        for pool in pools:
            held.callback(pool.shutdown, cancel_futures=True)
        answers = held.enter_context(closing(ViewerAnswers(indexed)))
        answers.start_loading()
        app = ViewerApp(answers, *pools)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            # The log would have the token in it.
            access_log=False,
            log_config=None,
            timeout_graceful_shutdown=SHUTDOWN_S,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], name="viewer", daemon=True)
        thread.start()
        held.callback(thread.join)
        held.callback(setattr, server, "should_exit", True)
        port = listener.getsockname()[1]
        if opens and any(map(os.environ.get, _BROWSER_VARIABLES)):
            _open_in_browser(f"http://{HOST}:{port}/?launch={app.launch_code}")
        else:
            app.launch_code = None
        yield Viewer(f"http://{HOST}:{port}/?token={app.token}", port, thread.join)


def _open_in_browser(url: str) -> None:
    """A process of its own keeps the browser's messages off stdout, and Ctrl-C off the browser."""
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-I", "-m", "webbrowser", "-t", url]
    opener = subprocess.Popen(
        command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
    )
    threading.Thread(target=opener.wait, name="browser", daemon=True).start()
