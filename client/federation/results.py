"""What trainings give back. Later releases may add fields, so read them by name."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shoal.client.jobs.results import JobInfo


@dataclass(frozen=True)
class Metrics:
    weights: Literal["cloud", "edge", "personal"]
    # Whose weights and data these are. The cloud's are evaluated on every edge's.
    edge: str | None
    round: int
    edge_round: int | None
    split: str
    clients: int
    images: int
    skipped: int
    # None if it is not finite.
    loss: float | None
    # For masks, of pixels.
    accuracy: float
    # By metric, in the order of the classes. None is for one that neither occurs nor is predicted.
    per_class: dict[str, list[float | None]]
    # Means over the classes that are not None: the first three for classification, the rest for
    # masks.
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    iou: float | None = None
    dice: float | None = None
    # For a personal model: the accuracy of that round's global weights on the same edge's images.
    global_accuracy: float | None = None


@dataclass(frozen=True)
class EdgeRoundInfo:
    edge: str
    number: int
    # Those that were averaged, with their samples.
    clients: dict[str, int]
    loss: float | None
    # With the reasons.
    absent: dict[str, str]
    refused: dict[str, str]
    # By client: the training images that it could not read.
    skipped: dict[str, int]


@dataclass(frozen=True)
class RoundInfo:
    number: int
    finished_at: float  # as `time.time()` gives it
    seconds: float
    # The mean training loss.
    loss: float | None
    # Those that were averaged, with their samples.
    edges: dict[str, int]
    # Clients are written EDGE/CLIENT. The absent and refused, edges too, come with the reasons.
    clients: list[str]
    absent: dict[str, str]
    refused: dict[str, str]
    edge_rounds: list[EdgeRoundInfo]
    evaluations: list[Metrics]
    # What the edges sent to the cloud.
    received_bytes: int
    # On validation, or else test, or else train. With a head for each edge, of all edges' models.
    accuracy: float | None = None


@dataclass(frozen=True)
class TrainingInfo(JobInfo):
    # As the file names it.
    network: str = ""
    task: str = ""
    algorithm: str = ""
    classes: list[str] = field(default_factory=list)
    # By split, at the clients that were there from the start.
    images: dict[str, int] = field(default_factory=dict)
    # While it runs: what the cloud is doing.
    doing: str | None = None
    # Each with what it is doing, if anything.
    edges: dict[str, str | None] = field(default_factory=dict)
    rounds: list[RoundInfo] = field(default_factory=list)
    # For each split, of the cloud's weights and of each edge's.
    best: list[Metrics] = field(default_factory=list)
    # "all rounds" or "early stopping".
    ended_by: str | None = None
    # The round whose weights are, or would now be, the model; and the split that chose them.
    model_round: int | None = None
    model_split: str | None = None
    # Its name in the store.
    checkpoint: str = ""
    # With a head for each edge, `classes` is empty, and each edge has its own.
    edge_classes: dict[str, list[str]] = field(default_factory=dict)
    # For each edge with a model of its own, the name under which that is added.
    edge_models: dict[str, str] = field(default_factory=dict)

    def classes_of(self, edge: str | None) -> list[str]:
        """The classes of the `per_class` metrics of that edge, or with None of the cloud."""
        return self.edge_classes.get(edge or "", self.classes)


@dataclass(frozen=True)
class TrainingCurves:
    """The loss and accuracy of a training's last 60 rounds."""

    job: str
    name: str
    losses: list[float | None]
    accuracies: list[float | None]
    # In the last round: how many took part, and a few that did not.
    clients: int
    missing: list[str]


@dataclass(frozen=True)
class Exported:
    job: str
    folder: Path
    rounds: int
    # Within the folder.
    files: list[str]


@dataclass(frozen=True)
class ClientShare:
    folder: Path
    # By split.
    images: dict[str, int]
    # Its training images, by class. Empty for masks.
    classes: dict[str, int]
