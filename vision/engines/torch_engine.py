"""The engine for CUDA, and for models that OpenVINO cannot run."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace

from shoal.vision.gpus import FIRST_WITH_BF16
from shoal.vision.kinds import KINDS
from shoal.vision.loaders.network import is_out_of_gpu_memory
from shoal.vision.loaders.torch_network import (
    TorchNetwork,
    load_torch_network,
)
from shoal.vision.records import PreparedModel

from . import Pending, Tensors, saved_source
from .batches import split_outputs, stack_pixels
from .folding import fold_batch_norm

CPU_BATCH_SIZE = 4
GPU_BATCH_SIZE = 128

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TorchEngine:
    @classmethod
    def open(cls, model: PreparedModel, threads: int, gpu: int, batch_size: int | None) -> Self:
        on_gpu = model.device == "cuda"
        torch.set_num_threads(1 if on_gpu else threads)  # beside a GPU, the cores are for decoding
        device = (
            torch.device("cuda", gpu % max(1, torch.cuda.device_count()))
            if on_gpu
            else torch.device("cpu")
        )
        if (
            on_gpu
            and model.precision == "bf16"
            and torch.cuda.get_device_capability(device)[0] < FIRST_WITH_BF16
        ):
            raise ValueError("this GPU has no bf16")
        network = load_torch_network(
            saved_source(model), str(device), KINDS[model.kind].makes_pictures
        )
        batch_size = (batch_size or GPU_BATCH_SIZE) if on_gpu else CPU_BATCH_SIZE
        return cls(network, model, batch_size, threads)

    def __init__(
        self, network: TorchNetwork, model: PreparedModel, batch_size: int, threads: int = 1
    ) -> None:
        self._device, self._model, self._threads = network.device, model, threads
        self._fixed_batch = model.fixed_batch
        self._half_type = _HALF_TYPES.get(model.precision)
        self._layout = torch.channels_last if model.tuned else torch.contiguous_format
        self._network = fold_batch_norm(network) if model.tuned else network
        self.batch_size = model.fixed_batch or min(batch_size, network.max_batch)
        self.steps_ahead = int(self._device.type == "cuda")
        if self._device.type == "cuda":
            self._copies = torch.cuda.Stream(self._device)

    def start(self, batch: Sequence[Tensors]) -> Pending:
        if len(batch) > self.batch_size:
            first = self.start(batch[: len(batch) // 2])
            second = self.start(batch[len(batch) // 2 :])
            return lambda: first() + second()
        try:
            pixels = torch.from_numpy(stack_pixels(batch, self._fixed_batch))
            pending = self._on_gpu(pixels) if self._device.type == "cuda" else self._on_cpu(pixels)
            return lambda: split_outputs(pending(), len(batch))
        except RuntimeError as error:
            can_halve = len(batch) > 1 and not self._fixed_batch
            if not (is_out_of_gpu_memory(error) and (can_halve or self._model.device == "cuda")):
                raise
        # Outside the handler, whose traceback keeps the failed step's tensors alive.
        torch.cuda.empty_cache()
        if not can_halve:
            return self._cpu_engine.start(batch)
        self.batch_size = (len(batch) + 1) // 2
        return self.start(batch)

    @cached_property
    def _cpu_engine(self) -> "TorchEngine":
        """For an image that does not fit the GPU even by itself, which is no fault of its own."""
        logging.getLogger(__name__).warning("the GPU is too full for an image, so the CPU is used")
        model = replace(self._model, device="cpu", precision="fp32", tuned=False)
        return TorchEngine.open(model, self._threads, 0, None)

    def _on_cpu(self, batch: torch.Tensor) -> Callable[[], list[np.ndarray]]:
        outputs = [output.numpy() for output in self._forward(batch)]
        return lambda: outputs

    def _on_gpu(self, batch: torch.Tensor) -> Callable[[], list[np.ndarray]]:
        """Queue a batch on the GPU.

        Its copy has a stream of its own, so it overlaps the step before.
        """
        with torch.cuda.device(self._device):
            with torch.cuda.stream(self._copies):
                on_device = batch.pin_memory().to(self._device, non_blocking=True)
            compute = torch.cuda.current_stream()
            compute.wait_stream(self._copies)
            on_device.record_stream(compute)
            outputs = [output.to("cpu", non_blocking=True) for output in self._forward(on_device)]
            finished = compute.record_event()

        def collect() -> list[np.ndarray]:
            finished.synchronize()
            return [output.numpy() for output in outputs]

        return collect

    def _forward(self, batch: torch.Tensor) -> list[torch.Tensor]:
        images = self._network.normalise(batch).contiguous(memory_format=self._layout)
        with torch.autocast(self._device.type, self._half_type, enabled=bool(self._half_type)):
            return self._network.run(images)
