"""Saves a training's rounds to the store and the log, and its final model to the registry.

Each round's weights are claimed under its number, until no training state refers to them. An edge's
averaged weights have claims of their own. The round records are claimed by the job. Each
checkpoint is a version of one stored file, and that version goes when its claim is released.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path

from shoal.actors.coordinator.messages.jobs import COORDINATOR, input_owner
from shoal.actors.inference.formats import ModelVersion
from shoal.actors.inference.messages import REGISTRY, AddModel, ListModels, model_owner
from shoal.actors.replication.messages import (
    CATALOG,
    STORE,
    BlobRef,
    KeepFiles,
    NameBlobs,
    PutBlob,
    ReleaseBlobs,
)
from shoal.bus import Bulk, Context, PooledProcess, ProcessPool, Refused, Request, Unavailable
from shoal.bus.message import ReplyT
from shoal.vision.labels import encode_labels

from .formats.plan import TrainingPlan
from .formats.rounds import GLOBAL, Checkpoint, RoundRecord, TrainingState, best_of
from .messages import ReadTraining, RecordTraining, RunningTraining, TrainingFinished
from .round_summary import summarise_round
from .weight_transfer import WeightSpool, file_of, on_disk
from .wire import AverageWeights, key_of


def checkpoint_name(job_name: str) -> str:
    return f"fed/{job_name}/checkpoint.safetensors"


class CheckpointStore:
    def __init__(
        self,
        ctx: Context,
        job: RunningTraining,
        spool: WeightSpool,
        aggregator: ProcessPool[PooledProcess],
    ) -> None:
        self._ctx, self._spool, self._aggregator = ctx, spool, aggregator
        self._job, self._name = job.job, job.name

    async def read_plan(self) -> TrainingPlan:
        entry = (await self._ask(COORDINATOR, ReadTraining(self._job, -1, with_plan=True))).plan
        assert entry, "a training runs only once it has a plan"
        self._plan = TrainingPlan.decode(entry.plan)
        return self._plan

    async def resume(self) -> RoundRecord | None:
        """Return the last committed round, after fetching the weights that the next one needs."""
        if self._plan.start:
            await self._spool.stage(self._plan.start)
        if not (rounds := (await self._ask(COORDINATOR, ReadTraining(self._job, -1))).rounds):
            return None
        blob = rounds[-1].record
        await self._spool.stage(blob)
        with on_disk():
            content = await self._ctx.offload(file_of(self._spool.path, blob).read_bytes)
        record = RoundRecord.decode(content)
        await self._spool.stage(record.state.latest[GLOBAL].weights)
        return record

    async def commit(self, record: RoundRecord) -> RoundRecord:
        made = {
            checkpoint.weights
            for checkpoint in record.state.latest.values()
            if checkpoint.round == record.number
        }
        paths = sorted(self._path(blob) for blob in made)
        await self._keep(paths, input_owner(self._job, record.number))
        for edge in record.edges.counted:
            own = record.state.edge_checkpoints(edge)
            if new := {self._path(one.weights) for one in own if one.round == record.number}:
                await self._keep(sorted(new), self._edge_owner(edge, record.number))
        draft = Path(os.fsdecode(self._spool.path), "record")
        with on_disk():
            await self._ctx.offload(draft.write_bytes, record.encode())
        (blob,) = await self._keep([os.fsencode(draft)], self._job)
        await self._ask(COORDINATOR, RecordTraining(round=summarise_round(self._job, record, blob)))
        latest = (await self._ask(COORDINATOR, ReadTraining(self._job, -1))).rounds[-1:]
        if [committed.record for committed in latest] != [blob]:
            raise Unavailable("another record of this round was committed first")
        return record

    async def follow_up(self, record: RoundRecord) -> None:
        """Write a checkpoint if one is due, and release weights that are no longer needed."""
        state, every = record.state, self._plan.hyperparameters.checkpoint_every
        if every and record.number and record.number % every == 0:
            await self._checkpoint(record)
        spans = _spans_between(state.checkpoints, partial(input_owner, self._job))
        for edge in state.edge_best:
            spans += _spans_between(state.edge_checkpoints(edge), partial(self._edge_owner, edge))
        if spans:
            await self._ask(CATALOG, ReleaseBlobs(tuple(spans)))
        edge_best = (one for by_split in state.edge_best.values() for one in by_split.values())
        wanted = [one.weights for one in (*state.latest.values(), *edge_best)]
        wanted += filter(None, [self._plan.start])
        await self._spool.sweep(lambda: wanted)

    async def publish(self, record: RoundRecord) -> None:
        """Save the last weights as a checkpoint, and register the best ones as a model."""
        await self._checkpoint(record)
        names = {} if self._plan.has_head_per_edge else {GLOBAL: self._name}
        for model, name in (names | self._plan.model_names(self._name)).items():
            if model in record.state.latest:
                await self._register(record.state, model, name)

    async def _register(self, state: TrainingState, whose: str, name: str) -> None:
        owner, classes = model_owner(name), state.definition_for(whose).classes
        path = await self._with_round(state.winner(whose)[1], self._plan.backbone)
        (weights,) = await self._keep([path], owner)
        token = key_of([self._job + whose, weights])
        versions = (await self._ask(REGISTRY, ListModels(name))).models
        labels = encode_labels(list(classes))
        naming = PutBlob(Bulk(labels), (owner,))
        stored = await self._ask(STORE, naming)
        if any(version.token == token for version in versions):
            return
        model = ModelVersion(
            name=name,
            token=token,
            given_as=self._plan.given_as,
            source=state.definition.source,
            weights=weights,
            labels=BlobRef(stored.digest, len(labels)),
            classes=len(classes),
            preprocess_config=state.preprocess_config,
            added_at=self._ctx.wall_time(),
            kind="segment" if self._plan.has_masks else "classify",
        )
        await self._ask(REGISTRY, AddModel(model))
        await self._keep([path], owner)  # see `AddModel`
        await self._ask(STORE, naming)

    async def finish(self) -> None:
        await self._ask(COORDINATOR, RecordTraining(finish=TrainingFinished(self._job)))

    async def _checkpoint(self, record: RoundRecord) -> None:
        """Store the global weights under their name. A frozen backbone is left out."""
        path = await self._with_round(record.state.latest[GLOBAL])
        owner = self._checkpoint_owner(record.number)
        (blob,) = await self._keep([path], owner)
        try:
            await self._ask(STORE, NameBlobs(((checkpoint_name(self._name), blob),), owner))
        except Refused as error:  # its copies were lost just now, and trying again stores new ones
            raise Unavailable(str(error)) from error
        await self._release_old_checkpoints(record)

    async def _release_old_checkpoints(self, record: RoundRecord) -> None:
        hyperparameters, chosen = (
            self._plan.hyperparameters,
            best_of(record.state.best.get(GLOBAL, {})),
        )
        best = chosen[1].round if chosen else record.number
        every = hyperparameters.checkpoint_every
        earlier = range(every, record.number, every) if every else ()
        oldest_kept = [*earlier, record.number][-hyperparameters.keep_checkpoints :][0]
        old_rounds = (0, min(best, oldest_kept)), (best + 1, oldest_kept)
        spans = tuple(
            (self._checkpoint_owner(first), self._checkpoint_owner(stop))
            for first, stop in old_rounds
        )
        await self._ask(CATALOG, ReleaseBlobs(spans))

    def _checkpoint_owner(self, round: int) -> str:
        return f"{self._job}/checkpoint/{round:05}"

    def _edge_owner(self, edge: str, round: int) -> str:
        return f"{self._job}/edge/{key_of(edge):x}/{round:05}"

    async def _with_round(self, checkpoint: Checkpoint, backbone: BlobRef | None = None) -> bytes:
        """Write the weights with their round in the file's metadata, and return its path."""
        await self._spool.stage(checkpoint.weights)
        parts = ((checkpoint.weights, 1.0),)
        request = AverageWeights(self._spool.path, parts, backbone, checkpoint.round)
        return self._path((await self._aggregator.ask_with_retries(request)).blob)

    async def _keep(self, paths: list[bytes], owner: str) -> list[BlobRef]:
        files = tuple((os.path.basename(path), path) for path in paths)
        return [blob for blob, _ in (await self._ask(STORE, KeepFiles(files, owner))).blobs]

    def _path(self, blob: BlobRef) -> bytes:
        return os.fsencode(file_of(self._spool.path, blob))

    async def _ask(self, actor: str, request: Request[ReplyT]) -> ReplyT:
        return await self._ctx.ask(self._ctx.local(actor), request)


def _spans_between(
    needed: Iterable[Checkpoint], owner_of: Callable[[int], str]
) -> list[tuple[str, str]]:
    """The spans of owners of the rounds before and between those that are needed."""
    rounds = sorted({checkpoint.round for checkpoint in needed})
    gaps = ((low + 1, high) for low, high in pairwise([-1, *rounds]) if low + 1 < high)
    return [(owner_of(first), owner_of(stop)) for first, stop in gaps]
