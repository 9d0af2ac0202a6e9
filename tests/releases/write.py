"""Writes an archive with one of everything that Shoal stores: python -m tests.releases.write.

Run it once for each release, with that release's code, and keep what it writes.
`tests/cluster/test_releases.py` opens every archive and finishes the work in it.

| In the archive | |
|---|---|
| `n1/` | A node's data folder, whose log has a snapshot and entries after it |
| `contents.json` | What users could read back from that node |
| `home/` | The trainings' images, which their plans name as `~/north` and `~/south` |
| `ticket.json` | From the folder of a pilot's allocation |
| `run/` | An interrupted `shoal run`: its model, pictures, cache and `rows.jsonl.shoal/` |
| `run.json` | The right rows of that run, and how many of them it had |
| `results/` | From 0.2.0: see `finished_runs.py` |
| `site/` | From 0.2.0: the folder of an invited site |
"""

import json
import os
import shutil
import tarfile
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import shoal.client
from shoal.client import Task
from tests.releases.finished_runs import PORTABLE, RUNS, write_finished_runs
from tests.releases.records import STORED_TAGS
from tests.releases.tags import packed_messages
from tests.support import brake
from tests.support.clusters import local_cluster
from tests.support.pictures import write_swatches
from tests.support.processes import wait_for
from tests.support.trainings import write_config, write_shapes

FOLDER = Path(__file__).parent
# One set of unfinished jobs is made before the snapshot, and one after it.
PERIODS = "early", "late"
PICTURES = 40
TRAINING_ROUNDS = 12
RUN_OPTIONS = PORTABLE | {"input_size": 16, "batch_size": 4, "workers": 1}
# The graphs wait at this task, until the file is there.
GATE = "until [ -e ~/{}-gate ]; do sleep 0.1; done"


def contents(client, scratch):
    """All that users can read back. A later release may add to each record."""
    files = {}
    for file in client.store.ls(all_versions=True):
        client.store.get(file.name, scratch / "file", version=file.version)
        files[f"{file.name} {file.version}"] = [file.sha256, (scratch / "file").stat().st_size]
    lasting = "id", "name", "kind", "total", "done", "failed", "weight", "priority"
    jobs = client.jobs.ls()
    found = {
        "settings": client.settings(),
        "files": files,
        "models": [asdict(model) for model in client.models.ls()],
        "jobs": [{key: getattr(job, key) for key in lasting} for job in jobs],
        "states": {job.name: job.state for job in jobs},
        "rows": {
            job.name: [row.as_dict() for row in client.jobs.rows(job, partial=True)]
            for job in jobs
            if job.unit == "row" and job.done
        },
        "tasks": [asdict(task) for task in client.tasks.ls("graph")],
        "printed": [output.data.decode() for output in client.tasks.logs("graph")],
        "rounds": {
            job.name: [asdict(record) for record in client.fed.show(job).rounds]
            for job in jobs
            if job.unit == "round"
        },
        "pilots": [[pilot.id, pilot.backend, pilot.max] for pilot in client.pilots.ls()],
    }
    return json.loads(json.dumps(found))


@contextmanager
def slow_workers():
    Path("hooks/brake").touch()
    yield
    Path("hooks/brake").unlink()


def start_training(client, name, rounds):
    edges = {
        site: {"node": "n1", "clients": {"a": {"data": f"~/{site}"}}} for site in ("north", "south")
    }
    config = write_config(
        Path(f"{name}.toml"), edges=edges, rounds=rounds, checkpoint_every=rounds, personal_mix=0.5
    )
    return client.fed.train(config)


def inference_step(name, **options):
    return Task(
        name, model="shapes", options=PORTABLE, reads="pictures/", writes=f"{name}.jsonl", **options
    )


def add_finished_work(client):
    jobs = client.jobs
    write_shapes(Path("home/north"), seed=1)
    write_shapes(Path("home/south"), seed=2)
    jobs.wait(start_training(client, "shapes", rounds=2))
    (write_swatches(Path("pictures"), PICTURES) / "broken.png").touch()
    client.store.put("pictures", "pictures")
    client.store.put("pictures/0001.png", "pictures/0000.png")
    jobs.wait(jobs.submit("shapes", "store://pictures", name="rows", **PORTABLE))
    count = Task(
        "count", shell="ls pictures | wc -l | tee count", reads="pictures/", writes="count"
    )
    folder = Task("folder", shell="mkdir -p made; echo 1 > made/one", writes="made/")
    fail = Task("fail", shell="exit 3", after="count")
    jobs.wait(client.tasks.submit([count, folder, fail], name="graph"))
    client.models.add("added", "run/model.pt", input_size=16, **PORTABLE)
    jobs.wait(jobs.submit("shapes", "store://pictures", name="update", update="rows", **PORTABLE))
    for output, (model, source, options) in RUNS.items():
        jobs.wait(jobs.submit(model, source, name=Path(output).stem, in_place=False, **options))


def add_unfinished_work(client, period):
    """A paused job with some of its rows, a paused training, and a graph that waits at its gate."""
    jobs = client.jobs
    with slow_workers():
        job = jobs.submit(
            "shapes", "store://pictures", name=f"{period}-job", batch_size=4, **PORTABLE
        )
        wait_for(lambda: jobs.show(job).done)
        jobs.pause(job)
    training = start_training(client, f"{period}-training", TRAINING_ROUNDS)
    wait_for(lambda: jobs.show(training).done >= 2)
    jobs.pause(training)
    steps = [
        inference_step(f"{period}-first"),
        Task("gate", shell=GATE.format(period), after=f"{period}-first"),
        inference_step(f"{period}-second", after="gate"),
    ]
    graph = client.tasks.submit(steps, name=f"{period}-graph")
    wait_for(lambda: client.tasks.ls(graph)[1].state == "running")


def change_and_remove_things(cluster):
    client, jobs = cluster.client, cluster.client.jobs
    jobs.wait(jobs.retry("rows"))
    jobs.set("early-job", weight=2, priority=1)
    client.models.set("shapes", batch_size=8)
    client.models.add("removed", "run/model.pt", input_size=16, **PORTABLE)
    client.models.rm("removed")
    for name in ("cancelled", "removed"):
        jobs.cancel(client.tasks.submit(Task("wait", shell=GATE.format(name)), name=name))
    jobs.rm("removed")
    # A copy that has gone from the disk is struck from the catalog when a check misses it.
    digest = put_text(client, "lost")
    (cluster.data("n1").path / "blobs" / digest[:2] / digest).unlink()
    client.store.check(deep=True)
    client.store.rm("lost")
    again = Task("folder", shell="mkdir -p made; echo 2 > made/two", writes="made/")
    jobs.wait(client.tasks.submit(again, name="again"))
    client.invite_node("clinic", "site")
    client.invite_node("revoked", "revoked-site")
    client.revoke_node("revoked")
    for _ in range(2):  # it leaves, joins again, and leaves for good
        client.start_node("visitor", guest=True, workers=0)
        wait_for(lambda: cluster.nodes()["visitor"].state == "alive")
        client.leave_node("visitor")
    client.set_setting("note.last", "é")


def put_text(client, name):
    Path(name).write_text(name)
    client.store.put(name, name)
    return client.store.ls(name)[0].sha256


def make_snapshot(cluster):
    """With an order to delete still open, since the node cannot write down the order's number."""
    client, blobs = cluster.client, cluster.data("n1").path / "blobs"
    digest = put_text(client, "deleted")
    obstacle = blobs / "drafts/last-order"
    obstacle.mkdir()
    client.store.rm("deleted")
    wait_for(lambda: not (blobs / digest[:2] / digest).exists())
    while not client.show_node("n1").snapshot:
        cluster.write_many(200, "x" * 500, in_flight=10)
    obstacle.rmdir()
    # A node takes no files while it fails to delete others.
    wait_for(lambda: not client.store.status().problem)


def fill(cluster):
    client = cluster.client
    add_finished_work(client)
    add_unfinished_work(client, "early")
    client.jobs.pause("early-graph")
    Path("home/early-gate").touch()
    wait_for(lambda: client.tasks.ls("early-graph")[1].state == "done")
    pilot = client.pilots.add("local", count=1, cores=1)
    wait_for(lambda: client.pilots.show(pilot).total_cores)
    shutil.copy(next(cluster.folder.rglob("ticket.json")), "ticket.json")
    client.jobs.wait(client.tasks.submit(Task("gang", shell="true", nodes=2), name="gang"))
    make_snapshot(cluster)
    client.pilots.rm(pilot, now=True)
    change_and_remove_things(cluster)
    add_unfinished_work(client, "late")
    client.pilots.add("local", max=1)
    # The leader forgets an upload a minute after it has ended.
    log = cluster.data("n1").path.glob
    wait_for(lambda: any(b"UploadsExpired" in file.read_bytes() for file in log("log.sqlite*")))


def write_model(path):
    """As TorchScript, without the debugging records, which have the paths of PyTorch's files."""
    import torch  # slow, and the tests import this module
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    torch.jit.trace(nn.Sequential(*layers).eval(), torch.zeros(2, 3, 16, 16)).save("traced.pt")
    with zipfile.ZipFile("traced.pt") as traced, zipfile.ZipFile(path, "w") as stripped:
        for name in traced.namelist():
            if not name.endswith(".debug_pkl"):
                stripped.writestr(name, traced.read(name))


def interrupt_a_run():
    def interrupt(progress):
        if progress.done:
            raise KeyboardInterrupt

    pictures = write_swatches(Path("run/pictures"), PICTURES)
    os.environ["SHOAL_CACHE"] = os.path.abspath("run/cache")
    arguments = "run/model.pt", pictures
    rows = shoal.client.run(*arguments, **RUN_OPTIONS).rows
    with slow_workers(), suppress(KeyboardInterrupt):
        shoal.client.run(*arguments, "run/rows.jsonl", on_progress=interrupt, **RUN_OPTIONS)
    # A copy of the state tells how many rows it holds.
    shutil.copytree("run/rows.jsonl.shoal", "copy.jsonl.shoal")
    kept = shoal.client.run(*arguments, "copy.jsonl", **RUN_OPTIONS).resumed
    assert 0 < kept < PICTURES
    facts = {"rows": [row.as_dict() for row in rows], "kept": kept}
    Path("run.json").write_text(json.dumps(facts))


def main():
    archive = FOLDER / f"{metadata.version('shoal')}.tar.xz"
    print(f"Using the code in {Path(shoal.client.__file__).parents[1]}")
    with tempfile.TemporaryDirectory(prefix="shoal-") as temporary:
        os.chdir(temporary)
        for folder in ("home", "run", "hooks"):
            Path(folder).mkdir()
        shutil.copy(brake.__file__, "hooks/sitecustomize.py")
        os.environ["HOME"] = f"{temporary}/home"
        os.environ["PYTHONPATH"] = f"{temporary}/hooks"
        write_model("run/model.pt")
        interrupt_a_run()
        shutil.copytree("run/cache", "cache")
        os.environ["SHOAL_CACHE"] = f"{temporary}/cache"
        write_finished_runs()
        with local_cluster(Path(temporary, "cluster"), 1, workers=2) as cluster:
            fill(cluster)
            Path("contents.json").write_text(json.dumps(contents(cluster.client, Path())))
            cluster.client.down()
            cluster.data("n1").path.rename("n1")
        for unwanted in [*Path().glob("**/logs"), *Path().glob("**/staging")]:
            shutil.rmtree(unwanted)
        with tarfile.open(archive, "w:xz") as tar:
            for name in ("contents.json", "n1", "home/north", "home/south", "ticket.json"):
                tar.add(name)
            for name in ("run", "run.json", "results", "site"):
                tar.add(name)
        found = {tag for tag, _ in packed_messages(Path(temporary))}
    print(f"Wrote {archive}: {archive.stat().st_size:,} bytes")
    assert found >= set(STORED_TAGS), f"it lacks {sorted(set(STORED_TAGS) - found)}"


if __name__ == "__main__":
    main()
