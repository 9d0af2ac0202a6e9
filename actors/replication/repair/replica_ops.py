"""Has one node copy, delete or quarantine blobs, and records the outcome in the log."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from shoal.actors.election.api.replicated_state import ReplicatedState
from shoal.actors.replication.api.bundles import bundles
from shoal.actors.replication.api.catalog_client import CatalogClient
from shoal.actors.replication.api.verify import inspect_copies
from shoal.actors.replication.catalog.blob_index import ReplicaSet
from shoal.actors.replication.catalog.entries import CopiesMarkedForDeletion, DeleteOrderDone
from shoal.actors.replication.catalog.state import Catalog
from shoal.actors.replication.messages import BlobRef, EndUpload, Holder, UploadEnded, name_of
from shoal.actors.replication.wire import DeleteCopies, FetchBlobs, Fetched, SetFetchRate
from shoal.actors.settings.messages import REPAIR_RATE
from shoal.bus import FILES, Address, Context, NoReply, Refused, task_group

from .plan import LEAST_REPLACEMENTS, FetchFailure, replacements_needed
from .storage_view import StorageView

BATCH_BYTES = 64 << 20
RATE_UPDATE_S = 1.0


class ReplicaOps:
    def __init__(
        self,
        ctx: Context,
        replica: ReplicatedState[Catalog],
        view: StorageView,
        catalog: CatalogClient,
    ) -> None:
        self._ctx, self._replica, self._view, self._catalog_client = ctx, replica, view, catalog
        self._sweeping: defaultdict[Holder, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.copied_bytes = 0
        # Fetched, but not in the catalog yet.
        self.arrived_bytes: dict[Holder, int] = {}

    async def copy(
        self, holder: Holder, blobs: Sequence[BlobRef], from_others: bool = True
    ) -> None:
        """Have `holder` fetch the blobs.

        Without `from_others`, it only adopts copies on its own disk.
        """
        catalog, present = self._catalog_client, (await self._view.plan()).placement.present
        async with catalog.pinning(blobs) as (token, ticket):
            sources = ([h for h in held if from_others and h in present] for held in ticket.holders)
            turns = (tuple(self._ctx.random.sample(held, len(held))) for held in sources)
            wanted = tuple(zip(blobs, turns, strict=True))
            fetched = await self._fetch(FetchBlobs(holder, wanted, await self._rate()))
            held = set(fetched.held)
            places = tuple(place for place, blob in enumerate(blobs) if blob.digest in held)
            outcome = await catalog.ask(
                EndUpload(UploadEnded(token, ticket.number, {holder: places}))
            )
        self.arrived_bytes.pop(holder, None)
        if not outcome.refusal:
            self.copied_bytes += sum(blobs[place].size_bytes for place in places)
        await catalog.report(fetched.damage)
        if fetched.problem:
            obstacle = FetchFailure(fetched.room_bytes, frozenset(fetched.unreachable))
            self._view.note_fetch_failure(holder, obstacle)
        if problem := fetched.problem or outcome.refusal:
            raise Refused(problem)

    async def drop(self, holder: Holder, replacements: Mapping[bytes, ReplicaSet]) -> None:
        """Have a node delete these copies, after carrying out any earlier order."""
        blob_index = self._replica.state.blob_index
        sizes = (
            (digest, replacements[digest] and blob_index.get(digest)) for digest in replacements
        )
        blobs = [BlobRef(digest, found.size_bytes if found else 0) for digest, found in sizes]
        async with self._sweeping[holder]:
            await self._carry_out_order(holder)
            for bundle in bundles(blobs, BATCH_BYTES):
                await self._report_corrupt_replacements(
                    {blob: replacements[blob.digest] for blob in bundle}
                )
                # Hashing takes long, and `replicas` may have been raised since the plan was made.
                needed = replacements_needed(await self._view.node_list())
                if any(0 < len(replacements[blob.digest]) < needed for blob in bundle):
                    return
                if await self._view.is_collecting():
                    groups = _by_replacements(
                        {blob.digest: replacements[blob.digest] for blob in bundle}
                    )
                    await self._replica.record(CopiesMarkedForDeletion(holder, groups))
                    await self._carry_out_order(holder)

    async def quarantine(self, holder: Holder, digests: Sequence[bytes]) -> None:
        """Have a node move its copies of these unknown blobs to its quarantine."""
        # Skip pinned blobs: their upload accounts for them, whether it succeeds or is abandoned.
        unlisted = [digest for digest in digests if digest not in self._replica.state.pins]
        if not unlisted:
            return
        async with self._sweeping[holder]:
            await self._carry_out_order(holder)
            if await self._view.is_collecting():
                groups = _by_replacements(dict.fromkeys(unlisted, ()))
                await self._replica.record(
                    CopiesMarkedForDeletion(holder, groups, quarantines=True)
                )
                await self._carry_out_order(holder)

    async def forget(self, holder: Holder, replacements: Mapping[bytes, ReplicaSet]) -> None:
        """Remove an absent node's copies from the catalog. Nothing is deleted from its disk."""
        if replacements:
            await self._replica.record(
                CopiesMarkedForDeletion(holder, _by_replacements(replacements), is_absent=True)
            )

    async def _rate(self) -> float:
        return float((await self._view.settings())[REPAIR_RATE]) * 1e6

    async def _fetch(self, request: FetchBlobs) -> Fetched:
        rate_updates = asyncio.create_task(self._keep_updating_rate(request.holder))
        try:
            return await self._catalog_client.blob_client.ask(request.holder, request, math.inf)
        except Refused as error:
            return Fetched((), {}, str(error), room_bytes=-1)
        finally:
            rate_updates.cancel()

    async def _keep_updating_rate(self, holder: Holder) -> None:
        while True:
            await self._ctx.sleep(RATE_UPDATE_S)
            with suppress(NoReply, Refused):
                request = SetFetchRate(holder, await self._rate())
                reply = await self._ctx.ask(Address(name_of(holder), FILES), request, RATE_UPDATE_S)
                self.arrived_bytes[holder] = reply.size_bytes

    async def _report_corrupt_replacements(
        self, replacements: Mapping[BlobRef, ReplicaSet]
    ) -> None:
        """Check the replacements first, or the last good copy could be dropped for bad ones."""
        shares = defaultdict[Holder, tuple[list[BlobRef], list[BlobRef]]](lambda: ([], []))
        for blob, replica_set in replacements.items():
            for rank, replacement in enumerate(replica_set):
                size_checked, verified = shares[replacement]
                (verified if rank < LEAST_REPLACEMENTS else size_checked).append(blob)

        async def inspect(replacement: Holder) -> None:
            if corrupt := await inspect_copies(
                self._catalog_client.blob_client, replacement, *shares[replacement]
            ):
                await self._catalog_client.report({replacement: sorted(corrupt)})

        async with task_group() as group:
            for replacement in shares:
                group.create_task(inspect(replacement))

    async def _carry_out_order(self, holder: Holder) -> None:
        if order := self._replica.state.orders.get(holder):
            # After a recovery, an old order may name blobs that lost log entries had stored again.
            digests = order.digests if await self._view.is_collecting() else ()
            request = DeleteCopies(holder, order.number, digests, order.quarantines)
            try:
                await self._catalog_client.blob_client.ask(holder, request)
            except Refused:
                # While the order is open, it cannot take those blobs again.
                self._view.note_fetch_failure(holder, FetchFailure(room_bytes=-1))
                raise
            await self._replica.record(DeleteOrderDone(holder, order.number))


def _by_replacements(
    replacements: Mapping[bytes, ReplicaSet],
) -> tuple[tuple[ReplicaSet, tuple[bytes, ...]], ...]:
    groups = defaultdict(list)
    for digest, replica_set in replacements.items():
        groups[replica_set].append(digest)
    return tuple((replica_set, tuple(digests)) for replica_set, digests in groups.items())
