"""Runs a node as a process, with its config, its folder lock, its log file and its signal handlers.

Run as a module, it detaches, and prints `READY` when it is listening, or `FAILED` and the cause.
"""

import asyncio
import ctypes
import faulthandler
import gc
import logging
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from shoal.bus import Fatal, Refused
from shoal.bus.logs import FORMAT, RateLimit, node_level
from shoal.bus.os_host import STDERR_LOG
from shoal.bus.supervisor import describe
from shoal.vision.hardware import usable_cores

from .deployment.config import ClusterConfig
from .deployment.folders import ClusterFolder, DataFolder
from .node import GOODBYE_TIMEOUT_S, Node, NodeConfig

READY = "ready"
FAILED = "failed"
LOG_BYTES = 5 << 20
OLD_LOGS = 3
M_ARENA_MAX = -8  # from glibc's malloc.h

log = logging.getLogger("shoal.node")


def node_config(
    folder: ClusterFolder, name: str, cache: Path, is_joining: bool = False
) -> NodeConfig:
    """Build the config of the node `name`.

    With `is_joining`, it may rejoin a cluster that it has left.
    """
    config = folder.config()
    entry, slots = config.nodes[name], _slots(folder, config, name)
    key = folder.key()
    if key.role == "site" and not (key.name == name and entry.guest):
        raise Refused(f"the key in {folder.path} can start only the site {key.name}, as a guest")
    return NodeConfig(
        name=name,
        key=key,
        data=folder.data(name, config),
        model_cache=cache,
        cluster=folder,
        seeds={peer: place.endpoints for peer, place in config.places.items() if peer != name},
        place=entry.place,
        bind=entry.bind or (None if entry.guest else config.bind) or entry.place.default_bind,
        slots=slots[name],
        threads=max(1, usable_cores() // max(1, sum(slots.values()))),
        worker_port=config.worker_port_of(name),
        is_guest=entry.guest,
        replace_after_s=config.replace_after_s,
        allowed_data=tuple(folder.path / os.path.expanduser(path) for path in entry.allow_data),
        join_token=secrets.token_hex(4) if is_joining else "",
        log_level=node_level(entry.log_level or config.log_level),
    )


def run_node(config: NodeConfig, on_ready: Callable[[], None], log_to_stderr: bool) -> None:
    """Run the node until it is told to stop. Raise `Refused` or `Fatal` if it fails."""
    # Otherwise each thread that has moved a file keeps megabytes of its own, for good.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    data = config.data
    with ExitStack() as holding:
        try:
            holding.enter_context(data.held_by(config.name))
            holding.enter_context(_logging_to(data, config.log_level, log_to_stderr))
            data.last_error.unlink(missing_ok=True)
            if config.join_token:
                data.retired_mark.unlink(missing_ok=True)
        except OSError as error:
            raise Refused(f"cannot use {data.path}: {error.strerror}") from error
        try:
            asyncio.run(_serve_until_stopped(config, on_ready))
        except (Refused, Fatal) as error:
            log.error("stopped: %s", error)
            with suppress(OSError):
                data.last_error.write_text(str(error), errors="replace")
            raise
        log.info("stopped")


async def _serve_until_stopped(config: NodeConfig, on_ready: Callable[[], None]) -> None:
    async with AsyncExitStack() as closing:
        try:
            node = Node.open(config, closing)
        except OSError as error:
            place = error.filename or config.data.path
            raise Refused(f"cannot use {place}: {error.strerror}") from error
        failed = node.runtime.failed
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, node.stop_wanted.set)
        failed.add_done_callback(lambda _: node.stop_wanted.set())
        log.info(
            "%s started at %s, with id %s, as pid %d",
            config.name,
            config.place,
            node.me.id,
            node.me.pid,
        )
        gc.freeze()  # or each full collection walks every module, and holds up the heartbeats
        on_ready()
        await node.stop_wanted.wait()
        either: list[asyncio.Future[Any]] = [failed, asyncio.create_task(node.say_goodbye())]
        await asyncio.wait(either, timeout=GOODBYE_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        either[1].cancel()
        if failed.done():
            raise Fatal(describe(failed.result())) from failed.result()


def _slots(folder: ClusterFolder, config: ClusterConfig, name: str) -> dict[str, int]:
    """The worker slots of each node on this node's host. Nodes without a setting share the rest."""
    here = config.nodes[name].place
    claims = {
        other: config.workers if entry.workers is None else entry.workers
        for other, entry in config.nodes.items()
        if entry.address
        and (entry.place.host == here.host or (entry.place.is_loopback and here.is_loopback))
        and (other == name or not folder.data(other, config).retired_mark.exists())
    }
    sharing = [other for other, claim in claims.items() if claim is None]
    share, left_over = divmod(
        usable_cores() - sum(filter(None, claims.values())), len(sharing) or 1
    )
    shares = {
        other: max(1, share + 1 if index < left_over else share)
        for index, other in enumerate(sharing)
    }
    return {other: shares[other] if claim is None else claim for other, claim in claims.items()}


@contextmanager
def _logging_to(data: DataFolder, level: int, and_stderr: bool) -> Iterator[None]:
    data.logs.mkdir(exist_ok=True)
    file = RotatingFileHandler(data.log_file, "a", LOG_BYTES, OLD_LOGS, "utf-8", errors="replace")
    # By way of a thread, so that a slow disk holds up nothing else.
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    listener = QueueListener(records, file, *([logging.StreamHandler()] if and_stderr else []))
    handler = QueueHandler(records)
    handler.setFormatter(logging.Formatter(FORMAT))
    handler.addFilter(RateLimit())
    shoal = logging.getLogger("shoal")
    shoal.setLevel(shoal.level or level)  # `--debug` has set it already
    loggers = shoal, logging.getLogger("asyncio")
    for logger in loggers:
        logger.addHandler(handler)
    listener.start()
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        listener.stop()
        file.close()


def main() -> None:
    folder, name, cache, mode = sys.argv[1:]
    # An orphan leaves no zombie with whoever started it.
    if os.fork():
        os._exit(0)

    def detach() -> None:
        # For what Python's logging never sees, such as a crash in native code.
        with (config.data.logs / STDERR_LOG).open("ab") as output:
            print(READY, flush=True)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
        faulthandler.enable()

    try:
        config = node_config(ClusterFolder(Path(folder)), name, Path(cache), mode == "join")
        run_node(config, detach, log_to_stderr=False)
    except (Refused, Fatal) as error:
        sys.exit(f"{FAILED}\n{error}")


if __name__ == "__main__":
    main()
