"""The live progress line. Without a terminal, a plain line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

from rich.table import Column

from shoal.client import Progress

from .terminal import Terminal

LOG_INTERVAL_S = 30

_STAGES = {
    "listing": "Listing",
    "uploading": "Uploading",
    "preparing": "Preparing the model",
    "running": "Running",
    "writing": "Writing",
    "comparing": "Running plain PyTorch",
    "reading": "Reading",
    "matching": "Comparing embeddings",
    "confirming": "Comparing pixels",
}


T = TypeVar("T")


class Frame(NamedTuple):
    title: str
    figures: str
    done: int = 0
    # None leaves the bar as it is.
    total: int | None = None


def showing_progress(terminal: Terminal) -> AbstractContextManager[Callable[[Progress], None]]:
    return showing(terminal, progress_frame)


def progress_frame(now: Progress) -> Frame:
    has_bar = now.stage in ("running", "writing", "matching", "confirming")
    return Frame(_STAGES[now.stage], _figures(now), now.done, now.total if has_bar else None)


@contextmanager
def showing(terminal: Terminal, frame: Callable[[T], Frame]) -> Iterator[Callable[[T], None]]:
    if not terminal.err.is_terminal:
        yield _occasional_lines(terminal, frame)
        return
    from rich import progress as columns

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
    task = bar.add_task("", total=None, figures="")

    def update(now: T) -> None:
        title, figures, done, total = frame(now)
        if total is not None:
            bar.update(task, total=total, completed=done)
        bar.update(task, description=title, figures=figures)

    with bar:
        yield update


def _occasional_lines(terminal: Terminal, frame: Callable[[T], Frame]) -> Callable[[T], None]:
    last = time.monotonic()

    def update(now: T) -> None:
        nonlocal last
        title, figures, *_ = frame(now)
        if time.monotonic() - last >= LOG_INTERVAL_S:
            last = time.monotonic()
            terminal.note(f"{title}: {figures}")

    return update


def _figures(now: Progress) -> str:
    if now.stage in ("listing", "uploading") and now.done:
        return f"{now.total:,} inputs, {now.done:,} done"
    if now.stage != "running":
        return f"{now.total:,} inputs" if now.total else ""
    rows = f"{now.done:,}/{now.total:,}"
    return f"{rows}  {now.rate:,.1f}/s  ETA {eta(now.eta_s)}  {now.failed:,} failed"


def eta(seconds: float | None) -> str:
    return "-:--:--" if seconds is None else str(timedelta(seconds=round(seconds)))
