"""Reads a training's TOML file. Errors name the file and the key."""

import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from shoal.actors.deployment.config import TableT, convert_table, known_keys, parse_toml, read_text
from shoal.actors.federation.api import PER_CLASS
from shoal.actors.federation.api.files import checked_classes
from shoal.actors.federation.formats.plan import (
    MAX_CLIENTS,
    MAX_EDGES,
    SPLITS,
    Algorithm,
    Alpha,
    Amount,
    ClientPlan,
    DataConfig,
    Device,
    EdgePlan,
    EdgeSettings,
    Evaluation,
    Hyperparameters,
    Intervals,
    Mix,
    Optimiser,
    Partition,
    Passes,
    Share,
    StopRule,
    Timeouts,
    TrainingPlan,
)
from shoal.bus import Record, Refused
from shoal.client.durations import parse_duration
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.options import Options, overrides_of
from shoal.vision.loaders.model_spec import parse_model
from shoal.vision.records import BUILT_IN, ModelSource

FORMAT = 1
# The share of its own weights that an edge keeps under the personal algorithm.
USUAL_MIX = 0.75
# The names of edges and clients become parts of file names.
_NAME = re.compile(r"\w(?:[\w .-]{0,62}\w)?")
_SPELLINGS = {"optimizer": "optimiser", "lr": "learning_rate"}
# Keys whose values are words of ours, and so may be in any letter case.
_WORDS = "algorithm", "schedule", "task", "split", "metric", "best", "interpolation", "device"

Table = dict[str, Any]
Duration = str | Annotated[float, Meta(gt=0, le=1e9)]
Folder = Annotated[str, Meta(pattern=r"^[^\x00]{1,1000}$")]


class TopEntry(Hyperparameters, frozen=True):
    format: Annotated[int, Meta(ge=1)] = FORMAT
    name: str | None = None
    personal_mix: Mix | None = None
    deadline: Duration = "1h"
    cloud_deadline: Duration | None = None
    wait_for_clients: Duration = "5m"
    model: Table = field(default_factory=dict)
    optimiser: Table = field(default_factory=dict)
    data: Table = field(default_factory=dict)
    evaluation: Table = field(default_factory=dict)
    early_stopping: Table = field(default_factory=dict)
    edges: Table = field(default_factory=dict)


class ModelEntry(Record, frozen=True):
    name: str = BUILT_IN
    task: Literal["classify", "segment"] = "classify"
    pretrained: bool = False
    weights: Folder | None = None
    freeze_backbone: bool = False
    head_per_edge: bool = False
    input_size: int | tuple[int, int] | None = None
    crop: float | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class DataEntry(Record, frozen=True):
    path: Folder | None = None
    alpha: Alpha | None = None
    classes: tuple[str, ...] = ()
    validation: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    ignore: int | None = None
    augment: bool = False
    flip: bool = True


class StopEntries(Record, frozen=True):
    cloud: Table | None = None
    edge: Table | None = None


class EdgeEntry(Record, frozen=True):
    node: str | None = None
    clients: Table = field(default_factory=dict)
    max_load: Amount | None = None
    personal_mix: Mix | None = None
    late: bool = False
    model_name: str | None = None
    classes: tuple[str, ...] | None = None
    evaluation: Table | None = None
    early_stopping: Table | bool = True
    # These replace the training's `Hyperparameters` of the same names.
    edge_rounds: Passes | None = None
    local_epochs: Passes | None = None
    fraction: Share | None = None
    algorithm: Algorithm | None = None
    mu: Amount | None = None
    count_unselected: bool | None = None
    quorum: Share | None = None
    device: Device | None = None


class ClientEntry(Record, frozen=True):
    node: str | None = None
    data: Folder | None = None


@dataclass(frozen=True)
class TrainingFile:
    name: str | None
    # With no weights to begin from yet.
    plan: TrainingPlan
    is_pretrained: bool
    # The edges whose nodes need not be in the cluster yet.
    late: set[str]


def read_training(path: Path, device: str | None = None) -> TrainingFile:
    """`device` replaces the file's own top-level one."""
    with public_errors():
        text = read_text(path)
        try:
            table = parse_toml(text, path, FORMAT)
            top = _entry(table, TopEntry, "")
            return _training(replace(top, device=device or top.device), path.absolute().parent)
        except (ValueError, RecursionError, Refused) as error:
            raise ShoalError(f"{path}: {error}") from error


def _training(top: TopEntry, folder: Path) -> TrainingFile:
    model, data = _entry(top.model, ModelEntry, "model."), _entry(top.data, DataEntry, "data.")
    entries = {
        name: _entry(item, EdgeEntry, f"edges.{name}.") for name, item in _named(top.edges, "edges")
    }
    deadline_s = _seconds(top.deadline, "deadline")
    optimiser = {k: _word(v) if k.lower() == "name" else v for k, v in top.optimiser.items()}
    evaluation = _evaluation(top.evaluation, "evaluation", Evaluation(), model)
    edge_rounds = max(entry.edge_rounds or top.edge_rounds for entry in entries.values())
    has_head_per_edge = model.head_per_edge or any(entry.classes for entry in entries.values())
    if has_head_per_edge and model.freeze_backbone:
        raise ValueError(
            "model.freeze_backbone: with a head for each edge, nothing would be shared"
        )
    plan = TrainingPlan(
        given_as=model.name.strip(),
        source=_source(model, folder),
        start=None,
        is_frozen=model.freeze_backbone,
        hyperparameters=Hyperparameters(
            *(getattr(top, key) for key in Hyperparameters.__struct_fields__)
        ),
        timeouts=Timeouts(
            deadline_s,
            _seconds(top.cloud_deadline or deadline_s * (edge_rounds + 1), "cloud_deadline"),
            _seconds(top.wait_for_clients, "wait_for_clients"),
        ),
        optimiser=_entry(optimiser, Optimiser, "optimiser."),
        data=DataConfig(
            checked_classes(data.classes, "data.classes"),
            data.validation,
            data.ignore,
            data.augment,
            data.flip,
        ),
        evaluation=evaluation,
        stop_rules=_stop_rules(top.early_stopping, evaluation, model),
        edges=_edges(entries, top, data, folder),
        has_head_per_edge=has_head_per_edge,
    )
    edges = {
        name: _with_own_settings(plan, name, entry, top, model) for name, entry in entries.items()
    }
    late = {name for name, entry in entries.items() if entry.late}
    return TrainingFile(top.name, replace(plan, edges=edges), model.pretrained, late)


def _source(model: ModelEntry, folder: Path) -> ModelSource:
    names = "input_size", "crop", "interpolation", "mean", "std"
    try:
        overrides = overrides_of(Options(**{name: getattr(model, name) for name in names}))
    except UsageError as error:
        raise ValueError(str(error).replace("--", "model.").replace("-", "_")) from error
    weights = folder / os.path.expanduser(model.weights) if model.weights else None
    is_built_in = _word(model.name).replace("_", "-") == BUILT_IN
    try:
        source = parse_model("timm:-" if is_built_in else model.name.strip(), weights, overrides)
    except Refused as error:
        if "weights file" in str(error):
            raise
        source = ModelSource("export", "")
    if source.library not in ("timm", "torchvision"):
        raise ValueError(f"model.name: write {BUILT_IN}, timm:NAME or torchvision:NAME")
    _check_model(model, is_built_in, overrides.size)
    if model.task == "classify":
        return replace(source, library="built-in", name=BUILT_IN) if is_built_in else source
    if model.crop:
        raise ValueError("model.crop: a picture with a mask is kept whole")
    name = BUILT_IN if is_built_in else f"{source.library}:{source.name}"
    return replace(source, library="segmenter", name=name)


def _check_model(model: ModelEntry, is_built_in: bool, size: tuple[int, int] | None) -> None:
    if is_built_in and model.pretrained and not model.weights:
        raise ValueError(f"model.pretrained: {BUILT_IN} has no published weights")
    if is_built_in and model.mean and len(model.mean) not in (1, 3):
        raise ValueError("model.mean: give one value for grey pictures, or three for colour")
    if size and min(size) < 4:
        raise ValueError("model.input_size: give at least 4 pixels a side")
    if model.freeze_backbone and not (model.pretrained or model.weights):
        raise ValueError("model.freeze_backbone: it needs `pretrained = true`, or `weights`")


def _evaluation(table: Table, where: str, usual: Evaluation, model: ModelEntry) -> Evaluation:
    """What the table leaves out is as in `usual`."""
    table = known_keys(table, Evaluation, f"{where}.")
    for tier in (tier for tier in ("cloud", "edge") if tier in table):
        table[tier] = asdict(_entry(table[tier], Intervals, f"{where}.{tier}."))
    if isinstance(table.get("best"), str):
        table["best"] = table["best"].split("*")
    given = _entry(table, Evaluation, f"{where}.")
    found = replace(usual, **{key: getattr(given, key) for key in table})
    for metric in found.best:
        _check_metric(metric, f"{where}.best", model)
    if not found.best or ("loss" in found.best and len(found.best) > 1):
        raise ValueError(f"{where}.best: give loss by itself, or any of the others")
    return found


def _stop_rules(
    table: Table, evaluation: Evaluation, model: ModelEntry
) -> dict[Literal["cloud", "edge"], StopRule]:
    entries, rules = _entry(table, StopEntries, "early_stopping."), {}
    tiers: tuple[Literal["cloud", "edge"], ...] = "cloud", "edge"
    for tier in (tier for tier in tiers if getattr(entries, tier) is not None):
        where = f"early_stopping.{tier}"
        rules[tier] = _stop_rule(getattr(entries, tier), where, model)
        _require_evaluated(rules[tier], getattr(evaluation, tier), where, f"evaluation.{tier}")
    return rules


def _stop_rule(table: Table, where: str, model: ModelEntry) -> StopRule:
    rule = _entry(table, StopRule, f"{where}.")
    _check_metric(rule.metric, f"{where}.metric", model)
    return rule


def _require_evaluated(rule: StopRule, every: Intervals, where: str, every_key: str) -> None:
    if not getattr(every, rule.split):
        raise ValueError(
            f"{where}.split: {rule.split} is never evaluated there; "
            f"set {every_key}.{rule.split} to 1"
        )


def _check_metric(metric: str, where: str, model: ModelEntry) -> None:
    known = ("loss", "accuracy", *PER_CLASS[model.task == "segment"])
    if metric not in known:
        raise ValueError(f"{where}: with task {model.task}, there are {', '.join(known)}")


def _edges(
    entries: Mapping[str, EdgeEntry], top: TopEntry, data: DataEntry, folder: Path
) -> dict[str, EdgePlan]:
    clients = {
        (edge, name): _entry(item, ClientEntry, f"edges.{edge}.clients.{name}.")
        for edge, entry in entries.items()
        for name, item in _named(entry.clients, f"edges.{edge}.clients")
    }
    if len(entries) > MAX_EDGES or len(clients) > MAX_CLIENTS:
        raise ValueError(f"a training has up to {MAX_EDGES} edges and {MAX_CLIENTS:,} clients")
    sharers = {
        key: index
        for index, key in enumerate(key for key, client in clients.items() if not client.data)
    }
    if not sharers and (data.path or data.alpha):
        raise ValueError("data.path and data.alpha are for clients without `data`, and none is")
    edges: dict[str, EdgePlan] = {}
    for (edge, name), client in clients.items():
        entry, where = entries[edge], f"edges.{edge}.clients.{name}"
        if not (node := (client.node or entry.node or "").strip()):
            raise ValueError(f"{where}: give it a `node`, or its edge")
        if not (path := client.data or data.path):
            raise ValueError(
                f"{where}: give it `data`; or give data.path, for it to have a part of"
            )
        edges.setdefault(edge, EdgePlan((entry.node or node).strip(), {}, entry.max_load))
        portion = None if client.data else Partition(sharers[edge, name], len(sharers), data.alpha)
        edges[edge].clients[name] = ClientPlan(node, _on_the_node(path.strip(), folder), portion)
    return edges


def _with_own_settings(
    plan: TrainingPlan, name: str, entry: EdgeEntry, top: TopEntry, model: ModelEntry
) -> EdgePlan:
    where = f"edges.{name}"
    given = {key: getattr(entry, key, None) for key in Hyperparameters.__struct_fields__}
    hyperparameters = replace(
        plan.hyperparameters, **{k: v for k, v in given.items() if v is not None}
    )
    evaluation = plan.evaluation
    if entry.evaluation is not None:
        table = _for_edge_tier(entry.evaluation, SPLITS, f"{where}.evaluation")
        evaluation = _evaluation(table, f"{where}.evaluation", evaluation, model)
    rule = plan.stop_rules.get("edge") if entry.early_stopping else None
    if isinstance(entry.early_stopping, dict):
        key = f"{where}.early_stopping"
        table = _for_edge_tier(entry.early_stopping, StopRule.__struct_fields__, key)
        rule = _stop_rule(_entry(table, StopEntries, f"{key}.").edge or {}, key, model)
    if rule:
        _require_evaluated(rule, evaluation.edge, f"{where}.early_stopping", f"{where}.evaluation")
    classes = checked_classes(entry.classes or plan.data.classes, f"{where}.classes")
    settings = EdgeSettings(hyperparameters, evaluation, rule, classes)
    usual = plan.hyperparameters, plan.evaluation, plan.stop_rules.get("edge"), plan.data.classes
    mix = top.personal_mix if entry.personal_mix is None else entry.personal_mix
    if mix is None and hyperparameters.algorithm == "personal":
        mix = USUAL_MIX
    if entry.model_name and mix is None and not plan.has_head_per_edge:
        raise ValueError(
            f"{where}.model_name: the edge has no model of its own; "
            'give it `algorithm = "personal"`, or set model.head_per_edge'
        )
    return replace(
        plan.edges[name],
        mix=mix,
        settings=None if settings == EdgeSettings(*usual) else settings,
        model_name=entry.model_name and entry.model_name.strip(),
    )


def _for_edge_tier(table: Table, inner_keys: Collection[str], where: str) -> Table:
    """An edge's table may leave out the level `edge` that the training's own table has."""
    if "cloud" in map(str.lower, table):
        raise ValueError(f"{where}.cloud: that is the same for all edges; move it to the top")
    inner = {key: value for key, value in table.items() if key.lower() in inner_keys}
    if inner and "edge" in map(str.lower, table):
        raise ValueError(f"{where}: put {next(iter(inner))} in {where}.edge, with the others")
    outer = {key: value for key, value in table.items() if key not in inner}
    return outer | ({"edge": inner} if inner else {})


def _on_the_node(path: str, folder: Path) -> str:
    """Resolve a data path against the file's folder. A leading `~` is left for the node."""
    whole = path if path.startswith("~") else str(folder / path)
    whole.encode()  # raises a ValueError unless the folder's name is UTF-8
    return whole


def _named(table: Table, where: str) -> list[tuple[str, object]]:
    if not table:
        raise ValueError(f"write a [{where}.NAME] table for each")
    named, seen = [(unicodedata.normalize("NFC", key), item) for key, item in table.items()], set()
    for name, _ in named:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{where}.{name[:80]}: use up to 64 letters, digits, spaces, . - and _"
            )
        if name.casefold() in seen:
            raise ValueError(f"{where}.{name} is given twice, in different letter case")
        seen.add(name.casefold())
    return named


def _entry(table: object, kind: type[TableT], where: str) -> TableT:
    if not isinstance(table, dict):
        raise ValueError(f"{where[:-1]}: write a table, [{where[:-1]}]")
    spelt = {_SPELLINGS.get(key.lower()) or key: value for key, value in table.items()}
    if len(spelt) < len(table):
        raise ValueError(f"{where[:-1] or 'the file'} has a key twice, in two spellings")
    known = known_keys(spelt, kind, where)
    return convert_table({k: _word(v) if k in _WORDS else v for k, v in known.items()}, kind, where)


def _word(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_word, value)]
    return value.strip().lower() if isinstance(value, str) else value


def _seconds(duration: str | float, key: str) -> float:
    try:
        if seconds := parse_duration(duration) if isinstance(duration, str) else duration:
            return seconds
        raise ValueError("it must be above 0")
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error
