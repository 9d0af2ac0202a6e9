"""The store across real hosts, and on a real disk that fills up."""

import errno

import pytest

from shoal.client import ShoalError
from tests.support.clusters import local_cluster
from tests.support.files import read_tree, write_tree
from tests.support.processes import wait_for

SIZES = {f"{number}.bin": 50_000 for number in range(40)} | {"large.bin": 5_000_000}


def test_files_cross_a_lossy_network_and_go_round_a_closed_port(site, tmp_path):
    contents = write_tree(tmp_path / "in", SIZES)
    # Not the leader, which needs no port to tell itself to fetch its share.
    closed = site.named("voter")[0]
    site.hosts[closed].drop("tcp dport 7402")
    assert f"{closed}'s third port" in site.json("doctor", code=1)["error"]
    assert site.json("store", "put", tmp_path / "in", "d")["replicas"] == 4
    assert not site.json("store", "ls", "--node", closed)
    site.network.heal()
    wait_for(lambda: site.json("store", "ls", "--node", closed))
    site.network.lose(2)
    site.json("store", "get", "d/*", tmp_path / "out")
    assert read_tree(tmp_path / "out") == contents


def fill(path):
    with pytest.raises(OSError) as raised, path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC


def test_a_node_with_a_full_disk_is_named_stays_up_and_recovers(small_disk, tmp_path):
    write_tree(tmp_path / "in", SIZES)
    config = f'[nodes.n1]\ndata_dir = "{small_disk}/n1"\n[nodes.n2]\n[nodes.n3]\n'
    (tmp_path / "cluster.toml").write_text(config)
    with local_cluster(tmp_path / "cluster") as cluster:
        cluster.up(config=tmp_path / "cluster.toml")
        store, pid = cluster.client.store, cluster.process("n1").pid
        fill(small_disk / "ballast")
        said = cluster.shoal("store", "put", tmp_path / "in", "d").stderr
        assert "Only 2 of 3 replicas" in said and "the disk of n1 is full" in said
        wait_for(lambda: "n1 is full" in str(store.status().problem))
        (small_disk / "ballast").unlink()
        wait_for(lambda: not store.check().under_replicated)
        committed = cluster.client.overview().committed
        wait_for(lambda: cluster.client.show_node("n1").committed >= committed)
        assert cluster.process("n1").pid == pid


def test_a_put_that_does_not_fit_fails_and_so_does_a_get(small_disk, tmp_path):
    write_tree(tmp_path, {"large": 40_000_000, "fits": 18_000_000})
    with local_cluster(small_disk / "cluster", 1) as cluster:
        store = cluster.client.store
        with pytest.raises(ShoalError, match="can take a copy: the disk of n1 is full"):
            store.put(tmp_path / "large", "a")
        assert store.put(tmp_path / "fits", "a").version == 1
        with pytest.raises(ShoalError, match="No space left"):
            store.get("a", small_disk / "out/a")
        assert not read_tree(small_disk / "out")
