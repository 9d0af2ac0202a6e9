"""Uploads one batch of files: pins the blobs, sends each to its replicas, and commits the names."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shoal.actors.replication.messages import (
    BlobRef,
    EndUpload,
    Holder,
    UploadEnded,
    UploadGrant,
    name_of,
)
from shoal.actors.replication.wire import WriteBlobs, WriteChunk
from shoal.actors.settings.messages import MAX_REPLICAS
from shoal.bus import Bulk, Refused, Unavailable, task_group

from .blob_client import WINDOW
from .bundles import CHUNK_BYTES, bundles
from .catalog_client import CatalogClient
from .placement import ReplicaPlacement, bucket_of
from .retry_timer import RetryTimer
from .verify import inspect_copies

STREAMS_PER_NODE = 3
# An order to delete is carried out in this time, unless its holder is in trouble.
DELETION_S = 3.0
CHANGED = "it changed while it was being read"


@dataclass(frozen=True, slots=True)
class UploadItem:
    # None for a blob that only its owners need.
    name: str | None
    blob: BlobRef
    # The bytes; or a call that blocks, takes an offset and a size, and may raise `OSError`.
    content: bytes | Callable[[int, int], bytes]
    owners: tuple[str, ...] = ()
    # If its name exists, the digest that the newest version must have. None allows any.
    replaces: bytes | None = None


@dataclass
class UploadResult:
    # For each upload item: its version, which is 0 if none was made, or why it could not be read.
    versions: list[int | str] = field(default_factory=list)
    # The fewest copies that any blob has, how many are wanted, and what prevented more.
    copies: int = 0
    wanted: int = 0
    obstacles: list[str] = field(default_factory=list)


async def upload(
    catalog: CatalogClient,
    upload_items: Sequence[UploadItem],
    on_sent: Callable[[int], None] = lambda _: None,
    skips_unchanged: bool = False,
    are_outputs: bool = False,
) -> UploadResult:
    """Store the items with at least `StorageNodes.least` copies each, or raise `Refused`.

    It keeps trying for the catalog client's timeout, unless every node that lacks a copy has
    refused. With `skips_unchanged`, copies that the catalog lists are trusted without being read.
    """
    sources = {upload_item.blob: upload_item for upload_item in upload_items}
    places = {blob: place for place, blob in enumerate(sources)}
    failing = RetryTimer(catalog.ctx)

    while True:
        async with catalog.pinning(sources) as (token, ticket):
            attempt = UploadAttempt(catalog, sources, ticket, skips_unchanged, on_sent)
            if failing.has_run_for(min(DELETION_S, catalog.timeout_s / 2)):
                attempt.pass_over(ticket.deleting, "has yet to delete an earlier copy")
            # It stays one upload, so that the copies that it has made are not collected meanwhile.
            while True:
                placement = await catalog.placement()
                await attempt.run(placement)
                is_enough = attempt.copies >= placement.node_list.least
                if is_enough or not attempt.may_improve(placement):
                    break
                failing.note_failure()
                if failing.has_run_for(catalog.timeout_s):
                    break
                await catalog.wait_before_retry()
                attempt.start_over(await catalog.placement())
            verified = [
                item for item in upload_items if is_enough and item.blob not in attempt.unreadable
            ]
            named = [item for item in verified if item.name is not None]
            # Also with too few copies, so that those are collected.
            entry = UploadEnded(
                token,
                ticket.number,
                {h: tuple(places[blob] for blob in blobs) for h, blobs in attempt.made.items()},
                tuple((item.name, places[item.blob]) for item in verified if item.name is not None),
                skips_unchanged,
                tuple((owner, places[item.blob]) for item in verified for owner in item.owners),
                replaces={
                    index: item.replaces
                    for index, item in enumerate(named)
                    if item.replaces is not None
                },
                are_outputs=are_outputs,
            )
            outcome = await catalog.ask(EndUpload(entry))
        obstacles = attempt.obstacles(placement)
        if is_enough and not outcome.refusal:
            versions = iter(outcome.versions)
            results = [
                attempt.unreadable.get(item.blob) or next(versions, 0) for item in upload_items
            ]
            return UploadResult(results, attempt.copies, placement.node_list.wanted, obstacles)
        why = outcome.refusal or attempt.shortfall(placement)
        if not is_enough and attempt.is_refused(placement):
            raise Refused(f"too few nodes can take a copy: {why}")
        failing.note_failure()
        if failing.has_run_for(catalog.timeout_s):
            raise Unavailable(f"too few nodes can take a copy: {why}")
        await catalog.wait_before_retry()


class UploadAttempt:
    """Brings one upload's blobs to their replicas. A node that fails is replaced at once."""

    def __init__(
        self,
        catalog: CatalogClient,
        sources: dict[BlobRef, UploadItem],
        ticket: UploadGrant,
        trusts_listed: bool,
        on_sent: Callable[[int], None],
    ) -> None:
        self._ctx, self._blob_client = catalog.ctx, catalog.blob_client
        self._sources, self._trusts_listed, self._on_sent = sources, trusts_listed, on_sent
        self._listed = dict(zip(sources, ticket.holders, strict=True))
        self._assigned: dict[BlobRef, set[Holder]] = {blob: set() for blob in sources}
        self._held: dict[BlobRef, set[Holder]] = {blob: set() for blob in sources}
        self._failures = catalog.blob_client.silent()
        self._passed_over: set[Holder] = set()
        # Copies that were written or verified, and so may be entered in the catalog.
        self.made: defaultdict[Holder, list[BlobRef]] = defaultdict(list)
        # Nodes that answered, and said no.
        self._refusals: set[Holder] = set()
        # Blobs whose bytes cannot be had from their source, with the reason.
        self.unreadable: dict[BlobRef, str] = {}

    @property
    def copies(self) -> int:
        counts = (len(held) for blob, held in self._held.items() if blob not in self.unreadable)
        return min(counts, default=MAX_REPLICAS)

    def obstacles(self, placement: ReplicaPlacement) -> list[str]:
        node_list = placement.node_list
        absent = [
            b.holder for b in node_list.storage_nodes if b.state == "absent" and not b.is_draining
        ]
        down = {holder: f"{name_of(holder)} is down" for holder in (*absent, *node_list.unheard)}
        return [*(down | self._failures).values()]

    def shortfall(self, placement: ReplicaPlacement) -> str:
        """Why there are too few copies."""
        draining = [f"{name_of(node)} is draining" for node in placement.present - placement.open]
        causes = "; ".join(self.obstacles(placement) + sorted(draining)) or "no node is at work"
        least = placement.node_list.least
        return f"{causes}. A put takes {least} copies, and {self.copies} could be made"

    def is_refused(self, placement: ReplicaPlacement) -> bool:
        """Whether every node that took no copy has said no, as one with a full disk does."""
        return len(self._refusals) == len(self.obstacles(placement)) > 0

    def may_improve(self, placement: ReplicaPlacement) -> bool:
        """Whether to run again. A node that was passed over can only take part in a new upload."""
        return not (self.is_refused(placement) or self._passed_over)

    def start_over(self, placement: ReplicaPlacement) -> None:
        """Give every node another chance, and stop counting copies on nodes that have gone down."""
        self._failures.clear()
        self._refusals.clear()
        for blob, held in self._held.items():
            held &= placement.present
            self._assigned[blob] = set(held)

    def pass_over(self, holders: Sequence[Holder], why: str) -> None:
        self._failures |= {holder: f"{name_of(holder)} {why}" for holder in holders}
        self._passed_over.update(holders)

    async def run(self, placement: ReplicaPlacement) -> None:
        await self._deliver_all(placement)
        if self.copies >= placement.node_list.wanted:
            return
        # Before making do with fewer copies, those that were silent get a second chance.
        ruled_out = self._refusals | self._passed_over
        silent = [h for h in self._failures if h in placement.open and h not in ruled_out]
        for holder in await self._blob_client.probe(silent):
            del self._failures[holder]
            for blob, assigned in self._assigned.items():
                assigned -= {holder} - self._held[blob]
        await self._deliver_all(placement)

    async def _deliver_all(self, placement: ReplicaPlacement) -> None:
        async def deliver(holder: Holder, blobs: list[BlobRef]) -> None:
            try:
                await self._deliver(holder, blobs)
            except Refused as error:
                self._failures[holder] = str(error)
                if not isinstance(error, Unavailable):
                    self._refusals.add(holder)
                assign()

        def assign() -> None:
            for holder, blobs in self._assignments(placement).items():
                group.create_task(deliver(holder, blobs))

        async with task_group() as group:
            assign()

    def _assignments(self, placement: ReplicaPlacement) -> dict[Holder, list[BlobRef]]:
        new = defaultdict(list)
        for blob, assigned in self._assigned.items():
            excluded = self._failures.keys() - self._held[blob]
            # Moving a blob that is there already is the replication manager's work.
            preferred = {*assigned, *self._listed[blob]}
            for holder in placement.choose(bucket_of(blob.digest), excluded, preferred):
                if holder not in assigned and blob not in self.unreadable:
                    assigned.add(holder)
                    new[holder].append(blob)
        return new

    async def _deliver(self, holder: Holder, blobs: list[BlobRef]) -> None:
        trusted = {b for b in blobs if self._trusts_listed and holder in self._listed[b]}
        size_checked = [blob for blob in blobs if blob in trusted]
        verified = [blob for blob in blobs if blob not in trusted]
        lacking = await inspect_copies(self._blob_client, holder, size_checked, verified)
        for blob in blobs:
            if blob.digest not in lacking:
                self._held[blob].add(holder)
                if blob not in trusted:
                    self.made[holder].append(blob)
        due = sorted((b for b in blobs if b.digest in lacking), key=lambda blob: blob.size_bytes)
        parts = bundles(due)

        async def send_parts() -> None:
            for part in parts:
                await self._send(holder, part)

        async with task_group() as group:
            for _ in range(min(STREAMS_PER_NODE, len(due))):
                group.create_task(send_parts())

    async def _send(self, holder: Holder, blobs: list[BlobRef]) -> None:
        try:
            if blobs[0].size_bytes > CHUNK_BYTES:
                wrong = await self._stream(holder, blobs[0])
            else:
                async with self._blob_client.credit(holder):
                    content = b"".join([await self._read(b, 0, b.size_bytes) for b in blobs])
                    request = WriteBlobs(holder, tuple(blobs), Bulk(content))
                    wrong = (await self._blob_client.transfer(holder, request)).digests
                    self._on_sent(len(content))
        except OSError as error:
            self.unreadable |= dict.fromkeys(blobs, error.strerror or str(error))
            return
        for blob in blobs:
            if blob.digest in wrong:
                self.unreadable[blob] = CHANGED
            else:
                self._held[blob].add(holder)
                self.made[holder].append(blob)

    async def _stream(self, holder: Holder, blob: BlobRef) -> tuple[bytes, ...]:
        stream, wrong = self._ctx.random.getrandbits(63), list[bytes]()
        offsets = iter(range(0, blob.size_bytes, CHUNK_BYTES))

        async def send_next() -> bool:
            async with self._blob_client.credit(holder):
                # Take the offset with credit in hand, or later chunks could starve an earlier one.
                if (offset := next(offsets, None)) is None:
                    return False
                content = await self._read(blob, offset, min(CHUNK_BYTES, blob.size_bytes - offset))
                request = WriteChunk(holder, stream, blob, offset, Bulk(content))
                wrong.extend((await self._blob_client.transfer(holder, request)).digests)
                self._on_sent(len(content))
                return True

        async def send_the_rest() -> None:
            while await send_next():
                pass

        await send_next()  # which opens the stream
        async with task_group() as group:
            for _ in range(WINDOW):
                group.create_task(send_the_rest())
        return tuple(wrong)

    async def _read(self, blob: BlobRef, offset: int, size_bytes: int) -> bytes:
        source = self._sources[blob].content
        if isinstance(source, bytes):
            return source[offset : offset + size_bytes]
        content = await self._ctx.offload(source, offset, size_bytes)
        if len(content) != size_bytes:
            raise OSError(CHANGED)
        return content
