"""Weights on their way between tiers. They are spooled to disk, and move in chunks.

Each role has a shelf: a folder in its node's staging, of files named by their digests. The depot
lets the tier below read and write it, on the sockets for files.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...bus import Actor, Address, Bulk, Context, Done, Refused, Request, handles
from ...bus.message import ReplyT
from ..replication.messages import STORE, BlobRef, Unstage
from .wire import DEPOT, GetWeights, PutWeights, TakeTraffic, Traffic, WeightsChunk

# With these, a link of 0.5 Mbit/s gets no chunk twice.
CHUNK_BYTES = 512 << 10
RESEND_S = 10.0
PATIENCE_S = 30.0


def file_of(folder: bytes | Path, blob: BlobRef) -> Path:
    return Path(os.fsdecode(folder), blob.digest.hex())


class Depot(Actor):
    def __init__(self, ctx: Context, staging: Path) -> None:
        super().__init__(ctx)
        self._staging, self._traffic = staging, Counter[str]()

    @handles(GetWeights)
    async def _get(self, request: GetWeights) -> WeightsChunk:
        path = file_of(self._staging / request.folder, request.blob)
        return WeightsChunk(Bulk(await self.ctx.offload(_read, path, request.offset)))

    @handles(PutWeights)
    async def _put(self, request: PutWeights) -> Done:
        path, content = file_of(self._staging / request.folder, request.blob), request.content.data
        await self.ctx.offload(_write, path, request.offset, content)
        self._traffic[request.folder] += len(content)
        return Done()

    @handles(TakeTraffic)
    def _take_traffic(self, request: TakeTraffic) -> Traffic:
        return Traffic(self._traffic.pop(request.folder, 0))


class Shelf:
    """Its methods raise `Refused` and `NoReply`."""

    def __init__(self, ctx: Context, staging: Path) -> None:
        self._ctx = ctx
        # New for each, so that clearing away the last cannot touch it.
        self.name = f"{ctx.address.actor}-{ctx.random.getrandbits(48):012x}"
        self._folder = staging / self.name
        self.path = os.fsencode(self._folder)
        self._turn = asyncio.Lock()

    @staticmethod
    async def clear_all(ctx: Context) -> None:
        """Those of this actor's earlier lives."""
        await ctx.ask(ctx.local(STORE), Unstage(f"{ctx.address.actor}-*"))

    async def open(self) -> None:
        with on_disk():
            await self._ctx.offload(self._folder.mkdir, parents=True, exist_ok=True)

    def close(self) -> None:
        if not self._ctx.is_closing:
            self._ctx.tell(self._ctx.local(STORE), Unstage(self.name))
            self._ctx.tell(self._ctx.local(DEPOT), TakeTraffic(self.name))

    async def fetch(self, blob: BlobRef, node: str, folder: str) -> None:
        path, offload = file_of(self._folder, blob), self._ctx.offload
        async with self._turn:
            if await offload(path.exists):
                return
            await self.open()
            draft = path.with_suffix(".partial")
            for offset in range(0, blob.size_bytes, CHUNK_BYTES):
                chunk = await self._ask(node, GetWeights(folder, blob, offset))
                await offload(_write, draft, offset, chunk.content.data)
            with on_disk():
                await offload(draft.replace, path)

    async def send(self, path: bytes, blob: BlobRef, node: str, folder: str) -> None:
        for offset in range(0, blob.size_bytes, CHUNK_BYTES):
            content = await self._ctx.offload(_read, Path(os.fsdecode(path)), offset)
            await self._ask(node, PutWeights(folder, blob, offset, Bulk(content)))

    async def sweep(self, wanted: Callable[[], Iterable[BlobRef]]) -> None:
        """Removes the other weights. Even if the caller is cancelled, no fetch overlaps that."""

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
        return await self._ctx.ask(Address(node, DEPOT), request, PATIENCE_S, RESEND_S)


@contextmanager
def on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"cannot spool weights to disk: {error.strerror}") from error


def _read(path: Path, offset: int) -> bytes:
    with on_disk(), path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def _write(path: Path, offset: int, content: bytes) -> None:
    """Without truncating, since a chunk may come twice."""
    with on_disk(), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(content)
