"""Real commands and nodes at the limits of open files, connections and memory."""

import json
import os
import resource
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from PIL import Image

from shoal.bus.limits import ORIGINAL_LIMIT_VARIABLE, raise_open_file_limit
from shoal.client import Task
from shoal.vision.images.decode_budget import DecodeBudget
from tests.support.gateways import Site, serving
from tests.support.processes import SHOAL, spare_descriptors, wait_for, workers_of


def under_ulimit(flags, *arguments):
    return ["bash", "-c", f'ulimit {flags}; exec "$@"', "bash", SHOAL, *arguments]


@pytest.mark.parametrize("limit", [12, 32])
def test_a_run_under_a_low_hard_limit_fails_at_once_and_says_why(tiny, swatches, limit):
    command = under_ulimit(f"-n {limit}", "run", tiny, swatches)
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"the limit of {limit} open files is too low" in done.stderr.splitlines()[-1]


def test_a_run_under_a_low_soft_limit_works(tiny, swatches, expected):
    command = under_ulimit("-Sn 32", "run", tiny, swatches, "--json")
    done = subprocess.run(command, capture_output=True, timeout=100, check=True)
    assert [row["label"] for row in json.loads(done.stdout)["rows"]] == [r.label for r in expected]


def test_a_tasks_command_gets_the_users_own_soft_limit(cluster):
    environment = os.environ | {"SHOAL_CLUSTER": str(cluster.folder)}
    environment.pop(ORIGINAL_LIMIT_VARIABLE, None)
    subprocess.run(under_ulimit("-Sn 200", "up", "--nodes", "1"), env=environment, check=True)
    assert cluster.process("n1").rlimit(resource.RLIMIT_NOFILE)[0] > 200
    done = cluster.shoal("task", "submit", "--wait", "--", "sh", "-c", "ulimit -Sn")
    assert done.stdout == "200\n"


@pytest.mark.slow
def test_jobs_wait_for_descriptors_and_then_go_on(cluster, tiny, swatches, expected):
    cluster.up(1, workers=2)
    node, jobs = cluster.process("n1"), cluster.client.jobs
    job = cluster.json("job", "submit", tiny, swatches)["id"]
    jobs.wait(job)
    for worker in workers_of(node):
        worker.kill()
    wait_for(lambda: not node.children())
    with spare_descriptors(node, 4):
        job = cluster.json("job", "submit", tiny, swatches, "--top-k", "2")["id"]
        task = cluster.client.tasks.submit(Task("nothing", shell="true")).id
        wait_for(lambda: "cannot start the worker process" in (jobs.show(job).waiting_on or ""))
        wait_for(lambda: "cannot start the runner process" in (jobs.show(task).waiting_on or ""))
    assert (jobs.wait(job).done, jobs.wait(job).failed) == (len(expected), 0)
    assert jobs.wait(task).state == "done" and node.is_running()
    assert "crashed\n" not in cluster.data("n1").log_file.read_text()


def test_idle_connections_do_not_disable_the_gateway(tmp_path, tiny, swatches, expected):
    raise_open_file_limit()
    command = under_ulimit("-n 1024", "serve", tiny, "--port", "0", "--cluster", tmp_path, "--json")
    with ExitStack() as closing:
        errors = closing.enter_context((tmp_path / "stderr").open("wb"))
        gateway = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)
        closing.enter_context(gateway)
        closing.callback(gateway.kill)
        site = Site(json.loads(gateway.stdout.readline())["url"])
        host, port = site.address.split(":")
        for _ in range(1100):
            closing.enter_context(socket.create_connection((host, port)))
        assert site.ask("/predictions/tiny", (swatches / "0000.png").read_bytes()).status == 200
        assert psutil.Process(gateway.pid).num_fds() < 700
        for _ in range(300):
            with socket.create_connection((host, port)) as connection:
                connection.sendall(b"not HTTP\r\n\r\n")
                assert connection.recv(100).startswith(b"HTTP/1.1 400")
        gateway.terminate()
        assert gateway.wait(60) == 0
    assert (tmp_path / "stderr").stat().st_size < 2000


def waits_for_memory(process):
    """Whether one of its workers has the budget's file open."""
    files = (file for worker in workers_of(process) for file in worker.open_files())
    return any(file.path.endswith("decode.lock") for file in files)


@pytest.mark.slow
def test_a_wait_for_decoding_memory_is_no_hang_in_a_job_or_a_request(cluster, tiny, tmp_path):
    Image.new("P", (4500, 4500)).save(large := tmp_path / "large.png")
    Image.new("RGB", (40, 30)).save(small := tmp_path / "small.png")
    cluster.up(1, workers=2)
    node, budget = cluster.process("n1"), DecodeBudget(cluster.data("n1").decode_lock, 1 << 12)
    limit = "--image-timeout", "2"
    with (
        serving(cluster.folder, tiny, *limit, "--max-workers", "1") as site,
        ThreadPoolExecutor() as pool,
    ):
        with budget.reserve(1 << 50):
            assert site.ask("/predictions/tiny", small.read_bytes()).status == 200
            job = cluster.json("job", "submit", tiny, large, *limit)["id"]
            request = pool.submit(site.ask, "/predictions/tiny", large.read_bytes())
            wait_for(lambda: waits_for_memory(node))
            workers = workers_of(node)
            time.sleep(6)  # past the timeout, in which nothing must happen
            assert not request.done() and cluster.client.jobs.show(job).done == 0
        assert request.result().status == 200 and cluster.client.jobs.wait(job).failed == 0
        assert all(worker.is_running() for worker in workers)
