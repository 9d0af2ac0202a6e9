"""Finds, hashes and batches the local files of an upload. Every function blocks."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from shoal.actors.replication.messages import MAX_BATCH_FILES, BlobRef

from .bundles import CHUNK_BYTES
from .names import fault_of
from .upload import UploadItem

# A batch ends once its small files, which are kept in memory, reach `HELD_BYTES`, or all its files
# reach `BATCH_BYTES`.
HELD_BYTES = 8 << 20
BATCH_BYTES = 256 << 20
# Its names must fit a log entry.
NAMES_BYTES = 128 << 10

OnFailure = Callable[[str, str], None]


class LocalFile(NamedTuple):
    path: str
    name: str
    size_bytes: int


def files_under(folder: str, prefix: str, on_failure: OnFailure) -> Iterator[LocalFile]:
    """Yield every file below `folder`, hidden ones too.

    Links are followed, unless they form a loop.
    """
    real = Path(folder).resolve()
    stack = [(folder, prefix, frozenset(_identity(above.stat()) for above in real.parents))]
    while stack:
        path, name, above = stack.pop()
        try:
            status = os.stat(path)
            if fault := fault_of(name):
                on_failure(path, f"its name cannot be stored: {fault}")
            elif stat.S_ISREG(status.st_mode):
                yield LocalFile(path, name, status.st_size)
            elif not stat.S_ISDIR(status.st_mode):
                on_failure(path, "it is not a regular file")
            elif _identity(status) in above:
                on_failure(path, "it is a link to a folder above it")
            else:
                above |= {_identity(status)}
                entries = sorted(os.listdir(path), reverse=True)
                stack += ((os.path.join(path, e), f"{name}/{e}", above) for e in entries)
        except OSError as error:
            on_failure(path, error.strerror or str(error))


def batches(
    sources: Iterable[LocalFile], on_hashed: Callable[[int], None], on_failure: OnFailure
) -> Iterator[dict[str, UploadItem]]:
    """Hash the files, and yield them in batches that fit one upload, each a dict by path."""
    batch: dict[str, UploadItem] = {}
    held_bytes = size_bytes = names_bytes = 0
    for source in sources:
        try:
            upload_item = batch[source.path] = upload_item_of(source, on_hashed)
        except OSError as error:
            on_failure(source.path, error.strerror or str(error))
            continue
        if isinstance(upload_item.content, bytes):
            held_bytes += upload_item.blob.size_bytes
        size_bytes += upload_item.blob.size_bytes
        names_bytes += len(source.name.encode())
        is_heavy = held_bytes >= HELD_BYTES or size_bytes >= BATCH_BYTES
        if is_heavy or names_bytes >= NAMES_BYTES or len(batch) == MAX_BATCH_FILES:
            yield batch
            batch, held_bytes, size_bytes, names_bytes = {}, 0, 0, 0
    if batch:
        yield batch


def upload_item_of(source: LocalFile, on_hashed: Callable[[int], None]) -> UploadItem:
    with open(source.path, "rb", buffering=0) as file:
        if source.size_bytes <= CHUNK_BYTES:
            content = file.readall()
            on_hashed(len(content))
            return UploadItem(source.name, BlobRef(sha256(content).digest(), len(content)), content)
        hash = sha256()
        while chunk := file.read(CHUNK_BYTES):
            hash.update(chunk)
            on_hashed(len(chunk))
        return UploadItem(
            source.name, BlobRef(hash.digest(), file.tell()), partial(_read, source.path)
        )


def _read(path: str, offset: int, size_bytes: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size_bytes, offset)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
