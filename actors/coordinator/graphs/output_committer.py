"""Gives the outputs of sealed tasks their names in the store. It runs on the leader.

A name gets no new version for the content that it has already, so a new leader can do it again.
Then the files that earlier runs left in the same folders are set aside.
"""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from shoal.actors.coordinator.entries import TaskPublished
from shoal.actors.coordinator.table import JobTable
from shoal.actors.election.api.replicated_state import ReplicatedState
from shoal.actors.replication.messages import (
    MAX_BATCH_FILES,
    STORE,
    BlobRef,
    GetBlob,
    NameBlobs,
    ReadSerial,
    SetAsideOutputs,
)
from shoal.actors.tasks.formats import read_folder
from shoal.actors.tasks.messages import set_aside_folder
from shoal.bus import Context, Refused, Request, Unavailable
from shoal.bus.message import ReplyT

from .graph import Graph, GraphTask

RETRY_S = 0.5


class OutputCommitter:
    def __init__(self, ctx: Context, replica: ReplicatedState[JobTable]) -> None:
        self._ctx, self._replica, self._leader_term = ctx, replica, replica.leader_term
        self._begun: set[tuple[str, int, int]] = set()

    def sync(self, graphs: Iterable[Graph]) -> None:
        for graph in graphs:
            for index in graph.sealed:
                key = (graph.id, index, graph.tasks[index].tries)
                if key not in self._begun:
                    self._begun.add(key)
                    self._ctx.start_task(self._publish(graph.tasks[index], TaskPublished(*key)))

    async def _publish(self, task: GraphTask, entry: TaskPublished) -> None:
        with suppress(Unavailable):  # the leader term is ending
            try:
                set_aside_files = await self._replace_outputs(task, entry.job)
            except Unavailable:
                raise
            except Refused:
                await self._replica.record(TaskPublished(entry.job, entry.task, entry.tries, True))
            else:
                await self._replica.record(replace(entry, set_aside_files=set_aside_files))
            self._begun.discard((entry.job, entry.task, entry.tries))

    async def _replace_outputs(self, task: GraphTask, job: str) -> int:
        """Name a task's outputs. Returns how many files of earlier runs were set aside."""
        folders = tuple(name for name in task.spec.writes if name.endswith("/"))
        serial = (await self._ask(ReadSerial())).serial if folders else 0
        await self._name_outputs(task)
        requests = (SetAsideOutputs(folder, serial, set_aside_folder(job)) for folder in folders)
        return sum([(await self._ask(request)).files for request in requests])

    async def _name_outputs(self, task: GraphTask) -> None:
        assert task.end
        outputs = list(zip(task.spec.writes, task.end.result.outputs, strict=True))
        files = [(name, content.blob) for name, content in outputs if not content.is_folder]
        for folder in (content.blob for _, content in outputs if content.is_folder):
            async for page in read_folder(folder, self._fetch):
                files += page.files
                if len(files) > MAX_BATCH_FILES:
                    await self._ask(NameBlobs(tuple(files[:MAX_BATCH_FILES]), are_outputs=True))
                    del files[:MAX_BATCH_FILES]
        if files:
            await self._ask(NameBlobs(tuple(files), are_outputs=True))

    async def _fetch(self, blob: BlobRef) -> bytes:
        return (await self._ask(GetBlob(blob.digest))).content.data

    async def _ask(self, request: Request[ReplyT]) -> ReplyT:
        while self._replica.leader_term == self._leader_term:
            with suppress(Unavailable):
                return await self._ctx.ask(self._ctx.local(STORE), request)
            await self._ctx.sleep(RETRY_S)
        raise Unavailable("this node no longer leads")
