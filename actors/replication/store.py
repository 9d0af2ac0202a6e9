"""The store for a node's own actors: blobs that fit a message, and files for its children."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256

from ...bus import Actor, Bulk, Context, Done, Endpoints, Refused, Request, Unavailable, handles
from ...bus.codec import MAX_MESSAGE_BYTES
from ...bus.message import ReplyT
from ..caller import Caller
from .assembly import Draft
from .download import FINAL, download
from .line import Line
from .messages import (
    REGISTRAR,
    Blob,
    BlobRef,
    GetBlob,
    LocateBlobs,
    Pulse,
    PutBlob,
    PutFiles,
    StageBlobs,
    Staged,
    Stored,
    Unstage,
)
from .sources import Source, batches
from .staging import Staging
from .storage import BlobStorage
from .upload import Parcel, upload

MAX_BLOB_BYTES = MAX_MESSAGE_BYTES - 1024
# For nodes to take or give a copy. A leader is waited for without end, as the work is.
PATIENCE_S = 30.0
FOR_EVER_S = 1e9


class Buffer:
    """A destination for one blob, and its own draft."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, blobs: Sequence[tuple[BlobRef, bytes]]) -> None:
        self.parts = [content for _, content in blobs]

    def draft(self, blob: BlobRef) -> Draft:
        self.parts = []
        return self

    def append(self, content: bytes) -> None:
        self.parts.append(content)

    def keep(self) -> None:
        pass

    def discard(self) -> None:
        pass


class Store(Actor):
    def __init__(
        self,
        ctx: Context,
        seeds: Mapping[str, Endpoints],
        storage: BlobStorage,
        staging: Staging,
        is_guest: bool,
    ) -> None:
        super().__init__(ctx)
        self._storage, self._staging = storage, staging
        self._caller = Caller(ctx, seeds)
        self._line = Line(ctx, self._ask_registrar, PATIENCE_S, gossips=not is_guest)

    @handles(Pulse)
    def _pulse(self, _: Pulse) -> Done:
        return Done()

    @handles(PutBlob)
    async def _put(self, request: PutBlob) -> Stored:
        content = request.content.data
        blob = BlobRef((await self.ctx.offload(sha256, content)).digest(), len(content))
        await upload(self._line, [Parcel(None, blob, content, request.owners)])
        return Stored(blob.digest)

    @handles(PutFiles)
    async def _put_files(self, request: PutFiles) -> Done:
        def fail(path: str, why: str) -> None:
            raise Refused(f"cannot read {path}: {why}")

        groups = batches(_sources(request), lambda _: None, fail)
        while group := await self.ctx.offload(next, groups, None):
            receipt = await upload(self._line, list(group.values()), skips_unchanged=True)
            for path, version in zip(group, receipt.versions, strict=True):
                if isinstance(version, str):
                    fail(path, version)
        return Done()

    @handles(GetBlob)
    async def _get(self, request: GetBlob) -> Blob:
        if (content := await self.ctx.offload(self._own_copy, request.digest)) is not None:
            return Blob(Bulk(content))
        wanted, buffer = (
            dict((await self._line.ask(LocateBlobs((request.digest,)))).blobs),
            Buffer(),
        )
        if not wanted:
            why = "the store does not have it"
        elif next(iter(wanted)).size_bytes > MAX_BLOB_BYTES:
            why = "it does not fit a message"
        elif not (why := "".join((await download(self._line, wanted, buffer)).values())):
            return Blob(Bulk(b"".join(buffer.parts)))
        raise Refused(f"cannot fetch blob {request.digest.hex()[:12]}: {why}")

    @handles(StageBlobs)
    async def _stage(self, request: StageBlobs) -> Staged:
        names, missed = {blob: name for name, blob in request.files}, {}
        try:
            opening = self.ctx.offload(self._staging.open, request.folder, names, request.nearby)
            files, lacking = await opening
            if lacking:
                found = await self._line.ask(LocateBlobs(tuple(blob.digest for blob in lacking)))
                wanted = dict.fromkeys(lacking, ()) | dict(found.blobs)
                missed = await download(self._line, wanted, files)
        except OSError as error:
            raise Refused(f"cannot write in its data folder: {error.strerror}") from error
        if why := next((why for why in missed.values() if why not in FINAL), None):
            raise Unavailable(f"cannot fetch from the store: {why}")
        lost = tuple((blob.digest, why) for blob, why in missed.items())
        return Staged(self._staging.path(request.folder), lost)

    @handles(Unstage)
    async def _unstage(self, request: Unstage) -> Done:
        await self.ctx.offload(self._staging.remove, request.folder)
        return Done()

    def _own_copy(self, digest: bytes) -> bytes | None:
        with suppress(OSError):
            size_bytes = min(self._storage.size(digest), MAX_BLOB_BYTES)
            if sha256(content := self._storage.read(digest, 0, size_bytes)).digest() == digest:
                return content
        return None

    async def _ask_registrar(self, request: Request[ReplyT]) -> ReplyT:
        return await self._caller.ask_leader(REGISTRAR, request, FOR_EVER_S)


def _sources(request: PutFiles) -> Iterator[Source]:
    for name, path in request.files:
        try:
            yield Source(os.fsdecode(path), name, os.path.getsize(path))
        except OSError as error:
            raise Refused(f"cannot read {os.fsdecode(path)}: {error.strerror}") from error
