"""One voter's part in comparing the voters' states.

States can only be compared at one index of the log, which the voters reach at different times.
So the client first pauses the followers' readers, and then the leader's. The leader's index is
then one that no reader has passed, and every voter hashes its state there.
"""

import hashlib
from collections.abc import Awaitable, Callable, Sequence

from shoal.bus import Context, Unavailable

from .exports import Export, Exports
from .messages import DigestState, StateDigests

# A pause ends by itself, in case the client has gone.
PAUSE_S = 5.0
DIGEST_TIMEOUT_S = 120.0


class Comparisons:
    def __init__(
        self,
        ctx: Context,
        exports: Exports,
        readers: Sequence[str],
        until: Callable[[Callable[[], bool]], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        """`until` waits for a condition, testing it at each heartbeat and each `on_change`."""
        self._ctx, self._exports, self._readers = ctx, exports, readers
        self._until, self._on_change = until, on_change
        self._pauses: dict[int, Export] = {}
        # The last request with its answer, since a repeat finds the pause ended.
        self._answered: tuple[DigestState, StateDigests] | None = None

    def pause(self, token: int, committed: int) -> int:
        """Stop the readers for a few seconds. Returns the index at which they wait."""
        if token not in self._pauses:
            self._pauses[token] = self._exports.begin(committed)
            self._ctx.start_task(self._expire(token))
        return self._pauses[token].index

    async def digest(self, request: DigestState) -> StateDigests:
        if self._answered and self._answered[0] == request:
            return self._answered[1]
        pause = self._pauses.get(request.token)
        if not (pause and self._exports.is_open(pause) and pause.index <= request.index):
            raise Unavailable("its state has moved on")
        hashes = {reader: hashlib.sha256() for reader in self._readers}
        export = self._exports.begin(
            request.index, lambda reader, content: hashes[reader].update(content)
        )
        self._exports.end(pause)
        self._on_change()
        deadline = self._ctx.now() + DIGEST_TIMEOUT_S
        await self._until(
            lambda: (
                export.is_finished
                or not self._exports.is_open(export)
                or self._ctx.now() > deadline
            )
        )
        self._exports.end(export)
        if not export.is_finished:
            raise Unavailable("it is behind the leader")
        digests = StateDigests({reader: found.digest() for reader, found in hashes.items()})
        self._answered = request, digests
        return digests

    async def _expire(self, token: int) -> None:
        await self._ctx.sleep(PAUSE_S)
        self._exports.end(self._pauses.pop(token))
        self._on_change()
