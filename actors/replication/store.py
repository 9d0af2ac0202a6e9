"""The store for a node's own actors: blobs that fit a message, such as pages of inputs and rows."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

from ...bus import Actor, Bulk, Context, Done, Endpoints, Refused, Request, handles
from ...bus.codec import MAX_MESSAGE_BYTES
from ...bus.message import ReplyT
from ..caller import Caller
from .assembly import Draft
from .download import download
from .line import Line
from .messages import REGISTRAR, Blob, BlobRef, GetBlob, LocateBlobs, Pulse, PutBlob, Stored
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
    def __init__(self, ctx: Context, own: Endpoints, storage: BlobStorage) -> None:
        super().__init__(ctx)
        self._storage = storage
        self._caller = Caller(ctx, {ctx.address.peer: own})
        self._line = Line(ctx, self._ask_registrar, PATIENCE_S)

    @handles(Pulse)
    def _pulse(self, _: Pulse) -> Done:
        return Done()

    @handles(PutBlob)
    async def _put(self, request: PutBlob) -> Stored:
        content = request.content.data
        blob = BlobRef((await self.ctx.offload(sha256, content)).digest(), len(content))
        await upload(self._line, [Parcel(None, blob, content)], owner=request.owner)
        return Stored(blob.digest)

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
        raise Refused(f"cannot read blob {request.digest.hex()[:12]}: {why}")

    def _own_copy(self, digest: bytes) -> bytes | None:
        with suppress(OSError):
            size_bytes = min(self._storage.size(digest), MAX_BLOB_BYTES)
            if sha256(content := self._storage.read(digest, 0, size_bytes)).digest() == digest:
                return content
        return None

    async def _ask_registrar(self, request: Request[ReplyT]) -> ReplyT:
        return await self._caller.ask_leader(REGISTRAR, request, FOR_EVER_S)
