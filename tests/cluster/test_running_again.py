"""Repeating `shoal run` after files have changed computes only the inputs that need it."""

import json
import os
import shutil
import sys

import pyarrow.parquet
import pytest

from shoal import client
from tests.support.containers import noise_png, some_images, write_folder, write_zip
from tests.support.models import save_export
from tests.support.pictures import write_crops
from tests.support.processes import read_jsonl, shoal, shoal_json
from tests.support.web import web_server

COUNTS = "resumed", "new", "changed", "retried", "dropped"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(tmp_path / "p", some_images(8))


def counts(result):
    return {name: getattr(result, name) for name in COUNTS if getattr(result, name)}


def run(probe, inputs="p", model=None, **options):
    """Check that each row is that of its file as it is now. Returns the counts and the calls."""
    result = client.run(model or probe.model, inputs, "o.jsonl", **options)
    for row in read_jsonl("o.jsonl"):
        if os.path.isfile(row["path"]) and not row["error"] and not model:
            with open(row["path"], "rb") as file:
                assert row["value"] == probe.value_of(file.read())
    assert result.total == result.resumed + result.new + result.changed + result.retried
    return counts(result), probe.calls()


def test_only_new_changed_and_failed_inputs_are_computed(probe, photos, tmp_path):
    (photos / "dir/bad.png").write_text("not yet")
    assert run(probe) == ({"new": 9}, 8)
    before = os.stat(changed := photos / "dir/003.png")
    changed.write_bytes(noise_png(100))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert changed.stat().st_size == before.st_size
    write_folder(photos, {"dir/bad.png": noise_png(101), "a.png": noise_png(102)})
    (photos / "dir/005.png").unlink()
    assert run(probe) == ({"resumed": 6, "new": 1, "changed": 1, "retried": 1, "dropped": 1}, 3)
    updated = (tmp_path / "o.jsonl").read_bytes()
    assert run(probe, fresh=True) == ({"new": 9}, 9)
    assert (tmp_path / "o.jsonl").read_bytes() == updated
    assert sorted(os.listdir("o.jsonl.shoal")) == ["finished.rows", "format", "lock", "run.json"]


def test_with_nothing_new_no_worker_starts_and_the_summary_says_so(probe, photos, monkeypatch):
    assert shoal_json("run", probe.model, ".", "-o", "o.csv")["new"] == 8
    first = (photos.parent / "o.csv").read_bytes()
    os.remove("o.csv")
    done = shoal("run", probe.model, ".", "-o", "o.csv")
    assert "8 kept, 0 new, 0 changed, 0 tried again, 0 gone" in done.stderr
    assert (photos.parent / "o.csv").read_bytes() == first
    monkeypatch.setattr(sys.modules["shoal.client.run.local_job"], "embedded_node", None)
    again = client.run(probe.model, ".", "o.csv")
    assert (again.resumed, again.workers, again.skipped, probe.calls()) == (8, 0, {}, 8)
    assert client.run(probe.model, "p", "o.csv").to_pandas()["value"].nunique() == 8


def test_files_that_are_moved_or_restored_keep_their_rows(probe, photos, tmp_path):
    run(probe)
    (photos / "dir").rename(photos / "2026")
    (photos / "2026/001.png").rename(photos / "renamed.png")
    assert run(probe) == ({"resumed": 8}, 0)
    shutil.copytree(photos, tmp_path / "backup"), shutil.rmtree(photos)
    assert run(probe, "backup") == ({"resumed": 8}, 0)
    archive = write_zip(tmp_path / "a.zip", some_images(9))
    assert run(probe, archive) == ({"resumed": 8, "new": 1}, 1)
    assert run(probe, archive) == ({"resumed": 9}, 0)


def test_identical_files_are_computed_once_unless_the_function_takes_the_path(probe, photos):
    shutil.copytree(photos / "dir", photos / "copy")
    write_folder(photos, {"bad1.png": b"same", "bad2.png": b"same"})
    result = client.run(probe.model, "p")
    assert (result.total, result.failed, result.duplicates, probe.calls()) == (18, 2, 8, 8)
    assert [row.value for row in result.rows[2:10]] == [row.value for row in result.rows[10:]]
    assert run(probe, model=probe.with_path) == ({"new": 18}, 16)
    (photos / "copy/000.png").rename(photos / "moved.png")
    os.utime(photos / "dir/000.png")
    assert run(probe, model=probe.with_path)[1] == 1
    assert all(row["value"]["name"] == row["path"] for row in read_jsonl("o.jsonl")[2:])


def test_a_deleted_folder_loses_its_rows_but_an_unplugged_drive_stops_the_run(probe, photos):
    write_folder(photos / "drive", some_images(3, first=20))
    write_folder(photos / "old", some_images(2, first=30))
    run(probe)
    shutil.rmtree(photos / "old")
    assert run(probe) == ({"resumed": 11, "dropped": 2}, 0)
    (photos / "drive/dir").rename("unplugged")
    with pytest.raises(client.ShoalError, match="drive/: it is empty"):
        run(probe)
    assert len(read_jsonl("o.jsonl")) == 11
    shutil.copytree("unplugged", photos / "drive/dir")
    assert run(probe) == ({"resumed": 11}, 0)
    shutil.rmtree(photos / "drive/dir")
    assert run(probe, skip_missing=True) == ({"resumed": 8, "dropped": 3}, 0)


def test_a_web_address_keeps_its_row_while_its_content_is_the_same(probe, photos):
    served = {"/a.png": noise_png(0), "/b.png": noise_png(1)}
    with web_server(lambda request: (200, {}, served[request.path])) as server:
        urls = [server.url + path for path in served]
        run(probe, urls)
        served["/b.png"] = noise_png(2)
        assert run(probe, urls) == ({"resumed": 1, "changed": 1}, 1)
    assert [row["value"] for row in read_jsonl("o.jsonl")] == [
        *map(probe.value_of, served.values())
    ]


def test_the_model_and_options_are_recorded_and_a_change_reuses_nothing(tiny, photos, tmp_path):
    def stopping(progress):
        if progress.stage == "running":
            raise KeyboardInterrupt

    client.run(tiny, "p", "o.parquet", top_k=2, workers=1)
    record = json.loads((tmp_path / "o.parquet.shoal/run.json").read_text())
    table = pyarrow.parquet.read_table("o.parquet")
    assert json.loads(table.schema.metadata[b"shoal"]) == record
    assert (record["model"], record["options"]) == (str(tiny), {"top_k": 2})
    assert record["working_folder"] == str(tmp_path)
    # A run with other options costs no row until it has finished.
    with pytest.raises(KeyboardInterrupt):
        client.run(tiny, "p", "o.parquet", top_k=3, on_progress=stopping)
    again = client.run(tiny, "p", "o.parquet", top_k=2)
    assert again.resumed == 8 and again.to_arrow().equals(table, check_metadata=True)
    assert counts(client.run(tiny, "p", "o.parquet", top_k=3)) == {"changed": 8}


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_with_int8_new_photos_keep_the_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))
    folder, output = write_crops(tmp_path / "p", 30), tmp_path / "o.jsonl"

    def run():
        result = client.run("resnet18", folder, output, precision="int8")
        assert result.precision == "int8"
        return result.resumed, result.calibration.images

    assert run() == (0, 20)
    for path in sorted(write_crops(tmp_path / "more", 45).iterdir())[30:]:
        shutil.move(path, folder)
    assert run() == (30, 20)
    shutil.rmtree(tmp_path / "cache")
    assert run() == (45, 20)
    (folder / "0000.jpg").unlink()
    assert run() == (44, 20)
    shutil.rmtree(tmp_path / "cache")
    assert run() == (0, 29)


@pytest.mark.slow
def test_pictures_are_made_again_only_where_they_are_missing_or_stale(photos, tmp_path):
    import torch

    model = save_export(torch.nn.Conv2d(3, 3, 1), tmp_path / "m.pt2", size=(24, 24))

    def run(inputs="p", output="o.csv"):
        return client.run(model, inputs, output, kind="image", pictures="out").resumed

    shutil.copy(photos / "dir/000.png", photos / "twin.png")
    assert (run(), run(), len(list(tmp_path.glob("out/**/*.png")))) == (0, 9, 9)
    first = (tmp_path / "out/dir/002.png").read_bytes()
    os.remove("out/dir/001.png")
    (photos / "dir/002.png").write_bytes(noise_png(99))
    run(output="other.csv")
    (photos / "dir/002.png").write_bytes(noise_png(2))
    assert run() == 8 and (tmp_path / "out/dir/002.png").read_bytes() == first
    shutil.copytree(photos, "backup")
    assert run("backup") == 9
    shutil.rmtree("out")
    assert run("backup") == 0
