"""`shoal job`, `shoal model` and their Python API, on three real nodes."""

import asyncio
import csv
import json
import os
import re
import shutil
from itertools import islice

import pytest

from shoal import client
from shoal.actors.inference.messages import AddModel
from shoal.client import ShoalError, UsageError
from shoal.client.store import blobs
from shoal.client.transport.connection import Connection
from tests.support.files import replicas
from tests.support.models import Small, save_export
from tests.support.pictures import write_crops, write_swatches
from tests.support.processes import read_jsonl, wait_for

JOB_FIELDS = {"id", "name", "kind", "model", "state", "total", "done", "failed", "rate", "eta_s"}


@pytest.fixture(scope="module")
def trio(site_with_brake, trio):
    return trio


def tops(rows):
    return [row.top for row in rows]


def finished(cluster, *arguments, **options):
    jobs = cluster.client.jobs
    return list(jobs.rows(jobs.wait(jobs.submit(*arguments, **options))))


def test_a_job_gives_the_rows_that_a_run_gives(trio, resnet18, samples, tmp_path):
    job = trio.json("job", "submit", "ResNet18", samples, "--name", "Cats é", "--wait")
    assert job.keys() >= JOB_FIELDS | {"waiting_on"} and job["in_place"]
    assert [job[key] for key in ("state", "model", "done", "failed")] == ["done", resnet18, 4, 0]
    trio.json("job", "results", "cats é", "-o", tmp_path / "rows.jsonl")
    rows = client.run(resnet18, samples).rows
    assert read_jsonl(tmp_path / "rows.jsonl") == [row.as_dict() for row in rows]
    assert job["id"] in trio.shoal("job", "ls").stdout

    (stats,) = (item for item in trio.json("stats") if item["model"] == resnet18)
    times = stats["seconds_per_image"]
    assert stats["count"] == 4 and stats["batch_size"] >= 1
    assert 0 < times["p25"] <= times["p50"] <= times["p75"] <= times["p90"] <= times["p99"]
    assert times["stdev"] < times["p99"] and 0.9 * times["mean"] < times["p99"]
    wait_for(
        lambda: sum(
            item["served"] for item in trio.json("worker", "ls") if item["model"] == resnet18
        )
    )
    assert trio.json("job", "rm", job["id"])["name"] == "Cats é"
    assert "there is no job" in trio.json("job", "show", job["id"], code=1)["error"]


@pytest.mark.slow
def test_on_one_host_the_rows_do_not_wait_for_the_upload_of_the_model(
    trio, swatches, tmp_path, monkeypatch
):
    def has_rows():
        return any(job.done for job in trio.client.jobs.ls() if job.name == "eager")

    async def keep_late(line, upload_items, owner):
        if files := [
            upload_item for upload_item in upload_items if upload_item.content.startswith(b"<?xml")
        ]:
            await asyncio.to_thread(wait_for, has_rows)
        await keep(line, upload_items, owner)
        late.extend(upload_item.blob.digest.hex() for upload_item in files)

    keep, late = blobs.keep, []
    monkeypatch.setattr(blobs, "keep", keep_late)
    model = save_export(Small(classes=13), tmp_path / "new.pt2")
    assert len(finished(trio, model, swatches, name="eager", limit=8)) == 8
    assert late and all(len(list(trio.folder.glob(f"data/*/blobs/*/{item}"))) == 3 for item in late)


def test_inputs_of_every_kind_keep_their_order(trio, tiny, swatches, expected, tmp_path):
    store, files = trio.client.store, sorted(swatches.iterdir())
    store.put(swatches, "kinds")
    store.put(__file__, "kinds/notes.txt")
    listed = [files[7], "store://kinds/0008.png", "store://kinds/absent.png", "absent.png"]
    (tmp_path / "list").write_text("\ufeff" + "\r\n".join(map(str, listed)))
    inputs = ["store://kinds/000[0-4]*", f"file://{files[5]}", files[6], f"@{tmp_path}/list"]
    for in_place in (True, False):
        rows = finished(trio, tiny, [*inputs, "store://kinds"], in_place=in_place)
        assert tops(rows) == [*tops(expected[:9]), None, None, *tops(expected)]
        assert [row.index for row in rows] == [*range(111)] and rows[9].error == rows[10].error
        assert rows[0].path == "store://kinds/0000.png"
    rows = finished(trio, tiny, swatches, limit=7, count=1010, top_k=5)
    assert tops(rows) == [expected[index % 7].top for index in range(1010)]


@pytest.mark.slow
def test_a_model_that_is_added_while_its_name_is_removed_is_whole(
    trio, tiny, swatches, tmp_path, monkeypatch
):
    models, ask_leader = trio.client.models, Connection.ask_leader
    newer = save_export(Small(classes=4), tmp_path / "newer.pt2", (32, 32))

    def remove_first(connection, actor, request, *rest):
        if isinstance(request, AddModel):
            trio.json("model", "rm", "raced")
            wait_for(lambda: not replicas(trio.folder, newer.read_bytes()))
        return ask_leader(connection, actor, request, *rest)

    models.add("raced", tiny)
    monkeypatch.setattr(Connection, "ask_leader", remove_first)
    assert models.add("raced", newer).version == 1
    assert len(finished(trio, "raced", swatches, limit=1)[0].top) == 4
    models.rm("raced")


@pytest.mark.slow
def test_a_job_keeps_the_versions_of_files_and_model_that_it_began_with(
    trio, brake, tiny, swatches, expected, tmp_path
):
    jobs, models, store = trio.client.jobs, trio.client.models, trio.client.store
    (tmp_path / "labels").write_text("\n".join("abcdefg"))
    shutil.copy(tiny, copy := tmp_path / "copy.pt2")
    added = trio.json("model", "add", "Mine", copy, "--labels", tmp_path / "labels")
    assert (added["version"], added["classes"]) == (1, 7)
    assert len(replicas(trio.folder, copy.read_bytes())) == 3
    copy.unlink()
    # It is taken as it was converted, so this machine needs neither its weights nor a cache.
    elsewhere = {"SHOAL_CACHE": str(tmp_path / "empty")}
    trio.json("job", "submit", "mine", swatches, "--limit", "1", "--wait", env=elsewhere)
    assert not list((tmp_path / "empty").glob("*/*/*"))
    store.put(swatches / "0001.png", "pinned.png")
    blocker = jobs.submit(tiny, swatches, count=5000, priority=9)
    job = jobs.pause(jobs.submit("mine", "store://pinned.png"))
    jobs.cancel(blocker)
    assert job.done == 0

    store.rm("pinned.png")
    store.put(swatches / "0002.png", "pinned.png")
    models.add("mine", other := save_export(Small(classes=3), tmp_path / "m.pt2", (32, 32)))
    assert len(finished(trio, "mine", swatches, limit=1)[0].top) == 3
    assert [(item["name"], item["version"]) for item in trio.json("model", "ls")] == [("mine", 2)]
    assert "version 1" in trio.shoal("model", "show", "MINE@1").stdout
    trio.json("model", "rm", "mine")
    wait_for(lambda: not replicas(trio.folder, other.read_bytes()))

    assert jobs.wait(jobs.resume(job)).model_version == 1
    (row,) = jobs.rows(job)
    assert (row.score, row.label) == (expected[1].score, "abcdefg"[expected[1].class_index])


@pytest.mark.slow
def test_a_running_job_is_watched_changed_paused_and_cancelled(
    trio, brake, tiny, swatches, tmp_path
):
    def sizes():
        return {batch["count"] for batch in trio.json("job", "assignments") if batch["pid"]}

    jobs = trio.client.jobs
    job = jobs.submit(tiny, swatches, name="long", count=10_000)
    assert len({row.index for row in islice(jobs.stream(job), 30)}) == 30
    with pytest.raises(ShoalError, match="named long has not ended"):
        jobs.submit(tiny, swatches, name="long")
    assert trio.json("job", "set", "long", "--batch-size", "7", "--weight", "2")["weight"] == 2
    wait_for(lambda: sizes() == {7})
    trio.json("model", "set", "tiny.pt2", "--batch-size", "5")
    wait_for(lambda: sizes() == {5})
    wait_for(
        lambda: any(item["rate_10s"] for item in trio.json("stats") if item["model"] == "tiny.pt2")
    )
    top = trio.shoal("top", "--once").stdout
    assert re.search(r"long +[█░]{10,} +[\d,]+/10,000 .*share +ETA", top) and "Images/s" in top
    assert max(map(len, top.splitlines())) <= 80
    trio.client.models.set("tiny.pt2", batch_size=0)

    assert trio.json("job", "pause", "long")["state"] == "paused"
    wait_for(lambda: not jobs.assignments())
    error = trio.json("job", "results", "long", "-o", tmp_path / "a.json", code=1)["error"]
    assert "--partial" in error and "job resume" in error
    trio.json("job", "results", "long", "-o", tmp_path / "a.json", "--partial")
    indexes = [row["index"] for row in json.loads((tmp_path / "a.json").read_text())]
    assert indexes == sorted(set(indexes)) and len(indexes) == jobs.show(job).done
    trio.json("job", "resume", "long")
    wait_for(lambda: jobs.show(job).done > len(indexes))
    assert "cancel" in trio.json("job", "rm", "long", code=1)["error"]
    trio.json("job", "cancel", "long")
    assert "was cancelled" in trio.json("job", "wait", "long", code=1)["error"]


def test_a_retry_does_only_the_failed_rows_and_the_report_shows_them(
    trio, tiny, expected, tmp_path
):
    photos, jobs = write_swatches(tmp_path / "p", 12), trio.client.jobs
    (broken := photos / "0003<b>&.png").write_text("<script>")
    (tmp_path / "labels").write_text("\n".join(f'=<i>"{n}' for n in range(7)))
    options = "--labels", tmp_path / "labels", "--wait"
    job = trio.json("job", "submit", tiny, photos, *options, code=3)["id"]
    trio.json("job", "report", job, "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "0003&lt;b&gt;&amp;.png" in page and "=&lt;i&gt;&quot;" in page and "<i>" not in page
    assert {url[:15] for url in re.findall('src="(.*?)"', page)} == {"data:image/jpeg"}
    assert "Not readable here" not in page and "Errors: 1." in page

    shutil.copy(photos / "0000.png", broken)
    for number in range(1, 12):
        (photos / f"{number:04}.png").unlink()
    assert trio.json("job", "retry", job, "--wait")["failed"] == 0
    scores = [row.score for row in expected[:12]]
    assert [row.score for row in jobs.rows(job)] == [*scores[:4], scores[0], *scores[4:]]
    trio.json("job", "results", job, "-o", tmp_path / "r.csv")
    assert all(row["label"].startswith("'=") for row in csv.DictReader((tmp_path / "r.csv").open()))


def test_uploads_are_freed_once_their_rows_succeed_and_the_rest_with_the_job(trio, tiny, tmp_path):
    (photos := tmp_path / "p").mkdir()
    good = (
        (write_swatches(tmp_path / "all", 120) / "0119.png").rename(photos / "a.png").read_bytes()
    )
    (photos / "b.png").write_bytes(bad := b"not a picture")
    os.mkfifo(photos / "c.png")
    job = trio.json("job", "submit", tiny, photos, "--upload", "--wait", code=3)
    assert (job["in_place"], job["failed"]) == (False, 2)
    wait_for(lambda: not replicas(trio.folder, good))
    assert len(replicas(trio.folder, bad)) == 3
    trio.client.jobs.rm(job["id"])
    wait_for(lambda: not replicas(trio.folder, bad))


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_int8_is_calibrated_once_for_all_nodes_even_on_stored_images(
    trio, tiny_without_ties, tmp_path
):
    trio.client.store.put(write_crops(tmp_path / "photos", 100), "int8")
    done = trio.shoal(
        "job", "submit", tiny_without_ties, "store://int8", "--precision", "int8", "--wait"
    )
    assert done.stderr.count("calibrated on 66 of the images") == 1
    assert "in int8" in trio.shoal("job", "show", trio.client.jobs.ls()[-1].id).stdout


@pytest.mark.slow
def test_an_added_model_can_be_checked_by_its_name(trio, tiny, swatches):
    trio.client.models.add("checked", tiny)
    check = trio.json("model", "check", "checked", swatches, "--limit", "5", "--precision", "fp32")
    assert (check["model"], check["total"], check["agreement"]) == ("checked", 5, 1)
    trio.client.models.rm("checked")


def test_a_few_bad_lines_of_a_list_get_error_rows_and_do_not_count_as_times(trio, tiny, swatches):
    def time_per_image():
        return next(
            stat.seconds_per_image for stat in trio.client.stats() if stat.model == "tiny.pt2"
        )

    bad = ["nosuch://x/a.jpg", "nosuch://[bad/a.jpg", "absent/a.png", "absent/b.png"]
    (listed := swatches.parent / "bad.txt").write_text("\n".join([f"{swatches}/0001.png", *bad]))
    assert [row.status for row in finished(trio, tiny, f"@{listed}")] == ["ok", *["error"] * 4]
    listed.write_text("absent.png\n" * 50)
    before = time_per_image()
    assert len(finished(trio, tiny, f"@{listed}")) == 50 and time_per_image() == before


def test_mistakes_are_refused_and_make_no_job(trio, tiny, swatches, tmp_path):
    jobs, models = trio.client.jobs, trio.client.models
    before = len(jobs.ls())
    for attempt, kind, said in [
        (lambda: jobs.submit("resnet5", swatches), ShoalError, "Did you mean resnet50"),
        (lambda: jobs.submit(tiny, tmp_path), ShoalError, "no images"),
        (lambda: jobs.submit(tiny, [swatches, "nowhere"]), ShoalError, "cannot read nowhere"),
        (lambda: jobs.submit(tiny, "store://nowhere/*"), ShoalError, "no image matches"),
        (lambda: jobs.submit(tiny, swatches, weight=float("nan")), UsageError, "--weight"),
        (lambda: jobs.submit(tiny, swatches, count=0), UsageError, "--count"),
        (lambda: jobs.submit(tiny, swatches, name="a\nb"), UsageError, "printable"),
        (lambda: jobs.results("any", tmp_path / "rows.txt"), UsageError, "must end in"),
        (lambda: jobs.set("any"), UsageError, "--batch-size"),
        (lambda: models.add("../x", tiny), UsageError, "cannot name a model"),
        (lambda: models.set("unheard", batch_size=1), ShoalError, "no model has been added"),
    ]:
        with pytest.raises(kind, match=said):
            attempt()
    trio.json("job", "submit", tiny, swatches, "--upload", "--in-place", code=2)
    assert len(jobs.ls()) == before


def test_a_job_whose_generator_fails_does_not_wait_for_ever(trio, tiny, swatches):
    def images():
        yield from (path.read_bytes() for path in sorted(swatches.iterdir())[:60])
        raise ZeroDivisionError("no camera")

    with pytest.raises(ZeroDivisionError):
        trio.client.jobs.submit(tiny, images(), name="generated")
    job = trio.client.jobs.show("generated")
    assert job.state == "failed" and "no camera" in job.error
