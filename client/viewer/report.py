"""`shoal report`: choosing the rows that a report shows, and making their thumbnails."""

from base64 import b64encode
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from shoal.client.errors import UsageError
from shoal.client.outputs.files import WholeFile
from shoal.client.progress import ProgressReporter
from shoal.client.query.columns import StoredRow
from shoal.client.query.row_images import is_member
from shoal.client.query.selection import RowSelection
from shoal.client.results.types import Progress
from shoal.vision.hardware import usable_cores
from shoal.vision.images.inputs import BadImage

from .indexed_results import IndexedResults
from .report_page import ReportContent, report_page
from .results import ReportFile

ATTENTION_PHOTOS = 16
SHOWN_ERRORS = 200
REPORT_PX = 200


def report_file(path: Path) -> WholeFile:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the report {path} must end in .html")
    return WholeFile(path)


def write_report(
    indexed: IndexedResults, file: WholeFile, max_photos: int, reporter: ProgressReporter
) -> ReportFile:
    results, queries = indexed.results, indexed.queries
    while indexed.load_more():
        reporter.progress(Progress("reading", results.groups.rows))
    indexed.require_matching_truth()

    def rows_of(selection: RowSelection, limit: int) -> list[StoredRow]:
        positions = queries.positions(selection, limit=limit)
        return list(results.groups.take(positions, results.small_columns))

    has_truth, attention = bool(indexed.model_names()), min(ATTENTION_PHOTOS, max_photos)
    least_sure = rows_of(RowSelection(status="ok", sort="score"), attention)
    # A mask's score is a share of its pixels, and says nothing of confidence.
    doubts = [one for one in least_sure if one.row.score is not None and results.kind != "segment"]
    mistakes = rows_of(RowSelection(is_mistake=True, sort="-score"), attention * has_truth)
    grid = list(results.groups.take(queries.spread_sample(max_photos), results.small_columns))
    shown = list({one.position: one for one in (*mistakes, *doubts, *grid)}.values())
    content = ReportContent(
        results=results,
        statuses=queries.status_counts(RowSelection()),
        labels=queries.label_counts(RowSelection()),
        pairs=queries.pair_counts(RowSelection()) if has_truth else {},
        errors=rows_of(RowSelection(status="error"), SHOWN_ERRORS),
        mistakes=mistakes,
        doubts=doubts,
        grid=grid,
        truths=indexed.true_classes(shown),
        pictures=_data_urls(indexed, shown, reporter),
    )
    text = "\n".join(report_page(content)) + "\n"
    file.make(lambda draft: draft.write_text(text, encoding="utf-8"))
    failed = content.statuses["error"]
    return ReportFile(file.path, content.statuses["ok"] + failed, failed, len(grid))


def _data_urls(
    indexed: IndexedResults, rows: Iterable[StoredRow], reporter: ProgressReporter
) -> dict[int, list[str]]:
    """Return by position the row's thumbnail, and then that of its output image if it has one."""
    thumbnails, is_mask = indexed.thumbnails, indexed.results.kind == "segment"

    def urls_of(stored: StoredRow) -> list[str]:
        urls = []
        with suppress(BadImage):
            urls.append(_data_url("jpeg", thumbnails.small(stored, REPORT_PX)))
            output = thumbnails.output(stored, REPORT_PX, is_mask)
            urls.append(_data_url("png" if is_mask else "jpeg", output))
        return urls

    ordered, made = sorted(rows, key=lambda stored: stored.position), dict[int, list[str]]()
    pool = ThreadPoolExecutor(usable_cores())
    try:
        # A container's members are quickest to read one after another, in their order.
        each = (map if any(map(is_member, ordered)) else pool.map)(urls_of, ordered)
        for stored, urls in zip(ordered, each, strict=True):
            made[stored.position] = urls
            reporter.progress(Progress("writing", len(ordered), len(made)))
    finally:
        pool.shutdown(cancel_futures=True)
    return made


def _data_url(format: str, content: bytes) -> str:
    return f"data:image/{format};base64,{b64encode(content).decode()}"
