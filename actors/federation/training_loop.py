"""One training, from its last committed round to its end, for as long as this node leads.

A round's weights and record go into the store, and then one entry commits it. All that follows
from a round, such as its checkpoint, can be done twice.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import COORDINATOR, StopJob
from shoal.bus import (
    Address,
    Context,
    NoReply,
    PooledProcess,
    ProcessPool,
    Refused,
    Unavailable,
)
from shoal.vision.installation import is_light

from .checkpoints import CheckpointStore
from .dataset_schema import agree_on_classes, agree_on_model
from .evaluation import RoundEvaluation
from .first_weights import FirstWeights
from .formats.plan import Split
from .formats.rounds import GLOBAL, Checkpoint, RoundRecord, TrainingState
from .messages import RunningTraining, TrainingProgress, TrainingWaits
from .role_broadcast import RoleBroadcaster
from .round_server import RoundServer
from .round_state import SILENT, RoundState
from .round_weights import RoundWeights
from .weight_transfer import WeightSpool
from .wire import (
    EDGES,
    WEIGHT_SERVER,
    ParticipantId,
    RoundResult,
    RoundTask,
    TakeTraffic,
)

BROADCAST_S = 1.0
# Before a round in which nobody took part is begun again.
AGAIN_S = 2.0
SURVEY = RoundTask("survey")


class TrainingLoop:
    def __init__(
        self,
        ctx: Context,
        job: RunningTraining,
        spool: WeightSpool,
        aggregator: ProcessPool[PooledProcess],
    ) -> None:
        self._ctx, self._job, self._spool, self._aggregator = ctx, job.job, spool, aggregator
        self._checkpoint_store = CheckpointStore(ctx, job, spool, aggregator)
        self.revision, self.received_bytes, self.is_ready = job.revision, 0, False
        self._first_weights = FirstWeights(ctx, job.job, spool)
        self._initializer = self._first_weights.initializer
        self._weights = RoundWeights(spool, aggregator, self._first_weights)
        self._doing, self._waits_on = "starting", ""
        self._tasks = [ctx.start_task(self._run())]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._spool.close()
        if self.is_ready:
            self.roles.withdraw()

    def progress(self) -> TrainingProgress:
        round_state, silent = self.server.round_state, set(self.server.silent())

        def doing(name: str) -> str:
            if name in silent:
                return SILENT
            if round_state and name in round_state.pending:
                return self.server.doing.get(name) or "at work"
            return (round_state and round_state.absent.get(name)) or "waiting"

        return TrainingProgress(self._doing, {name: doing(name) for name in self.roles.plan.edges})

    async def _run(self) -> None:
        while True:
            try:
                return await self._train_to_end()
            except (Unavailable, NoReply) as error:
                self._waits_on = f"the store: {error}"
            except Refused as error:
                with suppress(Refused):
                    await self._ctx.ask(
                        self._ctx.local(COORDINATOR), StopJob(self._job, str(error))
                    )
            await self._ctx.sleep(AGAIN_S)

    async def _train_to_end(self) -> None:
        checkpoint_store = self._checkpoint_store
        await self._spool.open()
        self._aggregator.warm_up()
        if not self.is_ready:
            plan = await checkpoint_store.read_plan()
            self.server = RoundServer(
                self._ctx, self._spool, self._aggregator, plan.hyperparameters.quorum
            )
            self.roles, self.is_ready = RoleBroadcaster(self._ctx, self._job, plan), True
            self._admit_edges()
            self._tasks.append(self._ctx.start_task(self._keep_broadcasting(self.revision)))
        record = await checkpoint_store.resume() or await self._begin()
        try:
            while not record.state.ending:
                await checkpoint_store.follow_up(record)
                record = await self._round(record.number + 1, record.state)
        except Unavailable:
            raise
        except Refused as error:
            if not record.number:
                raise
            await checkpoint_store.publish(record)
            cause, _, advice = str(error).partition("\n")
            kept = f"The model after round {record.number} is kept; `shoal job retry` goes on."
            raise Refused(f"{cause.rstrip('.')}.\n{advice} {kept}".replace("\n ", "\n")) from error
        self._doing = "registering the model"
        await checkpoint_store.follow_up(record)
        await checkpoint_store.publish(record)
        await checkpoint_store.finish()

    async def _keep_broadcasting(self, revision: int) -> None:
        while True:
            if revision != self.revision:
                with suppress(Refused):
                    wanted, self.roles.plan = (
                        self.revision,
                        await self._checkpoint_store.read_plan(),
                    )
                    revision = wanted
                    self._admit_edges()
            await self.roles.broadcast()
            shortage = self._aggregator.shortage or self._initializer.shortage
            waits_on = f"its leader: {shortage}" if shortage else self._waits_on
            waits = TrainingWaits(self._job, waits_on[:300] or None)
            self._ctx.tell(self._ctx.local(COORDINATOR), waits)
            await self._ctx.sleep(BROADCAST_S)

    def _admit_edges(self) -> None:
        for name, edge in self.roles.plan.edges.items():
            self.server.admit(ParticipantId(self._job, name), Address(edge.node, EDGES))

    async def _begin(self) -> RoundRecord:
        self._doing, began = "looking at the data", self._ctx.now()
        if not is_light():
            self._initializer.warm_up()
        try:
            round_state = await self._poll_edges(
                lambda: self._gather(dict.fromkeys(self.server.present(), SURVEY)),
                ends_at_fault=True,
            )
            for fault in round_state.faults.values():
                raise Refused(fault)
            plan = self.roles.plan  # an edge may have joined meanwhile
            definition, edge_classes = agree_on_model(plan, round_state.answers)
            made = await self._first_weights.make(plan, definition)
        finally:
            self._initializer.kill_all()
        assert made.blob
        edges = round_state.participation(self.server.silent(), {})
        images = Counter[Split]()
        for edge, answer in round_state.answers.items():
            edges.absent.update({f"{edge}/{name}": why for name, why in answer.absent.items()})
            counts = (
                Counter(count) for found in answer.summaries for count in found.counts.values()
            )
            own = sum(counts, Counter[Split]())
            images += own
            edges.counted[edge] = own["train"]
        rule = plan.stop_rules.get("cloud")
        state = TrainingState(
            definition,
            made.preprocess_config,
            {GLOBAL: Checkpoint(0, made.blob)},
            edge_classes=edge_classes,
            may_choose_on_test=rule is not None and rule.split == "test",
        )
        return await self._commit(RoundRecord(0, 0, 0, state, edges, images=dict(images)), began)

    async def _round(self, number: int, state: TrainingState) -> RoundRecord:
        self._doing, began = f"round {number}", self._ctx.now()
        tasks: dict[str, RoundTask] = {}

        async def ask_edges() -> RoundState:
            nonlocal state
            plan, edges = self.roles.plan, self.server.present()
            # An edge that is to have its own head is surveyed first, while the others train.
            new = [e for e in edges if plan.has_head_per_edge and e not in state.edge_classes]
            try:
                for edge in (edge for edge in edges if edge not in tasks and edge not in new):
                    tasks[edge] = await self._weights.training_task(plan, state, edge)
            finally:
                self._initializer.kill_all()
            round_state = await self._gather({edge: tasks.get(edge, SURVEY) for edge in edges})
            state = _with_classes_of(new, round_state, state)
            return round_state

        round_state = await self._poll_edges(ask_edges)
        plan, answers, stage = self.roles.plan, round_state.answers, self._spool.stage
        made = await self._weights.averaged(plan, state, answers)
        edges = round_state.participation(self.server.silent(), self.server.take_late())
        self._doing = f"evaluating round {number}"
        evaluation = RoundEvaluation(self.server, plan, state, made, round_state.busy, stage)
        state = _with_edge_weights(await evaluation.run(), answers)
        record = RoundRecord(
            number,
            0,
            0,
            state,
            replace(edges, absent=evaluation.absent | edges.absent),
            {name: result.rounds for name, result in round_state.results.items() if result.rounds},
            evaluation.counts_by_split(),
            global_accuracy=evaluation.global_accuracy,
        )
        return await self._commit(record, began)

    async def _gather(self, tasks: Mapping[str, RoundTask]) -> RoundState:
        return await self.server.gather(tasks, self.roles.plan.timeouts.cloud_round_s)

    async def _poll_edges(
        self, ask_edges: Callable[[], Awaitable[RoundState]], ends_at_fault: bool = False
    ) -> RoundState:
        """Ask the edges until one has an answer. Raise `Refused` once none can have."""
        timeout_s, deserted_at = self.roles.plan.timeouts.no_clients_s, None
        while True:
            round_state = await ask_edges()
            if round_state.answers or (round_state.faults and ends_at_fault):
                self._waits_on = ""
                return round_state
            if busy := round_state.busy:
                self._waits_on, deserted_at = f"edge {busy[0]}: {round_state.absent[busy[0]]}", None
            elif round_state.faults:
                fault = next(iter(round_state.faults.values()))
                raise Refused(f"no client is left with an update for {self._doing}; {fault}")
            else:
                deserted_at = deserted_at or self._ctx.now()
                nodes = ", ".join(self.roles.nodes()[:5])
                self._waits_on = f"its clients and their edges; it needs {nodes}"
                if self._ctx.now() >= deserted_at + timeout_s:
                    raise Refused(f"no client is left: none has answered for {timeout_s:g} s")
            await self._ctx.sleep(AGAIN_S)

    async def _commit(self, record: RoundRecord, began: float) -> RoundRecord:
        traffic = await self._ctx.ask(self._ctx.local(WEIGHT_SERVER), TakeTraffic(self._spool.name))
        received_bytes, self.received_bytes = self.received_bytes + traffic.size_bytes, 0
        times = {"finished_at": self._ctx.wall_time(), "seconds": self._ctx.now() - began}
        return await self._checkpoint_store.commit(
            replace(record, received_bytes=received_bytes, **times)
        )


def _with_classes_of(
    surveyed: list[str], round_state: RoundState, state: TrainingState
) -> TrainingState:
    """Settle the classes of the edges that were surveyed, and count them as absent this time."""
    edge_classes = dict(state.edge_classes)
    for edge in (edge for edge in surveyed if edge in round_state.answers):
        try:
            edge_classes[edge] = agree_on_classes({edge: round_state.answers[edge]})
            round_state.leave_out(edge, "it has just joined, and its classes were read")
        except Refused as error:
            round_state.leave_out(edge, str(error).partition("\n")[0])
    return replace(state, edge_classes=edge_classes)


def _with_edge_weights(state: TrainingState, answers: Mapping[str, RoundResult]) -> TrainingState:
    """Note the edges' best weights, and after the final round their last ones."""
    best = {
        edge: state.edge_best.get(edge, {}) | answer.best
        for edge, answer in answers.items()
        if answer.best
    }
    last = {
        edge: Checkpoint(state.latest[GLOBAL].round, answer.weights, edge_round=len(answer.rounds))
        for edge, answer in answers.items()
        if state.ending and answer.weights
    }
    return replace(state, edge_best=state.edge_best | best, edge_last=last)
