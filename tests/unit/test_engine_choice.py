"""Timing chooses the engine, and whether int8 is used. The times here are made up."""

import os
import shutil

import numpy as np
import pytest

from shoal.actors.inference.formats import InputFile, InputPage
from shoal.actors.inference.worker.pipeline import open_pipeline
from shoal.vision.prepare import engine_choice, timing
from shoal.vision.prepare.cache import holding
from tests.support import transformers_models
from tests.support.preparing import answers_of, sample_page
from tests.support.records import inference_config


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return transformers_models.save(transformers_models.deep_vit, tmp_path_factory.mktemp("vit"))


@pytest.fixture
def times(monkeypatch):
    """Replaces timing with this dict, of the seconds for each pair of engine and precision."""
    times = {}
    monkeypatch.setattr(engine_choice, "LEAST_TIMED", 0)
    monkeypatch.setattr(
        timing,
        "seconds_per_image",
        lambda models, _: [times[m.engine, m.precision] for m in models],
    )
    return times


def scores_of(model, threads=1):
    return np.array([row.scores for row in answers_of(model, threads)])


@pytest.mark.parametrize("other_s, engine", [(0.08, "onnxruntime"), (0.099, "openvino")])
def test_the_faster_engine_is_chosen_once(prepare, vit, times, other_s, engine):
    times |= {("openvino", "fp32"): 0.1, ("onnxruntime", "fp32"): other_s}
    model = prepare(vit).model
    assert model.engine == engine and "ms on one core" in model.reason
    times.clear()
    assert prepare(vit).model == model
    in_torch = prepare(vit, "crashed", fit="squash").model
    assert in_torch.engine == "torch"
    np.testing.assert_allclose(scores_of(model), scores_of(in_torch), atol=1e-4)


def test_a_model_for_onnx_runtime_loads_after_the_cache_has_gone(prepare, vit, times, tmp_path):
    times |= {("openvino", "fp32"): 0.1, ("onnxruntime", "fp32"): 0.01}
    (links := tmp_path / "links").mkdir()
    with holding(prepare(vit).model, links) as model:
        expected = scores_of(model)
        shutil.rmtree(tmp_path / "cache")
        np.testing.assert_array_equal(scores_of(model), expected)


@pytest.mark.parametrize("int8_s, precision", [(0.2, "fp32"), (0.001, "int8")])
def test_int8_is_used_only_if_it_is_faster(prepare, vit, times, monkeypatch, int8_s, precision):
    monkeypatch.setattr("shoal.vision.prepare.target.cpu_has_bf16", lambda: False)
    times |= {("openvino", "fp32"): 100, ("onnxruntime", "fp32"): 50}
    times |= {("onnxruntime", "int8"): 1000 * int8_s}
    model = prepare(vit, precision="int8", sample=sample_page(), kind="embed").model
    assert (model.engine, model.precision) == ("onnxruntime", precision)
    assert any("times the default's speed" in note for note in model.notes) == (precision != "int8")


def test_streams_give_the_rows_of_one_thread_in_their_order(prepare, tiny, swatches):
    model = prepare(tiny).model
    paths = [*map(os.fsencode, sorted(swatches.iterdir()))]
    page = InputPage(
        b"/", tuple(InputFile(path, b"") for path in [*paths[:9], b"/absent", *paths[9:]])
    )
    one, _ = open_pipeline(inference_config(model), 1, 0)
    several, _ = open_pipeline(inference_config(model, has_streams=True), 3, 0)
    next(several.run(page))  # work that is cancelled leaves steps under way
    assert list(several.run(page)) == list(one.run(page))
