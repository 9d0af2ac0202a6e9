"""Runs a node inside a pilot's allocation: `python -m shoal.actors.pilot_node FOLDER BEGAN`.

`pilots/bootstrap.py` says what the folder holds. BEGAN is the Unix time at which the allocation
started. Scripts that wait in a scheduler's queue name this module, so it must not move.
"""

import asyncio
import gc
import logging
import os
import secrets
import signal
import socket
import sys
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from shoal.bus import Fatal, Refused
from shoal.bus.atomic_files import require_format
from shoal.bus.logs import log_to_stderr, node_level
from shoal.bus.supervisor import describe
from shoal.vision.hardware import usable_cores

from .deployment.config import LOOPBACK, HostPort
from .deployment.folders import ClusterFolder, DataFolder, cache_folder
from .node import GOODBYE_TIMEOUT_S, Node, NodeConfig
from .pilots.bootstrap import FORMAT, JOIN_CONFIG, RAY_CORES, JoinConfig, remove_key_after_last_node
from .pilots.lifecycle import LifecycleConfig, PilotLifecycle
from .pilots.messages import PILOT_LIFECYCLE

# Where each launcher says which of an allocation's nodes this is; and each scheduler, its cores.
RANKS = "SLURM_PROCID", "FLUX_TASK_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
GRANTS = {"slurm": "SLURM_CPUS_ON_NODE", "pbs": "NCPUS", "ray": RAY_CORES}

log = logging.getLogger("shoal.node")


def config_for(folder: ClusterFolder, join_config: JoinConfig) -> NodeConfig:
    spec, name = join_config.spec, join_config.name
    if spec.nodes > 1:
        name += f"-{next(filter(None, map(os.environ.get, RANKS)), secrets.token_hex(2))}"
    granted = os.environ.get(GRANTS.get(spec.backend, ""))
    return NodeConfig(
        name=name,
        key=folder.key(),
        data=DataFolder(folder.path / "data" / name),
        model_cache=cache_folder(),
        cluster=folder,
        seeds={peer: place.endpoints for peer, place in folder.config().places.items()},
        # Only its own children dial it.
        place=HostPort(LOOPBACK, 0),
        slots=spec.cores or int(granted or usable_cores()),
        is_guest=True,
        is_pilot=True,
    )


async def serve(
    folder: ClusterFolder, join_config: JoinConfig, began_at: float
) -> tuple[str, bool]:
    """Run the node until it stops. Return the reason, and whether that is a failure."""
    config, loop = config_for(folder, join_config), asyncio.get_running_loop()
    stopped: asyncio.Future[tuple[str, bool]] = loop.create_future()
    ends_at = began_at + join_config.spec.walltime_s
    if join_config.spec.backend == "slurm":  # which may have granted less
        ends_at = min(ends_at, float(os.environ.get("SLURM_JOB_END_TIME") or "inf"))
    lifecycle = LifecycleConfig(
        tag=join_config.tag,
        slots=config.slots,
        walltime_s=ends_at - began_at,
        age_s=time.time() - began_at,
        lost_timeout_s=join_config.spec.lost_timeout_s,
        is_loopback=all(place.is_loopback for place in folder.config().places.values()),
        has_key=folder.key_file.exists,
        on_exit=lambda why, is_failure: stopped.set_result((why, is_failure)),
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, setattr, lifecycle, "is_terminating", True)
    async with AsyncExitStack() as closing:
        closing.enter_context(config.data.held_by(config.name))
        node = Node.open(config, closing)
        node.runtime.start(
            PILOT_LIFECYCLE,
            lambda ctx: PilotLifecycle(ctx, config.seeds, lifecycle),
            max_restarts=0,
        )
        log.info("%s started on %s; slots: %d", config.name, socket.gethostname(), config.slots)
        gc.freeze()
        either: list[asyncio.Future[Any]] = [stopped, node.runtime.failed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not stopped.done():
            raise Fatal(describe(node.runtime.failed.result()))
        goodbye = asyncio.create_task(node.say_goodbye())
        await asyncio.wait([goodbye], timeout=GOODBYE_TIMEOUT_S)
        goodbye.cancel()
    return stopped.result()


def main() -> None:
    path, began = sys.argv[1:]
    nodes = 1
    try:
        log_to_stderr(node_level())
        content = Path(path, JOIN_CONFIG).read_bytes()
        require_format(msgspec.json.decode(content)["format"], FORMAT, "the allocation")
        join_config = msgspec.json.decode(content, type=JoinConfig)
        nodes = join_config.spec.nodes
        why, is_failure = asyncio.run(serve(ClusterFolder(Path(path)), join_config, float(began)))
    except (Refused, Fatal, OSError) as error:
        sys.exit(str(error))
    finally:
        with suppress(OSError):  # the folder has been cleared already
            remove_key_after_last_node(Path(path), nodes)
    if is_failure:
        sys.exit(why)
    log.info("stopped, since %s", why)


if __name__ == "__main__":
    main()
