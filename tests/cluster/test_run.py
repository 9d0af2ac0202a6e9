"""`shoal run` as a user meets it: real processes, real weights and real photos."""

import asyncio
import csv
import functools
import http.server
import json
import os
import pty
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pyarrow.parquet
import pytest
from PIL import Image

from shoal import client
from tests.support.models import Small, Unconvertible, save_script
from tests.support.pictures import cat, write_crops
from tests.support.processes import SHOAL, read_jsonl, shoal, shoal_json, wait_for

CATS = {"tabby", "tiger cat", "Egyptian cat"}
SUMMARY = {"total", "done", "failed", "resumed", "seconds", "rate", "engine", "precision"}


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return save_script(Small(classes=3), tmp_path_factory.mktemp("model") / "small.pt")


@pytest.mark.slow
def test_resnet50_labels_real_photos(samples, tmp_path):
    summary = shoal_json("run", "ResNet50", samples, "-o", tmp_path / "out.csv")
    assert summary.keys() >= SUMMARY and (summary["total"], summary["done"]) == (4, 4)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[0]["label"] in CATS and rows[1]["label"] in {"espresso", "cup"}
    assert float(rows[0]["score"]) > float(rows[0]["score_2"]) > float(rows[0]["score_5"]) > 0
    assert sorted(os.listdir(tmp_path)) == ["out.csv", "out.csv.shoal"]


def test_without_an_output_a_plain_table_is_printed(resnet18, samples):
    done = shoal("run", resnet18, ".", "--limit", "2", cwd=samples)
    assert "espresso" in done.stdout and "rocket.jpg" not in done.stdout
    assert "Engine: OpenVINO" in done.stderr and "Commonest labels" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


def test_a_full_stdout_is_one_line_of_error(resnet18, samples):
    with open("/dev/full", "w") as full:
        command = [SHOAL, "run", resnet18, samples, "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.endswith("No space left on device\n")


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(resnet18, crops, tmp_path):
    ours, theirs = pty.openpty()
    command = [SHOAL, "run", resnet18, crops, "--limit", "60", "-o", tmp_path / "o.csv"]
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0
    assert b"60 of 60 images classified" in shown and b"\x1b[" in shown
    assert b"/60 " in shown and b"ETA" in shown and b"0 failed" in shown


def test_bad_inputs_get_error_rows_and_spare_their_batch_mates(resnet18, tmp_path):
    folder = write_crops(tmp_path / "p", 4)
    good = (folder / "0000.jpg").read_bytes()
    (folder / "0000_empty.jpg").touch()
    (folder / "0001_cut.jpg").write_bytes(good[:3000])
    (folder / "0001_html.jpg").write_text("<!doctype html><title>404</title>")
    (folder / "0002_link.jpg").symlink_to("nowhere")
    (folder / "0002_unreadable.jpg").symlink_to("/proc/self/mem")
    Image.new("1", (16_000, 16_000)).save(folder / "0003_huge.png")
    os.mkfifo(folder / "0003_pipe.jpg")
    (folder / "._0000.jpg").touch()
    (tmp_path / "list").write_text(f"{folder}\n{tmp_path}/vanished.jpg\n")
    output = tmp_path / "o.jsonl"
    done = shoal("run", resnet18, f"@{tmp_path}/list", "-o", output, "--batch-size", "8", code=3)
    expected = [None, "empty", None, "truncated", "not an image", None, "link's target"]
    expected += ["cannot read", None, "over the limit of 250 MP", "regular file", "no such file"]
    for index, (row, reason) in enumerate(zip(read_jsonl(output), expected, strict=True)):
        assert (row["index"], row["status"]) == (index, "error" if reason else "ok")
        assert reason in row["error"] and row["label"] is None if reason else row["label"]
    assert "8 failed" in done.stderr and "1 hidden" in done.stderr
    assert "0000_empty.jpg: the file is empty" in done.stderr


def test_if_every_image_fails_the_rows_are_written_and_the_exit_code_is_1(resnet18, tmp_path):
    (tmp_path / "a.jpg").touch()
    result = shoal_json("run", resnet18, tmp_path, "-o", tmp_path / "o.jsonl", code=1)
    assert "every input failed" in result["error"]
    assert read_jsonl(tmp_path / "o.jsonl")[0]["status"] == "error"


def test_awkward_names_survive_and_still_open(resnet18, tmp_path):
    names = ["=x.jpg", "-1.jpg", "@a.jpg", 'a,"b".jpg', "two\nlines.jpg", "é.jpg", "[red]x.jpg"]
    names.append("latin\udce9.jpg")
    for name in names:
        cat().save(tmp_path / name, "JPEG")
    shoal("run", resnet18, "-o", "o.csv", "--", *names, cwd=tmp_path)
    with (tmp_path / "o.csv").open(newline="", errors="surrogateescape") as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    assert paths == [f"./{name}" for name in names[:3]] + names[3:]
    assert "[red]x.jpg" in shoal("run", resnet18, ".", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    "arguments, code, said",
    [
        (["resnet18", "absent"], 1, "cannot read absent: No such file"),
        (["resnet18", "empty", "-o", "o.csv"], 1, "no images in empty"),
        (["resnet81", "p", "-o", "o.csv"], 1, "Did you mean resnet18"),
        (["mine", "p", "-o", "o.csv"], 1, "use `shoal job submit`"),
        (["resnet18", "p", "-o", "o.csv", "--labels", "labels"], 1, "2 names, but resnet18 has"),
        (
            ["resnet18", "p", "-o", "o.csv", "--weights", "absent"],
            1,
            "cannot read the weights file",
        ),
        (["resnet18", "p", "-o", "/proc/o.csv"], 1, "cannot write /proc/o.csv"),
        (["resnet18", "p", "-o", "taken.csv"], 1, "not Shoal's"),
        (["resnet18", "@list.csv", "-o", "list.csv"], 2, "both an input and the output"),
        (["resnet18", "p", "--labels", "list.csv", "-o", "list.csv"], 2, "labels and the output"),
        (["resnet18", "p", "-o", "o.txt"], 2, "must end in"),
        (["resnet18", "p", "--top-k", "0"], 2, "--top-k must be"),
        (["resnet18", "p", "--precision", "fp8"], 2, "--precision"),
        (["resnet18", "p", "--mean", "123,116,103"], 2, "white is 1"),
        (["resnet18", "@many"], 2, "-o FILE"),
        (["resnet18"], 2, "Missing argument"),
    ],
)
def test_mistakes_are_named_before_any_work(resnet18, samples, tmp_path, arguments, code, said):
    (tmp_path / "p").symlink_to(samples)
    (tmp_path / "empty").mkdir()
    (tmp_path / "taken.csv.shoal/mine").mkdir(parents=True)
    (tmp_path / "labels").write_text("cat\ndog\n")
    (tmp_path / "many").write_text("p/rocket.jpg\n" * 1001)
    before = sorted(tmp_path.rglob("*"))
    done = shoal("--json", "run", *arguments, code=code, cwd=tmp_path)
    (error,) = json.loads(done.stdout).values()
    assert said in error and said in done.stderr and len(error.splitlines()) <= 2
    assert "Traceback" not in done.stderr and sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_unreachable_weights_are_named_and_debug_shows_the_traceback(samples, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        done = shoal("run", "timm:resnet10t", samples, "--debug", code=1, env=env)
    assert "cannot fetch the weights of timm:resnet10t" in done.stderr
    assert "--weights FILE" in done.stderr and "Traceback" in done.stderr


@pytest.mark.slow
def test_a_model_file_with_labels_and_embeddings(small_model, samples, tmp_path):
    (tmp_path / "labels.txt").write_text("ant\nbee\ncow\n")
    options = "--input-size", "96x64", "--mean", "0.5", "--std", "0.5,0.5,0.5", "--embeddings"
    output = tmp_path / "o.parquet"
    shoal("run", small_model, samples, "-o", output, "--labels", tmp_path / "labels.txt", *options)
    row = pyarrow.parquet.read_table(output).to_pylist()[0]
    assert {item["label"] for item in row["top"]} == {"ant", "bee", "cow"}
    assert len(row["embedding"]) == 16
    unnamed = shoal_json("run", small_model, samples, *options)["rows"][0]
    assert unnamed["label"] == f"class_{row['class_index']}"
    assert unnamed["embedding"] == row["embedding"]


@pytest.mark.slow
def test_a_torch_worker_runs_what_does_not_convert(samples, tmp_path):
    done = shoal("run", save_script(Unconvertible(), tmp_path / "m.pt"), samples, "--json")
    assert json.loads(done.stdout)["engine"] == "torch"
    assert "OpenVINO cannot run this model" in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("always_int8")
def test_int8_is_calibrated_on_some_images_and_measured_on_others(crops, undisturbed):
    arguments = "run", "resnet18", crops, "--limit", "30", "--precision", "int8", "--json"
    done = shoal(*arguments)
    result = json.loads(done.stdout)
    assert (
        result["precision"] == "int8"
        and "agreement with the default precision on 10" in done.stderr
    )
    assert result["calibration"]["images"] == 20
    pairs = list(zip(result["rows"], undisturbed, strict=False))
    assert all(ours["label"] in [item["label"] for item in exact["top"]] for ours, exact in pairs)
    assert any(ours["score"] != exact["score"] for ours, exact in pairs)
    assert "includes preparing the model" in done.stderr
    assert "preparing" not in shoal(*arguments).stderr.lower()


@pytest.mark.slow
def test_model_check_compares_with_plain_pytorch(samples, tmp_path):
    (tmp_path / "bad.jpg").touch()
    check = shoal_json("model", "check", "resnet18", tmp_path, samples, "--precision=fp32", code=3)
    assert (check["total"], check["failed"], check["agreement"]) == (5, 1, 1.0)
    assert check["max_score_difference"] < 0.001 and check["rate"] > 0 < check["pytorch_rate"]
    assert check["preprocessing"]["resize"] == [235, 235]
    report = shoal("model", "check", "resnet18", samples, "--precision=fp32").stdout
    assert "the shorter side to 235, bicubic" in report and "100.0%" in report


@pytest.mark.slow
def test_urls_are_read_by_the_workers(resnet18, samples):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=samples)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/chelsea.png"
            rows = client.run(resnet18, [url, f"file://{samples}"]).rows
        finally:
            server.shutdown()
    assert (rows[0].path, len(rows)) == (url, 5) and rows[0].top == rows[1].top


def test_twins_get_the_same_answer(resnet18, tmp_path):
    grey, exif = cat().convert("L"), Image.Exif()
    exif[0x0112] = 6
    grey.save(tmp_path / "a.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "b.png")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "c.png", exif=exif)
    plain, deep, turned = client.run(resnet18, tmp_path).rows
    assert plain.top == deep.top == turned.top


def test_every_public_sample_file_gets_an_answer(resnet18, public_data):
    result = client.run(resnet18, public_data / "formats")
    assert result.total == sum(path.is_file() for path in (public_data / "formats").rglob("*"))
    assert result.first_errors == []


def test_the_python_api_works_inside_an_event_loop_and_leaves_nothing(resnet18, samples):
    async def notebook_cell():
        return client.Cluster().run(resnet18, samples, top_k=2, on_progress=stages.append)

    me, stages = psutil.Process(), []
    descriptors, threads, children = me.num_fds(), {*threading.enumerate()}, {*me.children()}
    result = asyncio.run(notebook_cell())
    assert result.rows[0].label in CATS and len(result.rows[0].top) == 2
    assert (stages[0].stage, stages[-1].stage, stages[-1].done) == ("listing", "writing", 4)
    assert me.num_fds() <= descriptors and {*me.children()} <= children
    wait_for(lambda: {*threading.enumerate()} <= threads, timeout_s=5)
    with pytest.raises(client.ShoalError, match="unknown model"):
        client.run("nonesuch", samples)


def test_files_in_the_working_folder_do_not_shadow_modules(resnet18, samples, tmp_path):
    shutil.copy(samples / "rocket.jpg", tmp_path)
    (tmp_path / "numpy.py").write_text("raise SystemExit('shadowed')")
    assert shoal_json("run", resnet18, "rocket.jpg", cwd=tmp_path)["failed"] == 0


@pytest.mark.parametrize(
    "module, unwanted",
    [
        ("shoal.cli.main", "shoal.client shoal.actors torch numpy PIL"),
        ("shoal.client", "torch numpy openvino PIL"),
        (
            "shoal.actors.inference.worker.actor, shoal.vision.engines.openvino_engine",
            "torch",
        ),
        ("shoal.vision.prepare.static_int8, nncf", "openvino_telemetry"),
    ],
)
def test_what_each_process_does_not_import(module, unwanted):
    code = f"import sys, {module}; print([m for m in {unwanted.split()} if sys.modules.get(m)])"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"[]"
