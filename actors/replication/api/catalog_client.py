"""A client of the catalog actor, with a cached view of where blobs should be placed."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from shoal.actors.replication.messages import (
    MAX_BATCH_FILES,
    UPLOAD_LEASE_S,
    BeginUpload,
    BlobRef,
    Holder,
    ListStorageNodes,
    LocateBlobs,
    RenewUpload,
    ReportDamage,
    UploadBegun,
    UploadGrant,
    name_of,
)
from shoal.bus import Context, Request, Unavailable
from shoal.bus.batched import batched
from shoal.bus.message import ReplyT

from .blob_client import BlobClient
from .placement import ReplicaPlacement

NODE_LIST_TTL_S = 2.0
RETRY_S = 0.25


class AskCatalog(Protocol):
    async def __call__(self, request: Request[ReplyT], /) -> ReplyT: ...


class CatalogClient:
    def __init__(
        self, ctx: Context, ask: AskCatalog, timeout_s: float, gossips: bool = True
    ) -> None:
        """`ask` sends a request to the leader's catalog. Transfers keep retrying for `timeout_s`.

        Pass `gossips=False` in a process outside the gossip. It then learns the nodes' addresses
        from the catalog.
        """
        self.ctx, self.ask, self.timeout_s = ctx, ask, timeout_s
        self.blob_client = BlobClient(ctx)
        self._gossips = gossips
        self._placement: ReplicaPlacement | None = None
        self._listed_at: float | None = None

    async def placement(self, is_fresh: bool = False) -> ReplicaPlacement:
        is_stale = self._listed_at is None or self.ctx.now() > self._listed_at + NODE_LIST_TTL_S
        if is_fresh or is_stale or self._placement is None:
            node_list = await self.ask(ListStorageNodes())
            self._listed_at = self.ctx.now()
            if self._placement is None or self._placement.node_list != node_list:
                self._placement = ReplicaPlacement(node_list)
                for storage_node in () if self._gossips else node_list.storage_nodes:
                    self.ctx.introduce(name_of(storage_node.holder), storage_node.endpoints)
        return self._placement

    async def locate(self, digests: Iterable[bytes]) -> dict[BlobRef, tuple[Holder, ...]]:
        """Return the holders of each blob. A blob that nothing needs any more is left out."""
        found: dict[BlobRef, tuple[Holder, ...]] = {}
        for some in batched(dict.fromkeys(digests), MAX_BATCH_FILES):
            found |= (await self.ask(LocateBlobs(some))).blobs
        return found

    async def wait_before_retry(self) -> None:
        await self.ctx.sleep(RETRY_S)
        self._listed_at = None
        self.blob_client.clear_silences()

    @asynccontextmanager
    async def pinning(self, blobs: Iterable[BlobRef]) -> AsyncIterator[tuple[int, UploadGrant]]:
        """Begin an upload, and renew it until the block ends. Yield its token and its grant."""
        token = self.ctx.random.getrandbits(63)
        ticket = await self.ask(BeginUpload(UploadBegun(token, tuple(blobs))))
        renewing = asyncio.create_task(self._keep_renewing(ticket.number))
        try:
            yield token, ticket
        finally:
            renewing.cancel()

    async def report(self, damage: Mapping[Holder, Iterable[bytes]]) -> None:
        for holder, digests in damage.items():
            await self.ask(ReportDamage(holder, tuple(digests)))

    async def _keep_renewing(self, ticket: int) -> None:
        while True:
            await self.ctx.sleep(UPLOAD_LEASE_S / 6)
            with suppress(Unavailable):
                await self.ask(RenewUpload(ticket))
