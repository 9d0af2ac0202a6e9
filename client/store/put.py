"""`store put`. A folder goes in batches, each of which is committed by itself."""

import asyncio
import os
import stat
from collections.abc import Callable, Iterable
from itertools import islice

from shoal.actors.replication.api.local_files import LocalFile, batches, files_under
from shoal.actors.replication.api.upload import UploadItem, UploadResult, upload
from shoal.actors.settings.messages import MAX_REPLICAS
from shoal.bus import Refused, task_group
from shoal.client.errors import ShoalError

from .results import FileFailure, PutResult
from .select import Selection, as_stored, checked_name
from .session import BatchTransferProgress, StoreSession

BATCHES_IN_FLIGHT = 3
COUNTED_PER_TURN = 1000


class Put:
    def __init__(self, path: str, name: str) -> None:
        """Check everything that can be checked without a cluster."""
        name = checked_name(name, may_be_folder=True)
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            raise ShoalError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
        self._is_folder = stat.S_ISDIR(status.st_mode)
        if not (self._is_folder or stat.S_ISREG(status.st_mode)):
            raise ShoalError(f"{path} is not a regular file or a folder; save it to a file first")
        if name.endswith("/"):
            name = name[:-1] if self._is_folder else checked_name(name + os.path.basename(path))
        self._root = LocalFile(path, name, status.st_size)
        self.changed_bytes = 0
        self._failures: list[FileFailure] = []
        self._files = self._size = self._unchanged = self._sent = 0
        # The result of the batch with the fewest copies. One with fewer than wanted comes first.
        self._weakest = UploadResult(copies=MAX_REPLICAS + 1)
        self._last: tuple[int, str] | None = None
        self._is_over = False

    def run(self, session: StoreSession, on_note: Callable[[str], None]) -> PutResult:
        self._catalog_client = session.catalog_client
        self._progress_counter = session.progress_counter
        self._progress_counter.restart("putting" if self._is_folder else "hashing")
        try:
            session.run(self._put_all(session.is_watched))
        except Refused as error:
            if not self._files:
                raise
            done = f"Files stored so far: {self._files:,}; put the folder again for the rest."
            raise type(error)(f"{' '.join(str(error).splitlines())}\n{done}") from error
        finally:
            self._is_over = True
        if not self._last and self._failures:
            raise ShoalError(f"cannot put {self._failures[0].name}: {self._failures[0].error}")
        if not self._last:
            raise ShoalError(f"there are no files in {self._root.path}")
        weakest = self._weakest
        if weakest.copies < weakest.wanted:
            why = f" ({'; '.join(weakest.obstacles)})" if weakest.obstacles else ""
            on_note(
                f"Only {weakest.copies} of {weakest.wanted} replicas were written{why}. "
                "Repair makes the rest once a node can take them."
            )
        version, sha256 = (None, None) if self._is_folder else self._last
        return PutResult(
            name=self._root.name,
            version=version,
            sha256=sha256,
            files=self._files,
            size=self._size,
            unchanged=self._unchanged,
            sent=self._sent,
            replicas=weakest.copies,
            wanted_replicas=weakest.wanted,
            failures=self._failures,
        )

    def _sources(self, on_failure: Callable[[str, str], None]) -> Iterable[LocalFile]:
        root = self._root
        return files_under(root.path, root.name, on_failure) if self._is_folder else [root]

    async def _put_all(self, is_watched: bool) -> None:
        room = asyncio.Semaphore(BATCHES_IN_FLIGHT)
        await self._catalog_client.placement()  # before any hashing, in case there is no quorum
        name = await as_stored(self._catalog_client, self._root.name, self._is_folder)
        self._root = self._root._replace(name=name)
        await self._require_hides_nothing()
        remaining = batches(self._sources(self._fail), self._on_hashed, self._fail)
        async with task_group() as group:
            if is_watched:
                group.create_task(self._count())
            while await room.acquire() and (
                batch := await self._catalog_client.ctx.offload(lambda: next(remaining, None))
            ):
                group.create_task(self._put(batch)).add_done_callback(lambda _: room.release())

    async def _require_hides_nothing(self) -> None:
        """A name that is both a file and a folder means the file, in every other command."""
        name = self._root.name
        is_file, is_folder = [
            bool(await selection.first_page(self._catalog_client))
            for selection in (Selection(name, is_one=True), Selection(f"{name}/"))
        ]
        if is_folder and not (self._is_folder or is_file):
            raise Refused(f"{name} is a folder in the store.\nTo put a file in it, write {name}/")
        if is_file and self._is_folder and not is_folder:
            raise Refused(f"{name} is a file in the store.\nChoose another name for the folder.")

    async def _count(self) -> None:
        sources = iter(self._sources(lambda *_: None))
        while some := await self._catalog_client.ctx.offload(
            lambda: [*islice(sources, COUNTED_PER_TURN)]
        ):
            self._progress_counter.files += len(some)
            self._progress_counter.size += sum(source.size_bytes for source in some)

    async def _put(self, batch: dict[str, UploadItem]) -> None:
        def on_sent(size_bytes: int) -> None:
            self._sent += size_bytes
            allowance.spend(size_bytes // replicas)

        if self._progress_counter.stage == "hashing":
            self._progress_counter.stage, self._progress_counter.size_done = "putting", 0
        upload_items, replicas = (
            list(batch.values()),
            (await self._catalog_client.placement()).node_list.wanted,
        )
        allowance = BatchTransferProgress(
            self._progress_counter, sum(upload_item.blob.size_bytes for upload_item in upload_items)
        )
        receipt = await upload(
            self._catalog_client, upload_items, on_sent, skips_unchanged=self._is_folder
        )
        allowance.close(len(upload_items))
        self._weakest = min(
            self._weakest,
            receipt,
            key=lambda result: (result.copies >= result.wanted, result.copies),
        )
        for (path, upload_item), version in zip(batch.items(), receipt.versions, strict=True):
            if isinstance(version, str):
                self._fail(path, version)
            else:
                self._files += 1
                self._size += upload_item.blob.size_bytes
                if not version:
                    self._unchanged += 1
                else:
                    self.changed_bytes += upload_item.blob.size_bytes
                self._last = version, upload_item.blob.digest.hex()

    def _on_hashed(self, size_bytes: int) -> None:
        if self._is_over:
            raise asyncio.CancelledError  # or Ctrl-C would wait for this thread
        if self._progress_counter.stage == "hashing":
            self._progress_counter.size_done += size_bytes

    def _fail(self, path: str, error: str) -> None:
        self._failures.append(FileFailure(path, error))
