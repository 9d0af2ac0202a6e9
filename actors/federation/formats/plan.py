"""A training's plan, as it is stored. Most of it comes unchanged from the user's TOML file."""

import math
import re
import unicodedata
from typing import Annotated, Literal, Self, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from shoal.actors.replication.messages import BlobRef
from shoal.bus import Record, Refused
from shoal.bus.atomic_files import UnreadableFormat, require_format
from shoal.vision.records import ModelSource

# Version 1 lacks only fields that have defaults.
FORMAT = 2
MAX_ROUNDS = 10_000
MAX_EDGES = 100
MAX_CLIENTS = 1000
MAX_CLASSES = 20_000
MAX_MASK_CLASSES = 255
MAX_MODEL_NAME_CHARS = 64

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Metric = Literal["loss", "accuracy", "precision", "recall", "f1", "iou", "dice"]
Algorithm = Literal["fedavg", "fedprox", "personal"]
Device = Literal["auto", "cpu", "cuda"]

Share = Annotated[float, Meta(gt=0, le=1)]
Mix = Annotated[float, Meta(ge=0, le=1)]
Rounds = Annotated[int, Meta(ge=1, le=MAX_ROUNDS)]
Passes = Annotated[int, Meta(ge=1, le=1000)]
# 0 is never.
Interval = Annotated[int, Meta(ge=0, le=10**7)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Alpha = Annotated[float, Meta(ge=0.01, le=1e6)]
Seed = Annotated[int, Meta(ge=0, lt=1 << 32)]


class StoredRecord(Record, frozen=True, kw_only=True):
    format: int = FORMAT

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        try:
            require_format(
                msgspec.msgpack.decode(content, type=StoredRecord).format, FORMAT, "the job"
            )
        except UnreadableFormat as error:  # which would stop the whole node
            raise Refused(str(error)) from error
        return msgspec.msgpack.decode(content, type=cls)


class Hyperparameters(Record, frozen=True):
    seed: Seed = 0
    rounds: Rounds = 10
    edge_rounds: Passes = 1
    local_epochs: Passes = 1
    fraction: Share = 1.0
    algorithm: Algorithm = "fedavg"
    mu: Amount = 0.01
    count_unselected: bool = False
    checkpoint_every: Interval = 1
    quorum: Share = 0.5
    # How many of the latest checkpoints are kept. The best round's is kept besides.
    keep_checkpoints: Rounds = 3
    device: Device = "auto"


class Timeouts(Record, frozen=True):
    edge_round_s: float
    cloud_round_s: float
    no_clients_s: float


class Optimiser(Record, frozen=True):
    name: Literal["sgd", "adam", "adamw"] = "sgd"
    # By default, what suits the optimiser.
    learning_rate: Amount | None = None
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    weight_decay: Amount = 0.0
    batch_size: Annotated[int, Meta(ge=2, le=65_536)] = 64
    schedule: Literal["constant", "step", "cosine"] = "constant"
    step_rounds: Rounds = 1
    gamma: Share = 0.9


class Intervals(Record, frozen=True):
    train: Interval = 0
    validation: Interval = 0
    test: Interval = 0

    def due(self, round: int, is_last: bool = False) -> tuple[Split, ...]:
        every = ((split, getattr(self, split)) for split in SPLITS)
        return tuple(split for split, n in every if n and (is_last or round % n == 0))


class Evaluation(Record, frozen=True):
    fraction: Share = 1.0
    cloud: Intervals = Intervals(validation=1, test=1)
    edge: Intervals = Intervals()
    # The metrics whose product chooses the best weights.
    best: tuple[Metric, ...] = ("accuracy",)


class StopRule(Record, frozen=True):
    split: Split = "validation"
    metric: Metric = "loss"
    patience: Rounds = 3
    min_change: Amount = 0.0


class Partition(Record, frozen=True):
    """One client's part of a data set that several clients share."""

    index: int
    count: int
    alpha: float | None


class ClientPlan(Record, frozen=True):
    node: str
    data: str
    portion: Partition | None = None


class EdgeSettings(Record, frozen=True):
    """What replaces the training's own settings at an edge that sets any."""

    hyperparameters: Hyperparameters
    evaluation: Evaluation
    stop_rule: StopRule | None
    classes: tuple[str, ...]


class EdgePlan(Record, frozen=True):
    node: str
    # In the order in which their updates are added up.
    clients: dict[str, ClientPlan]
    max_load: float | None = None
    # The share of its own weights in its personal model, if it has one.
    mix: float | None = None
    settings: EdgeSettings | None = None
    # For its own model, if the user chose one.
    model_name: str | None = None


class DataConfig(Record, frozen=True):
    classes: tuple[str, ...] = ()
    # The share of the training images that is held out, at a client with no such split.
    validation: float = 0.0
    # The value of the pixels in a mask that have no class.
    ignore: int | None = None
    augment: bool = False
    # Whether augmentation mirrors images.
    flip: bool = True


class TrainingPlan(StoredRecord, frozen=True, rename={"hyperparameters": "terms"}):
    given_as: str
    source: ModelSource
    # Weights to begin from, which may lack the head.
    start: BlobRef | None
    is_frozen: bool
    hyperparameters: Hyperparameters
    timeouts: Timeouts
    optimiser: Optimiser
    data: DataConfig
    evaluation: Evaluation
    stop_rules: dict[Literal["cloud", "edge"], StopRule]
    edges: dict[str, EdgePlan]
    # If so, the global weights are only a backbone, and each edge has its own classes.
    has_head_per_edge: bool = False

    def for_edge(self, name: str) -> Self:
        """The plan with that edge's own settings in place of the training's."""
        if not (own := self.edges[name].settings):
            return self
        rules = {tier: rule for tier, rule in self.stop_rules.items() if tier != "edge"}
        return replace(
            self,
            hyperparameters=own.hyperparameters,
            evaluation=own.evaluation,
            stop_rules=rules | ({"edge": own.stop_rule} if own.stop_rule else {}),
            data=replace(self.data, classes=own.classes),
        )

    def has_own_model(self, edge: str) -> bool:
        return self.has_head_per_edge or self.edges[edge].mix is not None

    def model_names(self, job_name: str) -> dict[str, str]:
        """Map each edge that trains a model of its own to that model's name on the cluster."""
        names = {}
        for number, (edge, own) in enumerate(self.edges.items(), 1):
            if self.has_own_model(edge):
                plain = unicodedata.normalize("NFKD", edge).encode("ascii", "ignore").decode()
                suffix = "-" + (re.sub(r"[^\w.]+", "-", plain).strip("-")[:40] or f"edge{number}")
                prefix = job_name[: MAX_MODEL_NAME_CHARS - len(suffix)]
                names[edge] = own.model_name or prefix + suffix
        return names

    @property
    def has_masks(self) -> bool:
        return self.source.library == "segmenter"

    @property
    def backbone(self) -> BlobRef | None:
        """The weights that are frozen, and so are left out of every update."""
        return self.start if self.is_frozen else None

    def learning_rate(self, round: int, edge_round: int) -> float:
        optimiser, rate = self.optimiser, self.optimiser.learning_rate
        if rate is None:
            rate = 0.01 if optimiser.name == "sgd" else 0.001
        if optimiser.schedule == "step":
            return rate * optimiser.gamma ** ((round - 1) // optimiser.step_rounds)
        if optimiser.schedule == "cosine":
            progress = (
                round - 1 + (edge_round - 1) / self.hyperparameters.edge_rounds
            ) / self.hyperparameters.rounds
            return rate * (1 + math.cos(math.pi * progress)) / 2
        return rate
