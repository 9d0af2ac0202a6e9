"""Answers the leader's questions about which folders this node has."""

import asyncio
from collections.abc import Callable, Mapping

from shoal.bus import Context

# A folder that cannot be looked at in this time, as on a network drive that hangs, is not there.
CHECK_TIMEOUT_S = 5.0


class FolderChecks:
    def __init__(
        self, ctx: Context, has_folder: Callable[[bytes], bool], on_answers: Callable[[], None]
    ) -> None:
        self._ctx, self._has_folder, self._on_answers = ctx, has_folder, on_answers
        self._answers: dict[int, bool] = {}
        self._is_checking = False
        # At most one thread waits for a drive, so that threads remain for writing the Raft log.
        self._thread = asyncio.Lock()

    def ask(self, questions: Mapping[int, bytes]) -> None:
        """Look for these numbered folders. The leader repeats questions that go unanswered."""
        if questions and not self._is_checking:
            self._is_checking = True
            self._ctx.start_task(self._check(questions))

    def take_answers(self) -> dict[int, bool]:
        answers, self._answers = self._answers, {}
        return answers

    async def _check(self, questions: Mapping[int, bytes]) -> None:
        found, is_done = set[int](), asyncio.Event()

        def look() -> None:
            for number, folder in questions.items():
                if self._has_folder(folder):
                    found.add(number)

        async def look_on_a_thread() -> None:
            async with self._thread:
                await self._ctx.offload(look)
            is_done.set()

        if not self._thread.locked():
            self._ctx.start_task(look_on_a_thread())
            await self._ctx.wait(is_done, CHECK_TIMEOUT_S)
        self._answers |= {number: number in found for number in questions}
        self._is_checking = False
        self._on_answers()
