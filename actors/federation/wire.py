"""The messages between the tiers of a training, and between each tier and its children.

Each tier connects to the one above, so a guest needs no open port. Both pairs use one protocol: the
lower tier polls, gets a round task, fetches the weights that it names, and submits a result with
weights of its own.

A request's `node` is its sender. `actors/access/rules.py` enforces that for sites, and the receiver
checks that the participant belongs to that node.
"""

from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import field

from shoal.actors.replication.messages import BlobRef
from shoal.bus import FILES, Bulk, Done, Endpoints, Message, Record, Request
from shoal.vision.records import ModelSource, PreprocessConfig

from .formats.plan import SPLITS, ClientPlan, Split, TrainingPlan
from .formats.rounds import Checkpoint, CountsBySplit, EdgeRound, ModelDefinition

# On every node of a cluster.
EDGES = "edges"
CLIENTS = "clients"
WEIGHT_SERVER = f"{FILES}-of-weights"

Offset = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
# An upload's index in `RoundResult.uploads`.
UploadSlot = Annotated[int, msgspec.Meta(ge=0, le=len(SPLITS))]


def key_of(value: object) -> int:
    """Hash a value to a 62-bit key that is never 0."""
    return 1 + (int.from_bytes(sha256(msgspec.msgpack.encode(value)).digest()[:8]) >> 2)


class AssignRole(Message, frozen=True):
    """Sent every second to each node with a role. A new version tag means a new `RoleConfig`."""

    job: str
    version_tag: int


class RoleConfig(Message, frozen=True):
    version_tag: int
    # With only what the node's own edges and clients need. None if it has no part now.
    plan: Bulk | None
    # The nodes of its clients' edges, each with whether it is a guest.
    places: dict[str, tuple[Endpoints, bool]] = field(default_factory=dict)
    # False if the training has been paused or has ended.
    is_running: bool = True


class ReadRoleConfig(Request[RoleConfig], frozen=True):
    job: str
    node: str


class ParticipantId(Record, frozen=True, array_like=True):
    job: str
    edge: str
    client: str = ""

    @property
    def name(self) -> str:
        return self.client or self.edge


class RoundTask(Record, frozen=True):
    """Work for one participant.

    Equal tasks are the same task, so work survives a change of leader.
    """

    kind: Literal["survey", "train", "evaluate"]
    definition: ModelDefinition | None = None
    round: int = 0
    edge_round: int = 0
    # Training begins from the first. Each is evaluated.
    weights: tuple[BlobRef, ...] = ()
    backbone: BlobRef | None = None
    splits: tuple[Split, ...] = ()
    # For an edge that trains: its best weights so far.
    best: dict[Split, Checkpoint] = field(default_factory=dict)

    @property
    def files(self) -> tuple[BlobRef, ...]:
        best = (checkpoint.weights for checkpoint in self.best.values())
        return *self.weights, *filter(None, [self.backbone]), *best


class DatasetSummary(Record, frozen=True):
    """Describes the data of one or more clients that have the same classes and image size."""

    # By client: the images in each split.
    counts: dict[str, dict[Split, int]]
    classes: tuple[str, ...]
    # The classes have no names, and there may be more than these.
    is_numbered: bool = False
    # The height and width of the images, if they are in IDX files.
    size: tuple[int, int] | None = None


class RoundResult(Record, frozen=True, omit_defaults=True):
    # Why it has nothing. An edge that is `busy` or `deserted` may have something later.
    error: str | None = None
    cause: Literal["fault", "busy", "deserted"] = "fault"
    summaries: tuple[DatasetSummary, ...] = ()
    # The clients that a survey or an evaluation had to do without.
    absent: dict[str, str] = field(default_factory=dict)
    weights: BlobRef | None = None
    samples: int = 0
    loss: float = 0.0
    skipped: int = 0
    rounds: tuple[EdgeRound, ...] = ()
    # For each of the round task's weights.
    counts_by_split: tuple[CountsBySplit, ...] = ()
    # From an edge that has trained: its best weights so far.
    best: dict[Split, Checkpoint] = field(default_factory=dict)

    def uploads(self, task: RoundTask) -> list[BlobRef]:
        """The update, and then those of the best weights that the round server lacks."""
        if not self.weights:
            return []
        best = (one.weights for one in self.best.values() if one.weights not in task.files)
        return [*dict.fromkeys([self.weights, *best])]


class PollNow(Message, frozen=True):
    """Ask for a round task now."""

    participant: ParticipantId


class Instruction(Message, frozen=True):
    # The key of the round task that is wanted; 0 for none; None if the round server does not know
    # yet.
    key: int | None
    # The packed `RoundTask`. None if the poller has it already.
    task: Bulk | None = None
    # The node and folder for weights.
    spool: tuple[str, str] = ("", "")


class PollRoundTask(Request[Instruction], frozen=True):
    participant: ParticipantId
    node: str
    # The key of the round task that the poller is working on, or 0.
    key: int
    doing: str = ""


class SubmitUpdate(Request[Done], frozen=True):
    """Submit a task's result. It is refused if the weights should be sent again."""

    participant: ParticipantId
    node: str
    key: int
    result: Bulk


class WeightsChunk(Message, frozen=True):
    content: Bulk


class GetWeights(Request[WeightsChunk], frozen=True):
    participant: ParticipantId
    node: str
    blob: BlobRef
    offset: Offset


class PutWeights(Request[Done], frozen=True):
    participant: ParticipantId
    node: str
    blob: BlobRef
    offset: Offset
    content: Bulk
    slot: UploadSlot = 0


class WeightsFile(Message, frozen=True):
    path: bytes


class LocateWeights(Request[WeightsFile], frozen=True):
    """Ask the local round server where weights are, or go. It refuses any outside the task."""

    participant: ParticipantId
    node: str
    blob: BlobRef
    is_upload: bool
    slot: UploadSlot = 0


class Traffic(Message, frozen=True):
    size_bytes: int


class TakeTraffic(Request[Traffic], frozen=True):
    """Ask how many bytes were uploaded to a spool since the last such request."""

    folder: str


class CloseSpool(Message, frozen=True):
    """Tell the weight server to forget a spool, and to drop its unfinished uploads."""

    folder: str


class WeightsWritten(Message, frozen=True):
    blob: BlobRef


class AverageWeights(Request[WeightsWritten], frozen=True):
    """Ask an aggregator for a weighted mean. The files are in `folder`, named by their digests."""

    folder: bytes
    parts: tuple[tuple[BlobRef, float], ...]
    # It supplies the tensors that the parts lack.
    backbone: BlobRef | None = None
    # For the file's metadata.
    round: int | None = None
    # If given, only the tensors that it has are averaged.
    like: BlobRef | None = None


class WeightsCheck(Message, frozen=True):
    text: str | None


class CheckWeights(Request[WeightsCheck], frozen=True):
    """Ask an aggregator to accept an upload, and to check its shapes and values against `like`."""

    folder: bytes
    upload: bytes
    blob: BlobRef
    like: BlobRef


class InitialModel(Message, frozen=True):
    blob: BlobRef | None
    preprocess_config: PreprocessConfig


class TryModel(Request[InitialModel], frozen=True):
    """Ask a model initializer to try training a model, and to write its start weights."""

    folder: bytes
    source: ModelSource
    is_pretrained: bool


class MakeFirstWeights(Request[InitialModel], frozen=True):
    """Ask a model initializer for the weights of round 0. With no classes, they have no head."""

    folder: bytes
    plan: Bulk
    definition: Bulk


class StoreFirstWeights(Request[InitialModel], frozen=True):
    """Ask another node's cloud actor to make the first weights, and to put them in the store."""

    job: str
    plan: Bulk
    definition: Bulk


class TrainerSettings(Message, frozen=True):
    threads: int
    # Its index among its node's trainers. It uses the GPU of that index, modulo the GPU count.
    number: int


class TrainerOrder(Record, frozen=True):
    participant: ParticipantId
    plan: TrainingPlan
    client: ClientPlan
    task: RoundTask
    folder: bytes
    # The file to which the trainer writes its update.
    path: bytes
    # At a site, the only folders that it may read.
    allowed_data: tuple[bytes, ...] | None = None


class RoundTaskDone(Message, frozen=True):
    result: Bulk


class RunRoundTask(Request[RoundTaskDone], frozen=True):
    """Ask a trainer to run a task. It runs one at a time, and their numbers rise."""

    number: int
    order: Bulk


class CancelRoundTask(Request[Done], frozen=True):
    """Cancel a trainer's task. The reply comes once the trainer is idle."""

    number: int
