"""The operations on results: `view`, `report`, `search`, `duplicates`, `evaluate` and `export`.

Each takes RESULTS: the path of a file that Shoal wrote, "job:NAME", a `JobInfo` or a `RunResult`.
A job is looked for in `cluster`, or else in the default cluster. The work needs Arrow, NumPy or
DuckDB, so its modules are imported only when it begins.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from shoal.client.analysis.results import Accuracy, DuplicateGroup, Match
from shoal.client.errors import ShoalError, UsageError, require_whole
from shoal.client.exports.results import ExportFormat, ExportResult, SidecarNames
from shoal.client.folders import as_path
from shoal.client.jobs.results import JobInfo
from shoal.client.options import Model, PathLike
from shoal.client.progress import ProgressReporter
from shoal.client.viewer.results import REPORT_PHOTOS, ReportFile, Viewer

from .types import Progress, RunResult

if TYPE_CHECKING:
    from shoal.client.cluster import Cluster
    from shoal.client.query.result_set import ResultSet

MAX_REPORT_PHOTOS = 20_000

Results = PathLike | JobInfo | RunResult
OnProgress = Callable[[Progress], None] | None
OnNote = Callable[[str], None] | None


@contextmanager
def view(
    results: Results,
    *,
    port: int = 0,
    no_open: bool = False,
    truth: PathLike | None = None,
    truth_column: str | None = None,
    cluster: "Cluster | None" = None,
) -> Iterator[Viewer]:
    """Serve a page of the results on this machine, within a `with` block."""
    from shoal.client.query.result_set import open_results
    from shoal.client.viewer.indexed_results import indexed
    from shoal.client.viewer.server import listening, serving

    require_whole("--port", port, 0, 65535)
    with ExitStack() as held:
        listener = held.enter_context(listening(port))
        opened = held.enter_context(open_results(results, _or_default(cluster)._connect, True))
        with_index = held.enter_context(indexed(opened, _path_of(truth, "--truth"), truth_column))
        yield held.enter_context(serving(with_index, listener, opens=not no_open))


def report(
    results: Results,
    output: PathLike,
    *,
    max_photos: int = REPORT_PHOTOS,
    truth: PathLike | None = None,
    truth_column: str | None = None,
    cluster: "Cluster | None" = None,
    on_progress: OnProgress = None,
    on_note: OnNote = None,
) -> ReportFile:
    """Write one HTML file with what needs attention, and a grid of up to `max_photos` rows."""
    from shoal.client.viewer.indexed_results import indexed
    from shoal.client.viewer.report import report_file, write_report

    require_whole("--max-photos", max_photos, 0, MAX_REPORT_PHOTOS)
    file, reporter = report_file(as_path(output)), ProgressReporter(on_progress, on_note)
    with (
        _loaded(results, cluster, reporter) as opened,
        indexed(opened, _path_of(truth, "--truth"), truth_column) as with_index,
    ):
        return write_report(with_index, file, max_photos, reporter)


def search(
    results: Results,
    text: str | None = None,
    *,
    like: Any = None,
    top_k: int = 20,
    model: Model | None = None,
    cluster: "Cluster | None" = None,
    on_progress: OnProgress = None,
    on_note: OnNote = None,
) -> list[Match]:
    """Return the rows that are nearest to some words, or to the image `like`, best first.

    `model` embeds the query, instead of the model that the results record.
    """
    from shoal.client.analysis.search import find_matches

    if (text is None) == (like is None):
        raise UsageError("give either words to search for, or --like IMAGE")
    require_whole("--top-k", top_k, 1, 10**9)
    with _loaded(results, cluster, ProgressReporter(on_progress, on_note)) as opened:
        return find_matches(opened, text, like, top_k, model, _or_default(cluster).predict)


def duplicates(
    results: Results,
    *,
    threshold: float | None = None,
    cluster: "Cluster | None" = None,
    on_progress: OnProgress = None,
    on_note: OnNote = None,
) -> list[DuplicateGroup]:
    """Return the groups of resized and recompressed copies, the largest first.

    With a `threshold`, rows are grouped by the cosine of their embeddings alone.
    """
    from shoal.client.analysis.duplicates import find_duplicates

    if threshold is not None and not 0 < threshold <= 1:
        raise UsageError("--threshold is a cosine, so it must be above 0 and at most 1")
    reporter = ProgressReporter(on_progress, on_note)
    with _loaded(results, cluster, reporter) as opened:
        return find_duplicates(opened, threshold, reporter)


def evaluate(
    results: Results,
    *,
    truth: PathLike | None = None,
    truth_column: str | None = None,
    cluster: "Cluster | None" = None,
    on_progress: OnProgress = None,
    on_note: OnNote = None,
) -> Accuracy:
    """Compare labels with true classes, or boxes with a COCO file. This is `shoal eval`.

    Without `truth` or `truth_column`, an image's true class is the name of its folder.
    """
    from shoal.client.analysis.evaluation import evaluate_results

    reporter = ProgressReporter(on_progress, on_note)
    with _loaded(results, cluster, reporter) as opened:
        return evaluate_results(opened, _path_of(truth, "--truth"), truth_column, reporter)


def export(
    results: Results,
    to: ExportFormat,
    output: PathLike | None = None,
    *,
    min_score: float | None = None,
    copy: bool = False,
    sidecar_names: SidecarNames = "auto",
    overwrite: bool = False,
    dry_run: bool = False,
    cluster: "Cluster | None" = None,
    on_progress: OnProgress = None,
    on_note: OnNote = None,
) -> ExportResult:
    """Write the results as folders by label, COCO, YOLO, MegaDetector's JSON or XMP sidecars."""
    from shoal.client.exports.export import ResultsExport
    from shoal.client.exports.formats import run_export

    for flag, value, choices in (
        ("--to", to, ExportFormat),
        ("--sidecar-names", sidecar_names, SidecarNames),
    ):
        if value not in get_args(choices):
            raise UsageError(f"{flag} must be {' or '.join(get_args(choices))}")
    if min_score is not None and not math.isfinite(min_score):
        raise UsageError("--min-score must be a number")
    if copy and to not in ("folders", "yolo"):
        raise UsageError("--copy goes with --to folders or --to yolo")
    if overwrite and to in ("folders", "xmp"):
        raise UsageError(f"--to {to} replaces nothing, so --overwrite is not for it")
    if sidecar_names != "auto" and to != "xmp":
        raise UsageError("--sidecar-names goes with --to xmp")
    place, reporter = _path_of(output, "-o"), ProgressReporter(on_progress, on_note)
    with _loaded(results, cluster, reporter) as opened:
        return run_export(
            to,
            ResultsExport(
                opened, place, min_score, copy, sidecar_names, overwrite, dry_run, reporter
            ),
        )


@contextmanager
def _loaded(
    results: Results, cluster: "Cluster | None", reporter: ProgressReporter
) -> Iterator["ResultSet"]:
    from shoal.client.query.result_set import open_results

    with open_results(results, _or_default(cluster)._connect) as opened:
        opened.load_all(reporter)
        if not (opened.groups.rows or opened.job):
            raise ShoalError(f"{opened.name} has no rows")
        yield opened


def _or_default(cluster: "Cluster | None") -> "Cluster":
    from shoal.client.cluster import Cluster  # which imports this module

    return cluster or Cluster()


def _path_of(given: PathLike | None, flag: str) -> Path | None:
    if given == "":  # an unset shell variable must not stand for the working folder
        raise UsageError(f"{flag} is empty")
    return None if given is None else as_path(given)
