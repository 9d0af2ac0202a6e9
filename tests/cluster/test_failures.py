"""Real nodes keep a leader and their state while they are killed, paused and wiped."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.client import Cluster, ClusterUnavailable, ShoalError
from tests.support.clusters import DEFAULT_SETTINGS
from tests.support.processes import wait_for


@pytest.mark.slow
def test_writes_go_on_while_each_leader_in_turn_is_killed(cluster):
    def count_up():
        while len(killed) < 3:
            cluster.client.set_setting("note.count", str(len(written)))
            written.append(len(written))
            assert cluster.client.settings()["note.count"] == str(written[-1])

    cluster.up(3)
    written, killed = [], []
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(count_up)
        try:
            for _ in range(3):
                cluster.kill(leader := cluster.leader)
                before = len(written)
                wait_for(lambda before=before: len(written) > before + 1 or writing.done())
                assert cluster.leader != leader
                cluster.restart(leader)
                killed.append(leader)
        finally:
            killed += ["or the writer would never stop"] * 3
        writing.result()


@pytest.mark.slow
def test_seven_nodes_survive_three_killed_at_once_and_all_see_them_dead(cluster):
    cluster.up(7)
    cluster.client.set_setting("note.a", "before")
    dead = [cluster.leader, *cluster.named("voter")[:2]]
    living = sorted(set(cluster.nodes()) - set(dead))
    cluster.kill(*dead)
    cluster.client.set_setting("note.b", "after")
    assert cluster.client.settings() == DEFAULT_SETTINGS | {"note.a": "before", "note.b": "after"}
    cluster.wait_until_seen(dead, "dead", by=living)
    assert cluster.client.doctor().tolerance == 0
    cluster.restart(*dead)
    cluster.wait_until_seen(dead, "alive", by=living)


def test_a_paused_leader_wakes_as_a_follower_and_serves_nothing_stale(cluster):
    cluster.up(3)
    cluster.client.set_setting("note.a", "old")
    cluster.pause(sleeper := cluster.leader)
    cluster.client.set_setting("note.a", "new")
    cluster.resume(sleeper)
    assert cluster.client.settings()["note.a"] == "new"
    wait_for(lambda: cluster.nodes(via=sleeper)[sleeper].role == "voter")


def test_the_whole_cluster_killed_comes_up_with_its_state_and_ids(cluster):
    ids = [node.id for node in cluster.up(3)]
    cluster.client.set_setting("note.a", "naïve")
    cluster.kill("n1", "n2", "n3")
    assert [node.id for node in cluster.up()] == ids
    assert cluster.client.settings()["note.a"] == "naïve"


@pytest.mark.slow
def test_a_wiped_founder_returns_as_a_new_member_by_way_of_a_snapshot(cluster):
    old_id = cluster.up(3)[0].id
    cluster.write_many(7000, "x" * 500)
    wait_for(lambda: cluster.client.show_node("n2").snapshot)
    cluster.wipe("n1")
    cluster.restart("n1")
    cluster.client.wait_for_nodes(["n1", "n2", "n3"])
    reborn, other = map(cluster.client.show_node, ["n1", "n2"])
    assert reborn.id != old_id and reborn.role == "voter"
    assert reborn.snapshot and reborn.epoch == other.epoch
    # With the others gone, what it answers can only be its own copy.
    cluster.kill("n1", "n2", "n3")
    cluster.restart("n1")
    cluster.client.recover_node("n1", lambda plan: True)
    assert cluster.client.settings()["note.99"] == "x" * 500


def test_a_wiped_node_alone_founds_nothing(cluster):
    cluster.up(1)
    cluster.wipe("n1")
    assert cluster.client.start_node("n1").role == "member"
    with pytest.raises(ClusterUnavailable, match="no voter can be found"):
        Cluster(cluster.folder, timeout_s=1).set_setting("note.a", "1")


@pytest.mark.slow
def test_a_dead_voter_is_replaced(cluster, tmp_path):
    (config := tmp_path / "quick.toml").write_text("replace_after_s = 2")
    cluster.up(4, config=config)
    (spare,) = cluster.named("member")
    cluster.kill(dead := cluster.named("voter")[0])
    wait_for(lambda: spare in (voters := cluster.voters) and dead not in voters)
    cluster.restart(dead)
    wait_for(lambda: cluster.nodes(via=dead)[dead].role == "member")


def test_a_leader_that_is_stopped_hands_over_first(cluster):
    cluster.up(3)
    term = cluster.client.show_node(leader := cluster.leader).term
    assert cluster.client.stop_node(leader)
    replacement = cluster.client.show_node(cluster.leader)
    assert replacement.term == term + 1
    # It could only have heard this while it was still running.
    assert f"{replacement.name} is elected leader" in cluster.client.node_logs(leader)
    assert cluster.nodes()[leader].state == "left"


@pytest.mark.slow
def test_a_lost_quorum_is_named_and_recovery_refuses_the_old_majority(cluster):
    cluster.up(5)
    cluster.client.set_setting("note.a", "kept")
    assert "needs no recovery" in cluster.shoal("node", "recover", "n1", "--yes", code=1).stderr
    committed = cluster.client.overview().committed
    wait_for(lambda: all(cluster.client.show_node(n).committed == committed for n in ("n4", "n5")))
    cluster.kill("n1", "n2", "n3")

    error = cluster.json("config", "set", "note.a", "lost", "--timeout", "2s", code=1)["error"]
    assert "no quorum" in error and "n1, n2 and n3" in error
    assert len(cluster.json("node", "ls", "--via", "n4")) == 5
    assert "No quorum" in cluster.shoal("top", "--once").stdout
    refused = cluster.shoal("node", "recover", "n4", input="\n", code=1)
    assert "refused if they return" in refused.stderr and "not confirmed" in refused.stderr

    done = cluster.json("node", "recover", "n4", input="Y\r\n")
    assert (done["followers"], sorted(done["missing"])) == (["n5"], ["n1", "n2", "n3"])
    assert cluster.client.settings() == DEFAULT_SETTINGS | {"collect": "false", "note.a": "kept"}
    assert any("collect true" in check.detail for check in cluster.client.doctor().checks)

    for name in ("n1", "n2", "n3"):
        with pytest.raises(ShoalError, match=f"(?s)recovered without it.*{name} --rejoin"):
            cluster.restart(name)
    cluster.shoal("node", "start", "n1", "--rejoin")
    cluster.client.wait_for_nodes(["n1", "n4", "n5"])
    assert cluster.voters == ["n1", "n4", "n5"]
    assert (cluster.data("n1").path / "old-log-1/log.sqlite").exists()
    cluster.client.set_setting("collect", "true")
    assert cluster.client.settings() == DEFAULT_SETTINGS | {"note.a": "kept"}


@pytest.mark.slow
def test_recovery_from_a_survivor_that_is_behind_another_is_refused(cluster):
    cluster.up(5)
    cluster.kill("n5")
    cluster.client.set_setting("note.a", "1")
    wait_for(
        lambda: cluster.client.show_node("n4").committed == cluster.client.overview().committed
    )
    cluster.kill("n1", "n2", "n3", "n4")
    cluster.restart("n4", "n5")
    with pytest.raises(ShoalError, match="n4 has a newer log than n5"):
        cluster.client.recover_node("n5", lambda plan: True)
