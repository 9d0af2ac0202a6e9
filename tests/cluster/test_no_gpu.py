"""A machine that has a CUDA driver, but no GPU that works."""

import psutil
import pytest

from shoal.vision.hardware import may_have_gpu

pytestmark = [pytest.mark.slow, pytest.mark.skipif(may_have_gpu(), reason="it has a real driver")]


@pytest.fixture(autouse=True)
def useless_driver(tmp_path, monkeypatch):
    """Any library will do under that name."""
    library = next(one.path for one in psutil.Process().memory_maps() if "/libm." in one.path)
    (tmp_path / "libcuda.so.1").symlink_to(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_run_and_a_node_use_the_cpu_and_say_why(cluster, tiny, swatches):
    said = "there is a CUDA driver, but PyTorch"
    assert f"The CPU is used, since {said}" in cluster.shoal("run", tiny, swatches).stderr
    cluster.up(1, workers=1)
    job = cluster.client.jobs.wait(cluster.client.jobs.submit(tiny, swatches))
    assert (job.done, job.failed) == (100, 0)
    logs = cluster.client.node_logs(cluster.leader, lines=1000)
    assert f"computes on its CPU, since {said}" in logs and "cannot be loaded" not in logs
