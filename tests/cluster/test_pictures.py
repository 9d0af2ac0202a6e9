"""An image-to-image model in `run`, in a job and in `predict`."""

import csv
from pathlib import Path

import pytest
from PIL import Image

from tests.support.models import Enlarger, save_export, through
from tests.support.pictures import cat, levels_apart, write_swatches
from tests.support.processes import commits, read_jsonl, running, shoal, wait_for

NAMES = {"a.jpg": "a.png", "a.png": "a-2.png", "é/b.png": "é/b.png"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_export(Enlarger(), tmp_path_factory.mktemp("model") / "up.pt2", (32, 32))


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    folder = tmp_path_factory.mktemp("album")
    (folder / "é").mkdir()
    for at, name in enumerate(NAMES):
        cat().resize((50 + 7 * at, 31)).save(folder / name)
    (folder / "broken.jpg").write_text("text")
    return folder


def assert_enlarged(album, folder):
    assert {str(it.relative_to(folder)) for it in folder.rglob("*.*")} == {*NAMES.values()}
    for name, made in NAMES.items():
        wanted = through(Enlarger(), Image.open(album / name))
        assert levels_apart(Image.open(folder / made), wanted) <= 1


def test_run_writes_a_picture_and_a_row_for_each(model, album, tmp_path):
    command = "run", model, album, "--kind", "image", "-o", tmp_path / "rows.csv"
    assert "--pictures" in shoal(*command, code=2).stderr
    shoal(*command, "--pictures", tmp_path / "out", code=3)
    assert_enlarged(album, tmp_path / "out")
    with (tmp_path / "rows.csv").open() as file:
        rows = [(it["status"], it["output"], it["width"]) for it in csv.DictReader(file)]
    assert rows == [
        ("ok", f"{tmp_path}/out/a.png", "100"),
        ("ok", f"{tmp_path}/out/a-2.png", "114"),
        ("error", "", ""),
        ("ok", f"{tmp_path}/out/é/b.png", "128"),
    ]


@pytest.mark.slow
def test_a_killed_run_resumes_and_has_every_picture(model, brake, tmp_path):
    photos, rows = write_swatches(tmp_path / "in", 600), tmp_path / "rows.jsonl"
    command = "run", model, photos, "--kind", "image", "-o", rows, "--pictures", tmp_path / "out"
    with running(*command):
        wait_for(lambda: commits(rows))
    brake.unlink()
    shoal(*command)
    for row in (written := read_jsonl(rows)):
        wanted = through(Enlarger(), Image.open(row["path"]))
        assert levels_apart(Image.open(row["output"]), wanted) <= 1
    assert len({row["output"] for row in written}) == len(written) == 600


@pytest.mark.slow
def test_a_job_writes_to_a_folder_or_the_store_and_predict_to_a_folder(
    trio, model, album, tmp_path
):
    trio.shoal("model", "add", "up", model, "--kind", "image")
    trio.client.store.put(album, "album")
    for inputs, place in [(album, tmp_path / "direct"), ("store://album/**", "store://big")]:
        job = trio.client.jobs.submit("up", inputs, pictures=place)
        assert trio.client.jobs.wait(job).failed == 1
        outputs = {row.output for row in trio.client.jobs.rows(job)}
        assert outputs == {None, *(f"{place}/{name}" for name in NAMES.values())}
    assert_enlarged(album, tmp_path / "direct")
    trio.shoal("store", "get", "big/**", tmp_path / "fetched")
    assert_enlarged(album, tmp_path / "fetched")

    assert "-o DIR" in trio.shoal("predict", "up", album, code=2).stderr
    shown = trio.json("predict", "up", album, "-o", tmp_path / "online", code=3)
    assert Path(shown[0]["output"]) == tmp_path / "online/a.png"
    assert_enlarged(album, tmp_path / "online")
