"""From a model's source to its plain PyTorch network."""

import torch

from ..inference.messages import ModelKind, ModelSource
from .network import Network, override

CPU = torch.device("cpu")


def load_network(
    source: ModelSource, device: torch.device = CPU, kind: ModelKind = "classify"
) -> Network:
    # TF32, CUDA's default for convolutions, keeps 10 bits of each number; fp32 promises them all.
    torch.backends.cudnn.allow_tf32 = False
    # Each library takes seconds to import, so only the one that is needed is.
    if source.library == "timm":
        from . import from_timm

        network = from_timm.load(source)
    elif source.library == "torchvision":
        from . import from_torchvision

        network = from_torchvision.load(source)
    elif source.library in ("built-in", "segmenter"):
        from . import trainable

        network = trainable.load(source)
    else:
        from . import from_file

        network = from_file.load(source, device, kind)
    if network.published:
        network.module.to(device)
    network.device = device
    network.knows_size |= bool(source.overrides.size)
    recipe = override(network.recipe, source.overrides)
    if recipe != network.recipe:
        network.recipe, network.transform = recipe, None
    return network
