"""What each release has stored opens, whole, and its unfinished work can be finished."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import shoal.client
from shoal.actors.deployment.key_file import read_key
from shoal.client.reuse.row_file import NO_ROW, RowFile
from tests.releases.finished_runs import RUNS, run
from tests.releases.write import PERIODS, PORTABLE, RUN_OPTIONS, TRAINING_ROUNDS, contents
from tests.soak.varied_work import flattened
from tests.support.processes import read_jsonl, wait_for
from tests.support.releases import RELEASES, unpack_release

pytestmark = pytest.mark.slow


@pytest.fixture(params=RELEASES)
def archive(request, tmp_path):
    return unpack_release(request.param, tmp_path / "archive")


def narrowed(found, stored):
    """What was found, without the fields that have been added since the release."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return {key: narrowed(found[key], stored[key]) for key in stored if key in found}
    if isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        return [*map(narrowed, found, stored)]
    return found


def assert_same_answers(rows, expected):
    """Another processor or a newer engine may round the scores differently."""
    for key in ("index", "path", "status", "label"):
        assert [row[key] for row in rows] == [row[key] for row in expected]
    scores = [row["score"] for row in expected]
    assert [row["score"] for row in rows] == pytest.approx(scores, abs=1e-4)


def test_a_released_data_folder_opens_whole_and_its_jobs_finish(
    archive, cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(archive / "home"))
    cluster.up(1, workers=2)
    cluster.client.down()
    shutil.rmtree(cluster.data("n1").path)
    (archive / "n1").rename(cluster.data("n1").path)
    cluster.up()
    client, stored = cluster.client, json.loads((archive / "contents.json").read_text())
    wait_for(lambda: client.tasks.ls("late-graph")[1].state == "running")
    assert narrowed(contents(client, tmp_path), stored) == stored
    found = client.store.check(deep=True)
    assert not (found.lost or found.corrupt)
    assert "best.safetensors" in client.fed.export("shapes", tmp_path / "export").files

    client.pilots.rm("p2")  # or it would start nodes for the work below
    (archive / "home/late-gate").touch()
    client.jobs.resume("early-graph")
    for period in PERIODS:
        finish_paused_job(client, f"{period}-job", stored)
        finish_graph(client, period, stored, tmp_path)
        finish_training(client, f"{period}-training", stored)
    again = client.jobs.wait(client.jobs.submit("shapes", "store://pictures", **PORTABLE))
    assert_same_answers([row.as_dict() for row in client.jobs.rows(again)], stored["rows"]["rows"])

    # Voters that build their state from the snapshot must not seem to differ from the first.
    cluster.up(3)
    (log,) = (check for check in client.doctor().checks if check.topic == "log")
    assert log.detail == "it is sound on n1, n2, n3, and they agree"


def finish_paused_job(client, name, stored):
    earlier_rows, expected = stored["rows"][name], stored["rows"]["rows"]
    assert stored["states"][name] == "paused"
    assert 0 < len(earlier_rows) < len(expected)
    assert client.jobs.wait(client.jobs.resume(name)).state == "done"
    assert_same_answers([row.as_dict() for row in client.jobs.rows(name)], expected)


def finish_graph(client, period, stored, scratch):
    """Its second inference step was stored by the release, and first runs here."""
    output = f"{period}-second.jsonl"
    assert f"{output} 1" not in stored["files"]
    assert client.jobs.wait(f"{period}-graph").state == "done"
    client.store.get(output, scratch / output)
    assert_same_answers(read_jsonl(scratch / output), stored["rows"]["rows"])


def finish_training(client, name, stored):
    assert 0 < len(stored["rounds"][name]) < TRAINING_ROUNDS
    assert client.jobs.wait(client.jobs.resume(name)).state == "done"
    training = client.fed.show(name)
    assert [record.number for record in training.rounds] == [*range(1, TRAINING_ROUNDS + 1)]
    # Every client took part in every round, so the best is that of all rounds, old and new.
    _, number = max(
        (evaluation.accuracy, record.number)
        for record in training.rounds
        for evaluation in record.evaluations
        if (evaluation.weights, evaluation.split) == ("cloud", "test")
    )
    assert (training.model_round, training.model_split) == (number, "test")
    assert client.models.show(name).version == 1


def test_a_released_run_opens_and_finishes(archive, monkeypatch):
    facts, notes = json.loads((archive / "run.json").read_text()), []
    monkeypatch.chdir(archive)
    monkeypatch.setenv("SHOAL_CACHE", str(archive / "run/cache"))
    is_first_format = Path("run/rows.jsonl.shoal/format").read_text().split()[-1] == "1"
    arguments = "run/model.pt", "run/pictures", "run/rows.jsonl"
    result = shoal.client.run(*arguments, on_note=notes.append, **RUN_OPTIONS)
    assert_same_answers(read_jsonl("run/rows.jsonl"), facts["rows"])
    if not is_first_format:
        # Another engine or processor computes them all again.
        assert result.resumed in (0, facts["kept"])
    else:  # 0.1.0 gave some models and files wrong rows, so none of its rows is reused
        assert result.resumed == 0 and any(note.startswith("Starting afresh") for note in notes)


def rows_in(folder):
    """The inputs that have a row in a run's folder."""
    files = []
    for path in Path(folder).glob("*.rows"):
        with closing(RowFile(path)) as rows:
            for block in rows.blocks():
                pairs = zip(block.page().files, block.header.states, strict=True)
                files += (file for file, state in pairs if state != NO_ROW)
            assert not rows.is_damaged
    return files


@pytest.mark.parametrize("release", RELEASES[1:])
def test_released_results_answer_questions_and_their_models_give_the_same_rows(
    release, tmp_path, monkeypatch
):
    monkeypatch.chdir(unpack_release(release, tmp_path))
    stored = json.loads(Path("results/rows.json").read_text())
    assert shoal.client.export("results/labels.csv", "folders").written == 8
    (best,) = shoal.client.search("results/vectors.parquet", like="run/pictures/0003.png", top_k=1)
    assert best.path == "results/a.zip::0003.png"
    for output, expected in stored.items():
        assert len(rows_in(f"results/{output}.shoal")) == run(output).total == len(expected)
        model, source, options = RUNS[output]
        rows = [row.as_dict() for row in shoal.client.run(model, source, **options).rows]
        assert flattened(narrowed(rows, expected)) == pytest.approx(flattened(expected), abs=1e-3)
    assert read_key(Path("site/cluster.key")).name == "clinic"
