"""The steps of a training: embed the images, fit a head on them, fine-tune, and write the model."""

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.actors.federation.formats import fine_tuning as formats
from shoal.actors.federation.formats.fine_tuning import FineTuningPlan, LabelledFiles
from shoal.client.errors import ShoalError, UsageError
from shoal.client.models.request import parse_source
from shoal.client.progress import ProgressReporter
from shoal.client.query.row_images import file_stamp
from shoal.client.results.types import RunResult
from shoal.client.run.run import run
from shoal.vision.loaders import is_model_file, task_of
from shoal.vision.loaders.trained_folder import HEAD_BIAS, HEAD_WEIGHT
from shoal.vision.prepare.cache import source_digest
from shoal.vision.records import ModelSource

from .examples import EmbeddedExamples, embedded, find_images, held_out
from .fine_tuning import fine_tune
from .linear_head import fit_head
from .model_folder import require_free, training_folder, write_model
from .results import TrainedModel, TrainingStep
from .train import TrainingRequest

EMBEDDINGS_FILE = "embeddings.parquet"


def run_training(
    request: TrainingRequest,
    reporter: ProgressReporter,
    on_step: Callable[[TrainingStep], None] | None,
) -> TrainedModel:
    began, base = time.monotonic(), _base_of(request)
    _require_apart(request, base)
    require_free(request.output)
    images = find_images(request.folder, reporter)

    def embed(paths: list[str], file: Path) -> RunResult:
        callbacks = {"on_progress": reporter.on_progress, "on_note": reporter.on_note}
        options: dict[str, Any] = request.options.given | callbacks
        return run(request.model, paths, file, kind="embed", fresh=request.fresh, **options)

    with training_folder(request.output) as folder:
        examples, is_usable, summary = embedded(images, folder / EMBEDDINGS_FILE, embed)
        if images.is_validation is None:
            is_held_out = held_out(examples, request.folder, request.validation, request.seed)
        else:
            is_held_out = images.is_validation[is_usable]
        train, validation = examples.part(~is_held_out), examples.part(is_held_out)
        for index in sorted(set(range(len(images.classes))) - set(train.targets.tolist())):
            raise ShoalError(
                f"no training image of the class {images.classes[index]!r} can be read"
            )
        head = fit_head(train.embeddings, train.targets, len(images.classes))
        accuracy = head.accuracy(validation.embeddings, validation.targets)
        tensors = {HEAD_WEIGHT: head.weight, HEAD_BIAS: head.bias}
        accuracies, best_epoch, epochs, resumed = (
            [accuracy] if accuracy is not None else [],
            0,
            0,
            0,
        )
        if request.epochs:
            if accuracy is not None:
                reporter.note(f"With only a new head: {accuracy:.1%} accurate.")
            if request.fresh:
                (folder / formats.CHECKPOINT_FILE).unlink(missing_ok=True)
            plan, device = (
                _plan(request, base, images.classes, train, validation),
                request.options.device,
            )
            tensors, state, resumed = fine_tune(
                folder, plan, tensors, request.epochs, device, reporter, on_step
            )
            accuracies, best_epoch, epochs = list(state.accuracies), state.best_epoch, state.epoch
            accuracy = accuracies[best_epoch] if accuracies else None
        write_model(request.output, base, images.classes, tensors, accuracy)
    return TrainedModel(
        output=request.output,
        classes=images.classes,
        accuracy=accuracy,
        train_images=len(train.paths),
        validation_images=len(validation.paths),
        accuracies=accuracies,
        best_epoch=best_epoch,
        epochs=epochs,
        resumed=resumed,
        failed=summary.failed,
        first_errors=summary.first_errors,
        seconds=time.monotonic() - began,
    )


def _base_of(request: TrainingRequest) -> ModelSource:
    is_function = request.model.lower().startswith("py:")
    source = None if is_function else parse_source(request.model, request.options)
    if not source or is_model_file(source) or task_of(source) in ("detect", "segment"):
        raise UsageError(
            f"{request.model} cannot be trained.\nGive a classifier or an embedding model of timm, "
            "torchvision or transformers, such as resnet50 or facebook/dinov2-small."
        )
    return source


def _require_apart(request: TrainingRequest, base: ModelSource) -> None:
    output = Path(os.path.realpath(request.output))
    if base.file and Path(os.fsdecode(os.path.realpath(base.file))).is_relative_to(output):
        raise UsageError(f"{request.output} has the model to begin from; choose another -o")
    if output.is_relative_to(os.path.realpath(request.folder)):
        raise UsageError(
            f"{request.output} would be a class of {request.folder}; choose another -o"
        )


def _plan(
    request: TrainingRequest,
    base: ModelSource,
    classes: list[str],
    train: EmbeddedExamples,
    validation: EmbeddedExamples,
) -> FineTuningPlan:
    digest = hashlib.sha256((source_digest(base) or "").encode())
    files = []
    for part in train, validation:
        files.append(
            LabelledFiles(tuple(map(os.fsencode, part.paths)), tuple(part.targets.tolist()))
        )
        for path in files[-1].paths:
            digest.update(file_stamp(path) or b"")
    return FineTuningPlan(
        format=formats.FORMAT,
        base=base,
        classes=tuple(classes),
        train=files[0],
        validation=files[1],
        content_digest=digest.digest(),
        learning_rate=request.learning_rate,
        batch_size=request.batch_size,
        flips=request.flips,
        seed=request.seed,
    )
