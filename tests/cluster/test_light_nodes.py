"""Nodes that really lack PyTorch: their Python sees all of the tests' packages but those."""

import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from shoal.client import ShoalError, Task
from shoal.vision.installation import LEFT_OUT, light_requirements
from tests.support.environments import linked_environment
from tests.support.processes import wait_for
from tests.support.trainings import write_config, write_shapes


@pytest.fixture(scope="module")
def light_shoal(tmp_path_factory):
    python = linked_environment(tmp_path_factory.mktemp("light"), without=LEFT_OUT)

    def shoal(cluster, *words):
        command = python, "-m", "shoal.cli", "--cluster", cluster.folder, *words
        return subprocess.run(command, capture_output=True, text=True)

    return shoal


def test_the_requirements_leave_out_pytorch_and_the_extras():
    names = {Requirement(line).name.lower() for line in light_requirements()}
    assert {"openvino", "onnxruntime", "pyzmq"} <= names and not names & {*LEFT_OUT, "pytest"}


def test_a_light_node_runs_converted_models_and_the_rest_goes_to_a_full_one(
    cluster, light_shoal, tiny, swatches, expected, tmp_path
):
    assert not light_shoal(cluster, "up", "--nodes", "1", "--workers", "1").returncode
    client = cluster.client
    job = client.jobs.wait(client.jobs.submit(tiny, swatches))
    assert [row.top for row in client.jobs.rows(job)] == [row.top for row in expected]
    (check,) = (check for check in client.doctor().checks if check.topic == "light")
    assert check.status == "warning" and ": n1. No node here can run functions" in check.detail
    for words in [("run", tiny, swatches), ("view", "job:" + job.id, "--no-open")]:
        assert "this is a light installation" in light_shoal(cluster, *words).stderr

    (tmp_path / "mean.py").write_text("def mean(image):\n    import torch\n    return 1")
    waiting = [
        client.jobs.submit(f"py:{tmp_path}/mean.py:mean", swatches),
        # This policy uses SciPy where the leader has it.
        client.tasks.submit(
            Task("t", command=[sys.executable, "-c", "import torch"]), policy="transfer-cost"
        ),
    ]
    for job in waiting:
        wait_for(lambda job=job: "light" in (client.jobs.show(job).waiting_on or ""))
    client.start_node("full", workers=1)
    ended = [client.jobs.wait(job) for job in waiting]
    assert [(job.state, job.failed) for job in ended] == [("done", 0)] * 2


@pytest.mark.slow
def test_a_light_leader_runs_a_training_whose_first_weights_another_node_makes(
    cluster, light_shoal, tmp_path
):
    def train(node):
        edges = {"x": {"node": "n1", "clients": {"a": {"node": node, "data": str(data)}}}}
        return cluster.client.fed.train(write_config(tmp_path / "f.toml", edges=edges))

    assert not light_shoal(cluster, "up", "--nodes", "1", "--workers", "1").returncode
    cluster.client.start_node("full", workers=1)
    data = write_shapes(tmp_path / "data")
    with pytest.raises(ShoalError, match="is on n1, a light node"):
        train("n1")
    assert cluster.client.jobs.wait(train("full")).state == "done" and cluster.leader == "n1"
