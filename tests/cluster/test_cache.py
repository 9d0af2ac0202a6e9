"""The model cache under real runs, jobs and gateways: deleted, full, and beside users' photos."""

import hashlib
import shutil

import psutil
import pytest

from shoal import client
from shoal.client import Cluster
from shoal.vision.prepare.eviction import list_entries
from tests.support.cache_entries import add_entry
from tests.support.pictures import write_crops
from tests.support.processes import is_gone, wait_for, workers_of


@pytest.fixture
def cache(expected, model_cache, tmp_path, monkeypatch):
    """A cache of the test's own, which has the tiny model already."""
    for entry in list_entries(model_cache):
        if entry.size_bytes < 1 << 20:
            shutil.copytree(entry.folder, tmp_path / "cache/models" / entry.folder.name)
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def deleting(cache):
    """Notes are given to this. The one on the engine comes before any worker loads the model."""
    return lambda note: shutil.rmtree(cache) if note.startswith("Engine:") else None


def test_a_run_carries_on_when_the_cache_is_deleted(cache, tiny, swatches, expected):
    assert client.run(tiny, swatches, on_note=deleting(cache)).rows == expected
    assert not cache.exists()


def test_a_job_carries_on_when_the_cache_is_deleted(cache, cluster, tiny, swatches, expected):
    cluster.up(1, workers=1)
    jobs = Cluster(cluster.folder, on_note=deleting(cache)).jobs
    assert list(jobs.rows(jobs.wait(jobs.submit(tiny, swatches)))) == expected
    assert not cache.exists()


def test_a_gateway_replaces_its_worker_when_the_cache_is_deleted(cache, tiny, expected, tmp_path):
    with Cluster(tmp_path / "none").predictor(tiny) as predictor:
        assert predictor.predict(expected[0].path)[0].top == expected[0].top
        shutil.rmtree(cache)
        (worker,) = workers_of(psutil.Process())
        worker.kill()
        wait_for(lambda: is_gone(worker))
        assert predictor.predict(expected[1].path)[0].top == expected[1].top


def test_a_run_brings_the_cache_back_to_its_limit(cache, tiny, swatches, monkeypatch):
    for number in range(3):
        add_entry(cache, number, 40_000_000, used_at=number)
    (cache / "samples").mkdir()
    (cache / "samples" / ("a" * 64)).write_bytes(b"a photo that an earlier release left")
    monkeypatch.setenv("SHOAL_CACHE_LIMIT", "100MB")
    client.run(tiny, swatches, limit=1)
    large = [entry.folder.name for entry in list_entries(cache) if entry.size_bytes > 1 << 20]
    assert [int(name, 16) for name in large] == [1, 2]
    assert [path.name for path in cache.iterdir()] == ["models"]


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_calibrating_on_stored_photos_leaves_no_copy(cache, cluster, tiny_without_ties, tmp_path):
    cluster.up(1, workers=1)
    cluster.client.store.put(photos := write_crops(tmp_path / "photos", 100), "photos")
    (temporary := tmp_path / "temporary").mkdir()
    submit = "job", "submit", tiny_without_ties, "store://photos", "--precision", "int8", "--wait"
    first, second = (cluster.shoal(*submit, env={"TMPDIR": str(temporary)}) for _ in range(2))
    assert "calibrated on 66" in first.stderr and "Preparing" not in second.stderr

    def digests(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {hashlib.sha256(file.read_bytes()).digest() for file in files}

    assert not digests(cache) & digests(photos) and not any(temporary.iterdir())
