"""A worker process. It pulls its next work while it computes, so that it never waits for any.

It goes on only once the manager has its last results. So if it dies, the manager knows which images
it had reached, and if the manager gets nothing, the worker is hung. It may also answer online
requests (`online/request_handler.py`), which go ahead of that work.
"""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from shoal.actors.coordinator.messages.batches import WARM_MODELS
from shoal.actors.coordinator.messages.rows import Timing
from shoal.actors.inference.api.source_check import SourceCheck, SourceGone
from shoal.actors.inference.formats import (
    RESULT_BYTES,
    InferenceConfig,
    InputPage,
    decode_page,
    encode_results,
    failures,
)
from shoal.actors.inference.messages import (
    DELIVER_EVERY_S,
    CancelBatch,
    Loaded,
    PullBatch,
    ReturnBatch,
    SubmitResults,
    WaitsForMemory,
    Work,
    WorkerSettings,
)
from shoal.actors.inference.online.request_handler import RequestHandler
from shoal.actors.inference.online.time_slicer import TimeSlicer
from shoal.actors.serving.messages import (
    DownloadPart,
    Infer,
    Inferred,
    PayloadPart,
    ServingStatus,
    SetServedModels,
    UploadPart,
    WorkerPing,
)
from shoal.bus import Actor, Bulk, Context, Done, handles, unpack
from shoal.bus.limits import is_shortage
from shoal.vision.images.decode_budget import process_budget
from shoal.vision.kinds.function import Function
from shoal.vision.records import Result

from .pipeline import Pipeline, open_pipeline

WORK_HELD = 2
LOWEST_PRIORITY = 19
# The most bytes of model files that stay loaded. One model stays whatever its size.
WARM_BYTES = 1 << 30
REPORT_WAITS_EVERY_S = 0.25
RECENT_JOBS = 1000


class LoadedModel(NamedTuple):
    pipeline: Pipeline
    allowance_s: float
    size_bytes: int
    is_function: bool


class BatchRun:
    """The progress of one slice of work through a pipeline."""

    def __init__(self, steps: Iterator[list[Result]], now: Callable[[], float]) -> None:
        self._steps, self._now = steps, now
        # Each with the time that it took.
        self.ready: deque[tuple[Result, float]] = deque()
        self.is_over = False
        self.unreadable: str | None = None

    def advance(self, should_pause: Callable[[], bool]) -> None:
        """Compute until the work is over, the results fill a message, or `should_pause` says so.

        Blocks.
        """
        size_bytes = 0
        while not (self.is_over or size_bytes >= RESULT_BYTES or should_pause()):
            began = self._now()
            try:
                results = next(self._steps, [])
            except SourceGone as error:
                results, self.unreadable = [], str(error)
            each_s, self.is_over = (self._now() - began) / max(1, len(results)), not results
            self.ready += ((result, each_s) for result in results)
            size_bytes += sum(result.size_bytes for result in results)

    def take(self) -> tuple[list[Result], Timing]:
        """Take as many results as fit a message, with their timing."""
        taken, size_bytes = [], 0
        while self.ready and size_bytes < RESULT_BYTES:
            taken.append(self.ready.popleft())
            size_bytes += taken[-1][0].size_bytes
        failures_s = [seconds for result, seconds in taken if result.error]
        timing = Timing.of((seconds for result, seconds in taken if not result.error), failures_s)
        return [result for result, _ in taken], timing


class Worker(Actor):
    def __init__(self, ctx: Context, settings: WorkerSettings) -> None:
        super().__init__(ctx)
        self._name = ctx.address.peer
        self._settings = settings
        self._room = asyncio.Semaphore(WORK_HELD)
        self._pulled: asyncio.Queue[tuple[int, Work]] = asyncio.Queue(WORK_HELD)
        self._cancelled: set[int] = set()
        # By their settings, the latest last.
        self._loaded_model: dict[bytes, LoadedModel] = {}
        self._recent_jobs: deque[str] = deque(maxlen=RECENT_JOBS)
        self._announced: tuple[str, bytes] | None = None
        self._time_slicer = TimeSlicer(ctx)
        # On Linux, a thread has a priority of its own.
        self._background = ThreadPoolExecutor(1, "background", partial(os.nice, LOWEST_PRIORITY))
        self._requests = RequestHandler(ctx, self._time_slicer, self.open, self.step)

    async def start(self) -> None:
        self.ctx.start_task(self._pull())
        self.ctx.start_task(self._compute())
        self.ctx.start_task(self._report_waits())

    async def open(self, job: InferenceConfig) -> tuple[Pipeline, float]:
        own = self._settings
        threads = own.gpu_threads if job.model.device == "cuda" else own.threads
        return await self.ctx.offload(open_pipeline, job, threads, own.gpu)

    async def step(self, steps: Iterator[list[Result]]) -> list[Result]:
        return await self.ctx.offload(steps.__next__)

    def require_source(self, page: InputPage) -> None:
        """Raise `SourceGone` if the folders of the page's inputs have gone. Blocks."""
        SourceCheck(page).require_folders()

    async def advance(self, run: BatchRun, should_pause: Callable[[], bool]) -> None:
        if self._requests.has_served_models and not self._time_slicer.is_granted:
            # So that a request need not share its core with a step that is under way.
            await asyncio.wrap_future(self._background.submit(run.advance, should_pause))
        else:
            await self.ctx.offload(run.advance, should_pause)

    @handles(CancelBatch)
    def _cancel(self, request: CancelBatch) -> Done:
        self._cancelled.add(request.ticket)
        self._time_slicer.wake()
        return Done()

    @handles(SetServedModels)
    async def _attend(self, request: SetServedModels) -> ServingStatus:
        return await self._requests.attend(request)

    @handles(WorkerPing)
    def _on_ping(self, _: WorkerPing) -> Done:
        return Done()

    @handles(Infer)
    async def _infer(self, request: Infer) -> Inferred:
        return await self._requests.infer(request)

    @handles(UploadPart)
    def _give_part(self, part: UploadPart) -> Done:
        self._requests.keep_part(part.token, False, part.number, part.content.data)
        return Done()

    @handles(DownloadPart)
    def _take_part(self, part: DownloadPart) -> PayloadPart:
        return PayloadPart(Bulk(self._requests.take_part(part.token, True, part.number)))

    async def _report_waits(self) -> None:
        """Tell the manager when the worker waits for memory to decode, so that it does not count as
        hung.
        """
        budget, reported = process_budget(), 0
        while True:
            await self.ctx.sleep(REPORT_WAITS_EVERY_S)
            if budget.delays != reported:
                reported = budget.delays
                self._requests.restart_clock()
                self.ctx.tell(self._settings.manager, WaitsForMemory(self._name))

    async def _pull(self) -> None:
        for ticket in itertools.count(1):
            await self._room.acquire()
            work = await self.ctx.ask(self._settings.manager, PullBatch(self._name, ticket))
            self._pulled.put_nowait((ticket, work))

    async def _compute(self) -> None:
        while True:
            ticket, work = await self._pulled.get()
            if rest := await self._do(ticket, work):
                await self.ctx.ask(self._settings.manager, rest)
            self._cancelled = {later for later in self._cancelled if later > ticket}
            self._room.release()

    async def _do(self, ticket: int, work: Work) -> ReturnBatch | None:
        page = decode_page(work.page.data)
        if ticket in self._cancelled:
            return ReturnBatch(self._name, ticket)
        try:
            # Check the source before a worker's first work, since only then can a hang be blamed
            # on an image.
            if page.probe_paths or ticket == 1:
                await self.ctx.offload(self.require_source, page)
            self._unload_function_of_earlier_jobs(work)
            loaded_model = await self._load(work.settings)
        except SourceGone as error:
            return ReturnBatch(self._name, ticket, unreadable=str(error))
        except Exception as error:
            if is_shortage(error):
                raise  # the manager tries again later, and does not blame the model
            return ReturnBatch(self._name, ticket, unloadable=str(error) or type(error).__name__)
        loaded = (work.job, work.settings)
        if self._announced != loaded:
            self._announced = loaded
            await self.ctx.ask(
                self._settings.manager, Loaded(self._name, ticket, loaded_model.allowance_s)
            )
        run = BatchRun(loaded_model.pipeline.run(page), self.ctx.now)
        with self._time_slicer.with_batch():
            if await self._deliver(ticket, run, len(page.files)) < len(page.files):
                return ReturnBatch(self._name, ticket, run.unreadable)
        return None

    def _unload_function_of_earlier_jobs(self, work: Work) -> None:
        """Make a new job load its function again, since what that once read may have changed."""
        if work.job not in self._recent_jobs:
            self._recent_jobs.append(work.job)
            if (
                work.settings in self._loaded_model
                and self._loaded_model[work.settings].is_function
            ):
                del self._loaded_model[work.settings]

    async def _load(self, settings: bytes) -> LoadedModel:
        if not (loaded_model := self._loaded_model.pop(settings, None)):
            job = unpack(settings)
            assert isinstance(job, InferenceConfig)
            size_bytes = job.model.size_bytes
            while self._loaded_model and (
                len(self._loaded_model) >= WARM_MODELS
                or size_bytes + sum(model.size_bytes for model in self._loaded_model.values())
                > WARM_BYTES
            ):
                del self._loaded_model[next(iter(self._loaded_model))]
            loaded_model = LoadedModel(
                *await self.open(job), size_bytes, job.model.kind == Function.name
            )
        self._loaded_model[settings] = loaded_model
        return loaded_model

    async def _deliver(self, ticket: int, run: BatchRun, count: int) -> int:
        """Compute the work and submit its results. Returns how many it submitted."""

        def is_cancelled() -> bool:
            return ticket in self._cancelled

        def should_pause() -> bool:
            return (
                is_cancelled() or self.ctx.now() >= deadline or self._time_slicer.must_batch_yield()
            )

        offset = 0
        while offset < count and (run.ready or not (run.is_over or is_cancelled())):
            if not run.ready:
                async with self._time_slicer.for_batch(is_cancelled):
                    deadline = self.ctx.now() + DELIVER_EVERY_S
                    await self.advance(run, should_pause)
            results, timing = run.take()
            if results:
                blob, failed = Bulk(encode_results(results)), failures(results)
                part = SubmitResults(self._name, ticket, offset, len(results), failed, blob, timing)
                await self.ctx.ask(self._settings.manager, part)
                offset += len(results)
        return offset
