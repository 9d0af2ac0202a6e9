"""Partitions, lost packets and closed ports, made by the kernel between real hosts."""

from tests.support.processes import wait_for


def wait_until_whole(site):
    for name in site.hosts:
        wait_for(lambda name=name: set(site.states(name).values()) == {"alive"})


def test_the_majority_goes_on_without_its_leader_and_the_partition_heals(site):
    site.json("config", "set", "note.a", "before")
    few = [*site.named("leader"), site.named("voter")[0]]
    many = [name for name in site.hosts if name not in few]
    site.network.partition([site.hosts[name] for name in few])

    site.json("config", "set", "note.a", "during")
    assert site.named("leader")[0] in many
    assert site.json("config", "get", "note.a") == {"note.a": "during"}
    for near, far in ((few, many), (many, few)):
        wait_for(lambda near=near, far=far: {site.states(near[0])[n] for n in far} == {"dead"})
    assert "leader" not in [node["role"] for node in site.nodes(few[0]).values()]
    assert f"{many[0]} cannot reach" in str(site.json("doctor", code=1))

    site.network.heal()
    wait_until_whole(site)
    committed = site.json("top", "--once")["committed"]
    site.json("node", "wait", *site.hosts)
    wait_for(lambda: all(site.json("node", "show", n)["committed"] >= committed for n in few))
    assert site.json("config", "get", "note.a") == {"note.a": "during"}


def test_a_leader_that_can_speak_but_not_hear_is_replaced(site):
    (deaf,) = site.named("leader")
    site.hosts[deaf].drop("iifname eth0")
    site.json("config", "set", "note.a", "heard")
    assert site.named("leader") != [deaf]
    site.network.heal()
    wait_until_whole(site)
    assert site.json("config", "get", "note.a") == {"note.a": "heard"}


def test_without_a_quorum_a_write_is_refused_and_names_the_missing(site):
    for name in ("n1", "n2", "n3"):
        site.hosts[name].drop("iifname eth0")
    error = site.json("config", "set", "note.a", "1", "--timeout", "4s", code=1)["error"]
    assert "no quorum" in error and all(name in error for name in ("n1", "n2", "n3"))
    site.network.heal()
    site.json("config", "set", "note.a", "2")
    assert site.json("config", "get", "note.a") == {"note.a": "2"}


def test_every_write_is_read_back_while_a_tenth_of_the_packets_are_lost(site):
    site.network.lose(10)
    for number in map(str, range(10)):
        site.json("config", "set", "note.a", number)
        assert site.json("config", "get", "note.a") == {"note.a": number}
    assert all(host.dropped_packets() for host in site.hosts.values())


def test_doctor_finds_a_port_that_a_firewall_closes(site):
    site.hosts["n2"].drop("tcp dport 7401")
    assert f"{site.hosts['n2'].ip}:7401, cannot be reached" in site.json("doctor", code=1)["error"]
