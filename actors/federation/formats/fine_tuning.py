"""What `shoal train` tells its child process, and what the child reports."""

from shoal.bus import Message, Record, Request
from shoal.vision.records import ModelSource

FORMAT = 1
# In the training's folder: the plan, the head to begin from, and the latest state.
PLAN_FILE = "plan.msgpack"
FIRST_HEAD_FILE = "first-head.safetensors"
CHECKPOINT_FILE = "checkpoint.pt"
# The tensors of the epoch that did best on the validation images, once one beats the first head.
BEST_FILE = "best.safetensors"


class LabelledFiles(Record, frozen=True):
    paths: tuple[bytes, ...]
    classes: tuple[int, ...]


class FineTuningPlan(Record, frozen=True):
    """A checkpoint is resumed only under an equal plan."""

    format: int
    base: ModelSource
    classes: tuple[str, ...]
    train: LabelledFiles
    validation: LabelledFiles
    # Stands for the images' content, and for the base model's weights.
    content_digest: bytes
    learning_rate: float | None
    batch_size: int
    flips: bool
    seed: int


class FineTunerSettings(Message, frozen=True):
    folder: bytes
    epochs: int
    threads: int
    device: str


class FineTuningState(Message, frozen=True):
    # The epochs that are complete, and the steps of the next.
    epoch: int
    step: int
    steps_per_epoch: int
    # The mean loss of the latest steps.
    loss: float | None
    # The validation accuracy of the first head, and after each epoch.
    accuracies: tuple[float, ...]
    best_epoch: int


class ContinueFineTuning(Request[FineTuningState], frozen=True):
    """Train for about this long, or to the end of the epoch. With 0, only load."""

    seconds: float
