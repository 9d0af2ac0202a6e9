"""Reading parts of a large blob, such as the directory of a stored archive."""

from functools import lru_cache
from io import BytesIO
from typing import BinaryIO

from shoal.actors.replication.api.bundles import CHUNK_BYTES
from shoal.actors.replication.api.download import read_chunk
from shoal.actors.replication.messages import BlobRef
from shoal.bus import Refused
from shoal.client.errors import ShoalError
from shoal.vision.images.inputs import Unreadable
from shoal.vision.images.ranges import RangeFile

from . import blobs
from .session import StoreSession

# A blob up to this size is fetched whole, and so checked against its digest.
WHOLE_BYTES = 16 << 20


def open_blob(session: StoreSession, blob: BlobRef) -> BinaryIO:
    """Open a blob as a seekable file. Raises `Unreadable`, as the file's reads do."""
    catalog = session.catalog_client
    if blob.size_bytes <= WHOLE_BYTES:
        try:
            return BytesIO(session.run(blobs.read_all(catalog, [blob.digest], "the file"))[0])
        except ShoalError as error:
            raise Unreadable(str(error)) from None

    @lru_cache(4)
    def chunk(number: int) -> bytes:
        try:
            return session.run(read_chunk(catalog, blob, number * CHUNK_BYTES))
        except Refused as error:
            raise Unreadable(f"cannot read the file: {error}") from None

    def read(offset: int, size_bytes: int) -> bytes:
        number, start = divmod(offset, CHUNK_BYTES)
        return chunk(number)[start : start + size_bytes]

    return RangeFile(read, blob.size_bytes).buffered()
