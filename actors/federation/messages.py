"""Trainings, as the coordinator and users' clients see them.

To the coordinator a training is an opaque plan and a count of rounds, each with a record in the
store. `wire.py` has what the tiers say to each other.
"""

from shoal.actors.replication.messages import BlobRef
from shoal.bus import Done, Message, Record, Request

# This actor runs on every node but a guest, and runs trainings only on the leader.
CLOUD = "cloud"

MAX_PLAN_BYTES = 512 << 10


class PlanSet(Message, frozen=True):
    """The log entry that sets a training's plan."""

    job: str
    # From 1. A later plan only has more edges.
    revision: int
    plan: bytes
    rounds: int


class RoundCommitted(Message, frozen=True):
    """The log entry that commits a round, with a few figures. The first for each number wins."""

    job: str
    number: int
    record: BlobRef
    seconds: float = 0.0
    loss: float | None = None
    accuracy: float | None = None
    clients: int = 0
    # A few of the edges and clients that were absent or refused.
    missing: tuple[str, ...] = ()


class TrainingFinished(Message, frozen=True):
    """The log entry that ends a training, once its model has been registered."""

    job: str


class RecordTraining(Request[Done], frozen=True):
    plan: PlanSet | None = None
    round: RoundCommitted | None = None
    finish: TrainingFinished | None = None


class TrainingLog(Message, frozen=True):
    plan: PlanSet | None
    rounds: tuple[RoundCommitted, ...]


class ReadTraining(Request[TrainingLog], frozen=True):
    """Read one page of a training's rounds. A negative `start` counts from the end."""

    job: str
    start: int
    with_plan: bool = False


class RunningTraining(Record, frozen=True):
    job: str
    name: str
    attempt: int
    revision: int


class Trainings(Message, frozen=True):
    leader_term: int
    running: tuple[RunningTraining, ...]


class ListTrainings(Request[Trainings], frozen=True):
    pass


class TrainingWaits(Message, frozen=True):
    job: str
    on: str | None


class TrainingProgress(Message, frozen=True):
    doing: str | None
    # By edge: what it is doing.
    edges: dict[str, str]


class WatchTraining(Request[TrainingProgress], frozen=True):
    job: str
