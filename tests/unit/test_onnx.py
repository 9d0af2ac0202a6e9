"""ONNX classifiers, embedders and detectors, against ONNX Runtime or boxes that are known."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

from shoal.client import ShoalError, UsageError
from shoal.vision.engines.onnxruntime_import import onnxruntime
from tests.support import onnx_models
from tests.support.in_process import compute
from tests.support.onnx_models import COLOURS, classifier, yolo
from tests.support.pictures import sample_photos, write_scene

PLAIN = {"mean": [0], "std": [1], "fit": "squash", "input_size": 32}


def runtime_outputs(path, channels_last=False, dtype=np.float32):
    session = onnxruntime.InferenceSession(path)
    outputs = []
    for photo in sample_photos():
        picture = Image.open(photo).convert("RGB").resize((32, 32), Image.Resampling.BILINEAR)
        pixels = np.asarray(picture)[None] / (1 if dtype is np.uint8 else 255)
        pixels = pixels if channels_last else pixels.transpose(0, 3, 1, 2)
        batch = pixels.repeat(3 if session.get_inputs()[0].shape[0] == 3 else 1, axis=0)
        outputs.append(session.run(None, {"images": batch.astype(dtype)})[0][0])
    return np.array(outputs)


def scores_of(rows):
    return [[one.score for one in sorted(row.top, key=lambda one: one.class_index)] for row in rows]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    "shape",
    [("n", 3, 32, 32), (1, 3, "h", "w"), (3, 3, 32, 32), ("n", 32, 32, 3), (1, "h", "w", 3)],
)
@pytest.mark.parametrize("external", [False, True])
def test_a_classifier_of_any_layout(shape, external, tmp_path):
    path = classifier(tmp_path / "m.onnx", shape, external=external)
    rows = compute(path, sample_photos(), **PLAIN)
    assert (rows.model.engine, rows.model.kind) == ("openvino", "classify")
    expected = softmax(runtime_outputs(path, channels_last=shape[3] == 3))
    np.testing.assert_allclose(scores_of(rows), expected, atol=1e-5)


def test_a_model_that_takes_bytes_and_ends_in_a_softmax(tmp_path):
    path = classifier(tmp_path / "m.onnx", (1, 32, 32, 3), TensorProto.UINT8, "softmax")
    rows = compute(path, sample_photos(), fit="squash")
    np.testing.assert_allclose(scores_of(rows), runtime_outputs(path, True, np.uint8), atol=1e-5)


def test_embeddings_of_a_backbone_a_classifier_and_tokens(tmp_path):
    backbone = classifier(tmp_path / "backbone.onnx", ending="features")
    for rows in (
        compute(backbone, sample_photos(), **PLAIN),
        compute(classifier(tmp_path / "m.onnx"), sample_photos(), kind="embed", **PLAIN),
    ):
        np.testing.assert_allclose(
            [r.embedding for r in rows], runtime_outputs(backbone), atol=1e-5
        )
    tokens = classifier(tmp_path / "tokens.onnx", ending="tokens")
    rows = compute(tokens, sample_photos(), **PLAIN)
    np.testing.assert_allclose(
        [r.embedding for r in rows], runtime_outputs(tokens)[:, 0], atol=1e-5
    )


def test_a_model_that_openvino_cannot_read_runs_in_onnx_runtime(tmp_path):
    path = classifier(tmp_path / "m.onnx", (1, 3, 32, 32), ending="unconvertible", external=True)
    rows = compute(path, sample_photos(), **PLAIN, precision="auto")
    assert (rows.model.engine, rows.model.precision) == ("onnxruntime", "fp32")
    np.testing.assert_allclose(scores_of(rows), softmax(runtime_outputs(path)), atol=0.02)


def test_external_weights_are_part_of_the_model(tmp_path):
    path, data = classifier(tmp_path / "m.onnx", external=True), tmp_path / "m.onnx.data"
    before = compute(path, sample_photos())
    data.write_bytes((2 * np.frombuffer(data.read_bytes(), np.float32)).tobytes())
    after = compute(path, sample_photos())
    assert after.model.fingerprint != before.model.fingerprint and after != before
    data.unlink()
    with pytest.raises(ShoalError, match=r"keeps its weights in .*m\.onnx\.data"):
        compute(path, [])


def found_in(row):
    return sorted((one.label, *one.box) for one in row.detections)


@pytest.mark.parametrize("layout", ["v8", "v8-rows", "v5", "end2end", "v7"])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_each_yolo_layout_gives_boxes_in_the_upright_full_size_image(layout, precision, tmp_path):
    model = yolo(tmp_path / "m.onnx", layout)
    scenes = [write_scene(tmp_path / f"{turn}.jpg", orientation=turn) for turn in (1, 6)]
    for row in compute(model, scenes, precision=precision):
        assert (row.width, row.height) == (1280, 640)
        assert found_in(row) == [("blue", 800, 160, 1280, 640), ("red", 0, 0, 480, 480)]
        assert row.label == row.detections[0].label and row.score > 0.8


@pytest.mark.parametrize("layout", ["v8", "v5", "end2end"])
def test_a_yolo_without_metadata_takes_labels(layout, tmp_path):
    model, scene = yolo(tmp_path / "m.onnx", layout, names=None), write_scene(tmp_path / "a.png")
    assert [name for name, *_ in found_in(*compute(model, [scene]))] == ["class_0", "class_2"]
    (tmp_path / "names.txt").write_text("\n".join(COLOURS))
    (row,) = compute(model, [scene], labels=tmp_path / "names.txt")
    assert [name for name, *_ in found_in(row)] == ["blue", "red"]


def test_a_yolo_of_any_size_is_padded_only_to_its_stride(tmp_path):
    model = yolo(tmp_path / "m.onnx", is_free=True, stride=8, imgsz=[64, 64])
    Image.new("RGB", (1, 900), "red").save(tmp_path / "sliver.png")
    rows = compute(model, [write_scene(tmp_path / "a.png"), tmp_path / "sliver.png"])
    assert rows.model.engine == "openvino" and rows.model.preprocess_config.has_free_size
    assert found_in(rows[0]) == [("blue", 800, 160, 1280, 640), ("red", 0, 0, 480, 480)]
    assert (rows[1].status, rows[1].detections, rows[1].label) == ("ok", [], None)


def test_the_threshold_the_overlap_and_the_count_choose_the_boxes(tmp_path):
    model, scene = yolo(tmp_path / "m.onnx"), Image.new("RGB", (64, 64))
    scene.paste((255, 0, 0), (8, 8, 24, 16))
    scene.paste((0, 190, 0), (40, 40, 48, 48))
    scene.save(tmp_path / "a.png")

    def labels(**options):
        return [one.label for one in compute(model, [tmp_path / "a.png"], **options)[0].detections]

    assert labels() == ["red", "red", "green"]
    assert labels(iou=0.4) == ["red", "green"]
    assert labels(threshold=0.9) == ["red", "red"]
    assert labels(top_k=1) == ["red"]


def test_then_classifies_each_box_as_a_run_on_its_crop_would(tmp_path):
    scene, second = write_scene(tmp_path / "a.jpg", orientation=8), classifier(tmp_path / "c.onnx")
    (tmp_path / "names.txt").write_text("a\nb\nc\nd\ne\n")
    options = {"then": second, "then_labels": tmp_path / "names.txt", "top_k": 2}
    (row,) = compute(yolo(tmp_path / "m.onnx"), [scene], **options)
    upright = Image.open(scene).transpose(Image.Transpose.ROTATE_90)
    assert sorted(found.label for found in row.detections) == ["blue", "red"]
    for found in row.detections:
        upright.crop(found.box).save(tmp_path / "crop.png")
        (alone,) = compute(second, [tmp_path / "crop.png"], labels=tmp_path / "names.txt", top_k=2)
        assert found.top == alone.top


@pytest.fixture
def flag(tmp_path):
    """A picture that is one quarter red and three quarters blue."""
    picture = Image.new("RGB", (128, 64), "blue")
    picture.paste("red", (0, 0, 32, 64))
    picture.save(tmp_path / "flag.png")
    return tmp_path / "flag.png"


@pytest.mark.parametrize(
    "ending", ["classes first", "classes last", "logit", "probability", "no channel"]
)
def test_a_segmenter(ending, flag, tmp_path):
    model = onnx_models.colour_segmenter(tmp_path / "m.onnx", ending)
    (row,) = compute(model, [flag], tmp_path, kind="segment", mean=[0], std=[1])
    blue = 2 if "classes" in ending else 1
    assert [(one.class_index, one.score) for one in row.top] == [(blue, 0.75), (0, 0.25)]
    assert not np.asarray(Image.open(row.output))[:, :32].any()


@pytest.mark.parametrize("ending", ["classes first", "classes last"])
def test_an_image_to_image_model(ending, flag, tmp_path):
    model = onnx_models.colour_segmenter(tmp_path / "m.onnx", ending)
    (row,) = compute(model, [flag], tmp_path, kind="image")
    assert Image.open(row.output).tobytes() == Image.open(flag).tobytes()


def test_an_embedder_that_ends_in_a_linear_layer_gives_its_own_output(tmp_path):
    model = classifier(tmp_path / "faces.onnx", ending="wide")
    rows = compute(model, sample_photos(), kind="embed", **PLAIN)
    np.testing.assert_allclose([r.embedding for r in rows], runtime_outputs(model), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "options", "said"),
    [
        (lambda path: path.write_text("<html>") and path, {}, "not an ONNX model"),
        (lambda path: path.touch() or path, {}, "not an ONNX model"),
        (classifier, {"input_size": 48}, "takes only 32 x 32 pixels"),
        (classifier, {"device": "cuda"}, "runs on CPUs only"),
        (lambda path: classifier(path, ending="tokens"), {"kind": "detect"}, "not a YOLO's boxes"),
        (lambda path: yolo(path, task="obb"), {}, "rotated boxes"),
        (lambda path: onnx_models.colour_segmenter(path, "indexes"), {"kind": "segment"}, "argmax"),
        (lambda path: classifier(path, ending="argmax"), {}, "argmax"),
        (onnx_models.colour_segmenter, {}, "--kind image or --kind segment"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(make, options, said, tmp_path):
    with pytest.raises(ShoalError, match=said):
        compute(make(tmp_path / "m.onnx"), [], **options)


def test_options_that_do_not_suit_a_detector_are_refused(tmp_path):
    model, plain = yolo(tmp_path / "m.onnx"), classifier(tmp_path / "c.onnx")
    for chosen, options, said in [
        (model, {"then": model}, "--then takes a classifier"),
        (model, {"then_labels": "imagenet"}, "--then-labels needs --then"),
        (model, {"threshold": 50}, "from 0 to 1"),
        (model, {"precision": "int8"}, "not for a detector"),
        (yolo(tmp_path / "e.onnx", "end2end"), {"iou": 0.5}, "chooses its own boxes"),
        (plain, {"then": plain}, "--then is not for a classifier"),
        (plain, {"classes": "a,b"}, "--classes is for a model with a text tower"),
    ]:
        with pytest.raises(UsageError, match=said):
            compute(chosen, [], **options)


TWO_MODELS_AND_A_SIGNAL = """
import signal, sys
from types import SimpleNamespace
from shoal.vision.engines.openvino_engine import MODEL_FILE, OpenVinoEngine

model = SimpleNamespace(
    path=lambda name: sys.argv[1] if name == MODEL_FILE else "",
    precision="fp32", fixed_batch=None, size_constraints=None, detector=None,
)
first, second = OpenVinoEngine(model, 1), OpenVinoEngine(model, 1)
del first, second
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_signal_is_handled_after_engines_have_been_freed(tmp_path):
    command = sys.executable, "-c", TWO_MODELS_AND_A_SIGNAL, classifier(tmp_path / "m.onnx")
    assert subprocess.check_output(command) == b"handled\n"
