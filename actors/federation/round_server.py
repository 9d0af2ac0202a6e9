"""The upper end of a tier: gives round tasks to its members, and takes in their results."""

import asyncio
import os
from collections.abc import Mapping

import msgspec

from shoal.bus import (
    Address,
    Bulk,
    Context,
    Done,
    PauseAwareClock,
    PooledProcess,
    ProcessPool,
    Refused,
)

from .round_state import RoundState
from .validation import fits_as_update, read_result
from .weight_transfer import WeightSpool, file_of
from .wire import (
    CheckWeights,
    Instruction,
    LocateWeights,
    ParticipantId,
    PollNow,
    PollRoundTask,
    RoundResult,
    RoundTask,
    SubmitUpdate,
    WeightsFile,
    key_of,
)

SILENCE_S = 10.0
TICK_S = 0.5
MAX_DOING_CHARS = 300


class RoundServer:
    def __init__(
        self,
        ctx: Context,
        spool: WeightSpool,
        aggregator: ProcessPool[PooledProcess],
        quorum: float,
    ) -> None:
        self._ctx, self._spool, self._aggregator, self._quorum = ctx, spool, aggregator, quorum
        self._clock = PauseAwareClock(ctx.now, 4 * TICK_S)
        self._members: dict[str, tuple[ParticipantId, Address]] = {}
        self._heard_at: dict[str, float] = {}
        self.doing: dict[str, str] = {}
        self.round_state: RoundState | None = None
        # By member: the key of its current round task, and that task.
        self._tasks: dict[str, tuple[int, RoundTask]] = {}
        # By member: the latest round task that it did not answer in time.
        self._missed: dict[str, tuple[int, RoundTask]] = {}
        self._answered_at: dict[tuple[str, str], float] = {}
        self._late: dict[str, str] = {}
        self._has_news = asyncio.Event()

    def admit(self, participant: ParticipantId, address: Address) -> None:
        """Add a member. It counts as present until it has had time to poll."""
        self._members[participant.name] = participant, address
        self._heard_at.setdefault(participant.name, self._clock())

    def silent(self) -> list[str]:
        now = self._clock()
        return [name for name, moment in self._heard_at.items() if now > moment + SILENCE_S]

    def present(self) -> list[str]:
        silent = set(self.silent())
        return [name for name in self._members if name not in silent]

    def take_late(self) -> dict[str, str]:
        late, self._late = self._late, {}
        return late

    def poll_task(self, request: PollRoundTask) -> Instruction:
        name = self._name_of(request)
        self._heard_at[name], self.doing[name] = self._clock(), request.doing[:MAX_DOING_CHARS]
        if not self.round_state:
            return Instruction(None)
        if name not in self.round_state.pending:
            return Instruction(0)
        key, task = self._tasks[name]
        packed = None if key == request.key else Bulk(msgspec.msgpack.encode(task))
        return Instruction(key, packed, (self._ctx.address.peer, self._spool.name))

    def locate(self, request: LocateWeights) -> WeightsFile:
        name = self._name_of(request)
        tasks = [given[name][1] for given in (self._tasks, self._missed) if name in given]
        if request.is_upload:
            has_slot = not (request.slot and request.participant.client)
            if has_slot and any(fits_as_update(request.blob, task) for task in tasks):
                return WeightsFile(self._upload_path(request.participant, request.slot))
            raise Refused("no update of that size is wanted")
        if any(request.blob in task.files for task in tasks):
            return WeightsFile(os.fsencode(file_of(self._spool.path, request.blob)))
        raise Refused("those weights are not part of its task")

    async def take(self, request: SubmitUpdate) -> Done:
        name, flaw = self._name_of(request), None
        task = self._tasks[name][1] if self._wants(request) else None
        result = read_result(request.result.data, request.participant, task)
        if task and not result.error:
            flaw = await self._flaw(result, task, request.participant)
        if self.round_state and self._wants(request):
            self.round_state.take(name, result, flaw)
            self._answered_at[name, self._tasks[name][1].kind] = self._ctx.now()
            self._has_news.set()
        elif result.weights and (missed := self._missed.get(name)) and missed[0] == request.key:
            within = f", edge round {missed[1].edge_round}," if missed[1].edge_round else ""
            self._late[name] = f"its update for round {missed[1].round}{within} came too late"
        return Done()

    async def gather(self, tasks: Mapping[str, RoundTask], deadline_s: float) -> RoundState:
        """Give each member its task, and wait until the round closes."""
        # Most clients share one round task, which lists every class, so it is hashed only once.
        distinct = {id(task): task for task in tasks.values()}
        keyed = {index: (key_of(task), task) for index, task in distinct.items()}
        self._tasks = {name: keyed[id(task)] for name, task in tasks.items()}
        self.round_state = round_state = RoundState(tasks, self._quorum, self._clock() + deadline_s)
        # A node takes its clients in this order, so the same ones do not miss every deadline.
        turns = sorted(tasks, key=lambda name: self._answered_at.get((name, tasks[name].kind), 0))
        for participant, address in map(self._members.__getitem__, turns):
            self._ctx.tell(address, PollNow(participant))
        try:
            while not round_state.close(set(self.silent()), self._clock()):
                self._has_news.clear()
                await self._ctx.wait(self._has_news, TICK_S)
        finally:
            round_state.pending = {}
        for name in (name for name in round_state.absent if tasks[name].kind == "train"):
            self._missed[name] = self._tasks[name]
        return round_state

    def _wants(self, request: SubmitUpdate) -> bool:
        name = request.participant.name
        return (
            bool(self.round_state and name in self.round_state.pending)
            and self._tasks[name][0] == request.key
        )

    def _name_of(self, request: PollRoundTask | SubmitUpdate | LocateWeights) -> str:
        participant, address = self._members.get(request.participant.name) or (None, None)
        if not address or (participant, address.peer) != (request.participant, request.node):
            raise Refused("this node does not have that part in the training")
        return request.participant.name

    def _upload_path(self, participant: ParticipantId, slot: int) -> bytes:
        """Each member has a few paths, so none can fill the disk or touch another's weights."""
        return os.path.join(self._spool.path, b"upload%d-%x" % (slot, key_of(participant)))

    async def _flaw(
        self, result: RoundResult, task: RoundTask, participant: ParticipantId
    ) -> str | None:
        if task.kind != "train":
            return None
        if not result.weights or result.samples < 1:
            return "its update has no weights, or no samples"
        for slot, blob in enumerate(result.uploads(task)):
            if not fits_as_update(blob, task):
                return "its update is much larger than the model"
            upload = self._upload_path(participant, slot)
            check = CheckWeights(self._spool.path, upload, blob, task.weights[0])
            if flaw := (await self._aggregator.ask_with_retries(check)).text:
                return f"its update {flaw}"
        return None
