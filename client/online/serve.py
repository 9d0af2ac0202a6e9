"""`shoal serve`: a gateway, with the HTTP server in front of it."""

import ipaddress
import math
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Real

from shoal.actors.deployment.config import MAX_WORKERS
from shoal.actors.deployment.folders import ClusterFolder
from shoal.actors.serving.messages import ScalingConfig
from shoal.bus import NoReply, Refused, Unavailable
from shoal.client.errors import ShoalError, UsageError, require_whole
from shoal.client.folders import as_path
from shoal.client.inputs.text_files import read_lines
from shoal.client.options import PathLike, model_text
from shoal.client.progress import ProgressReporter
from shoal.client.transport.connection import QUICK_TIMEOUT_S

from .session import GatewaySession, ServeConfig, open_session

LEASE_S = 10.0
FOLLOW_S = 1.0
MAX_QUEUE = 100_000


@dataclass(frozen=True)
class HttpConfig:
    host: str
    port: int
    token_file: PathLike | None
    max_queue: int

    def __post_init__(self) -> None:
        require_whole("--port", self.port, 0, 65535)
        require_whole("--max-queue", self.max_queue, 1, MAX_QUEUE)

    def token(self) -> bytes | None:
        if self.token_file is None:
            return None
        lines = list(islice(read_lines(as_path(self.token_file), "token file"), 2))
        if len(lines) != 1 or not lines[0].strip().isprintable():
            raise ShoalError(
                f"the token file {self.token_file} must have one line of UTF-8 text.\n"
                "`openssl rand -hex 32` prints a good one."
            )
        return lines[0].strip().encode()

    @contextmanager
    def bound(self) -> Iterator[socket.socket]:
        """Bind the port without listening yet, so that callers are refused while the models are
        prepared.
        """
        host = self.host.strip().strip("[]")
        try:
            *kind, _, address = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM)[0]
            if not (self.token_file or ipaddress.ip_address(address[0]).is_loopback):
                raise UsageError(
                    f"other machines can reach {self.host}, so it needs --token-file FILE.\n"
                    "Clients then send that file's line as `Authorization: Bearer TOKEN`."
                )
            listener = socket.socket(*kind)
        except (OSError, UnicodeError) as error:
            raise ShoalError(f"cannot listen on {self.host!r}: {error}") from None
        with listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with self.opening():
                listener.bind(address)
            yield listener

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Report a port that is taken.

        Of two servers that bind one port, the second fails only when it listens.
        """
        try:
            yield
        except OSError as error:
            raise ShoalError(
                f"cannot listen on {self.host}:{self.port}: {error.strerror}.\n"
                "Choose another with --host or --port."
            ) from None


class Server:
    """A gateway that is taking requests."""

    def __init__(
        self,
        session: GatewaySession,
        listener: socket.socket,
        reporter: ProgressReporter,
        min_workers: int,
    ) -> None:
        host, self.port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        # The models' names, as the routes have them.
        self.models = [model_info.name for model_info in session.model_infos]
        self.is_embedded = session.deployments is None
        self._session, self._reporter = session, reporter
        self._min_workers = min_workers

    def wait_until_ready(self) -> None:
        """Wait until every model has a worker. Raises `ShoalError` if one cannot be loaded.

        With `min_workers=0` it returns at once, since only a request starts a worker.
        """
        if self._min_workers:
            self._session.wait_until_ready(lambda why: self._reporter.note(f"Not ready: {why}"))

    def wait(self) -> None:
        """Wait for ever. Raises if the gateway fails."""
        while True:
            self._session.connection.require_life(wait_s=3600)


def scaling_config(
    min_workers: int,
    max_workers: int | None,
    batch_share: float,
    idle_timeout_s: float,
    start_timeout_s: float,
) -> ScalingConfig:
    require_whole("--min-workers", min_workers, 0, MAX_WORKERS)
    if max_workers is not None:
        require_whole("--max-workers", max_workers, max(1, min_workers), MAX_WORKERS)
    if not (isinstance(batch_share, Real) and 0 <= batch_share <= 0.9):
        raise UsageError("--batch-share must be from 0 to 0.9")
    for name, seconds in [("idle", idle_timeout_s), ("start", start_timeout_s)]:
        if not (isinstance(seconds, Real) and 0 < seconds < math.inf):
            raise UsageError(f"--{name}-timeout must be above 0")
    timeouts_s = float(idle_timeout_s), float(start_timeout_s)
    most = max_workers and int(max_workers)
    return ScalingConfig(int(min_workers), most, float(batch_share), *timeouts_s)


@contextmanager
def serve(
    folder: ClusterFolder,
    timeout_s: float,
    config: ServeConfig,
    http_config: HttpConfig,
    reporter: ProgressReporter,
) -> Iterator[Server]:
    from shoal.actors.serving.api.http import (
        Admission,  # slow, and only this command needs them
        HttpServer,
    )

    token = http_config.token()
    with (
        http_config.bound() as listener,
        open_session(folder, timeout_s, config, reporter) as session,
    ):
        connection, gateway, stop = session.connection, session.gateway, threading.Event()
        aliases = {
            os.path.basename(model_text(model)).strip().lower(): model_info.name.lower()
            for model, model_info in zip(config.models, session.model_infos, strict=True)
        }
        _note_a_lack_of_slots(session, config.scaling, reporter)
        admission = Admission(aliases, http_config.max_queue, token)
        server = Server(session, listener, reporter, config.scaling.min_workers)
        with http_config.opening():
            listener.listen()
        http = connection.call(
            lambda: HttpServer(gateway, connection.leader_client, admission, listener)
        )
        following = session, config, reporter, stop
        threading.Thread(target=_follow_versions, args=following, daemon=True).start()
        try:
            yield server
        finally:
            stop.set()
            connection.run(http.stop())
            connection.run(gateway.leave())
            with suppress(Refused, NoReply):  # the claims lapse by themselves
                if session.deployments:
                    session.deployments.release(QUICK_TIMEOUT_S)


def _note_a_lack_of_slots(
    session: GatewaySession, scaling: ScalingConfig, reporter: ProgressReporter
) -> None:
    members = session.connection.survey(session.connection.reach()).members
    most = max(
        (member.slots for member in members if member.is_present and not member.is_guest), default=0
    )
    if most < (scaling.max_workers or scaling.min_workers):
        reporter.note(
            f"The workers of a node are limited by its slots, and none has more than {most}; "
            "see `shoal up --workers`."
        )


def _follow_versions(
    session: GatewaySession, config: ServeConfig, reporter: ProgressReporter, stop: threading.Event
) -> None:
    """Switch to new versions of added models.

    It runs on a thread, since one may have to be converted.
    """
    while (deployments := session.deployments) and not stop.wait(FOLLOW_S):
        for model in config.models:
            try:
                deployments.keep_only(session.connection.call(session.gateway.served_keys))
                if model_info := deployments.newer(model_text(model)):
                    session.connection.call(partial(session.gateway.offer, model_info))
            except (Unavailable, NoReply):
                break
            except (ShoalError, Refused, OSError) as error:
                reporter.note(f"Cannot switch to the new version of {model_text(model)}: {error}")
            except CancelledError:  # the connection has closed
                return
            except RuntimeError:
                if not stop.is_set():
                    raise
