"""The options of a model or a run that do not belong to one kind of result.

An option is declared once, as a field whose annotation has an `Option`. Its command-line flag, its
keyword in Python, its key in a graph's TOML file and its validation all follow from that. A kind
declares its own options in the same way, as the fields of its `Params`.
"""

import csv
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_type_hints

import msgspec
from msgspec import Meta, inspect

from .records import DEFAULT_IMAGE_TIMEOUT_S, DEFAULT_MAX_PIXELS

MAX_BATCH_SIZE = 1000
MAX_INPUT_SIDE = 4096
# That of transformers' pipeline, so that both give the same scores.
DEFAULT_PROMPT = "This is a photo of {}."

# Which commands have an option:
#   kind, model  every command that takes a model. `model add` stores these with the model
#   engine       every command that runs a model
#   result       every command that gives rows
#   inputs       every command that lists inputs
#   job          `run` and `job submit`
#   local        `run` and `model check`
OptionGroup = Literal["kind", "model", "engine", "result", "inputs", "job", "local"]


@dataclass(frozen=True)
class Option:
    """Marks a field as an option. The field's type and `msgspec.Meta` say which values it takes."""

    help: str
    # What stands for the value in the help.
    metavar: str = ""
    group: OptionGroup = "result"
    # Completes "--NAME must be ...". A choice or a whole number with limits needs none.
    must_be: str = ""
    # Turns the command line's text into a value, for a type that is not one word.
    parse: Callable[[str], Any] | None = None
    # Whether an HTTP request may set it in its URL.
    per_request: bool = False


@dataclass(frozen=True)
class DeclaredOption:
    """One field with an `Option`."""

    name: str
    annotation: Any
    default: Any
    option: Option

    @property
    def is_duration(self) -> bool:
        """Whether it is in seconds, and so takes such values as 90s or 2m on a command line."""
        return self.option.metavar == "TIME"

    @property
    def flag(self) -> str:
        return "--" + self.name.removesuffix("_s").replace("_", "-")

    @property
    def value_type(self) -> inspect.Type:
        """The field's type, apart from None."""
        found = inspect.type_info(self.annotation)
        if isinstance(found, inspect.UnionType):
            return next(one for one in found.types if not isinstance(one, inspect.NoneType))
        return found

    def checked(self, value: object, is_text: bool = False) -> Any:
        """Return the value as the field's type. Raises `ValueError`, with a text for the user."""
        # Text is no truth value: "false" would count as true.
        if self.annotation is bool and not (is_text or isinstance(value, str | bytes)):
            return bool(value)
        try:
            return msgspec.convert(_as_builtin(value), self.annotation, strict=not is_text)
        except (msgspec.ValidationError, UnicodeError):
            name = self.name if is_text else self.flag
            raise ValueError(f"{name} must be {self._requirement()}") from None

    def _requirement(self) -> str:
        match self.value_type:
            case _ if self.option.must_be:
                return self.option.must_be
            case inspect.LiteralType(values=values):
                return " or ".join(map(str, values))
            case inspect.IntType(ge=int(low), le=int(high)):
                return f"a whole number from {low:,} to {high:,}"
            case inspect.FloatType(ge=low, le=high) if low is not None and high is not None:
                return f"from {low:g} to {high:g}"
        names = {
            inspect.IntType: "a whole number",
            inspect.FloatType: "a number",
            inspect.BoolType: "true or false",
        }
        noun = names.get(type(self.value_type), f"a valid {self.option.metavar or 'value'}")
        words = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
        bounds = {word: getattr(self.value_type, key, None) for key, word in words.items()}
        limits = [f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None]
        return f"{noun} that is {' and '.join(limits)}" if limits else noun


def declared_options(owner: type) -> dict[str, DeclaredOption]:
    """Return the options of `CommonOptions` or of a kind's `Params`, by name."""
    defaults, declared = owner(), {}
    for name, hint in get_type_hints(owner, include_extras=True).items():
        value_type, *marks = get_args(hint)
        (option,) = (mark for mark in marks if isinstance(mark, Option))
        limits = [mark for mark in marks if mark is not option]
        annotation = Annotated[value_type, *limits] if limits else value_type
        declared[name] = DeclaredOption(name, annotation, getattr(defaults, name), option)
    return declared


def _as_builtin(value: Any) -> Any:
    """Turn paths into text, and NumPy's numbers and arrays into Python's."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [_as_builtin(item) for item in value]
    return value


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?: ?[x,] ?(\d{1,9}))?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size, such as 224 or 256x192")
    return int(match[1]), int(match[2] or match[1])


def parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in re.split(r"\s*,\s*|\s+", text.strip("[]() ")))
    except ValueError:
        raise ValueError(f"{text!r} is not numbers, such as 0.5,0.5,0.5") from None


def parse_names(text: str) -> tuple[str, ...]:
    """Split names at commas or line ends. A name with a comma in it is put in double quotes."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    try:
        return tuple(name for row in rows for name in row)
    except csv.Error as error:
        raise ValueError(f"cannot read the names: {error}") from None


_Side = Annotated[int, Meta(ge=1, le=MAX_INPUT_SIDE)]
_LEVELS = "on a scale where white is 1, such as 0.485,0.456,0.406"


class CommonOptions:
    """The options that every kind has. The class's attributes are their defaults."""

    kind: Annotated[
        str | None,
        Option(
            "The kind of result: {kinds}. By default it follows from the model.", "NAME", "kind"
        ),
    ] = None
    weights: Annotated[
        str | None,
        Option("Use fine-tuned weights from a safetensors file or a state dict.", "FILE", "model"),
    ] = None
    labels: Annotated[
        str | None,
        Option(
            "Take the class names from a text, CSV, JSON or YAML file, from a folder with a "
            "sub-folder for each class, or with the word imagenet from ImageNet.",
            "FILE",
            "model",
        ),
    ] = None
    classes: Annotated[
        tuple[str, ...] | None,
        Option(
            "Score images against these classes, with a model such as CLIP or SigLIP. For a long "
            "list, use --labels.",
            "A,B,C",
            "model",
            must_be="a list of names",
            parse=parse_names,
        ),
    ] = None
    prompt: Annotated[
        Annotated[str, Meta(pattern=r"\{\}", max_length=1000)] | None,
        Option(
            f'Describe each of --classes with this text instead of "{DEFAULT_PROMPT}", in which '
            "{} stands for its name.",
            "TEXT",
            "model",
            must_be='a text with {} in it, such as "a photo of a {}"',
        ),
    ] = None
    then: Annotated[
        str | None, Option("Classify each box of a detector with this model.", "MODEL", "model")
    ] = None
    then_weights: Annotated[
        str | None, Option("Use fine-tuned weights for the model of --then.", "FILE", "model")
    ] = None
    then_labels: Annotated[
        str | None,
        Option("Take the class names for the model of --then from here.", "FILE", "model"),
    ] = None
    input_size: Annotated[
        tuple[_Side, _Side] | None,
        Option(
            "The size of the model's input in pixels, as 224 or HEIGHTxWIDTH.",
            "SIZE",
            "model",
            must_be=f"from 1 to {MAX_INPUT_SIDE} pixels a side",
            parse=parse_size,
        ),
    ] = None
    fit: Annotated[
        Literal["center", "squash", "pad"] | None,
        Option(
            "How an image is brought to the input size: center (crop its middle), squash or pad.",
            "NAME",
            "model",
        ),
    ] = None
    crop: Annotated[
        Annotated[float, Meta(ge=0.1, le=1.25)] | None,
        Option("The share of an image's shorter side that the crop keeps.", "SHARE", "model"),
    ] = None
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos"] | None,
        Option("Resize images with nearest, bilinear, bicubic or lanczos.", "NAME", "model"),
    ] = None
    mean: Annotated[
        tuple[Annotated[float, Meta(ge=0, le=1)], ...] | None,
        Option(
            "Subtract these values from the pixels, which range from 0 to 1.",
            "R,G,B",
            "model",
            must_be=_LEVELS,
            parse=parse_numbers,
        ),
    ] = None
    std: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1)], ...] | None,
        Option(
            "Divide the pixels by these values, after subtracting --mean.",
            "R,G,B",
            "model",
            must_be=f"above 0, {_LEVELS}",
            parse=parse_numbers,
        ),
    ] = None
    bits: Annotated[
        Annotated[int, Meta(ge=1, le=32)] | None,
        Option("The bit depth of 16- and 32-bit images that do not declare one.", "N", "model"),
    ] = None
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "int8"],
        Option(
            "Compute in auto (bf16 where the hardware has it), fp32 (exact), bf16 or int8 "
            "(fastest).",
            "NAME",
            "engine",
        ),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        Option("Compute on auto (a GPU if there is one), cpu or cuda.", "NAME", "engine"),
    ] = "auto"
    batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)] | None,
        Option("Give a worker at most this many images at once.", "N", "engine"),
    ] = None
    max_megapixels: Annotated[
        float,
        Meta(gt=0, lt=1e9),
        Option("An image with more megapixels gets an error row.", "N", "engine", "above 0"),
    ] = DEFAULT_MAX_PIXELS / 1e6
    image_timeout_s: Annotated[
        float,
        Meta(gt=0, lt=1e18),
        Option("Replace a worker that spends longer on one image.", "TIME", "engine", "above 0"),
    ] = DEFAULT_IMAGE_TIMEOUT_S
    exclude: Annotated[
        tuple[str, ...],
        Option("Leave out the files and folders that match. It may be repeated.", "GLOB", "inputs"),
    ] = ()
    path_column: Annotated[
        str | None,
        Option("Take the paths or images from this column of a table.", "NAME", "inputs"),
    ] = None
    keep: Annotated[
        tuple[str, ...],
        Option("Copy this column of a table to the rows. It may be repeated.", "COLUMN", "inputs"),
    ] = ()
    videos: Annotated[
        bool, Option("Include the videos in folders that are searched.", group="inputs")
    ] = False
    every: Annotated[
        float,
        Meta(ge=0, lt=1e9),
        Option(
            "Take a frame of each video this often. With 0, take every frame.",
            "TIME",
            "inputs",
            "a duration, such as 1s, 500ms or 2m",
        ),
    ] = 1.0
    sample: Annotated[
        Annotated[int, Meta(ge=1, le=10**12)] | None,
        Option("Use a random sample of N inputs, in their order.", "N", "inputs"),
    ] = None
    seed: Annotated[
        int,
        Meta(ge=0, le=2**63 - 1),
        Option("Draw another --sample with this seed.", "N", "inputs"),
    ] = 0
    limit: Annotated[
        Annotated[int, Meta(ge=1, le=10**12)] | None,
        Option("Use only the first N inputs.", "N", "job"),
    ] = None
    skip_missing: Annotated[
        bool, Option("Go on without the inputs whose folder or server has gone.", group="job")
    ] = False
    pictures: Annotated[
        str | None,
        Option(
            "Write the model's output images to this folder or, in a job, to store://PREFIX.",
            "PLACE",
            "job",
        ),
    ] = None
    overwrite: Annotated[
        bool, Option("Let output images replace files that this run did not write.", group="job")
    ] = False
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Option(
            "Use this many worker processes, instead of one for each core or GPU.", "N", "local"
        ),
    ] = None
