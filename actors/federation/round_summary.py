"""A round's record, cut down to the figures that the log keeps for `shoal top`."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice

from shoal.actors.replication.messages import BlobRef

from .formats.plan import Split
from .formats.rounds import GLOBAL, Checkpoint, RoundRecord, best_of
from .messages import RoundCommitted

SHOWN_MISSING = 5


def training_loss(record: RoundRecord) -> float | None:
    """The mean training loss over the round's edge rounds, weighted by samples."""
    rounds = (edge_round for rounds in record.edge_rounds.values() for edge_round in rounds)
    parts = [
        (edge_round.loss, sum(edge_round.clients.counted.values()))
        for edge_round in rounds
        if edge_round.loss is not None
    ]
    loss = sum(loss * n for loss, n in parts) / sum(n for _, n in parts) if parts else math.nan
    return loss if math.isfinite(loss) else None


def participants(record: RoundRecord) -> list[str]:
    edges = ((e, rounds) for e, rounds in record.edge_rounds.items() if e in record.edges.counted)
    return [
        *{
            f"{e}/{n}": 0
            for e, rounds in edges
            for edge_round in rounds
            for n in edge_round.clients.counted
        }
    ]


def missing_participants(record: RoundRecord) -> Iterator[tuple[str, str, bool]]:
    """Edges and clients, each with the reason and whether an update was refused."""
    participations = [("", record.edges)]
    participations += (
        (f"{e}/", edge_round.clients)
        for e, rounds in record.edge_rounds.items()
        for edge_round in rounds
    )
    for prefix, participation in participations:
        yield from ((prefix + name, why, False) for name, why in participation.absent.items())
        yield from ((prefix + name, why, True) for name, why in participation.refused.items())


def accuracy(record: RoundRecord) -> float | None:
    """The global model's accuracy, or with a head for each edge that of all the edges' models."""
    state = record.state
    found = (
        record.counts_by_split.get(model, {}).get(_compared_split(state.best.get(model, {})))
        for model in state.edge_classes.keys() & state.latest.keys() or [GLOBAL]
    )
    counts = [*filter(None, found)]
    total = sum(sum(one.actual) for one in counts)
    return sum(sum(one.hits) for one in counts) / (total or 1) if counts else None


def _compared_split(best: Mapping[Split, Checkpoint]) -> Split:
    found = best_of(best)
    return found[0] if found else "test"


def summarise_round(job: str, record: RoundRecord, blob: BlobRef) -> RoundCommitted:
    return RoundCommitted(
        job,
        record.number,
        blob,
        record.seconds,
        training_loss(record),
        accuracy(record),
        len(participants(record)),
        tuple(
            islice(dict.fromkeys(name for name, *_ in missing_participants(record)), SHOWN_MISSING)
        ),
    )
