"""The steps of preparing a model that need torch: for a GPU, or where OpenVINO cannot run it."""

import hashlib

import msgspec
import torch
from msgspec.structs import replace

from shoal.bus import Refused
from shoal.vision.engines.torch_engine import CPU_BATCH_SIZE, TorchEngine
from shoal.vision.loaders.network import Network, brief, raise_if_short_of_resources
from shoal.vision.loaders.torch_network import TorchNetwork
from shoal.vision.records import Precision, PreparedModel

from .parity import ExpectedOutputs
from .target import not_used_note


def tune(model: PreparedModel, network: Network, outputs: ExpectedOutputs) -> PreparedModel:
    """Return the model with the lowest precision, and the most tuning, that pass the check."""
    assert isinstance(network, TorchNetwork)
    precisions: list[Precision] = [model.precision, "fp32"]
    if (model.device, model.precision) == ("cuda", "bf16"):
        # fp16 keeps three more bits of each number than bf16, and every GPU has it.
        precisions.insert(1, "fp16")
    for precision in dict.fromkeys(precisions):
        for tuned in (True, False) if network.may_fold else (False,):
            trial = replace(model, precision=precision, tuned=tuned)
            try:
                outputs.check(TorchEngine(network, trial, CPU_BATCH_SIZE), trial)
                return trial
            except Exception as error:
                raise_if_short_of_resources(error)
                fault = error
        model = replace(model, notes=(*model.notes, not_used_note(precision, brief(fault))))
    raise Refused(f"the model does not give the same answers twice: {brief(fault)}")


def network_digest(network: Network) -> str:
    assert isinstance(network, TorchNetwork)
    digest = hashlib.sha256(msgspec.msgpack.encode([network.preprocess_config, network.labels]))
    for name, tensor in network.module.state_dict().items():
        digest.update(name.encode() + tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
