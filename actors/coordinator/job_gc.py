"""Releasing the claims in the store that jobs no longer need. This runs on the leader."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress

from shoal.actors.election.api.replicated_state import ReplicatedState
from shoal.actors.replication.messages import (
    CATALOG,
    MAX_BATCH_FILES,
    ListOwners,
    ReleaseBlobs,
    owners_under,
)
from shoal.bus import Context, Unavailable
from shoal.bus.batched import batched

from .entries import InputsFreed, JobForgotten
from .job import BaseJob
from .messages.jobs import MAX_INPUTS, input_owner
from .table import JobTable

REST_S = 1.0
SWEEP_S = 30.0
# The form of a job's id. Other owners, such as models, are not released here.
_JOB_ID = re.compile("[0-9a-f]{10}")


class JobGarbageCollector:
    def __init__(self, ctx: Context, replica: ReplicatedState[JobTable]) -> None:
        self._ctx, self._replica = ctx, replica
        self.woken = asyncio.Event()
        # By job: the attempt that is done and has no more inputs to free.
        self._settled_attempts: dict[str, int] = {}
        self._next_owner = ""

    async def run(self) -> None:
        table, sweep_at = self._replica.state, self._ctx.now() + SWEEP_S
        while True:
            await self._ctx.wait(self.woken, sweep_at - self._ctx.now())
            self.woken.clear()
            with suppress(Unavailable):  # the leader term is ending
                await self._forget_the_removed(table)
                for job in [job for job in table.jobs.values() if self._may_hold_inputs(job)]:
                    await self._free_inputs(job)
                if self._ctx.now() >= sweep_at:
                    sweep_at = self._ctx.now() + SWEEP_S
                    await self._sweep(table)
            await self._ctx.sleep(REST_S)

    async def _forget_the_removed(self, table: JobTable) -> None:
        removed = [id for id, has_claims in table.removed.items() if has_claims]
        for start in range(0, len(removed), MAX_BATCH_FILES):
            ids = removed[start : start + MAX_BATCH_FILES]
            await self._release(map(owners_under, ids))
            models = tuple(table.stale_models()[:MAX_BATCH_FILES])
            await self._replica.record(JobForgotten(ids[0], tuple(ids[1:]), models))
            for id in ids:
                self._settled_attempts.pop(id, None)

    def _may_hold_inputs(self, job: BaseJob) -> bool:
        has_claims = job.spec.claims_inputs and job.freed is not None
        return has_claims and self._settled_attempts.get(job.id) != job.attempt

    async def _sweep(self, table: JobTable) -> None:
        """Release late claims.

        A client or a node may claim a blob for a job that it does not know to be over.
        """
        cut_short = [j.id for j in table.jobs.values() if j.is_open and j.state == "cancelled"]
        await self._release([owners_under(id) for id in table.removed])
        await self._release(_inputs(id, range(MAX_INPUTS)) for id in cut_short)
        await self._release_forgotten(table)

    async def _release_forgotten(self, table: JobTable) -> None:
        """End the claims of jobs that were removed too long ago for the table to remember them.

        Each sweep takes the next page of owners, and more for as long as it finds such jobs.
        """
        while True:
            request = ListOwners("", self._next_owner)
            page = await self._ctx.ask(self._ctx.local(CATALOG), request)
            # A job is in the log before its first claim, so the table now has any that was listed.
            await self._replica.confirm()
            forgotten = [id for id in page.names if _JOB_ID.fullmatch(id) and id not in table.jobs]
            await self._release(map(owners_under, forgotten))
            self._next_owner = page.next_start or ""
            if not (forgotten and page.next_start):
                return

    async def _free_inputs(self, job: BaseJob) -> None:
        if job.freed is not None and (found := job.unneeded()):
            entry = InputsFreed(job.id, job.attempt, found[0])
            await self._release(_inputs(job.id, span) for span in found[1])
            await self._replica.record(entry)
        elif job.state == "done":
            self._settled_attempts[job.id] = job.attempt

    async def _release(self, owners: Iterable[tuple[str, str]]) -> None:
        for some in batched(owners, MAX_BATCH_FILES):
            await self._ctx.ask(self._ctx.local(CATALOG), ReleaseBlobs(some))


def _inputs(job: str, span: range) -> tuple[str, str]:
    return input_owner(job, span.start), input_owner(job, span.stop)
