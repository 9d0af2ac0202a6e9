"""Reads a training's log entries and round records, and builds the results that users see."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ENDED, JobStatus
from shoal.actors.federation.api import (
    PER_CLASS,
    accuracy,
    checkpoint_name,
    measure,
    missing_participants,
    outranks,
    participants,
    per_class,
    training_loss,
)
from shoal.actors.federation.formats.plan import Split, TrainingPlan
from shoal.actors.federation.formats.rounds import (
    GLOBAL,
    EdgeRound,
    EvalCounts,
    RoundRecord,
    TrainingState,
)
from shoal.actors.federation.messages import CLOUD, ReadTraining, TrainingProgress, WatchTraining
from shoal.bus import Unavailable
from shoal.client.errors import ShoalError
from shoal.client.jobs.results import job_info
from shoal.client.models.added import find_registered
from shoal.client.store import blobs
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import QUICK_TIMEOUT_S, Connection

from .results import EdgeRoundInfo, Metrics, RoundInfo, TrainingCurves, TrainingInfo

CURVE_ROUNDS = 60


def read_plan(connection: Connection, job: JobStatus) -> tuple[TrainingPlan, int]:
    """Read a training's plan and its revision."""
    entry = connection.ask_leader(COORDINATOR, ReadTraining(job.id, -1, with_plan=True)).plan
    if not entry:
        raise ShoalError(f"job {job.name} has not been submitted whole.\nWait, or cancel it.")
    return TrainingPlan.decode(entry.plan), entry.revision


def curves_of(connection: Connection, job: JobStatus) -> TrainingCurves:
    log = connection.ask_leader(COORDINATOR, ReadTraining(job.id, -CURVE_ROUNDS), QUICK_TIMEOUT_S)
    rounds = [committed for committed in log.rounds if committed.number]
    losses = [committed.loss for committed in rounds]
    accuracies = [committed.accuracy for committed in rounds]
    clients, missing = (rounds[-1].clients, [*rounds[-1].missing]) if rounds else (0, [])
    return TrainingCurves(job.id, job.name, losses, accuracies, clients, missing)


class TrainingReader:
    def __init__(self, connection: Connection, job: JobStatus) -> None:
        self._connection, self._job, self.session = connection, job, StoreSession(connection)
        self.plan = read_plan(connection, job)[0]
        # After the last round that has been read.
        self.state: TrainingState | None = None
        self._images: dict[str, int] = {}
        self._records_read = 0
        self._best: dict[object, tuple[EvalCounts, Metrics]] = {}

    def new_rounds(self) -> Iterator[RoundInfo]:
        """Yield the rounds that this reader has not read yet."""
        return (self._round(record) for record in self._records() if record.number)

    def info(self) -> TrainingInfo:
        rounds = [*self.new_rounds()]
        plan, state, progress = self.plan, self.state, TrainingProgress(None, {})
        with suppress(Unavailable):
            progress = self._connection.ask_leader(
                CLOUD, WatchTraining(self._job.id), QUICK_TIMEOUT_S
            )
        split, winner = (
            state.winner() if state and rounds and not plan.has_head_per_edge else (None, None)
        )
        return TrainingInfo(
            **asdict(job_info(self._job)),
            network=plan.given_as,
            task="segment" if plan.has_masks else "classify",
            algorithm=plan.hyperparameters.algorithm,
            classes=[*state.definition.classes] if state else [],
            images=self._images,
            doing=progress.doing,
            edges={name: progress.edges.get(name) for name in plan.edges},
            rounds=rounds,
            best=sorted(
                (metrics for _, metrics in self._best.values()), key=lambda metrics: metrics.weights
            ),
            ended_by=(state and state.ending) or None,
            model_round=winner.round if winner else None,
            model_split=split,
            checkpoint=checkpoint_name(self._job.name),
            edge_classes={k: [*v] for k, v in state.edge_classes.items()} if state else {},
            edge_models=self._edge_models(),
        )

    def _edge_models(self) -> dict[str, str]:
        """The names that the edges' models will get, or once the job has ended, have got."""
        return {
            edge: name
            for edge, name in self.plan.model_names(self._job.name).items()
            if self._job.state not in ENDED or find_registered(self._connection, name)
        }

    def _records(self) -> Iterator[RoundRecord]:
        session, ask = self.session, self._connection.ask_leader
        while entries := ask(COORDINATOR, ReadTraining(self._job.id, self._records_read)).rounds:
            digests = [entry.record.digest for entry in entries]
            what = f"the history of {self._job.name}"
            for content in session.run(blobs.read_all(session.catalog_client, digests, what)):
                record = RoundRecord.decode(content)
                self.state = record.state
                self._images.update(record.images.items())
                self._records_read += 1
                if not record.edge_rounds.keys() <= self.plan.edges.keys():
                    self.plan = read_plan(self._connection, self._job)[0]
                yield record

    def _round(self, record: RoundRecord) -> RoundInfo:
        edge_rounds = [
            (edge, number, edge_round)
            for edge, rounds in record.edge_rounds.items()
            for number, edge_round in enumerate(rounds, 1)
        ]
        groups = [
            ("edge", edge, number, edge_round.counts_by_split)
            for edge, number, edge_round in edge_rounds
        ]
        for whose, counts_by_split in record.counts_by_split.items():
            groups.append(("cloud" if whose == GLOBAL else "personal", whose, 0, counts_by_split))
        missing = [*missing_participants(record)]
        return RoundInfo(
            number=record.number,
            finished_at=record.finished_at,
            seconds=round(record.seconds, 3),
            loss=training_loss(record),
            edges=record.edges.counted,
            clients=participants(record),
            absent={name: why for name, why, is_refused in missing if not is_refused},
            refused={name: why for name, why, is_refused in missing if is_refused},
            edge_rounds=[_edge_round(*edge_round) for edge_round in edge_rounds],
            evaluations=[
                self._metrics(counts, record, weights, edge, number, split)
                for weights, edge, number, counts_by_split in groups
                for split, counts in counts_by_split.items()
            ],
            received_bytes=record.received_bytes,
            accuracy=accuracy(record),
        )

    def _metrics(
        self,
        counts: EvalCounts,
        record: RoundRecord,
        weights: str,
        edge: str,
        edge_round: int,
        split: Split,
    ) -> Metrics:
        place = weights, edge or None, record.number, edge_round or None, split
        names = PER_CLASS[self.plan.has_masks]
        values: list[Any] = [*place, counts.clients, counts.images, counts.skipped]
        values += _finite(measure(counts, "loss")), measure(counts, "accuracy")
        values.append({name: per_class(counts, name) for name in names})
        means: dict[str, Any] = {name: measure(counts, name) for name in names}
        if weights == "personal":
            means["global_accuracy"] = record.global_accuracy.get(edge, {}).get(split)
        found = Metrics(*values, **means)
        if self._is_best(found, split, counts):
            self._best[found.weights, found.edge, found.split] = counts, found
        return found

    def _is_best(self, found: Metrics, split: Split, counts: EvalCounts) -> bool:
        """Whether this evaluation, from the record that was read last, is the best so far."""
        assert self.state
        kept = self.state.edge_best if found.weights == "edge" else self.state.best
        if best := kept.get(found.edge or GLOBAL, {}).get(split):
            return (best.round, best.edge_round) == (found.round, found.edge_round or 0)
        earlier = self._best.get((found.weights, found.edge, split))
        return not earlier or outranks(counts, earlier[0], self.plan.evaluation.best)


def _edge_round(edge: str, number: int, item: EdgeRound) -> EdgeRoundInfo:
    book = item.clients
    return EdgeRoundInfo(
        edge, number, book.counted, _finite(item.loss), book.absent, book.refused, item.skipped
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
