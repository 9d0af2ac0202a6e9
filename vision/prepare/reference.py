"""The reference for `model check`: a plain PyTorch loop, with the library's own transform."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from shoal.vision.engines import Tensors
from shoal.vision.images.inputs import BadImage, error_result
from shoal.vision.images.preprocess import fit, load_picture
from shoal.vision.kinds.base import BatchedKind
from shoal.vision.loaders.torch_network import TorchNetwork, load_torch_network
from shoal.vision.records import DecodeConfig, Overrides, Result

BATCH_SIZE = 4


def run_reference(
    kind: BatchedKind[Any, Any],
    locations: Sequence[bytes],
    decoding: DecodeConfig,
    finish: Callable[[Tensors], Tensors],
) -> tuple[list[Result], float]:
    """Return each image's result, and the images done per second.

    `finish` is applied to each image's outputs, as a zero-shot model's scoring is.
    """
    source = kind.model.source
    network = load_torch_network(source, kind.model.device)
    network.fixed_batch = kind.model.fixed_batch
    if source.overrides != Overrides():
        network.transform = None
    network.run_normalised(network.example(1))  # a warm-up, as Shoal's own workers have
    results: list[Result] = []
    began, size = time.monotonic(), network.fixed_batch or BATCH_SIZE
    for start in range(0, len(locations), size):
        items = [_tensor(network, path, decoding) for path in locations[start : start + size]]
        tensors = [item for item in items if isinstance(item, torch.Tensor)]
        computed = iter(network.run_normalised(torch.stack(tensors)) if tensors else [])
        for result in items:
            if isinstance(result, Result):
                results.append(result)
            else:
                results.append(kind.result_of(finish(next(computed)), None))
    return results, len(results) / (time.monotonic() - began)


def _tensor(
    network: TorchNetwork, location: bytes, decoding: DecodeConfig
) -> torch.Tensor | Result:
    least_px = network.preprocess_config.needed_px
    try:
        image = load_picture(location, decoding.max_pixels, None, decoding.bits, least_px)
    except BadImage as error:
        return error_result(error)
    is_sliver = max(image.size) > 100 * min(image.size)  # the transform would fill the memory
    if network.transform and len(network.preprocess_config.mean) == 3 and not is_sliver:
        return network.transform(image)
    pixels = torch.from_numpy(np.stack([fit(image, network.preprocess_config, exact=True)]))
    return network.normalise(pixels.to(network.device))[0].cpu()
