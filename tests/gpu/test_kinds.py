"""Every kind of result, from every source of PyTorch models, against the model's own library."""

import pytest
import timm
import torch
from PIL import Image

from shoal import client
from tests.support import models
from tests.support import transformers_models as hf


def timm_weights(folder):
    torch.manual_seed(0)
    torch.save(timm.create_model("resnet18").state_dict(), folder / "w.pt")
    return "timm:resnet18", {"weights": folder / "w.pt", "embeddings": True}


def transformer(family, **options):
    return lambda folder: (hf.save(family, folder / "m"), options)


def detector_then_classifier(folder):
    then = models.save_export(models.Small(), folder / "then.pt2", (32, 32))
    return hf.save(hf.detr, folder / "m"), {"then": then, "threshold": 0.2}


def enlarger(folder):
    return models.save_script(models.Enlarger(), folder / "m.pt", (64, 64)), {"kind": "image"}


MODELS = {
    "timm": timm_weights,
    "torchscript": lambda folder: (models.save_script(models.Small(), folder / "m.pt"), {}),
    "vit": transformer(hf.vit),
    "embed": transformer(hf.dinov2),
    "zero-shot": transformer(hf.siglip, classes="ant,bee,cow"),
    "detect": detector_then_classifier,
    "segment": transformer(hf.segformer),
    "image": enlarger,
}


@pytest.mark.parametrize("name", MODELS)
def test_fp32_agrees_with_the_library(name, device, photos, tmp_path):
    model, options = MODELS[name](tmp_path)
    check = client.check_model(model, photos, device=device, precision="fp32", **options)
    assert (check.engine, check.device, check.failed) == ("torch", device, 0)
    assert check.agreement >= 0.99 and (check.max_score_difference or 0) < 0.002


@pytest.mark.parametrize("name", ["timm", "vit", "embed", "zero-shot", "detect"])
def test_the_default_precision_stays_near_the_library(name, device, photos, tmp_path):
    model, options = MODELS[name](tmp_path)
    check = client.check_model(model, photos, device=device, **options)
    assert (check.engine, check.device, check.failed) == ("torch", device, 0)
    assert (check.min_cosine or 1) > 0.995 and (check.max_score_difference or 0) < 0.1


def test_a_function_finds_its_device(device, photos, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        f"def width(image): return torch.ones(image.width, device='{device}').sum().item()"
    )
    rows = client.run(f"py:{tmp_path}/own.py:width", photos, device=device).rows
    assert [row.value for row in rows] == [Image.open(row.path).width for row in rows]
