"""From counts to metrics, and from metrics to the best weights and early stopping. Pure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from .plan import SPLITS, Metric, Plan, StopRule
from .records import GLOBAL, Contest, Milestone, Standing, Tallies, Tally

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


def judged(
    held: Contest | None, tally: Tally, metrics: Sequence[Metric], margin: float | None = None
) -> Contest:
    """Without a margin, an equal score wins.

    Scores on different clients do not compare. A larger panel begins the contest again. So does
    another that is not larger, but only the second time in a row, since an absence may pass.
    """
    fresh = Contest(score(tally, metrics), tally.panel)
    if not held:
        return fresh
    if fresh.panel != held.panel:
        begins_again = fresh.panel.size > held.panel.size or held.has_strayed
        return fresh if begins_again else replace(held, has_strayed=True)
    wins = fresh.score >= held.score if margin is None else fresh.score > held.score + margin
    return fresh if wins else Contest(held.score, held.panel, held.waited + 1)


def waited(
    held: Contest | None, rule: StopRule | None, tallies: Tallies
) -> tuple[Contest | None, bool]:
    """Also says whether to stop."""
    if not (rule and rule.split in tallies):
        return held, False
    contest = judged(held, tallies[rule.split], [rule.metric], rule.min_change)
    return contest, contest.waited >= rule.patience


def advanced(
    standing: Standing, plan: Plan, made: Mapping[str, Milestone], tallies: Mapping[str, Tallies]
) -> Standing:
    """After a cloud round, which has made and evaluated these weights."""
    best = {whose: dict(splits) for whose, splits in standing.best.items()}
    for whose, splits in tallies.items():
        for split, tally in splits.items():
            held = best.setdefault(whose, {}).get(split, made[whose])
            contest = judged(held.contest, tally, plan.evaluation.best)
            best[whose][split] = replace(made[whose] if contest.is_fresh else held, contest=contest)
    rule = plan.stop_rules.get("cloud")
    patience, should_stop = waited(standing.contest, rule, tallies.get(GLOBAL, {}))
    standing = replace(standing, latest={**standing.latest, **made}, best=best, contest=patience)
    if made[GLOBAL].round >= plan.terms.rounds:
        return replace(standing, ending="all rounds")
    return replace(standing, ending="early stopping") if should_stop else standing
