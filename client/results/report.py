"""A job's report: one HTML page that needs no other file, and runs no script."""

import html
import os
from collections.abc import Iterable, Iterator, Mapping

from shoal.client.jobs.reader import LocatedRow
from shoal.client.jobs.results import JobDetails

from .report_summary import ReportSummary

CHARTED_LABELS = 30

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8882; --dim: light-dark(#5b6470, #a3acb8); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 66rem;
  margin: 2rem auto; padding: 0 1rem; }
h1, h2, h3, p, td { overflow-wrap: anywhere; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid var(--faint); }
h3 { margin: 1.2rem 0 .4rem; }
p, small { color: var(--dim); font-weight: normal; }
table { border-collapse: collapse; width: 100%; }
td, th { padding: .15rem .8rem .15rem 0; text-align: left; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; width: 1%; }
.track { width: 55%; }
.bar { height: .9rem; min-width: 2px; border-radius: 2px; background: #2f7fc1; }
.errors td { border-top: 1px solid var(--faint); vertical-align: top; }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr));
  gap: .8rem; }
figure { margin: 0; min-width: 0; }
img, .absent { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain;
  background: var(--faint); border-radius: 4px; }
.absent { align-content: center; text-align: center; color: var(--dim); }
figcaption > * { display: block; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
</style>"""


def page(job: JobDetails, digest: ReportSummary, pictures: Mapping[int, str]) -> Iterator[str]:
    yield _HEAD
    yield f"<title>{_text(job.name)}: Shoal report</title>"
    yield f"<h1>{_text(job.name)}</h1>"
    part = f" of {job.total:,} so far; the job is {job.state}" if job.state != "done" else ""
    made = f"Labels: {len(digest.labels):,}." if digest.labels else ""
    if job.pictures:
        made = f"Pictures: {_text(job.pictures)}"
    precision = "" if job.precision == "none" else f" in {job.precision}"
    yield (
        f"<p>{_text(job.model)}{precision}. Rows: {digest.rows:,}{part}. "
        f"Errors: {digest.failed:,}. {made}</p>"
    )
    if digest.labels:
        yield "<h2>Labels</h2>"
        if job.kind == "detect":
            yield "<p>Each image counts once, under the detector's label for its best box.</p>"
        yield from _histogram(digest)
        yield "<h2>The most confident, by label</h2>"
        for label, examples in digest.examples.items():
            yield f"<h3>{_text(label)} <small>{digest.labels[label]:,}</small></h3>"
            yield from _gallery(examples, pictures, ranks=1)
        yield "<h2>The least confident</h2>"
        yield from _gallery(digest.doubts, pictures, ranks=2)
    yield "<h2>Errors</h2>"
    yield from _errors(digest)


def _histogram(digest: ReportSummary) -> Iterator[str]:
    commonest, total = digest.labels.most_common(CHARTED_LABELS), digest.labels.total()
    yield "<table>"
    for label, count in commonest:
        yield (
            f'<tr><td>{_text(label)}<td class="number">{count:,}'
            f'<td class="number">{count / total:.1%}<td class="track">'
            f'<div class="bar" style="width: {count / commonest[0][1]:.1%}"></div>'
        )
    yield "</table>"
    if rest := total - sum(count for _, count in commonest):
        others = len(digest.labels) - len(commonest)
        yield f"<p>Other labels: {others:,}, with {rest / total:.1%} of the images.</p>"


def _gallery(shown: Iterable[LocatedRow], pictures: Mapping[int, str], ranks: int) -> Iterator[str]:
    yield '<div class="pictures">'
    for row in (found.row for found in shown):
        picture = '<div class="absent">not readable here</div>'
        if url := pictures.get(row.index):
            picture = f'<img src="{url}" alt="{_text(row.label or "")}">'
        guesses = (
            f"<span>{prediction.score:.0%} {_text(prediction.label)}</span>"
            for prediction in (row.top or [])[:ranks]
        )
        name = f"<small>{_text(os.path.basename(row.place))}</small>"
        yield (
            f'<figure title="{_text(row.place)}">{picture}'
            f"<figcaption>{''.join(guesses)}{name}</figcaption></figure>"
        )
    yield "</div>"


def _errors(digest: ReportSummary) -> Iterator[str]:
    if not digest.errors:
        yield "<p>None.</p>"
        return
    yield '<table class="errors"><tr><th class="number">Index<th>Path<th>Error'
    for row in (found.row for found in digest.errors):
        cells = f"<td>{_text(row.place)}<td>{_text(row.error or '')}"
        yield f'<tr><td class="number">{row.index}{cells}'
    yield "</table>"
    if more := digest.failed - len(digest.errors):
        yield f"<p>And {more:,} more, which <code>shoal job results</code> has.</p>"


def _text(text: str) -> str:
    return html.escape("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))
