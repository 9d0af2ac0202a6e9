"""Reading blobs from their replicas. No blob is kept unless it matches its digest."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from shoal.actors.replication.messages import BlobRef, Holder, name_of
from shoal.actors.replication.wire import ReadBlobs, ReadChunk
from shoal.bus import Context, Refused, Unavailable, task_group

from .blob_client import WINDOW, BlobClient
from .blob_writer import BlobSink, VerifyingWriter, write_verified
from .bundles import CHUNK_BYTES, bundles, split
from .catalog_client import CatalogClient
from .retry_timer import RetryTimer

# Bundles and streams that are read at once.
LANES = 4

REMOVED = "it has been removed"
GONE = "it is lost: every replica is gone"
CORRUPT = "it is lost: every replica is corrupt or gone"
# The reasons that waiting does not cure.
FINAL = REMOVED, GONE, CORRUPT

Wanted = Mapping[BlobRef, Sequence[Holder]]


class Download:
    """One attempt to read some blobs from their holders into `destination`."""

    def __init__(
        self,
        ctx: Context,
        blob_client: BlobClient,
        destination: BlobSink,
        on_read: Callable[[int], Awaitable[None]],
    ) -> None:
        """`on_read` is awaited with the size of each reply, so it can limit the rate."""
        self._ctx, self._blob_client, self._destination = ctx, blob_client, destination
        self._on_read = on_read
        self._lanes = asyncio.Semaphore(LANES)
        self.kept: set[BlobRef] = set()
        self.damage: defaultdict[Holder, list[bytes]] = defaultdict(list)
        # Holders that could not be asked, with the reason.
        self.failures: dict[Holder, str] = {}

    async def run(self, wanted: Wanted) -> None:
        """Try each blob's holders in turn. Raise `OSError` if the destination does."""
        silent = self._blob_client.silent()
        turns = {blob: sorted(wanted[blob], key=silent.__contains__) for blob in wanted}
        async with task_group() as group:
            for blob in wanted:
                if blob.size_bytes > CHUNK_BYTES:
                    group.create_task(self._read_large(blob, deque(turns.pop(blob))))
            await self._read_small(turns)

    async def _read_small(self, turns: dict[BlobRef, list[Holder]]) -> None:
        while turns := {b: left for b, left in turns.items() if left and b not in self.kept}:
            shares = defaultdict(list)
            for blob, left in turns.items():
                shares[left.pop(0)].append(blob)
            async with task_group() as group:
                for holder, blobs in shares.items():
                    for bundle in bundles(blobs):
                        group.create_task(self._read_bundle(holder, bundle))

    async def _read_bundle(self, holder: Holder, blobs: list[BlobRef]) -> None:
        async with self._lanes:
            if holder in self.failures:
                return
            try:
                reply = await self._blob_client.transfer(holder, ReadBlobs(holder, tuple(blobs)))
            except Refused as error:
                self.failures[holder] = str(error)
                return
            sent = [blob for blob in blobs if blob.digest not in reply.missing]
            contents = list(split(sent, reply.content.data))
            corrupt = await self._ctx.offload(write_verified, self._destination, contents)
            self.kept.update(blob for blob in sent if blob.digest not in corrupt)
            for digest in (*reply.missing, *corrupt):
                self.damage[holder].append(digest)
            await self._on_read(len(reply.content.data))

    async def _read_large(self, blob: BlobRef, turns: deque[Holder]) -> None:
        async with self._lanes:
            writer = VerifyingWriter(blob, self._destination)
            try:
                while turns and not writer.is_kept:
                    # It carries on from where the last holder failed.
                    holder, is_sole_source = turns.popleft(), not writer.size_bytes
                    await self._continue(writer, holder)
                    if writer.is_complete and not writer.is_kept:
                        writer = VerifyingWriter(blob, self._destination)
                        if is_sole_source:
                            self.damage[holder].append(blob.digest)
                        else:
                            turns.appendleft(holder)
            except asyncio.CancelledError:
                writer.abandon()
                raise
            finally:
                if writer.has_draft and not writer.is_abandoned:
                    await self._ctx.offload(writer.discard)
            if writer.is_kept:
                self.kept.add(blob)

    async def _continue(self, writer: VerifyingWriter, holder: Holder) -> None:
        async def read(offset: int) -> bytes:
            return (
                await self._blob_client.transfer(holder, ReadChunk(holder, blob, offset))
            ).content.data

        blob = writer.blob
        offsets = iter(range(writer.size_bytes, blob.size_bytes, CHUNK_BYTES))
        ahead: deque[asyncio.Task[bytes]] = deque()
        try:
            while not writer.is_complete and holder not in self.failures:
                ahead += (
                    asyncio.create_task(read(index))
                    for index in islice(offsets, WINDOW - len(ahead))
                )
                if not (content := await ahead.popleft()):
                    self.damage[holder].append(blob.digest)
                    return
                await self._ctx.offload(writer.add, content)
                await self._on_read(len(content))
        except Refused as error:
            self.failures[holder] = str(error)
        finally:
            for task in ahead:
                task.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)


async def download(
    catalog: CatalogClient,
    wanted: Wanted,
    destination: BlobSink,
    on_read: Callable[[int], None] = lambda _: None,
) -> dict[BlobRef, str]:
    """Download the blobs, following any that have moved.

    Return those that failed, with the reason.
    """

    async def count(size_bytes: int) -> None:
        on_read(size_bytes)

    missed: dict[BlobRef, str] = {}
    damaged: set[bytes] = set()
    failing = RetryTimer(catalog.ctx)
    while wanted:
        present = (await catalog.placement()).present
        attempt = Download(catalog.ctx, catalog.blob_client, destination, count)
        await attempt.run({b: _in_turn(catalog, holders, present) for b, holders in wanted.items()})
        with suppress(Unavailable):  # the scrub will find it too
            await catalog.report(attempt.damage)
        damaged.update(*attempt.damage.values())
        if not (left := [blob for blob in wanted if blob not in attempt.kept]):
            break
        known = await catalog.locate(blob.digest for blob in left)
        if not all(present.intersection(holders) for holders in known.values()):
            # A sole replica may have moved to a node that has only just come.
            present = (await catalog.placement(is_fresh=True)).present
        failing.note_failure()
        wanted = {}
        for blob in left:
            if blob not in known:
                missed[blob] = REMOVED
            elif not present.intersection(known[blob]):
                missed[blob] = _why_lost(known[blob], blob.digest in damaged)
            elif failing.has_run_for(catalog.timeout_s):
                missed[blob] = "; ".join(attempt.failures.values()) or "no replica is intact"
            else:
                wanted[blob] = known[blob]
        if wanted:
            await catalog.wait_before_retry()
    return missed


async def read_chunk(catalog: CatalogClient, blob: BlobRef, offset: int) -> bytes:
    """Read part of a blob from any holder. A part cannot be checked. Raises `Refused`."""
    why, silent = REMOVED, catalog.blob_client.silent()
    holders = (await catalog.locate([blob.digest])).get(blob, ())
    for holder in sorted(holders, key=silent.__contains__):
        try:
            reply = await catalog.blob_client.transfer(holder, ReadChunk(holder, blob, offset))
        except Refused as error:
            why = str(error)
            continue
        if len(reply.content.data) == min(CHUNK_BYTES, blob.size_bytes - offset):
            return reply.content.data
        why = "no replica is intact"
    raise Refused(why)


def _in_turn(
    catalog: CatalogClient, holders: Sequence[Holder], present: set[Holder]
) -> list[Holder]:
    return sorted(holders, key=lambda holder: (holder not in present, catalog.ctx.random.random()))


def _why_lost(absent: Sequence[Holder], is_damaged: bool) -> str:
    if not absent:
        return CORRUPT if is_damaged else GONE
    names = ", ".join(map(name_of, absent))
    return f"it is lost, unless one of these nodes returns with its disk: {names}"
