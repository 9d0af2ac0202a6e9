"""What a kind of result declares.

A kind says which options it has, how a model's outputs become a payload, and how a payload becomes
the columns of a row. Everything else in Shoal carries only the kind's name, its packed parameters
and a `Result`. An instance is one use of a kind: a model, with parameters and class names.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import msgspec

from shoal.bus import Record
from shoal.vision.images.inputs import BadImage, error_result
from shoal.vision.records import Margins, ModelSource, ModelTask, PreparedModel, Result

if TYPE_CHECKING:
    from PIL import Image

    from shoal.vision.engines import Tensors
    from shoal.vision.images.decode import EncodedImage
    from shoal.vision.loaders.network import Network
    from shoal.vision.prepare.probes import Probes

ParamsT = TypeVar("ParamsT", bound=Record)
PayloadT = TypeVar("PayloadT", bound=Record)

# "numbers" is a list of 32-bit floats, and "predictions" a list of `Prediction`s, best first.
# "detections" is a list of `Detection`s. "json" is any JSON value, and in a CSV or Parquet file the
# keys of an object become columns. "kept" is a column of the user's table, and is not for kinds.
ColumnType = Literal[
    "text", "path", "integer", "number", "numbers", "predictions", "detections", "json", "kept"
]
_TENSOR_TYPES = {"text": "BYTES", "integer": "INT64", "number": "FP32", "numbers": "FP32"}


class NoParams(Record, frozen=True):
    """The parameters of a kind that has no options of its own."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """One class, and its score for an image."""

    label: str
    class_index: int
    score: float


@dataclass(frozen=True, slots=True)
class Detection:
    """One object that a detector has found in an image."""

    label: str
    class_index: int
    score: float
    # x1, y1, x2, y2, in pixels of the upright image at its full size.
    box: list[float]
    # With `--then`: the best classes of what is in the box.
    top: list[Prediction] | None = None


def as_json_value(value: Any) -> Any:
    """Turn a list of `Prediction`s or `Detection`s into dicts. Other values stay as they are."""
    if not (isinstance(value, list) and value and isinstance(value[0], Prediction | Detection)):
        return value
    return [
        {key: field for key, field in item.items() if field is not None}
        for item in msgspec.to_builtins(value)
    ]


class OutputColumn(NamedTuple):
    """A field of a row, after `index`, `path`, `status` and `error`."""

    name: str
    type: ColumnType
    # For "predictions": the most that a row can have.
    length: int = 0
    in_csv: bool = True
    # For "kept": a serialized Arrow schema with its type, or else the `Shape` of its values.
    kept_type: Any = None


class OutputTensor(NamedTuple):
    """An output of the Open Inference Protocol."""

    datatype: str
    # The shape for one image. -1 stands for a length that only the result shows.
    shape: tuple[int, ...] = ()
    # What fills up the shorter results of a request, since a tensor's rows are equally long.
    filler: object = None


class Kind(ABC, Generic[ParamsT, PayloadT]):
    """The base of every kind. A kind that runs a network is a `BatchedKind` or a `PictureKind`."""

    # The value of `--kind`. It is stored with jobs, and is part of the cache's key.
    name: ClassVar[str]
    # For messages, as in "--scores is not for an image-to-image model" and "12 images classified".
    model_noun: ClassVar[str]
    past_tense: ClassVar[str] = "processed"
    # The kind's own options, as fields with an `Option`. A row is reused only if all are equal.
    Params: type[ParamsT]
    # What is stored for each input. Stored payloads must stay readable, so only add fields.
    Payload: type[PayloadT]
    # The tasks of the models that can give this kind. An ONNX file whose guessed task is none of
    # these is taken to have the first.
    tasks: ClassVar[tuple[ModelTask, ...]] = "classify", "embed", "zero-shot"
    # Whether the model's classes have names, which `--labels` can set.
    has_labels: ClassVar[bool] = False
    makes_pictures: ClassVar[bool] = False
    # The common options that make no sense for this kind.
    unused_options: ClassVar[tuple[str, ...]] = ()
    # The common options that only this kind has a use for.
    own_options: ClassVar[tuple[str, ...]] = ()
    may_use_int8: ClassVar[bool] = True

    def __init__(self, params: ParamsT, model: PreparedModel, labels: Sequence[str] = ()) -> None:
        self.params, self.model, self.labels = params, model, labels

    @classmethod
    def from_packed(cls, params: bytes, model: PreparedModel, labels: Sequence[str] = ()) -> Self:
        return cls(msgspec.msgpack.decode(params, type=cls.Params), model, labels)

    def with_params(self, params: ParamsT) -> Self:
        return type(self)(params, self.model, self.labels)

    def payload_of(self, result: Result) -> PayloadT:
        return msgspec.msgpack.decode(result.payload, type=self.Payload)

    # Preparing the model

    @classmethod
    def adapt_source(cls, source: ModelSource, params: ParamsT, has_labels: bool) -> ModelSource:
        """Return the network to build for these parameters. Raises `ValueError` if there is none.

        What changes the network must go into the source, which is part of the cache's key.
        `has_labels` says whether the user has named the model's classes.
        """
        return source

    @classmethod
    def probe(cls, network: Network) -> Probes:
        """Run the network to learn what it gives. Raises `Refused` if it is unfit."""
        from shoal.vision.prepare.probes import probe_rows

        return probe_rows(network)

    @classmethod
    def output_error(
        cls, got: Sequence[Tensors], expected: Sequence[Tensors], model: PreparedModel
    ) -> float:
        """Measure how far an engine's outputs for some images are from the network's own."""
        from shoal.vision.prepare.parity import error_of_rows

        return error_of_rows(got, expected, model.precision)

    def check(self) -> Sequence[str]:
        """Return notes for the user.

        Raises `ValueError` if the parameters do not suit the model.
        """
        return ()

    # Showing results

    @abstractmethod
    def columns(self) -> Sequence[OutputColumn]:
        """List a row's fields, for CSV, JSON, Parquet, HTTP and the terminal."""

    def fields(self, payload: PayloadT) -> dict[str, Any]:
        """Return a row's values by column. By default they are the payload's fields."""
        return msgspec.structs.asdict(payload)

    def arrow_columns(self, payloads: Sequence[PayloadT | None]) -> dict[str, Any] | None:
        """Return `fields` for many rows as Arrow arrays, with nulls where there is no payload.

        A kind may leave this out. It only makes writing Parquet several times faster.
        """
        return None

    def http_body(self, payload: PayloadT) -> dict[str, Any]:
        """Return the JSON object with which `/predictions/MODEL` answers."""
        return self.fields(payload)

    def tensors(self) -> dict[str, OutputTensor]:
        """List the outputs of `/v2/models/MODEL/infer`, by name."""
        return {
            column.name: OutputTensor(
                _TENSOR_TYPES[column.type], (-1,) if column.type == "numbers" else ()
            )
            for column in self.columns()
            if column.type in _TENSOR_TYPES
        }

    def tensor_values(self, result: Result) -> dict[str, list[Any]]:
        """Return one image's elements of each of `tensors`."""
        fields = self.fields(self.payload_of(result))
        return {
            name: fields[name] if tensor.shape else [fields[name]]
            for name, tensor in self.tensors().items()
        }


class BatchedKind(Kind[ParamsT, PayloadT]):
    """A kind whose model runs once on each image, at a fixed size, and so takes batches."""

    def preprocess(self, image: EncodedImage, exact: bool) -> tuple[Tensors, Any]:
        """Decode an image into the model's inputs. Raises `BadImage`.

        The second value is passed on to `postprocess`, for a kind that must map its outputs back
        onto the image.
        """
        from shoal.vision.images.preprocess import decode_and_fit

        return {"pixels": decode_and_fit(image, self.model.preprocess_config, exact)}, None

    @abstractmethod
    def postprocess(self, outputs: Tensors, geometry: Any) -> PayloadT:
        """Turn one image's outputs into its payload.

        The model's first output is named "output", and its pooled features "features".
        """

    def is_close_call(self, outputs: Tensors, margins: Margins) -> bool:
        """Whether int8's rounding may have changed what matters in these outputs."""
        return False

    def result_of(self, outputs: Tensors, geometry: Any) -> Result:
        """Postprocess and pack one image's outputs. A `BadImage` becomes an error result."""
        from shoal.vision.engines.batches import require_finite

        try:
            payload = self.postprocess(require_finite(outputs), geometry)
        except BadImage as error:
            return error_result(error)
        return Result(None, msgspec.msgpack.encode(payload))


class PictureSize(Record, frozen=True, array_like=True, omit_defaults=True):
    """The payload of a kind that makes pictures."""

    width: int
    height: int
    # For a mask: its commonest classes, and their shares of the pixels.
    classes: tuple[int, ...] = ()
    shares: tuple[float, ...] = ()


class PictureKind(Kind[ParamsT, PictureSize]):
    """A kind that makes an output image from each input. Its model runs in fp32 by default."""

    Payload = PictureSize
    makes_pictures, may_use_int8 = True, False
    unused_options = "fit", "crop", "interpolation"

    @abstractmethod
    def transform(self, image: Image.Image, run: Callable[[Tensors], Tensors]) -> Image.Image:
        """Make the output image from an RGB image. `run` runs the model, as often as needed."""

    def describe(self, made: Image.Image) -> PictureSize:
        """Return the payload for an output image."""
        return PictureSize(*made.size)

    @classmethod
    def output_error(
        cls, got: Sequence[Tensors], expected: Sequence[Tensors], model: PreparedModel
    ) -> float:
        from shoal.vision.prepare.parity import error_of_pictures

        return error_of_pictures(got, expected)

    def columns(self) -> Sequence[OutputColumn]:
        # JSON and Parquet rows have a classifier's fields too, as nulls.
        unused = (column._replace(in_csv=False) for column in ranking_columns(0))
        sides = OutputColumn("width", "integer"), OutputColumn("height", "integer")
        return [*unused, OutputColumn("output", "path"), *sides]

    def fields(self, payload: PictureSize) -> dict[str, Any]:
        return {"width": payload.width, "height": payload.height}

    def tensors(self) -> dict[str, OutputTensor]:
        return {"image": OutputTensor("BYTES")}

    def tensor_values(self, result: Result) -> dict[str, list[Any]]:
        return {"image": list(result.files)}


def ranking_columns(length: int) -> list[OutputColumn]:
    """List the columns of a row's best class, and of its best `length` classes."""
    return [
        OutputColumn("label", "text"),
        OutputColumn("class_index", "integer"),
        OutputColumn("score", "number"),
        OutputColumn("top", "predictions", length),
    ]


def best_fields(ranked: Sequence[Prediction | Detection]) -> dict[str, Any]:
    """Return a row's `label`, `class_index` and `score`, which are null if there is no best."""
    best = ranked[0] if ranked else None
    return {name: best and getattr(best, name) for name in ("label", "class_index", "score")}


def rounded(score: float) -> float:
    """Keep seven digits, since an engine's floats have no more."""
    return float(f"{score:.7g}")


# The tensors of a list of predictions or detections.
RANKING_TENSORS = {
    "label": OutputTensor("BYTES", (-1,), ""),
    "class_index": OutputTensor("INT64", (-1,), -1),
    "score": OutputTensor("FP32", (-1,), 0.0),
}
