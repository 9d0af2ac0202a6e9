"""`shoal train`, and running what it writes."""

import json
import os
import shutil
import signal
from pathlib import Path
from random import Random

import numpy as np
import pytest
import timm
import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

from shoal import client
from shoal.client import ShoalError
from shoal.vision.loaders.model_spec import parse_model
from shoal.vision.loaders.torch_network import load_torch_network
from shoal.vision.records import Overrides
from tests.support import transformers_models
from tests.support.processes import is_gone, running, shoal_json, wait_for

SHAPES = ["dots", "lines é", "squares"]
SMALL = {"input_size": 64}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_shapes(folder, count, seed=0, size=(80, 72)):
    random = Random(seed)
    for number in range(count):
        name, picture = SHAPES[number % 3], Image.new("RGB", (80, 72), tuple(random.randbytes(3)))
        draw = ImageDraw.Draw(picture)
        for _ in range(8):
            x, y, colour = random.randrange(70), random.randrange(60), tuple(random.randbytes(3))
            shapes = [(draw.ellipse, 8, 8), (draw.line, 60, 40), (draw.rectangle, 22, 22)]
            shape, width, height = shapes[number % 3]
            shape((x, y, x + width, y + height), colour)
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        picture.resize(size).save(Path(folder, name, f"{number}.png"))


def test_a_head_is_trained_with_one_command_and_then_runs():
    write_shapes("data/train", 90), write_shapes("data/val", 30, seed=1)
    Path("data/train/dots/broken.png").write_text("no")
    command = "train", "resnet18", "data", "-o", "model", "--head-only", "--input-size", "64"
    trained = shoal_json(*command, code=3)
    assert (trained["classes"], trained["output"], trained["failed"]) == (SHAPES, "model", 1)
    assert (trained["train_images"], trained["validation_images"]) == (90, 30)
    assert sorted(os.listdir("model")) == ["config.json", "model.safetensors"]
    measured = client.evaluate(client.run("model", "data/val")).accuracy
    assert measured == pytest.approx(trained["accuracy"], abs=0.04) and measured > 0.9


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_weights_of_one_that_never_stopped():
    write_shapes("data", 96)
    options = "--epochs", "6", "--input-size", "64", "--validation", "0"
    shoal_json("train", "resnet18", "data", "-o", "whole", *options)
    # The last digits of an embedding may depend on its batch, so both begin from the same ones.
    shutil.copytree("whole.shoal", "model.shoal"), os.unlink("model.shoal/checkpoint.pt")
    with running("train", "resnet18", "data", "-o", "model", *options) as process:
        wait_for(Path("model.shoal/checkpoint.pt").exists)
        children = process.children()
        os.killpg(process.pid, signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, children)))
    assert children and not os.path.exists("model")
    steps = []
    trained = client.train(
        "resnet18", "data", "model", epochs=6, validation=0, on_step=steps.append, **SMALL
    )
    assert 0 < trained.resumed == steps[0].step < steps[0].steps == 36 and trained.accuracy is None
    resumed, whole = (load_file(f"{name}/model.safetensors") for name in ("model", "whole"))
    assert len(whole) > 50 and all(
        np.allclose(resumed[name], whole[name], atol=1e-6) for name in whole
    )
    assert client.check_model("model", "data/dots", precision="fp32").agreement == 1
    assert client.evaluate(client.run("model", "data", precision="fp32")).accuracy > 0.95

    write_shapes("data", 99)
    assert client.train("resnet18", "data", "model", epochs=1, validation=0, **SMALL).resumed == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", [transformers_models.vit, transformers_models.siglip])
def test_a_transformer_learns_and_its_folder_needs_nothing_else(family, trio):
    # At the model's size, so that training and a job see the very same pixels.
    write_shapes("data/train", 48, size=(32, 32)), write_shapes("data/val", 24, 1, (32, 32))
    transformers_models.save(family, Path("base"))
    trained = client.train("base", "data", "model", epochs=2, learning_rate=0.001)
    assert len(trained.accuracies) == 3 and trained.accuracy == max(trained.accuracies)
    shutil.rmtree("base")
    trio.client.models.add(family.__name__, "model")
    job = trio.client.jobs.wait(
        trio.client.jobs.submit(family.__name__, "data/val", precision="fp32")
    )
    assert trio.client.evaluate(job).accuracy == pytest.approx(trained.accuracy, abs=0.05)
    assert client.train("model", "data", "again", head_only=True).classes == SHAPES


@pytest.mark.slow
def test_a_folder_that_is_half_written_or_newer_is_refused():
    write_shapes("data", 12)
    client.train("resnet18", "data", "model", head_only=True, **SMALL)
    config = json.loads((path := Path("model/config.json")).read_text())
    for change, cause in (
        ({"training_id": "x"}, "stopped while it saved"),
        ({"shoal_format": 2}, "Upgrade Shoal"),
    ):
        path.write_text(json.dumps(config | change))
        with pytest.raises(ShoalError, match=cause):
            client.run("model", "data")


def test_a_training_that_cannot_work_or_would_replace_files_is_refused(tiny):
    write_shapes("data", 6), write_shapes("one", 1)
    for arguments, options, cause in [
        (("resnet18", "data", "one"), {}, "has other files in it"),
        (("resnet18", "data", "data/model"), {}, "would be a class"),
        (("resnet18", "one", "model"), {}, "at least two folders"),
        (("resnet18", "none", "model"), {}, "there is no folder"),
        ((tiny, "data", "model"), {}, "cannot be trained"),
        (("resnet18", "data", "model"), {"validation": 1}, "--validation"),
        (("resnet18", "data", "model"), {"epochs": 0}, "--epochs"),
    ]:
        with pytest.raises(ShoalError, match=cause):
            client.train(*arguments, **options)
    assert sorted(os.listdir()) == ["data", "one"]


@pytest.mark.slow
def test_a_worker_that_runs_torch_gets_the_published_base_too(monkeypatch):
    write_shapes("data", 12)
    client.train("resnet18", "data", "model", head_only=True, **SMALL)
    source = parse_model("model", None, Overrides())
    (network := load_torch_network(source)).save(source, Path("packed"))
    create = timm.create_model

    def offline(*arguments, pretrained=False, **options):
        assert not pretrained
        return create(*arguments, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    packed, images = load_torch_network(replace(source, file=b"packed")), torch.rand(2, 3, 64, 64)
    assert torch.equal(packed.run(images)[0], network.run(images)[0]) and packed.labels == SHAPES
