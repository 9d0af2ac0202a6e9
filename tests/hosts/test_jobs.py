"""Jobs across real hosts, from a real S3 server, and on a real disk that is too small for them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.hosts.network import Namespace, network_of
from tests.support.clusters import local_cluster
from tests.support.containers import write_data_set, write_tar, write_video, write_zip
from tests.support.files import write_tree
from tests.support.pictures import write_swatches
from tests.support.processes import SHOAL, read_jsonl, wait_for

COUNT = 3000


class User:
    def __init__(self, namespace, folder):
        self.namespace, self.folder = namespace, folder

    def __call__(self, *words):
        return json.loads(self.namespace.run(SHOAL, *words, "--cluster", self.folder, "--json"))

    def assert_exact(self, job, rows, count):
        self("job", "wait", job)
        self("job", "results", job, "-o", output := self.folder / "rows.jsonl")
        tops = [row.as_dict()["top"] for row in rows]
        assert [row["top"] for row in read_jsonl(output)] == [tops[n % 100] for n in range(count)]


@contextmanager
def nodes_on(network, user, hidden=None):
    """Each has its own mounts, and `hidden` is not among those of the last."""
    hosts = dict(zip(("n1", "n2", "n3"), network.hosts, strict=True))
    with ExitStack() as closing:
        for name, host in hosts.items():
            shutil.copytree(user.folder, own := host.home / "cluster")
            hide = 'mount -t tmpfs none "$0" && ' * bool(hidden and name == "n3")
            start = SHOAL, "node", "start", name, "--workers", "1", "--foreground"
            words = "sh", "-c", f'{hide}exec "$@"', hidden or "-", *start, "--cluster", own
            closing.callback(subprocess.Popen([*host.inside, *words]).wait)
            closing.callback(host.kill_all)
        wait_for(lambda: all(host.run("ss", "-Hltn", "sport = 7400") for host in hosts.values()))
        user("node", "wait", *hosts)
        yield hosts


def test_hosts_get_uploads_or_say_what_they_cannot_see_and_outlast_a_partition(
    tiny, swatches, expected, brake, tmp_path
):
    photos, rows = swatches, expected
    with network_of(tmp_path, [22] * 3) as network:
        user = User(network.desk, tmp_path / "cluster")
        user("init", *(host.ip for host in network.hosts))
        with nodes_on(network, user, hidden=photos) as hosts:
            submit = "job", "submit", tiny, photos, "--count", COUNT, "--name"
            assert not user(*submit, "uploaded")["in_place"]
            user(*submit, "mounted", "--in-place")
            wait_for(lambda: user("job", "show", "mounted")["obstacles"].keys() == {"n3"})
            leader = next(node["name"] for node in user("node", "ls") if node["role"] == "leader")
            network.partition([hosts[leader]])
            done = user("job", "show", "uploaded")["done"]
            wait_for(lambda: user("job", "show", "uploaded")["done"] > done + 100)
            network.heal()
            brake.unlink()
            for job in ("uploaded", "mounted"):
                user.assert_exact(job, rows, COUNT)


@contextmanager
def s3_server(namespace, folder):
    options = "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=16", "-s3"
    server = subprocess.Popen(
        [*namespace.inside, "weed", "server", f"-dir={folder}", *options], cwd=folder
    )
    try:
        wait_for(lambda: namespace.run("ss", "-Hltn", "sport = 8333"))
        yield
    finally:
        server.send_signal(signal.SIGKILL)
        server.wait()


def assert_archives_and_updates(user, namespace, model, photos, rows, folder):
    def on_s3(call):
        namespace.run(sys.executable, "-c", f"import s3fs; s3fs.S3FileSystem().{call}")

    def update(job, *inputs):
        done = user("job", "submit", model, *inputs, *job, "--wait")
        user("job", "results", done["id"], "-o", folder / "rows.jsonl")
        return done, [row["top"] for row in read_jsonl(folder / "rows.jsonl")]

    tops, paths = [row.as_dict()["top"] for row in rows], sorted(photos.iterdir())
    forms = {
        "a.zip": write_zip,
        "b.tar": write_tar,
        "c.tar.gz": write_tar,
        "d.parquet": write_data_set,
    }
    for number, (name, write) in enumerate(forms.items()):
        write(folder / name, {path.name: path.read_bytes() for path in paths[10 * number :][:10]})
        on_s3(f"put('{folder / name}', 'photos/shards/{name}')")
    on_s3(f"put('{write_video(folder / 'e.mp4')}', 'photos/e.mp4')")
    ran = user("run", model, "s3://photos/shards/*", "s3://photos/e.mp4")["rows"]
    assert [row["top"] for row in ran[:40]] == tops[:40]
    assert [(row["frame"], row["status"]) for row in ran[40:]] == [(25 * n, "ok") for n in range(4)]
    first, got = update([], "s3://photos/shards/*")
    assert got == tops[:40]
    second, got = update(["--update", first["id"]], "s3://photos/2026")
    assert (second["resumed"], got) == (40, tops)
    on_s3("copy('photos/2026/0000.png', 'photos/2026/copy.png')")
    third, got = update(["--update", second["id"]], "s3://photos/2026")
    assert (third["resumed"], got) == (101, tops + tops[:1])
    on_s3("rm_file('photos/2026/copy.png')")


@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on the PATH")
def test_workers_read_s3_and_wait_while_it_is_down(tiny, swatches, expected, tmp_path, monkeypatch):
    photos, rows = swatches, expected
    (data := tmp_path / "s3").mkdir()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:8333")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up-for-this-test")
    with ExitStack() as closing:
        namespace = Namespace(f"shoal-s3-{os.getpid()}", None, closing)
        user = User(namespace, tmp_path / "cluster")
        with s3_server(namespace, data):
            put = f"fs.mkdir('photos'); fs.put('{photos}/', 'photos/2026/', recursive=True)"
            namespace.run(sys.executable, "-c", f"import s3fs; fs = s3fs.S3FileSystem(); {put}")
            ran = user("run", tiny, "s3://photos/2026/00[0-4]*")["rows"]
            assert [row["top"] for row in ran] == [row.as_dict()["top"] for row in rows[:50]]
            user("up", "--nodes", "2")
            assert_archives_and_updates(user, namespace, tiny, photos, rows, tmp_path)
            job = user("job", "submit", tiny, "s3://photos/2026", "--count", COUNT)["id"]
            wait_for(lambda: user("job", "show", job)["done"])
        wait_for(lambda: "s3://photos/2026/" in (user("job", "show", job)["waiting_on"] or ""))
        with s3_server(namespace, data):
            user.assert_exact(job, rows, COUNT)


def test_an_upload_keeps_pace_with_its_job_where_it_does_not_fit_at_once(
    tiny, small_disk, tmp_path
):
    photos = write_swatches(tmp_path / "photos", 90)
    for seed, photo in enumerate(sorted(photos.iterdir())):
        padding = write_tree(tmp_path, {"padding": 500_000}, seed)["padding"]
        photo.write_bytes(photo.read_bytes() + padding)
    write_tree(tmp_path, {"huge.png": 40_000_000})
    with local_cluster(small_disk / "cluster", 1) as cluster:
        error = cluster.json("job", "submit", tiny, tmp_path / "huge.png", "--upload", code=1)
        assert "the fullest disk is on n1" in error["error"] and not cluster.client.jobs.ls()
        done = cluster.shoal("job", "submit", tiny, photos, "--upload", "--wait")
        assert "keeps pace" in done.stderr and "90 rows" in done.stdout
