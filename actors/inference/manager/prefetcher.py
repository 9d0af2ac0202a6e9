"""Fetching what a batch needs before a worker gets it: its model, its page and its images."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from shoal.actors.coordinator.messages.batches import Batch
from shoal.actors.coordinator.messages.jobs import DescribeJob
from shoal.actors.inference.api.source_check import only_files
from shoal.actors.inference.formats import MISSING, InputFile, InputPage, Variant, decode_page
from shoal.actors.replication.messages import (
    CATALOG,
    STORE,
    BlobRef,
    GetBlob,
    LocateBlobs,
    StageBlobs,
    Staged,
    Unstage,
)
from shoal.bus import Context, Refused, Request
from shoal.bus.message import ReplyT
from shoal.vision.hardware import LIGHT
from shoal.vision.images.inputs import is_url, locate

from .coordinator_client import CoordinatorClient
from .job_context import JobContext

CACHED_PAGES = 16
# How many models stay staged besides those that are in use.
SPARE_MODELS = 4
# How often the leader is asked whether the store still has the staged models.
MODEL_CHECK_S = 15.0
BATCHES_AT_ONCE = 4
PROBE_PATHS = 8
# `shoal run` does not try a silent source again, so it allows for a disk that must spin up.
RUN_SOURCE_TIMEOUT_S = 20.0


class Prefetcher:
    def __init__(
        self, ctx: Context, coordinator: CoordinatorClient, capabilities: Collection[str]
    ) -> None:
        self._ctx, self._coordinator, self._capabilities = ctx, coordinator, capabilities
        self._pages: dict[bytes, InputPage] = {}
        self._locks: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._batch_limit = asyncio.Semaphore(BATCHES_AT_ONCE)
        # By folder, the latest last: the digests of each model's files.
        self._models: dict[str, tuple[bytes, ...]] = {}
        # The folders of those that the store has released.
        self._released: set[str] = set()
        self._staged: set[Batch] = set()
        # By folder, the latest last: the job and the batches that each container was staged for.
        self._containers: dict[str, tuple[str, set[Batch]]] = {}

    async def clear(self) -> None:
        for folders in ("batch-*", "container-*", "model-*"):
            await self._ask_store(Unstage(folders))

    async def fetch_model(self, job_context: JobContext) -> None:
        """Fetch a job's model bundle, and the files of the variant to run. Raises `Refused`."""
        async with self._locks[job_context]:
            if not job_context.settings:
                spec = await self._coordinator.ask(DescribeJob(job_context.job))
                job_context.load_bundle(spec.settings, spec.model, self._capabilities)
            while not job_context.packed and job_context.variants:
                variant = job_context.variants[0]
                folder = await self._model(variant)
                if job_context.variants[:1] == [variant]:
                    job_context.use_first_variant(folder)
            if not job_context.variants and LIGHT in self._capabilities:
                raise Refused("it is a light node, which runs only converted models, on its CPU")
            if not job_context.variants:
                raise Refused("it has no GPU, and the job asks for one")

    async def inputs(self, job_context: JobContext, batch: Batch) -> InputPage:
        """Fetch a batch's page and its stored images.

        Returns a page of just its inputs. Raises `Refused`.
        """
        whole = await self._page(batch.page)
        page = whole.part(batch.offset, batch.count)
        page = replace(page, only_files=whole.only_files.intersection(f.path for f in page.files))
        if not job_context.waits:
            page = replace(page, source_timeout_s=RUN_SOURCE_TIMEOUT_S)
        if batch.skips_missing:
            page = replace(page, roots=(), skips_missing=True)
        elif (
            job_context.waits and not job_context.has_seen_files and any(map(_is_local, page.files))
        ):
            local = [file.path for file in whole.files if _is_local(file)]
            some = local[:: max(1, len(local) // PROBE_PATHS)]
            page = replace(page, probe_paths=tuple(locate(page.base, path) for path in some))
        return await self._with_blobs(job_context, batch, page)

    async def _with_blobs(
        self, job_context: JobContext, batch: Batch, page: InputPage
    ) -> InputPage:
        """Stage the page's blobs, and give its files the paths of those copies."""
        containers = {file.blob for file in page.files if file.blob and _is_in_container(file)}
        images = {file.blob for file in page.files if file.blob and not _is_in_container(file)}
        needs_outbox = job_context.settings and job_context.settings.store_prefix is not None
        if not (containers or images or needs_outbox):
            return page
        staged: dict[BlobRef, Staged] = {}
        async with self._batch_limit:
            try:
                for blob in sorted(containers, key=lambda blob: blob.digest):
                    staged[blob] = await self._container(blob, batch)
                own = await self._ask_store(StageBlobs(_folder(batch), _by_digest(images)))
            finally:
                self._staged.add(batch)
        page = replace(page, outbox=own.path) if needs_outbox else page

        def as_staged(file: InputFile) -> InputFile:
            if not file.blob:
                return file
            place = staged[file.blob] if _is_in_container(file) else own
            why = dict(place.lost).get(file.blob.digest)
            return replace(
                file,
                path=os.path.join(place.path, file.blob.digest.hex().encode()),
                version_tag=b"",
                blob=None,
                error=why and f"cannot read the file: {why}",
                listed_path=file.row_path,
                member=None if file.is_extracted else file.member,
            )

        folders = [os.path.join(one.path, b"") for one in (own, *staged.values())]
        return replace(page, files=tuple(map(as_staged, page.files)), roots=(*page.roots, *folders))

    async def _container(self, blob: BlobRef, batch: Batch) -> Staged:
        """Stage an archive or a video, which stays for the job's later batches."""
        folder = f"container-{blob.digest.hex()[:32]}"
        self._containers[folder] = batch.job, {*self._containers.pop(folder, ("", ()))[1], batch}
        async with self._locks["container"]:
            return await self._ask_store(StageBlobs(folder, _by_digest([blob])))

    async def keep_checking_models(self) -> None:
        """Find the staged models that nothing in the store needs, for `keep_only` to remove."""
        while True:
            await self._ctx.sleep(MODEL_CHECK_S)
            if not (models := dict(self._models)):
                continue
            digests = tuple(digest for files in models.values() for digest in files)
            located = await self._coordinator.ask(LocateBlobs(digests), CATALOG)
            needed = {blob.digest for blob, _ in located.blobs}
            self._released = {f for f, files in models.items() if not needed.issuperset(files)}
            if self._released:
                self._coordinator.report_soon()

    def keep_only(
        self,
        batches: Collection[Batch],
        job_contexts: Collection[JobContext],
        served_job_contexts: Collection[JobContext],
    ) -> bool:
        """Remove the other staged files. Return whether a model went that the store has released.

        `job_contexts` include those of jobs whose last batch here was a short while ago.
        """
        job_contexts = [*job_contexts, *served_job_contexts]
        jobs = {batch.job for batch in batches}
        done = sorted((b for b in self._staged if b not in batches), key=lambda b: b.number)
        self._staged.difference_update(done)
        recent = _model_folders(job_contexts)
        at_work = _model_folders(
            [
                *served_job_contexts,
                *(job_context for job_context in job_contexts if job_context.job in jobs),
            ]
        )
        surplus = [folder for folder in self._models if folder not in recent][:-SPARE_MODELS]
        unwanted = {*surplus, *(self._released - at_work)}
        spare = [folder for folder in self._models if folder in unwanted]
        for job_context in job_contexts:
            if _model_folders([job_context]) & unwanted:
                # Its next batch, if there is one, fetches the model again.
                job_context.packed = None
        for folder in spare:
            del self._models[folder]
        for key in [k for k in self._locks if isinstance(k, JobContext) and k not in job_contexts]:
            del self._locks[key]
        containers = self._unused_containers(batches, {one.job for one in job_contexts})
        if done or spare or containers:
            self._ctx.start_task(self._unstage([*map(_folder, done), *spare, *containers]))
        return not self._released.isdisjoint(spare)

    def _unused_containers(self, batches: Collection[Batch], recent_jobs: set[str]) -> list[str]:
        """Forget the containers that no batch needs, but for a recent job's latest."""
        latest = {job: folder for folder, (job, _) in self._containers.items()}
        unused = []
        for folder, (job, users) in self._containers.items():
            users.intersection_update(batches)
            if not (users or (job in recent_jobs and latest[job] == folder)):
                unused.append(folder)
        for folder in unused:
            del self._containers[folder]
        return unused

    async def _unstage(self, folders: Iterable[str]) -> None:
        for folder in folders:
            kind = folder.partition("-")[0]
            async with self._locks[folder if kind == "model" else kind]:
                if folder not in self._models and folder not in self._containers:
                    await self._ask_store(Unstage(folder))

    async def _model(self, variant: Variant) -> bytes:
        if not variant.files:
            return variant.model.folder
        folder = _model_folder(variant)
        self._models.pop(folder, None)
        self._models[folder] = tuple(blob.digest for _, blob in variant.files)
        self._released.discard(folder)
        async with self._locks[folder]:
            staged = await self._ask_store(StageBlobs(folder, variant.files, variant.nearby))
        if staged.lost:
            raise Refused(f"cannot fetch the model from the store: {staged.lost[0][1]}")
        return staged.path

    async def _page(self, digest: bytes) -> InputPage:
        if digest not in self._pages:
            async with self._locks[digest[0]]:
                if digest not in self._pages:
                    blob = await self._ask_store(GetBlob(digest))
                    page = decode_page(blob.content.data)
                    # Workers have no use for the user's columns, which may be large.
                    files = tuple(replace(f, kept=b"") if f.kept else f for f in page.files)
                    self._pages[digest] = replace(page, files=files, only_files=only_files(files))
        page = self._pages[digest] = self._pages.pop(digest)
        if len(self._pages) > CACHED_PAGES:
            del self._pages[next(iter(self._pages))]
        return page

    async def _ask_store(self, request: Request[ReplyT]) -> ReplyT:
        return await self._ctx.ask(self._ctx.local(STORE), request)


def _is_local(file: InputFile) -> bool:
    return not (file.blob or file.error or file.version_tag == MISSING or is_url(file.path))


def _is_in_container(file: InputFile) -> bool:
    return file.member is not None and not file.is_extracted


def _by_digest(blobs: Iterable[BlobRef]) -> tuple[tuple[str, BlobRef], ...]:
    return tuple(sorted(((blob.digest.hex(), blob) for blob in blobs), key=lambda pair: pair[0]))


def _folder(batch: Batch) -> str:
    return f"batch-{batch.number}"


def _model_folders(job_contexts: Iterable[JobContext]) -> set[str]:
    return {
        _model_folder(job_context.variants[0])
        for job_context in job_contexts
        if job_context.variants
    }


def _model_folder(variant: Variant) -> str:
    return f"model-{variant.model.fingerprint[:32]}"
