"""The log of a cluster with one voter: an entry is committed once this node's disk has it.

Entries that arrive during a write share the next one, so the disk's pace does not limit their rate.
"""

import asyncio

from ...bus import Actor, Context, handles
from .messages import Append, Appended, Entries, ReadLog
from .storage import Entry, LogStorage

# Little enough that applying one reply does not hold up the reader's process.
READ_BYTES = 64 << 10


class Log(Actor):
    def __init__(self, ctx: Context, storage: LogStorage) -> None:
        super().__init__(ctx)
        self._storage = storage
        self._unwritten: list[Entry] = []
        self._writing = asyncio.Lock()

    async def start(self) -> None:
        # A lone voter wins its own election, and each win opens a new term.
        self._term = await self.ctx.offload(self._storage.term) + 1
        await self.ctx.offload(self._storage.save_term, self._term)
        self._last = self._committed = await self.ctx.offload(self._storage.last_index)

    @handles(Append)
    async def _append(self, request: Append) -> Appended:
        index = self._last = self._last + 1
        self._unwritten.append(Entry(index, self._term, request.command.data))
        async with self._writing:
            if self._committed < index:
                # They stay listed until written: a failed write must not leave a hole.
                entries = list(self._unwritten)
                await self.ctx.offload(self._storage.append, entries)
                del self._unwritten[: len(entries)]
                self._committed = entries[-1].position
        return Appended(index)

    @handles(ReadLog)
    async def _read(self, request: ReadLog) -> Entries:
        entries = await self.ctx.offload(self._storage.read, request.after, READ_BYTES)
        commands = (entry.command for entry in entries if entry.position <= self._committed)
        return Entries.of(self._term, self._committed, commands)
