"""`shoal job ...`."""

import json
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from shoal.cli.options import (
    CLUSTER_MODEL,
    INPUT_HELP,
    MAX_TABLE_ROWS,
    Priority,
    Weight,
    cluster_of,
    command_group,
    global_options,
    with_model_options,
)
from shoal.cli.views.terminal import EXIT_FAILURE, EXIT_SOME_FAILED, Terminal, plain

if TYPE_CHECKING:
    from shoal.client import JobDetails, JobSummary, Written

# The rows that a job's summary covers. Reading more would keep the user waiting for seconds.
SUMMARY_ROWS = 100_000

app = command_group("Run jobs on the cluster, and fetch their rows.")

Job = Annotated[str, Argument(metavar="JOB", help="The job's id or name.")]
SEVERAL_JOBS = Argument(metavar="JOB", help="The ids or names of the jobs.")
Wait = Annotated[bool, Option("--wait", help="Wait until the job ends, and show its progress.")]


@app.command()
@global_options
@with_model_options("result", "job", "inputs", "kind", "model", "engine")
def submit(
    ctx: typer.Context,
    model: Annotated[str, CLUSTER_MODEL],
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT",
            help=f"{INPUT_HELP} They may also be in the store, as store://GLOB.",
        ),
    ],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="A name for the job, to use in other commands."),
    ] = None,
    weight: Weight = 1,
    priority: Priority = 0,
    count: Annotated[
        int | None,
        Option(metavar="N", help="Run exactly N images, repeating the inputs if there are fewer."),
    ] = None,
    wait: Wait = False,
    update: Annotated[
        str | None,
        Option(
            metavar="JOB",
            help="Reuse this job's rows, and compute only the inputs that are new, changed or "
            "failed.",
        ),
    ] = None,
    in_place: Annotated[
        bool,
        Option(
            "--in-place",
            help="Have the nodes read local files at the same path, instead of uploading them.",
        ),
    ] = False,
    upload: Annotated[
        bool,
        Option(
            "--upload",
            help="Upload local files to the store. This is the default if the cluster has "
            "several hosts.",
        ),
    ] = False,
    **options: Any,
) -> None:
    """Start a job on the cluster. It goes on after this command returns.

    Example: shoal job submit resnet50 ~/Pictures --name pictures
    """
    from shoal.cli.views.progress import showing_progress

    terminal: Terminal = ctx.obj
    if in_place and upload:
        ctx.fail("--in-place and --upload exclude each other.")
    terminal.after_interrupt = "; the same command resumes"
    with showing_progress(terminal) as show:
        job = cluster_of(ctx).jobs.submit(
            model,
            inputs,
            name=name,
            weight=weight,
            priority=priority,
            count=count,
            in_place=in_place if in_place or upload else None,
            update=update,
            on_progress=show,
            **options,
        )
    report_start(ctx, job, "Submitted", wait)
    if wait:
        report_end(ctx, wait_for_job(ctx, job.id))


@app.command()
@global_options
def ls(ctx: typer.Context) -> None:
    """List the jobs, oldest first.

    Example: shoal job ls
    """
    from shoal.cli.views.job import job_table

    jobs = cluster_of(ctx).jobs.ls()
    ctx.obj.result([asdict(job) for job in jobs], job_table(jobs))


@app.command()
@global_options
def show(ctx: typer.Context, job: Job) -> None:
    """Show a job's progress, and what it is waiting for.

    Example: shoal job show pictures
    """
    from shoal.cli.views.job import job_report

    found = cluster_of(ctx).jobs.show(job)
    ctx.obj.result(asdict(found), job_report(found, _summary_of(ctx, found)))


@app.command()
@global_options
def wait(ctx: typer.Context, job: Job) -> None:
    """Wait until a job ends.

    Example: shoal job wait pictures
    """
    report_end(ctx, wait_for_job(ctx, job))


@app.command()
@global_options
def results(
    ctx: typer.Context,
    job: Job,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the rows to this .csv, .jsonl, .json or .parquet file, or with - to "
            "stdout as JSON Lines. Without it, a table is printed.",
        ),
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Give the rows so far, even if the job has not ended.")
    ] = False,
) -> None:
    """Print a job's rows or write them to a file, in input order.

    Example: shoal job results pictures -o labels.csv
    """
    from shoal.cli.views.progress import showing_progress
    from shoal.cli.views.results import row_table

    terminal: Terminal = ctx.obj
    jobs = cluster_of(ctx).jobs
    if output not in (None, "-"):
        with showing_progress(terminal) as show:
            written = jobs.results(job, output or "", partial=partial, on_progress=show)
        return _wrote(terminal, written, "")
    if output or terminal.as_json:
        # The first is fetched before anything is printed, so that an error is all there is.
        first = list(islice(records := jobs.records(job, partial=partial), 1))
        return terminal.listing(chain(first, records), map(json.dumps, chain(first, records)))
    rows = list(islice(jobs.rows(job, partial=partial), MAX_TABLE_ROWS + 1))
    terminal.result(None, row_table(rows[:MAX_TABLE_ROWS]) if rows else plain("No rows yet."))
    if len(rows) > MAX_TABLE_ROWS:
        terminal.note(f"These are the first {MAX_TABLE_ROWS:,} rows. -o FILE or -o - gives all.")
    return None


@app.command()
@global_options
def report(
    ctx: typer.Context,
    job: Job,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Write the page to this .html file.")
    ],
) -> None:
    """Write the web page that `shoal report job:NAME` writes.

    Example: shoal job report pictures -o report.html
    """
    from shoal.cli.views.progress import showing_progress

    with showing_progress(ctx.obj) as show:
        written = cluster_of(ctx).jobs.report(job, output, on_progress=show)
    _wrote(ctx.obj, written, "a report on ")


@app.command("set")
@global_options
def set_(
    ctx: typer.Context,
    job: Job,
    batch_size: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Give a worker at most this many images at once. With 0, the model's setting "
            "applies.",
        ),
    ] = None,
    weight: Annotated[
        float | None,
        Option(
            metavar="W",
            help="Give the job this share of the cluster, relative to other jobs' weights.",
        ),
    ] = None,
    priority: Annotated[
        int | None, Option(metavar="N", help="Run the job before all jobs with a lower priority.")
    ] = None,
    skip_missing: Annotated[
        bool,
        Option(
            "--skip-missing",
            help="Give error rows to the inputs whose folder or server has gone, instead of "
            "waiting.",
        ),
    ] = False,
) -> None:
    """Change a job's batch size, weight or priority while it runs.

    Example: shoal job set pictures --priority 1
    """
    from shoal.cli.views.job import settings_text

    now = cluster_of(ctx).jobs.set(
        job, batch_size=batch_size, weight=weight, priority=priority, skip_missing=skip_missing
    )
    skips = " Inputs whose source has gone now get error rows." if skip_missing else ""
    ctx.obj.result(asdict(now), plain(f"{now.name} has {settings_text(now)}.{skips}"))


@app.command()
@global_options
def pause(ctx: typer.Context, job: Job) -> None:
    """Stop a job's work until it is resumed.

    Example: shoal job pause pictures
    """
    _say_state(ctx.obj, cluster_of(ctx).jobs.pause(job))


@app.command()
@global_options
def resume(ctx: typer.Context, job: Job) -> None:
    """Let a paused job continue.

    Example: shoal job resume pictures
    """
    _say_state(ctx.obj, cluster_of(ctx).jobs.resume(job))


@app.command()
@global_options
def cancel(ctx: typer.Context, jobs: Annotated[list[str], SEVERAL_JOBS]) -> None:
    """End jobs permanently. Their rows so far are kept.

    Example: shoal job cancel pictures
    """
    from shoal.cli.views.job import state_lines

    cancelled = cluster_of(ctx).jobs.cancel(jobs)
    facts = [asdict(job) for job in cancelled]
    ctx.obj.result(facts[0] if len(jobs) == 1 else facts, state_lines(cancelled))


@app.command()
@global_options
def retry(ctx: typer.Context, job: Job, wait: Wait = False) -> None:
    """Run a job's failed rows or tasks again.

    Example: shoal job retry pictures --wait
    """
    retried = cluster_of(ctx).jobs.retry(job)
    report_start(ctx, retried, "Retrying", wait)
    if wait:
        report_end(ctx, wait_for_job(ctx, retried.id))


@app.command()
@global_options
def rm(
    ctx: typer.Context,
    jobs: Annotated[list[str] | None, SEVERAL_JOBS] = None,
    ended: Annotated[
        bool, Option("--ended", help="Remove every job that is done, failed or cancelled.")
    ] = False,
    older_than: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="With --ended, remove only the jobs that were submitted at least this long "
            "ago, such as 30d.",
        ),
    ] = None,
) -> None:
    """Delete jobs that have ended, with their rows, logs and checkpoints.

    Example: shoal job rm --ended --older-than 30d
    """
    from shoal.cli.views.job import removal_line

    removed = cluster_of(ctx).jobs.rm(jobs or None, ended=ended, older_than=older_than)
    facts = [asdict(job) for job in removed]
    ctx.obj.result(facts[0] if jobs and len(jobs) == 1 else facts, removal_line(removed))


@app.command()
@global_options
def assignments(ctx: typer.Context) -> None:
    """Show which worker has which batch.

    Example: shoal job assignments
    """
    from shoal.cli.views.job import assignment_table

    batches = cluster_of(ctx).jobs.assignments()
    ctx.obj.result([asdict(batch) for batch in batches], assignment_table(batches))


def report_start(ctx: typer.Context, job: "JobDetails", verb: str, will_wait: bool) -> None:
    text = f"{verb} {job.name} (id {job.id})"
    text += "." if job.kind == "task" else f": {job.done:,} of {job.total:,} {job.unit}s so far."
    waits = f" It waits on {job.waiting_on}." if job.waiting_on not in (None, "its turn") else ""
    if will_wait:
        ctx.obj.note(text + (waits if job.kind == "task" else ""))
    else:
        ctx.obj.result(asdict(job), plain(text + waits))


def wait_for_job(ctx: typer.Context, job: str) -> "JobDetails":
    from shoal.cli.views.job import showing_job

    ctx.obj.after_interrupt = "; the job goes on"
    with showing_job(ctx.obj) as show:
        return cluster_of(ctx).jobs.wait(job, on_progress=show)


def report_end(
    ctx: typer.Context, job: "JobDetails", more: dict[str, object] | None = None
) -> None:
    """Report how a job ended, and exit with its code.

    `more` adds fields to the JSON. If it has any, no summary is printed, so that stdout has only
    the task's output.
    """
    from shoal.cli.views.job import job_ending

    terminal: Terminal = ctx.obj
    facts = asdict(job) | (more or {})
    for note in job.notes:
        terminal.note(note)
    summary = _summary_of(ctx, job) if job.state == "done" else None
    if job.state != "done" or job.failed == job.total:
        how = {"failed": f"failed: {job.error}", "cancelled": "was cancelled"}.get(job.state)
        advice = f"\nSee `shoal task ls {job.id}`; `shoal job retry {job.id}` goes on from there."
        if job.kind != "graph" or job.state != "failed":
            advice = ""
        if summary and summary.first_errors:
            advice = f"; {summary.first_errors[0].place}: {summary.first_errors[0].error}"
        del facts["error"]
        terminal.error(
            f"job {job.name} {how or 'is done, but every input failed'}{advice}", **facts
        )
        raise typer.Exit(EXIT_FAILURE)
    terminal.result(facts, None if more else job_ending(job, summary))
    if job.failed:
        raise typer.Exit(EXIT_SOME_FAILED)


def _summary_of(ctx: typer.Context, job: "JobDetails") -> "JobSummary | None":
    """A summary only adds to what is said of a job, so rows that cannot be read are no error."""
    from shoal.client import ShoalError

    if job.unit == "row" and job.done and not ctx.obj.as_json:
        with suppress(ShoalError):
            return cluster_of(ctx).jobs.summary(job.id, max_rows=SUMMARY_ROWS)
    return None


def _say_state(terminal: Terminal, job: "JobDetails") -> None:
    from shoal.cli.views.job import state_lines

    terminal.result(asdict(job), state_lines([job]))


def _wrote(terminal: Terminal, written: "Written", what: str) -> None:
    from shoal.cli.views.results import counted

    rows = counted(written.rows, "row") + (
        f" of {written.total:,}" if written.rows < written.total else ""
    )
    errors = f"; {written.failed:,} failed" if written.failed else ""
    text = f"Wrote {what}{rows} to {written.path}{errors}."
    terminal.result(asdict(written) | {"path": str(written.path)}, plain(text))
