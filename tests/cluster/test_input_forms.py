"""Archives, tables, videos and images in memory, through runs, jobs, graphs and requests."""

import io
import os
import sys
import zlib
from unittest.mock import patch

import av
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet
import pytest
from PIL import Image

from shoal import client
from shoal.client.jobs.pages import PageBuilder
from tests.support.containers import (
    noise_png,
    some_images,
    write_data_set,
    write_folder,
    write_tar,
    write_video,
    write_zip,
)
from tests.support.pictures import write_crops
from tests.support.processes import commits, read_jsonl, running, shoal, wait_for

CONTAINERS = ["a.zip", "a.tar", "a.tar.gz", "a.parquet", "a.mp4"]


@pytest.fixture(scope="module")
def trio(probe_log, trio):
    return trio


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_containers(folder, probe, each=6, side=24):
    """One of each form, all with different images. Returns the paths and values of their rows."""
    rows = []
    for number, write in enumerate([write_zip, write_tar, write_tar, write_data_set]):
        name, members = CONTAINERS[number], some_images(each, side, first=1000 * number)
        write(folder / name, members)
        within = range(each) if write is write_data_set else members
        values = map(probe.value_of, members.values())
        rows += zip((f"{name}::{one}" for one in within), values, strict=True)
    with av.open(write_video(folder / "a.mp4", 25 * each)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)][::25]
    return rows + [("a.mp4", zlib.crc32(frame.tobytes())) for frame in frames]


def pairs(rows):
    return [(row.path.removeprefix("store://in/"), row.value) for row in rows]


def finished(cluster, *arguments, **options):
    jobs = cluster.client.jobs
    job = jobs.wait(jobs.submit(*arguments, **options))
    return job, list(jobs.rows(job))


def test_a_run_takes_every_form_and_computes_none_of_it_twice(probe, tmp_path):
    expected = write_containers(tmp_path, probe)
    result = client.run(probe.model, CONTAINERS, "o.parquet")
    table = result.to_arrow()
    assert [*zip(table["path"].to_pylist(), table["value"].to_pylist(), strict=True)] == expected
    assert table["frame"].to_pylist() == [None] * 24 + [0, 25, 50, 75, 100, 125]
    assert table["time_s"].to_pylist()[24:] == [0, 1, 2, 3, 4, 5] and probe.calls() == 30
    for _ in "stamps", "content":
        again = client.run(probe.model, CONTAINERS, "o.parquet")
        assert (again.resumed, probe.calls()) == (30, 0) and again.to_arrow().equals(table)
        for name in CONTAINERS:
            os.utime(name)
    assert client.run(probe.model, CONTAINERS, "o.parquet", every="500ms").resumed == 30


def test_every_form_keeps_one_row_through_a_killed_worker_and_a_killed_run(probe, tmp_path):
    expected = write_containers(tmp_path, probe, each=40)
    order = CONTAINERS[2:] + CONTAINERS[:2]
    probe.slow.touch()
    with running("run", probe.model, *order, "-o", "o.jsonl") as process:
        psutil.Process(wait_for(probe.pids)[0]).kill()
        wait_for(lambda: len(probe.pids()) > 50 and commits("o.jsonl"))
        assert process.poll() is None
    probe.slow.unlink()
    assert 0 < client.run(probe.model, order, "o.jsonl").resumed < 200
    rows = [(row["path"], row["value"]) for row in read_jsonl("o.jsonl")]
    assert rows == expected[80:] + expected[:80]


def test_a_large_compressed_tar_is_read_once_and_never_held_whole(probe, tmp_path, monkeypatch):
    def read_bytes():
        return psutil.Process().io_counters().read_chars

    def note_held(progress):
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        own = (link for link in links if "shoal-inputs" in os.path.realpath(link))
        held.extend(os.stat(link).st_blocks * 512 for link in own)
        reads.append(read_bytes())

    client.run(probe.model, noise_png(0))  # so that imports do not count as reads
    monkeypatch.setattr(sys.modules["shoal.client.run.manifest"], "AHEAD_BYTES", 1)
    monkeypatch.setattr(
        sys.modules["shoal.client.run.embedded_job"], "MAX_HELD_BYTES_PER_WORKER", 1
    )
    members, held, reads = some_images(120, side=256), [], [read_bytes()]
    size_bytes = write_tar(tmp_path / "a.tar.gz", members).stat().st_size
    rows = client.run(probe.model, "a.tar.gz", on_progress=note_held).rows
    assert [row.value for row in rows] == [*map(probe.value_of, members.values())]
    assert 0 < max(held) < size_bytes / 4 and reads[-1] - reads[0] < 1.5 * size_bytes


def test_a_table_and_images_in_memory_go_in_and_a_table_comes_out(probe, tmp_path):
    members = some_images(3)
    write_folder(tmp_path, members)
    values = [*map(probe.value_of, members.values())]
    frame = pd.DataFrame({"id": ["007", "8", "9"], "file": [*members]})
    got = client.run(probe.model, frame, keep="id").to_pandas()
    assert got[["path", "id", "value"]].values.tolist() == [
        [*row] for row in zip(members, frame["id"], values, strict=True)
    ]
    frame.to_csv("t.csv", sep=";", index=False)
    assert "007" in shoal("run", probe.model, "@t.csv", "--keep", "id").stdout
    for output in "o.csv", "o.json", "o.jsonl":
        table = client.run(probe.model, "@t.csv", output, keep="id").to_arrow()
        assert table.select(["id", "value"]).to_pydict() == {"id": [*frame["id"]], "value": values}
    first, second, third = members.values()
    images = [Image.open(io.BytesIO(first)), np.asarray(Image.open(io.BytesIO(second))), third]
    rows = client.run(probe.model, iter([*images, b"no image", "dir/000.png"])).rows
    assert [row.value for row in rows] == [*values, None, values[0]]
    assert [row.path for row in rows] == [None] * 4 + ["dir/000.png"] and rows[3].error


@pytest.mark.parametrize("place", ["in place", "uploaded", "stored"])
def test_a_job_takes_every_form_and_an_update_computes_only_what_is_new(
    trio, probe, tmp_path, place
):
    def submit(**options):
        inputs = CONTAINERS
        if place == "stored":
            inputs = [f"store://in/{name}" for name in CONTAINERS]
            for name in CONTAINERS:
                trio.client.store.put(name, f"in/{name}")
        return finished(trio, probe.model, inputs, in_place=place != "uploaded", **options)

    expected = write_containers(tmp_path, probe)
    job, rows = submit()
    assert pairs(rows) == expected and (rows[-1].frame, rows[-1].time_s) == (125, 5)
    assert job.resumed == 0 and probe.calls() >= 30
    write_zip(tmp_path / "a.zip", some_images(7))
    expected.insert(6, ("a.zip::dir/006.png", probe.value_of(noise_png(6))))
    update, rows = submit(update=job)
    assert pairs(rows) == expected and (update.resumed, probe.calls()) == (30, 1)
    trio.client.jobs.rm(job)
    again, rows = submit(update=update.name)
    assert pairs(rows) == expected and (again.resumed, probe.calls()) == (31, 0)


def test_an_update_uploads_only_what_it_computes(trio, probe, tmp_path, monkeypatch):
    from shoal.client.jobs import input_uploader

    def noting(catalog, items, **options):
        uploaded.extend(item.blob for item in items)
        return upload(catalog, items, **options)

    uploaded, upload = [], input_uploader.upload
    monkeypatch.setattr(input_uploader, "upload", noting)
    folder = write_folder(
        tmp_path / "p", some_images(20) | {"bad.png": b"", "twin.png": noise_png(0)}
    )
    job, _ = finished(trio, probe.model, "p", in_place=False, name="nightly")
    assert (job.failed, job.duplicates, len({*uploaded})) == (1, 1, 21)
    (folder / "dir").rename(folder / "moved")
    write_folder(folder, {"bad.png": noise_png(50), "moved/003.png": noise_png(51)})
    uploaded.clear()
    job, rows = finished(trio, probe.model, "p", in_place=False, name="nightly", update="nightly")
    assert (job.total, job.resumed, job.failed, len(uploaded)) == (22, 20, 0, 2)
    assert [row.value for row in rows] == [
        probe.value_of((tmp_path / row.path).read_bytes()) for row in rows
    ]
    shown = trio.json(
        "job", "submit", probe.model, "p", "--update", "nightly", "--bits=9", "--wait"
    )
    assert (shown["resumed"], shown["done"]) == (0, 22)
    probe.calls()
    counted, _ = finished(trio, probe.model, "p/twin.png", count=5)
    assert counted.duplicates == 0 and probe.calls() >= 5


@pytest.mark.slow
def test_a_submit_that_is_cut_short_within_an_archive_resumes(trio, probe, tmp_path):
    def only_first_page(builder, *arguments):
        yield next(pages(builder, *arguments))
        wait_for(lambda: trio.client.jobs.ls()[-1].total)
        raise KeyboardInterrupt

    expected, order = write_containers(tmp_path, probe, each=40), CONTAINERS[2:]
    pages = PageBuilder.pages
    with patch.object(PageBuilder, "pages", only_first_page), pytest.raises(KeyboardInterrupt):
        trio.client.jobs.submit(probe.model, order, in_place=False)
    begun = trio.client.jobs.ls()[-1]
    assert begun.is_listing and 0 < begun.total < 120
    job, rows = finished(trio, probe.model, order, in_place=False)
    assert job.id == begun.id and pairs(rows) == expected[80:]


def test_jobs_graphs_and_requests_take_tables_and_images_in_memory(trio, probe, tmp_path):
    expected, members = write_containers(tmp_path, probe, each=2), some_images(2, first=70)
    images = [Image.open(io.BytesIO(content)) for content in members.values()]
    table = pd.DataFrame({"what": pd.Series([*images, "a.mp4"]), "n": np.int16([1, 2, 3])})
    values = [*map(probe.value_of, members.values()), *(value for _, value in expected[-2:])]
    job, _ = finished(trio, probe.model, table, keep="n")
    trio.client.jobs.results(job, "o.parquet")
    got = pyarrow.parquet.read_table("o.parquet")
    assert got["value"].to_pylist() == values and got["n"].to_pylist() == [1, 2, 3, 3]
    assert got["n"].type == "int16" and b'"keep"' in got.schema.metadata[b"shoal"]
    answers = trio.client.predict(probe.model, table, keep="n")
    assert [(one.value, one.extra["n"], one.frame) for one in answers] == [
        *zip(values, [1, 2, 3, 3], [None, None, 0, 25], strict=True)
    ]
    assert pairs(trio.client.predict(probe.model, CONTAINERS)) == expected
    for name in "a.tar.gz", "a.mp4":
        trio.client.store.put(name, f"step/{name}")
    reads = ["step/a.tar.gz", "step/a.mp4"]
    step = client.Task(
        "step", model=probe.model, reads=reads, writes=["step.jsonl"], options={"every": "2s"}
    )
    assert trio.client.jobs.wait(trio.client.tasks.submit([step])).state == "done"
    trio.client.store.get("step.jsonl", "step.jsonl")
    wanted = [value for _, value in expected[4:6] + expected[8:9]]
    assert [row["value"] for row in read_jsonl("step.jsonl")] == wanted


@pytest.mark.slow
def test_large_stored_containers_and_duplicates_survive_the_leaders_death(
    probe_log, cluster, probe, tmp_path
):
    cluster.up(5, workers=1)
    expected = write_containers(tmp_path, probe, each=30, side=480)
    write_tar(tmp_path / "b.tar.gz", members := some_images(30, 480, first=2000))
    expected += [(f"b.tar.gz::{name}", probe.value_of(one)) for name, one in members.items()]
    for name in (names := [*CONTAINERS, "b.tar.gz"]):
        cluster.client.store.put(name, f"in/{name}")
    jobs = cluster.client.jobs
    probe.slow.touch()
    job = jobs.submit(probe.model, [f"store://in/{name}" for name in names])
    cluster.kill(dead := cluster.leader)
    probe.slow.unlink()
    assert jobs.wait(job).duplicates == 30 and pairs(jobs.rows(job)) == expected
    staged = [cluster.data(name).path / "staging" for name in cluster.nodes() if name != dead]
    assert any(list(folder.glob("container-*")) for folder in staged)
    wait_for(lambda: not any(list(folder.glob("container-*")) for folder in staged))


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_a_real_model_is_checked_calibrated_and_reported_on_containers(trio, resnet18, tmp_path):
    model, photos = resnet18, sorted(write_crops(tmp_path / "p", 16).iterdir())
    for number, write in enumerate([write_zip, write_tar, write_tar, write_data_set]):
        write(tmp_path / CONTAINERS[number], {p.name: p.read_bytes() for p in photos[number::4]})
    write_video(tmp_path / "a.mp4")
    check = client.check_model(model, [*CONTAINERS, noise_png(77)], precision="fp32")
    assert (check.total, check.failed, check.agreement) == (21, 0, 1)
    assert client.run(model, CONTAINERS, precision="int8").calibration.images == 13
    job, rows = finished(trio, model, CONTAINERS[:4], precision="int8")
    update, more = finished(trio, model, CONTAINERS, precision="int8", update=job)
    assert (update.precision, update.resumed, more[:16]) == ("int8", 16, rows)
    trio.client.jobs.report(update, "report.html")
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") >= 20
