"""The live progress line. Without a terminal, a plain line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as columns
from rich.table import Column

from ..client import Progress
from .terminal import Terminal

LOG_INTERVAL_S = 30

_STAGES = {
    "listing": "Listing",
    "preparing": "Preparing the model",
    "running": "Classifying",
    "writing": "Writing",
    "comparing": "Running plain PyTorch",
}


@contextmanager
def showing_progress(terminal: Terminal) -> Iterator[Callable[[Progress], None]]:
    if not terminal.err.is_terminal:
        yield _occasional_lines(terminal)
        return
    bar = columns.Progress(
        columns.SpinnerColumn(),
        columns.TextColumn("{task.description}"),
        columns.BarColumn(bar_width=None, table_column=Column(ratio=1)),
        columns.TextColumn("{task.fields[figures]}"),
        console=terminal.err,
        transient=True,
        expand=True,
        refresh_per_second=4,
    )
    task = bar.add_task(_STAGES["listing"], total=None, figures="")

    def update(now: Progress) -> None:
        if now.stage == "running":
            bar.update(task, total=now.total, completed=now.done)
        bar.update(task, description=_STAGES[now.stage], figures=_figures(now))

    with bar:
        yield update


def _occasional_lines(terminal: Terminal) -> Callable[[Progress], None]:
    last = time.monotonic()

    def update(now: Progress) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_INTERVAL_S:
            last = time.monotonic()
            terminal.note(f"{_STAGES[now.stage]}: {_figures(now)}")

    return update


def _figures(now: Progress) -> str:
    if now.stage != "running":
        return f"{now.total:,} inputs"
    eta = "-:--:--" if now.eta_s is None else timedelta(seconds=round(now.eta_s))
    return f"{now.done:,}/{now.total:,}  {now.rate:,.1f}/s  ETA {eta}  {now.failed:,} failed"
