"""A network that plain PyTorch runs, whichever library it came from."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from shoal.vision.engines import Tensors
from shoal.vision.engines.batches import split_outputs, stack_pixels
from shoal.vision.records import ModelSource

from .network import Network, is_out_of_gpu_memory, load_network

CPU = torch.device("cpu")

# TF32, CUDA's default for convolutions, keeps 10 bits of each number; fp32 promises them all.
torch.backends.cudnn.allow_tf32 = False


@dataclass
class TorchNetwork(Network):
    engine = "torch"

    module: torch.nn.Module
    _: KW_ONLY
    # The library's own module and transform, where there is a library.
    published: torch.nn.Module | None = None
    transform: Callable[[Image.Image], torch.Tensor] | None = None
    # Whether `fold_batch_norm` is worth trying, since capturing a large graph takes long.
    may_fold: bool = True
    device: torch.device = CPU

    def moved_to(self, device: str) -> Self:
        self.device = torch.device(device)
        self.module.to(self.device)
        return self

    def example(self, count: int, size: tuple[int, int] | None = None) -> torch.Tensor:
        config = self.preprocess_config
        shape = self.fixed_batch or count, len(config.mean), *(size or config.size)
        return torch.zeros(shape, device=self.device)

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """Turn uint8 pixels, channels last, into what the module takes."""
        mean, std = self._moments
        return (pixels.float() / 255).sub(mean).div(std).permute(0, 3, 1, 2)

    def run(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Run one batch. Each output is float32, with the images along its first axis."""
        with torch.inference_mode():
            outputs = as_list(self.module(images))[: self.output_count]
        return [
            output.float().reshape(self.checked_shape(output.shape, len(images)))
            for output in outputs
        ]

    def run_normalised(self, images: torch.Tensor) -> list[Tensors]:
        """Run any number of images, in batches of a size that the model takes."""
        size = self.fixed_batch or min(4, self.max_batch)
        results = []
        for batch in images.contiguous().to(self.device).split(size):
            filled = torch.cat([batch, *[batch[:1]] * ((self.fixed_batch or 0) - len(batch))])
            try:
                outputs = self.run(filled)
            except RuntimeError as error:
                if is_out_of_gpu_memory(error):
                    raise MemoryError from error
                raise
            results += split_outputs([output.cpu().numpy() for output in outputs], len(batch))
        return results

    def run_plain(self, inputs: Sequence[Tensors]) -> list[Tensors]:
        pixels = torch.from_numpy(stack_pixels(inputs, None)).to(self.device)
        return self.run_normalised(self.normalise(pixels))

    def to_openvino(self, size: tuple[int, int], has_free_size: bool) -> Any:
        from shoal.vision.engines.openvino_import import ov

        module: Any = self.module
        example = self.example(1, size)
        if isinstance(module, torch.fx.GraphModule):
            free = [dict.fromkeys([2, 3], torch.export.Dim.AUTO)] if has_free_size else None
            module = torch.export.export(module, (example,), dynamic_shapes=free)
        return ov.convert_model(module, example_input=example)

    def to_onnx(self) -> bytes:
        file: Any = BytesIO()
        # By tracing. The newer exporter needs another package, and takes ten times as long.
        torch.onnx.export(self.module, (self.example(1),), file, dynamo=False, opset_version=20)
        return bytes(file.getbuffer())

    def save(self, source: ModelSource, path: Path) -> None:
        if source.file:
            shutil.copyfile(source.file, os.fsencode(path))
        elif self.published:
            with path.open("wb") as file:
                torch.save(self.published.state_dict(), file)

    @cached_property
    def _moments(self) -> torch.Tensor:
        config = self.preprocess_config
        return torch.tensor([config.mean, config.std], device=self.device)


def load_torch_network(
    source: ModelSource, device: str = "cpu", makes_pictures: bool = False
) -> TorchNetwork:
    network = load_network(source, device, makes_pictures)
    assert isinstance(network, TorchNetwork)
    return network


def head_name(model: torch.nn.Module) -> str:
    layers = torch.nn.Linear, torch.nn.Conv2d
    return [str(name) for name, layer in model.named_modules() if isinstance(layer, layers)][-1]


def as_list(output: Any) -> list[torch.Tensor]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]
