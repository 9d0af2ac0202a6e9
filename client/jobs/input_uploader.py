"""Adding pages to a job that is already running, with the files that they need."""

import asyncio
import os
import time
from array import array
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace as changed

from msgspec.structs import replace

from shoal.actors.coordinator.api import RangeSet
from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    ENDED,
    AddPages,
    JobStatus,
    Page,
    Shortcuts,
    input_owner,
)
from shoal.actors.inference.formats import (
    InputFile,
    InputPage,
    ModelBundle,
    encode_page,
    encode_results,
)
from shoal.actors.replication.api.download import REMOVED
from shoal.actors.replication.api.references import claim
from shoal.actors.replication.api.upload import UploadItem, upload
from shoal.actors.replication.messages import BlobRef
from shoal.bus import Refused
from shoal.client.errors import ShoalError
from shoal.client.inputs.sources import FolderGone
from shoal.client.progress import ProgressReporter
from shoal.client.results.types import Progress
from shoal.client.store import blobs
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection

from .capacity import StoreCapacity
from .locality import arrange
from .pages import PendingPage
from .reader import require_done

PAGES_IN_FLIGHT = 3
HEARTBEAT_S = 0.5


class InputUploader:
    def __init__(
        self,
        connection: Connection,
        job: JobStatus,
        pages: int,
        slots: Mapping[str, int],
        reporter: ProgressReporter,
    ) -> None:
        """`pages` is how many pages the job has already."""
        self._connection, self._catalog_client = connection, StoreSession(connection).catalog_client
        self._job, self._slots, self._reporter = job, slots, reporter
        self._pages, self._total = pages, job.total
        self._in_flight: deque[Future[None]] = deque()
        # The first index of each page that has been added, and the order of that page.
        self._starts: list[int] = []
        self._positions: dict[int, array[int]] = {}
        self._is_uploading = self._has_waited = False

    def feed(
        self,
        bundle: ModelBundle,
        upload_items: list[UploadItem],
        stored: list[BlobRef],
        drafts: Iterable[PendingPage],
        room: StoreCapacity,
    ) -> None:
        """Upload the model and add every page.

        The model goes first or, if the nodes can read it from this machine's cache, beside the
        pages. `upload_items` are its blobs to upload, and `stored` those that the store has.
        """
        nearby = {
            blob for variant in bundle.variants if variant.nearby for _, blob in variant.files
        }
        first = [upload_item for upload_item in upload_items if upload_item.blob not in nearby]
        rest = [upload_item for upload_item in upload_items if upload_item.blob in nearby]
        heartbeats = self._connection.start(self._send_heartbeats())
        model_upload = self._connection.start(blobs.keep(self._catalog_client, rest, self._job.id))
        try:
            self._in_flight.append(self._connection.start(self._store_model(stored, first)))
            for draft in drafts:
                self._is_uploading |= bool(draft.upload_items)
                self._wait_for_uploads(PAGES_IN_FLIGHT - 1)
                self._wait_for_room(room, draft.size_bytes)
                before = self._in_flight[-1] if self._in_flight else None
                adding = self._add(draft, self._pages, self._total, before)
                self._in_flight.append(self._connection.start(adding))
                room.spend(draft.size_bytes, self._in_flight[-1])
                self._pages, self._total = self._pages + 1, self._total + len(draft.files)
            self._in_flight.append(model_upload)
            self._wait_for_uploads(0)
            self._connection.run(self._tell(AddPages(self._job.id, self._pages, is_last=True)))
        except FolderGone:
            # The job works on what it has while it waits for the rest.
            self._in_flight.append(model_upload)
            self._wait_for_uploads(0)
            raise
        finally:
            for task in (heartbeats, model_upload, *self._in_flight):
                task.cancel()

    async def _store_model(self, stored: list[BlobRef], upload_items: list[UploadItem]) -> None:
        if stored and await claim(self._catalog_client, [(self._job.id, blob) for blob in stored]):
            raise ShoalError(f"the model {self._job.model} has just been removed")
        await blobs.keep(self._catalog_client, upload_items, self._job.id)

    def _wait_for_uploads(self, left: int) -> None:
        """Wait until at most `left` uploads are under way."""
        while len(self._in_flight) > left or (self._in_flight and self._in_flight[0].done()):
            self._connection.finish(self._in_flight.popleft(), self._check)
        self._check()

    def _check(self) -> None:
        job = self._job
        if job.state in ENDED:
            require_done(job)
        counts = job.total, job.done, job.failed, job.recent_rate
        self._reporter.progress(Progress("uploading" if self._is_uploading else "listing", *counts))

    def _wait_for_room(self, room: StoreCapacity, size_bytes: int) -> None:
        if room.has(size_bytes):
            return
        # Uploads that have partly arrived count both as used and as coming, so let them finish.
        self._wait_for_uploads(0)
        done, deadline = -1, 0.0
        while not room.has(size_bytes):
            self._check()
            if self._job.done > done:
                done, deadline = self._job.done, time.monotonic() + self._connection.timeout_s
            if time.monotonic() > deadline:
                raise room.refusal(size_bytes)
            if not self._has_waited:
                self._has_waited = True
                self._reporter.note(
                    "The store is nearly full, so the upload keeps pace with the job."
                )
            time.sleep(HEARTBEAT_S)

    async def _add(
        self, draft: PendingPage, number: int, first: int, before: Future[None] | None
    ) -> None:
        files, homes = arrange(draft.files, await self._catalog_client.placement(), self._slots)
        # Where each input of the user's order is in the sorted page.
        positions = sorted(range(len(files)), key=lambda position: files[position].place or 0)
        insort(self._starts, first)
        self._positions[first] = array("H", positions)
        if before and draft.shares_upload:
            await asyncio.shield(asyncio.wrap_future(before))
        reused = {positions[place]: result for place, result in draft.reused.items()}
        files = await self._store_files(files, draft, first, reused.keys())
        page = InputPage(os.getcwdb(), tuple(files), draft.all_roots(), draft.kept_columns)
        contents = [encode_page(page)]
        if reused:
            contents.append(encode_results(reused[position] for position in sorted(reused)))
        upload_items = list(map(blobs.upload_item_of_bytes, contents))
        await blobs.keep(self._catalog_client, upload_items, self._job.id)
        if before:
            await asyncio.shield(asyncio.wrap_future(before))
        shortcuts = Shortcuts(
            upload_items[-1].blob.digest if reused else None,
            _as_ranges(first + position for position in reused),
            tuple(
                (first + positions[place], self._index_in_job(original))
                for place, original in draft.originals.items()
            ),
        )
        added = (Page(upload_items[0].blob.digest, len(files), homes),)
        has_any = shortcuts.reused or shortcuts.duplicates
        await self._tell(
            AddPages(self._job.id, number, added, False, shortcuts if has_any else None)
        )

    def _index_in_job(self, index: int) -> int:
        """Turn an index in the user's order into one in the sorted pages."""
        first = self._starts[bisect_right(self._starts, index) - 1]
        return first + self._positions[first][index - first]

    async def _store_files(
        self, files: list[InputFile], draft: PendingPage, first: int, reused: Collection[int]
    ) -> list[InputFile]:
        """Upload or claim each file's blob. A file for which that fails will get an error row."""
        needs = [
            (input_owner(self._job.id, first + index), f.blob)
            for index, f in enumerate(files)
            if f.blob and index not in reused
        ]
        upload_items = [
            changed(draft.upload_items[blob.digest], owners=(owner,))
            for owner, blob in needs
            if blob.digest in draft.upload_items
        ]
        faults = {}
        if upload_items:
            versions = (
                await upload(self._catalog_client, upload_items, skips_unchanged=True)
            ).versions
            faults = {
                p.blob: v for p, v in zip(upload_items, versions, strict=True) if isinstance(v, str)
            }
        for file in files:
            if file.blob in faults:
                await self._catalog_client.ctx.offload(draft.require_source, file)
        if stored := [
            (owner, blob) for owner, blob in needs if blob.digest not in draft.upload_items
        ]:
            faults |= dict.fromkeys(await claim(self._catalog_client, stored), REMOVED)
        return [
            replace(file, blob=None, error=f"cannot read the file: {faults[file.blob]}")
            if file.blob and file.blob in faults and index not in reused
            else file
            for index, file in enumerate(files)
        ]

    async def _tell(self, request: AddPages) -> None:
        connection = self._connection
        self._job = await connection.leader_client.ask_leader(
            COORDINATOR, request, connection.timeout_s
        )

    async def _send_heartbeats(self) -> None:
        while True:
            await self._catalog_client.ctx.sleep(HEARTBEAT_S)
            with suppress(Refused):  # adding the next page raises the same refusal
                await self._tell(AddPages(self._job.id))


def _as_ranges(indexes: Iterable[int]) -> tuple[tuple[int, int], ...]:
    spans = RangeSet()
    for index in indexes:
        spans.add(range(index, index + 1))
    return tuple((span.start, len(span)) for span in spans)
