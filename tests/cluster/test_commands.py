"""The commands that run a cluster, as a user types them."""

import os
import pty
import re
import select
import shlex
import stat
import subprocess
import termios

import psutil
import pytest

from shoal.actors import daemon
from shoal.client import ShoalError
from tests.support.clusters import DEFAULT_SETTINGS
from tests.support.processes import SHOAL, is_gone, shoal, shoal_json, wait_for


def test_up_gives_a_leader_and_three_voters_in_the_promised_shape(trio):
    nodes = trio.json("node", "ls")
    assert [node["name"] for node in nodes] == ["n1", "n2", "n3"]
    assert sorted(node["role"] for node in nodes) == ["leader", "voter", "voter"]
    for node in nodes:
        assert node["state"] == "alive" and node["slots"] >= 1
        assert node["data_dir"] == str(trio.folder / "data" / node["name"])
        sockets = psutil.Process(node["pid"]).net_connections()
        listening = {"{}:{}".format(*s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}
        assert node["address"] in listening and all(at.startswith("127.0.0.1:") for at in listening)
    assert [n["role"] for n in trio.json("node", "ls", "--via", "N3")] == [n["role"] for n in nodes]


def test_up_and_start_are_safe_to_repeat(trio):
    pids = [node.pid for node in trio.client.nodes()]
    assert [node["pid"] for node in trio.json("up")] == pids
    assert trio.json("node", "start", "n2")["pid"] == pids[1]
    assert "has 3 nodes, not 2" in trio.shoal("up", "--nodes", "2", code=1).stderr


def test_the_cluster_option_works_before_and_after_the_command(trio):
    for words in (
        ["--cluster", trio.folder, "node", "ls"],
        ["node", "ls", "--cluster", trio.folder],
    ):
        assert len(shoal_json(*words, env={"SHOAL_CLUSTER": "/nonexistent"})) == 3


def test_the_key_is_private_and_a_node_stays_light(trio):
    secret = trio.files.key().secret.decode()
    assert stat.S_IMODE(trio.files.key_file.stat().st_mode) == 0o600
    process = trio.process("n1")
    assert secret not in " ".join([*process.cmdline(), *process.environ().values()])
    assert secret not in trio.client.node_logs("n1")
    mapped = " ".join(part.path for part in process.memory_maps())
    assert "zmq" in mapped and not re.search("/(torch|numpy|openvino)/", mapped)


def test_show_gives_the_id_and_what_gossip_costs(trio):
    wait_for(lambda: trio.client.show_node("n2").probes_sent)
    shown = trio.json("node", "show", "n2")
    assert shown["id"] == trio.nodes()["n2"].id and shown["gossip_bytes_per_s"] > 0
    assert shown["false_positive_rate"] == shown["false_suspicions"] / shown["probes_sent"]
    assert f"{shown['probes_missed']} missed" in trio.shoal("node", "show", "n2").stdout
    assert "the nodes are n1, n2, n3" in trio.shoal("node", "show", "n9", code=1).stderr


def test_settings_are_checked_and_stay_text(trio):
    text = "[red]$(x) \x1b[2J é"
    trio.shoal("config", "set", "note.odd", text)
    assert trio.json("config", "get", "note.odd") == {"note.odd": text}
    assert "[red]$(x) \\x1b[2J é" in trio.shoal("config", "get").stdout
    trio.shoal("config", "unset", "note.odd")
    assert trio.json("config", "get") == DEFAULT_SETTINGS
    assert "true or false" in trio.shoal("config", "set", "collect", "maybe", code=2).stderr


def test_doctor_lists_ports_and_tolerance_and_finds_a_loose_key(trio):
    report = trio.json("doctor")
    assert report["ok"] and report["tolerance"] == 1 and len(report["ports"]["127.0.0.1"]) == 9
    assert {"reach", "key", "versions", "disk", "cpu"} <= {c["topic"] for c in report["checks"]}
    trio.files.key_file.chmod(0o644)
    try:
        assert "mode 0644" in trio.json("doctor", code=1)["error"]
    finally:
        trio.files.key_file.chmod(0o600)


@pytest.mark.slow
def test_nodes_are_added_drained_and_leave(cluster):
    cluster.json("up", "--nodes", "3", "--workers", "0")
    added = cluster.json("node", "start", "extra", "--workers", "2")
    assert added["slots"] == 2 and cluster.nodes()["n1"].slots == 0

    assert cluster.json("node", "drain", "n2")["state"] == "draining"
    assert cluster.voters == ["extra", "n1", "n3"]
    cluster.client.start_node("n2")
    cluster.wait_until_seen(["n2"], "alive", by=["n1"])

    process = cluster.process(leader := cluster.leader)
    assert cluster.json("node", "leave", leader)["state"] == "left"
    assert is_gone(process) and len(cluster.voters) == 3 and leader not in cluster.voters
    cluster.client.down()
    assert {node.name: node.state for node in cluster.up()}[leader] == "left"
    cluster.restart(leader)
    assert cluster.nodes()[leader].state == "alive"


@pytest.mark.slow
def test_a_dead_voter_can_be_made_to_leave_but_not_the_last_node(cluster):
    cluster.up(3)
    cluster.kill("n3")
    assert cluster.client.leave_node("n3").state == "left"
    cluster.client.leave_node(cluster.leader)
    with pytest.raises(ShoalError, match="last node"):
        cluster.client.leave_node(cluster.leader)
    cluster.client.set_setting("note.a", "1")


def test_a_guest_is_listed_and_never_votes(cluster):
    cluster.up(2)
    assert cluster.json("node", "start", "g", "--guest")["role"] == "guest"
    guest = cluster.nodes()["g"]
    assert (guest.role, guest.state, guest.address) == ("guest", "alive", None)
    assert cluster.voters == ["n1"] and cluster.client.show_node("g").pid == guest.pid
    assert cluster.client.leave_node("g").state == "left"


@pytest.mark.slow
def test_down_stops_even_a_paused_node_and_wipe_leaves_nothing(cluster):
    ids = {node.id for node in cluster.up(2)}
    processes = [cluster.process(name) for name in ("n1", "n2")]
    cluster.pause("n2")
    assert cluster.json("down")["stopped"] == ["n1", "n2"] and all(map(is_gone, processes))
    assert "shoal up" in cluster.json("node", "ls", code=1)["error"]
    assert "stopped" in cluster.shoal("node", "logs", "n2").stdout
    assert ids < {node.id for node in cluster.up(3)}
    cluster.shoal("down", "--wipe")
    assert not os.listdir(cluster.folder)
    assert "no cluster" in cluster.json("top", code=1)["error"]


@pytest.mark.slow
def test_the_command_in_the_service_unit_runs_the_node_until_sigterm(cluster):
    cluster.up(1)
    unit = cluster.shoal("node", "service", "n1").stdout
    assert "WantedBy=multi-user.target" in unit
    command = shlex.split(re.search("^ExecStart=(.*)", unit, re.M)[1])
    assert "in use by n1" in subprocess.run(command, capture_output=True, text=True).stderr
    cluster.client.down()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as node:
        try:
            assert any("n1 is elected leader" in line for line in node.stderr)
            assert cluster.nodes()["n1"].pid == node.pid
        finally:
            node.terminate()
        assert node.wait() == 0


@pytest.mark.slow
def test_init_names_the_hosts_keeps_its_key_and_founds_once_most_have_started(cluster):
    cluster.up(3)
    hosts = [node.address for node in cluster.client.nodes()]
    cluster.client.down(wipe=True)
    assert [node["address"] for node in cluster.json("init", *hosts[:2])["nodes"]] == hosts[:2]
    key = cluster.files.key()
    assert list(cluster.client.init([hosts[1], hosts[0], hosts[2]])) == ["n2", "n1", "n3"]
    assert cluster.files.key() == key
    cluster.restart("n2")
    assert not cluster.client.show_node("n2").epoch
    cluster.restart("n3")
    assert cluster.client.wait_for_nodes(["n2", "n3"])[1].role == "leader"
    assert not cluster.files.charter_file.exists()


@pytest.mark.slow
def test_the_local_example_starts_as_it_is_and_keeps_its_comments(cluster, tmp_path):
    (file := tmp_path / "my.toml").write_text(shoal("config", "example").stdout)
    nodes = cluster.json("up", "--config", file)
    assert [node["slots"] > 0 for node in nodes] == [True, True, False]
    assert "# It stores and coordinates" in cluster.files.config_file.read_text()
    assert cluster.up(config=file)[0].address == nodes[0]["address"]
    assert "restarted" not in cluster.shoal("up", "--config", file).stderr
    file.write_text(file.read_text().replace("workers = 0", "workers = 1"))
    assert "until they are restarted" in cluster.shoal("up", "--config", file).stderr


def test_logs_rotate(cluster):
    cluster.up(1)
    cluster.client.down()
    log = cluster.data("n1").log_file
    with log.open("a") as file:
        file.write("old\n" * (daemon.LOG_BYTES // 4))
    cluster.up()
    assert log.stat().st_size < 10_000 < log.with_suffix(".log.1").stat().st_size
    assert re.fullmatch(r"(?s)old\n.*n1 started.*", cluster.client.node_logs("n1"))


@pytest.mark.slow
def test_top_fits_80_columns_and_carries_on_through_a_change_of_leader(cluster):
    def wait_for_screen(pattern):
        def look():
            nonlocal output
            while select.select([ours], [], [], 0)[0]:
                output += os.read(ours, 1 << 16)
            return re.search(pattern, text())

        return wait_for(look)

    def text():
        frames = output.decode(errors="ignore").replace("\x1b[H", "\n")
        return re.sub(r"\x1b\[[0-9;?]*\w|\r", "", frames)

    cluster.up(3)
    cluster.client.start_node("a-node-with-a-name-that-is-far-too-long-for-any-column")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    output, env = b"", {"TERM": "xterm", "SHOAL_CLUSTER": str(cluster.folder)}
    with subprocess.Popen([SHOAL, "top"], stdin=theirs, stdout=theirs, env=env) as top:
        try:
            cluster.kill(first := wait_for_screen(r"(n\d) is the leader")[1])
            wait_for_screen(rf"(?!{first})n\d is the leader")
            wait_for_screen(rf"{first} is dead")
            os.write(ours, b"q")
            wait_for(lambda: wait_for_screen("q quits") and top.poll() is not None)
            assert top.returncode == 0 and termios.tcgetattr(theirs)[3] & termios.ECHO
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)
    assert max(map(len, text().splitlines())) == 80


def test_adding_a_host_never_leaves_it_a_charter_of_its_own(cluster):
    cluster.client.init(["192.0.2.1", "192.0.2.2", "192.0.2.3"])
    cluster.client.init(["192.0.2.4"])
    assert sorted(cluster.files.founders()) == ["n1", "n2", "n3", "n4"]


@pytest.mark.slow
def test_rejoining_never_sets_the_last_log_aside(cluster):
    cluster.up(2)
    cluster.client.stop_node(only_voter := cluster.leader)
    error = cluster.json("node", "start", only_voter, "--rejoin", "--timeout", "1s", code=1)
    assert "keeps its log" in error["error"] and cluster.data(only_voter).log_database.exists()


def test_top_uses_the_width_that_it_has_and_plain_words(trio, tiny, swatches):
    name = "the-photos-of-the-northern-survey-from-last-spring-second-try"
    trio.client.jobs.pause(job := trio.client.jobs.submit(tiny, swatches, name=name, count=10**5))
    narrow, wide = (trio.shoal("top", "--once", env={"COLUMNS": str(n)}).stdout for n in (80, 160))
    trio.client.jobs.cancel(job)
    assert name in wide and name not in narrow and max(map(len, narrow.splitlines())) <= 80
    assert 120 < max(map(len, wide.splitlines())) <= 160
    assert "is the leader. The cluster keeps working if any 1 node fails." in wide
    assert "term" not in wide and "log at" not in wide
