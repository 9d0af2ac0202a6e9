"""Where one node keeps its blobs. Every call blocks, and raises `OSError` if the disk fails."""

import shutil
import uuid
from pathlib import Path
from typing import Protocol

from ..durable import claim_folder, make_folder, write_whole

FORMAT = 1


class BlobStorage(Protocol):
    def write(self, digest: bytes, content: bytes) -> None:
        """Returns once the blob is on disk, whole."""

    def read(self, digest: bytes) -> bytes: ...


class BlobFolder:
    """A file for each blob, named by its digest, in one of 256 folders."""

    def __init__(self, folder: Path) -> None:
        claim_folder(folder, "Shoal blob folder", FORMAT)
        self._folder = folder
        self._drafts = folder / "drafts"
        shutil.rmtree(self._drafts, ignore_errors=True)
        self._drafts.mkdir()

    def write(self, digest: bytes, content: bytes) -> None:
        path = self._path(digest)
        make_folder(path.parent)
        write_whole(path, content, self._drafts / uuid.uuid4().hex)

    def read(self, digest: bytes) -> bytes:
        return self._path(digest).read_bytes()

    def _path(self, digest: bytes) -> Path:
        return self._folder / digest[:1].hex() / digest.hex()
