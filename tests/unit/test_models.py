"""Loading, converting and running real models, in this process."""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from shoal.bus import Refused
from shoal.vision.engines import EngineResources, open_engine
from shoal.vision.loaders.network import load_network
from shoal.vision.loaders.torch_network import TorchNetwork
from shoal.vision.prepare import preparation
from tests.support.models import Branching, Small, Unconvertible, save_export, save_script
from tests.support.preparing import USUAL, answers_of, order, plain
from tests.support.records import PREPROCESS_CONFIG


def assert_matches(model, module, transform, features=None, threads=1):
    answers = answers_of(model, threads)
    scores, classes = plain(module, transform).softmax(1).topk(min(5, model.classes))
    assert [answer.classes[0] for answer in answers] == classes[:, 0].tolist()
    np.testing.assert_allclose([answer.scores for answer in answers], scores, atol=1e-4)
    if features:
        embeddings = [np.frombuffer(answer.embedding, "<f4") for answer in answers]
        np.testing.assert_allclose(embeddings, plain(features, transform), atol=1e-3, rtol=1e-3)


def timm_transform(module):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(module))


def settled(module, size):
    """Untrained, a deep network's outputs vanish or explode until batch norm has seen data."""
    for layer in module.modules():
        layer.momentum = None
    with torch.no_grad():
        plain(module.train(), lambda picture: torchvision.transforms.Resize(size)(USUAL(picture)))
    return module.eval()


@pytest.mark.parametrize(
    "name, library, full",
    [
        ("ResNet50", "timm", "resnet50.a1_in1k"),
        ("resnet18", "timm", "resnet18.a1_in1k"),
        ("InceptionV3", "timm", "inception_v3.tv_in1k"),
        ("inception_v3", "timm", "inception_v3.tv_in1k"),
        ("timm:convnext_tiny", "timm", "convnext_tiny"),
        ("torchvision:vgg11", "torchvision", "vgg11"),
    ],
)
def test_model_names(name, library, full):
    source = order(name).source
    assert (source.library, source.name) == (library, full)


@pytest.mark.parametrize(
    "name, said",
    [
        ("resnet5O", "Did you mean resnet50"),
        ("timm:efficientnet_bo", "timm:efficientnet_b"),
        ("timm:resnet50.a1_in1q", "timm:resnet50.a1_in1k"),
        ("torchvision:mobilenet_2", "torchvision:mobilenet_v2"),
        ("torchvision:resnet50.v9", "IMAGENET1K_V1"),
        ("convnext_tiny", "timm:convnext_tiny"),
        ("mine.SafeTensors", "only weights.* --weights mine.SafeTensors"),
        ("/", "it is a folder without a config.json. The model comes first"),
        ("absent.pt2", "model file absent.pt2: No such file"),
    ],
)
def test_an_unknown_model_gets_suggestions(name, said):
    with pytest.raises(Refused, match=said):
        load_network(order(name).source)


def test_published_weights_answer_as_plain_pytorch_does(prepare):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    ready = prepare("resnet18", embeddings=True)
    assert ready.model.engine == "openvino" and b'"tabby"' in ready.labels.data
    assert 'type="Gather"' in Path(os.fsdecode(ready.model.folder), "model.xml").read_text()
    pooled = lambda images: module.global_pool(module.forward_features(images))  # noqa: E731
    assert_matches(ready.model, module, timm_transform(module), pooled, threads=2)


@pytest.mark.slow
def test_a_custom_head_has_its_own_classes_and_no_names(prepare, tmp_path):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3).eval()
    safetensors.torch.save_file(module.state_dict(), tmp_path / "tuned.safetensors")
    ready = prepare("resnet18", weights=tmp_path / "tuned.safetensors")
    assert (ready.model.classes, ready.labels.data) == (3, b"[]")
    assert_matches(ready.model, module, timm_transform(module))


@pytest.mark.slow
def test_timms_inception_has_its_own_preprocess_config(tmp_path):
    torch.save(timm.create_model("inception_v3", aux_logits=True).state_dict(), tmp_path / "w")
    network = load_network(order("inception_v3", weights=tmp_path / "w").source)
    assert (network.preprocess_config.size, network.preprocess_config.resize) == (
        (299, 299),
        (341, 341),
    )
    assert network.preprocess_config.mean == (0.5, 0.5, 0.5) and network.labels == []


@pytest.mark.slow
def test_torchvisions_inception_keeps_its_input_transform(prepare, tmp_path):
    module = torchvision.models.inception_v3(transform_input=True, init_weights=False)
    module.fc = torch.nn.Linear(2048, 4)
    torch.save(settled(module, 299).state_dict(), tmp_path / "tuned.pth")
    ready = prepare("torchvision:inception_v3", weights=tmp_path / "tuned.pth")
    assert (ready.model.engine, ready.labels.data) == ("openvino", b"[]")
    transform = torchvision.models.Inception_V3_Weights.DEFAULT.transforms()
    assert_matches(ready.model, module, transform)


@pytest.mark.slow
def test_torchvisions_published_weights_come_from_its_cache(prepare, tmp_path, monkeypatch):
    weights = torchvision.models.ResNet18_Weights.DEFAULT
    module = torchvision.models.resnet18().eval()
    module.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(module.state_dict(), tmp_path / "hub/checkpoints" / os.path.basename(weights.url))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    ready = prepare("torchvision:resnet18", embeddings=True)
    assert ready.model.engine == "openvino" and b'"tabby"' in ready.labels.data
    body = torch.nn.Sequential(*list(module.children())[:-1], torch.nn.Flatten())
    assert_matches(ready.model, module, weights.transforms(), body)


@pytest.mark.slow
def test_a_timm_folder_is_converted_again_when_it_changes(prepare, tmp_path):
    fingerprints = set()
    for seed in (0, 1):
        torch.manual_seed(seed)
        module = timm.create_model("test_resnet", num_classes=2).eval()
        config = {"label_names": {"1": "yes", "0": "no"} if seed else ["no", "yes"]}
        timm.models._hub.save_for_hf(module, tmp_path / "m", config, safe_serialization=True)
        ready = prepare(f"timm:local-dir:{tmp_path / 'm'}")
        fingerprints.add(ready.model.fingerprint)
        assert ready.labels.data == b'["no","yes"]'
        assert_matches(ready.model, module, timm_transform(module))
    assert len(fingerprints) == 2


@pytest.mark.slow
def test_a_model_with_no_classifier_gives_only_embeddings(prepare, tmp_path):
    module = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models._hub.save_for_hf(module, tmp_path / "m", safe_serialization=True)
    with pytest.raises(Refused, match="no classifier"):
        prepare(f"timm:local-dir:{tmp_path / 'm'}")
    answer = answers_of(prepare(f"timm:local-dir:{tmp_path / 'm'}", embeddings=True).model)[0]
    assert answer.classes == () and len(answer.embedding) == 4 * module.num_features


def test_files_of_the_wrong_kind_are_named(tmp_path):
    torch.save(Small().state_dict(), tmp_path / "small.pth")
    (tmp_path / "junk.pt2").write_text("<html>")
    for model, weights, said in [
        ("resnet18", tmp_path / "small.pth", "does not fit timm:resnet18"),
        ("resnet18", tmp_path / "junk.pt2", "junk.pt2 is not"),
        (tmp_path / "small.pth", None, "pass a state dict with --weights"),
        (tmp_path / "junk.pt2", None, "not a .pt2 model"),
        ("resnet18", save_script(Small(), tmp_path / "s.pt"), "give it as MODEL"),
        (save_export(Small().train(), tmp_path / "t.pt2"), None, "training mode"),
        (save_script(torch.nn.BatchNorm2d(3), tmp_path / "t.pt"), None, "training mode"),
    ]:
        with pytest.raises(Refused, match=said):
            load_network(order(model, weights=weights).source)


SAVERS = {
    "traced.pt": save_script,
    "scripted.pt": lambda module, path: torch.jit.script(module).save(path) or path,
    "any_batch.pt2": save_export,
    "batch_of_3.pt2": lambda module, path: save_export(module, path, batch=3),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("engine, crash", [("openvino", None), ("torch", "segmentation fault")])
def test_model_files_on_both_engines(prepare, tmp_path, name, engine, crash):
    module = Small()
    model = prepare(SAVERS[name](module, tmp_path / name), crash, embeddings=True).model
    (tmp_path / name).unlink()
    assert (model.engine, model.classes, model.tuned) == (engine, 7, engine == "torch")
    assert_matches(model, module, USUAL, module.body)


def test_a_model_file_takes_the_users_preprocessing(prepare, tmp_path):
    module, steps = Small(channels=1), torchvision.transforms
    path = save_script(module, tmp_path / "grey.pt", channels=1)
    model = prepare(path, input_size=32, crop=1, mean=[0.1], std=[0.3]).model
    grey = [steps.Grayscale(), steps.Resize(32), steps.CenterCrop(32), steps.ToTensor()]
    assert_matches(model, module, steps.Compose([*grey, steps.Normalize(0.1, 0.3)]))


def test_an_export_knows_its_size_and_a_wrong_size_is_explained(prepare, tmp_path):
    assert prepare(
        save_export(Small(), tmp_path / "m.pt2", (64, 96))
    ).model.preprocess_config.size == (64, 96)
    flat = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    with pytest.raises(Refused, match="--input-size must be"):
        prepare(save_script(flat, tmp_path / "flat.pt", (8, 8)))


def test_an_exports_limit_on_the_batch_is_kept(prepare, tmp_path):
    module, shapes = Small(), [{0: torch.export.Dim("batch", max=3)}]
    program = torch.export.export(module, (torch.zeros(2, 3, 224, 224),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    assert (
        open_engine(prepare(tmp_path / "m.pt2", "crashed").model, EngineResources(1)).batch_size
        == 3
    )


def test_a_model_that_does_not_convert_runs_on_torch_and_says_why(prepare, tmp_path):
    module = Unconvertible()
    path = save_export(module, tmp_path / "m.pt2")
    model = prepare(path).model
    assert model.engine == "torch" and "bessel" in model.reason
    assert_matches(model, module, USUAL)


def test_a_conversion_that_answers_wrongly_is_not_used(prepare, monkeypatch):
    module = Branching()
    network = TorchNetwork(
        module, embeddings=False, preprocess_config=PREPROCESS_CONFIG, published=module
    )
    monkeypatch.setattr(preparation, "load_network", lambda *_: network)
    model = prepare("resnet18").model
    assert model.engine == "torch" and "off the original model's" in model.reason


def test_a_lack_of_threads_does_not_put_a_slower_engine_in_the_cache(
    prepare, tmp_path, monkeypatch
):
    def starve(*_):
        raise RuntimeError("Exception from plugin.cpp:54:\nResource temporarily unavailable")

    path = save_script(Small(classes=11), tmp_path / "m.pt")
    with monkeypatch.context() as patch, pytest.raises(Refused, match="too many processes"):
        patch.setattr(preparation, "_for_openvino", starve)
        prepare(path)
    assert prepare(path).model.engine == "openvino"


def test_the_cache_is_used_and_a_damaged_entry_is_rebuilt(prepare, tmp_path):
    path = save_script(Small(), tmp_path / "m.pt")
    first = prepare(path).model
    weights = os.path.join(first.folder, b"model.bin")
    made_at = os.stat(weights).st_mtime_ns
    assert prepare(shutil.copy(path, tmp_path / "copy.pt")).model.fingerprint == first.fingerprint
    assert os.stat(weights).st_mtime_ns == made_at
    os.truncate(weights, 10)
    assert answers_of(prepare(path).model)[0].classes
    others = [prepare(path, input_size=100), prepare(save_script(Small(classes=3), path))]
    assert len({first.fingerprint, *(ready.model.fingerprint for ready in others)}) == 3


def test_a_model_is_converted_again_if_the_cache_is_deleted_meanwhile(prepare, tmp_path):
    def save_and_lose_the_first(*arguments):
        save(*arguments)
        if saves.call_count == 1:
            shutil.rmtree(tmp_path / "cache")

    path, save = save_script(Small(), tmp_path / "m.pt"), preparation.conversion.save
    with mock.patch.object(preparation.conversion, "save", wraps=save_and_lose_the_first) as saves:
        disturbed = prepare(path).model
    shutil.rmtree(tmp_path / "cache")
    assert disturbed.engine == "openvino"
    assert disturbed.fingerprint == prepare(path).model.fingerprint
