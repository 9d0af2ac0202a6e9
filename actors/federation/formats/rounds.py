"""The stored record of each cloud round.

Round 0 is the start, before any training. Each record has all that the next round needs.
"""

from collections.abc import Mapping
from operator import add
from typing import Literal

from msgspec import field

from shoal.actors.replication.messages import BlobRef
from shoal.bus import Record
from shoal.vision.records import ModelSource, PreprocessConfig

from .plan import Split, StoredRecord

# Where an edge's name would be, for the global weights.
GLOBAL = ""


class EvalCohort(Record, frozen=True, array_like=True):
    """The clients that an evaluation could draw from."""

    size: int = 0
    # Their own keys, combined in any order.
    key: int = 0

    def __add__(self, other: "EvalCohort") -> "EvalCohort":
        return EvalCohort(self.size + other.size, self.key ^ other.key)


class EvalCounts(Record, frozen=True, array_like=True, rename={"cohort": "panel"}):
    """The counts from one evaluation: of images, or for masks of pixels. They can be added up."""

    clients: int
    images: int
    skipped: int
    # Each image's, added up.
    loss: float
    # For each class.
    hits: tuple[int, ...]
    predicted: tuple[int, ...]
    actual: tuple[int, ...]
    cohort: EvalCohort = EvalCohort()
    # Each client's right answers; None for one that was present, but was not drawn to evaluate.
    hits_by_client: dict[str, int | None] = field(default_factory=dict)

    def __add__(self, other: "EvalCounts") -> "EvalCounts":
        return EvalCounts(
            self.clients + other.clients,
            self.images + other.images,
            self.skipped + other.skipped,
            self.loss + other.loss,
            tuple(map(add, self.hits, other.hits)),
            tuple(map(add, self.predicted, other.predicted)),
            tuple(map(add, self.actual, other.actual)),
            self.cohort + other.cohort,
            self.hits_by_client | other.hits_by_client,
        )


CountsBySplit = dict[Split, EvalCounts]


class Participation(Record, frozen=True, omit_defaults=True):
    """Who took part in a round: an edge's clients, or the cloud's edges."""

    # With their samples.
    counted: dict[str, int] = field(default_factory=dict)
    # With the reasons.
    absent: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


class EdgeRound(Record, frozen=True, omit_defaults=True, rename={"counts_by_split": "tallies"}):
    clients: Participation
    loss: float | None = None
    # By client: the training images that it could not read.
    skipped: dict[str, int] = field(default_factory=dict)
    counts_by_split: CountsBySplit = field(default_factory=dict)


class ModelDefinition(Record, frozen=True):
    """The network and its classes, as agreed from the clients' data."""

    source: ModelSource
    classes: tuple[str, ...]


class BestScore(Record, frozen=True, rename={"cohort": "panel"}):
    """How the best weights did when they were last evaluated. See `best_weights.py`."""

    score: float
    cohort: EvalCohort
    # Evaluations since that have not beaten them.
    waited: int = 0
    # Stored by Shoal 0.1.0, and not used.
    has_strayed: bool = False
    # Identifies the clients and images that `score` is from.
    sample_key: int = 0
    # As in `EvalCounts`, for every client that has been present when these weights were evaluated.
    hits_by_client: dict[str, int | None] = field(default_factory=dict)


class Checkpoint(Record, frozen=True, rename={"best_score": "contest"}):
    round: int
    weights: BlobRef
    best_score: BestScore | None = None
    # For an edge's averaged weights.
    edge_round: int = 0


class TrainingState(
    Record,
    frozen=True,
    rename={"definition": "form", "preprocess_config": "recipe", "best_score": "contest"},
):
    definition: ModelDefinition
    preprocess_config: PreprocessConfig
    # By edge, for the personal models, and under `GLOBAL`. A frozen backbone is left out.
    latest: dict[str, Checkpoint]
    best: dict[str, dict[Split, Checkpoint]] = field(default_factory=dict)
    # Stored by Shoal 0.1.0 for early stopping, without its weights, and not used.
    best_score: BestScore | None = None
    ending: Literal["", "all rounds", "early stopping"] = ""
    # The global weights that a round must beat, or else count towards early stopping.
    stop_reference: Checkpoint | None = None
    # With a head for each edge: its classes, and what `stop_reference` is for its own model.
    edge_classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    edge_stop_references: dict[str, Checkpoint] = field(default_factory=dict)
    # The averages of each edge's clients: the best on each split, and those of the final round.
    edge_best: dict[str, dict[Split, Checkpoint]] = field(default_factory=dict)
    edge_last: dict[str, Checkpoint] = field(default_factory=dict)
    # Whether the user stops the training by the test split, or Shoal 0.1.0 began the training.
    may_choose_on_test: bool = True
    # Whether the latest evaluation on that split lacked clients of the best round. The last
    # weights may then have forgotten those clients' classes.
    lacks_test_clients: bool = False

    def definition_for(self, edge: str) -> ModelDefinition:
        if edge not in self.edge_classes:
            return self.definition
        return ModelDefinition(self.definition.source, self.edge_classes[edge])

    def edge_checkpoints(self, edge: str) -> list[Checkpoint]:
        """The edge's averaged weights that must stay in the store."""
        return [*self.edge_best.get(edge, {}).values(), *filter(None, [self.edge_last.get(edge)])]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The global and personal weights that must stay in the store."""
        found = [*self.latest.values(), *self.edge_stop_references.values()]
        found += (best for by_split in self.best.values() for best in by_split.values())
        return [*found, self.stop_reference] if self.stop_reference else found

    def winner(self, model: str = GLOBAL) -> tuple[Split | None, Checkpoint]:
        """The weights of that model to be registered, and the split that chose them."""
        return self.choose(self.best.get(model, {})) or (None, self.latest[model])

    def choose(self, best: Mapping[Split, Checkpoint]) -> tuple[Split, Checkpoint] | None:
        """Choose among the best weights on each split, or return None for the last weights.

        A choice on the test split makes its score overstate the accuracy, so it needs a reason.
        """
        found = best_of(best)
        has_reason = self.may_choose_on_test or self.lacks_test_clients
        return None if found and found[0] == "test" and not has_reason else found


def best_of(best: Mapping[Split, Checkpoint]) -> tuple[Split, Checkpoint] | None:
    """Return the best weights on the split that is most suited to comparing rounds."""
    order: tuple[Split, ...] = "validation", "test", "train"
    return next(((split, best[split]) for split in order if split in best), None)


class EdgeProgress(StoredRecord, frozen=True):
    """How far an edge has come in a cloud round. It is kept on the edge's own disk."""

    job: str
    # The key of the cloud's round task.
    task_key: int
    weights: BlobRef
    best: dict[Split, Checkpoint]
    rounds: tuple[EdgeRound, ...] = ()
    # By client: the samples of those that were counted, and the errors of those that failed.
    samples: dict[str, int] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    # The weights that an edge round must beat, or else count towards early stopping.
    stop_reference: Checkpoint | None = None
    has_stopped: bool = False

    @property
    def files(self) -> set[BlobRef]:
        kept = [*self.best.values(), *filter(None, [self.stop_reference])]
        return {self.weights, *(checkpoint.weights for checkpoint in kept)}


class RoundRecord(
    StoredRecord, frozen=True, rename={"state": "standing", "counts_by_split": "tallies"}
):
    number: int
    finished_at: float
    seconds: float
    state: TrainingState
    edges: Participation
    edge_rounds: dict[str, tuple[EdgeRound, ...]] = field(default_factory=dict)
    # Keyed as `TrainingState.latest` is.
    counts_by_split: dict[str, CountsBySplit] = field(default_factory=dict)
    # Weights, metrics and heartbeats from the edges, before encryption.
    received_bytes: int = 0
    # Only in round 0: the number of images in each split, over all clients.
    images: dict[Split, int] = field(default_factory=dict)
    # For each edge with a personal model: the accuracy of the global weights on its images.
    global_accuracy: dict[str, dict[Split, float]] = field(default_factory=dict)
