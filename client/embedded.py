"""A real node inside the caller's process, on a thread of its own.

The thread leaves the caller's signals and event loop alone, and the node's children die with it.
"""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from ..actors.inference.resources import WorkerPlan
from ..actors.node import Node, NodeConfig
from ..actors.replication.messages import STORE, GetBlob, PutBlob
from ..bus import Bulk, Fatal, Request
from ..bus.keys import ClusterKey
from ..bus.message import ReplyT
from ..bus.supervisor import describe
from .errors import ShoalError
from .folders import cache_folder


class UnusableNode(ShoalError):
    """The node could not start on its data."""


class EmbeddedNode:
    """Its methods block, and are for any thread but the node's."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._ctx = node.runtime.context("client")

    def ask(self, actor: str, request: Request[ReplyT]) -> ReplyT:
        return asyncio.run_coroutine_threadsafe(self._ask(actor, request), self._loop).result()

    def put(self, content: bytes) -> bytes:
        return self.ask(STORE, PutBlob(Bulk(content))).digest

    def get(self, digest: bytes) -> bytes:
        return self.ask(STORE, GetBlob(digest)).content.data

    def start_computing(self, plan: WorkerPlan) -> None:
        self._loop.call_soon_threadsafe(self._node.start_computing, plan)

    async def _ask(self, actor: str, request: Request[ReplyT]) -> ReplyT:
        failed = self._node.runtime.failed
        asking = asyncio.ensure_future(self._ctx.ask(self._ctx.local(actor), request))
        failed.add_done_callback(give_up := lambda _: asking.cancel())
        try:
            return await asking
        except asyncio.CancelledError:
            if not failed.done():
                raise
            raise ShoalError(describe(failed.result())) from failed.result()
        finally:
            failed.remove_done_callback(give_up)


@contextmanager
def embedded_node(data_folder: Path) -> Iterator[EmbeddedNode]:
    # The key is never stored, so only this process and its children can use the node.
    config = NodeConfig("local", ClusterKey.generate(), data_folder, cache_folder())
    started: Future[EmbeddedNode] = Future()
    stop: Future[None] = Future()

    async def live() -> None:
        try:
            async with AsyncExitStack() as closing:
                started.set_result(EmbeddedNode(Node.open(config, closing)))
                await asyncio.wrap_future(stop)
        except OSError as error:
            started.set_exception(UnusableNode(f"cannot use {data_folder}: {error.strerror}"))
        except Fatal as error:
            started.set_exception(UnusableNode(error))
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=lambda: asyncio.run(live()), name="shoal-node", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        stop.set_result(None)
        thread.join()
