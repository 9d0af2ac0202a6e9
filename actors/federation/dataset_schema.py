"""Agrees on the classes and the input size, from the clients' summaries of their data."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from shoal.bus import Refused
from shoal.vision.records import BUILT_IN, ModelSource

from .formats.plan import StopRule, TrainingPlan
from .formats.rounds import ModelDefinition
from .wire import DatasetSummary, RoundResult

# For the built-in networks, unless the data or the user gives one.
USUAL_SIZE = 64, 64
# The most distinct data set summaries that one edge sends. Two are enough to report a mismatch,
# and the size of a message is limited.
MAX_KINDS = 20


def folded(name: str) -> str:
    """Normalise a class name, so that letter case and Unicode form do not matter."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def merged(results: Iterable[RoundResult]) -> tuple[DatasetSummary, ...]:
    kinds: dict[object, DatasetSummary] = {}
    for summary in (dataset_summary for result in results for dataset_summary in result.summaries):
        key = (summary.is_numbered or summary.classes, summary.size)
        known = kinds.setdefault(key, summary)
        classes = max(known.classes, summary.classes, key=len)
        kinds[key] = replace(known, counts=known.counts | summary.counts, classes=classes)
    return tuple(kinds.values())[:MAX_KINDS]


def difference(own: Sequence[str], is_numbered: bool, agreed: Sequence[str]) -> str | None:
    if is_numbered:
        return f"it has the label {len(own) - 1}" if len(own) > len(agreed) else None
    ours = {folded(label): label for label in own}
    theirs = {folded(label): label for label in agreed}
    extra = [name for key, name in ours.items() if key not in theirs]
    lacking = [name for key, name in theirs.items() if key not in ours]
    parts = [
        f"{verb} {_listed(names)}" for verb, names in [("has", extra), ("lacks", lacking)] if names
    ]
    if parts or [*ours] != [*theirs]:
        return f"it {', and '.join(parts) or 'has them in another order'}"
    return None


def agree_on_model(
    plan: TrainingPlan, answers: Mapping[str, RoundResult]
) -> tuple[ModelDefinition, dict[str, tuple[str, ...]]]:
    """Define the model from each edge's survey. With a head for each edge, give its classes too."""
    sizes = {summary.size for answer in answers.values() for summary in answer.summaries}
    if plan.has_head_per_edge:
        classes, by_edge = (
            tuple[str, ...](),
            {edge: agree_on_classes({edge: answers[edge]}) for edge in answers},
        )
    else:
        classes, by_edge = agree_on_classes(answers), {}
    for tier, rule in plan.stop_rules.items():
        _require_split(rule, f"early_stopping.{tier}", answers.values())
    for edge, answer in answers.items():
        own = plan.for_edge(edge).stop_rules.get("edge")
        if own and own != plan.stop_rules.get("edge"):
            _require_split(own, f"edges.{edge}.early_stopping", [answer])
    return ModelDefinition(completed(plan.source, sizes), classes), by_edge


def agree_on_classes(answers: Mapping[str, RoundResult]) -> tuple[str, ...]:
    """Return the classes of these edges' clients, or raise `Refused` if they disagree."""
    found = [
        (edge, inventory) for edge, answer in answers.items() for inventory in answer.summaries
    ]
    votes = Counter[tuple[str, ...]]()
    for _, summary in (pair for pair in found if not pair[1].is_numbered):
        votes[summary.classes] += len(summary.counts)
    classes = (
        votes.most_common(1)[0][0]
        if votes
        else max((dataset_summary.classes for _, dataset_summary in found), key=len)
    )
    usual = next(
        _who(edge, dataset_summary)
        for edge, dataset_summary in found
        if dataset_summary.classes == classes
    )
    for edge, summary in found:
        if how := difference(summary.classes, summary.is_numbered, classes):
            other_way = " or set model.head_per_edge," * (not usual.startswith(f"{edge}/"))
            raise Refused(
                f"the classes of client {_who(edge, summary)} differ "
                f"from those of {usual}: {how}.\n"
                f"Mend its data and retry; or list them all as data.classes,{other_way} "
                "and train anew."
            )
    if len(classes) < 2:
        raise Refused(f"client {usual} has only the class {classes[0]}, and it takes two")
    return classes


def _require_split(rule: StopRule, key: str, answers: Iterable[RoundResult]) -> None:
    summaries = (summary for answer in answers for summary in answer.summaries)
    if not any(own.get(rule.split) for summary in summaries for own in summary.counts.values()):
        raise Refused(
            f"{key} goes by the {rule.split} split, which no client has.\n"
            "Choose another, or hold images out with data.validation, and train anew."
        )


def completed(source: ModelSource, sizes: set[tuple[int, int] | None]) -> ModelSource:
    """Fill in a built-in network's input size and channels: an IDX file's own, or else colour."""
    if source.name != BUILT_IN:
        return source
    given, size = source.overrides, next(iter(sizes)) if len(sizes) == 1 else None
    mean = given.mean or (0.5,) * max(3 if None in sizes else 1, len(given.std or ()))
    size = given.size or (size if size and min(size) >= 4 else USUAL_SIZE)
    return replace(source, overrides=replace(given, size=size, mean=mean))


def _who(edge: str, summary: DatasetSummary) -> str:
    return f"{edge}/{next(iter(summary.counts))}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (
        f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    )
