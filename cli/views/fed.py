"""Trainings, formatted for the terminal. All of it fits 80 columns."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from shoal.client import ClientShare, Metrics, RoundInfo, TrainingCurves, TrainingInfo

from .job import SPARKS
from .results import counted, fact_table, first_names, table_of
from .terminal import plain

SHOWN_ROUNDS = 20
SHOWN_EDGES = 10
SHOWN_NOTES = 10
CURVE_CELLS = 50


def share_table(shares: list[ClientShare]) -> RenderableType:
    splits = [*dict.fromkeys(split for share in shares for split in share.images)]

    def commonest(share: ClientShare) -> str:
        counts = Counter(share.classes).most_common(2)
        return ", ".join(f"{name} {n / share.images['train']:.0%}" for name, n in counts if n)

    rows = (
        (
            str(share.folder),
            *(f"{share.images.get(split, 0):,}" for split in splits),
            commonest(share),
        )
        for share in shares
    )
    return table_of(("folder~", *(f"{split}>" for split in splits), "commonest classes~"), rows, "")


def training_report(job: TrainingInfo) -> RenderableType:
    ending = f", by {job.ended_by}" if job.ended_by == "early stopping" else ""
    state = job.state + (f": {job.error}".replace("\n", " ") if job.error else "") + ending
    chosen = f", the best on {job.model_split}" if job.model_split else ", the last"
    edges = [*job.edges.items()][:SHOWN_EDGES]
    facts = {
        "Training": f"{job.name} (id {job.id}): {job.network}, {job.algorithm}",
        "State": f"{state}; {job.done:,} of {counted(job.total, 'round')}",
        "Classes": f"{len(job.classes):,}: {_listed(job.classes)}" if job.classes else "",
        **{
            f"Classes of {edge}": f"{len(classes):,}: {_listed(classes)}"
            for edge, classes in [*job.edge_classes.items()][:SHOWN_EDGES]
        },
        "Images": ", ".join(f"{count:,} {split}" for split, count in job.images.items()),
        "Waits on": job.waiting_on,
        "Cloud": job.doing,
        **{f"Edge {name}": doing for name, doing in edges},
        "Took part": _listed(job.rounds[-1].clients) if job.rounds else None,
        "Model": job.model_round and f"round {job.model_round}{chosen}{_absence_note(job)}",
        "Its test accuracy": _model_test_accuracy(job),
        "Edges' models": _listed([*job.edge_models.values()]),
        "Loss": _curve([round_info.loss for round_info in job.rounds], "{:.4f}", CURVE_CELLS),
        "Accuracy": _curve([one.accuracy for one in job.rounds], "{:.2%}", CURVE_CELLS),
    }
    parts: list[RenderableType] = [fact_table({k: str(v) for k, v in facts.items() if v})]
    if job.rounds:
        parts += "", _round_table(job)
    if job.best:
        parts += "", _best_table(job.best)
    if comparisons := [*_comparisons(job.best[: 3 * SHOWN_EDGES])]:
        parts += "", *map(plain, comparisons)
    if notes := [*_notes(job.rounds)]:
        earlier = (
            [f"{len(notes) - SHOWN_NOTES:,} more are in --json"] if len(notes) > SHOWN_NOTES else []
        )
        parts += "", *(plain(item, "yellow") for item in [*notes[-SHOWN_NOTES:], *earlier])
    return Group(*parts)


def curve_lines(curves: TrainingCurves, width: int) -> Iterator[Text]:
    """The lines that `shoal top` shows below a training's own line."""
    if curves.losses:
        cells = max(4, (width - 44) // 2)
        loss = _curve(curves.losses, "{:.4f}", cells)
        accuracy = _curve(curves.accuracies, "{:.1%}", cells)
        yield plain(f"  loss {loss}" + (f"  accuracy {accuracy}" if accuracy else ""), "cyan")
        without = f"; without {', '.join(curves.missing)}" if curves.missing else ""
        yield plain(f"  {counted(curves.clients, 'client')} in the last round{without}", "dim")


def _model_test_accuracy(job: TrainingInfo) -> str:
    found = (_accuracy(one, "test") for one in job.rounds if one.number == job.model_round)
    accuracy = next(found, None)
    return "" if accuracy is None else f"{accuracy:.2%}"


def _absence_note(job: TrainingInfo) -> str:
    """Explains why the last round is not the model, though its score may look better."""
    if not job.rounds:
        return ""
    wanted = "cloud", job.model_split
    evaluations = [*job.best, *job.rounds[-1].evaluations]
    clients = [found.clients for found in evaluations if (found.weights, found.split) == wanted]
    if clients and clients[-1] < clients[0]:
        return f" of {clients[0]:,} clients; the last round's score is from {clients[-1]:,}"
    return ""


def _round_table(job: TrainingInfo) -> RenderableType:
    shown = job.rounds[-SHOWN_ROUNDS:]
    splits = [metrics.split for metrics in job.best if metrics.weights == "cloud"]
    rows = (
        (
            str(round_info.number),
            f"{round_info.seconds:,.1f}",
            f"{len(round_info.edges)}",
            f"{len(round_info.clients)}",
            f"{len(round_info.absent.keys() | round_info.refused.keys())}",
            _number(round_info.loss, "{:.4f}"),
            *(_number(_accuracy(round_info, split), "{:.2%}") for split in splits),
            *([_number(round_info.accuracy, "{:.2%}")] if job.edge_classes else []),
        )
        for round_info in shown
    )
    heads = ["round>", "seconds>", "edges>", "clients>", "missed>", "loss>"]
    heads += ["accuracy>"] if job.edge_classes else []
    return table_of((*heads, *(f"{split}>" for split in splits)), rows, "")


def _best_table(best: list[Metrics]) -> RenderableType:
    names = [*best[0].per_class]
    rows = (
        (
            " ".join(filter(None, [metrics.weights, metrics.edge])),
            metrics.split,
            f"{metrics.round}" + (f".{metrics.edge_round}" if metrics.edge_round else ""),
            _number(metrics.loss, "{:.4f}"),
            *(f"{getattr(metrics, name):.2%}" for name in ("accuracy", *names)),
        )
        for metrics in best[: 3 * SHOWN_EDGES]
    )
    heads = "best of~", "split", "round>", "loss>", "accuracy>", *(f"{name}>" for name in names)
    return table_of(heads, rows, "")


def _comparisons(best: list[Metrics]) -> Iterator[str]:
    for one in (one for one in best if one.global_accuracy is not None):
        yield (
            f"On {one.edge}'s {one.split} images, its own model gets {one.accuracy:.2%} "
            f"and the global one {one.global_accuracy:.2%}."
        )


def _notes(rounds: list[RoundInfo]) -> Iterator[str]:
    """Describe absences, refusals and skipped images. One that recurs is described once."""
    spans: dict[str, list[int]] = {}
    for round_info in rounds:
        said = [f"{name} was absent: {why}" for name, why in round_info.absent.items()]
        said += (f"{name} was refused: {why}" for name, why in round_info.refused.items())
        for edge in round_info.edge_rounds:
            skips = edge.skipped.items()
            said += (f"{edge.edge}/{name} skipped {counted(n, 'bad image')}" for name, n in skips)
        for text in dict.fromkeys(said):
            spans.setdefault(text, []).append(round_info.number)
    for text, (first, *later) in spans.items():
        when = f"{len(later) + 1} rounds from {first} to {later[-1]}" if later else f"round {first}"
        yield f"In {when}, {text}"


def _accuracy(round: RoundInfo, split: str | None) -> float | None:
    found = (
        evaluation
        for evaluation in round.evaluations
        if (evaluation.weights, evaluation.split) == ("cloud", split)
    )
    return next((metrics.accuracy for metrics in found), None)


def _curve(values: Sequence[float | None], template: str, cells: int) -> str:
    if not (known := [value for value in values if value is not None]):
        return ""
    shown = known[:: -math.ceil(len(known) / cells)][::-1]
    low, steps = min(shown), (len(SPARKS) - 2) / ((max(shown) - min(shown)) or 1)
    return (
        "".join(SPARKS[1 + round((item - low) * steps)] for item in shown)
        + " "
        + template.format(known[-1])
    )


def _number(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def _listed(names: list[str]) -> str:
    return first_names(names, 16)
