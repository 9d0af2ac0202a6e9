"""The store, as the other actors see it."""

from typing import Annotated

import msgspec

from ...bus import Bulk, Message, Request

STORE = "store"

Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class Stored(Message, frozen=True):
    digest: Digest


class PutBlob(Request[Stored], frozen=True):
    """Answered once every replica is on disk."""

    content: Bulk


class Blob(Message, frozen=True):
    content: Bulk


class GetBlob(Request[Blob], frozen=True):
    """What comes back has been checked against its digest."""

    digest: Digest
