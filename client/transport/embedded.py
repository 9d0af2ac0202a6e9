"""A real node inside the caller's process, on a thread of its own.

The node's children die with that thread.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.actors.deployment.folders import DataFolder, cache_folder
from shoal.actors.election.messages import VOTER_MANAGER, GetLeader
from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.replication.messages import STORE, GetBlob, PutBlob
from shoal.bus import Bulk, Child, ChildSpec, Fatal, Request
from shoal.bus.keys import ClusterKey
from shoal.bus.message import ReplyT
from shoal.bus.supervisor import describe
from shoal.client.errors import ShoalError

from .loop_thread import on_own_loop

if TYPE_CHECKING:
    from shoal.actors.node import Node, NodeConfig


class EmbeddedNode:
    """A node in this process. Its methods block, and are for any thread but the node's."""

    def __init__(self, node: "Node", config: "NodeConfig") -> None:
        self._node, self.key, self.data_folder = node, config.key, config.data.path
        self.seeds = {config.name: node.me.endpoints}
        self._loop = asyncio.get_running_loop()
        self._ctx = node.runtime.context("client")

    def ask(self, actor: str, request: Request[ReplyT]) -> ReplyT:
        return asyncio.run_coroutine_threadsafe(self._ask(actor, request), self._loop).result()

    def put(self, content: bytes) -> bytes:
        return self.ask(STORE, PutBlob(Bulk(content), ("run",))).digest

    def get(self, digest: bytes) -> bytes:
        return self.ask(STORE, GetBlob(digest)).content.data

    def ask_child(self, launch: ChildSpec[Any], request: Request[ReplyT]) -> ReplyT:
        """Start a child process, which ends with the node, and ask it. Raises `ChildDied`."""
        reply: ReplyT = self.start_child(launch)(request)
        return reply

    def start_child(self, launch: ChildSpec[Any]) -> Callable[[Request[Any]], Any]:
        """Return a function that asks a new child process, and raises `ChildDied` if it ends."""

        async def spawn() -> Child:
            return self._ctx.spawn(launch)

        def ask(request: Request[Any]) -> Any:
            asking = self._ctx.ask_child(child, request)
            return asyncio.run_coroutine_threadsafe(asking, self._loop).result()

        child = asyncio.run_coroutine_threadsafe(spawn(), self._loop).result()
        return ask

    def start_computing(self, plan: WorkerPlan) -> None:
        self._loop.call_soon_threadsafe(self._node.start_computing, plan)

    async def _ask(self, actor: str, request: Request[ReplyT]) -> ReplyT:
        failed = self._node.runtime.failed
        asking = asyncio.ensure_future(self._ctx.ask(self._ctx.local(actor), request))

        def give_up(_: object) -> None:
            asking.cancel()

        failed.add_done_callback(give_up)
        try:
            return await asking
        except asyncio.CancelledError:
            if not failed.done():
                raise
            raise ShoalError(describe(failed.result())) from failed.result()
        finally:
            failed.remove_done_callback(give_up)


@contextmanager
def embedded_node(data_folder: Path, slots: int = 0, threads: int = 1) -> Iterator[EmbeddedNode]:
    from shoal.actors.node import Node, NodeConfig  # slow, and most commands run no node

    # The key is never stored, so only this process and its children can use the node.
    key, data = ClusterKey.generate(), DataFolder(data_folder)
    config = NodeConfig("local", key, data, cache_folder(), slots=slots, threads=threads)

    def open_node(closing: AsyncExitStack) -> EmbeddedNode:
        try:
            return EmbeddedNode(Node.open(config, closing), config)
        except OSError as error:
            raise ShoalError(f"cannot use {data_folder}: {error.strerror}") from error
        except Fatal as error:
            raise ShoalError(error) from error

    with on_own_loop(open_node) as node:
        node.ask(VOTER_MANAGER, GetLeader())  # answered once the node has founded its cluster
        yield node
