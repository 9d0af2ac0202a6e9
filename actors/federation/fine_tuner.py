"""The child process of `shoal train`, which fine-tunes a whole model on this machine.

It begins from a head that was fitted on the base model's embeddings, since the large gradients of
a random head would undo what the base has learnt. All its randomness follows from the seed, the
epoch and the step, so a training that is resumed takes the same steps as one that never stopped.
"""

import hashlib
import math
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from shoal.bus import Actor, Context, Refused, handles
from shoal.bus.atomic_files import publish
from shoal.vision.loaders.network import brief
from shoal.vision.loaders.trainable import Trainable
from shoal.vision.loaders.trained_network import with_head

from .data.augmentation import augmented
from .data.datasets import Samples
from .data.loader import DataLoader, LoaderResources, PixelBatch
from .formats import fine_tuning as formats
from .formats.fine_tuning import (
    ContinueFineTuning,
    FineTunerSettings,
    FineTuningPlan,
    FineTuningState,
    LabelledFiles,
)
from .formats.plan import Optimiser
from .local_training import NetworkTrainer, training_device

# A network with batch norm takes larger steps than a transformer does.
BATCH_NORM_RATE = 1e-4
OTHER_RATE = 1e-5
WARM_UP_STEPS = 10
MAX_GRADIENT_NORM = 1.0
CHECKPOINT_EVERY_S = 60.0
_OPTIMISER = Optimiser("adamw", weight_decay=0.01)


class FineTuner(Actor):
    def __init__(self, ctx: Context, settings: FineTunerSettings) -> None:
        super().__init__(ctx)
        warnings.simplefilter("ignore")
        torch.set_num_threads(settings.threads)
        self._settings = settings
        self._training: FineTuning | None = None

    @handles(ContinueFineTuning)
    async def _continue(self, request: ContinueFineTuning) -> FineTuningState:
        try:
            if not self._training:
                self._training = await self.ctx.offload(FineTuning, self._settings)
            if request.seconds:
                await self.ctx.offload(self._training.go_on, request.seconds)
        except OSError as error:
            raise Refused(f"cannot use {error.filename}: {error.strerror}") from error
        except (RuntimeError, ValueError, MemoryError) as error:
            raise Refused(f"the training failed: {brief(error)}") from error
        return self._training.state


class FineTuning:
    def __init__(self, settings: FineTunerSettings) -> None:
        self._folder, self._epochs = Path(os.fsdecode(settings.folder)), settings.epochs
        stored = (self._folder / formats.PLAN_FILE).read_bytes()
        self._plan = plan = msgspec.msgpack.decode(stored, type=FineTuningPlan)
        self._plan_digest = hashlib.sha256(stored).hexdigest()
        network = with_head(plan.base, load_file(self._folder / formats.FIRST_HEAD_FILE))
        self._module, config = network.module, network.preprocess_config
        made = Trainable(self._module, config, ("head",))
        self._trainer = NetworkTrainer(made, len(plan.classes), training_device(settings.device, 0))
        self._norms = [m for m in self._module.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        self._rate = plan.learning_rate or (BATCH_NORM_RATE if self._norms else OTHER_RATE)
        self._optimiser = self._trainer.new_optimiser(_OPTIMISER, self._rate)
        resources, sizes = LoaderResources(settings.threads), (plan.batch_size, len(plan.classes))
        # Training images are loaded without their crop, and then cropped at random.
        uncropped = replace(config, size=config.resize)
        self._train = DataLoader(_samples(plan.train), resources, sizes[0], uncropped, sizes[1])
        self._validation = DataLoader(
            _samples(plan.validation), resources, sizes[0], config, sizes[1]
        )
        steps = max(1, math.ceil((len(self._train) - 1) / plan.batch_size))
        self.state = FineTuningState(0, 0, steps, None, (), 0)
        self._best_merit, self._best = (-1.0, 0.0), dict[str, torch.Tensor]()
        self._batches: Iterator[PixelBatch] | None = None
        if not self._resume():
            self._validate()
        self._save_best()
        self._saved_at = time.monotonic()

    def go_on(self, seconds: float) -> None:
        self._batches = self._batches or self._epoch_batches()
        self._module.train()
        # New statistics would change the features under the head, which costs more than it gains.
        for norm in self._norms:
            norm.eval()
        loss = self._trainer.fit(self._for(seconds), self._optimiser, self._before_step)
        if not math.isfinite(loss):
            raise Refused("the loss is no longer a number; pass a lower --learning-rate")
        self.state = replace(self.state, loss=loss or self.state.loss)
        if is_epoch_over := self._batches is None:
            self.state = replace(self.state, epoch=self.state.epoch + 1, step=0)
            self._validate()
        if is_epoch_over or time.monotonic() > self._saved_at + CHECKPOINT_EVERY_S:
            self._checkpoint()
        if is_epoch_over and self.state.best_epoch == self.state.epoch:
            self._save_best()

    def _epoch_batches(self) -> Iterator[PixelBatch]:
        seed, epoch, size = self._plan.seed, self.state.epoch, self._trainer.preprocess_config.size
        batches = self._train.batches(np.random.default_rng([seed, epoch]), self.state.step)
        for batch in batches:
            random = np.random.default_rng([seed, epoch, self.state.step])
            torch.manual_seed(random.integers(1 << 62))
            yield augmented(batch, size, self._plan.flips, random)

    def _for(self, seconds: float) -> Iterator[PixelBatch]:
        """Yield the epoch's next batches until the time is up, or the epoch is."""
        deadline = time.monotonic() + seconds
        for batch in self._batches or ():
            yield batch
            self.state = replace(self.state, step=self.state.step + 1)
            if time.monotonic() > deadline and self.state.step < self.state.steps_per_epoch:
                return
        self._batches = None

    def _before_step(self) -> None:
        """The learning rate rises for a few steps, and then falls along half a cosine."""
        steps = self.state.steps_per_epoch
        done, total = self.state.epoch * steps + self.state.step, self._epochs * steps
        rise = min(1, (done + 1) / min(WARM_UP_STEPS, total / 4))
        for group in self._optimiser.param_groups:
            group["lr"] = self._rate * rise * (1 + math.cos(math.pi * done / total)) / 2
        torch.nn.utils.clip_grad_norm_(self._module.parameters(), MAX_GRADIENT_NORM)

    def _validate(self) -> None:
        """Keep the tensors of the best epoch. Without validation images, that is the last."""
        merit = float(self.state.epoch), 0.0
        if len(self._validation):
            counts = self._trainer.evaluate(self._validation.batches())
            if not counts.images:
                raise Refused(f"the images cannot be read any longer: {self._validation.fault}")
            merit = sum(counts.hits) / counts.images, -counts.loss
            self.state = replace(self.state, accuracies=(*self.state.accuracies, merit[0]))
        if merit > self._best_merit:
            self._best_merit, self._best = merit, self._changed_tensors()
            self.state = replace(self.state, best_epoch=self.state.epoch)

    def _changed_tensors(self) -> dict[str, torch.Tensor]:
        """A text tower or an old head gets no gradient, and so is left out."""
        return {
            name: parameter.detach().to("cpu", copy=True).contiguous()
            for name, parameter in self._module.named_parameters()
            if parameter in self._optimiser.state or name.startswith("head.")
        }

    def _save_best(self) -> None:
        draft = self._folder / "best.partial"
        save_file(self._best, draft)
        publish(draft, self._folder / formats.BEST_FILE)

    def _checkpoint(self) -> None:
        checkpoint = {
            "plan_digest": self._plan_digest,
            "state": msgspec.to_builtins(self.state),
            "tensors": self._changed_tensors(),
            "optimiser": self._optimiser.state_dict(),
            "best": self._best,
            "best_merit": self._best_merit,
        }
        with (draft := self._folder / "checkpoint.partial").open("wb") as file:
            torch.save(checkpoint, file)
        publish(draft, self._folder / formats.CHECKPOINT_FILE)
        self._saved_at = time.monotonic()

    def _resume(self) -> bool:
        try:
            with (self._folder / formats.CHECKPOINT_FILE).open("rb") as file:
                checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
        except FileNotFoundError:
            return False
        if checkpoint["plan_digest"] != self._plan_digest:
            return False
        self._module.load_state_dict(checkpoint["tensors"], strict=False)
        self._optimiser.load_state_dict(checkpoint["optimiser"])
        self.state = msgspec.convert(checkpoint["state"], FineTuningState)
        self._best, self._best_merit = checkpoint["best"], checkpoint["best_merit"]
        return True


def _samples(files: LabelledFiles) -> Samples:
    paths = np.array([os.fsdecode(path) for path in files.paths], object)
    return Samples(paths, np.array(files.classes, np.int32))
