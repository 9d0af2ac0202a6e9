"""The store of a cluster with one replica: a blob is stored once this node's disk has it."""

from hashlib import sha256

from ...bus import Actor, Bulk, Context, Refused, handles
from .messages import Blob, GetBlob, PutBlob, Stored
from .storage import BlobStorage


class Store(Actor):
    def __init__(self, ctx: Context, storage: BlobStorage) -> None:
        super().__init__(ctx)
        self._storage = storage

    @handles(PutBlob)
    async def _put(self, request: PutBlob) -> Stored:
        return Stored(await self.ctx.offload(self._write, request.content.data))

    @handles(GetBlob)
    async def _get(self, request: GetBlob) -> Blob:
        return Blob(Bulk(await self.ctx.offload(self._read, request.digest)))

    def _write(self, content: bytes) -> bytes:
        digest = sha256(content).digest()
        try:
            self._storage.write(digest, content)
        except OSError as error:
            raise Refused(f"cannot store data: {error.strerror}") from error
        return digest

    def _read(self, digest: bytes) -> bytes:
        try:
            content = self._storage.read(digest)
        except OSError as error:
            raise Refused(f"cannot read blob {digest.hex()[:12]}: {error.strerror}") from error
        if sha256(content).digest() != digest:
            raise Refused(f"blob {digest.hex()[:12]} is corrupt")
        return content
