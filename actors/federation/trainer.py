"""A trainer: the only process that opens a client's data. Weights and counts are all that it gives.

The names of the images that it skips go to its own log, and so stay at the site.
"""

import asyncio
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from shoal.bus import Actor, Bulk, Context, Done, Refused, handles
from shoal.vision.loaders.network import brief
from shoal.vision.records import PreprocessConfig

from .aggregator import write
from .data.allowed import AllowedFolders
from .data.augmentation import augmented
from .data.datasets import DataSet
from .data.loader import DataLoader, LoaderResources, PixelBatch
from .data.partition import Partitioner
from .dataset_schema import difference
from .formats.plan import Hyperparameters, Split
from .formats.rounds import CountsBySplit, ModelDefinition
from .local_training import LocalTrainer, training_device
from .weight_transfer import file_of
from .wire import (
    CancelRoundTask,
    DatasetSummary,
    ParticipantId,
    RoundResult,
    RoundTaskDone,
    RunRoundTask,
    TrainerOrder,
    TrainerSettings,
    key_of,
)

# The number of threads that decode images when the training runs on a GPU.
GPU_DECODERS = 8
MAX_ERROR_CHARS = 1000


class Trainer(Actor):
    def __init__(self, ctx: Context, settings: TrainerSettings) -> None:
        super().__init__(ctx)
        warnings.simplefilter("ignore")
        torch.set_num_threads(settings.threads)
        self._settings = settings
        self._turn, self._dropped = asyncio.Lock(), 0
        self._latest = 0, RoundTaskDone(Bulk(b""))
        self._begin_job("")

    @handles(RunRoundTask)
    async def _run(self, request: RunRoundTask) -> RoundTaskDone:
        async with self._turn:
            if request.number > self._latest[0]:
                order = msgspec.msgpack.decode(request.order.data, type=TrainerOrder)
                result = await self.ctx.offload(self._attempt, request.number, order)
                self._latest = request.number, RoundTaskDone(Bulk(msgspec.msgpack.encode(result)))
            return self._latest[1]

    @handles(CancelRoundTask)
    async def _drop(self, request: CancelRoundTask) -> Done:
        self._dropped = max(self._dropped, request.number)
        async with self._turn:
            return Done()

    def _begin_job(self, job: str) -> None:
        self._job = job
        self._partitioner = Partitioner()
        self._resources: LoaderResources | None = None
        self._local_trainer: LocalTrainer | None = None
        # Edges may differ in these, and one trainer may serve the clients of several.
        self._made_for: tuple[ModelDefinition, Hyperparameters] | None = None
        self._loaders: dict[tuple[ParticipantId, Split, PreprocessConfig], DataLoader] = {}

    def _attempt(self, number: int, order: TrainerOrder) -> RoundResult:
        self._number = number
        if order.participant.job != self._job:
            self._begin_job(order.participant.job)
        try:
            return self._perform(order)
        except Refused as error:
            text = str(error)
        except OSError as error:
            text = f"{error.strerror}: {error.filename}" if error.filename else str(error)
        except (RuntimeError, ValueError, MemoryError) as error:
            self._local_trainer, text = None, f"its trainer failed: {brief(error)}"
        return RoundResult(text.encode(errors="backslashreplace").decode()[:MAX_ERROR_CHARS])

    def _perform(self, order: TrainerOrder) -> RoundResult:
        task, data = order.task, self._partitioner.of(order.client, order.plan, _allowed(order))
        if not task.definition:
            training_device(order.plan.hyperparameters.device, self._settings.number)
            counts = {
                order.participant.client: {
                    split: len(samples) for split, samples in data.splits.items()
                }
            }
            return RoundResult(
                summaries=(DatasetSummary(counts, data.classes, data.is_numbered, data.size),)
            )
        local_trainer = self._local_trainer_for(order, task.definition, data)
        if task.kind == "train":
            return self._train(order, local_trainer, data)
        found, absent = [], {}
        for weights in task.weights:
            local_trainer.load(file_of(order.folder, weights))
            counts_by_split = CountsBySplit()
            found.append(counts_by_split)
            for split in (split for split in task.splits if split in data.splits):
                loader = self._loader(order, data, split, local_trainer.preprocess_config)
                eval_counts = local_trainer.evaluate(self._while_wanted(loader.batches()))
                counts_by_split[split] = replace(
                    eval_counts, skipped=len(loader) - eval_counts.images
                )
                if not eval_counts.images:
                    absent[order.participant.client] = _unusable(loader, split)
        return RoundResult(counts_by_split=tuple(found), absent=absent)

    def _train(
        self, order: TrainerOrder, local_trainer: LocalTrainer, data: DataSet
    ) -> RoundResult:
        plan, task, participant = order.plan, order.task, order.participant
        seed = key_of(
            [
                plan.hyperparameters.seed,
                participant.edge,
                participant.client,
                task.round,
                task.edge_round,
            ]
        )
        random, config = np.random.default_rng(seed), local_trainer.preprocess_config
        # To be augmented, images are loaded without their crop, and then cropped at random.
        loaded = replace(config, size=config.resize) if plan.data.augment else config
        loader = self._loader(order, data, "train", loaded)
        epochs = (loader.batches(random) for _ in range(plan.hyperparameters.local_epochs))
        batches = self._while_wanted(batch for epoch in epochs for batch in epoch)
        if plan.data.augment:
            batches = (augmented(batch, config.size, plan.data.flip, random) for batch in batches)
        local_trainer.load(file_of(order.folder, task.weights[0]))
        loss = local_trainer.train(batches, plan.learning_rate(task.round, task.edge_round), seed)
        if not (samples := len(loader) - loader.skipped):
            raise Refused(_unusable(loader, "train"))
        blob = write(local_trainer.weights(), Path(os.fsdecode(order.path)))
        return RoundResult(weights=blob, samples=samples, loss=loss, skipped=loader.skipped)

    def _local_trainer_for(
        self, order: TrainerOrder, definition: ModelDefinition, data: DataSet
    ) -> LocalTrainer:
        # For a client that has joined since the classes were settled.
        if how := difference(data.classes, data.is_numbered, definition.classes):
            raise Refused(f"its classes differ from the job's: {how}")
        hyperparameters = order.plan.hyperparameters
        if not self._local_trainer or self._made_for != (definition, hyperparameters):
            self._local_trainer, device = (
                None,
                training_device(hyperparameters.device, self._settings.number),
            )
            backbone = order.task.backbone and file_of(order.folder, order.task.backbone)
            self._local_trainer = LocalTrainer(order.plan, definition, device, backbone or None)
            self._made_for = definition, hyperparameters
            decoders = GPU_DECODERS if device.type == "cuda" else self._settings.threads
            self._resources = self._resources or LoaderResources(decoders)
        return self._local_trainer

    def _loader(
        self, order: TrainerOrder, data: DataSet, split: Split, config: PreprocessConfig
    ) -> DataLoader:
        assert self._resources
        key = (order.participant, split, config)
        if key not in self._loaders:
            self._loaders[key] = DataLoader(
                data.splits[split],
                self._resources,
                order.plan.optimiser.batch_size,
                config,
                len(data.classes),
                _allowed(order),
                order.plan.data.ignore,
            )
        return self._loaders[key]

    def _while_wanted(self, batches: Iterator[PixelBatch]) -> Iterator[PixelBatch]:
        for batch in batches:
            if self._number <= self._dropped:
                raise Refused("it is no longer wanted")
            yield batch


def _allowed(order: TrainerOrder) -> AllowedFolders | None:
    return None if order.allowed_data is None else AllowedFolders(order.allowed_data)


def _unusable(loader: DataLoader, split: Split) -> str:
    return f"none of its {len(loader):,} {split} images can be used ({loader.fault})"
