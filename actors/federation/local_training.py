"""Training and evaluating one network, on one client's data at a time."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from shoal.bus import Refused
from shoal.vision.gpus import Gpus, try_gpus
from shoal.vision.loaders.torch_network import TorchNetwork
from shoal.vision.loaders.trainable import Trainable, build

from .data.loader import PixelBatch
from .data.masks import IGNORED
from .formats.plan import Optimiser, TrainingPlan
from .formats.rounds import EvalCounts, ModelDefinition


def shared_weights(made: Trainable, plan: TrainingPlan) -> dict[str, torch.Tensor]:
    """The weights that go between tiers: all but a frozen backbone."""
    state = made.module.state_dict()
    return {
        name: tensor for name, tensor in state.items() if made.is_head(name) or not plan.is_frozen
    }


def as_arrays(state: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in state.items()}


class NetworkTrainer:
    """Trains and evaluates a network. Federated clients and `shoal train` both use it."""

    def __init__(self, made: Trainable, classes: int, device: torch.device) -> None:
        self._made, self._classes, self._device = made, classes, device
        self.preprocess_config = made.preprocess_config
        self._module = made.module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network = TorchNetwork(
            self._module, preprocess_config=made.preprocess_config, device=device
        )

    def new_optimiser(self, settings: Optimiser, rate: float) -> torch.optim.Optimizer:
        parameters = [one for one in self._module.parameters() if one.requires_grad]
        if settings.name == "sgd":
            return torch.optim.SGD(
                parameters, rate, settings.momentum, weight_decay=settings.weight_decay
            )
        kind = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
        return kind(parameters, rate, weight_decay=settings.weight_decay)

    def fit(
        self,
        batches: Iterable[PixelBatch],
        optimiser: torch.optim.Optimizer,
        before_step: Callable[[], object],
    ) -> float:
        """Take a step for each batch, and return the mean loss per image.

        `before_step` may change the gradients and the learning rate.
        """
        total, images = torch.zeros((), dtype=torch.float64, device=self._device), 0
        for pixels, targets in batches:
            if len(pixels) == 1:  # batch norm takes two
                pixels, targets = pixels.repeat(2, 0), targets.repeat(2, 0)
            loss = self._forward(pixels, targets)[0]
            optimiser.zero_grad()
            loss.backward()
            before_step()
            optimiser.step()
            total, images = total + loss.detach() * len(pixels), images + len(pixels)
        return total.item() / (images or 1)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[PixelBatch]) -> EvalCounts:
        self._module.eval()
        counts = torch.zeros(3, self._classes, dtype=torch.int64, device=self._device)
        total, images = 0.0, 0
        for pixels, targets in batches:
            loss, logits, truth = self._forward(pixels, targets)
            known = truth != IGNORED
            predicted, actual = logits.argmax(1)[known], truth[known]
            for row, found in enumerate([actual[predicted == actual], predicted, actual]):
                counts[row] += found.bincount(minlength=self._classes)
            total, images = total + loss.item() * len(pixels), images + len(pixels)
        hits, predictions, truths = map(tuple, counts.tolist())
        return EvalCounts(int(images > 0), images, 0, total, hits, predictions, truths)

    def _forward(self, pixels: np.ndarray, targets: np.ndarray) -> tuple[torch.Tensor, ...]:
        truth = torch.from_numpy(targets).to(self._device, torch.int64)
        logits = self._module(self._network.normalise(torch.from_numpy(pixels).to(self._device)))
        # The plain mean is not a number when every pixel is ignored.
        total = cross_entropy(logits, truth, ignore_index=IGNORED, reduction="sum")
        return total / (truth != IGNORED).sum().clamp(min=1), logits, truth


class LocalTrainer(NetworkTrainer):
    """A federated client's trainer, which follows the training's plan."""

    def __init__(
        self,
        plan: TrainingPlan,
        definition: ModelDefinition,
        device: torch.device,
        backbone: Path | None,
    ) -> None:
        made = build(definition.source, len(definition.classes))
        super().__init__(made, len(definition.classes), device)
        self._plan = plan
        if backbone:
            state = {n: tensor for n, tensor in load_file(backbone).items() if not made.is_head(n)}
            self._module.load_state_dict(state, strict=False)
            for name, parameter in self._module.named_parameters():
                parameter.requires_grad_(made.is_head(name))

    def load(self, weights: Path) -> None:
        self._module.load_state_dict(load_file(weights), strict=not self._plan.is_frozen)

    def weights(self) -> dict[str, np.ndarray]:
        return as_arrays(shared_weights(self._made, self._plan))

    def train(self, batches: Iterable[PixelBatch], learning_rate: float, seed: int) -> float:
        """Train on the batches, and return the mean loss per image."""
        torch.manual_seed(seed)
        # A frozen backbone's batch norms must not learn either.
        self._module.train(not self._plan.is_frozen)
        for head in self._made.heads:
            self._module.get_submodule(head).train()
        hyperparameters = self._plan.hyperparameters
        parameters = self._module.parameters() if hyperparameters.algorithm == "fedprox" else ()
        anchors = {one: one.detach().clone() for one in parameters if one.requires_grad}

        def pull_to_anchors() -> None:
            for parameter, anchor in anchors.items():
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach() - anchor, alpha=hyperparameters.mu)

        optimiser = self.new_optimiser(self._plan.optimiser, learning_rate)
        return self.fit(batches, optimiser, pull_to_anchors)


def training_device(wanted: str, number: int) -> torch.device:
    """Choose the device for "auto", "cpu" or "cuda". Trainers take the GPUs by their numbers."""
    gpus = Gpus() if wanted == "cpu" else try_gpus(only=number)
    if gpus.count:
        return torch.device("cuda", number % gpus.count)
    if wanted == "cuda":
        raise Refused(f"{gpus.obstacle or 'the machine has no GPU'}; train with --device auto")
    if gpus.obstacle:
        logging.getLogger(__name__).warning("training on the CPU, since %s", gpus.obstacle)
    return torch.device("cpu")
