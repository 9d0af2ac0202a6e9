"""Pinning a graph's inputs: the versions that the store has now stay its own until it is done."""

import asyncio
from collections.abc import Sequence

from shoal.actors.coordinator.messages.jobs import input_owner
from shoal.actors.replication.api.catalog_client import CatalogClient
from shoal.actors.replication.api.references import claim
from shoal.actors.replication.messages import BlobRef, Listed, name_of
from shoal.actors.tasks.formats import FolderPage, write_folder
from shoal.actors.tasks.messages import FileRef, NamedFile
from shoal.client.errors import ShoalError
from shoal.client.store import blobs
from shoal.client.store.select import Selection, select

AT_ONCE = 100

Found = tuple[Selection, Listed]


async def find(catalog: CatalogClient, names: Sequence[str]) -> list[Found | None]:
    """Resolve each name in the store, with its first file.

    A name that does not exist gives None.
    """

    async def one(name: str) -> Found | None:
        if not (selection := await select(catalog, name)):
            return None
        first = await anext(selection.files(catalog), None)
        return (selection, first) if first else None

    found: list[Found | None] = []
    for start in range(0, len(names), AT_ONCE):
        found += await asyncio.gather(*map(one, names[start : start + AT_ONCE]))
    return found


async def bind(
    catalog: CatalogClient, job: str, inputs: Sequence[tuple[str, Found]]
) -> list[NamedFile]:
    """Claim the current versions of up to 500 inputs for the job."""
    owner, bound = input_owner(job, 0), list[NamedFile]()
    await _claim(
        catalog, owner, [(n, first.blob) for n, (selection, first) in inputs if selection.is_one]
    )
    for name, (selection, first) in inputs:
        if selection.is_one:
            homes = tuple(map(name_of, first.holders))
            bound.append((name, FileRef(first.blob, first.blob.size_bytes, False, homes)))
        else:
            bound.append((name, await _list(catalog, owner, selection)))
    return bound


async def _list(catalog: CatalogClient, owner: str, selection: Selection) -> FileRef:
    async def keep(page: FolderPage) -> BlobRef:
        await _claim(catalog, owner, page.files)
        upload_item = blobs.upload_item_of_bytes(page.encode())
        await blobs.keep(catalog, [upload_item], owner)
        return upload_item.blob

    files = ((file.name, file.blob) async for file in selection.files(catalog))
    return FileRef(*await write_folder(files, keep), True)


async def _claim(catalog: CatalogClient, owner: str, files: Sequence[tuple[str, BlobRef]]) -> None:
    if files and (gone := await claim(catalog, [(owner, blob) for _, blob in files])):
        name = next(name for name, blob in files if blob in gone)
        raise ShoalError(f"cannot read {name}: it has just been removed, or is lost")
