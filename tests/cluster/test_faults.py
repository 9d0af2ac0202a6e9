"""Whatever dies, each input ends with the row that a run without faults gives it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from shoal import client
from tests.support import poison
from tests.support.models import Small, save_script
from tests.support.pictures import write_crops
from tests.support.processes import (
    commits,
    is_gone,
    read_jsonl,
    running,
    shoal_json,
    wait_for,
    workers_of,
)


class Interrupt(Exception):
    pass


def interrupt(model, inputs, output, after_rows, **options):
    def stop(progress):
        if progress.done >= after_rows:
            raise Interrupt

    with pytest.raises(Interrupt):
        client.run(model, inputs, output, on_progress=stop, **options)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def under_way(process, output):
    """Returns the workers, stopped in the middle of the job so that it cannot end."""
    wait_for(lambda: commits(output) >= 2)
    workers = workers_of(process)
    for worker in workers:
        worker.suspend()
    return workers


@pytest.mark.parametrize(
    "number, code",
    [
        (signal.SIGKILL, -9),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_leaves_no_child_and_resumes(
    resnet18, crops, undisturbed, output, number, code
):
    arguments = "run", resnet18, crops, "-o", output, "--workers", "2"
    with running(*arguments) as process:
        workers = under_way(process, output)
        os.killpg(process.pid, number)
        stdout, stderr = process.communicate()
        wait_for(lambda: all(map(is_gone, workers)), timeout_s=5)
    assert len(workers) == 2 and process.returncode == code and not output.exists()
    if code == 130:
        assert "resumes" in json.loads(stdout)["error"] and "Traceback" not in stderr
    summary = shoal_json(*arguments)
    assert 0 < summary["resumed"] < summary["done"] == len(undisturbed)
    assert read_jsonl(output) == undisturbed
    assert sorted(os.listdir(output.parent)) == [output.name, f"{output.name}.shoal"]


@pytest.mark.slow
def test_a_second_run_is_refused_and_killed_workers_are_replaced(
    resnet18, crops, undisturbed, output
):
    arguments = "run", resnet18, crops, "-o", output, "--workers", "2"
    with running(*arguments) as process:
        workers = under_way(process, output)
        assert "another run is writing" in shoal_json(*arguments, code=1)["error"]
        for worker in workers:
            assert not any("libtorch" in area.path for area in worker.memory_maps())
            worker.kill()
        process.communicate()
    assert process.returncode == 0 and read_jsonl(output) == undisturbed


@pytest.fixture
def poisoned(tmp_path):
    photos, diary = write_crops(tmp_path / "p", 24), tmp_path / "diary"
    for name in ("0005_poison_crash.jpg", "0012_poison_hang.jpg"):
        (photos / name).write_bytes((photos / "0000.jpg").read_bytes() + name.encode())
    shutil.copy(poison.__file__, tmp_path / "sitecustomize.py")
    return photos, diary, {"PYTHONPATH": str(tmp_path), "POISON_DIARY": str(diary)}


@pytest.mark.slow
def test_images_that_crash_or_hang_do_not_stop_an_int8_calibration(
    poisoned, tiny_without_ties, always_int8
):
    (photos, _, env), model = poisoned, tiny_without_ties
    with open(f"{env['PYTHONPATH']}/sitecustomize.py", "a") as site:
        site.write(always_int8.read_text())
    options = "--precision", "int8", "--image-timeout", "3s"
    summary = shoal_json("run", model, photos, *options, code=3, env=env)
    assert summary["failed"] == 2 and summary["calibration"]["images"] == 16


@pytest.mark.slow
def test_an_image_that_crashes_or_hangs_workers_gets_one_error_row(
    resnet18, undisturbed, poisoned, output
):
    photos, diary, env = poisoned
    shoal_json("run", resnet18, photos, "-o", output, "--image-timeout", "1s", code=3, env=env)
    rows = read_jsonl(output)
    crashed, hung = (row["error"] for row in rows if "poison" in row["path"])
    assert "segmentation fault" in crashed and "hung for" in hung
    others = [row["top"] for row in rows if "poison" not in row["path"]]
    assert others == [row["top"] for row in undisturbed[:24]]
    victims = [line.split() for line in diary.read_text().splitlines()]
    for word in ("crash", "hang"):
        assert 2 <= len({pid for pid, name in victims if word in name}) <= 4


@pytest.mark.slow
def test_only_files_that_have_changed_are_done_again(resnet18, undisturbed, tmp_path, output):
    photos = write_crops(tmp_path / "p", 30)
    interrupt(resnet18, photos, output, after_rows=30)
    shutil.copy(photos / "0001.jpg", photos / "0000.jpg")
    (photos / "0007.jpg").unlink()
    shutil.copy(photos / "0002.jpg", photos / "0020_new.jpg")
    assert client.run(resnet18, photos, output).resumed == 30
    sources = [1, *range(1, 7), *range(8, 21), 2, *range(21, 30)]
    assert [row["top"] for row in read_jsonl(output)] == [undisturbed[n]["top"] for n in sources]


@pytest.mark.parametrize("added", [0, 1])
@pytest.mark.slow
def test_inputs_that_failed_are_tried_again_on_resuming(resnet18, tmp_path, output, added):
    photos = write_crops(tmp_path / "p", 4)

    def unplug(progress):
        if progress.stage == "listing":
            photos.rename(tmp_path / "away")
        elif progress.failed == 4:
            raise Interrupt

    with pytest.raises(Interrupt):
        client.run(resnet18, photos, output, on_progress=unplug, skip_missing=True)
    (tmp_path / "away").rename(photos)
    write_crops(photos / "more", added)
    result = client.run(resnet18, photos, output)
    assert (result.done, result.failed) == (4 + added, 0)


def test_a_file_rewritten_under_its_old_size_and_time_is_done_again(resnet18, tmp_path, output):
    photo = write_crops(tmp_path / "p", 1) / "0000.jpg"
    interrupt(resnet18, photo, output, after_rows=1)
    before = photo.stat()
    photo.write_bytes(bytes(before.st_size))
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = client.run(resnet18, photo, output)
    assert (result.resumed, result.failed) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, kept",
    [
        ({"workers": 1, "batch_size": 2, "image_timeout_s": 99}, 4),
        ({"top_k": 2}, 0),
        ({"precision": "fp32"}, 0),
        ({"max_megapixels": 0.01}, 0),
        ({"labels": "labels.txt"}, 0),
    ],
)
def test_rows_are_reused_only_if_the_answers_cannot_differ(
    resnet18, samples, output, monkeypatch, change, kept
):
    monkeypatch.chdir(output.parent)
    Path("labels.txt").write_text("\n".join(map(str, range(1000))))
    interrupt(resnet18, samples, output, after_rows=4)
    assert client.run(resnet18, samples, output, **change).resumed == kept


@pytest.mark.slow
def test_rows_are_not_reused_after_the_model_file_changes(samples, tmp_path, output):
    interrupt(save_script(Small(), tmp_path / "m.pt"), samples, output, after_rows=4)
    result = client.run(save_script(Small(classes=6), tmp_path / "m.pt"), samples, output)
    assert result.resumed == 0


def test_a_mistyped_command_does_not_cost_an_interrupted_run_its_rows(resnet18, samples, output):
    interrupt(resnet18, samples, output, after_rows=4)
    with pytest.raises(client.ShoalError):
        client.run(resnet18, "nowhere", output)
    assert client.run(resnet18, samples, output).resumed == 4


def test_state_from_a_newer_release_is_refused_and_left_alone(resnet18, samples, output):
    interrupt(resnet18, samples, output, after_rows=4)
    mark = Path(f"{output}.shoal/format")
    mark.write_text("Shoal run folder 3\n")
    with pytest.raises(client.ShoalError, match="newer Shoal"):
        client.run(resnet18, samples, output)
    mark.write_text("Shoal run folder 1\n")
    assert client.run(resnet18, samples, output).resumed == 4


def test_a_flipped_bit_in_the_log_of_a_run_costs_no_row(resnet18, samples, output):
    interrupt(resnet18, samples, output, after_rows=4)
    log = Path(f"{output}.shoal/node/log.sqlite")
    content = log.read_bytes()
    assert b"BlockCommitted" in content
    log.write_bytes(content.replace(b"BlockCommitted", b"BlockCommittee"))
    assert client.run(resnet18, samples, output).resumed == 4


@pytest.mark.parametrize(
    "files, said", [("blobs/??/*", "corrupt or gone"), ("log.sqlite", "database")]
)
def test_damaged_state_is_named_and_gives_no_output(resnet18, samples, output, files, said):
    interrupt(resnet18, samples, output, after_rows=4)
    for file in Path(f"{output}.shoal/node").glob(files):
        file.write_bytes(b"rot" * 100)
    with pytest.raises(client.ShoalError, match=rf"{said}\n.*remove that to start afresh"):
        client.run(resnet18, samples, output)
    assert not output.exists()
