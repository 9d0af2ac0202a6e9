"""What `train` gives back. Later releases may add fields."""

from dataclasses import dataclass
from pathlib import Path

from shoal.client.results.types import Row


@dataclass(frozen=True)
class TrainingStep:
    """How far fine-tuning has got."""

    # The epochs that are complete, of `epochs`.
    epoch: int
    epochs: int
    # Over all epochs.
    step: int
    steps: int
    loss: float | None
    eta_s: float | None


@dataclass(frozen=True)
class TrainedModel:
    """The summary of a training."""

    output: Path
    classes: list[str]
    # The saved model's accuracy on the validation images. None if there are none.
    accuracy: float | None
    train_images: int
    validation_images: int
    # The accuracy with only the head fitted, and then after each epoch.
    accuracies: list[float]
    # The epoch whose weights were saved. With 0, they are the base model's under a new head.
    best_epoch: int
    epochs: int
    # The steps that an earlier call had taken.
    resumed: int
    # The images that could not be read, and are left out.
    failed: int
    first_errors: list[Row]
    seconds: float
