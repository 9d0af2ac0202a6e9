"""A worker process. It pulls its next work while it computes, so that it never waits for any.

It goes on only once the manager has its last answers. So if it dies, the manager knows which
images it had reached; and if the manager hears nothing, the worker is stuck.
"""

import asyncio
import itertools
from collections.abc import Iterator

from ...bus import Actor, Bulk, Context, unpack
from .blobs import ANSWER_BYTES, Answer, decode_page, encode_answers, failures
from .classifier import Classifier
from .engines import open_engine
from .messages import (
    DELIVER_EVERY_S,
    CannotLoad,
    Classification,
    Deliver,
    Loaded,
    Pull,
    Work,
    WorkerSettings,
)

WORK_HELD = 2


class Worker(Actor):
    def __init__(self, ctx: Context, settings: WorkerSettings) -> None:
        super().__init__(ctx)
        self._name = ctx.address.peer
        self._settings = settings
        self._room = asyncio.Semaphore(WORK_HELD)
        self._pulled: asyncio.Queue[tuple[int, Work]] = asyncio.Queue(WORK_HELD)

    async def start(self) -> None:
        self.ctx.start_task(self._pull())
        self.ctx.start_task(self._compute())

    def open_classifier(self, job: Classification) -> tuple[Classifier, float]:
        """Blocks. Also returns its allowance of time."""
        engine = open_engine(job.model, self._settings.threads, self._settings.gpu, job.batch_size)
        classifier = Classifier(job, engine, self._settings.threads)
        return classifier, classifier.warm_up()

    async def _pull(self) -> None:
        for ticket in itertools.count(1):
            await self._room.acquire()
            work = await self.ctx.ask(self._settings.manager, Pull(self._name, ticket))
            self._pulled.put_nowait((ticket, work))

    async def _compute(self) -> None:
        loaded = None
        while True:
            ticket, work = await self._pulled.get()
            if work.job != loaded:
                classifier, loaded = await self._load(ticket, work), work.job
            page = decode_page(work.page.data)
            await self._deliver(ticket, classifier.classify(page), len(page.files))
            self._room.release()

    async def _load(self, ticket: int, work: Work) -> Classifier:
        job = unpack(work.settings)
        assert isinstance(job, Classification)
        try:
            classifier, allowance_s = await self.ctx.offload(self.open_classifier, job)
        except Exception as error:
            await self.ctx.ask(self._settings.manager, CannotLoad(self._name, str(error)))
            raise
        await self.ctx.ask(self._settings.manager, Loaded(self._name, ticket, allowance_s))
        return classifier

    async def _deliver(self, ticket: int, steps: Iterator[list[Answer]], count: int) -> None:
        each = itertools.chain.from_iterable(steps)
        offset = 0
        while offset < count:
            began = self.ctx.now()
            answers = await self.ctx.offload(self._take_some, each, began + DELIVER_EVERY_S)
            blob, seconds = Bulk(encode_answers(answers)), self.ctx.now() - began
            part = Deliver(
                self._name, ticket, offset, len(answers), failures(answers), blob, seconds
            )
            await self.ctx.ask(self._settings.manager, part)
            offset += len(answers)

    def _take_some(self, each: Iterator[Answer], deadline: float) -> list[Answer]:
        answers, size_bytes = [], 0
        for answer in each:
            answers.append(answer)
            size_bytes += answer.size_bytes
            if size_bytes >= ANSWER_BYTES or self.ctx.now() >= deadline:
                break
        return answers
