"""A report's HTML: one page that needs no other file. Only filters and sorting need its script."""

import hashlib
import html
import json
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files

from shoal.client.analysis.class_metrics import PairCounts
from shoal.client.query.columns import StoredRow
from shoal.client.query.labels import labels_of
from shoal.client.query.result_set import ResultSet
from shoal.client.results.types import Row

from .row_json import TILE_BOXES, TILE_VALUES, values_of

OPEN_ERRORS = 5
LISTED_LABELS = 24
LISTED_CONFUSIONS = 5
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_WORDS_BOX = """<input type="search" name="words" placeholder="Filter by label or path"
  aria-label="Filter by label or path">"""
_ORDERS = """<select name="order" aria-label="Order">
  <option value="">By label
  <option value="1">Least confident first
  <option value="-1">Most confident first
</select>"""


@dataclass(frozen=True)
class ReportContent:
    results: ResultSet
    statuses: dict[str, int]
    labels: Counter[str]
    # Empty unless the true classes are known.
    pairs: PairCounts
    errors: list[StoredRow]
    mistakes: list[StoredRow]
    doubts: list[StoredRow]
    grid: list[StoredRow]
    # By position.
    truths: dict[int, str]
    pictures: dict[int, list[str]]


def report_page(content: ReportContent) -> Iterator[str]:
    style = "".join(map(_page_file, ["common.css", "report.css"]))
    script, title = _page_file("report.js"), _text(content.results.title)
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{digest}'"
    yield '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    yield f"<title>{title}: Shoal report</title>\n<style>{style}</style>"
    yield f'<body data-kind="{_text(content.results.kind)}">\n<h1>{title}</h1>'
    yield f'<p class="dim">{_summary(content)}</p>'
    yield from _errors(content)
    if content.mistakes:
        yield from _mistakes(content)
    if content.doubts:
        yield "<h2>The least confident</h2>"
        yield from _gallery(content.doubts, content)
    if content.labels:
        yield from _labels(content)
    if content.grid:
        yield from _grid(content)
    yield f"<script>{script}</script>"


def _summary(content: ReportContent) -> str:
    record, job, statuses = content.results.record, content.results.job, content.statuses
    precision = f" in {record.precision}" if record.precision not in ("", "none") else ""
    part = f" of {job.total:,}; the job is {job.state}" if job and job.state != "done" else ""
    facts = [f"{_text(record.model)}{precision}"] if record.model else []
    facts += f"Rows: {statuses['ok'] + statuses['error']:,}{part}", f"Errors: {statuses['error']:,}"
    if content.labels:
        facts.append(f"Labels: {len(content.labels):,}")
        facts += [f"Without a label: {statuses['unlabelled']:,}"] if statuses["unlabelled"] else []
    if count := sum(content.pairs.values()):
        right = sum(n for (truth, label), n in content.pairs.items() if truth == label)
        facts.append(f"Accuracy: {right / count:.1%} of {count:,}")
    return ". ".join(facts) + "."


def _errors(content: ReportContent) -> Iterator[str]:
    def table(errors: list[StoredRow]) -> str:
        rows = (f"<tr><td>{_text(one.row.place)}<td>{_text(one.row.error)}" for one in errors)
        return f'<table class="errors">{"".join(rows)}</table>'

    if content.errors:
        yield "<h2>Errors</h2>"
        yield table(content.errors[:OPEN_ERRORS])
    if rest := content.errors[OPEN_ERRORS:]:
        more = content.statuses["error"] - OPEN_ERRORS
        summary = f"{more:,} more" if more == len(rest) else f"{len(rest):,} of the {more:,} others"
        yield f"<details><summary>{summary}</summary>{table(rest)}</details>"


def _mistakes(content: ReportContent) -> Iterator[str]:
    wrong = Counter({pair: n for pair, n in sorted(content.pairs.items()) if pair[0] != pair[1]})
    commonest = "; ".join(
        f"{_text(truth)} taken for {_text(label)} ({count:,})"
        for (truth, label), count in wrong.most_common(LISTED_CONFUSIONS)
    )
    yield "<h2>The most confident mistakes</h2>"
    yield f'<p class="dim">Mistakes: {wrong.total():,}. The commonest: {commonest}.</p>'
    yield from _gallery(content.mistakes, content)


def _labels(content: ReportContent) -> Iterator[str]:
    commonest = sorted(content.labels.items(), key=lambda pair: (-pair[1], pair[0]))
    yield '<h2>Labels</h2>\n<div class="label-bars">'
    for label, count in commonest[:LISTED_LABELS]:
        yield (
            f'<button type="button" value="{_text(label)}" style="--share: '
            f'{count / commonest[0][1]:.1%}"><span>{_text(label)}</span>{count:,}</button>'
        )
    yield "</div>"
    if more := len(commonest[LISTED_LABELS:]):
        yield f'<p class="dim">Other labels: {more:,}.</p>'


def _grid(content: ReportContent) -> Iterator[str]:
    yield '<h2 id="photos">Photos</h2>'
    if len(content.grid) < content.statuses["ok"]:
        spread = ", drawn from each label in turn" if content.labels else ""
        yield (
            f'<p class="dim">A sample of {len(content.grid):,} of the {content.statuses["ok"]:,}'
            f"{spread}. <code>shoal view</code> shows them all.</p>"
        )
    yield '<form id="filter" hidden>'
    yield _WORDS_BOX
    if content.labels:
        shown = {label for one in content.grid for label in _labels_of(one.row, content)}
        options = "".join(
            f'<option value="{_text(label)}">{_text(label)}'
            for label in sorted(shown, key=str.lower)
        )
        yield '<select name="label" aria-label="Label"><option value="">All labels'
        yield f"{options}</select>{_ORDERS}"
    yield '<output class="dim" name="count"></output></form>'
    yield from _gallery(content.grid, content, ' id="grid"')


def _gallery(rows: Iterable[StoredRow], content: ReportContent, id: str = "") -> Iterator[str]:
    yield f'<div class="grid"{id}>'
    for position, row, _ in rows:
        labels = json.dumps([_printable(label) for label in _labels_of(row, content)])
        facts = f'data-labels="{html.escape(labels)}" data-score="{row.score or 0}"'
        truth = content.truths.get(position)
        is_wrong = truth is not None and truth not in _labels_of(row, content)
        name = row.place.replace("::", "/").rpartition("/")[2]
        second = f'<span class="name wrong">is {_text(truth)}</span>' if is_wrong else ""
        yield (
            f'<figure class="tile" title="{_text(row.place)}" {facts}>'
            f'<div class="frame">{_picture(row, content.pictures.get(position, []))}</div>'
            f"<figcaption>{_headline(row)}{second or f'<span class=name>{_text(name)}</span>'}"
            "</figcaption></figure>"
        )
    yield "</div>"


def _labels_of(row: Row, content: ReportContent) -> list[str]:
    return list(labels_of(row, content.results.has_several_labels))


def _headline(row: Row) -> str:
    values = list(values_of(row).items())[:TILE_VALUES]
    text = row.label or ", ".join(f"{name} {value}" for name, value in values)
    score = ""
    if row.score is not None:
        score = f"{row.score:.2f}" if 0.005 <= row.score <= 1 else f"{row.score:.2g}"
    return f'<span class="label">{_text(text)}</span><span class="score">{score}</span>' * bool(
        text
    )


def _picture(row: Row, urls: list[str]) -> str:
    if not urls:
        return '<span class="placeholder">Not readable here</span>'
    parts = [f'<img src="{urls[0]}" alt="" loading="lazy">']
    parts += (f'<img class="output" src="{url}" alt="" loading="lazy">' for url in urls[1:])
    if row.detections and row.width and row.height:
        boxes = (found.box for found in row.detections[:TILE_BOXES])
        rectangles = "".join(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{right - x:.1f}" height="{bottom - y:.1f}"/>'
            for x, y, right, bottom in boxes
        )
        parts.append(f'<svg viewBox="0 0 {row.width:d} {row.height:d}">{rectangles}</svg>')
    return "".join(parts)


def _page_file(name: str) -> str:
    return (files(__package__) / "page" / name).read_text("utf-8")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _text(text: str | None) -> str:
    return html.escape(_printable(text or ""))
