"""Reading and writing the blobs of jobs and models, which have digests but no names."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from shoal.actors.replication.api.blob_writer import MemorySink
from shoal.actors.replication.api.catalog_client import CatalogClient
from shoal.actors.replication.api.download import download
from shoal.actors.replication.api.local_files import LocalFile, upload_item_of
from shoal.actors.replication.api.upload import UploadItem, upload
from shoal.actors.replication.messages import BlobRef, Holder
from shoal.client.errors import ShoalError

from .file_sink import FileSink

Located = dict[BlobRef, tuple[Holder, ...]]


def upload_item_of_bytes(content: bytes) -> UploadItem:
    return UploadItem(None, BlobRef(sha256(content).digest(), len(content)), content)


def upload_item_of_file(path: str) -> UploadItem:
    """Hash a file, and describe it for an upload. Raise `OSError` if it cannot be read."""
    return replace(
        upload_item_of(LocalFile(path, "", os.stat(path).st_size), lambda _: None), name=None
    )


async def keep(catalog: CatalogClient, upload_items: Iterable[UploadItem], owner: str) -> None:
    if not (owned := [replace(upload_item, owners=(owner,)) for upload_item in upload_items]):
        return
    for version in (await upload(catalog, owned, skips_unchanged=True)).versions:
        if isinstance(version, str):
            raise ShoalError(f"cannot store the model: {version}")


async def read(catalog: CatalogClient, blobs: Located, what: str) -> dict[bytes, bytes]:
    buffers = MemorySink()
    for why in (await download(catalog, blobs, buffers)).values():
        raise ShoalError(f"cannot read {what}: {why}")
    return buffers.contents()


async def read_all(catalog: CatalogClient, digests: Sequence[bytes], what: str) -> list[bytes]:
    contents = await read(catalog, await catalog.locate(digests), what)
    if not contents.keys() >= set(digests):
        raise ShoalError(f"cannot read {what}: it has been removed")
    return [contents[digest] for digest in digests]


async def save(catalog: CatalogClient, files: Mapping[Path, BlobRef]) -> dict[Path, str]:
    """Download blobs to paths that do not exist yet. Return the failures, with their reasons."""
    lacking = await catalog.ctx.offload(lambda: {str(p): files[p] for p in files if not p.exists()})
    if not lacking:
        return {}
    landing = await catalog.ctx.offload(FileSink, lacking, None)
    wanted = dict.fromkeys(landing.paths, ()) | await catalog.locate(
        b.digest for b in landing.paths
    )
    missed = await download(catalog, wanted, landing)
    failures = ((path, landing.failures.get(path) or missed.get(b)) for path, b in lacking.items())
    return {Path(path): why for path, why in failures if why}
