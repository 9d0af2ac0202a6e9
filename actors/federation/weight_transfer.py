"""Moves weights between tiers, in chunks that are spooled to disk and checked by SHA-256.

Each role has a spool: a folder in its node's staging area, with files named by their digests. The
weight server lets the tier below fetch from it and add to it. It asks the round server about each
chunk, so a peer never names a file, and moves only the weights of its own task.
"""

import asyncio
import hashlib
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from shoal.actors.replication.api.blob_writer import PlainFiles, VerifyingWriter
from shoal.actors.replication.messages import STORE, BlobRef, StageBlobs, Unstage
from shoal.bus import Actor, Address, Bulk, Context, Done, NoReply, Refused, Request, handles
from shoal.bus.message import ReplyT

from .messages import CLOUD
from .wire import (
    EDGES,
    WEIGHT_SERVER,
    CloseSpool,
    GetWeights,
    LocateWeights,
    ParticipantId,
    PutWeights,
    TakeTraffic,
    Traffic,
    WeightsChunk,
)

# With these, a link of 0.5 Mbit/s gets no chunk twice.
CHUNK_BYTES = 512 << 10
RESEND_S = 10.0
TIMEOUT_S = 30.0
REMEMBERED_SPOOLS = 100
MISMATCH = "the weights that arrived do not match their SHA-256"


def file_of(folder: bytes | Path, blob: BlobRef) -> Path:
    return Path(os.fsdecode(folder), blob.digest.hex())


def blob_of(path: Path) -> BlobRef:
    with path.open("rb") as file:
        return BlobRef(hashlib.file_digest(file, "sha256").digest(), file.tell())


class WeightServer(Actor):
    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self._traffic = Counter[str]()
        # By upload path, of which each member has one for each slot: its latest upload.
        self._writers: dict[Path, VerifyingWriter] = {}
        self._writing = asyncio.Lock()
        # A chunk that was accepted just before its spool closed must not open a file afterwards.
        self._closed_spools: deque[str] = deque(maxlen=REMEMBERED_SPOOLS)

    @handles(GetWeights)
    async def _get(self, request: GetWeights) -> WeightsChunk:
        path = await self._locate(request)
        return WeightsChunk(Bulk(await self.ctx.offload(_read, path, request.offset)))

    @handles(PutWeights)
    async def _put(self, request: PutWeights) -> Done:
        content = request.content.data
        if request.offset + len(content) > request.blob.size_bytes:
            raise Refused("the chunk lies beyond the end of its weights")
        upload = await self._locate(request)
        async with self._writing:
            if upload.parent.name in self._closed_spools:
                raise Refused("the training has ended here")
            self._traffic[upload.parent.name] += len(content)
            try:
                with on_disk():
                    await self._add_chunk(upload, request)
            except Refused:
                self._abandon(upload)
                raise
        return Done()

    @handles(CloseSpool)
    async def _close_spool(self, request: CloseSpool) -> None:
        async with self._writing:
            self._closed_spools.append(request.folder)
            self._traffic.pop(request.folder, None)
            for upload in [path for path in self._writers if path.parent.name == request.folder]:
                self._abandon(upload)

    async def _add_chunk(self, upload: Path, chunk: PutWeights) -> None:
        """Append a chunk to a member's upload. Chunks come in order, but may be repeated."""
        writer = self._writers.get(upload)
        # A finished upload that starts again may have been taken and deleted since.
        is_restarted = writer is not None and writer.is_complete and chunk.offset == 0
        if writer is None or writer.blob != chunk.blob or is_restarted:
            if chunk.offset:
                raise Refused("the start of the weights has been lost")
            self._abandon(upload)
            await self.ctx.offload(_remove_other_uploads, upload, chunk.blob)
            sink = PlainFiles({chunk.blob: _verified_path(upload, chunk.blob)})
            writer = self._writers[upload] = VerifyingWriter(chunk.blob, sink)
        if chunk.offset > writer.size_bytes:
            raise Refused("a chunk of the weights is missing")
        if chunk.offset == writer.size_bytes and not writer.is_complete:
            await self.ctx.offload(writer.add, chunk.content.data)
        if writer.is_complete and not writer.is_kept:
            raise Refused(MISMATCH)

    def _abandon(self, upload: Path) -> None:
        if writer := self._writers.pop(upload, None):
            writer.abandon()

    @handles(TakeTraffic)
    def _take_traffic(self, request: TakeTraffic) -> Traffic:
        return Traffic(self._traffic.pop(request.folder, 0))

    async def _locate(self, request: GetWeights | PutWeights) -> Path:
        server = self.ctx.local(EDGES if request.participant.client else CLOUD)
        question = LocateWeights(request.participant, request.node, request.blob, False)
        if isinstance(request, PutWeights):
            question = replace(question, is_upload=True, slot=request.slot)
        try:
            return Path(os.fsdecode((await self.ctx.ask(server, question, RESEND_S)).path))
        except NoReply as error:  # a guest has no cloud
            raise Refused(str(error)) from error


class WeightSpool:
    """One role's folder of weights. Its methods raise `Refused` and `NoReply`."""

    def __init__(self, ctx: Context, staging: Path) -> None:
        self._ctx = ctx
        # Each spool gets a new name, so that deleting an earlier spool cannot touch this one.
        self.name = f"{ctx.address.actor}-{ctx.random.getrandbits(48):012x}"
        self._folder = staging / self.name
        self.path = os.fsencode(self._folder)
        self._turn = asyncio.Lock()

    @staticmethod
    async def clear_all(ctx: Context) -> None:
        """Delete the spools that this actor left behind before it restarted."""
        await ctx.ask(ctx.local(STORE), Unstage(f"{ctx.address.actor}-*"))

    async def open(self) -> None:
        with on_disk():
            await self._ctx.offload(self._folder.mkdir, parents=True, exist_ok=True)

    def close(self) -> None:
        if not self._ctx.is_closing:
            self._ctx.tell(self._ctx.local(STORE), Unstage(self.name))
            self._ctx.tell(self._ctx.local(WEIGHT_SERVER), CloseSpool(self.name))

    async def stage(self, blob: BlobRef) -> None:
        """Copy a blob here from the store."""
        request = StageBlobs(self.name, ((blob.digest.hex(), blob),))
        for _, why in (await self._ctx.ask(self._ctx.local(STORE), request)).lost:
            raise Refused(f"cannot read its weights or records from the store: {why}")

    async def fetch(self, blob: BlobRef, participant: ParticipantId, server_node: str) -> None:
        path, offload = file_of(self._folder, blob), self._ctx.offload
        async with self._turn:
            if await offload(os.path.exists, path):
                return
            await self.open()
            writer, node = VerifyingWriter(blob, PlainFiles({blob: path})), self._ctx.address.peer
            try:
                for offset in range(0, blob.size_bytes, CHUNK_BYTES):
                    chunk = await self._ask(
                        server_node, GetWeights(participant, node, blob, offset)
                    )
                    with on_disk():
                        await offload(writer.add, chunk.content.data)
            finally:
                writer.abandon()
            if not writer.is_kept:
                raise Refused(MISMATCH)

    async def send(
        self, path: bytes, blob: BlobRef, slot: int, participant: ParticipantId, server_node: str
    ) -> None:
        node = self._ctx.address.peer
        for offset in range(0, blob.size_bytes, CHUNK_BYTES):
            content = await self._ctx.offload(_read, Path(os.fsdecode(path)), offset)
            chunk = PutWeights(participant, node, blob, offset, Bulk(content), slot)
            await self._ask(server_node, chunk)

    async def sweep(self, wanted: Callable[[], Iterable[BlobRef]]) -> None:
        """Delete all weights but those `wanted`.

        No fetch overlaps the deletion, even if the caller is cancelled.
        """

        async def in_turn() -> None:
            async with self._turn:
                await self._ctx.offload(self._sweep, {blob.digest.hex() for blob in wanted()})

        await asyncio.shield(self._ctx.start_task(in_turn()))

    def _sweep(self, kept: Collection[str]) -> None:
        with suppress(OSError):
            for path in self._folder.iterdir():
                if path.name not in kept and len(path.stem) == 64:
                    path.unlink()

    async def _ask(self, node: str, request: Request[ReplyT]) -> ReplyT:
        return await self._ctx.ask(Address(node, WEIGHT_SERVER), request, TIMEOUT_S, RESEND_S)


@contextmanager
def on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"cannot spool weights to disk: {error.strerror}") from error


def take_upload(upload: Path, blob: BlobRef) -> None:
    """Give a verified upload the name of its digest. Raise `Refused` if it has not arrived."""
    target = file_of(upload.parent, blob)
    with on_disk():
        if _verified_path(upload, blob).exists():
            _verified_path(upload, blob).replace(target)
        elif not target.exists() or target.stat().st_size != blob.size_bytes:
            raise Refused("the weights have not arrived")


def _verified_path(upload: Path, blob: BlobRef) -> Path:
    return upload.with_name(f"{upload.name}-{blob.digest.hex()}-{blob.size_bytes}")


def _remove_other_uploads(upload: Path, blob: BlobRef) -> None:
    """Remove a member's earlier upload that was never taken, so that it cannot fill the disk."""
    for path in upload.parent.glob(f"{upload.name}-*"):
        if path != _verified_path(upload, blob):
            path.unlink(missing_ok=True)


def _read(path: Path, offset: int) -> bytes:
    with on_disk(), path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)
