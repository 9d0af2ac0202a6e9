"""Folders by label, COCO, YOLO and MegaDetector's JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from shoal import client
from shoal.client import Prediction, ShoalError, UsageError
from shoal.client.inputs.walk import EXPORT_MARK
from tests.support.containers import (
    listed,
    noise_png,
    number_in,
    write_data_set,
    write_folder,
    write_tar,
    write_video,
    write_zip,
)
from tests.support.result_files import boxed, failed, ranked, write_results


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members = {name: noise_png(n) for n, name in enumerate(["a/1.png", "b/1.png", "b/2.png"])}
    write_folder(tmp_path / "p", members)
    yield
    assert {name: (tmp_path / "p" / name).read_bytes() for name in members} == members


def tree(folder):
    files = (
        path for path in Path(folder).rglob("*") if not (path.is_dir() or path.name == EXPORT_MARK)
    )
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def labelled(*records, **record):
    return write_results(Path("r.csv"), list(records), **record)


def test_folders_link_each_photo_and_a_second_export_changes_nothing():
    results = labelled(
        ranked("p/a/1.png", ("cat", 0.9)),
        ranked("p/b/1.png", ("cat", 0.8)),
        ranked("p/b/2.png", ("dog", 0.3)),
        failed("p/x.png"),
    )
    dry = client.export(results, "folders", min_score=0.5, dry_run=True)
    assert dry.written == 2 and not dry.output.exists()
    made = client.export(results, "folders", min_score=0.5)
    assert (made.rows, made.skipped) == (2, {"below --min-score": 1, "error rows": 1})
    assert made.first_files == dry.first_files and all(map(Path.is_symlink, made.first_files))
    before = tree("r-folders")
    assert before["cat/1.png"] == noise_png(0) and set(before.values()) == {
        noise_png(0),
        noise_png(1),
    }
    again = client.export(results, "folders", min_score=0.5)
    assert (again.written, again.unchanged, tree("r-folders")) == (0, 2, before)
    assert client.export(results, "folders", min_score=0.5, copy=True).written == 2
    assert tree("r-folders") == before and not any(map(Path.is_symlink, made.first_files))


def test_exported_links_among_the_photos_are_not_new_inputs():
    client.export(labelled(ranked("p/a/1.png", ("cat", 1))), "folders", "p/sorted")
    paths = [[os.fsdecode(file.path) for file in listed(one)] for one in ("p", "p/sorted")]
    assert paths == [["p/a/1.png", "p/b/1.png", "p/b/2.png"], ["p/sorted/cat/1.png"]]


@pytest.mark.parametrize("copy", [False, True])
def test_no_file_is_replaced_even_among_the_photos_themselves(copy):
    results = labelled(ranked("p/a/1.png", ("b", 1)), ranked("p/b/2.png", ("b", 1)))
    made = client.export(results, "folders", "p", copy=copy)
    assert (made.written, made.unchanged) == (1, 1) and len(os.listdir("p/b")) == 3


def test_a_label_cannot_leave_the_folder():
    labels = ["..", "../../up", "/etc", "a/b", "a_b", "A_B", ".", " ", "x" * 400, "a\nb", "linked"]
    os.makedirs("deep/out"), os.mkdir("elsewhere"), os.symlink("../../elsewhere", "deep/out/linked")
    results = labelled(*(ranked("p/a/1.png", (label, 1)) for label in labels))
    made = client.export(results, "folders", "deep/out")
    assert made.failed == 1 and "is a link" in made.first_errors[0] and not os.listdir("elsewhere")
    folders = {name.casefold() for name in os.listdir("deep/out")} - {EXPORT_MARK}
    assert len(folders) == len(labels) and os.listdir("deep") == ["out"]
    assert sorted(os.listdir()) == ["deep", "elsewhere", "p", "r.csv"]
    assert all(name.count("/") == 1 for name in tree("deep/out"))


def test_members_and_frames_become_files_and_a_moved_photo_fails_alone():
    write_zip(Path("z.zip"), {"in/z.png": noise_png(5)})
    write_tar(Path("t.tar.gz"), {"t.png": noise_png(6)})
    write_data_set(Path("d.parquet"), {"x": noise_png(7)}), write_video(Path("v.mp4"))
    paths = "z.zip::in/z.png", "t.tar.gz::t.png", "d.parquet::0", "p/gone.png"
    records = [ranked(path, ("c", 1)) for path in paths]
    results = labelled(*records, ranked("v.mp4", ("c", 1), frame=37, time_s=1.48))
    assert client.export(results, "folders", "o").first_errors == ["p/gone.png: no such file"]
    assert number_in(Image.open("o/c/v-frame-000037.jpg")) == 37
    found = tree("o/c")
    assert [found[name] for name in ("z.png", "t.png", "d-0.png")] == list(
        map(noise_png, (5, 6, 7))
    )


def test_with_a_threshold_a_photo_goes_under_each_of_its_labels():
    record = ranked("p/a/1.png", ("cat", 0.9), ("dog", 0.6))
    client.export(labelled(record), "folders", "one")
    client.export(labelled(record, options={"threshold": 0.5}), "folders", "both")
    folders = [sorted(set(os.listdir(name)) - {EXPORT_MARK}) for name in ("one", "both")]
    assert folders == [["cat"], ["cat", "dog"]]


CAT = "cat", 1, 0.9, [20.0, 10.0, 120.0, 60.0], [Prediction("tabby", 4, 0.7)]
DOG = "dög", 2, 0.3, [0.0, 0.0, 200.0, 100.0]


@pytest.fixture
def detected():
    write_video(Path("v.mp4"))
    frames = boxed("v.mp4", frame=0, time_s=0.0), boxed("v.mp4", CAT, frame=25, time_s=1.0)
    stills = boxed("p/a/1.png", CAT, DOG), boxed("p/b/1.png"), failed("p/x.png"), failed("bad.mp4")
    return labelled(*stills, *frames, kind="detect", labels=["ant", "cat", "dög"])


def test_pycocotools_reads_the_coco_file(detected):
    coco = COCO(client.export(detected, "coco", min_score=0.5).output)
    assert [one["name"] for one in coco.loadCats(coco.getCatIds())] == ["ant", "cat", "dög"]
    assert [one["file_name"] for one in coco.imgs.values()] == [
        "p/a/1.png",
        "p/b/1.png",
        *["v.mp4"] * 2,
    ]
    boxes = [(one["image_id"], one["category_id"], one["bbox"]) for one in coco.anns.values()]
    assert boxes == [(1, 1, [20, 10, 100, 50]), (6, 1, [20, 10, 100, 50])]
    assert client.evaluate(detected, truth="r-coco.json").map == pytest.approx(1)


def test_yolo_pairs_each_image_with_its_lines_and_keeps_a_correction(detected):
    assert client.export(detected, "yolo", "y").rows == 4
    images, labels = tree("y/images"), tree("y/labels")
    assert sorted(Path(name).stem for name in images) == sorted(Path(name).stem for name in labels)
    assert labels["1.txt"].decode().splitlines() == [
        "1 0.350000 0.350000 0.500000 0.500000",
        "2 0.500000 0.500000 1.000000 1.000000",
    ]
    assert yaml.safe_load(Path("y/data.yaml").read_text())["names"] == {
        0: "ant",
        1: "cat",
        2: "dög",
    }
    Path("y/labels/1.txt").write_text("0 0.5 0.5 1 1\n")
    assert "is kept" in client.export(detected, "yolo", "y").first_errors[0]
    assert Path("y/labels/1.txt").read_text() == "0 0.5 0.5 1 1\n"


# In a process of its own, since importing it makes Pillow accept truncated files.
VALIDATE = """
import json, sys
from megadetector.postprocessing.validate_batch_results import validate_batch_results
print(json.dumps(validate_batch_results(sys.argv[1])["validation_results"]))
"""


def test_megadetectors_validator_accepts_its_file(detected):
    path = client.export(detected, "megadetector").output
    verdict = json.loads(subprocess.check_output([sys.executable, "-c", VALIDATE, path]))
    assert (verdict["errors"], verdict["warnings"]) == ([], [])
    written = json.loads(path.read_text())
    photo, empty, broken, _, video = written["images"]
    best = photo["detections"][0]
    assert (best["bbox"], best["conf"]) == ([0.1, 0.1, 0.5, 0.5], 0.9)
    assert written["detection_categories"][best["category"]] == "cat"
    assert written["classification_categories"][best["classifications"][0][0]] == "tabby"
    assert (empty["detections"], broken["failure"]) == ([], "it broke")
    assert (video["frame_rate"], video["frames_processed"]) == (25, [0, 25])
    assert [one["frame_number"] for one in video["detections"]] == [25]


def test_what_cannot_be_exported_is_refused(detected):
    for output, cause in [("p/a/1.png", "must end in .json"), ("", "is empty")]:
        with pytest.raises(UsageError, match=cause):
            client.export(detected, "coco", output)
    own = write_results(Path("r.json"), [boxed("a.jpg", CAT)])
    with pytest.raises(UsageError, match="both the results and the output"):
        client.export(own, "coco", own)
    with pytest.raises(ShoalError, match="is for boxes"):
        client.export(write_results(Path("c.csv"), [ranked("a.jpg", ("a", 1))]), "yolo")
    with pytest.raises(ShoalError, match="no labels"):
        client.export(write_results(Path("e.csv"), [{"path": "a", "embedding": [1.0]}]), "xmp")


@pytest.mark.parametrize("to", ["coco", "megadetector"])
def test_only_an_export_that_nobody_has_edited_is_replaced(detected, to):
    path = client.export(detected, to).output
    assert "tabby" in path.read_text()
    assert "tabby" not in client.export(detected, to, min_score=0.8).output.read_text()
    for edited in path.read_text().replace('"cat"', '"lynx"'), '{"mine": 1}':
        path.write_text(edited)
        with pytest.raises(ShoalError, match="--overwrite"):
            client.export(detected, to)
        assert path.read_text() == edited
    assert "tabby" in client.export(detected, to, overwrite=True).output.read_text()


def test_another_collection_with_the_same_names_is_never_taken_for_the_runs(tmp_path, monkeypatch):
    records = [ranked(path, ("cat", 1)) for path in ("p/a/1.png", "p/gone.png")]
    labelled(*records, working_folder=str(tmp_path))
    write_folder(Path("other"), {one["path"]: noise_png(9) for one in records})
    monkeypatch.chdir("other")
    assert client.export("../r.csv", "folders").failed == 1
    assert tree("../r-folders") == {"cat/1.png": noise_png(0)}


def test_columns_that_an_export_needs_are_named(detected):
    detected.write_text(detected.read_text().replace("width", "w"))
    with pytest.raises(ShoalError, match="lacks the width"):
        client.export(detected, "yolo")
    Path("f.csv").write_text("path,status,label,score\np/a/1.png,ok,cat,high\n")
    with pytest.raises(ShoalError, match="no column of scores"):
        client.export("f.csv", "folders", min_score=0.5)
