"""`shoal store` and `Cluster.store`, on three real nodes. Each test has names of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from shoal.client import ShoalError, UsageError
from tests.support.files import read_tree, replicas, write_tree
from tests.support.processes import running, wait_for

TREE = {
    "a.txt": 10,
    "empty": 0,
    ".hidden": 5,
    "sub dir/é [1].jpg": 3_000_001,
    "sub dir/b.jpg": 2 << 20,
}


def put_text(cluster, folder, name, text):
    (path := folder / sha256(text.encode()).hexdigest()).write_text(text)
    return cluster.client.store.put(path, name)


def test_versions_are_kept_listed_fetched_and_pruned(trio, tmp_path):
    for text in ("one", "two", "two", "four"):
        (tmp_path / "in").write_text(text)
        put = trio.json("store", "put", tmp_path / "in", "notes/v.txt")
    facts = {"name": "notes/v.txt", "version": 4, "size": 4, "sha256": sha256(b"four").hexdigest()}
    assert facts.items() <= put.items() and trio.json("store", "ls", "notes/*") == [facts]
    where = trio.json("store", "where", "store://notes/v.txt")
    assert facts.items() <= where.items() and where["nodes"] == ["n1", "n2", "n3"]
    assert len(replicas(trio.folder, b"two")) == 3

    trio.json("store", "get", "notes/v.txt", "out/new", cwd=tmp_path)
    trio.json("store", "get", "notes/v.txt", "out", "--version", "1", cwd=tmp_path)
    trio.json("store", "get-versions", "notes/v.txt", "2", tmp_path / "out")
    expected = {"new": b"four", "v.txt": b"one", "v.txt.v3": b"two", "v.txt.v4": b"four"}
    assert read_tree(tmp_path / "out") == expected

    assert trio.json("store", "prune", "--keep", "2", "notes")["versions"] == 2
    error = trio.json("store", "get", "notes/v.txt", tmp_path, "--version", "1", code=1)["error"]
    assert "versions 3 to 4" in error
    wait_for(lambda: not replicas(trio.folder, b"one"))
    assert len(replicas(trio.folder, b"two")) == 3
    assert trio.json("store", "rm", "notes/v.txt") == {"files": 1, "versions": 2, "size": 7}
    assert trio.json("store", "ls", "notes/*") == []


def test_a_folder_comes_back_as_it_was_and_only_changes_are_sent_again(trio, tmp_path):
    store, seen = trio.client.store, []
    contents = write_tree(tmp_path / "in", TREE)
    first = store.put(tmp_path / "in", "tree/", on_progress=seen.append)
    assert (first.files, first.replicas, first.sent) == (5, 3, 3 * sum(TREE.values()))
    assert seen[-1].size_done == seen[-1].size == first.size and seen[-1].files_done == 5

    contents |= write_tree(tmp_path / "in", {"a.txt": 7}, seed=1)
    again = store.put(tmp_path / "in", "tree")
    assert (again.unchanged, again.sent) == (4, 3 * 7)
    assert [file.name for file in store.ls("tree") if file.version > 1] == ["tree/a.txt"]
    for index, name in enumerate(["tree", "tree/*", "tree/**"]):
        assert store.get(name, tmp_path / f"out{index}").files == 5
        assert read_tree(tmp_path / f"out{index}") == contents
    store.get("tr?e/**/*.jpg", tmp_path / "jpg")
    assert read_tree(tmp_path / "jpg").keys() == {f"tree/{n}" for n in TREE if n.endswith("jpg")}
    # With its accent typed the other way, and brackets that are not a glob.
    assert store.get("tree/sub dir/e\u0301 [1].jpg", tmp_path / "one").size == 3_000_001
    assert trio.shoal("store", "ls", "tree", "--node", "N2").stdout.endswith("5 files, 5.1 MB\n")

    with pytest.raises(ShoalError, match="is a folder"):
        store.rm("tree")
    with pytest.raises(ShoalError, match="is a folder"):
        store.where("tree")
    assert store.put(tmp_path / "one", "tree/sub dir/e\u0301 [1].jpg").version == 2
    assert trio.shoal("store", "rm", "tree/*.txt").stdout.endswith(": tree/a.txt\n")
    assert store.rm("tree/").files == 4


def test_old_and_new_files_follow_the_number_of_replicas(trio, tmp_path):
    def copies():
        return [len(replicas(trio.folder, text)) for text in (b"before", b"after")]

    put_text(trio, tmp_path, "counted/old", "before")
    try:
        trio.json("config", "set", "replicas", "1")
        put = put_text(trio, tmp_path, "counted/new", "after")
        assert (put.replicas, put.wanted_replicas, put.sent) == (1, 1, len("after"))
        wait_for(lambda: copies() == [1, 1])
        assert not trio.client.store.check().under_replicated
        assert any("one replica" in check.detail for check in trio.client.doctor().checks)
    finally:
        trio.client.set_setting("replicas", None)
    wait_for(lambda: copies() == [3, 3] and not trio.client.store.status().pending_copies)


def test_more_files_than_fit_an_entry_or_a_page(trio, tmp_path):
    store, sizes = trio.client.store, {f"{n:04}".ljust(200, "x"): n % 3 for n in range(1300)}
    contents = write_tree(tmp_path / "in", sizes)
    store.put(tmp_path / "in", "many")
    assert [file.name for file in store.ls("many/*")] == [f"many/{name}" for name in sizes]
    store.get("many/*", tmp_path / "out")
    assert read_tree(tmp_path / "out") == contents
    assert store.rm("many/*").files == 1300 and not store.ls("many")


def test_what_cannot_be_stored_is_named_and_the_rest_of_the_folder_is(trio, tmp_path):
    write_tree(folder := tmp_path / "in", {"good": 1, "line\nbreak": 1, "latin\udce9": 1})
    os.mkfifo(folder / "pipe")
    (folder / "dangling").symlink_to("nowhere")
    (folder / "loop").symlink_to(tmp_path)
    (folder / "linked").symlink_to("good")
    result = trio.json("store", "put", folder, "odd", code=3)
    failed = {os.path.basename(failure["name"]) for failure in result["failures"]}
    assert failed == {"line\nbreak", "latin\udce9", "pipe", "dangling", "loop"}
    assert [file.name for file in trio.client.store.ls("odd")] == ["odd/good", "odd/linked"]
    assert "line\\nbreak" in trio.shoal("store", "put", folder, "odd", code=3).stdout


def test_concurrent_puts_to_one_name_each_get_a_version(trio, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        puts = list(pool.map(lambda text: put_text(trio, tmp_path, "race", text), "abcdefgh"))
    listed = trio.client.store.ls("race", all_versions=True)
    assert sorted((put.version, put.sha256) for put in puts) == [
        (f.version, f.sha256) for f in listed
    ]
    assert [file.version for file in listed] == [*range(1, 9)]


def test_mistakes_are_refused_and_say_what_there_is(trio, tmp_path):
    store = trio.client.store
    put_text(trio, tmp_path, "docs/Report.txt", "text")
    for name in ("../x", "/etc/x", "a\x07"):
        assert "cannot be a name" in trio.json("store", "put", __file__, name, code=2)["error"]
    with pytest.raises(UsageError):
        store.get("../*", tmp_path)
    for attempt in (store.where, store.rm, lambda name: store.get(name, tmp_path / "out")):
        with pytest.raises(ShoalError, match=r"no file docs/report.txt.\n.*docs/Report.txt"):
            attempt("docs/report.txt")
    with pytest.raises(ShoalError, match=r"no file matches docs/\*.jpg"):
        store.get("docs/*.jpg", tmp_path / "out")
    os.mkfifo(tmp_path / "pipe")
    for attempt, said in [
        (lambda: store.get("docs/Report.txt", tmp_path / "pipe"), "not a regular file"),
        (lambda: store.put(tmp_path / "pipe", "x"), "not a regular file"),
        (lambda: store.put(tmp_path / "absent", "x"), "No such file"),
        (lambda: store.ls(node="n9"), "the nodes are n1, n2, n3"),
        (lambda: store.get("docs/Report.txt", "/dev/stdout"), "not a regular file"),
        (lambda: store.prune(0), "at least 1"),
        (lambda: store.prune(1.5), "whole number"),
        (lambda: store.where("docs/Report.txt", version="1"), "whole number"),
        (lambda: store.rm(tmp_path), "is a str"),
    ]:
        with pytest.raises(ShoalError, match=said):
            attempt()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_transfer_leaves_nothing_and_harms_nothing(trio, tmp_path, number):
    def interrupt(*arguments, once):
        with running("store", *arguments, "--cluster", trio.folder, env=slowly) as process:
            wait_for(lambda: once(process))
            process.send_signal(number)
            assert process.wait() == (130 if number == signal.SIGINT else -number)

    def drafts():
        return set(trio.folder.glob("data/*/blobs/drafts/*"))

    def is_writing(process):
        links = f"/proc/{process.pid}/fd"
        return any(f"{out}/" in os.path.realpath(f"{links}/{fd}") for fd in os.listdir(links))

    # At full speed, the get could finish between being seen at work and being signalled.
    (tmp_path / "sitecustomize.py").write_text(
        "import time\n"
        "from shoal.actors.replication.api.blob_writer import VerifyingWriter as Writer\n"
        "Writer.add = lambda *given, add=Writer.add: (time.sleep(0.5), add(*given))[1]\n"
    )
    slowly = {"PYTHONPATH": str(tmp_path)}
    write_tree(tmp_path, {"large": 80_000_000}, seed=number)
    before, name, out = drafts(), f"large{number}", tmp_path / "out"
    interrupt("put", tmp_path / "large", name, once=lambda _: drafts() - before)
    assert not trio.client.store.ls(name)
    assert trio.client.store.put(tmp_path / "large", name).version == 1
    old = write_tree(out, {"file": 10})
    interrupt("get", name, out / "file", once=is_writing)
    assert read_tree(out) == old


def test_a_file_and_a_folder_cannot_hide_each_other(trio, tmp_path):
    write_tree(tmp_path / "in", {"a.txt": 10})
    store = trio.client.store
    store.put(tmp_path / "in", "hiding/folder")
    store.put(tmp_path / "in/a.txt", "hiding/file")
    with pytest.raises(ShoalError, match="write hiding/folder/"):
        store.put(tmp_path / "in/a.txt", "hiding/folder")
    with pytest.raises(ShoalError, match="is a file in the store"):
        store.put(tmp_path / "in", "hiding/file")
