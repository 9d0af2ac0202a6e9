"""A worker's online side: it keeps the models that its manager names, and answers gateways."""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from shoal.actors.inference.formats import InferenceConfig
from shoal.actors.inference.worker.pipeline import Pipeline
from shoal.actors.serving.messages import (
    LONG_POLL_S,
    SCALE_UP_WAIT_S,
    Infer,
    Inferred,
    OnlineImage,
    ServingStatus,
    SetServedModels,
    TimedResult,
    images_from,
    to_parts,
)
from shoal.bus import Bulk, Context, Unavailable, unpack
from shoal.bus.limits import is_shortage
from shoal.vision.records import Result

from .time_slicer import TimeSlicer

# How long the parts of a large payload are kept.
PART_LIFE_S = 30.0
MAX_PARTS = 128

log = logging.getLogger(__name__)

OpenPipeline = Callable[[InferenceConfig], Awaitable[tuple[Pipeline, float]]]
RunStep = Callable[[Iterator[list[Result]]], Awaitable[list[Result]]]


@dataclass
class ServedModel:
    settings: bytes
    pipeline: Pipeline | None = None
    failure: str | None = None
    limit_s: float = 0.0
    served: int = 0


class RequestHandler:
    def __init__(
        self, ctx: Context, time_slicer: TimeSlicer, open_pipeline: OpenPipeline, step: RunStep
    ) -> None:
        self._ctx = ctx
        self._time_slicer = time_slicer
        self._open_pipeline = open_pipeline
        self._step = step
        self._served_models: dict[str, ServedModel] = {}
        self._sequence, self._port = -1, 0
        self._changed = asyncio.Event()
        self._busy: Counter[str] = Counter()
        self._crowded: dict[str, None] = {}
        # When the current step of the engine began, and how long it may take.
        self._began: float | None = None
        self._limit_s = 0.0
        # By token, by whether it is of the results, and by number; with when each was kept.
        self._parts: dict[tuple[int, bool, int], tuple[bytes, float]] = {}

    @property
    def has_served_models(self) -> bool:
        return bool(self._served_models)

    async def attend(self, request: SetServedModels) -> ServingStatus:
        if request.sequence > self._sequence:
            self._sequence, self._time_slicer.batch_share = request.sequence, request.batch_share
            self._port = self._port or self._ctx.listen(request.host, request.port)
            self._set_models(request.served_models)
        if {
            k
            for k, served_model in self._served_models.items()
            if served_model.pipeline or served_model.failure
        } == set(request.known):
            await self._ctx.wait(self._changed, LONG_POLL_S)
        now, crowded, self._crowded = self._ctx.now(), self._crowded, {}
        self._parts = {k: part for k, part in self._parts.items() if now < part[1] + PART_LIFE_S}
        is_overdue = self._began is not None and now > self._began + self._limit_s
        return ServingStatus(
            port=self._port,
            served={
                key: served_model.served
                for key, served_model in self._served_models.items()
                if served_model.pipeline
            },
            failures={
                key: served_model.failure
                for key, served_model in self._served_models.items()
                if served_model.failure
            },
            busy=tuple(+self._busy),
            crowded=tuple(crowded),
            overdue_s=self._limit_s if is_overdue else None,
            is_yielding=self._time_slicer.is_batch_waiting,
        )

    async def infer(self, request: Infer) -> Inferred:
        key, token, came_at = request.key, request.token, self._ctx.now()
        served_model = self._served_models.get(key)
        if not served_model or not (pipeline := served_model.pipeline):
            raise Unavailable(f"{self._ctx.address.peer} no longer has the model")
        earlier = [self.take_part(token, False, n) for n in range(request.earlier_parts)]
        images, has_rivals = images_from([*earlier, request.last.data]), self._busy.total() > 0
        self._busy[key] += 1
        async with self._time_slicer.for_request():
            if has_waited := has_rivals and self._ctx.now() > came_at + SCALE_UP_WAIT_S:
                self._crowded[key] = None
            timed_results = await self._compute(served_model, pipeline, images)
        self._busy -= Counter([key])
        served_model.served += len(images)
        *earlier, last = to_parts(timed_results)
        for number, part in enumerate(earlier):
            self.keep_part(token, True, number, part)
        return Inferred(Bulk(last), len(earlier), has_waited)

    def restart_clock(self) -> None:
        """Stop counting the current step's time so far against its limit."""
        if self._began is not None:
            self._began = self._ctx.now()

    def keep_part(self, token: int, is_result: bool, number: int, content: bytes) -> None:
        self._parts[token, is_result, number] = content, self._ctx.now()
        if len(self._parts) > MAX_PARTS:
            del self._parts[next(iter(self._parts))]

    def take_part(self, token: int, is_result: bool, number: int) -> bytes:
        if not (kept := self._parts.pop((token, is_result, number), None)):
            raise Unavailable(f"{self._ctx.address.peer} no longer has a part of the request")
        return kept[0]

    async def _compute(
        self, served_model: ServedModel, pipeline: Pipeline, images: list[OnlineImage]
    ) -> list[TimedResult]:
        steps, timed_results = pipeline.compute_requests(images), list[TimedResult]()
        while len(timed_results) < len(images):
            self._began = began = self._ctx.now()
            self._limit_s = served_model.limit_s
            results = await self._step(steps)
            took_s, self._began = self._ctx.now() - began, None
            timed_results += (TimedResult(result, took_s) for result in results)
        return timed_results

    def _set_models(self, wanted: dict[str, bytes]) -> None:
        before, self._served_models = self._served_models, {}
        for key, settings in wanted.items():
            served_model = before.get(key)
            if served_model is None or served_model.settings != settings:
                served_model = ServedModel(settings)
                self._ctx.start_task(self._load(served_model))
            self._served_models[key] = served_model
        if before.keys() - wanted.keys():
            before.clear()
            gc.collect()  # a pipeline is in a cycle with its decoder

    async def _load(self, served_model: ServedModel) -> None:
        job, began = unpack(served_model.settings), self._ctx.now()
        assert isinstance(job, InferenceConfig)
        try:
            served_model.pipeline, allowance_s = await self._open_pipeline(job)
            served_model.limit_s = job.image_timeout_s + allowance_s
            log.info("serving %s, loaded in %.1f s", job.model.fingerprint, self._ctx.now() - began)
        except Exception as error:
            if is_shortage(error):
                raise  # a failure would count against the model
            served_model.failure = str(error).strip()[-300:] or type(error).__name__
            log.warning("cannot load %s", job.model.fingerprint, exc_info=True)
        self._changed.set()
        self._changed = asyncio.Event()
