"""Serving on a real cluster: its pool, its jobs, its faults and its new versions."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from shoal.client import ShoalError, UsageError
from shoal.client.online import deployments
from tests.support.gateways import Site, more, serving
from tests.support.models import Small, save_script
from tests.support.pictures import as_png, cat
from tests.support.processes import is_gone, wait_for

PATH = "/predictions/net"


@pytest.fixture(scope="module")
def swatch(swatches):
    return (swatches / "0000.png").read_bytes()


def workers_of(cluster, count):
    """Waits until there are just that many, and all are ready."""

    def ready():
        workers = cluster.client.workers()
        return (
            len(workers) == count
            and all(worker.state != "starting" for worker in workers)
            and workers
        )

    return wait_for(ready)


@pytest.mark.slow
def test_no_request_fails_through_deaths_a_job_and_a_new_version(
    cluster, tiny, swatches, swatch, expected, tmp_path
):
    cluster.up(3)
    cluster.client.models.add("net", tiny)
    newer = save_script(Small(classes=2), tmp_path / "newer.pt")
    with serving(cluster.folder, "net") as site, site.load(PATH, swatch, 4) as responses:
        pids = {worker.pid for worker in workers_of(cluster, 3)}
        job = cluster.client.jobs.submit("net", swatches)
        assert cluster.client.jobs.wait(job).state == "done"
        assert [row.top for row in cluster.client.jobs.rows(job)] == [row.top for row in expected]
        assert {worker.pid for worker in cluster.client.workers()} == pids
        assert site.metric("shoal_nodes", state="alive") == 3
        wait_for(lambda: site.metric("shoal_batch_images_total") == 100)
        assert site.metric("shoal_store_bytes") > 0

        for pid in pids:
            psutil.Process(pid).kill()
        wait_for(lambda: not pids & {worker.pid for worker in cluster.client.workers()})
        more(responses, 20)
        cluster.kill(leader := cluster.leader)
        more(responses, 20)
        cluster.client.models.add("net", newer)
        wait_for(lambda: responses[-1].headers["X-Model-Version"] == "2")

        # With no quorum, and so no leader.
        cluster.kill(next(name for name in ("n1", "n2", "n3") if name != leader))
        wait_for(lambda: site.metric("shoal_leader_up") == 0)
        more(responses, 20)
    assert {
        (response.status, response.headers["X-Model-Version"], len(response.json))
        for response in responses
    } == {
        (200, "1", 5),
        (200, "2", 2),
    }


@pytest.mark.slow
def test_the_pool_grows_and_shrinks_and_a_full_queue_refuses(cluster, tiny, swatch):
    cluster.up(1, workers=3)
    cluster.client.models.add("net", tiny)
    pool = {"max_workers": 2, "idle_timeout_s": 2, "max_queue": 8}
    with cluster.client.serve("net", port=0, **pool) as server:
        server.wait_until_ready()
        site, (first,) = Site(server.url), workers_of(cluster, 1)
        assert (first.node, first.model, first.state) == ("n1", "net", "idle")
        with site.load(PATH, as_png(cat().resize((1500, 1000))), 6) as responses:
            wait_for(lambda: len({response.headers["X-Worker"] for response in responses}) == 2)
            both = workers_of(cluster, 2)
            wait_for(lambda: all(item["served"] for item in cluster.json("worker", "ls")))
        assert all("serving" in Path(worker.log).read_text() for worker in both)
        assert both[0].log != both[1].log

        (last,) = workers_of(cluster, 1)
        (stopped := psutil.Process(last.pid)).suspend()
        cluster.pause("n1")  # or it would start another
        wait_for(lambda: site.ask("/v2/health/ready").status == 400)
        assert site.ask("/ping").status == 503 and site.ask("/v2/health/live").status == 200
        assert "no node answers" in site.ask("/v2/models/net/ready").json["error"]
        with ThreadPoolExecutor(8) as clients:
            waiting = clients.map(lambda _: site.ask(PATH, swatch), range(8))
            wait_for(lambda: site.metric("shoal_queued_images") == 8)
            refusal = site.ask(PATH, swatch)
            assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
            stopped.resume()
            cluster.resume("n1")
            assert {item.status for item in waiting} == {200}
    wait_for(lambda: is_gone(stopped) and not cluster.client.workers())


@pytest.mark.slow
def test_a_built_in_name_that_is_then_added_switches_even_after_a_passing_fault(
    trio, resnet18, tiny, swatch, monkeypatch
):
    def fail_once(*_):
        monkeypatch.undo()
        raise ShoalError("cannot read the model")

    with trio.client.serve(resnet18, port=0) as server:
        server.wait_until_ready()
        site, path = Site(server.url), f"/predictions/{resnet18}"
        assert not any(label.startswith("class_") for label in site.ask(path, swatch).json)
        monkeypatch.setattr(deployments, "ModelPackager", fail_once)
        trio.client.models.add(resnet18, tiny)
        wait_for(lambda: all(label.startswith("class_") for label in site.ask(path, swatch).json))
        assert deployments.ModelPackager is not fail_once


def test_predict_gives_the_rows_of_a_run_over_the_bus(trio, tiny, swatches, swatch, expected):
    def answers(rows):
        return [(row.index, row.status, row.top) for row in rows]

    assert answers(trio.client.predict(tiny, swatches)) == answers(expected)
    with trio.client.predictor(tiny, top_k=1) as predictor:
        good, bad = predictor.predict([swatch, b"text"])
        with pytest.raises(UsageError, match="makes none"):
            predictor.predict(swatch, "folder")
    assert (good.path, good.top) == (None, expected[0].top[:1])
    assert bad.status == "error" and "not an image" in bad.error
    shown = trio.json("predict", tiny, swatches / "0001.png", __file__, code=3)
    assert [row["label"] for row in shown] == [expected[1].label, None]
    assert not trio.client.jobs.ls()


@pytest.mark.slow
def test_scaling_a_served_model_holds_through_a_restart_and_ends_with_its_gateway(
    cluster, tiny, swatch
):
    cluster.up(1, workers=3)
    cluster.client.models.add("net", tiny)
    assert "Start `shoal serve`" in cluster.json("worker", "scale", "net", "2", code=1)["error"]
    with serving(cluster.folder, "net", "--max-workers", "1", "--idle-timeout", "1") as site:
        assert cluster.json("worker", "scale", "NET", "5")["nodes"] == {"n1": 3}
        for worker in workers_of(cluster, 3):
            listening = psutil.Process(worker.pid).net_connections()
            assert worker.port in [one.laddr.port for one in listening if one.status == "LISTEN"]
        assert str(worker.port) in cluster.shoal("worker", "ls").stdout
        assert "It serves net." in cluster.json("worker", "scale", "other", "2", code=1)["error"]
        cluster.client.scale_workers("net", 2)
        workers_of(cluster, 2)
        cluster.kill("n1")
        cluster.restart("n1")
        workers_of(cluster, 2)
        assert site.ask(PATH, swatch).status == 200
        site.process.terminate()
        assert site.process.wait() == 0
    with serving(cluster.folder, "net"):
        workers_of(cluster, 1)
