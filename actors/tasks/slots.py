"""A node's slots, given out in the order of asking.

The coordinator assigns no more slots than there are. Tasks may still have to queue: one that gave
up its slots to wait for a job asks for them again at any time, and one that is stopped frees its
slots only after a moment.
"""

import asyncio


class Slots:
    def __init__(self, total: int) -> None:
        self.total = total
        # By run number: the slots that each run holds, and those that each waits for.
        self._held: dict[int, int] = {}
        self._queue: dict[int, tuple[int, asyncio.Event]] = {}

    @property
    def used(self) -> int:
        return sum(self._held.values())

    def ask(self, run: int, cores: int) -> None:
        self._queue[run] = min(cores, self.total), asyncio.Event()
        self._grant()

    def take(self, run: int, cores: int) -> None:
        """Hold slots at once, even if that makes too many."""
        self._held[run] = min(cores, self.total)

    async def granted(self, run: int) -> None:
        """Wait until the run's slots have been granted, or its request has been released."""
        if run in self._queue:
            await self._queue[run][1].wait()

    def release(self, run: int) -> None:
        self._held.pop(run, None)
        if run in self._queue:
            self._queue.pop(run)[1].set()
        self._grant()

    def _grant(self) -> None:
        for run, (cores, granted) in list(self._queue.items()):
            if self.used + cores > self.total:
                return
            self._held[run] = cores
            del self._queue[run]
            granted.set()
