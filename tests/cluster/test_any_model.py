"""Detectors, zero-shot models and functions, through every command, with real processes."""

import base64
import csv
import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tritonclient.http as triton
from PIL import Image

from shoal import client
from tests.support import onnx_models
from tests.support.clusters import local_cluster
from tests.support.containers import write_folder
from tests.support.gateways import serving
from tests.support.pictures import write_scene
from tests.support.processes import read_jsonl, shoal, shoal_json

BOXES = [("blue", [800, 160, 1280, 640]), ("red", [0, 0, 480, 480])]
FUNCTIONS = """
import os, time

def measure(image, path):
    print("measuring", path)
    return {"wide": image.width, "name": path}

def fragile(image, path):
    if "rocket" in path:
        os.abort()
    if "coffee" in path:
        time.sleep(1000)
    return image.height

class Where:
    def __init__(self):
        self.token = os.urandom(8).hex()

    def __call__(self, image):
        time.sleep(0.05)
        return {"token": self.token, "worker": os.getpid(), "node": os.getppid()}
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A detector, a classifier, functions, and scenes: two with objects, and one without."""
    folder = tmp_path_factory.mktemp("files")
    onnx_models.yolo(folder / "detector.onnx")
    onnx_models.classifier(folder / "species.onnx", external=True)
    (folder / "own.py").write_text(FUNCTIONS)
    (folder / "scenes").mkdir()
    write_scene(folder / "scenes/a.jpg")
    write_scene(folder / "scenes/b.jpg", orientation=6)
    Image.new("RGB", (50, 40)).save(folder / "scenes/c.png")
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("pair"), 2) as made:
        yield made


def boxes_of(detections):
    return sorted((one["label"], one["box"]) for one in detections)


def test_a_detectors_rows_in_every_format_and_in_the_terminal(files, tmp_path):
    command = "run", files / "detector.onnx", files / "scenes", "--then", files / "species.onnx"
    for suffix in ("jsonl", "json", "csv", "parquet"):
        summary = shoal_json(*command, "--top-k", "2", "-o", tmp_path / f"rows.{suffix}")
        assert (summary["kind"], summary["detections"]) == ("detect", 4)
    rows = read_jsonl(tmp_path / "rows.jsonl")
    assert list(rows[0])[4:] == ["label", "class_index", "score", "width", "height", "detections"]
    assert [boxes_of(row["detections"]) for row in rows] == [BOXES, BOXES, []]
    assert list(rows[0]["detections"][0]) == ["label", "class_index", "score", "box", "top"]
    assert len(rows[0]["detections"][0]["top"]) == 2 and rows[2]["label"] is None
    expected = [row["detections"] for row in rows]
    assert json.loads((tmp_path / "rows.json").read_text()) == rows
    with (tmp_path / "rows.csv").open() as file:
        assert [json.loads(row["detections"]) for row in csv.DictReader(file)] == expected
    assert (
        pyarrow.parquet.read_table(tmp_path / "rows.parquet")["detections"].to_pylist() == expected
    )
    printed = shoal(*command[:3])
    assert "nothing" in printed.stdout and "Found 4 objects" in printed.stderr


def test_no_process_imports_torch_for_onnx_models(files, tmp_path):
    for package in ("torch", "transformers"):
        (tmp_path / f"{package}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    environment = {"PYTHONPATH": str(tmp_path), "SHOAL_CACHE": str(tmp_path / "cache")}
    models = files / "detector.onnx", "--then", files / "species.onnx"
    check = shoal_json("model", "check", *models, files / "scenes", env=environment)
    assert (check["compared"], check["agreement"]) == ("boxes", 1)
    assert (check["engine"], check["reference"]) == ("openvino", "ONNX Runtime")
    assert not (tmp_path / "imported").exists()


def test_the_check_of_embeddings_masks_and_a_function(files, samples, tmp_path):
    embeddings = client.check_model(files / "species.onnx", samples, kind="embed", precision="fp32")
    assert (embeddings.compared, embeddings.agreement) == ("embeddings", 1)
    assert embeddings.min_cosine > 0.9999
    segmenter = onnx_models.colour_segmenter(tmp_path / "colours.onnx")
    masks = shoal("model", "check", segmenter, samples, "--kind", "segment").stdout
    assert "Pixels alike 100.0%" in " ".join(masks.split())
    assert client.check_model(f"py:{files}/own.py:measure", samples).agreement == 1
    unsteady = client.check_model(f"py:{files}/own.py:Where", samples)
    assert (unsteady.agreement, len(unsteady.differing)) == (0, 4)


def test_an_added_detector_keeps_its_classifier_without_their_files(pair, files, tmp_path):
    copies = shutil.copytree(files, tmp_path / "copies")
    (copies / "names.txt").write_text("a\nb\nc\nd\ne")
    options = {"then": copies / "species.onnx", "then_labels": copies / "names.txt"}
    expected = client.run(copies / "detector.onnx", files / "scenes", **options).rows
    added = pair.client.models.add("traps", copies / "detector.onnx", **options)
    assert (added.kind, added.then) == ("detect", "species.onnx")
    shutil.rmtree(copies)
    assert "boxes of 3 classes" in pair.shoal("model", "show", "traps").stdout

    job = pair.json("job", "submit", "traps", files / "scenes", "--upload", "--wait")
    assert [row.detections for row in pair.client.jobs.rows(job["id"])] == [
        row.detections for row in expected
    ]
    pair.shoal("job", "report", job["id"], "-o", tmp_path / "report.html")
    # Another precision needs both models' files, which only the store has now.
    empty_cache = {"SHOAL_CACHE": str(tmp_path / "cache")}
    command = "predict", "traps", files / "scenes/b.jpg", "--precision", "fp32"
    (row,) = shoal_json(*command, "--cluster", pair.folder, env=empty_cache)
    assert boxes_of(row["detections"]) == BOXES
    assert {one["label"] for one in row["detections"][0]["top"]} == set("abcde")


def test_models_of_several_kinds_are_served_on_both_protocols(pair, files):
    scene, empty = ((files / "scenes" / name).read_bytes() for name in ("a.jpg", "c.png"))
    pair.client.models.add("vectors", files / "species.onnx", kind="embed")
    models = (
        files / "detector.onnx",
        files / "species.onnx",
        "vectors",
        f"py:{files}/own.py:measure",
    )
    with serving(pair.folder, *models, "--top-k", "3") as site:
        listed = {one["modelName"]: one["kind"] for one in site.ask("/models").json["models"]}
        names = ["detector", "species", "vectors", "measure"]
        assert listed == dict(zip(names, ["detect", "classify", "embed", "function"], strict=True))
        assert site.ask("/v2/models").json == {"models": names}

        assert boxes_of(site.ask("/predictions/detector", scene).json["detections"]) == BOXES
        assert len(site.ask("/predictions/detector?top_k=1", scene).json["detections"]) == 1
        assert site.ask("/predictions/detector?threshold=0.999", scene).json["detections"] == []
        assert site.ask("/predictions/detector?threshold=2", scene).status == 400
        scores = site.ask("/predictions/species", scene).json
        least = max(scores.values()) - 1e-6
        assert len(scores) == 3
        assert len(site.ask(f"/predictions/species?threshold={least}", scene).json) == 1
        assert len(site.ask("/predictions/vectors", scene).json["embedding"]) == 24
        assert site.ask("/predictions/measure", scene).json == {
            "value": {"wide": 1280, "name": None}
        }

        server = triton.InferenceServerClient(site.address)
        assert [one["name"] for one in server.get_model_repository_index()] == names
        images = triton.InferInput("image", [2], "BYTES")
        images.set_data_from_numpy(np.array([scene, empty], object))
        result = server.infer("detector", [images])
        assert result.as_numpy("count").tolist() == [2, 0]
        assert sorted(result.as_numpy("box")[0].tolist()) == sorted(box for _, box in BOXES)
        assert result.as_numpy("class_index")[1].tolist() == [-1, -1]
        one = server.infer("detector", [images], parameters={"top_k": 1, "threshold": 0.6})
        assert one.as_numpy("box").shape == (2, 1, 4)
        values = server.infer("measure", [images]).as_numpy("value")
        assert [json.loads(value)["wide"] for value in values] == [1280, 50]
        server.close()
        data = [base64.b64encode(empty).decode()]
        body = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]}
        outputs = site.ask("/v2/models/detector/infer", json.dumps(body)).json["outputs"]
        assert {one["name"]: one["shape"] for one in outputs}["box"] == [1, 0, 4]


def test_a_graphs_steps_find_their_models_beside_its_file(pair, files, tmp_path):
    pair.client.store.put(files / "scenes", "scenes")
    (files / "graph.toml").write_text(
        '[tasks.find]\nmodel = "detector.onnx"\nreads = "scenes/"\nwrites = "boxes.jsonl"\n'
        'options = { then = "species.onnx", threshold = 0.6 }\n'
        '[tasks.measure]\nmodel = "py:own.py:measure"\nreads = "scenes/"\nwrites = "sizes.csv"\n'
    )
    pair.shoal("task", "submit", "--graph", files / "graph.toml", "--wait")
    for name in ("boxes.jsonl", "sizes.csv"):
        pair.client.store.get(name, tmp_path / name)
    assert [boxes_of(r["detections"]) for r in read_jsonl(tmp_path / "boxes.jsonl")] == [
        BOXES,
        BOXES,
        [],
    ]
    rows = list(csv.DictReader((tmp_path / "sizes.csv").read_text().splitlines()))
    assert [row["wide"] for row in rows] == ["1280", "1280", "50"]
    assert [row["name"] for row in rows] == [row["path"] for row in rows]


def test_a_graphs_steps_keep_apart_two_functions_that_print_alike(pair, files, tmp_path):
    @dataclasses.dataclass
    class Scaled:
        factor: int = dataclasses.field(repr=False)

        def __call__(self, image):
            return image.width * self.factor

    pair.client.store.put(files / "scenes/c.png", "small/c.png")
    steps = [
        client.Task(f"times{n}", model=Scaled(n), reads="small/", writes=f"times{n}.jsonl")
        for n in (2, 3)
    ]
    assert pair.client.jobs.wait(pair.client.tasks.submit(steps)).state == "done"
    paths = [pair.client.store.get(f"times{n}.jsonl", tmp_path).path for n in (2, 3)]
    assert [read_jsonl(Path(path))[0]["value"] for path in paths] == [100, 150]


def test_a_class_is_made_once_in_each_worker_of_every_node(pair, files, swatches):
    job = pair.client.jobs.submit(f"py:{files}/own.py:Where", swatches)
    pair.client.jobs.wait(job)
    values = [row.value for row in pair.client.jobs.rows(job)]
    assert len(values) == 100 and len({value["node"] for value in values}) == 2
    assert len({value["token"] for value in values}) == len({value["worker"] for value in values})


def test_what_a_function_prints_is_in_the_workers_log(pair, files, samples):
    pair.client.models.add("sizes", f"py:{files}/own.py:measure")
    done = pair.shoal("job", "submit", "sizes", samples, "--wait")
    assert "measuring" not in done.stdout + done.stderr
    logs = "".join(Path(worker.log).read_text() for worker in pair.client.workers())
    assert f"measuring {samples}/rocket.jpg" in logs


def test_a_package_that_the_nodes_lack_is_named(pair, samples, tmp_path):
    (tmp_path / "needy.py").write_text("import no_such_package\ndef f(image): pass")
    model, said = f"py:{tmp_path}/needy.py:f", "the package no_such_package is not installed"
    assert said in " ".join(shoal("run", model, samples, code=1).stderr.split())
    assert said in " ".join(
        pair.shoal("job", "submit", model, samples, "--wait", code=1).stderr.split()
    )


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_only_that_image(files, samples):
    model = f"py:{files}/own.py:fragile"
    rows = shoal_json("run", model, samples, "--image-timeout", "1s", code=3)["rows"]
    assert [row["value"] for row in rows] == [300, None, 500, None]
    assert "hung" in rows[1]["error"] and "crashed" in rows[3]["error"]


READS_FILES = """
import os
from pathlib import Path

class Known:
    def __init__(self):
        self.names, self.weights = sorted(os.listdir("gallery")), Path("w.npy").read_text()

    def __call__(self, image, path):
        note = Path(path).with_suffix(".txt")
        return [*self.names, self.weights, note.read_text() if note.exists() else None]
"""


@pytest.mark.parametrize("how", ["run", "job", "added"])
def test_a_functions_rows_follow_the_files_that_it_reads(pair, tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path, {"own.py": READS_FILES.encode(), "gallery/ann": b"", "w.npy": b"1"})
    Path("in").mkdir()
    for name in "ab":
        write_scene(f"in/{name}.png")
    model, jobs = "py:own.py:Known", []
    if how == "added":
        model = pair.client.models.add("known", model).name

    def values_and_kept():
        if how == "run":
            kept = client.run(model, "in", "rows.jsonl").resumed
            return [row["value"] for row in read_jsonl(Path("rows.jsonl"))], kept
        jobs.append(pair.client.jobs.submit(model, "in", update=jobs[-1] if jobs else None))
        kept = pair.client.jobs.wait(jobs[-1]).resumed
        return [row.value for row in pair.client.jobs.rows(jobs[-1])], kept

    assert values_and_kept() == ([["ann", "1", None]] * 2, 0)
    Path("in/b.txt").write_text("new")
    assert values_and_kept() == ([["ann", "1", None], ["ann", "1", "new"]], 1)
    Path("gallery/ann").rename("gallery/bo")
    assert values_and_kept() == ([["bo", "1", None], ["bo", "1", "new"]], 0)
    Path("w.npy").write_text("2")
    assert values_and_kept() == ([["bo", "2", None], ["bo", "2", "new"]], 0)


@pytest.mark.slow
def test_a_scripts_function_resumes_until_it_is_changed(swatches, tmp_path):
    script = f"""
import os, sys, time
from shoal import client

class Width:
    def __call__(self, image):
        time.sleep(0.05)
        return image.width * FACTOR

def stop(progress):
    if progress.done and sys.argv[1:]:
        raise KeyboardInterrupt

print(client.run(Width, {str(swatches)!r}, "rows.jsonl", on_progress=stop).resumed)
"""

    def run(factor, *interrupts):
        (tmp_path / "script.py").write_text(script.replace("FACTOR", str(factor)))
        command = [sys.executable, "script.py", *interrupts]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    assert run(1, "stop") == "" and 0 < int(run(1)) < 100
    widths = [row["value"] for row in read_jsonl(tmp_path / "rows.jsonl")]
    assert run(1, "stop") == "" and int(run(2)) == 0
    assert [row["value"] for row in read_jsonl(tmp_path / "rows.jsonl")] == [2 * w for w in widths]


@pytest.mark.slow
def test_an_added_zero_shot_folder_takes_other_classes_or_gives_embeddings(pair, samples, tmp_path):
    from tests.support import transformers_models

    folder = transformers_models.save(transformers_models.clip, tmp_path / "clip")
    exact = {"precision": "fp32"}
    expected = client.run(folder, samples, classes="cow,bee", prompt="a {}", **exact).rows
    pair.client.models.add("tags", folder, classes=["ant", "dog"], prompt="a {}")
    shutil.rmtree(folder)
    assert {one.label for one in pair.client.predict("tags", samples)[0].top} == {"ant", "dog"}
    others = pair.client.predict("tags", samples, classes="cow,bee", **exact)
    assert [row.top for row in others] == [row.top for row in expected]
    assert len(pair.client.predict("tags", samples, kind="embed", **exact)[0].embedding) == 16
    assert pair.client.models.check("tags", samples, **exact).max_score_difference < 1e-4


@pytest.mark.slow
def test_a_model_from_the_hub_records_its_commit_and_works_offline(pair, samples):
    import transformers

    name, photos = "facebook/dinov2-small", sorted(map(str, samples.iterdir()))
    job = pair.json("job", "submit", name, samples, "--precision", "fp32", "--wait")
    pipeline = transformers.pipeline("image-feature-extraction", name, revision=job["revision"])
    assert (
        len(job["revision"]) == 40
        and job["revision"] in pair.shoal("job", "show", job["id"]).stdout
    )
    theirs = np.array(pipeline(photos, pool=True))[:, 0]
    np.testing.assert_allclose(
        [r.embedding for r in pair.client.jobs.rows(job["id"])], theirs, atol=1e-3
    )
    # With another size, it is converted again from what has been downloaded.
    offline = shoal_json("run", name, samples, "--input-size", "112", env={"HF_HUB_OFFLINE": "1"})
    assert (offline["revision"], offline["kind"], offline["failed"]) == (
        job["revision"],
        "embed",
        0,
    )
