"""What the client gives back. Later releases may add fields, so read them by name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shoal.vision.kinds.base import Detection, OutputColumn, Prediction, as_json_value


@dataclass(frozen=True, slots=True)
class Row:
    """The result for one input. Which fields are set depends on the model's kind."""

    index: int
    # As `os.fsdecode` gives it, so it can be opened even if it is not UTF-8. It is None for an
    # image that was given in memory.
    path: str | None
    status: Literal["ok", "error"]
    error: str | None
    label: str | None = None
    class_index: int | None = None
    score: float | None = None
    top: list[Prediction] | None = None
    embedding: list[float] | None = None
    # For a model that makes pictures: the picture's path or store:// name, and its size.
    output: str | None = None
    width: int | None = None
    height: int | None = None
    # The depth that was taken from the values of a 16- or 32-bit image, if it is under 16 bits.
    assumed_bits: int | None = None
    # By name: the columns from `--keep`, and those of the model's kind that are no attributes.
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    # For a detector: what it found, best first. `width` and `height` are then the image's.
    detections: list[Detection] | None = None
    # For a function: what it returned.
    value: Any = field(default=None, hash=False)
    # For a frame of a video: its number among all the frames, and when it is shown.
    frame: int | None = None
    time_s: float | None = None
    # Whether int8 found it a close call, so that it was computed in the default precision.
    is_recomputed: bool = field(default=False, compare=False)

    @property
    def place(self) -> str:
        """Names the input in a message: its path, with a frame's time; or else its index."""
        name = self.path or f"input {self.index:,}"
        return name if self.time_s is None else f"{name} at {self.time_s:g} s"

    def as_dict(self, with_embedding: bool = False, with_picture: bool = False) -> dict[str, Any]:
        """Return the row as a JSON file holds it."""
        columns = ["label", "class_index", "score", "top", *self.extra]
        if with_picture or self.output:
            columns += "output", "width", "height"
        if self.detections is not None:
            columns += "width", "height", "detections"
        if self.value is not None:
            columns.append("value")
        if self.frame is not None:
            columns += "frame", "time_s"
        return self.select([*columns, "embedding"] if with_embedding else columns)

    def select(self, columns: Iterable[str]) -> dict[str, Any]:
        """Return `index`, `path`, `status`, `error` and these columns, as plain JSON values."""
        record: dict[str, Any] = {
            "index": self.index,
            "path": self.path,
            "status": self.status,
            "error": self.error,
        }
        for name in columns:
            value = self.extra[name] if name in self.extra else getattr(self, name, None)
            record[name] = as_json_value(value)
        return record


Stage = Literal[
    "listing",
    "uploading",
    "preparing",
    "running",
    "writing",
    "comparing",
    "reading",
    "matching",
    "confirming",
]


@dataclass(frozen=True)
class Progress:
    """How far a long operation has got."""

    stage: Stage
    total: int
    done: int = 0
    failed: int = 0
    rate: float = 0.0  # images a second
    eta_s: float | None = None


@dataclass(frozen=True)
class Calibration:
    """How int8 was calibrated, and how well it agreed with the default precision."""

    images: int
    # Other images of the job, and the share of them on which the default gave the same label.
    tested: int
    agreement: float | None
    # For a classifier: the share of the sample that was recomputed, and the mean and the largest
    # change of the top score in the rest.
    recomputed_share: float | None = None
    mean_score_error: float | None = None
    max_score_error: float | None = None
    # For embeddings: their mean cosine to the default's.
    cosine: float | None = None
    # How many times faster than the default it was on the sample.
    speedup: float | None = None


@dataclass(frozen=True)
class RunResult:
    """The summary of a run."""

    total: int
    done: int  # failed rows included
    failed: int
    resumed: int
    seconds: float
    rate: float  # images computed by this run, over `seconds`
    engine: str
    precision: str
    device: str
    workers: int
    calibration: Calibration | None
    skipped: dict[str, int]  # by reason, or by the extension of files that are not images
    commonest_labels: list[tuple[str, int]]
    first_errors: list[Row]
    output: Path | None
    rows: list[Row] | None  # only without an output
    # The folder of an image-to-image model's pictures.
    pictures: Path | None = None
    # By depth: how many 16- and 32-bit images were taken to have fewer bits.
    assumed_bits: dict[int, int] = field(default_factory=dict)
    kind: str = "classify"
    # The fields that rows of this kind have after `error`.
    columns: list[str] = field(default_factory=list)
    # The commit of a Hugging Face repository, or the digest of a function's code.
    revision: str | None = None
    # For a detector: the number of boxes in all rows. `commonest_labels` then counts boxes.
    detections: int | None = None
    # The inputs that had no row to reuse: new ones, those whose file, model or options have
    # changed, and those that had failed. With `resumed`, they add up to `total`.
    new: int = 0
    changed: int = 0
    retried: int = 0
    # How many of those were not computed, because they are identical to another input.
    duplicates: int = 0
    # The inputs of the earlier run that are inputs no longer.
    dropped: int = 0
    # With int8: the rows that were close calls, and were computed in the default precision.
    recomputed: int = 0
    _columns: tuple[OutputColumn, ...] = field(default=(), repr=False, compare=False)
    _record: bytes = field(default=b"", repr=False, compare=False)

    def to_arrow(self) -> Any:
        """Return the rows as a `pyarrow.Table`. If they went to a file, it is read."""
        from shoal.client.outputs.arrow_tables import table_of_file, table_of_rows

        if self.output is not None:
            return table_of_file(self.output, self._columns)
        return table_of_rows(self.rows or [], self._columns)

    def to_pandas(self) -> Any:
        """Return the rows as a `pandas.DataFrame`, which needs pandas to be installed."""
        from shoal.client.outputs.arrow_tables import data_frame_of

        return data_frame_of(self.to_arrow())


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input."""

    # Sizes are (height, width). The picture is scaled to `resize`, then `size` is cut from it.
    size: tuple[int, int]
    resize: tuple[int, int]
    fit: str
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    exact: bool


@dataclass(frozen=True)
class Disagreement:
    """An image for which Shoal and plain PyTorch chose different labels."""

    path: str
    ours: Prediction
    pytorch: Prediction


@dataclass(frozen=True)
class ModelCheck:
    """The comparison of Shoal with the model's own library on some images."""

    model: str
    engine: str
    reason: str
    precision: str
    device: str
    classes: int
    preprocessing: Preprocessing
    total: int
    failed: int
    # The shares that agree: of all, and of the clear cases. Those are the images whose two best
    # scores in PyTorch are over 0.1 apart, or the boxes that score over 0.7.
    agreement: float | None
    clear_agreement: float | None
    max_score_difference: float | None
    disagreements: list[Disagreement]
    # Images a second, start-up left out of both.
    rate: float
    pytorch_rate: float
    first_errors: list[Row]
    kind: str = "classify"
    # What the results were compared with, which `pytorch_rate` is the rate of.
    reference: str = "plain PyTorch"
    # What `agreement` is a share of: "labels", "embeddings", "boxes", "pixels" or "values".
    compared: str = "labels"
    # The least cosine between an image's two embeddings.
    min_cosine: float | None = None
    # The paths of the images on which the two do not agree in full.
    differing: list[str] = field(default_factory=list)
