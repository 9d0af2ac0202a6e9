"""Tasks across several real nodes, and output that is kept whole."""

import json
import re
import sys

import pytest

from shoal.client import Task
from tests.support.processes import wait_for
from tests.support.steps import ALL_REDUCE


@pytest.fixture
def pair(cluster):
    cluster.up(2, workers=1)
    return cluster


def stored(cluster, name, tmp_path):
    cluster.client.store.get(name, tmp_path / "got")
    return (tmp_path / "got").read_text()


@pytest.mark.parametrize(
    ("launcher", "sums"),
    [
        ([sys.executable], ["0 of 2: 3", "1 of 2: 3"]),
        pytest.param(
            ["torchrun", "--nproc-per-node", "2"],
            [f"{rank} of 4: 10" for rank in range(4)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_parts_add_up_their_ranks_on_gloo(pair, tmp_path, launcher, sums):
    (script := tmp_path / "reduce.py").write_text(ALL_REDUCE)
    words = "task", "submit", "--nodes", "2", "--wait", "--json", "--", *launcher, script
    done = json.loads(pair.shoal(*words).stdout)
    assert sorted(re.findall(r"\d of \d: \d+", done["stdout"])) == sums
    (task,) = pair.client.tasks.ls(done["id"])
    assert sorted(task.placed_on) == ["n1", "n2"]
    assert "wants 3 nodes" in pair.json("task", "submit", "--nodes", "3", "true", code=1)["error"]


def test_a_failed_part_stops_the_other_and_each_ranks_files_and_output_are_kept(pair, tmp_path):
    line = (
        'echo "rank $RANK"; cat "$SHOAL_HOSTFILE"; echo $RANK > out/shard; touch temporary; '
        f"[ -e {tmp_path}/mended ] || {{ [ $RANK = 0 ] && sleep 1000; "
        f"until [ -e {tmp_path}/seen ]; do sleep 0.05; done; exit 7; }}"
    )
    client = pair.client
    job = client.tasks.submit(Task("wide", shell=line, nodes=2, writes="out/", stdout="log"))
    wait_for(lambda: b"".join(out.data for out in client.tasks.logs(job)).count(b"slots") == 2)
    (tmp_path / "seen").touch()
    assert client.jobs.wait(job).error.endswith(": exit code 7")
    assert client.jobs.show(job).error.startswith("rank 1 on n")
    assert stored(pair, "log", tmp_path) == "rank 0\n127.0.0.1 slots=2\n"

    (tmp_path / "mended").touch()
    assert client.jobs.wait(client.jobs.retry(job)).state == "done"
    assert stored(pair, "out/shard", tmp_path) == "0\n"
    assert stored(pair, "log.1", tmp_path).startswith("rank 1\n")
    assert [file.name for file in client.store.ls(f"tasks/{job.id}/rank-1")] == [
        f"tasks/{job.id}/rank-1/out/shard"
    ]
    assert client.tasks.ls(job)[0].stored_under == f"tasks/{job.id}/"


@pytest.mark.slow
def test_a_node_that_is_killed_under_gloo_costs_no_retry(cluster, tmp_path):
    cluster.up(3, workers=1)
    waiting = f"""
import os, pathlib
pathlib.Path("{tmp_path}", "began-" + os.environ["RANK"]).touch()
go = torch.zeros(1)
while not go.item():
    go = torch.tensor([float(os.path.exists("{tmp_path}/go"))])
    dist.all_reduce(go)
dist.destroy_process_group()
"""
    (script := tmp_path / "loop.py").write_text(
        ALL_REDUCE.replace("dist.destroy_process_group()", waiting)
    )
    job = cluster.client.tasks.submit(Task("wide", command=[sys.executable, script], nodes=2))
    wait_for(lambda: len([*tmp_path.glob("began-*")]) == 2)
    victim = cluster.client.tasks.ls(job)[0].placed_on[1]
    cluster.kill(victim)
    wait_for(lambda: victim not in cluster.client.tasks.ls(job)[0].placed_on)
    (tmp_path / "go").touch()
    assert cluster.client.jobs.wait(job).state == "done"
    assert not cluster.client.tasks.ls(job)[0].failures


def test_whole_output_is_stored_whatever_its_size_and_however_the_task_ends(cluster, tmp_path):
    cluster.up(1, workers=1)
    client, names = cluster.client, ["--stdout", "logs/out", "--stderr", "logs/err"]
    line = "seq 2000000; pwd >&2; exit 3"
    cluster.shoal("task", "submit", *names, "--wait", "--shell", line, cwd=tmp_path, code=1)
    assert stored(cluster, "logs/out", tmp_path) == "".join(f"{n + 1}\n" for n in range(2_000_000))
    assert stored(cluster, "logs/err", tmp_path) == f"{tmp_path}\n"

    graph = [
        Task("say", function="builtins:print", args=["hello"], stdout="both", stderr="both"),
        Task("shout", shell="tr a-z A-Z < both", reads="both", stdout="loud"),
    ]
    assert client.jobs.wait(client.tasks.submit(graph)).state == "done"
    assert stored(cluster, "loud", tmp_path) == "HELLO\n"

    job = client.tasks.submit(Task("long", shell="echo so far; sleep 1000", stdout="cut"))
    wait_for(lambda: [*client.tasks.logs(job)])
    client.jobs.cancel(job)
    wait_for(lambda: any(file.name == "cut" for file in client.store.ls()))
    assert stored(cluster, "cut", tmp_path) == "so far\n"
