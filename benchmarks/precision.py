"""What the check of half precision lets through, on real photos.

Each model runs in OpenVINO's bf16 if the CPU has it, and in PyTorch with every layer's output
rounded to fewer and fewer bits, which stands for a model that rounding harms more. For each, it
prints the check's error on the generated images, and the agreement with fp32 on the photos.
"""

import argparse
import os
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from shoal.client.models.request import parse_source, request_for
from shoal.client.options import Options
from shoal.vision.engines import EngineResources, open_engine
from shoal.vision.hardware import cpu_has_bf16, usable_cores
from shoal.vision.images.preprocess import load_pixels
from shoal.vision.loaders.network import load_network
from shoal.vision.prepare.cache import ModelCache
from shoal.vision.prepare.parity import TOLERANCES, ExpectedOutputs, output_error, run_engine
from shoal.vision.prepare.preparation import Conversion, prepare
from shoal.vision.records import DecodeConfig

from . import photo_sets

MODELS = "resnet18", "resnet50", "timm:mobilenetv3_large_100.ra_in1k", "inception_v3"
# bf16 keeps 8 significant bits.
ROUNDED_BITS = 6, 5, 4


@contextmanager
def rounding(module, bits):
    def round_output(_, __, output):
        fraction, exponent = torch.frexp(output)
        return torch.ldexp((fraction * 2**bits).round() / 2**bits, exponent)

    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(round_output))
        yield


def measure(name, paths, cache):
    def report(how, run):
        error = output_error(run(generated.inputs), logits(generated.expected), "bf16")
        got = run(photos)
        agreement = (got.argmax(1) == plain.argmax(1)).mean()
        scores, expected = (torch.from_numpy(rows).softmax(1) for rows in (got, plain))
        verdict = "passes" if error <= TOLERANCES["bf16"] else "fails"
        moved = (scores - expected).abs().amax(1).max()
        print(
            f"| {name} | {how} | {error:.1%}, {verdict} | {agreement:.1%} | {moved:.3f} |",
            flush=True,
        )

    options = Options(precision="bf16", device="cpu")
    order = request_for(parse_source(name, options), options, "classify")
    model = prepare(Conversion(order), cache, usable_cores()).model
    generated, network = ExpectedOutputs.load(model), load_network(order.source)
    photos = [
        {
            "pixels": load_pixels(
                os.fsencode(path), model.preprocess_config, DecodeConfig(exact=True)
            )
        }
        for path in paths
    ]
    plain = logits(network.run_plain(photos))
    if cpu_has_bf16():
        engine = open_engine(replace(model, precision="bf16"), EngineResources(usable_cores()))
        report("bf16", lambda pixels: logits(run_engine(engine, pixels)))
    for bits in ROUNDED_BITS:
        with rounding(network.module, bits):
            report(f"{bits} bits", lambda pixels: logits(network.run_plain(pixels)))


def logits(images):
    return np.stack([outputs["output"] for outputs in images])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Rounding | The check | Same top label | Largest change of a score |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for name in arguments.only:
            measure(name, photo_sets.originals(arguments.photos), ModelCache(Path(cache)))


if __name__ == "__main__":
    main()
