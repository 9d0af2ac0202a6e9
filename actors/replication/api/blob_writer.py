"""Writes a blob from its chunks, and keeps it only if it matches its SHA-256.

The store's uploads, downloads and repairs use it, and so do the transfers of federated weights.
"""

import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from shoal.actors.replication.messages import BlobRef


class PartialBlob(Protocol):
    """A blob that is being written. It is invisible until `keep` is called."""

    def append(self, content: bytes) -> None: ...

    def keep(self) -> None: ...

    def discard(self) -> None:
        """Delete what was written.

        It does nothing after `keep`, and never raises for a full disk.
        """


class BlobSink(Protocol):
    """Where blobs go: a node's disk, or a user's files. The calls block."""

    def write(self, blobs: Sequence[tuple[BlobRef, bytes]]) -> None: ...

    def draft(self, blob: BlobRef) -> PartialBlob: ...


def write_verified(destination: BlobSink, blobs: Sequence[tuple[BlobRef, bytes]]) -> list[bytes]:
    """Write the blobs whose SHA-256 matches, and return the digests of the rest."""
    corrupt = [blob.digest for blob, content in blobs if sha256(content).digest() != blob.digest]
    destination.write([(blob, content) for blob, content in blobs if blob.digest not in corrupt])
    return corrupt


class VerifyingWriter:
    """Takes one blob's chunks in order. Its methods block, and are called one at a time.

    After the last chunk, `is_complete` is true, and `is_kept` says whether the digest matched.
    """

    def __init__(self, blob: BlobRef, destination: BlobSink) -> None:
        self.blob, self._destination = blob, destination
        self.size_bytes = 0
        self.is_kept = False
        self._hash = sha256()
        self._draft: PartialBlob | None = None
        self._adding, self.is_abandoned = threading.Lock(), False

    @property
    def is_complete(self) -> bool:
        return self.size_bytes >= self.blob.size_bytes

    @property
    def has_draft(self) -> bool:
        return self._draft is not None

    def add(self, content: bytes) -> None:
        try:
            with self._adding:
                if not self.is_abandoned:
                    self._add(content)
        finally:
            if self.is_abandoned:
                self.discard()

    def abandon(self) -> None:
        """Give up on the blob, unless it is kept already. It is safe to call during `add`."""
        self.is_abandoned = True
        if not self._adding.locked():
            self.discard()

    def _add(self, content: bytes) -> None:
        draft = self._draft = self._draft or self._destination.draft(self.blob)
        self._hash.update(content)
        draft.append(content)
        if self.size_bytes + len(content) >= self.blob.size_bytes:
            if self._hash.digest() == self.blob.digest:
                draft.keep()
                self.is_kept = True
            self.discard()
        # The size is updated last, since other threads read `is_complete` and then `is_kept`.
        self.size_bytes += len(content)

    def discard(self) -> None:
        """Close the partial blob, and delete it unless it was kept.

        Do not call this during `add`.
        """
        draft, self._draft = self._draft, None
        if draft:
            draft.discard()


class PlainFiles:
    """A `BlobSink` that writes each blob to a given path, atomically but without syncing."""

    def __init__(self, paths: Mapping[BlobRef, Path]) -> None:
        self._paths = paths

    def write(self, blobs: Sequence[tuple[BlobRef, bytes]]) -> None:
        for blob, content in blobs:
            draft = self.draft(blob)
            try:
                draft.append(content)
                draft.keep()
            finally:
                draft.discard()

    def draft(self, blob: BlobRef) -> PartialBlob:
        return PartialPlainFile(self._paths[blob])


class PartialPlainFile:
    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(f".{uuid.uuid4().hex}")
        self._file = self._draft.open("wb")

    def append(self, content: bytes) -> None:
        self._file.write(content)

    def keep(self) -> None:
        self._file.close()
        self._draft.replace(self._path)

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._draft.unlink()


class MemorySink:
    """A `BlobSink` that collects blobs in memory."""

    def __init__(self) -> None:
        self._blobs: dict[bytes, PartialMemoryBlob] = {}

    def write(self, blobs: Sequence[tuple[BlobRef, bytes]]) -> None:
        for blob, content in blobs:
            self.draft(blob).append(content)

    def draft(self, blob: BlobRef) -> PartialBlob:
        self._blobs[blob.digest] = PartialMemoryBlob()
        return self._blobs[blob.digest]

    def contents(self) -> dict[bytes, bytes]:
        return {digest: b"".join(blob.parts) for digest, blob in self._blobs.items()}


class PartialMemoryBlob:
    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def append(self, content: bytes) -> None:
        self.parts.append(content)

    def keep(self) -> None:
        pass

    def discard(self) -> None:
        pass
