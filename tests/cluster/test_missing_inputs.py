"""Unreadable folders and unplugged drives, in `run`, in jobs and in `predict`."""

import json
import os
import shutil
import subprocess

import pytest

from shoal import client
from tests.support.permissions import UNPRIVILEGED, unreadable
from tests.support.pictures import write_swatches
from tests.support.processes import SHOAL, read_jsonl, shoal, shoal_json, wait_for

DENIED = "cannot read the folder: Permission denied"


@pytest.fixture
def photos(tmp_path):
    for name in "abc":
        # A copy would get its original's row, and never be read.
        for path in write_swatches(tmp_path / "photos" / name, 20).iterdir():
            path.write_bytes(path.read_bytes() + name.encode())
    return tmp_path / "photos"


class Drive:
    def __init__(self, mount_point):
        self._mount_point, self._away = mount_point, mount_point.parents[1] / "away"

    def unplug(self):
        self._mount_point.rename(self._away)
        self._mount_point.mkdir()

    def plug_in(self):
        self._away.replace(self._mount_point)


def once_listed(action):
    """A progress callback that acts when the inputs have been listed, and none has been read."""
    pending = [action]
    return lambda progress: progress.stage != "preparing" and pending and pending.pop()()


def test_an_unreadable_subfolder_gets_an_error_row_and_exit_code_3(tiny, photos):
    with unreadable(photos / "b"):
        command = [*UNPRIVILEGED, SHOAL, "run", tiny, photos, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
    rows = json.loads(done.stdout)["rows"]
    assert done.returncode == 3 and f"{photos}/b" in done.stderr and len(rows) == 41
    assert [(row["path"], row["error"]) for row in rows if row["error"]] == [
        (f"{photos}/b", DENIED)
    ]


@pytest.fixture
def stopped(tiny, photos, tmp_path):
    """A run that stopped when the drive at `photos/b` was unplugged."""
    drive, output = Drive(photos / "b"), tmp_path / "rows.jsonl"
    with pytest.raises(client.ShoalError, match=f"{photos}/b/: it is empty\n.* kept in {output}"):
        client.run(tiny, photos, output, workers=1, on_progress=once_listed(drive.unplug))
    assert not output.exists()
    return drive, output


def test_a_run_stops_for_an_unplugged_drive_and_resumes_once_it_is_back(tiny, photos, stopped):
    drive, output = stopped
    error = shoal_json("run", tiny, photos, "-o", output, code=1)["error"]
    assert f"{photos}/b/" in error and "--skip-missing" in error and not output.exists()
    drive.plug_in()
    result = client.run(tiny, photos, output)
    assert (result.done, result.failed) == (60, 0) and result.resumed >= 20


@pytest.mark.slow
def test_a_run_goes_on_without_a_deleted_folder_when_it_is_told_to(tiny, photos, stopped):
    _, output = stopped
    done = shoal("run", tiny, photos, "-o", output, "--skip-missing", "--json")
    assert json.loads(done.stdout)["resumed"] >= 20 and f"{photos}/b/" in done.stderr
    assert [row["status"] for row in read_jsonl(output)] == ["ok"] * 40


def test_a_deleted_file_gets_an_error_row_and_stops_nothing(tiny, photos):
    lone = write_swatches(photos / "d", 1) / "0000.png"

    def delete():
        lone.unlink()
        (photos / "a/0003.png").unlink()

    result = client.run(tiny, photos, on_progress=once_listed(delete))
    assert [row.error for row in result.rows if row.error] == ["no such file"] * 2


def test_the_output_may_not_replace_the_model_or_an_input(tiny, photos, tmp_path):
    output = shutil.copy(photos / "a/0000.png", tmp_path / "photo.json")
    with pytest.raises(client.UsageError, match="both an input and the output"):
        client.run(tiny, output, output)
    with pytest.raises(client.UsageError, match="both the weights and the output"):
        client.run("resnet18", photos, output, weights=output)
    assert output.read_bytes() == (photos / "a/0000.png").read_bytes()


@pytest.mark.slow
def test_a_job_names_an_unreadable_subfolder_and_waits_for_one_that_has_gone(cluster, tiny, photos):
    cluster.up(1, workers=1)
    jobs = cluster.client.jobs
    with unreadable(photos / "b"):
        submitted = [jobs.submit(tiny, photos, in_place=in_place) for in_place in (True, False)]
        results = [cluster.client.predict(tiny, photos)]
    results += [list(jobs.rows(jobs.wait(job))) for job in submitted]
    for rows in results:
        assert [(row.path, row.error) for row in rows if row.error] == [(f"{photos}/b", DENIED)]
    cluster.shoal("job", "wait", submitted[0].id, code=3)

    drive = Drive(photos / "b")
    job = jobs.submit(tiny, photos, on_progress=once_listed(drive.unplug))
    wait_for(lambda: f"{photos}/b/: it is empty" in (jobs.show(job).waiting_on or ""))
    drive.plug_in()
    ended = jobs.wait(job)
    assert (ended.done, ended.failed) == (60, 0)

    job = jobs.submit(tiny, photos, skip_missing=True, on_progress=once_listed(drive.unplug))
    assert jobs.wait(job).failed == 20


@pytest.mark.slow
def test_an_upload_stops_for_an_unplugged_drive_and_the_same_command_adds_the_rest(
    cluster, tiny, photos
):
    cluster.up(1, workers=1)
    jobs, drive = cluster.client.jobs, Drive(photos / "a")
    # The first page of an upload has 16 files, so this is in the middle of the folder.
    for on_progress in (once_listed(drive.unplug), None):
        with pytest.raises(client.ShoalError, match=f"{photos}/a/: it is empty"):
            jobs.submit(tiny, photos, in_place=False, on_progress=on_progress)
    drive.plug_in()
    job = jobs.wait(jobs.submit(tiny, photos, in_place=False))
    assert (job.done, job.failed, len(jobs.ls())) == (60, 0, 1)
    assert {row.path for row in jobs.rows(job)} == set(map(os.fspath, photos.glob("*/*")))
