"""Ends the claims in the store that jobs no longer need. It runs on the leader."""

import asyncio
from contextlib import suppress
from itertools import islice

from ...bus import Context, Unavailable
from ..replica import Replica
from ..replication.messages import (
    MAX_BATCH_FILES,
    REGISTRAR,
    OwnerSpans,
    ReleaseBlobs,
    owners_under,
)
from .entries import InputsFreed, JobForgotten
from .jobs import Job
from .messages import MAX_INPUTS, input_owner
from .ranges import RangeSet
from .table import JobTable

REST_S = 1.0
SEGMENTS_PER_ROUND = 5000


class Janitor:
    def __init__(self, ctx: Context, replica: Replica[JobTable]) -> None:
        self._ctx, self._replica = ctx, replica
        self.woken = asyncio.Event()

    async def run(self) -> None:
        table = self._replica.state
        while await self.woken.wait():
            self.woken.clear()
            with suppress(Unavailable):  # the reign is ending
                for id in [id for id, has_claims in table.removed.items() if has_claims]:
                    await self._release((owners_under(id),))
                    await self._replica.record(JobForgotten(id))
                for job in [job for job in table.jobs.values() if job.spec.claims_inputs]:
                    await self._free_inputs(job)
            await self._ctx.sleep(REST_S)

    async def _free_inputs(self, job: Job) -> None:
        if job.freed is None:
            return
        if job.state == "cancelled":
            entry, unneeded = InputsFreed(job.id, job.attempt, None), RangeSet(range(MAX_INPUTS))
        elif segments := job.history[job.freed : job.freed + SEGMENTS_PER_ROUND]:
            entry, unneeded = (
                InputsFreed(job.id, job.attempt, job.freed + len(segments)),
                RangeSet(),
            )
            for span in (span for segment in segments for span in job.successes(segment)):
                unneeded.add(span)
        else:
            return
        spans = ((input_owner(job.id, it.start), input_owner(job.id, it.stop)) for it in unneeded)
        while some := tuple(islice(spans, MAX_BATCH_FILES)):
            await self._release(some)
        await self._replica.record(entry)

    async def _release(self, owners: OwnerSpans) -> None:
        await self._ctx.ask(self._ctx.local(REGISTRAR), ReleaseBlobs(owners))
