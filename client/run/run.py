"""`shoal run`: one job, on a node that lives no longer than the call."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from shoal.bus import Refused
from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.folders import as_path
from shoal.client.inputs.arguments import Inputs
from shoal.client.inputs.sources import FolderGone
from shoal.client.models.prepare import ModelPreparation
from shoal.client.options import Model, Options, PathLike, model_text
from shoal.client.outputs.files import Output
from shoal.client.outputs.pictures import destination_for
from shoal.client.progress import ProgressReporter
from shoal.client.results.rows import RowCounts
from shoal.client.results.run_record import run_record
from shoal.client.results.types import Calibration, Progress, RunResult
from shoal.vision.kinds import KINDS
from shoal.vision.loaders.model_spec import UnknownModel
from shoal.vision.records import PreparedModel

from .local_job import LocalJob
from .resume import save_unfinished_rows
from .run_folder import RunFolder, run_folder, state_path


def run(
    model: Model,
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    fresh: bool = False,
    max_rows: int | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_note: Callable[[str], None] | None = None,
    **options: Any,
) -> RunResult:
    """Run the model on the inputs, and write a row for each to `output`.

    Without an output the rows are returned, and more than `max_rows` inputs are refused. With one,
    the same call computes only the inputs that have no row yet, unless `fresh` is set. An input
    that fails gets an error row and raises nothing. `Options` lists the other arguments. The
    callbacks run on the caller's thread.
    """
    began = time.monotonic()
    checked, reporter = Options(**options), ProgressReporter(on_progress, on_note)
    # A fault in --pictures is named before one in -o.
    destination_for(model, KINDS[checked.kind or "classify"], checked, has_store=False)
    file = None if output is None else Output(as_path(output))
    own_files = {os.path.realpath(p) for p in (file.path, state_path(file.path))} if file else set()
    for role, path in {
        "model": model_text(model),
        "weights": checked.weights,
        "labels": checked.labels,
        "labels of --then": checked.then_labels,
    }.items():
        if path and os.path.realpath(as_path(path)) in own_files:
            raise UsageError(f"{path} is both the {role} and the output")
    counts = RowCounts()
    with public_errors(), ExitStack() as held:
        try:
            preparation = ModelPreparation.of(model, checked, reporter)
        except UnknownModel as error:
            raise ShoalError(
                f"{error} A name from `shoal model add` is the cluster's: use `shoal job submit`."
            ) from None
        held.callback(preparation.close)
        job = LocalJob(model, inputs, checked, reporter, own_files, preparation)
        with run_folder(file.path if file else None) as folder, _as_disk_error(folder):
            with closing(job):
                _prepare(job, folder, fresh, None if file else max_rows)
                folder.worth_keeping = not folder.is_temporary
                record = run_record(model_text(model), checked, job.settings.model, job.labels)
                with _naming_the_state(folder, ShoalError, Refused):
                    job.compute()
                    reporter.progress(Progress("writing", job.total, job.total, job.count_failed()))
                    rows, dropped = job.rows(), job.count_dropped()
                    if file:
                        file.write_blocks(rows, counts, folder.draft, record)
                    kept_rows = None if file else list(map(counts.add, rows.rows()))
                if cache := job.listing.expander.cache:
                    cache.drop_unused()
            if file:
                folder.keep_finished_rows(record)
    seconds, prepared, reused = time.monotonic() - began, job.settings.model, job.planner.counts
    return RunResult(
        total=job.total,
        done=counts.rows,
        failed=counts.failed,
        resumed=reused["resumed"],
        seconds=seconds,
        rate=(job.total - reused["resumed"]) / seconds,
        engine=prepared.engine,
        precision=prepared.precision,
        device=prepared.device,
        workers=job.plan.workers if job.status else 0,
        calibration=_calibration(prepared),
        skipped=dict(job.listing.skipped),
        commonest_labels=counts.commonest_labels(),
        first_errors=counts.first_errors,
        output=file.path if file else None,
        rows=kept_rows,
        pictures=Path(job.destination.prefix) if job.destination else None,
        assumed_bits=dict(counts.assumed_bits),
        kind=prepared.kind,
        revision=prepared.source.revision or None,
        detections=counts.detections if prepared.detector else None,
        columns=[column.name for column in rows.columns],
        new=reused["new"],
        changed=reused["changed"],
        retried=reused["retried"],
        duplicates=job.status.duplicates if job.status else 0,
        dropped=dropped,
        recomputed=counts.recomputed,
        _columns=tuple(rows.columns),
        _record=record,
    )


def _prepare(job: LocalJob, folder: RunFolder, fresh: bool, max_rows: int | None) -> None:
    """Do all that comes before computing. `fresh` drops the rows only once nothing is amiss."""
    if fresh:
        folder.forget_listings()
    with _naming_the_state(folder, ShoalError, Refused):
        if not fresh:
            save_unfinished_rows(folder)
        job.list_inputs(folder, max_rows)
        job.check_inputs(fresh)
    with _naming_the_state(folder, FolderGone):
        job.prepare_model(fresh)
        if fresh:
            folder.forget_rows()
        job.find_earlier_rows()


@contextmanager
def _as_disk_error(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a callback's own
            raise
        raise ShoalError(f"cannot use {error.filename or folder.path}: {error.strerror}") from error


@contextmanager
def _naming_the_state(folder: RunFolder, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        if folder.is_temporary or not folder.worth_keeping or isinstance(error, UsageError):
            raise
        kept = f"The rows so far are kept in {folder.path}"
        if isinstance(error, FolderGone):
            raise FolderGone(error.cause, f"{kept}.") from error
        raise ShoalError(f"{error}\n{kept}; remove that to start afresh.") from error


def _calibration(model: PreparedModel) -> Calibration | None:
    if (trial := model.calibration) is None:
        return None
    return Calibration(
        images=trial.images,
        tested=trial.tested,
        agreement=trial.agreed / trial.tested if trial.tested else None,
        recomputed_share=trial.recomputed_share,
        mean_score_error=trial.mean_score_error,
        max_score_error=trial.max_score_error,
        cosine=trial.cosine,
        speedup=trial.speedup,
    )
