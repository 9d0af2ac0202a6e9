"""Wires one node's actors together: its storage, its sockets, and who runs on them."""

import shutil
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Self

from ..bus import Address, Runtime
from ..bus.keys import ClusterKey
from ..bus.machine import Machine, Parent
from ..bus.zeromq import ZeroMQTransport
from .coordinator.actor import Coordinator
from .coordinator.messages import COORDINATOR
from .election.log import Log
from .election.messages import LOG
from .election.storage import LogStorage, SqliteLog
from .inference.library import Library
from .inference.manager import Manager
from .inference.messages import LIBRARY, MANAGER
from .inference.resources import WorkerPlan
from .replication.messages import STORE
from .replication.storage import BlobFolder, BlobStorage
from .replication.store import Store

EPOCH = 0
LOG_FILE = "log.sqlite"


@dataclass(frozen=True)
class NodeConfig:
    name: str
    key: ClusterKey
    data_folder: Path
    model_cache: Path


class Node:
    """The actors of a node, on any runtime and any storage."""

    def __init__(self, runtime: Runtime, log: LogStorage, blobs: BlobStorage, cache: Path) -> None:
        self.runtime = runtime
        runtime.start(LOG, lambda ctx: Log(ctx, log))
        runtime.start(STORE, lambda ctx: Store(ctx, blobs))
        runtime.start(COORDINATOR, Coordinator)
        runtime.start(LIBRARY, lambda ctx: Library(ctx, cache))

    @classmethod
    def open(cls, config: NodeConfig, closing: AsyncExitStack) -> Self:
        """A real node, listening on loopback. It stops when `closing` is closed."""
        logs = config.data_folder / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        blobs = BlobFolder(config.data_folder / "blobs")
        log = SqliteLog(config.data_folder / LOG_FILE)
        closing.callback(log.close)
        transport = ZeroMQTransport(config.name, config.key)
        closing.callback(transport.close)
        parent = Parent(config.name, transport.listen(), config.key, EPOCH, logs)
        runtime = Runtime(config.name, transport, Machine(parent), Random(), EPOCH)
        closing.push_async_callback(runtime.stop)
        return cls(runtime, log, blobs, config.model_cache)

    def start_computing(self, plan: WorkerPlan) -> None:
        """Until this is called, the node only stores and coordinates."""
        coordinator = Address(self.runtime.peer, COORDINATOR)
        self.runtime.start(MANAGER, lambda ctx: Manager(ctx, coordinator, plan))


def erase_data(data_folder: Path) -> None:
    """The log goes first: blobs without it are harmless, but it would miss them."""
    for file in sorted(data_folder.glob(f"{LOG_FILE}*"), reverse=True):
        file.unlink()
    shutil.rmtree(data_folder, ignore_errors=True)
