"""What `search`, `duplicates` and `evaluate` give back. Later releases may add fields."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Match:
    """A row that is near a query."""

    path: str | None
    # The cosine of its embedding to the query's.
    score: float
    index: int
    # For a frame of a video.
    frame: int | None = None
    time_s: float | None = None


@dataclass(frozen=True)
class DuplicateGroup:
    """Rows that are copies of one image, in input order."""

    paths: list[str | None]
    indexes: list[int]
    # For each row that is a frame of a video, when it is shown.
    times_s: list[float | None]


@dataclass(frozen=True)
class Accuracy:
    """How well results agree with the true classes or boxes."""

    # The rows that were judged.
    count: int
    # The share of them whose label is the true class, and whose `top` has it. None for boxes.
    accuracy: float | None
    top_k_accuracy: float | None
    # By class: `precision`, `recall`, `f1` and `support`; for boxes `ap`, `ap_50` and `support`.
    per_class: dict[str, dict[str, float]]
    # By true class, then by predicted class: the number of rows. Zeros are left out.
    confusion: dict[str, dict[str, int]] | None
    # The rows that were not judged: error rows, and those for which no truth is known.
    failed: int = 0
    without_truth: int = 0
    # The most classes that a row's `top` has.
    top_k: int | None = None
    # The means of `precision`, `recall` and `f1` over `per_class`.
    macro: dict[str, float] | None = None
    # The true classes that are none of the model's. They count as missed.
    unknown_classes: list[str] = field(default_factory=list)
    # For boxes: COCO's mean average precision, and all twelve of its figures by name.
    map: float | None = None
    coco: dict[str, float | None] | None = None
