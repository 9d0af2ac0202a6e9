"""An image-to-image model in `run`, in a job and in `predict`."""

import csv
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from shoal import client
from tests.support.containers import some_images, write_tar, write_video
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
    for index, name in enumerate(NAMES):
        cat().resize((50 + 7 * index, 31)).save(folder / name)
    (folder / "broken.jpg").write_text("text")
    return folder


def assert_enlarged(album, folder):
    assert {str(item.relative_to(folder)) for item in folder.rglob("*.*")} == {*NAMES.values()}
    for name, made in NAMES.items():
        wanted = through(Enlarger(), Image.open(album / name))
        assert levels_apart(Image.open(folder / made), wanted) <= 1


def test_run_writes_a_picture_and_a_row_for_each(model, album, tmp_path):
    command = "run", model, album, "--kind", "image", "-o", tmp_path / "rows.csv"
    assert "--pictures" in shoal(*command, code=2).stderr
    shoal(*command, "--pictures", tmp_path / "out", code=3)
    assert_enlarged(album, tmp_path / "out")
    with (tmp_path / "rows.csv").open() as file:
        rows = [(item["status"], item["output"], item["width"]) for item in csv.DictReader(file)]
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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(picture):
    Image.open(picture).rotate(180).save(picture)
    return picture.read_bytes()


def test_run_replaces_only_its_own_pictures_unless_it_may_overwrite(model, album, tmp_path):
    def run(output=None, **options):
        return client.run(model, album, output, kind="image", pictures=out, **options)

    (out := tmp_path / "out").mkdir()
    (out / "a-2.png").write_text("mine")
    command = "run", model, album, "--kind", "image", "--pictures", out, "-o", tmp_path / "rows.csv"
    error = shoal(*command, code=1).stderr
    assert "a-2.png is in the way" in error and "--overwrite" in error
    assert contents(tmp_path) == {out / "a-2.png": b"mine"}
    shoal(*command, "--overwrite", code=3)
    assert_enlarged(album, out)

    assert run().failed == 1
    edited = edit(out / "é/b.png")
    with pytest.raises(client.ShoalError, match=r"é/b\.png is in the way"):
        run(tmp_path / "rows.csv", fresh=True)
    assert run(tmp_path / "rows.csv").resumed
    assert (out / "é/b.png").read_bytes() == edited


def test_a_file_that_appears_after_the_check_gets_an_error_row(model, album, tmp_path):
    def save_mine(note):
        if note.startswith("Engine"):  # which is said after the check, and before any picture
            mine.write_text("mine")

    mine = tmp_path / "a.png"
    rows = client.run(model, album, kind="image", pictures=tmp_path, on_note=save_mine).rows
    assert "a.png is in the way" in rows[0].error and mine.read_text() == "mine"


def test_a_resumed_run_leaves_an_edited_picture_and_makes_a_deleted_one_again(
    model, album, tmp_path
):
    def stop_at_the_end(progress):
        if progress.stage == "writing":
            raise KeyboardInterrupt

    out = tmp_path / "drive/out"
    arguments, options = (model, album, tmp_path / "rows.csv"), {"kind": "image", "pictures": out}
    with pytest.raises(KeyboardInterrupt):
        client.run(*arguments, **options, on_progress=stop_at_the_end)
    out.rename(tmp_path / "away")
    with pytest.raises(client.ShoalError, match="drive/: it is empty"):
        client.run(*arguments, **options)
    (tmp_path / "away").rename(out)
    edited = edit(out / "a.png")
    (out / "a-2.png").unlink()
    assert client.run(*arguments, **options).resumed == 2
    assert (out / "a.png").read_bytes() == edited and (out / "a-2.png").exists()


@pytest.fixture(scope="module")
def painting(trio, model, album):
    """A client of a cluster that has the model as `big`, and the album in its store."""
    trio.client.models.add("big", model, kind="image")
    trio.client.store.put(album, "originals")
    return trio.client


def by_job(cluster, album, place, **options):
    return cluster.jobs.wait(cluster.jobs.submit("big", album, pictures=place, **options))


def by_predict(cluster, album, place, **options):
    cluster.predict("big", album, place, **options)


def by_graph(cluster, album, place, **options):
    options["pictures"] = place
    step = client.Task("big", model="big", reads="originals/", writes="rows.csv", options=options)
    graph = cluster.jobs.wait(cluster.tasks.submit(step))
    if graph.failed:
        raise client.ShoalError(cluster.tasks.ls(graph)[0].error)


def read(cluster, name, tmp_path):
    if name.startswith("store://"):
        name = cluster.store.get(name, tmp_path / "fetched").path
    return Path(name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, place",
    [
        (by_job, "{}/job"),
        (by_predict, "{}/now"),
        (by_job, "store://job"),
        (by_graph, "store://step"),
    ],
)
def test_jobs_graphs_and_predict_replace_only_their_own_pictures(
    painting, album, tmp_path, make, place
):
    def count_jobs():
        return sum(job.kind == "image" for job in painting.jobs.ls())

    place = place.format(tmp_path)
    name = f"{place}/é/b.png"
    make(painting, album, place)
    first = read(painting, name, tmp_path)
    make(painting, album, place, mean=[0.9, 0.9, 0.9], std=[0.1, 0.1, 0.1])
    assert read(painting, name, tmp_path) != first

    (mine := tmp_path / "mine").write_text("mine")
    (painting.store.put if place.startswith("store://") else shutil.copy)(mine, name)
    jobs_before = count_jobs()
    with pytest.raises(client.ShoalError, match=f"{name} is in the way"):
        make(painting, album, place)
    assert read(painting, name, tmp_path) == b"mine" and count_jobs() == jobs_before
    make(painting, album, place, overwrite=True)
    assert read(painting, name, tmp_path) == first


@pytest.mark.slow
def test_a_file_put_in_the_store_after_the_check_gets_an_error_row(painting, album, tmp_path):
    def put_mine(progress):
        if progress.stage in ("listing", "uploading"):  # before the first page is added
            painting.store.put(mine, "late/a.png")

    (mine := tmp_path / "mine").write_text("mine")
    job = by_job(painting, album, "store://late", on_progress=put_mine)
    errors = [row.error for row in painting.jobs.rows(job)]
    assert "store://late/a.png is in the way" in errors[0] and job.failed == 2
    assert read(painting, "store://late/a.png", tmp_path) == b"mine"
    assert len(painting.store.ls("late")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("place", ["{}/updated", "store://updated"])
def test_an_update_makes_only_the_pictures_that_are_new_or_gone(painting, tmp_path, place):
    place = place.format(tmp_path)
    inputs = [write_tar(tmp_path / "a.tar.gz", some_images(3)), write_video(tmp_path / "b.mp4", 30)]
    first = by_job(painting, inputs, place)
    names = [*(f"a/dir/00{number}.png" for number in range(3)), "b/000000.png", "b/000025.png"]
    outputs = [row.output for row in painting.jobs.rows(first)]
    assert outputs == [f"{place}/{name}" for name in names]
    before = read(painting, outputs[1], tmp_path)
    (painting.store.rm if place.startswith("store://") else os.remove)(outputs[1])
    write_tar(tmp_path / "a.tar.gz", some_images(4))
    second = by_job(painting, inputs, place, update=first)
    assert (second.done, second.failed, second.resumed) == (6, 0, 4)
    assert read(painting, outputs[1], tmp_path) == before
