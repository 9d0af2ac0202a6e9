"""Searches, duplicates, evaluations and exports, formatted for the terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from shoal.client import Accuracy, DuplicateGroup, ExportResult, Match

from .results import counted, fact_table, first_names, table_of
from .terminal import plain

SHOWN_CLASSES = 30
# With more classes than this, the commonest confusions take the place of the matrix.
MAX_MATRIX_CLASSES = 10
SHOWN_CONFUSIONS = 10
SHOWN_UNKNOWN = 5


def match_table(matches: list[Match]) -> RenderableType:
    rows = ((f"{one.score:.3f}", _place(one.path, one.index, one.time_s)) for one in matches)
    return table_of(("score>", "path~"), rows, "No row has an embedding.")


def duplicate_lines(groups: list[DuplicateGroup]) -> Iterator[str]:
    """Give each path a line, with an empty one between groups."""
    for number, group in enumerate(groups):
        if number:
            yield ""
        yield from map(_place, group.paths, group.indexes, group.times_s)


def duplicates_summary(groups: list[DuplicateGroup]) -> str:
    if not groups:
        return "No duplicates."
    images = sum(len(group.paths) for group in groups)
    return f"{counted(len(groups), 'group')}, with {images:,} images. Nothing was deleted."


def accuracy_report(accuracy: Accuracy) -> RenderableType:
    facts = _box_facts(accuracy) if accuracy.coco else _class_facts(accuracy)
    left_out = {"error rows": accuracy.failed, "without a truth": accuracy.without_truth}
    if any(left_out.values()):
        facts["Not counted"] = ", ".join(f"{why}: {n:,}" for why, n in left_out.items() if n)
    if unknown := accuracy.unknown_classes:
        names = first_names(unknown, SHOWN_UNKNOWN)
        facts["Unknown classes"] = f"{names}. The model lacks these, so they count as missed."
    return Group(fact_table(facts), "", *_class_table(accuracy), *_confusions(accuracy))


def export_summary(made: ExportResult) -> RenderableType:
    verb = "Would export" if made.dry_run else "Exported"
    where = f"to {made.output}" if made.output else "to sidecars beside the photos"
    files = f"{counted(made.written, 'file')} {'to write' if made.dry_run else 'written'}"
    files += f", {made.unchanged:,} unchanged" if made.unchanged else ""
    style = "bold yellow" if made.failed else "bold green"
    lines = [plain(f"{verb} {counted(made.rows, 'row')} {where}: {files}.", style)]
    if made.dry_run:
        lines += (plain(f"  {path}", "dim") for path in made.first_files)
    if made.skipped:
        lines.append(
            plain("Left out: " + ", ".join(f"{why} ({n:,})" for why, n in made.skipped.items()))
        )
    if made.failed:
        lines.append(plain(f"Not exported: {counted(made.failed, 'row')}.", "red"))
        lines += (plain(f"  {error}") for error in made.first_errors)
    return Group(*lines)


def _place(path: str | None, index: int, time_s: float | None) -> str:
    return (path or f"input {index:,}") + ("" if time_s is None else f" at {time_s:g} s")


def _class_facts(accuracy: Accuracy) -> dict[str, str]:
    facts = {"Accuracy": f"{accuracy.accuracy or 0:.1%} of {counted(accuracy.count, 'image')}"}
    if (accuracy.top_k or 0) > 1:
        facts[f"Top-{accuracy.top_k} accuracy"] = f"{accuracy.top_k_accuracy or 0:.1%}"
    means = (
        f"{name.replace('f1', 'F1')} {mean:.1%}" for name, mean in (accuracy.macro or {}).items()
    )
    return facts | {"Mean over classes": ", ".join(means)}


def _box_facts(accuracy: Accuracy) -> dict[str, str]:
    shown = {name: "none" if v is None else f"{v:.3f}" for name, v in (accuracy.coco or {}).items()}
    return {
        "mAP": f"{shown['ap']}, on {counted(accuracy.count, 'image')}",
        "  by IoU": "{ap_50} at 0.5, {ap_75} at 0.75".format(**shown),
        "  by size": "{ap_small} small, {ap_medium} medium, {ap_large} large".format(**shown),
        "Recall": "{ar_1} with 1 box, {ar_10} with 10, {ar_100} with 100".format(**shown),
    }


def _class_table(accuracy: Accuracy) -> Iterator[RenderableType]:
    heads = {"precision": "precision>", "recall": "recall>", "f1": "F1>"}
    if accuracy.coco:
        heads = {"ap": "AP>", "ap_50": "AP at 0.5>"}
    classes = [(name, own) for name, own in accuracy.per_class.items() if own["support"]]
    if len(classes) > SHOWN_CLASSES:
        classes.sort(key=lambda pair: pair[1]["ap" if accuracy.coco else "f1"])
    rows = (
        (name, *(f"{own[key]:.3f}" for key in heads), f"{own['support']:,}")
        for name, own in classes[:SHOWN_CLASSES]
    )
    yield table_of(("class~", *heads.values(), "boxes>" if accuracy.coco else "images>"), rows, "")
    if len(classes) > SHOWN_CLASSES:
        yield plain(f"These are the worst of {len(classes):,} classes. --json has them all.", "dim")


def _confusions(accuracy: Accuracy) -> Iterator[RenderableType]:
    confusion = accuracy.confusion or {}
    names = list(dict.fromkeys([*confusion, *(name for row in confusion.values() for name in row)]))
    wrong = Counter({(t, p): n for t, row in confusion.items() for p, n in row.items() if t != p})
    if 0 < len(names) <= MAX_MATRIX_CLASSES:
        numbers = range(1, len(names) + 1)
        rows = (
            [plain(f"{number} {truth}"), *(_cell(row.get(n, 0), n == truth) for n in names)]
            for number, (truth, row) in enumerate(((n, confusion.get(n, {})) for n in names), 1)
        )
        yield from ("", table_of(("true class, taken for~", *(f"{n}>" for n in numbers)), rows, ""))
    elif wrong:
        pairs = ((*pair, f"{count:,}") for pair, count in wrong.most_common(SHOWN_CONFUSIONS))
        yield from ("", table_of(("true class~", "taken for~", "images>"), pairs, ""))


def _cell(count: int, is_right: bool) -> Text:
    return plain(f"{count:,}", "green" if is_right else "red") if count else plain("·", "dim")
