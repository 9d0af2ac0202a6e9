"""`train`: checking its arguments. `steps.py` does the work, and imports NumPy and SciPy."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.client.errors import ShoalError, UsageError, public_errors, require_whole
from shoal.client.folders import as_path
from shoal.client.options import Options, PathLike
from shoal.client.progress import ProgressReporter
from shoal.client.results.types import Progress
from shoal.vision.options import MAX_BATCH_SIZE

from .results import TrainedModel, TrainingStep

DEFAULT_EPOCHS = 5
MAX_EPOCHS = 10_000
# The options of `run` that a training has too.
MODEL_OPTIONS = "weights", "input_size", "fit", "crop", "interpolation", "mean", "std", "device"


@dataclass(frozen=True)
class TrainingRequest:
    model: str
    folder: Path
    output: Path
    # With 0, only the head is fitted.
    epochs: int
    validation: float
    learning_rate: float | None
    batch_size: int
    flips: bool
    seed: int
    fresh: bool
    options: Options

    def __post_init__(self) -> None:
        if not 0 <= self.validation < 1:
            raise UsageError("--validation is a share, so it must be at least 0 and below 1")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise UsageError("--learning-rate must be above 0")
        for flag, value, low, high in [
            ("--batch-size", self.batch_size, 2, MAX_BATCH_SIZE),
            ("--seed", self.seed, 0, 2**32 - 1),
        ]:
            require_whole(flag, value, low, high)


def train(
    model: PathLike,
    folder: PathLike,
    output: PathLike,
    *,
    epochs: int | None = None,
    head_only: bool = False,
    validation: float = 0.2,
    learning_rate: float | None = None,
    batch_size: int = 16,
    no_flip: bool = False,
    seed: int = 0,
    fresh: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    on_step: Callable[[TrainingStep], None] | None = None,
    on_note: Callable[[str], None] | None = None,
    **options: Any,
) -> TrainedModel:
    """Train a classifier on a folder with a sub-folder for each class, and write it to `output`.

    The same call resumes, unless `fresh` is set. `on_progress` follows the embedding of the images,
    and `on_step` the fine-tuning. The other keywords are those in `MODEL_OPTIONS`.
    """
    from .steps import run_training

    for name in options.keys() - {*MODEL_OPTIONS}:
        raise TypeError(f"unexpected keyword argument {name!r}")
    if not isinstance(model, str | os.PathLike) or "" in (folder, output):
        raise UsageError("train takes a model's name or folder, a folder of classes, and an output")
    if head_only and (learning_rate is not None or no_flip):
        raise UsageError("--learning-rate and --no-flip are not for --head-only")
    if epochs is not None:
        require_whole("--epochs", epochs, 1, MAX_EPOCHS)
    reporter = ProgressReporter(on_progress, on_note)
    if head_only and epochs:
        reporter.note("--head-only fits the head until it converges, so --epochs has no effect.")
    request = TrainingRequest(
        os.fspath(model),
        as_path(folder),
        # `DIR.shoal/` is named after the output, so "." and ".." are made absolute.
        Path(os.path.abspath(output)) if as_path(output).name in ("", "..") else as_path(output),
        0 if head_only else epochs or DEFAULT_EPOCHS,
        validation,
        learning_rate,
        batch_size,
        not no_flip,
        seed,
        fresh,
        Options(**options),
    )
    try:
        with public_errors():
            return run_training(request, reporter, on_step)
    except OSError as error:
        if error.errno is None:  # a callback's own
            raise
        raise ShoalError(f"cannot use {error.filename or output}: {error.strerror}") from error
