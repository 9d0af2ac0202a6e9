"""Options that several commands share. Each group is the signature of a function."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from msgspec import inspect as types
from typer import Option

from shoal.vision.kinds import KINDS, all_options
from shoal.vision.options import DeclaredOption, OptionGroup

from .help import PlainGroup, PlainTyper

if TYPE_CHECKING:
    from shoal.client import Cluster

Command = Callable[..., None]

# More rows than this are not printed as a table.
MAX_TABLE_ROWS = 1000
MODEL_NAMES = "resnet50", "resnet18", "inception_v3"
_MODELS = (
    f"{', '.join(MODEL_NAMES)}, Hugging Face's ORG/NAME, timm:NAME, torchvision:NAME, a model's "
    "folder, a .onnx, .pt2 or TorchScript file, or py:FILE.py:FUNCTION."
)
MODEL_HELP = f"The model: {_MODELS}"
CLUSTER_MODEL_HELP = f"The model: a name from `shoal model add`, {_MODELS}"
INPUT_HELP = (
    "The images: files, folders, quoted globs, URLs, archives, videos, Parquet data sets, or @FILE "
    "for a list or a table of paths."
)


def completing_argument(metavar: str, help: str, words: Sequence[str]) -> Any:
    """An argument that a shell completes from the words."""
    return typer.Argument(metavar=metavar, help=help, autocompletion=lambda: list(words))


def one_of(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


Model = Annotated[str, completing_argument("MODEL", MODEL_HELP, MODEL_NAMES)]
CLUSTER_MODEL = completing_argument("MODEL", CLUSTER_MODEL_HELP, MODEL_NAMES)
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT", help=INPUT_HELP)]
Weight = Annotated[
    float,
    Option(
        metavar="W", help="Give the job this share of the cluster, relative to other jobs' weights."
    ),
]
Priority = Annotated[
    int, Option(metavar="N", help="Run the job before all jobs with a lower priority.")
]


def duration_s(text: str) -> float:
    from shoal.client.durations import parse_duration

    return float(_parsed(parse_duration, text))


def _everywhere(
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON value.")] = False,
    debug: Annotated[
        bool, Option("--debug", help="Show tracebacks and the workers' logs.")
    ] = False,
    cluster: Annotated[
        str | None,
        Option(
            help="Use the cluster in this folder. The default is $SHOAL_CLUSTER, or else "
            "~/.local/share/shoal/cluster.",
            metavar="DIR",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        Option(
            help="Wait this long for the cluster to answer. The default is 30s.",
            parser=duration_s,
            metavar="TIME",
        ),
    ] = None,
) -> None: ...


def with_options(*groups: Command) -> Callable[[Command], Command]:
    """Add the parameters of these functions to a command, which gets them as keywords."""
    added = [p for group in groups for p in inspect.signature(group).parameters.values()]
    return lambda command: _with_parameters(command, added)


def with_model_options(*groups: OptionGroup) -> Callable[[Command], Command]:
    """Add the declared options of these groups."""
    options = all_options().values()
    return with_named_options(*(o.name for g in groups for o in options if o.option.group == g))


def with_named_options(*names: str) -> Callable[[Command], Command]:
    """Add these declared options. The command gets only those that were typed."""
    options = all_options()
    declared = [options[name] for name in names]

    def extend(command: Command) -> Command:
        @wraps(command)
        def with_typed_only(ctx: typer.Context, **values: Any) -> None:
            for one in declared:
                source = ctx.get_parameter_source(one.name)
                if source and source.name == "DEFAULT":
                    del values[one.name]
            command(ctx, **values)

        return _with_parameters(with_typed_only, [*map(_parameter_for, declared)])

    return extend


def _with_parameters(command: Command, added: Sequence[inspect.Parameter]) -> Command:
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    command.__dict__["__signature__"] = inspect.Signature([*own, *added])
    command.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
    return command


def _parameter_for(declared: DeclaredOption) -> inspect.Parameter:
    """Describe a declared option to typer. The client checks the value's limits."""
    option, default = declared.option, declared.default
    value_type: Any = str
    parser = None
    match declared.value_type:
        case _ if declared.is_duration:
            value_type, parser, default = float, duration_s, default and f"{default:g}s"
        case _ if option.parse:
            value_type, parser = Any, partial(_parsed, option.parse)
        case types.LiteralType(values=choices):
            value_type = Literal[choices]
        case types.VarTupleType():
            value_type, default = list[str], None
        case types.BoolType():
            value_type = bool
        case types.IntType():
            value_type = int
        case types.FloatType():
            value_type = float
    if declared.name == "kind":
        value_type = Literal[tuple(KINDS)]
    flag = Option(
        declared.flag,
        help=option.help.replace("{kinds}", one_of(list(KINDS))),
        metavar=option.metavar or None,
        parser=parser,
        case_sensitive=False,
    )
    annotation = Annotated[value_type, flag]
    keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(declared.name, keyword, default=default, annotation=annotation)


def _parsed(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def global_options(command: Command) -> Command:
    """Add the options that may stand before or after any command. `cluster_of` applies them."""

    @wraps(command)
    def extended(
        ctx: typer.Context,
        as_json: bool,
        debug: bool,
        cluster: str | None,
        timeout: float | None,
        **values: Any,
    ) -> None:
        given = {"folder": cluster, "timeout_s": timeout}
        ctx.meta.setdefault("cluster", {}).update({k: v for k, v in given.items() if v is not None})
        command(ctx, **values)

    return with_options(_everywhere)(extended)


def cluster_of(ctx: typer.Context) -> "Cluster":
    from shoal.client import Cluster

    return Cluster(on_note=ctx.obj.note, **ctx.meta["cluster"])


def command_group(help: str) -> typer.Typer:
    group = PlainTyper(cls=PlainGroup, help=help)

    @group.callback()
    @global_options
    def options(ctx: typer.Context) -> None: ...

    return group
