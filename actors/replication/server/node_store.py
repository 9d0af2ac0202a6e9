"""The actor through which a node's other actors and children use the store."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import NoReturn

from shoal.actors.election.api.leader_client import FOR_EVER_S, LeaderClient
from shoal.actors.replication.api.blob_writer import MemorySink
from shoal.actors.replication.api.catalog_client import CatalogClient
from shoal.actors.replication.api.download import FINAL, download
from shoal.actors.replication.api.local_files import LocalFile, batches
from shoal.actors.replication.api.names import fault_of
from shoal.actors.replication.api.references import name_blobs
from shoal.actors.replication.api.upload import UploadItem, upload
from shoal.actors.replication.messages import (
    CATALOG,
    MAX_BATCH_FILES,
    NAME_TAKEN,
    Blob,
    BlobRef,
    BlobStored,
    GetBlob,
    KeepFiles,
    Kept,
    ListFiles,
    NameBlobs,
    PruneStaged,
    PutBlob,
    PutFiles,
    PutFilesUnlessTaken,
    ReadSerial,
    Serial,
    SetAside,
    SetAsideOutputs,
    StageBlobs,
    Staged,
    StorePing,
    TakenNames,
    Unstage,
    name_of,
)
from shoal.bus import Actor, Bulk, Context, Done, Endpoints, Refused, Request, Unavailable, handles
from shoal.bus.codec import MAX_MESSAGE_BYTES
from shoal.bus.message import ReplyT

from .staging import Staging
from .storage import BlobStorage

MAX_BLOB_BYTES = MAX_MESSAGE_BYTES - 1024
# For nodes to take or give a copy.
TIMEOUT_S = 30.0
# Pruning goes on while at least this share of a sample has been released.
PRUNE_ON_SHARE = 0.1


class NodeStore(Actor):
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
        # By folder and blob: set once it has been staged.
        self._under_way: dict[tuple[str, BlobRef], asyncio.Event] = {}
        self._leader_client = LeaderClient(ctx, seeds)
        self._catalog_client = CatalogClient(
            ctx, self._ask_catalog, TIMEOUT_S, gossips=not is_guest
        )

    @handles(StorePing)
    def _ping(self, _: StorePing) -> Done:
        return Done()

    @handles(PutBlob)
    async def _put(self, request: PutBlob) -> BlobStored:
        content = request.content.data
        blob = BlobRef((await self.ctx.offload(sha256, content)).digest(), len(content))
        await upload(self._catalog_client, [UploadItem(None, blob, content, request.owners)])
        return BlobStored(blob.digest)

    @handles(PutFiles)
    async def _put_files(self, request: PutFiles) -> Done:
        await self._upload_files(request.files, None, request.are_outputs)
        return Done()

    @handles(PutFilesUnlessTaken)
    async def _put_unless_taken(self, request: PutFilesUnlessTaken) -> TakenNames:
        replaces = {os.fsdecode(path): digest for _, path, digest in request.files}
        pending, taken = [(name, path) for name, path, _ in request.files], []
        while pending:
            uploaded = await self._upload_files(pending, None, replaces=replaces)
            refused = [
                file
                for file, (_, version) in zip(pending, uploaded, strict=True)
                if version == NAME_TAKEN
            ]
            pending = []
            for name, path in refused:
                page = await self._catalog_client.ask(
                    ListFiles(name.encode(), name.encode() + b"\0")
                )
                if page.files:
                    taken.append((path, page.files[0].blob))
                else:  # it has been removed just now
                    pending.append((name, path))
        return TakenNames(tuple(taken))

    @handles(KeepFiles)
    async def _keep_files(self, request: KeepFiles) -> Kept:
        files = [(os.fsdecode(name), path) for name, path in request.files]
        for name, _ in files:
            if fault := fault_of(name):
                raise Refused(f"{name[:80]!r} cannot be a name in the store: {fault}")
        blobs = [blob for blob, _ in await self._upload_files(files, request.owner)]
        located = await self._catalog_client.locate(blob.digest for blob in blobs)
        return Kept(tuple((blob, tuple(map(name_of, located.get(blob, ())))) for blob in blobs))

    @handles(NameBlobs)
    async def _name(self, request: NameBlobs) -> Done:
        await name_blobs(self._catalog_client, request.files, request.owner, request.are_outputs)
        return Done()

    @handles(ReadSerial)
    async def _read_serial(self, request: ReadSerial) -> Serial:
        return await self._ask_catalog(request)

    @handles(SetAsideOutputs)
    async def _set_aside(self, request: SetAsideOutputs) -> SetAside:
        return await self._ask_catalog(request)

    @handles(GetBlob)
    async def _get(self, request: GetBlob) -> Blob:
        if (content := await self.ctx.offload(self._own_copy, request.digest)) is not None:
            return Blob(Bulk(content))
        wanted, buffer = await self._catalog_client.locate([request.digest]), MemorySink()
        if not wanted:
            why = "the store does not have it"
        elif next(iter(wanted)).size_bytes > MAX_BLOB_BYTES:
            why = "it does not fit a message"
        elif not (why := "".join((await download(self._catalog_client, wanted, buffer)).values())):
            return Blob(Bulk(buffer.contents()[request.digest]))
        raise Refused(f"cannot fetch blob {request.digest.hex()[:12]}: {why}")

    @handles(StageBlobs)
    async def _stage_once(self, request: StageBlobs) -> Staged:
        """Stage blobs, waiting for any that another request is staging to the same folder."""
        keys = dict.fromkeys((request.folder, blob) for _, blob in request.files)
        while other := next(filter(None, map(self._under_way.get, keys)), None):
            await other.wait()
        done = asyncio.Event()
        self._under_way |= dict.fromkeys(keys, done)
        try:
            return await self._stage(request)
        finally:
            for key in keys:
                del self._under_way[key]
            done.set()

    async def _stage(self, request: StageBlobs) -> Staged:
        names, missed = {blob: name for name, blob in request.files}, {}
        try:
            opening = self.ctx.offload(self._staging.open, request.folder, names, request.nearby)
            files, lacking = await opening
            if lacking:
                found = await self._catalog_client.locate(blob.digest for blob in lacking)
                wanted = dict.fromkeys(lacking, ()) | found
                missed = await download(self._catalog_client, wanted, files)
        except OSError as error:
            raise Refused(f"cannot write in its data folder: {error.strerror}") from error
        if why := next((why for why in missed.values() if why not in FINAL), None):
            raise Unavailable(f"cannot fetch from the store: {why}")
        lost = tuple((blob.digest, why) for blob, why in missed.items())
        fetched_bytes = sum(blob.size_bytes for blob in lacking if blob not in missed)
        # Two files may have the same content, and one pass gives a blob only one name.
        others = tuple((name, blob) for name, blob in request.files if names[blob] != name)
        if others and not lost:
            rest = await self._stage(StageBlobs(request.folder, others, request.nearby))
            lost, fetched_bytes = rest.lost, fetched_bytes + rest.fetched_bytes
        return Staged(self._staging.path(request.folder), lost, fetched_bytes)

    @handles(Unstage)
    async def _unstage(self, request: Unstage) -> Done:
        await self.ctx.offload(self._staging.remove, request.folder)
        return Done()

    @handles(PruneStaged)
    async def _prune(self, request: PruneStaged) -> Done:
        """Remove released files.

        Samples are checked only while enough of them turn out released.
        """
        digests = await self.ctx.offload(self._staging.digests, request.folder)
        self.ctx.random.shuffle(digests)
        for start in range(0, len(digests), MAX_BATCH_FILES):
            sample = digests[start : start + MAX_BATCH_FILES]
            needed = {blob.digest for blob in await self._catalog_client.locate(sample)}
            released = [digest for digest in sample if digest not in needed]
            await self.ctx.offload(self._staging.remove_files, request.folder, released)
            if len(released) < PRUNE_ON_SHARE * len(sample):
                break
        return Done()

    async def _upload_files(
        self,
        files: Iterable[tuple[str, bytes]],
        owner: str | None,
        are_outputs: bool = False,
        replaces: Mapping[str, bytes | None] | None = None,
    ) -> list[tuple[BlobRef, int]]:
        """Return each file's blob and version. For an owner, they get no names.

        `replaces` gives `UploadItem.replaces`, by path.
        """

        def fail(path: str, why: str) -> NoReturn:
            raise Refused(f"cannot read {path}: {why}")

        uploaded, groups = [], batches(_sources(files), lambda _: None, fail)
        while group := await self.ctx.offload(next, groups, None):
            upload_items = [
                replace(p, name=None, owners=(owner,))
                if owner
                else replace(p, replaces=(replaces or {}).get(path))
                for path, p in group.items()
            ]
            result = await upload(
                self._catalog_client, upload_items, skips_unchanged=True, are_outputs=are_outputs
            )
            for (path, upload_item), version in zip(group.items(), result.versions, strict=True):
                if isinstance(version, str):
                    fail(path, version)
                uploaded.append((upload_item.blob, version))
        return uploaded

    def _own_copy(self, digest: bytes) -> bytes | None:
        with suppress(OSError):
            size_bytes = min(self._storage.size(digest), MAX_BLOB_BYTES)
            content = self._storage.read(digest, 0, size_bytes)
            if sha256(content).digest() == digest:
                return content
        return None

    async def _ask_catalog(self, request: Request[ReplyT]) -> ReplyT:
        return await self._leader_client.ask_leader(CATALOG, request, FOR_EVER_S)


def _sources(files: Iterable[tuple[str, bytes]]) -> Iterator[LocalFile]:
    for name, path in files:
        try:
            yield LocalFile(os.fsdecode(path), name, os.path.getsize(path))
        except OSError as error:
            raise Refused(f"cannot read {os.fsdecode(path)}: {error.strerror}") from error
