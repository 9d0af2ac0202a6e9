"""Trainings on a simulated cluster. Only torch is replaced: a model is one number, and a counter.

A client with n samples moves the number halfway to n, so every average can be worked out by hand.
An edge's own head has a number for each class, to which a client adds n.
"""

import asyncio
import os
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import TRAINING, JobSpec, SubmitJob
from shoal.actors.federation import aggregator
from shoal.actors.federation.formats.plan import TrainingPlan
from shoal.actors.federation.formats.rounds import GLOBAL, EvalCounts, ModelDefinition, RoundRecord
from shoal.actors.federation.messages import PlanSet, ReadTraining, RecordTraining
from shoal.actors.federation.weight_transfer import file_of
from shoal.actors.federation.wire import (
    CancelRoundTask,
    DatasetSummary,
    InitialModel,
    MakeFirstWeights,
    RoundResult,
    RoundTaskDone,
    RunRoundTask,
    TrainerOrder,
)
from shoal.actors.inference.messages import REGISTRY, ListModels
from shoal.bus import Actor, Bulk, Done, handles
from shoal.client.federation.config_file import read_training
from shoal.client.store import blobs
from shoal.vision.records import PreprocessConfig
from tests.sim.cluster import Cluster
from tests.sim.tasks import Shop
from tests.support.trainings import write_config

PREPROCESS_CONFIG = PreprocessConfig((4, 4), (4, 4), "squash", "bilinear", (0.5,), (0.5,))


def model(number, steps=0):
    return {"w": np.array([number], np.float32), "steps": np.array(steps)}


def mean(pairs):
    pairs = [*pairs]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)


class ToyModeller(Actor):
    @handles(MakeFirstWeights)
    def make(self, request):
        os.makedirs(request.folder, exist_ok=True)
        first = model(0)
        classes = msgspec.msgpack.decode(request.definition.data, type=ModelDefinition).classes
        if TrainingPlan.decode(request.plan.data).has_head_per_edge and classes:
            first["head"] = np.zeros(len(classes), np.float32)
        return InitialModel(aggregator.write_to_spool(first, request.folder), PREPROCESS_CONFIG)


class ToyTrainer(Actor):
    def __init__(self, ctx, school):
        super().__init__(ctx)
        self.school, self.results, self.drops = school, {}, {}

    @handles(RunRoundTask)
    async def run(self, request):
        if request.number not in self.results:
            self.results[request.number] = result = asyncio.Future()
            order = msgspec.msgpack.decode(request.order.data, type=TrainerOrder)
            try:
                outcome = await self.perform(order, self.drop_of(request.number))
            except OSError as error:  # its node has been started again
                outcome = RoundResult(str(error))
            result.set_result(RoundTaskDone(Bulk(msgspec.msgpack.encode(outcome))))
        return await asyncio.shield(self.results[request.number])

    @handles(CancelRoundTask)
    def drop(self, request):
        self.drop_of(request.number).set()
        return Done()

    def drop_of(self, number):
        return self.drops.setdefault(number, asyncio.Event())

    async def perform(self, order, dropped):
        school, task, name = self.school, order.task, order.participant.client
        samples = int(os.path.basename(order.client.data))
        classes = order.plan.data.classes or ("no", "yes")
        if task.kind == "survey":
            counts = {name: {"train": samples, "validation": samples, "test": samples}}
            return RoundResult(summaries=(DatasetSummary(counts, classes),))
        models = [dict(aggregator.read(file_of(order.folder, weight))) for weight in task.weights]
        if task.kind == "evaluate":
            numbers = [float(weights["w"][0]) for weights in models]
            school.evaluations += [(name, task.round, number) for number in numbers]
            counts_by_split = (
                school.counts(name, samples, number, len(classes)) for number in numbers
            )
            return RoundResult(
                counts_by_split=tuple(
                    dict.fromkeys(task.splits, eval_counts) for eval_counts in counts_by_split
                )
            )
        school.lessons.append((name, task.round, task.edge_round))
        began = self.ctx.now()
        await self.ctx.wait(dropped, school.seconds.get(name, 1))
        school.held_s[order.participant.job] += self.ctx.now() - began
        if dropped.is_set():
            return RoundResult("dropped")
        made = model((models[0]["w"][0] + samples) / 2, models[0]["steps"] + samples)
        if "head" in models[0]:
            made["head"] = models[0]["head"] + samples
        blob = aggregator.write(school.updates.get(name, made), Path(os.fsdecode(order.path)))
        return RoundResult(weights=blob, samples=samples, loss=1.0)


class School(Shop):
    def __init__(self, cluster, slots, folder):
        super().__init__(cluster, slots)
        self.folder, self.target, self.lessons = folder, 100, []
        # By client: how long it trains, and what it sends in place of its update.
        self.seconds, self.updates = {}, {}
        # By client: a function from a model's number to how many of its images that gets right.
        self.hits = {}
        # The client, the round and the model's number, of each evaluation.
        self.evaluations = []
        for machine in cluster.machines.values():
            machine.spool = folder / machine.name
        cluster.world.substitutes |= {
            "trainer": lambda ctx, _: ToyTrainer(ctx, self),
            "initializer": lambda ctx, _: ToyModeller(ctx),
        }

    def counts(self, client, samples, number, classes=2):
        loss = abs(number - self.target) * samples
        hits = self.hits[client](number) if client in self.hits else samples
        by_class = (hits, 0), (hits, samples - hits), (samples, 0)
        return EvalCounts(1, samples, 0, loss, *(one + (0,) * (classes - 2) for one in by_class))

    def add_guest(self, name):
        guest, like = self.cluster.add(name, seeds=["n1", "n2"], is_guest=True), self.cluster["n1"]
        guest.plan, guest.runner_config, guest.spool = (
            like.plan,
            like.runner_config,
            self.folder / name,
        )
        guest.boot()

    def plan(self, edges, more=(), **table):
        """`edges` maps "EDGE@NODE" to clients, each "CLIENT@NODE" with its samples."""
        tables = {}
        for edge, clients in edges.items():
            name, node = edge.split("@")
            pairs = ((*client.split("@"), samples) for client, samples in clients.items())
            own = {client: {"node": at, "data": f"/{samples}"} for client, at, samples in pairs}
            tables[name] = {"node": node, "clients": own, **dict(more).get(name, {})}
        table = {"evaluation": {"best": "loss"}} | table
        return read_training(write_config(self.folder / "file.toml", edges=tables, **table)).plan

    async def train(self, id, edges, more=(), weight=1.0, **table):
        plan = self.plan(edges, more, **table)
        await self.ask(
            SubmitJob(JobSpec(id, TRAINING, b"", (), None, id, "", weight, is_open=True))
        )
        await self.ask(RecordTraining(PlanSet(id, 1, plan.encode(), plan.hyperparameters.rounds)))
        return plan

    async def join(self, id, plan, edges):
        plan = replace(plan, edges=plan.edges | self.plan(edges).edges)
        await self.ask(RecordTraining(PlanSet(id, 2, plan.encode(), plan.hyperparameters.rounds)))

    async def records(self, id):
        digests = [item.record.digest for item in (await self.ask(ReadTraining(id, 0))).rounds]
        return [
            *map(RoundRecord.decode, await blobs.read_all(self.client.catalog_client, digests, ""))
        ]

    async def read(self, blob):
        return safetensors.numpy.load(
            (await blobs.read_all(self.client.catalog_client, [blob.digest], ""))[0]
        )

    async def number(self, id, whose=GLOBAL):
        weights = (await self.records(id))[-1].state.latest[whose].weights
        return float((await self.read(weights))["w"][0])

    async def models(self, name):
        return (
            await self.client.leader_client.ask_leader(REGISTRY, ListModels(name), 10_000)
        ).models


def replayed(records):
    """The global number, from who the records say was counted."""
    number = 0.0
    for record in records[1:]:
        edges = []
        for edge, samples in record.edges.counted.items():
            own = number
            for counted in filter(
                None, (edge_round.clients.counted for edge_round in record.edge_rounds[edge])
            ):
                own = mean(((own + n) / 2, n) for n in counted.values())
            edges.append((own, samples))
        number = mean(edges)
    return number


@asynccontextmanager
async def schooling(cluster, slots=1):
    cluster = cluster if isinstance(cluster, Cluster) else Cluster(0, cluster)
    with tempfile.TemporaryDirectory() as folder:
        school = School(cluster, slots, Path(folder))
        async with cluster.watched():
            await cluster.start()
            yield school
