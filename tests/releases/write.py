"""Writes a node's data folder with one of everything: python -m tests.releases.write.

Run it once for each release, and keep what it writes. `test_releases.py` opens them all.
"""

import json
import os
import tarfile
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from shoal.client import Task
from tests.support.clusters import local_cluster
from tests.support.pictures import write_swatches
from tests.support.trainings import write_config, write_shapes

FOLDER = Path(__file__).parent


def contents(client, scratch):
    """All that users can read back. A later release may add to each record."""
    files = {}
    for it in client.store.ls(all_versions=True):
        client.store.get(it.name, path := scratch / "file", version=it.version)
        files[f"{it.name} {it.version}"] = [it.sha256, path.stat().st_size]
    lasting = "id", "name", "kind", "state", "total", "done", "failed"
    found = {
        "settings": client.settings(),
        "files": files,
        "models": [*map(asdict, client.models.ls())],
        "jobs": [{key: getattr(job, key) for key in lasting} for job in client.jobs.ls()],
        "rows": [row.as_dict() for row in client.jobs.rows("rows")],
        "tasks": [*map(asdict, client.tasks.ls("graph"))],
        "printed": [it.data.decode() for it in client.tasks.logs("graph")],
        "rounds": [*map(asdict, client.fed.show("shapes").rounds)],
        "pilots": [[it.id, it.backend, it.max] for it in client.pilots.ls()],
    }
    return json.loads(json.dumps(found))


def fill(cluster):
    client, jobs = cluster.client, cluster.client.jobs
    edges = {"x": {"node": "n1", "clients": {"a": {"data": str(write_shapes(Path("shapes")))}}}}
    jobs.wait(client.fed.train(write_config(Path("shapes.toml"), edges=edges, personal_mix=0.5)))
    (write_swatches(Path("pictures"), 5) / "broken.png").touch()
    client.store.put("pictures", "pictures")
    client.store.put("pictures/0001.png", "pictures/0000.png")
    jobs.wait(jobs.submit("shapes", "store://pictures", name="rows"))
    first = Task(
        "count", shell="ls pictures | wc -l | tee count", reads="pictures/", writes="count"
    )
    jobs.wait(
        client.tasks.submit([first, Task("fail", shell="exit 3", after="count")], name="graph")
    )
    client.pilots.add("local", max=1)
    # Enough for a snapshot of all that, with entries after it.
    cluster.write_many(9000, "x" * 500, in_flight=10)
    client.set_setting("note.last", "é")
    jobs.wait(client.tasks.submit(Task("true", command=["true"])))
    assert client.show_node("n1").snapshot


def main():
    archive = FOLDER / f"{metadata.version('shoal')}.tar.xz"
    with tempfile.TemporaryDirectory(prefix="shoal-") as temporary:
        os.chdir(temporary)
        with local_cluster(Path(temporary, "cluster"), 1, workers=1) as cluster:
            fill(cluster)
            Path("contents.json").write_text(json.dumps(contents(cluster.client, Path())))
            cluster.client.down()
            with tarfile.open(archive, "w:xz") as tar:
                tar.add("contents.json")
                for path in cluster.data("n1").path.iterdir():
                    if path.name not in ("logs", "staging"):
                        tar.add(path, f"n1/{path.name}")
    print(f"Wrote {archive}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
