"""Jobs and workers, formatted for the terminal. All of it fits 80 columns."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import astuple

from rich.console import Group, RenderableType
from rich.text import Text

from shoal.client import (
    BatchAssignment,
    Demo,
    JobDetails,
    JobInfo,
    JobSummary,
    ModelStats,
    Overview,
    WorkerInfo,
)

from .progress import Frame, eta, showing
from .results import (
    counted,
    error_lines,
    fact_table,
    first_names,
    label_counts,
    table_of,
    view_advice,
    when,
)
from .terminal import Terminal, plain

LEAST_BAR_CELLS = 10
MOST_BAR_CELLS = 60
LEAST_NAME_CELLS = 16
# The width that the rate, the share, the time left and the spaces take in a job's line in `top`.
PACE_CELLS = 36
SPARKS = " ▁▂▃▄▅▆▇█"
# The most lines that jobs and batches take in `top`, if the screen's height is not given.
WORK_LINES = 30
SHOWN_REMOVED = 10

STYLES = {"running": "green", "paused": "yellow", "failed": "red", "cancelled": "dim"}


def showing_job(terminal: Terminal) -> AbstractContextManager[Callable[[JobInfo], None]]:
    told: set[str | None] = {None, "its turn"}

    def frame(job: JobInfo) -> Frame:
        if job.waiting_on not in told:
            told.add(job.waiting_on)
            terminal.note(f"{job.name} waits on {job.waiting_on}")
        figures = (
            f"{_progress(job)}  {_brief_rate(job)}  ETA {eta(job.eta_s)}  {job.failed:,} failed"
        )
        return Frame(job.state.capitalize(), figures, job.done, job.total)

    return showing(terminal, frame)


def job_table(jobs: list[JobInfo]) -> RenderableType:
    rows = (
        (
            job.id,
            job.name,
            job.model or f"({job.kind})",
            Text(job.state, STYLES.get(job.state, "")),
            _progress(job),
            f"{job.failed:,}",
            _rate(job).partition(" ")[0],
        )
        for job in jobs
    )
    heads = "id", "name~", "model~", "state", "done>", "failed>", "per second>"
    return table_of(heads, rows, "No jobs. `shoal job submit` starts one.")


def state_lines(jobs: list[JobDetails]) -> RenderableType:
    lines = (
        f"{job.name} is {job.state}, with {job.done:,} of {job.total:,} {job.unit}s."
        for job in jobs
    )
    return Group(*map(plain, lines))


def removal_line(jobs: list[JobInfo]) -> RenderableType:
    if not jobs:
        return plain("No job to remove.")
    if len(jobs) == 1:
        return plain(f"Removed {jobs[0].name}.")
    names = first_names([job.name for job in jobs], SHOWN_REMOVED)
    return plain(f"Removed {len(jobs):,} jobs: {names}.")


def _engine(engine: str, precision: str) -> str:
    return engine if precision == "none" else f"{engine} in {precision}"


def _ran_on(job: JobDetails) -> str:
    nodes: dict[str, list[str]] = {}
    for node, used in sorted(job.ran_on.items()):
        how = f"{_engine(used.engine, used.precision)} on the {used.device.upper()}"
        nodes.setdefault(how, []).append(node)
    return "; ".join(f"{', '.join(names)}: {how}" for how, names in nodes.items())


def job_report(job: JobDetails, summary: JobSummary | None = None) -> RenderableType:
    version = f", version {job.model_version}" if job.model_version else ""
    facts = {
        "Job": f"{job.name} (id {job.id}), submitted {when(job.submitted_at)}",
        "State": job.state + (f": {job.error}" if job.error else ""),
        "Waits on": job.waiting_on,
        "Model": f"{job.model}{version}; {_engine(job.engine, job.precision)}" if job.model else "",
        "Revision": job.revision,
        "Part of": job.parent and f"job {job.parent}",
        f"{job.unit.capitalize()}s": f"{_progress(job)}; {job.failed:,} failed",
        "Not computed": _not_computed(job),
        "Rate": _rate(job)
        + (
            f", with {job.share:.0%} of the workers' time; ETA {eta(job.eta_s)}"
            if job.eta_s
            else ""
        ),
        "Pictures": job.pictures,
        "Settings": settings_text(job),
        "Ran on": _ran_on(job),
        **{f"Not on {node}": reason for node, reason in job.obstacles.items()},
        "Notes": "\n".join(job.notes),
        "To go on": f"without those inputs: `shoal job set {job.id} --skip-missing`"
        if ": cannot read " in (job.waiting_on or "")
        else "",
    }
    table = fact_table({name: fact for name, fact in facts.items() if fact})
    return Group(table, *_summary_lines(job, summary))


def _summary_lines(job: JobDetails, summary: JobSummary | None) -> Iterator[Text]:
    if not summary:
        return
    if summary.commonest_labels and job.total > 1:
        part = f" in the first {summary.rows:,} rows" if summary.rows < job.done else ""
        yield plain(f"Commonest labels{part}: {label_counts(summary.commonest_labels)}")
    yield from error_lines(summary.first_errors, job.failed)


def _not_computed(job: JobDetails) -> str:
    counts = {"kept from an earlier job": job.resumed, "identical to others": job.duplicates}
    return ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)


def settings_text(job: JobDetails) -> str:
    how = f"policy {job.policy}" if job.policy else f"batch size {job.batch_size or 'automatic'}"
    return f"weight {job.weight:g}, priority {job.priority}" + (
        f", {how}" if job.unit != "round" else ""
    )


def job_ending(job: JobDetails, summary: JobSummary | None = None) -> RenderableType:
    failed = f", {job.failed:,} failed" if job.failed else ""
    rate = f" ({_rate(job)})" if _rate(job) else ""
    text = f"{job.name} is done: {counted(job.total, job.unit)}{failed}{rate}."
    if saved := _not_computed(job):
        text += f" Not computed: {saved}."
    advice = f"`shoal job results {job.id} -o FILE.csv` writes them."
    if job.unit == "task":
        advice = f"`shoal task ls {job.id}` shows how each went."
    if job.unit == "round":
        advice = (
            "`shoal model ls` lists what it has added, for `shoal job submit` and `shoal serve`."
        )
    headline = plain(text, "bold yellow" if failed else "bold green")
    to_view = [view_advice(f"job:{job.id}")] if job.unit == "row" else []
    return Group(headline, *_summary_lines(job, summary), plain(advice), *to_view)


def assignment_table(batches: list[BatchAssignment]) -> RenderableType:
    rows = (
        (
            batch.node,
            str(batch.pid or "queued"),
            batch.name,
            f"{batch.first:,}",
            f"{batch.count:,}",
            f"{batch.done:,}",
        )
        for batch in batches
    )
    heads = "node~", "worker>", "job~", "first>", "images>", "done>"
    return table_of(heads, rows, "No batch is assigned.")


def worker_table(workers: list[WorkerInfo]) -> RenderableType:
    rows = (
        (
            worker.node,
            str(worker.pid),
            str(worker.port or ""),
            worker.state,
            worker.model or "",
            f"{worker.served:,}",
        )
        for worker in workers
    )
    heads = "node~", "pid>", "port>", "state", "model~", "served>"
    return table_of(heads, rows, "No workers. They start when there is work.")


def stats_table(models: list[ModelStats]) -> RenderableType:
    rows = (
        (
            model.model,
            f"{model.count:,}",
            f"{model.rate_10s:,.1f}",
            str(model.batch_size or ""),
            *(f"{s * 1e3:.{0 if s >= 0.1 else 1}f}" for s in astuple(model.seconds_per_image)),
        )
        for model in models
    )
    times = "mean>", "stdev>", "p25>", "p50>", "p75>", "p90>", "p99>"
    table = table_of(
        ("model~", "images>", "rate>", "batch>", *times), rows, "No model has had a job."
    )
    key = plain("The rate is images/s over the last 10 s. Times are ms per image.", "dim")
    return Group(table, *([key] if models else []))


def demo_report(demo: Demo) -> RenderableType:
    killed = [f"the leader, {demo.killed_leader}"] if demo.killed_leader else []
    if demo.killed_worker:
        killed.append(f"a worker, pid {demo.killed_worker}")
    text = f"Killed {', and '.join(killed)}." if killed else "It ended before anything was killed."
    rows = ((job.model, *(f"{n:,}" for n in astuple(job)[1:])) for job in demo.jobs)
    table = table_of(("model", "inputs>", "rows>", "missing>", "repeated>", "errors>"), rows, "")
    conclusion = plain(
        f"Every input has exactly one row, after {demo.seconds:,.0f} s.", "bold green"
    )
    if any(job.missing or job.repeated for job in demo.jobs):
        conclusion = plain("Some inputs do not have exactly one row.", "bold red")
    return Group(plain(text), table, conclusion)


def work_lines(
    overview: Overview, width: int, height: int | None, below: Mapping[str, list[Text]]
) -> list[Text]:
    """Lay out the rate, the jobs and the assignments for `shoal top`.

    `below` adds lines to a job.
    """
    if not (overview.jobs or any(overview.rates)):
        return []
    room = max(2, WORK_LINES if height is None else height) - 1
    jobs = _cut(
        list(_job_lines(overview.jobs, width, below)),
        room - 1 if room > 2 and overview.assignments else room,
    )
    batches = _cut(list(_assignment_lines(overview.assignments)), room - len(jobs))
    lines = [_sparkline(overview.rates, width), *jobs, *batches]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _sparkline(rates: list[int], width: int) -> Text:
    title = f"Images/s {sum(rates[-5:]) / 5:>8,.1f} "
    shown = rates[-max(1, width - len(title)) :]
    steps = (len(SPARKS) - 1) / max(1, *shown)
    sparks = "".join(SPARKS[max(bool(rate), round(rate * steps))] for rate in shown)
    return Text.assemble((title, "bold"), (sparks, "cyan"))


def _job_lines(jobs: list[JobInfo], width: int, below: Mapping[str, list[Text]]) -> Iterator[Text]:
    """The names get the room that they need, if there is any, and the bars get the rest."""
    digits = max((len(_progress(job)) for job in jobs), default=0)
    room = width - digits - PACE_CELLS
    longest = max((plain(job.name).cell_len for job in jobs), default=0)
    name_cells = min(longest, max(LEAST_NAME_CELLS, room - LEAST_BAR_CELLS))
    bar_cells = min(max(room - name_cells, LEAST_BAR_CELLS), MOST_BAR_CELLS)
    for job in jobs:
        name = plain(job.name, "bold")
        name.truncate(name_cells, overflow="ellipsis", pad=True)
        cells = round(bar_cells * job.done / max(1, job.total))
        pace = plain(f"{_brief_rate(job):>9} {job.share:4.0%} share  ETA {eta(job.eta_s)}")
        if job.waiting_on:
            pace = plain(
                " paused" if job.state == "paused" else f" waits on {job.waiting_on}", "yellow"
            )
        bar = ("█" * cells, "green"), ("░" * (bar_cells - cells), "dim")
        yield Text.assemble(name, " ", *bar, f" {_progress(job):>{digits}}", pace)
        yield from below.get(job.id, ())


def _assignment_lines(batches: list[BatchAssignment]) -> Iterator[Text]:
    queued = Counter(batch.node for batch in batches if not batch.pid)
    for assignment in (batch for batch in batches if batch.pid):
        last = assignment.first + assignment.count - 1
        rows = (
            f"row {last:,}" if assignment.count == 1 else f"rows {assignment.first:,} to {last:,}"
        )
        what = f"{assignment.name}, {rows}"
        yield plain(
            f"  {assignment.node}, worker {assignment.pid}: {what}; "
            f"{queued[assignment.node]} queued there",
            "dim",
        )


def _cut(lines: list[Text], room: int) -> list[Text]:
    if len(lines) <= room or room < 2:
        return lines[: max(0, room)]
    return [*lines[: room - 1], plain(f"  and {len(lines) - room + 1} more", "dim")]


def _brief_rate(job: JobInfo) -> str:
    return f"{job.rate * 60:,.1f}/min" if job.unit == "round" else f"{job.rate:,.1f}/s"


def _rate(job: JobInfo) -> str:
    if job.unit == "round":
        return f"{job.rate:,.3g} rounds/s" if job.rate else ""
    unit = "tasks" if job.unit == "task" else "images"
    return f"{job.rate:,.1f} {unit}/s" if job.rate >= 0.05 and job.kind != "task" else ""


def _progress(job: JobInfo) -> str:
    return f"{job.done:,}/{job.total:,}{'+' if job.is_listing else ''}"
