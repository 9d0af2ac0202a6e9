"""Gives the outputs of sealed tasks their names in the store. It runs on the leader.

A name gets no new version for the content that it has already, so a new leader can do it again.
"""

from collections.abc import Iterable
from contextlib import suppress

from ....bus import Context, Refused, Request, Unavailable
from ....bus.message import ReplyT
from ...replica import Replica
from ...replication.messages import MAX_BATCH_FILES, STORE, BlobRef, GetBlob, NameBlobs
from ...tasks.messages import FolderPage
from ..entries import TaskPublished
from ..table import JobTable
from .graph import Graph, Task

RETRY_S = 0.5


class Publisher:
    def __init__(self, ctx: Context, replica: Replica[JobTable]) -> None:
        self._ctx, self._replica, self._reign = ctx, replica, replica.reign
        self._begun: set[tuple[str, int, int]] = set()

    def follow(self, graphs: Iterable[Graph]) -> None:
        for graph in graphs:
            for index in graph.sealed:
                if (key := (graph.id, index, graph.tasks[index].tries)) not in self._begun:
                    self._begun.add(key)
                    self._ctx.start_task(self._publish(graph.tasks[index], TaskPublished(*key)))

    async def _publish(self, task: Task, entry: TaskPublished) -> None:
        with suppress(Unavailable):  # the reign is ending
            try:
                await self._name_outputs(task)
            except Unavailable:
                raise
            except Refused:
                await self._replica.record(TaskPublished(entry.job, entry.task, entry.tries, True))
            else:
                await self._replica.record(entry)
            self._begun.discard((entry.job, entry.task, entry.tries))

    async def _name_outputs(self, task: Task) -> None:
        assert task.end
        files: list[tuple[str, BlobRef]] = []
        pages: list[BlobRef] = []
        for name, content in zip(task.spec.writes, task.end.ending.outputs, strict=True):
            if content.is_folder:
                pages.append(content.blob)
            else:
                files.append((name, content.blob))
        while pages:
            page = FolderPage.decode((await self._ask(GetBlob(pages.pop().digest))).content.data)
            pages += page.more
            files += page.files
            if len(files) > MAX_BATCH_FILES:
                await self._ask(NameBlobs(tuple(files[:MAX_BATCH_FILES])))
                del files[:MAX_BATCH_FILES]
        if files:
            await self._ask(NameBlobs(tuple(files)))

    async def _ask(self, request: Request[ReplyT]) -> ReplyT:
        while self._replica.reign == self._reign:
            with suppress(Unavailable):
                return await self._ctx.ask(self._ctx.local(STORE), request)
            await self._ctx.sleep(RETRY_S)
        raise Unavailable("this node no longer leads")
