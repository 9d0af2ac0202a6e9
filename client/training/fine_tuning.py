"""Fine-tuning a whole model in a child process, and reporting its progress."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file

from shoal.actors.federation.api import fine_tuner_spec
from shoal.actors.federation.formats import fine_tuning as formats
from shoal.actors.federation.formats.fine_tuning import (
    ContinueFineTuning,
    FineTunerSettings,
    FineTuningPlan,
    FineTuningState,
)
from shoal.bus import ChildDied
from shoal.client.errors import ShoalError
from shoal.client.progress import ProgressReporter
from shoal.client.scratch import scratch_folder
from shoal.client.transport.embedded import embedded_node
from shoal.vision.hardware import usable_cores

from .results import TrainingStep

REPORT_EVERY_S = 1.0


def fine_tune(
    folder: Path,
    plan: FineTuningPlan,
    head: dict[str, np.ndarray],
    epochs: int,
    device: str,
    reporter: ProgressReporter,
    on_step: Callable[[TrainingStep], None] | None,
) -> tuple[dict[str, np.ndarray], FineTuningState, int]:
    """Return the best epoch's tensors, the last state, and the steps that were taken earlier."""
    (folder / formats.PLAN_FILE).write_bytes(msgspec.msgpack.encode(plan))
    save_file(head, folder / formats.FIRST_HEAD_FILE)
    settings = FineTunerSettings(os.fsencode(folder.absolute()), epochs, usable_cores(), device)
    had_checkpoint = (folder / formats.CHECKPOINT_FILE).exists()
    try:
        with scratch_folder() as node_data, embedded_node(node_data) as node:
            ask = node.start_child(fine_tuner_spec(settings))
            state: FineTuningState = ask(ContinueFineTuning(0))
            resumed, began = _steps_done(state), time.monotonic()
            _note_start(state, had_checkpoint, reporter)
            while state.epoch < epochs:
                if on_step:
                    done, steps = _steps_done(state), epochs * state.steps_per_epoch
                    pace_s = (time.monotonic() - began) / (done - resumed) if done > resumed else 0
                    eta_s = pace_s * (steps - done) or None
                    on_step(TrainingStep(state.epoch, epochs, done, steps, state.loss, eta_s))
                earlier, state = state, ask(ContinueFineTuning(REPORT_EVERY_S))
                if state.epoch > earlier.epoch:
                    accuracy = f": {state.accuracies[-1]:.1%} accurate" if state.accuracies else ""
                    reporter.note(f"Epoch {state.epoch} of {epochs}{accuracy}.")
    except ChildDied as death:
        raise ShoalError(
            f"the process that trains the model ended: {death}.\n"
            "The same command resumes; if memory ran out, pass a smaller --batch-size."
        ) from death
    return load_file(folder / formats.BEST_FILE), state, resumed


def _steps_done(state: FineTuningState) -> int:
    return state.epoch * state.steps_per_epoch + state.step


def _note_start(state: FineTuningState, had_checkpoint: bool, reporter: ProgressReporter) -> None:
    if _steps_done(state):
        done = _steps_done(state) / state.steps_per_epoch
        reporter.note(f"Resuming: {done:.3g} epochs are done.")
    elif had_checkpoint:
        reporter.note("Starting afresh: the images, the model or the options have changed.")
