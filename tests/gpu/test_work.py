"""Jobs, requests and training on the device, and running out of its memory."""

import shutil

import numpy as np
import pytest
import timm
import torch
from msgspec.structs import replace

from shoal import client
from shoal.vision.engines.torch_engine import TorchEngine
from shoal.vision.prepare.cache import ModelCache
from shoal.vision.prepare.preparation import Conversion, prepare
from tests.support.clusters import local_cluster
from tests.support.models import Small, save_script
from tests.support.pictures import write_crops
from tests.support.preparing import order


def test_a_node_runs_one_worker_for_each_gpu(device, tiny, swatches, tmp_path):
    expected = [row.score for row in client.run(tiny, swatches, device="cpu").rows]
    with local_cluster(tmp_path / "cluster", 1, workers=4) as cluster:
        jobs = cluster.client.jobs
        job = jobs.wait(jobs.submit(tiny, swatches, device=device, count=2000))
        assert [row.score for row in jobs.rows(job)] == pytest.approx(20 * expected, abs=0.02)
        workers = cluster.process(cluster.leader).children()
        count = sum(one.cmdline()[-1].startswith("worker-") for one in workers)
        assert count and (device == "cpu" or count <= torch.cuda.device_count())
        with cluster.client.predictor(tiny, device=device) as predictor:
            (row,) = predictor.predict([min(swatches.iterdir())])
        assert row.score == pytest.approx(expected[0], abs=0.02)


def test_a_whole_network_is_fine_tuned(device, tiny, tmp_path):
    for number, path in enumerate(sorted(write_crops(tmp_path / "all", 40).iterdir())):
        (folder := tmp_path / "classes" / str(number % 4)).mkdir(parents=True, exist_ok=True)
        shutil.move(path, folder)
    made = timm.create_model("test_resnet")
    torch.save(made.state_dict(), weights := tmp_path / "w.pt")
    steps, options = [], {"weights": weights, "device": device, "epochs": 2}
    client.train(
        "timm:test_resnet", tmp_path / "classes", tmp_path / "m", on_step=steps.append, **options
    )
    rows = client.run(tmp_path / "m", tmp_path / "classes", device=device).rows
    assert steps and sum(row.path.split("/")[-2] == row.label for row in rows) >= 30


@pytest.mark.parametrize("room_mb, batch_size", [(150, range(2, 256)), (0, [1])])
def test_too_little_memory_halves_the_batch_and_then_uses_the_cpu(
    device, room_mb, batch_size, tmp_path
):
    if device != "cuda":
        pytest.skip("only a GPU's memory can be limited")
    request = order(save_script(Small(), tmp_path / "m.pt"), device="cuda")
    model = prepare(Conversion(request), ModelCache(tmp_path), 1).model
    images = [{"pixels": np.full((224, 224, 3), level, np.uint8)} for level in range(256)]
    engine = TorchEngine.open(model, 1, 0, len(images))
    on_cpu = TorchEngine.open(replace(model, device="cpu"), 1, 0, None)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (room_mb << 20) if room_mb else 0
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        got = engine.start(images)()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.batch_size in batch_size
    for ours, theirs in zip(got, on_cpu.start(images)(), strict=True):
        np.testing.assert_allclose(ours["output"], theirs["output"], atol=1e-3)
