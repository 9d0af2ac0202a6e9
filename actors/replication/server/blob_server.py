"""The blob server holds one node's copies. It deletes one only on a committed order.

All that it decides by itself concerns the quarantine: a blob that is asked for comes back from
there, and the quarantine gives way when the disk is full.
"""

import asyncio
import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import ParamSpec, TypeVar

from shoal.actors.monitoring.messages import emit_event
from shoal.actors.replication.api.blob_client import STALL_S, BlobClient
from shoal.actors.replication.api.blob_writer import VerifyingWriter, write_verified
from shoal.actors.replication.api.bundles import CHUNK_BYTES, bundles, split
from shoal.actors.replication.api.download import Download
from shoal.actors.replication.events import emit_early_purge
from shoal.actors.replication.messages import BlobRef, Holder, StorePing, name_of
from shoal.actors.replication.wire import (
    Contents,
    DeleteCopies,
    Digests,
    ExpireQuarantine,
    FetchBlobs,
    Fetched,
    FetchProgress,
    InspectCopies,
    ListCopies,
    MeasureQuarantine,
    QuarantineSize,
    ReadBlobs,
    ReadChunk,
    SetFetchRate,
    WriteBlobs,
    WriteChunk,
)
from shoal.bus import Actor, Bulk, Context, Done, Refused, Unavailable, handles
from shoal.bus.limits import describe_failure, is_shortage

from .quarantine import purge_early, purge_expired
from .rate_limiter import RateLimiter
from .storage import BlobStorage

# These and a download's threads are fewer than the process has, so the log never waits for one.
DISK_THREADS = 3
LISTED_PER_REPLY = 1000
# How much one turn on a thread hashes.
VERIFY_BYTES = 16 << 20
# How often a node with blobs in quarantine looks whether something else has filled its disk.
ROOM_CHECK_S = 5.0

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class IncomingBlob:
    writer: VerifyingWriter
    turn: asyncio.Condition = field(default_factory=asyncio.Condition)
    failure: Refused | None = None


class BlobServer(Actor):
    def __init__(self, ctx: Context, me: Holder, storage: BlobStorage) -> None:
        super().__init__(ctx)
        self._me, self._storage = me, storage
        self._blob_client = BlobClient(ctx)
        self._streams: dict[int, IncomingBlob] = {}
        self._threads = asyncio.Semaphore(DISK_THREADS)
        self._fetching = asyncio.Lock()
        self._rate_limiter = RateLimiter(ctx)
        self._quarantine = storage.quarantine
        self._purged_early_bytes = 0
        self._making_room = asyncio.Lock()

    async def start(self) -> None:
        self.ctx.start_task(self._keep_the_reserve_free())

    @handles(StorePing)
    def _ping(self, _: StorePing) -> Done:
        return Done()

    @handles(InspectCopies)
    async def _inspect(self, request: InspectCopies) -> Digests:
        self._require(request.holder)
        return Digests(await self._corrupt(request.size_checked, request.verified))

    @handles(WriteBlobs)
    async def _write(self, request: WriteBlobs) -> Digests:
        self._require(request.holder)
        blobs = list(split(request.blobs, request.content.data))
        await self._make_room(len(request.content.data))
        return Digests(tuple(await self._on_disk(write_verified, self._storage, blobs)))

    @handles(WriteChunk)
    async def _write_chunk(self, chunk: WriteChunk) -> Digests:
        self._require(chunk.holder)
        stream = self._stream(chunk)
        writer = stream.writer
        async with stream.turn:
            await stream.turn.wait_for(lambda: stream.failure or writer.size_bytes >= chunk.offset)
            if not stream.failure and writer.size_bytes == chunk.offset:
                try:
                    await self._make_room(chunk.blob.size_bytes - chunk.offset)
                    await self._on_disk(writer.add, chunk.content.data)
                except Refused as error:
                    await self._abandon(stream, error)
                stream.turn.notify_all()
        if stream.failure:
            raise stream.failure.with_traceback(None)
        return Digests((chunk.blob.digest,) if writer.is_complete and not writer.is_kept else ())

    @handles(ReadBlobs)
    async def _read(self, request: ReadBlobs) -> Contents:
        def read_all() -> Contents:
            found = {blob: self._part(blob, 0, blob.size_bytes) for blob in request.blobs}
            missing = tuple(blob.digest for blob, content in found.items() if content is None)
            return Contents(missing, Bulk(b"".join(filter(None, found.values()))))

        self._require(request.holder)
        if sum(blob.size_bytes for blob in request.blobs) > CHUNK_BYTES:
            raise Refused(f"a read is at most {CHUNK_BYTES} bytes")
        await self._restore(request.blobs)
        return await self._on_disk(read_all)

    @handles(ReadChunk)
    async def _read_chunk(self, request: ReadChunk) -> Contents:
        self._require(request.holder)
        await self._restore([request.blob])
        content = await self._on_disk(self._part, request.blob, request.offset, CHUNK_BYTES)
        return Contents((request.blob.digest,) if content is None else (), Bulk(content or b""))

    @handles(ListCopies)
    async def _list(self, request: ListCopies) -> Digests:
        self._require(request.holder)
        place = self._quarantine if request.of_quarantine else self._storage
        return Digests(tuple(await self._on_disk(place.digests, request.after, LISTED_PER_REPLY)))

    @handles(DeleteCopies)
    async def _delete(self, request: DeleteCopies) -> Done:
        self._require(request.holder)
        order = self.ctx.epoch.current, request.order
        await self._on_disk(self._storage.delete, order, request.digests, request.quarantines)
        return Done()

    @handles(MeasureQuarantine)
    def _measure_quarantine(self, request: MeasureQuarantine) -> QuarantineSize:
        self._require(request.holder)
        quarantine = self._quarantine
        return QuarantineSize(quarantine.blobs, quarantine.size_bytes, self._purged_early_bytes)

    @handles(ExpireQuarantine)
    async def _expire_quarantine(self, request: ExpireQuarantine) -> Done:
        self._require(request.holder)
        if self._quarantine.blobs:
            await self._on_disk(purge_expired, self._quarantine)
        return Done()

    @handles(FetchBlobs)
    async def _fetch(self, request: FetchBlobs) -> Fetched:
        self._require(request.holder)
        sources = dict(request.blobs)
        download = Download(self.ctx, self._blob_client, self._storage, self._rate_limiter.spend)
        problem = room_bytes = None
        # A new leader may ask for what its predecessor's request is still fetching.
        async with self._fetching:
            self._rate_limiter.bytes_per_s, self._rate_limiter.spent_bytes = request.bytes_per_s, 0
            lacking = set(await self._corrupt((), list(sources)))
            wanted = {blob: held for blob, held in sources.items() if blob.digest in lacking}
            await self._make_room(sum(blob.size_bytes for blob in wanted if wanted[blob]))
            try:
                await download.run(wanted)
            except OSError as error:
                problem, room_bytes = self._disk_error_text(error), -1
                # Unless want of room explains it, smaller files would fail too.
                room = await self._on_disk(self._storage.room_bytes)
                if _is_full(error) and room < sum(blob.size_bytes for blob in wanted):
                    room_bytes = room
        held = tuple(b.digest for b in sources if b.digest not in lacking or b in download.kept)
        if len(held) < len(sources) and download.failures and not problem:
            problem = f"from {name_of(self._me)}, {next(iter(download.failures.values()))}"
        damage = {holder: tuple(digests) for holder, digests in download.damage.items()}
        return Fetched(held, damage, problem, room_bytes, tuple(download.failures))

    @handles(SetFetchRate)
    def _set_fetch_rate(self, request: SetFetchRate) -> FetchProgress:
        self._require(request.holder)
        self._rate_limiter.bytes_per_s = request.bytes_per_s
        return FetchProgress(self._rate_limiter.spent_bytes)

    def _require(self, holder: Holder) -> None:
        if holder != self._me:
            raise Unavailable(f"{name_of(self._me)} has a new disk")

    async def _restore(self, blobs: Sequence[BlobRef]) -> None:
        """Take these blobs out of quarantine. A request for one shows that it is wanted."""
        if self._quarantine.blobs:
            digests = [blob.digest for blob in blobs]
            if count := await self._on_disk(self._quarantine.restore, digests):
                emit_event(
                    self.ctx, f"blobs taken back from quarantine on {name_of(self._me)}: {count:,}"
                )

    async def _make_room(self, size_bytes: int) -> None:
        """Shorten the quarantine if that lets this much be written."""
        if not self._quarantine.size_bytes:
            return
        async with self._making_room:
            lacking_bytes = size_bytes - await self._on_disk(self._storage.room_bytes)
            would_not_fit = size_bytes > 0 and lacking_bytes > self._quarantine.size_bytes
            if lacking_bytes > 0 and not would_not_fit:
                freed_bytes = await self._on_disk(purge_early, self._quarantine, lacking_bytes)
                self._purged_early_bytes += freed_bytes
                emit_early_purge(self.ctx, self._me, freed_bytes)

    async def _keep_the_reserve_free(self) -> None:
        while True:
            await self.ctx.sleep(ROOM_CHECK_S)
            with suppress(Refused):
                await self._make_room(0)

    def _stream(self, chunk: WriteChunk) -> IncomingBlob:
        if chunk.stream not in self._streams:
            if chunk.offset:
                raise Unavailable(f"{name_of(self._me)} has lost the start of the file")
            self._streams[chunk.stream] = IncomingBlob(VerifyingWriter(chunk.blob, self._storage))
            self.ctx.start_task(self._end_when_idle(chunk.stream))
        return self._streams[chunk.stream]

    async def _end_when_idle(self, id: int) -> None:
        """Drop a stream that has stalled. A finished one is kept as long, to answer repeats."""
        stream, reached = self._streams[id], -1
        while reached < stream.writer.size_bytes:
            reached = stream.writer.size_bytes
            await self.ctx.sleep(STALL_S)
        async with stream.turn:
            del self._streams[id]
            await self._abandon(stream, Unavailable(f"{name_of(self._me)} gave up waiting"))
            stream.turn.notify_all()

    async def _abandon(self, stream: IncomingBlob, failure: Refused) -> None:
        stream.failure = failure
        if stream.writer.has_draft:
            with suppress(Refused):
                await self._on_disk(stream.writer.discard)

    async def _corrupt(
        self, size_checked: Sequence[BlobRef], verified: Sequence[BlobRef]
    ) -> tuple[bytes, ...]:
        await self._restore([*size_checked, *verified])
        wrong = await self._on_disk(self._wrongly_sized, [*size_checked, *verified])
        there = [blob for blob in verified if blob.digest not in wrong]
        for bundle in bundles(there, VERIFY_BYTES):
            hashes = {blob: sha256() for blob in bundle}
            for offset in range(0, max(1, *(blob.size_bytes for blob in bundle)), VERIFY_BYTES):
                await self._on_disk(
                    self._hash_more, {b: h.update for b, h in hashes.items()}, offset
                )
            wrong |= {b.digest: None for b, found in hashes.items() if found.digest() != b.digest}
        if intact := [blob.digest for blob in there if blob.digest not in wrong]:
            await self._on_disk(self._storage.secure, intact)
        return tuple(wrong)

    def _wrongly_sized(self, blobs: list[BlobRef]) -> dict[bytes, None]:
        wrong = dict.fromkeys(blob.digest for blob in blobs)
        for blob in blobs:
            with _suppressing_damage():
                if self._storage.size(blob.digest) == blob.size_bytes:
                    wrong.pop(blob.digest, None)
        return wrong

    def _hash_more(self, updates: dict[BlobRef, Callable[[bytes], None]], start: int) -> None:
        for blob, update in updates.items():
            for offset in range(start, min(start + VERIFY_BYTES, blob.size_bytes), CHUNK_BYTES):
                update(self._part(blob, offset, CHUNK_BYTES) or b"")

    def _part(self, blob: BlobRef, offset: int, limit_bytes: int) -> bytes | None:
        size_bytes = max(0, min(limit_bytes, blob.size_bytes - offset))
        with _suppressing_damage():
            content = self._storage.read(blob.digest, offset, size_bytes)
            if len(content) == size_bytes:
                return content
        return None

    async def _on_disk(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._threads:
            try:
                return await self.ctx.offload(work, *args, **kwargs)
            except OSError as error:
                raise Refused(self._disk_error_text(error)) from error

    def _disk_error_text(self, error: OSError) -> str:
        if is_shortage(error):
            return f"{name_of(self._me)} cannot use its disk: {describe_failure(error)}"
        state = "is full" if _is_full(error) else "has failed"
        return f"the disk of {name_of(self._me)} {state} ({error.strerror})"


@contextmanager
def _suppressing_damage() -> Iterator[None]:
    """A copy that cannot be read counts as lost, but not for want of descriptors or memory."""
    try:
        yield
    except OSError as error:
        if is_shortage(error):
            raise


def _is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
