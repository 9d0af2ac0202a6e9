"""What the leader has one node do, and what it then enters in the log."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...bus import Context, Refused
from ..replica import Replica
from ..settings.messages import REPAIR_RATE
from .catalog import Catalog
from .ledger import Crew
from .line import Line
from .messages import BlobRef, EndUpload, Holder, UploadEnded
from .outlook import Outlook
from .records import CopiesCondemned, OrderDone
from .wire import DeleteCopies, FetchBlobs, Fetched


class Errands:
    def __init__(
        self, ctx: Context, replica: Replica[Catalog], outlook: Outlook, line: Line
    ) -> None:
        self._ctx, self._replica, self._outlook, self._line = ctx, replica, outlook, line
        self._sweeping: defaultdict[Holder, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.copied_bytes = 0

    async def copy(
        self, holder: Holder, blobs: Sequence[BlobRef], from_others: bool = True
    ) -> None:
        """Without `from_others`, it only takes on the sound copies that it has on its disk."""
        line, present = self._line, (await self._outlook.plan()).placement.present
        bytes_per_s = float((await self._outlook.settings())[REPAIR_RATE]) * 1e6
        async with line.pinning(blobs) as (token, ticket):
            sources = ([h for h in held if from_others and h in present] for held in ticket.holders)
            turns = (tuple(self._ctx.random.sample(held, len(held))) for held in sources)
            request = FetchBlobs(holder, tuple(zip(blobs, turns, strict=True)), bytes_per_s)
            places: tuple[int, ...] = ()
            try:
                fetched = await line.courier.ask(holder, request, math.inf)
                held = set(fetched.held)
                places = tuple(place for place, blob in enumerate(blobs) if blob.digest in held)
            except Refused as error:
                fetched = Fetched((), {}, str(error))
            outcome = await line.ask(EndUpload(UploadEnded(token, ticket.number, {holder: places})))
        await line.report(fetched.damage)
        if fetched.is_full:
            self._outlook.mark_full(holder)
        if not outcome.refusal:
            self.copied_bytes += sum(blobs[place].size_bytes for place in places)
        if problem := fetched.problem or outcome.refusal:
            raise Refused(problem)

    async def drop(self, holder: Holder, by_heirs: Mapping[Crew, Sequence[bytes]]) -> None:
        groups = tuple((heirs, tuple(digests)) for heirs, digests in by_heirs.items() if digests)
        is_absent = holder not in (await self._outlook.plan()).placement.present
        async with self._sweeping[holder]:
            if not is_absent:
                await self._carry_out_order(holder)
            if groups and (is_absent or await self._outlook.is_collecting()):
                await self._replica.record(CopiesCondemned(holder, groups, is_absent))
            if not is_absent:
                await self._carry_out_order(holder)

    async def _carry_out_order(self, holder: Holder) -> None:
        if order := self._replica.state.orders.get(holder):
            # After a recovery, an old order may name what the forgotten history stored again.
            digests = order.digests if await self._outlook.is_collecting() else ()
            await self._line.courier.ask(holder, DeleteCopies(holder, order.number, digests))
            await self._replica.record(OrderDone(holder, order.number))
