"""From counts to metrics, and from metrics to the best weights and early stopping. Pure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from .plan import SPLITS, Metric, Plan, StopRule
from .records import GLOBAL, Milestone, Patience, Standing, Tallies, Tally

PER_CLASS: dict[bool, tuple[Metric, ...]] = {
    False: ("precision", "recall", "f1"),
    True: ("iou", "dice"),
}


def per_class(tally: Tally, metric: Metric) -> list[float | None]:
    """None for a class that neither occurs nor is predicted."""

    def of(hits: int, predicted: int, actual: int) -> float | None:
        if not (either := predicted + actual):
            return None
        whole = {"precision": predicted, "recall": actual, "iou": either - hits}
        return hits / (whole.get(metric, either / 2) or 1)

    return list(map(of, tally.hits, tally.predicted, tally.actual))


def measure(tally: Tally, metric: Metric) -> float:
    if metric == "loss":
        return tally.loss / tally.images
    if metric == "accuracy":
        return sum(tally.hits) / (sum(tally.actual) or 1)
    return fmean([it for it in per_class(tally, metric) if it is not None] or [0])


def score(tally: Tally, metrics: Sequence[Metric]) -> float:
    """Higher is better."""
    found = math.prod(measure(tally, metric) for metric in metrics)
    return -math.inf if math.isnan(found) else -found if "loss" in metrics else found


def pooled(parts: Iterable[Tallies]) -> Tallies:
    sums: Tallies = {}
    for split, tally in (item for part in parts for item in part.items()):
        sums[split] = sums[split] + tally if split in sums else tally
    return {split: sums[split] for split in SPLITS if split in sums and sums[split].images}


def waited(patience: Patience, rule: StopRule | None, tallies: Tallies) -> tuple[Patience, bool]:
    """Also says whether to stop."""
    if not (rule and rule.split in tallies):
        return patience, False
    found = score(tallies[rule.split], [rule.metric])
    if patience.best is None or found > patience.best + rule.min_change:
        return Patience(found), False
    return Patience(patience.best, patience.waited + 1), patience.waited + 1 >= rule.patience


def advanced(
    standing: Standing, plan: Plan, made: Mapping[str, Milestone], tallies: Mapping[str, Tallies]
) -> Standing:
    """After a cloud round, which has made and evaluated these weights."""
    best = {whose: dict(splits) for whose, splits in standing.best.items()}
    for whose, splits in tallies.items():
        for split, tally in splits.items():
            found, held = score(tally, plan.evaluation.best), best.setdefault(whose, {})
            if split not in held or found >= held[split].score:
                held[split] = replace(made[whose], score=found)
    rule = plan.stop_rules.get("cloud")
    patience, should_stop = waited(standing.patience, rule, tallies.get(GLOBAL, {}))
    standing = replace(standing, latest={**standing.latest, **made}, best=best, patience=patience)
    if made[GLOBAL].round >= plan.terms.rounds:
        return replace(standing, ending="all rounds")
    return replace(standing, ending="early stopping") if should_stop else standing
