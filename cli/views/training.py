"""The progress and the summary of `shoal train`."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager

from rich.console import Group, RenderableType

from shoal.client import Progress, TrainedModel, TrainingStep

from .progress import Frame, eta, progress_frame, showing
from .results import counted, error_lines
from .terminal import Terminal, plain


def showing_training(
    terminal: Terminal,
) -> AbstractContextManager[Callable[[Progress | TrainingStep], None]]:
    def frame(now: Progress | TrainingStep) -> Frame:
        if isinstance(now, Progress):
            return progress_frame(now)
        loss = "" if now.loss is None else f"loss {now.loss:.3f}  "
        figures = f"step {now.step:,}/{now.steps:,}  {loss}ETA {eta(now.eta_s)}"
        return Frame(f"Epoch {now.epoch + 1} of {now.epochs}", figures, now.step, now.steps)

    return showing(terminal, frame)


def training_summary(trained: TrainedModel) -> RenderableType:
    what = f"{len(trained.classes):,} classes on {counted(trained.train_images, 'image')}"
    style = "bold yellow" if trained.failed else "bold green"
    lines = [plain(f"Trained {what}, in {trained.seconds:,.1f} s.", style)]
    if trained.accuracy is None:
        lines.append(plain("No image was held out, so the accuracy is unknown."))
    else:
        held_out = counted(trained.validation_images, "image")
        lines.append(plain(f"Accuracy: {trained.accuracy:.1%}, on {held_out} held out."))
    if trained.best_epoch:
        lines.append(plain(f"The weights are those of epoch {trained.best_epoch}, the best."))
    elif trained.epochs:
        lines.append(plain("No epoch did better than a new head alone, so that is what was saved."))
    lines += error_lines(trained.first_errors, trained.failed)
    command = f"shoal run {shlex.quote(str(trained.output))} PHOTOS -o labels.csv"
    return Group(*lines, plain(f"Wrote {trained.output}. To use it: {command}"))
