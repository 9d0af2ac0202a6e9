"""int8 with real models: its close calls get the default precision's rows."""

import json
import sys

import numpy as np
import pytest
from PIL import Image, ImageFilter

from shoal import client
from tests.support import transformers_models
from tests.support.pictures import as_heic, write_crops
from tests.support.processes import shoal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("always_int8")]


@pytest.fixture(scope="module")
def blurred(tmp_path_factory):
    """From sharp photos to ones that nobody could name."""
    folder = write_crops(tmp_path_factory.mktemp("blurred"), 60)
    for number, path in enumerate(sorted(folder.iterdir())):
        Image.open(path).filter(ImageFilter.GaussianBlur(number / 4)).save(path)
    return folder


def assert_recomputes(result, default):
    pairs = list(zip(result.rows, default.rows, strict=True))
    again = [(ours, theirs) for ours, theirs in pairs if ours.is_recomputed]
    assert result.precision == "int8" and 0 < result.recomputed == len(again) < len(pairs)
    for ours, theirs in again:
        assert ours.score == pytest.approx(theirs.score, abs=1e-4) and ours.label == theirs.label
    assert sum(ours.label != theirs.label for ours, theirs in pairs) <= 1


def test_close_calls_are_recomputed_alike_in_a_run_and_a_job(resnet18, blurred, trio, tmp_path):
    default, result = (client.run(resnet18, blurred, precision=one) for one in ("auto", "int8"))
    assert_recomputes(result, default)
    assert 0 < result.calibration.mean_score_error < result.calibration.max_score_error < 0.3
    in_streams = client.run(resnet18, blurred, precision="int8", workers=1)
    assert in_streams.rows == result.rows and in_streams.recomputed == result.recomputed
    for suffix in ("csv", "parquet"):
        done = shoal(
            "run", resnet18, blurred, "--precision", "int8", "-o", tmp_path / f"r.{suffix}"
        )
        assert f"recomputed in the default precision: {result.recomputed} (" in done.stderr
    job = trio.client.jobs.wait(trio.client.jobs.submit(resnet18, blurred, precision="int8"))
    assert list(trio.client.jobs.rows(job)) == result.rows

    threshold = next(row.score for row in result.rows if not row.is_recomputed and row.score < 0.99)
    near = client.run(resnet18, blurred, precision="int8", threshold=threshold)
    assert near.recomputed > result.recomputed


def test_a_heic_is_first_computed_from_its_preview(resnet18, blurred, tmp_path):
    for path in sorted(blurred.iterdir())[::4]:
        content = as_heic(Image.open(path).resize((768, 576)), tile_size=128, thumbnails=[320])
        (tmp_path / f"{path.stem}.heic").write_bytes(content)
    default, result = (client.run(resnet18, tmp_path, precision=one) for one in ("auto", "int8"))
    assert_recomputes(result, default)
    # The same tiles without a preview give other scores, but only where they are not recomputed.
    sure = next(row for row in result.rows if not row.is_recomputed)
    original = Image.open(blurred / f"{sure.path[-9:-5]}.jpg").resize((768, 576))
    output = tmp_path / "r.jsonl"
    client.run(resnet18, tmp_path, output, precision="int8")
    (tmp_path / "z.heic").write_bytes(as_heic(original, tile_size=128, thumbnails=[]))
    assert client.run(resnet18, tmp_path, output, precision="int8").resumed == len(result.rows)
    assert json.loads(output.read_text().splitlines()[-1])["score"] != sure.score


@pytest.mark.parametrize(
    "family, options", [("deep_vit", {}), ("siglip", {"classes": "ant,bee,cow"})]
)
def test_a_transformer_runs_in_onnx_runtime(family, options, swatches, trio, tmp_path):
    model = transformers_models.save(getattr(transformers_models, family), tmp_path / family)
    default = client.run(model, swatches, **options)
    result = client.run(model, swatches, precision="int8", **options)
    assert result.engine == "onnxruntime"
    assert_recomputes(result, default)
    job = trio.client.jobs.wait(
        trio.client.jobs.submit(model, swatches, precision="int8", **options)
    )
    assert "in int8" in trio.shoal("job", "show", job.id).stdout
    assert list(trio.client.jobs.rows(job)) == result.rows


def test_embeddings_stay_near_the_defaults(swatches, tmp_path):
    model = transformers_models.save(transformers_models.dinov2, tmp_path / "m")
    default, result = (client.run(model, swatches, precision=one) for one in ("auto", "int8"))
    ours, theirs = (np.array([row.embedding for row in one.rows]) for one in (result, default))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert (result.precision, result.recomputed) == ("int8", 0)
    assert 0.99 < result.calibration.cosine == pytest.approx(cosines.mean(), abs=1e-4)


def test_a_long_default_run_advises_int8_once(resnet18, crops, monkeypatch, site_with_brake, brake):
    monkeypatch.setenv("PYTHONPATH", str(site_with_brake))
    calibration = sys.modules["shoal.client.run.calibration"]
    monkeypatch.setattr(calibration, "LEAST_SAVING_S", float("-inf"))
    monkeypatch.setattr(calibration, "LEAST_SAVING_SHARE", float("-inf"))
    monkeypatch.setattr(calibration, "STEADY_ROWS", 0)
    notes = []
    client.run(resnet18, crops, on_note=notes.append)
    assert sum("--precision int8" in note for note in notes) == 1
