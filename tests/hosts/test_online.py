"""A gateway whose workers are on other hosts, behind firewalls."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.hosts.network import network_of
from tests.hosts.test_jobs import User, nodes_on
from tests.support.processes import SHOAL, wait_for


def test_the_ports_that_doctor_lists_are_enough_and_a_host_may_vanish(
    tiny, swatches, expected, tmp_path
):
    def ask(_):
        url = "http://127.0.0.1:8080/predictions/tiny"
        how = "-sS", "--fail-with-body", "-w", r"\n%header{x-worker}", "-T", swatches / "0000.png"
        scores, worker = network.desk.run("curl", "--noproxy", "*", *how, url).splitlines()
        assert next(iter(json.loads(scores))) == expected[0].label
        return worker.partition(".")[0]

    with network_of(tmp_path, [22] * 3) as network:
        user = User(network.desk, tmp_path / "cluster")
        user("init", *(host.ip for host in network.hosts))
        config = user.folder / "cluster.toml"
        config.write_text(f"worker_port = 7410\n{config.read_text()}")
        with nodes_on(network, user) as hosts:
            ports = user("doctor")["ports"]
            for host in hosts.values():
                host.drop("tcp flags == syn tcp dport 7410")
            command = [*network.desk.inside, SHOAL, "serve", tiny, "--cluster", user.folder]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            with subprocess.Popen([*command, "--timeout", "5s"], **pipes) as gateway:
                try:
                    assert any("out of reach" in line for line in gateway.stdout)
                    for host in hosts.values():
                        allowed = ", ".join(map(str, ports[host.ip]))
                        host.drop(f"iifname eth0 tcp flags == syn tcp dport != {{ {allowed} }}")
                    assert any("Serving tiny" in line for line in gateway.stdout)
                    with ThreadPoolExecutor(8) as pool:
                        wait_for(lambda: len({*pool.map(ask, range(40))}) > 1)
                        hosts[lost := ask(0)].drop("iifname eth0")
                        assert lost not in {*pool.map(ask, range(40))}
                finally:
                    gateway.kill()
