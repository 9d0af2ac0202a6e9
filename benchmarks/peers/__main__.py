"""Shoal, a plain PyTorch loop, Ray Data and Daft on the same photos.

PHOTOS, in the environment, names a folder of about 200 JPEGs. Prints Markdown tables, and exits
with 1 if a target is missed. Run nothing else meanwhile.
"""

import argparse
import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

from shoal.vision.hardware import cpu_has_bf16, usable_cores

from .. import photo_sets
from ..jobs import photos, scratch
from ..measuring import Report, ratio, run
from .contest import Contest
from .overhead import share_outside_the_engine
from .task import Task

PACKAGES = "ray[data]==2.61.*", "daft==0.7.*"
PEERS = {"ray": "Ray Data", "daft": "Daft"}
MODELS = {
    "resnet50": "resnet50.a1_in1k",
    "resnet18": "resnet18.a1_in1k",
    "inception_v3": "inception_v3.tv_in1k",
}
PARTS = [*MODELS, "int8", "overhead"]
BATCH_SIZES = 1, 4, 8, 16
SWEEP_PHOTOS, INT8_PHOTOS = 96, 5000
LEAST_AGREEMENT = 0.9
OURS = "Shoal"


@cache
def some_photos(count):
    folder = Path(scratch.name, f"photos-{count}")
    return str(photo_sets.make_counted(photos(), folder, count))


class Comparison:
    """Of one model."""

    def __init__(self, contest, model, count):
        self.contest, self.model = contest, model
        run([sys.executable, "-c", f"import timm; timm.create_model('{MODELS[model]}', True)"])
        folder = f"{scratch.name}/run"
        self.ours = Task("shoal", MODELS[model], some_photos(count), folder, 0)
        before = self._converted()
        contest.run(replace(self.ours, photos=some_photos(1)))
        (self.engine,) = self._converted() - before

    def _converted(self):
        return {str(item) for item in Path(os.environ["SHOAL_CACHE"]).glob("models/*/")}

    def best(self, tasks, count=SWEEP_PHOTOS):
        """The two fastest run again, so that one slow spell does not decide."""

        def rate(task):
            found = self.contest.run(replace(task, photos=some_photos(count))).steady_rate
            print(
                f"  {task.framework}, {task.workers} x {task.batch_size}: {found:.1f}/s",
                file=sys.stderr,
            )
            return found

        rates = {task: rate(task) for task in tasks}
        return max(sorted(rates, key=rates.get)[-2:], key=lambda task: rates[task] + rate(task))

    def _tuned(self, framework, workers, engine=None):
        task = replace(self.ours, framework=framework, workers=workers, engine=engine)
        return self.best(replace(task, batch_size=size) for size in BATCH_SIZES)

    @cache  # noqa: B019
    def plain_peers(self):
        """By name, each with its best settings."""
        loop = self._tuned("loop", 1)
        loop = self.best(replace(loop, workers=loaders) for loaders in (0, 1, 2))
        others = {name: self._tuned(peer, usable_cores()) for peer, name in PEERS.items()}
        return {"PyTorch loop": loop} | others

    def peers_with_our_engine(self):
        return {
            f"{name}, our engine": self._tuned(peer, usable_cores(), self.engine)
            for peer, name in PEERS.items()
        }

    def race(self, tasks, rounds):
        """Each in turn, round after round, so that a slow spell falls on them all."""
        outcomes = {name: [] for name in tasks}
        for number in range(rounds):
            for name in list(tasks)[:: -1 if number % 2 else 1]:
                outcomes[name].append(self.contest.run(tasks[name]))
                print(f"  {name}: {outcomes[name][-1].seconds:.1f} s", file=sys.stderr)
        ours = outcomes[OURS][0].top_classes.items()
        for name, (first, *_) in outcomes.items():
            same = len(ours & first.top_classes.items()) / len(ours)
            print(f"  {name} agrees on {same:.1%}", file=sys.stderr)
            assert same >= LEAST_AGREEMENT, f"{name} agrees on {same:.0%}"
        return outcomes

    def _killed(self, task, whole_s):
        """Its peak memory, and the seconds that the kill costs."""
        task = replace(task, checkpoints=True)
        peak = self.contest.kill_after(task, whole_s / 2)
        return peak, self.contest.run(task, afresh=False).seconds - whole_s / 2

    def print_table(self, tasks, outcomes, kills):
        whole_s = {name: median(outcome.seconds for outcome in outcomes[name]) for name in tasks}
        rounds = [{n: self._killed(tasks[n], whole_s[n]) for n in tasks} for _ in range(kills)]
        print(f"\n| {self.model} | Images/s | First result | Peak memory | Killed halfway |")
        print("|---|---|---|---|---|")
        for name, task in tasks.items():
            first_s = median(outcome.first_s for outcome in outcomes[name])
            peak, lost_s = map(median, zip(*(item[name] for item in rounds), strict=True))
            rate = len(os.listdir(task.photos)) / whole_s[name]
            title = name if name == OURS else f"{name}, batches of {task.batch_size}"
            cells = f"{rate:.1f} | {first_s:.1f} s | {peak / 1e6:,.0f} MB | {lost_s:+.0f} s"
            print(f"| {title} | {cells} |", flush=True)


def against_the_best(what, outcomes, peers, target):
    """A row of the report."""
    times = {name: [item.seconds for item in found] for name, found in outcomes.items()}
    best = min(peers, key=lambda name: median(times[name]))
    middle, low, high = ratio(times[best], times[OURS])
    measured = f"{middle:.2f}x ({low:.2f} to {high:.2f}); {best}"
    return what, measured, f"{target}x" if target else "not judged", not target or middle >= target


def default_rows(comparison, rounds, kills):
    plain, helped = comparison.plain_peers(), comparison.peers_with_our_engine()
    tasks = {OURS: comparison.ours} | plain | helped
    outcomes = comparison.race(tasks, rounds)
    comparison.print_table(tasks, outcomes, kills)
    what, is_judged = f"{comparison.model}, against the best peer", comparison.model == "resnet50"
    yield against_the_best(f"{what} with PyTorch", outcomes, plain, is_judged * cpu_has_bf16() * 4)
    yield against_the_best(f"{what} with our engine", outcomes, helped, is_judged * 1.1)


def int8_row(comparison, rounds):
    many = some_photos(INT8_PHOTOS)
    plain = {name: replace(task, photos=many) for name, task in comparison.plain_peers().items()}
    ours = replace(comparison.ours, photos=many, precision="int8")
    comparison.contest.run(ours)  # calibrates
    heat = comparison.race({OURS: ours} | plain, 1)
    # Each peer takes minutes, so only the fastest goes on.
    best = min(plain, key=lambda name: heat[name][0].seconds)
    finalists = {best: plain[best], OURS: ours}
    later = comparison.race(finalists, rounds - 1) if rounds > 1 else {}
    outcomes = {name: heat[name] + later.get(name, []) for name in finalists}
    what = "resnet50 in `int8`, against the best with PyTorch"
    return against_the_best(what, outcomes, [best], 7.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=3, help="rounds in which each is killed")
    parser.add_argument("--count", type=int, default=1000, help="photos in a run")
    args = parser.parse_args()
    print(f"{usable_cores()} cores, {'with' if cpu_has_bf16() else 'without'} bf16")
    os.environ |= {"SHOAL_CACHE": f"{scratch.name}/cache", "HF_HUB_DISABLE_TELEMETRY": "1"}
    contest, rows = Contest(packages := Path(scratch.name, "peers")), []
    if set(args.only) - {"overhead"}:
        run([sys.executable, "-m", "pip", "install", "--target", packages, *PACKAGES])
    comparison = cache(lambda model: Comparison(contest, model, args.count))
    for part in args.only:
        if part == "int8":
            rows.append(int8_row(comparison("resnet50"), args.rounds))
        elif part == "overhead":
            share = share_outside_the_engine(contest, comparison("resnet50").ours)
            rows.append(
                ("CPU time outside decoding and engine", f"{share:.1%}", "5%", share <= 0.05)
            )
        else:
            rows.extend(default_rows(comparison(part), args.rounds, args.kills))
    print()
    report = Report()
    for row in rows:
        report(*row)
    sys.exit(report.missed)


main()
