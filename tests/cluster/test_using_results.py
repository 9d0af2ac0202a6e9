"""The commands that take RESULTS, on what real runs and jobs have written."""

import io
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
import transformers
from PIL import Image

from shoal import client
from shoal.client import ShoalError
from tests.support import transformers_models
from tests.support.browser import viewing
from tests.support.containers import (
    dng,
    noise_png,
    number_in,
    write_data_set,
    write_tar,
    write_video,
    write_zip,
)
from tests.support.models import Small, save_export
from tests.support.pictures import as_png, cat, distance, sample_photos, write_swatches
from tests.support.processes import shoal, shoal_json, wait_for
from tests.support.result_files import ViewerClient, served


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trio(site_with_brake, probe_log, trio):
    return trio


def every_form():
    """Write the cat in each form of input, and return the arguments."""
    photo = cat().crop((0, 0, 448, 300))
    os.mkdir("in"), pillow_heif.from_pillow(photo).save("in/a.heic", quality=90)
    Path("in/b.dng").write_bytes(dng(photo, preview=photo))
    members = {"other.png": noise_png(0), "cat.png": as_png(photo)}
    write_zip(Path("in/c.zip"), members), write_tar(Path("in/d.tar.gz"), members)
    write_data_set(Path("in/e.parquet"), members), write_video(Path("in/f.mp4"))
    (
        photo.save("in/beside the table.png"),
        Path("in/g.csv").write_text("path\nbeside the table.png\n"),
    )
    names = "a.heic", "b.dng", "c.zip", "d.tar.gz", "e.parquet", "f.mp4"
    return photo, [*(f"in/{name}" for name in names), "@in/g.csv"]


def require_right_images(viewer, photo, skipped=()):
    rows = viewer.ask("rows", limit=100)["rows"]
    assert len(rows) == 13 and not any(row["error"] for row in rows)
    for row in reversed(rows):
        status, _, body = viewer.fetch(f"image/{row['id']}", large="")
        assert (status == 200) != (row["path"] in skipped), (row, body[:100])
        if row["frame"] is not None:
            assert number_in(Image.open(io.BytesIO(body))) == row["frame"]
        elif status == 200 and not row["path"].endswith(("other.png", "::0")):
            assert distance(Image.open(io.BytesIO(body)), photo) < 6, row


def test_every_form_of_input_shows_even_after_a_move_and_without_the_runs_folder(
    probe, tmp_path, monkeypatch
):
    os.mkdir("first"), monkeypatch.chdir("first")
    photo, inputs = every_form()
    client.run(probe.model, inputs, "r.csv")
    monkeypatch.chdir(tmp_path), os.rename("first", "moved")
    with served("moved/r.csv") as viewer:
        require_right_images(viewer, photo)
    shutil.rmtree("moved/r.csv.shoal")
    with served("moved/r.csv") as viewer:
        require_right_images(viewer, photo, skipped=["beside the table.png"])


@pytest.mark.parametrize("in_place", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_form_of_input_shows_in_a_job(trio, probe, in_place, monkeypatch):
    photo, inputs = every_form()
    job = trio.client.jobs.wait(trio.client.jobs.submit(probe.model, inputs, in_place=in_place))
    monkeypatch.chdir("/")
    with served(f"job:{job.id}", cluster=trio.client) as viewer:
        require_right_images(viewer, photo)


def test_a_job_in_the_store_is_evaluated_exported_and_summarised(trio, tiny, tmp_path):
    write_swatches(tmp_path / "p" / "class_0", 12), Path("p/class_0/bad.png").write_text("no")
    trio.client.store.put("p", "classes")
    ending = trio.shoal("job", "submit", tiny, "store://classes", "--name", "s", "--wait", code=3)
    rows = list(trio.client.jobs.rows("s"))
    for text in ending.stdout, trio.shoal("job", "show", "s").stdout:
        assert "Commonest labels: class_" in text and "class_0/bad.png: not an image" in text
    assert "shoal view job:" in ending.stdout

    trio.json("job", "results", "s", "-o", "s.jsonl")
    lines = trio.shoal("job", "results", "s", "-o", "-").stdout
    assert lines == Path("s.jsonl").read_text()
    assert trio.json("job", "results", "s") == list(map(json.loads, lines.splitlines()))
    table = trio.shoal("job", "results", "s").stdout.splitlines()
    assert len(table) == 2 + 13 and table[2].split()[:2] == [rows[0].path, rows[0].label]
    assert "no job" in trio.json("job", "results", "none", code=1)["error"]

    right = sum(row.label == "class_0" for row in rows)
    accuracy = trio.json("eval", "job:s")
    assert (accuracy["count"], accuracy["failed"], accuracy["accuracy"]) == (12, 1, right / 12)
    for results, place in ("job:s", "from-job"), ("s.jsonl", "from-file"):
        assert trio.json("export", results, "--to", "folders", "-o", place)["written"] == 12
        exported = Path(place, rows[3].label, "0003.png")
        assert exported.read_bytes() == Path("p/class_0/0003.png").read_bytes()
    assert trio.json("report", "job:s", "-o", "s.html")["photos"] == 12
    assert "Not readable here" not in Path("s.html").read_text()


def test_a_running_jobs_rows_come_once_each_even_through_a_retry(trio, brake, tiny):
    photos, jobs = write_swatches(Path("p"), 1500), trio.client.jobs
    (photos / "0000.png").write_text("not yet")
    job = jobs.submit(tiny, photos)
    with trio.client.view(job, no_open=True) as page:
        viewer = ViewerClient(page.url)
        wait_for(lambda: viewer.ask("status")["failed"])
        jobs.pause(job)
        early = viewer.ask("status")
        assert early["is_loading"] and early["rows"] < early["job"]["total"] == 1500
        (photos / "0000.png").write_bytes(noise_png(0))
        jobs.retry(job), brake.unlink(), jobs.resume(job)
        wait_for(lambda: not viewer.ask("status")["is_loading"])
        shown = [(row["path"], row["label"]) for row in viewer.ask("rows", limit=2000)["rows"]]
    assert shown == [(row.path, row.label) for row in jobs.rows(job)] and shown[0][1]


def test_view_prints_its_address_and_ends_cleanly_and_a_run_suggests_it(tiny, swatches):
    done = shoal("run", tiny, swatches, "-o", "my rows.csv", "--limit", "3")
    assert "shoal view 'my rows.csv'" in done.stderr
    with viewing("my rows.csv") as (url, process):
        assert ViewerClient(url).ask("status")["title"] == "my rows.csv"
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (0, "") and "Traceback" not in stderr


@pytest.mark.slow
def test_an_example_image_is_embedded_as_the_rows_were_unless_the_model_has_changed(monkeypatch):
    save_export(Small(), Path("m.pt2"), size=(32, 32))
    photos = write_swatches(Path("p"), 30)
    client.run("m.pt2", photos, "r.jsonl", kind="embed", mean=[0.1], fit="squash")
    shutil.copy("p/0017.png", "example.png"), monkeypatch.chdir("p")
    best, *others = shoal_json("search", "../r.jsonl", "--like", "../example.png", "--top-k", "3")
    assert (best["path"], best["score"], len(others)) == ("p/0017.png", pytest.approx(1, 1e-4), 2)
    other = Small()
    other.body[3].weight.data.neg_()
    save_export(other, Path("../m.pt2"), size=(32, 32))
    with pytest.raises(ShoalError, match="is a program"):
        client.search("../r.jsonl", like="../example.png")
    with pytest.raises(ShoalError, match="does not give the embeddings"):
        client.search("../r.jsonl", like="../example.png", model="../m.pt2")


def test_a_file_of_results_cannot_have_its_own_function_run(trio):
    Path("f.py").write_text(
        "def embed(image):\n    open(__import__('os').environ['RAN'], 'w').close()\n"
        "    return {'embedding': [float(level) for level in image.getpixel((0, 0))]}"
    )
    ran, photos = {"RAN": os.path.abspath("ran")}, write_swatches(Path("p"), 5)
    shoal("run", "py:f.py:embed", photos, "-o", "r.csv", env=ran)
    os.unlink("ran"), shutil.copy("p/0003.png", "example.png")
    search = "search", "r.csv", "--like", "example.png"
    assert "--model" in shoal_json(*search, env=ran, code=1)["error"] and not os.path.exists("ran")
    record = Path("r.csv.shoal/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"is_added": True}))
    assert "the cluster does not have" in trio.json(*search, env=ran, code=1)["error"]
    assert shoal_json(*search, "--model", "py:f.py:embed", env=ran)[0]["path"] == "p/0003.png"


@pytest.mark.slow
@pytest.mark.parametrize("family", [transformers_models.clip, transformers_models.siglip])
def test_words_are_scored_as_transformers_scores_them(trio, family, samples):
    folder = transformers_models.save(family, Path("model"))
    paths = sorted(map(str, samples.iterdir()))
    is_siglip = family is transformers_models.siglip
    model = transformers.AutoModel.from_pretrained(folder).eval()
    padded = {
        "padding": "max_length",
        "max_length": model.config.text_config.max_position_embeddings,
    }
    tokens = transformers_models.tokenizer()(
        ["a grey dog"], return_tensors="pt", **(padded if is_siglip else {})
    )
    pictures = [Image.open(path).convert("RGB") for path in paths]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    with torch.no_grad():
        outputs = model(**tokens, **pixels)
    expected = dict(
        zip(paths, (outputs.image_embeds @ outputs.text_embeds[0]).tolist(), strict=True)
    )
    if is_siglip:
        results = client.run(folder, paths, "r.parquet", precision="fp32")
    else:
        trio.client.models.add("words", folder), shutil.rmtree(folder)
        results = trio.client.jobs.wait(trio.client.jobs.submit("words", paths, precision="fp32"))
    found = trio.client.search(results, "a grey dog")
    assert {one.path: one.score for one in found} == pytest.approx(expected, abs=1e-3)
    assert trio.client.search(results, like=pictures[2])[0].path == paths[2]
    with served(results, cluster=trio.client) as viewer:
        assert viewer.ids(text="a grey dog") == [one.index for one in found]
    if is_siglip:
        model.vision_model.post_layernorm.weight.data.neg_()
        model.vision_model.head.probe.data.neg_()
        model.save_pretrained(folder)
        with pytest.raises(ShoalError, match="does not give the embeddings"):
            trio.client.search(results, "a grey dog")


@pytest.mark.slow
def test_a_real_model_finds_copies_and_not_other_shots():
    os.mkdir("p")
    for number, path in enumerate(sample_photos()):
        photo = Image.open(path).convert("RGB")
        photo.save(f"p/{number}-a.png")
        photo.resize(np.multiply(photo.size, 0.6).astype(int).tolist()).save(f"p/{number}-b.jpg")
        photo.save(f"p/{number}-c.webp")
        photo.crop((30, 20, *photo.size)).save(f"p/{number}-other.png")
    client.run("resnet18", "p", "r.parquet", embeddings=True)
    before, groups = os.listdir("p"), shoal_json("duplicates", "r.parquet")
    expected = [[f"p/{n}-{end}" for end in ("a.png", "b.jpg", "c.webp")] for n in range(4)]
    assert [group["paths"] for group in groups] == expected and os.listdir("p") == before
    assert shoal("duplicates", "r.parquet").stdout == "\n\n".join(map("\n".join, expected)) + "\n"
