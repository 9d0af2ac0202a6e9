"""The records that describe a model, from what the user asks for to what a worker loads.

They are stored in jobs, in added models and in the cache, so their fields keep their stored names.
"""

import os
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from shoal.bus import Bulk, Message, Record

# The file, among a converted model's, with the outputs that an engine is checked against.
PARITY_FILE = "parity.msgpack"
# The file with the embeddings of a zero-shot model's classes.
CLASS_VECTORS_FILE = "class-vectors.msgpack"
# The files of the classifier that `--then` names lie beside the detector's, with this prefix.
THEN_PREFIX = "then-"
# Likewise beside an int8 model's: those of the same model in its default precision.
DEFAULT_PREFIX = "default-"
# The file that says how far int8 moves the embeddings of a model with a text tower.
EMBEDDING_ERRORS_FILE = "embedding-errors.msgpack"
BUILT_IN = "small-cnn"
# Above the 201 million of a phone's "200 MP" photo.
DEFAULT_MAX_PIXELS = 250_000_000
DEFAULT_IMAGE_TIMEOUT_S = 30.0

# A function's is "none", since it does its own arithmetic.
Precision = Literal["fp32", "bf16", "fp16", "int8", "none"]
Device = Literal["cpu", "cuda"]
Fit = Literal["center", "squash", "border", "aspect", "whole"]
Activation = Literal["softmax", "sigmoid", "raw"]
# What a model is for. A "zero-shot" model has an image tower and a text tower.
ModelTask = Literal["classify", "embed", "zero-shot", "detect", "segment", "image", "function"]
# What each row of a detector's output holds; `detections.py` describes them.
BoxLayout = Literal["softmax", "sigmoid", "anchor-free", "objectness", "corners", "batch-corners"]


class DecodeConfig(Record, frozen=True):
    """How files are decoded into pixels."""

    # Whether to take no shortcut in decoding and resizing.
    exact: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS
    # The depth of 16- and 32-bit images that declare none. None takes it from each one's values.
    bits: int | None = None


class PreprocessConfig(Record, frozen=True):
    """How an image becomes a model's input. Sizes are (height, width)."""

    size: tuple[int, int]
    # The image is scaled to cover this box ("center"), to equal it ("squash") or to lie within it
    # ("border"). Then `size` is cut from its middle.
    # Two fits give inputs of many sizes, and their `resize` is (shorter side, longest side):
    # "aspect" scales the image to that, and "whole" leaves the scaling to the model.
    resize: tuple[int, int]
    fit: Fit
    interpolation: str
    # One for each channel, on a scale of 0 to 1.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # The library whose rounding is followed, in resizing and in cropping.
    convention: Literal["pillow", "transformers", "opencv"] = "pillow"
    # Above 1, an "aspect" input's sides are rounded down to a multiple of this, and a "border"
    # input is padded only up to the next multiple.
    multiple: int = 1
    # The grey of the border. None stands for the mean colour.
    border_level: int | None = None

    @property
    def needed_px(self) -> int:
        """The shorter side from which an image need not be enlarged."""
        return self.resize[0] if self.fit in ("aspect", "whole") else max(self.resize)

    @property
    def has_free_size(self) -> bool:
        return self.fit in ("aspect", "whole") or (self.fit == "border" and self.multiple > 1)


# For what is prepared but takes no pixels of a set size: a function, and the classes' embeddings.
NO_PREPROCESSING = PreprocessConfig((0, 0), (0, 0), "whole", "", (), ())


class DetectorConfig(Record, frozen=True):
    """How to read a detector's output."""

    layout: BoxLayout
    # 0 if the output holds class indexes, and the model does not say how many there are.
    classes: int
    max_detections: int
    # Whether the output has a column for each box, instead of a row.
    is_transposed: bool = False

    @property
    def needs_nms(self) -> bool:
        """Whether several boxes may stand for one object, until non-maximum suppression."""
        return self.layout in ("anchor-free", "objectness")


class SizeConstraints(Record, frozen=True):
    """The input sizes that a model which makes pictures accepts. Sizes are (height, width)."""

    # How many times larger its output is, or None if that is not one whole number. The input is
    # then not cut into tiles, and any padding stays in the output.
    scale: int | None
    # Each side is a multiple of this, and lies between `least` and `most`.
    multiple: int
    least: tuple[int, int]
    most: tuple[int, int]
    # Whether its output has a channel of logits for each class.
    gives_masks: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.least == self.most


class Overrides(Record, frozen=True):
    """What the user changes of a model's own preprocessing."""

    size: tuple[int, int] | None = None
    crop: float | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fit: Fit | None = None


class ModelSource(Record, frozen=True):
    """All that it takes to build the model as its own library runs it."""

    # A key of `LOADERS`.
    library: str
    # The library's name for the model. For a segmenter, that of its backbone.
    name: str
    # The absolute path of the model's file or folder, or of weights that replace its own.
    file: bytes | None = None
    overrides: Overrides = Overrides()
    # Whether the network also gives its pooled features.
    embeddings: bool = False
    # With `embeddings`: the user's options show that a model file's outputs are classes.
    is_classifier: bool = False
    # What the model's name or files show it to be. None leaves that to its loader's default.
    task: ModelTask | None = None
    # The commit of a Hugging Face repository, or the digest of a function's code.
    revision: str = ""


class ModelRequest(Record, frozen=True):
    """A model, and how the user wants it run. All of it is in the cache's key."""

    source: ModelSource
    precision: Literal["auto", "fp32", "bf16", "int8"]
    device: Literal["auto", "cpu", "cuda"]
    # For int8: the encoded list of the images to calibrate on.
    sample: bytes | None = None
    # Whether the CPUs that will run it have bf16. None means this machine's CPU.
    has_bf16: bool | None = None
    # Whether to prepare it for PyTorch even on a CPU, so that other nodes can run it on a GPU.
    for_torch: bool = False
    # A key of `KINDS`.
    kind: str = "classify"
    # For int8: the `--bits` with which the sample is read.
    sample_bits: int | None = None
    # If it is set, what is prepared is not the network but the embeddings of these prompts.
    prompts_digest: str = ""


class CalibrationReport(Record, frozen=True):
    """How int8 was calibrated, and how well it then did."""

    images: int
    # How many other images were tested, and on how many the default precision gave the same top
    # label, once the close calls had been recomputed.
    tested: int
    agreed: int
    # How far the outputs are off, as `Kind.output_error` measures it.
    error: float | None = None
    # For a classifier: the share of the images that were close calls, and the mean and the largest
    # change of the others' top score.
    recomputed_share: float | None = None
    mean_score_error: float | None = None
    max_score_error: float | None = None
    # For embeddings: their mean cosine to those of the default precision.
    cosine: float | None = None
    # How many times faster than the default it was, with decoding and recomputing.
    speedup: float | None = None


class Margins(Record, frozen=True):
    """How far int8 may be off, in logits."""

    # In the gap between two classes that are close; in the log-odds of a softmax; in one logit.
    gap: float
    log_odds: float
    logit: float


class Recomputation(Record, frozen=True):
    """How an int8 classifier's close calls are computed again; see `close_calls.py`."""

    # The engine and the precision that the model has by default.
    engine: str
    precision: Precision
    # None for a model with a text tower, whose margins depend on its classes.
    margins: Margins | None = None
    # For an image that is first computed from its preview. Without them, no preview is used.
    preview_margins: Margins | None = None


class PreparedModel(
    Record, frozen=True, rename={"preprocess_config": "recipe", "size_constraints": "canvas"}
):
    """A model that has been converted for an engine and checked."""

    folder: bytes
    source: ModelSource
    # Differs whenever the outputs could.
    fingerprint: str
    # A key of `ENGINES`, and why that engine was chosen.
    engine: str
    reason: str
    device: Device
    precision: Precision
    preprocess_config: PreprocessConfig
    # The length of its first output, or 0 if that is no row of classes.
    classes: int
    # Whether the model applies `final_activation` itself, so that its outputs are the scores.
    gives_probabilities: bool
    size_bytes: int
    # The batch size of a model that takes only one.
    fixed_batch: int | None
    # Whether the torch engine may fold batch norm and use channels-last.
    tuned: bool
    notes: tuple[str, ...]
    calibration: CalibrationReport | None = None
    size_constraints: SizeConstraints | None = None
    final_activation: Literal["softmax", "sigmoid"] = "softmax"
    # A key of `KINDS`.
    kind: str = ""
    # What the model's publisher says turns its outputs into scores.
    published_activation: Activation | None = None
    detector: DetectorConfig | None = None
    # Whether its classes are scored against `CLASS_VECTORS_FILE`, after the engine has run.
    is_zero_shot: bool = False
    # The classifier for each of a detector's boxes. Its folder is the detector's.
    then: "PreparedModel | None" = None
    # What comes before the name of each of its files.
    file_prefix: str = ""
    recomputation: Recomputation | None = None
    # About how much of a core's time int8 would save on each image. It is 0 if that is not known.
    int8_saving_s: float = 0.0

    def path(self, name: str) -> str:
        """Return the path of one of the model's files."""
        return os.path.join(os.fsdecode(self.folder), self.file_prefix + name)

    def for_close_calls(self) -> Self:
        """Return the model in the default precision that travels with this int8 one."""
        assert self.recomputation
        return replace(
            self,
            engine=self.recomputation.engine,
            precision=self.recomputation.precision,
            file_prefix=self.file_prefix + DEFAULT_PREFIX,
            recomputation=None,
        )

    def changed(self, **changes: object) -> Self:
        """Return a copy in which these fields are changed, also those of `then`."""
        return replace(self, then=self.then and self.then.changed(**changes), **changes)

    def without_paths(self) -> Self:
        """Return a copy that names no file of this machine."""
        then = self.then and self.then.without_paths()
        return replace(self, folder=b"", source=replace(self.source, file=None), then=then)

    def __post_init__(self) -> None:
        if not self.kind:  # release 0.1.0 did not store it
            picture_kind = (
                "segment"
                if self.size_constraints and self.size_constraints.gives_masks
                else "image"
            )
            msgspec.structs.force_setattr(
                self, "kind", picture_kind if self.size_constraints else "classify"
            )


class ModelReady(Message, frozen=True):
    """A prepared model in the cache."""

    model: PreparedModel
    # The published class names, as a JSON list. It is empty if there are none.
    labels: Bulk
    gpus: int = 0


class Result(Record, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What became of one input. It has this shape in workers, in the store and in gateways."""

    error: str | None = None
    # The kind's `Payload`, packed with msgpack.
    payload: bytes = b""
    # The depth that was taken from the values of a 16- or 32-bit image, if it is under 16 bits.
    assumed_bits: int | None = None
    # PNG files that the model made. A job saves them, and stores its result without them.
    files: tuple[bytes, ...] = ()
    # In a job: the `content_digest` of the bytes that were computed, and what identifies the
    # picture that was saved. They decide whether a later run may reuse the row.
    digest: bytes = b""
    picture_id: bytes = b""
    # Whether int8 found the image a close call, so that it was computed in the default precision.
    is_recomputed: bool = False

    @property
    def size_bytes(self) -> int:
        """An upper bound on its size when it is stored."""
        return 56 + 4 * len(self.error or "") + len(self.payload)
