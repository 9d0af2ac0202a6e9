"""A client's connection to a cluster. It needs no port, and finds the leader through any node."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from random import Random
from typing import Any, TypeVar

from msgspec.structs import replace

from shoal.actors.deployment.config import ClusterConfig
from shoal.actors.deployment.folders import ClusterFolder
from shoal.actors.election.api.leader_client import LeaderClient
from shoal.actors.election.messages import VOTER_MANAGER, ClusterView, GetClusterView
from shoal.actors.monitoring.messages import EVENT_LOG, EVENTS_TOPIC, EmitEvent
from shoal.bus import (
    Actor,
    Address,
    Context,
    Endpoints,
    Epoch,
    Fatal,
    NoReply,
    Refused,
    Request,
    Runtime,
    Unavailable,
    handles,
)
from shoal.bus.keyring import WITHDRAWN
from shoal.bus.message import ReplyT
from shoal.bus.os_host import OsHost
from shoal.bus.supervisor import describe
from shoal.bus.zeromq import ZeroMQTransport
from shoal.client.errors import public_errors

from .embedded import EmbeddedNode
from .loop_thread import on_own_loop

# For asking a node that may be gone.
QUICK_TIMEOUT_S = 2.0
# Long enough for every address to have refused twice, which tells a wrong key from a dead node.
SURE_OF_ABSENCE_S = 0.4
POLL_S = 0.05
TICK_S = 0.25
LISTENER = "listener"

T = TypeVar("T")
ActorT = TypeVar("ActorT", bound=Actor)


class Listener(Actor):
    def __init__(self, ctx: Context, heard: threading.Event) -> None:
        super().__init__(ctx)
        self._heard = heard

    @handles(EmitEvent)
    def _on_note(self, _: EmitEvent) -> None:
        self._heard.set()


class Connection:
    """A connection with its own event loop. Its methods block, so call them from other threads."""

    def __init__(
        self,
        folder: ClusterFolder,
        config: ClusterConfig,
        timeout_s: float,
        closing: AsyncExitStack,
        embedded: EmbeddedNode | None = None,
    ) -> None:
        self.folder, self.config, self.timeout_s = folder, config, timeout_s
        # Set whenever a node that was passed to `follow_events` emits an event.
        self.heard = threading.Event()
        self._loop = asyncio.get_running_loop()
        key = embedded.key if embedded else folder.key()
        # A site's key works only under names that begin with the site's.
        prefix = f"{key.name}.client" if key.role == "site" else "client"
        name = f"{prefix}.{secrets.token_hex(8)}"
        self._transport = ZeroMQTransport(name, key)
        runtime = Runtime(name, self._transport, OsHost(), Random(), Epoch(follows_newest=True))
        runtime.start(LISTENER, lambda ctx: Listener(ctx, self.heard))
        closing.push_async_callback(runtime.stop)
        self.ctx = runtime.context(LISTENER)
        closing.push_async_callback(self.ctx.close)
        self.leader_client = LeaderClient(
            self.ctx, embedded.seeds if embedded else _seeds(folder, config)
        )
        self._runtime, self._failure = runtime, futures.Future[BaseException]()
        runtime.failed.add_done_callback(lambda failed: self._failure.set_result(failed.result()))
        self._followed: set[str] = set()
        for name, entry in config.nodes.items():
            if entry.guest and entry.address:
                self.ctx.introduce(name, replace(entry.place.endpoints, key=key.endpoint_key))

    def run(self, work: Coroutine[Any, Any, T], on_tick: Callable[[], None] = lambda: None) -> T:
        return self.finish(self.start(work), on_tick)

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, function: Callable[[], T]) -> T:
        """Call a function on the connection's event loop, and return its result."""
        return self.run(_calling(function))

    def start_actor(self, name: str, make: Callable[[Context], ActorT]) -> ActorT:
        """Start an actor in this process. If it crashes, `require_life` raises from then on."""

        def make_known(ctx: Context) -> ActorT:
            made.set_result(make(ctx))
            return made.result()

        made: futures.Future[ActorT] = futures.Future()
        self.call(lambda: self._runtime.start(name, make_known, max_restarts=0))
        return self.finish(made)

    def require_life(self, wait_s: float = 0) -> None:
        if futures.wait([self._failure], wait_s).done:
            raise Fatal(describe(self._failure.result())) from self._failure.result()

    def finish(self, running: futures.Future[T], on_tick: Callable[[], None] = lambda: None) -> T:
        try:
            while not futures.wait([running], TICK_S).done:
                self.require_life()
                on_tick()
            return running.result()
        finally:
            running.cancel()

    def ask(self, node: str, actor: str, request: Request[ReplyT], timeout_s: float) -> ReplyT:
        return self.run(self.ctx.ask(Address(node, actor), request, timeout_s))

    def ask_each(
        self,
        nodes: Iterable[str],
        actor: str,
        request: Request[ReplyT],
        timeout_s: float = QUICK_TIMEOUT_S,
    ) -> dict[str, ReplyT]:
        """Ask several nodes at once, and return the replies of those that answer, by name."""
        return self.run(self._ask_each(list(nodes), actor, request, timeout_s))

    def ask_leader(
        self, actor: str, request: Request[ReplyT], timeout_s: float | None = None
    ) -> ReplyT:
        deadline = time.monotonic() + (timeout_s or self.timeout_s)
        self.reach(timeout_s)
        return self.run(self.leader_client.ask_leader(actor, request, deadline - time.monotonic()))

    def reach(self, timeout_s: float | None = None) -> str:
        """Return the name of a node that answers. Give up early if none is listening."""
        return self.run(self._reach(timeout_s or self.timeout_s))

    def survey(self, via: str | None = None, timeout_s: float | None = None) -> ClusterView:
        """Get the leader's view of the cluster, or `via`'s, and learn its members' addresses."""
        if via:
            view = self.ask(via, VOTER_MANAGER, GetClusterView(), timeout_s or self.timeout_s)
        else:
            view = self.ask_leader(VOTER_MANAGER, GetClusterView(of_leader=True), timeout_s)
        self.run(self._meet(view))
        return view

    def survey_all(self) -> dict[str, ClusterView]:
        """The views of all the nodes that answer."""
        views: dict[str, ClusterView] = {}
        asked: set[str] = set()
        while unasked := [name for name in self.peers() if name not in asked]:
            asked.update(unasked)
            for name, view in self.ask_each(unasked, VOTER_MANAGER, GetClusterView()).items():
                views[name] = view
                self.run(self._meet(view))
        return views

    def peers(self) -> dict[str, Endpoints]:
        return self.call(self.leader_client.peers.copy)

    def why_silent(self, node: str) -> str:
        return self.call(lambda: self.leader_client.why_silent(node))

    def refusal(self) -> str | None:
        """Why a node refuses this client's connections, or None if none does."""
        return self.call(self._refusal)

    def follow_events(self, node: str) -> None:
        if node not in self._followed:
            self._followed.add(node)
            self.call(lambda: self.ctx.subscribe(Address(node, EVENT_LOG), EVENTS_TOPIC))

    def hears_events(self, node: str) -> bool:
        return self.call(lambda: self._transport.hears_events(node))

    def polls(self) -> Iterator[None]:
        """Yield at intervals until the timeout, so that the caller can check a condition."""
        deadline = time.monotonic() + self.timeout_s
        yield
        while time.monotonic() < deadline:
            time.sleep(POLL_S)
            yield

    async def _reach(self, timeout_s: float) -> str:
        began, leader_client = self.ctx.now(), self.leader_client
        while not leader_client.answers:
            waited_s = self.ctx.now() - began
            is_deserted = waited_s > SURE_OF_ABSENCE_S and all(
                map(self.ctx.problem, leader_client.peers)
            )
            if is_deserted or waited_s >= timeout_s:
                raise Unavailable(
                    self._refusal() or f"{leader_client.diagnosis()}.\n{self._start_advice()}"
                )
            leader_client.ask_around()
            await self.ctx.sleep(min(POLL_S, 0.002 + waited_s / 4))
        return next(reversed(leader_client.answers))

    async def _ask_each(
        self, nodes: list[str], actor: str, request: Request[ReplyT], timeout_s: float
    ) -> dict[str, ReplyT]:
        asks = {
            n: asyncio.create_task(self.ctx.ask(Address(n, actor), request, timeout_s))
            for n in nodes
        }
        waiting = set(asks.values())
        while waiting:
            _, waiting = await asyncio.wait(waiting, timeout=SURE_OF_ABSENCE_S)
            if all(self.ctx.problem(name) for name, ask in asks.items() if ask in waiting):
                break
        for ask in waiting:
            ask.cancel()
        answered = {name: ask for name, ask in asks.items() if ask not in waiting}
        failures = NoReply, Refused
        return {
            n: a.result() for n, a in answered.items() if not isinstance(a.exception(), failures)
        }

    async def _meet(self, view: ClusterView) -> None:
        self.leader_client.meet(
            {m.name: m.endpoints for m in view.members if m.is_present and not m.is_guest}
        )

    def _refusal(self) -> str | None:
        for name in self.leader_client.peers:
            problem = self.ctx.problem(name)
            if problem and problem.is_refusal:
                if problem.is_key_withdrawn:
                    return f"{WITHDRAWN}.\nA site gets a new key from `shoal node invite`."
                if "key" in problem.text:
                    advice = f"Copy its cluster.key to {self.folder.path}."
                    return f"wrong key: {name} at {problem}.\n{advice}"
                return f"{name} turns us away: {problem}.\nInstall the same Shoal on every machine."
        return None

    def _start_advice(self) -> str:
        if all(place.is_loopback for place in self.config.places.values()):
            return "Start the cluster with `shoal up`."
        return (
            "Start the cluster with `shoal node start NAME` on each machine; "
            "or, from a checkout, `./run_cluster.sh start HOSTS_FILE`."
        )


@contextmanager
def connect(folder: ClusterFolder, timeout_s: float) -> Iterator[Connection]:
    with public_errors():
        config = folder.config()
        with on_own_loop(
            lambda closing: Connection(folder, config, timeout_s, closing)
        ) as connection:
            yield connection


def connect_to_node(node: EmbeddedNode, timeout_s: float) -> AbstractContextManager[Connection]:
    folder, config = ClusterFolder(node.data_folder), ClusterConfig()
    return on_own_loop(lambda closing: Connection(folder, config, timeout_s, closing, node))


def _seeds(folder: ClusterFolder, config: ClusterConfig) -> dict[str, Endpoints]:
    seeds = {name: place.endpoints for name, place in config.places.items()}
    for data in folder.data_folders(config).values():
        seeds |= {name: endpoints for name, endpoints in data.peers().items() if name not in seeds}
    return seeds


async def _calling(function: Callable[[], T]) -> T:
    return function()


# Opens a connection, for the length of a `with` block.
Connect = Callable[[], AbstractContextManager[Connection]]
