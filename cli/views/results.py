"""Results, formatted for the terminal."""

import json
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from shoal.client import Detection, ModelCheck, Predicted, Prediction, Preprocessing, Row, RunResult
from shoal.client.inputs.filters import skipped_in_words
from shoal.client.results.reuse_counts import reuse_in_words
from shoal.client.results.rows import assumed_bits_in_words, recomputed_in_words
from shoal.vision.kinds import KINDS

from .terminal import plain

SHOWN_DISAGREEMENTS = 5
SHOWN_DETECTIONS = 5
MAX_COLUMNS = 8
MAX_CELL_CHARS = 80
# For each thing that `model check` compares: its heading, what agrees, and which cases are clear.
_AGREEMENTS = {
    "labels": ("Top-1 agreement", "", "best scores over 0.1 apart"),
    "boxes": ("Boxes matched", "same class, IoU 0.9", "scores over 0.7"),
    "embeddings": ("Embeddings alike", "cosine 0.995", ""),
    "pixels": ("Pixels alike", "", ""),
    "values": ("Equal values", "", ""),
}


def row_table(rows: Sequence[Row | Predicted]) -> Table:
    shown = [{} if row.error else _cells(row) for row in rows]
    heads = list(dict.fromkeys(head for cells in shown for head in cells))
    heads, hidden = heads[:MAX_COLUMNS], heads[MAX_COLUMNS:]
    heads = heads or ["error" if any(row.error for row in rows) else "value"]
    columns = (
        Column(head, justify="right", no_wrap=True)
        if head == "score"
        else Column(plain(head), overflow="fold")
        for head in ["path", *heads]
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    if hidden:
        table.caption = f"-o FILE also writes the other {counted(len(hidden), 'column')}."
    for row, cells in zip(rows, shown, strict=True):
        if row.error:
            # In the last column, so that the labels' column stays narrow.
            cells[heads[-1]] = plain(f"error: {row.error}", "red")
        time_s = "" if row.time_s is None else f" at {row.time_s:g} s"
        table.add_row(plain((row.path or "") + time_s), *(cells.get(head) for head in heads))
    return table


def _cells(row: Row | Predicted) -> dict[str, Text]:
    """Return the columns that a row has, by their headers."""
    cells = {}
    if row.top is not None:
        cells["label"] = plain(row.label or "", "bold")
        cells["score"] = plain("" if row.score is None else _best_score(row.score))
        cells["next best"] = plain(", ".join(map(_guess, row.top[1:])), "dim")
    if row.output:
        cells["picture"] = plain(row.output)
    if row.embedding:
        cells["embedding"] = plain(counted(len(row.embedding), "number"))
    if row.detections is not None:
        cells["boxes"] = plain(str(len(row.detections)))
        found = [_found(detection) for detection in row.detections[:SHOWN_DETECTIONS]]
        more = ["..."] if len(row.detections) > SHOWN_DETECTIONS else []
        cells["found"] = (
            plain(", ".join(found + more), "bold") if found else plain("nothing", "dim")
        )
    values = row.value if isinstance(row.value, dict) else {"value": row.value}
    for name, value in {**row.extra, **values}.items():
        if value is not None:
            cells[f"value.{name}" if name == "path" else name] = plain(_shown(value))
    return cells


def _found(detection: Detection) -> str:
    guess = _guess(detection)
    return f"{guess} ({_guess(detection.top[0])})" if detection.top else guess


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_CELL_CHARS else f"{text[:MAX_CELL_CHARS]}..."


def run_summary(result: RunResult, has_prepared: bool) -> RenderableType:
    verb = KINDS[result.kind].past_tense
    counts = [f"{result.done - result.failed:,} of {counted(result.total, 'image')} {verb}"]
    if result.failed:
        counts.append(f"{result.failed:,} failed")
    # Otherwise the time went mostly to other work, and a rate would mislead.
    has_rate = result.rate and not has_prepared and 2 * result.resumed < result.total
    rate = f" ({result.rate:,.1f} images/s)" if has_rate else ""
    headline = f"{', '.join(counts)}, in {result.seconds:,.1f} s{rate}"
    lines = [plain(headline, "bold yellow" if result.failed else "bold green")]
    if result.resumed or result.changed or result.retried or result.dropped:
        reuse = result.resumed, result.new, result.changed, result.retried, result.dropped
        lines.append(plain(f"Since the last run: {reuse_in_words(*reuse)}."))
    if result.duplicates:
        lines.append(plain(f"Identical to others, and computed once: {result.duplicates:,}."))
    if result.recomputed:
        lines.append(plain(recomputed_in_words(result.recomputed, result.done)))
    if has_prepared:
        lines.append(plain("That time includes preparing the model."))
    if result.detections is not None:
        lines.append(plain(f"Found {counted(result.detections, 'object')}."))
    if result.commonest_labels and result.total > 1:
        lines.append(plain(f"Commonest labels: {label_counts(result.commonest_labels)}"))
    if result.skipped:
        lines.append(plain(f"Skipped: {skipped_in_words(result.skipped)}"))
    if result.assumed_bits:
        lines.append(plain(assumed_bits_in_words(result.assumed_bits), "yellow"))
    lines += error_lines(result.first_errors, result.failed)
    lines += (plain(f"Wrote {path}") for path in (result.pictures, result.output) if path)
    return Group(*lines, *([view_advice(str(result.output))] if result.output else []))


def label_counts(counts: list[tuple[str, int]]) -> str:
    return ", ".join(f"{label} ({count:,})" for label, count in counts)


def view_advice(results: str) -> Text:
    argument = shlex.quote(f"./{results}" if results.startswith("-") else results)
    return plain(f"To browse the results: shoal view {argument}", "cyan")


def check_report(check: ModelCheck) -> RenderableType:
    steps, reference = check.preprocessing, check.reference
    classes = f", {check.classes:,} classes" if check.classes else ""
    facts = {"Model": check.model + classes}
    if check.precision != "none":
        facts["Engine"] = f"{check.engine}, {check.precision}, {check.device}: {check.reason}"
        facts |= preprocessing_facts(steps, check.kind)
        facts["Decoding"] = (
            "exact" if steps.exact else "with shortcuts, unless you pass --precision fp32"
        )
    facts["Compared"] = f"{counted(check.total - check.failed, 'image')} with {reference}"
    heading, rule, clear_cases = _AGREEMENTS[check.compared]
    facts[heading] = _percent(check.agreement) + (f" ({rule})" if rule else "")
    if clear_cases:
        facts["  where it is clear"] = f"{_percent(check.clear_agreement)} ({clear_cases})"
        facts["Score difference"] = f"at most {check.max_score_difference or 0:.4f}"
    if check.min_cosine is not None:
        facts["Least cosine"] = f"{check.min_cosine:.6f}"
    facts["Shoal"] = f"{check.rate:,.1f} images/s"
    if check.precision != "none":
        facts[reference[0].upper() + reference[1:]] = f"{check.pytorch_rate:,.1f} images/s"
        facts["Speed-up"] = f"{check.rate / check.pytorch_rate:.1f}x, start-up left out of both"
    library = reference.removeprefix("plain ")
    lines = [
        f"  {one.path}: {_guess(one.ours)}; {library}: {_guess(one.pytorch)}"
        for one in check.disagreements
    ] or [f"  {path}" for path in check.differing]
    differences = [plain(line) for line in lines[:SHOWN_DISAGREEMENTS]]
    title = [plain("Disagreements:", "yellow")] if differences else []
    return Group(
        fact_table(facts), *title, *differences, *error_lines(check.first_errors, check.failed)
    )


def preprocessing_facts(steps: Preprocessing, kind: str) -> dict[str, str]:
    if not steps.mean:  # a function
        return {}
    if steps.fit == "whole":
        return {"Resize": "by the model itself"}
    facts = {} if kind == "image" else {"Resize": _resize(steps)}
    size = "{} x {} (height x width)".format(*steps.size)
    if facts and steps.fit == "pad":
        facts["Pad"] = f"to {size}, with {'grey' if kind == 'detect' else 'the mean colour'}"
    elif facts and steps.fit != "aspect":
        facts["Crop"] = f"the middle {size}"
    return facts | {"Normalise": f"mean {_numbers(steps.mean)}; std {_numbers(steps.std)}"}


def plain_table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def table_of(
    heads: Sequence[str], rows: Iterable[Sequence[str | Text]], if_empty: str
) -> RenderableType:
    """Make a table. End a header with > for a column of numbers, or ~ for text that may wrap."""
    table = plain_table(
        *(
            Column(
                head.rstrip(">~"),
                justify="right" if head.endswith(">") else "left",
                overflow="fold",
                no_wrap=not head.endswith("~"),
            )
            for head in heads
        )
    )
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return table if table.row_count else plain(if_empty)


def fact_table(facts: Mapping[str, str]) -> Table:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in facts.items():
        table.add_row(plain(name), plain(value))
    return table


def error_lines(first: list[Row], count: int) -> Iterator[Text]:
    if first:
        yield plain(f"The first {len(first)} errors:" if count > len(first) else "Errors:", "red")
        yield from (plain(f"  {row.place}: {row.error}") for row in first)


def _resize(steps: Preprocessing) -> str:
    height, width = steps.resize
    if steps.fit == "center" and height == width:
        return f"the shorter side to {height}, {steps.interpolation}"
    if steps.fit == "aspect":
        return f"the shorter side to {height}, the longer to at most {width}, {steps.interpolation}"
    verb = {"center": "to cover", "squash": "to exactly", "pad": "to fit within"}[steps.fit]
    return f"{verb} {height} x {width}, {steps.interpolation}"


def _guess(prediction: Prediction | Detection) -> str:
    return f"{prediction.label} {prediction.score:.2f}"


def _best_score(score: float) -> str:
    """Format a best score. SigLIP's are often so small that they would show as 0.000."""
    return f"{score:.0e}" if 0 < abs(score) < 0.001 else f"{score:.3f}"


def first_names(names: Sequence[str], limit: int) -> str:
    """Such as "a, b and 3 more"."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _numbers(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values)


def _percent(share: float | None) -> str:
    return "none to compare" if share is None else f"{share:.1%}"
