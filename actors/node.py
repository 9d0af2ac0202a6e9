"""Wires one node's actors together: its storage, its sockets, and who runs on them."""

import asyncio
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Protocol, Self

from msgspec.structs import replace

from shoal.bus import FILES, Endpoints, Epoch, Runtime, host_and_port
from shoal.bus.keyring import KEYS, Keyring
from shoal.bus.keys import ClusterKey
from shoal.bus.limits import raise_open_file_limit, require_room
from shoal.bus.os_host import OsHost, ParentInfo
from shoal.bus.zeromq import ZeroMQTransport
from shoal.vision.gpus import try_gpus_in_child
from shoal.vision.hardware import capabilities, total_memory_bytes, usable_cores
from shoal.vision.images.decode_budget import budget_environment
from shoal.vision.installation import is_light

from .access import rules
from .access.key_lookup import KeyLookup
from .coordinator.actor import Coordinator
from .coordinator.messages.batches import MANAGER
from .coordinator.messages.jobs import COORDINATOR
from .deployment.config import LOOPBACK, PORTS_PER_NODE, REPLACE_AFTER_S, HostPort
from .deployment.environment import LocalEnvironment
from .deployment.folders import ClusterFolder, DataFolder
from .election.actor import RaftActor
from .election.entries import LogLimits
from .election.messages import LOG, VOTER_MANAGER, TransferLeadership, Voter
from .election.opening import Opened, open_log, open_private_log
from .election.rows import PersistedState
from .election.storage import LogStorage, SqliteLog
from .election.voter_manager import BootstrapConfig, VoterManager
from .federation.client import Clients
from .federation.cloud import Cloud
from .federation.edge import Edges
from .federation.messages import CLOUD
from .federation.weight_transfer import WeightServer
from .federation.wire import CLIENTS, EDGES, WEIGHT_SERVER
from .inference.api.worker_plan import WorkerPlan
from .inference.conversion.model_preparer import ModelPreparer
from .inference.manager.actor import WorkerManager
from .inference.messages import MODEL_PREPARER, REGISTRY
from .inference.registry.actor import ModelRegistry
from .membership.actor import Membership, PeerSource
from .membership.guest import Guest
from .membership.messages import MEMBERSHIP, Leave, Member
from .monitoring.events import EventLog
from .monitoring.messages import EVENT_LOG, NODE_ADMIN, emit_event
from .monitoring.node_admin import NodeAdmin, NodeProbe
from .pilots.autoscaler import PilotAutoscaler
from .pilots.messages import PILOT_AUTOSCALER, SUBMIT_AGENT
from .pilots.submit_agent import SubmitAgent
from .replication.catalog.actor import CatalogActor
from .replication.messages import CATALOG, STORE, holder_of
from .replication.server.blob_server import BlobServer
from .replication.server.node_store import NodeStore
from .replication.server.staging import Staging, StagingFolder
from .replication.server.storage import BlobFolder, BlobStorage
from .settings.actor import Settings
from .settings.messages import SETTINGS
from .tasks.messages import TASK_MANAGER
from .tasks.runner_pool import RunnerConfig
from .tasks.task_manager import TaskManager

# The actors that keep a `ReplicatedState`. A snapshot waits for each of them.
READERS = SETTINGS, COORDINATOR, CATALOG, REGISTRY, PILOT_AUTOSCALER
# For the last messages to leave: a closing socket drops what it holds.
GOODBYE_S = 0.1
# How long the node's owner waits for `say_goodbye`.
GOODBYE_TIMEOUT_S = 3.0
# The open files and threads that a node with one child process needs.
NODE_OPEN_FILES = 48
NODE_THREADS = 12


class NodeEnvironment(BootstrapConfig, PeerSource, NodeProbe, Protocol):
    """All that a node's actors ask of its machine and folders. The simulator has its own."""


@dataclass(frozen=True)
class NodeConfig:
    name: str
    key: ClusterKey
    data: DataFolder
    model_cache: Path
    # The defaults make a node that is a cluster by itself, on free ports.
    cluster: ClusterFolder | None = None
    seeds: Mapping[str, Endpoints] = field(default_factory=dict)
    place: HostPort = field(default=HostPort(LOOPBACK, 0))
    bind: str = LOOPBACK
    slots: int = 0
    # For each worker.
    threads: int = 1
    worker_port: int | None = None
    is_guest: bool = False
    is_pilot: bool = False
    replace_after_s: float = REPLACE_AFTER_S
    # At a federated site: the only folders that trainings may read.
    allowed_data: tuple[Path, ...] = ()
    # See `Member.join_token`.
    join_token: str = ""
    log_level: int = logging.INFO

    @property
    def is_site(self) -> bool:
        return self.key.role == "site"


class Node:
    """The actors of a node, on any runtime and any storage."""

    def __init__(
        self,
        runtime: Runtime,
        me: Member,
        environment: NodeEnvironment,
        cache: Path,
        key: ClusterKey,
    ) -> None:
        self.runtime, self.me, self._environment, self._key = runtime, me, environment, key
        # Set to have the node's owner stop it.
        self.stop_wanted = asyncio.Event()
        # Whom to ask for the leader. A node that gossips asks itself.
        self._seeds = environment.known_peers() if me.is_guest else {me.name: me.endpoints}
        membership = Guest if me.is_guest else Membership
        runtime.start(EVENT_LOG, EventLog)
        runtime.start(MEMBERSHIP, lambda ctx: membership(ctx, me, environment))
        runtime.start(NODE_ADMIN, lambda ctx: NodeAdmin(ctx, environment, self.stop_wanted))
        if not me.is_site:
            runtime.start(MODEL_PREPARER, lambda ctx: ModelPreparer(ctx, cache))

    @classmethod
    def open(cls, config: NodeConfig, closing: AsyncExitStack) -> Self:
        """Start a node on real sockets and disks. It stops when `closing` is closed."""
        name, data, (host, port) = config.name, config.data, config.place
        is_embedded = config.cluster is None
        raise_open_file_limit()
        require_room("a node", NODE_OPEN_FILES, NODE_THREADS)
        data.logs.mkdir(parents=True, exist_ok=True)
        blobs = BlobFolder(data.path / "blobs", keeps_reserve=not is_embedded)
        log = SqliteLog(data.log_database)
        closing.callback(log.close)
        saved, damage = _open_log(log, config)
        transport = ZeroMQTransport(name, config.key)
        closing.callback(transport.close)
        epoch = Epoch(follows_newest=True) if config.is_guest else Epoch(saved.hard_state.epoch)
        own = transport.listen(
            config.bind, *(port and port + index for index in range(PORTS_PER_NODE))
        )
        budget = budget_environment(data.decode_lock, usable_cores(), total_memory_bytes())
        host_machine = OsHost(ParentInfo(name, own, config.key, data.logs, budget))
        runtime = Runtime(name, transport, host_machine, Random(), epoch)
        # An embedded node's user is there to read the error, and would otherwise see it hang.
        runtime.waits_out_shortages = not is_embedded
        closing.push_async_callback(runtime.stop)
        runtime.restrict(rules.at_a_site if config.is_site else rules.at_a_node)
        me = Member(
            name=name,
            id=saved.hard_state.id,
            endpoints=replace(config.place.endpoints, key=own.key) if port else own,
            host=host,
            pid=os.getpid(),
            data_dir="" if config.is_site else str(data.path),
            slots=0 if config.is_site else config.slots,
            is_guest=config.is_guest,
            is_pilot=config.is_pilot,
            is_site=config.is_site,
            training_slots=config.slots if config.is_site else 0,
            join_token=config.join_token,
            is_light=is_light(),
        )
        environment = LocalEnvironment(name, data, config.cluster, config.seeds)
        node = cls(runtime, me, environment, config.model_cache, config.key)
        node.start_checking_keys(transport.keyring)
        if damage:
            text = f"the log of {name} was damaged: {damage}. It is set aside, to be refilled"
            emit_event(runtime.context("opening"), text, is_warning=True)
        if not config.is_guest:
            # An embedded node's data is erased whole, and its user is there to read an error.
            limits = LogLimits(waits_for_space=not is_embedded)
            node.start_storing(log, saved, blobs, config.replace_after_s, limits, not is_embedded)
        node.start_fetching(blobs, StagingFolder(data.staging, blobs))
        if me.slots:
            node.start_computing(_worker_plan(config, runtime))
        if me.slots and config.cluster:
            node.start_tasks(
                RunnerConfig(
                    0 if me.is_light else config.slots,
                    config.threads,
                    config.cluster.path,
                    config.model_cache,
                    config.is_pilot,
                    hosts=(host, *(_host_of(seed) for seed in config.seeds.values())),
                )
            )
        if config.cluster:
            allowed_data = config.allowed_data if config.is_site else None
            node.start_training(
                data.staging, data.edge_checkpoints, config.slots, config.threads, allowed_data
            )
        if config.cluster and not config.is_guest:
            node.start_submitting(data.pilots, config.cluster.key_file)
        return node

    def start_checking_keys(self, keyring: Keyring) -> None:
        """Admit sites and allocations, for as long as the leader accepts their keys."""
        self.runtime.start(KEYS, lambda ctx: KeyLookup(ctx, self._seeds, keyring))

    def start_storing(
        self,
        log: LogStorage,
        saved: PersistedState,
        blobs: BlobStorage,
        replace_after_s: float,
        limits: LogLimits,
        has_replication_manager: bool = True,
    ) -> None:
        """Take part in the log and the store, as every node but a guest does."""
        runtime, voter = self.runtime, Voter(self.me.id, self.me.name, self.me.host)
        # A list that is emptied, so that entries do not stay in memory after a snapshot.
        loaded = [saved]
        runtime.start(LOG, lambda ctx: RaftActor(ctx, voter, log, loaded.pop(), READERS, limits), 0)
        runtime.start(
            VOTER_MANAGER, lambda ctx: VoterManager(ctx, self._environment, replace_after_s)
        )
        runtime.start(SETTINGS, Settings)
        runtime.start(COORDINATOR, Coordinator)
        runtime.start(CATALOG, lambda ctx: CatalogActor(ctx, has_replication_manager))
        runtime.start(FILES, lambda ctx: BlobServer(ctx, holder_of(voter.name, voter.id), blobs))
        runtime.start(REGISTRY, ModelRegistry)
        runtime.start(PILOT_AUTOSCALER, lambda ctx: PilotAutoscaler(ctx, self._key))

    def start_fetching(self, blobs: BlobStorage, staging: Staging) -> None:
        """Let this node's actors use the store, as a guest's do too."""
        is_guest = self.me.is_guest
        self.runtime.start(STORE, lambda ctx: NodeStore(ctx, self._seeds, blobs, staging, is_guest))

    def start_computing(self, plan: WorkerPlan) -> None:
        """Take batches and online requests.

        Until this is called, the node only stores and coordinates.
        """
        self.runtime.start(MANAGER, lambda ctx: WorkerManager(ctx, self._seeds, plan))

    def start_tasks(self, runner_config: RunnerConfig) -> None:
        """Take tasks, which run in the same slots as batches."""
        self.runtime.start(TASK_MANAGER, lambda ctx: TaskManager(ctx, self._seeds, runner_config))

    def start_training(
        self,
        staging: Path,
        edge_checkpoints: Path,
        slots: int,
        threads: int,
        allowed_data: tuple[Path, ...] | None = None,
    ) -> None:
        """Take part in trainings.

        A site gives `allowed_data`; elsewhere, trainers may read any folder.
        """
        runtime, seeds, slots = self.runtime, self._seeds, 0 if self.me.is_light else slots
        runtime.start(WEIGHT_SERVER, WeightServer)
        runtime.start(EDGES, lambda ctx: Edges(ctx, seeds, staging, edge_checkpoints))
        runtime.start(
            CLIENTS, lambda ctx: Clients(ctx, seeds, staging, slots, threads, allowed_data)
        )
        if not self.me.is_guest:
            runtime.start(CLOUD, lambda ctx: Cloud(ctx, staging))

    def start_submitting(self, folder: Path, key_file: Path) -> None:
        """Submit and cancel pilots' allocations when the leader asks."""
        self.runtime.start(
            SUBMIT_AGENT, lambda ctx: SubmitAgent(ctx, self._seeds, folder, key_file)
        )

    async def say_goodbye(self) -> None:
        """Hand over leadership and leave the gossip, so that others need not wait for a timeout."""
        ctx = self.runtime.context("goodbye")
        if not self.me.is_guest:
            await ctx.ask(ctx.local(LOG), TransferLeadership())
        await ctx.ask(ctx.local(MEMBERSHIP), Leave())
        await ctx.sleep(GOODBYE_S)


def _host_of(endpoints: Endpoints) -> str:
    return HostPort.parse(host_and_port(endpoints.messages)).host


def _open_log(log: LogStorage, config: NodeConfig) -> Opened:
    new_id = secrets.token_hex(8)
    if config.cluster is None:
        return Opened(open_private_log(log, config.data.log_database, new_id))
    has_peers = config.is_guest or bool(config.seeds or config.data.peers())
    return open_log(log, config.name, new_id, has_peers)


def _worker_plan(config: NodeConfig, runtime: Runtime) -> WorkerPlan:
    gpus = try_gpus_in_child()
    if gpus.obstacle:
        text = f"this node computes on its CPU, since {gpus.obstacle}"
        emit_event(runtime.context("gpus"), text, is_warning=True)
    return WorkerPlan(
        workers=config.slots,
        threads=config.threads,
        gpus=gpus.count,
        capabilities=capabilities(gpus.count),
        bind=config.bind,
        first_port=config.worker_port,
        has_worker_per_gpu=gpus.count > 0,
    )
