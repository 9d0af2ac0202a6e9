"""How `run_cluster.sh` reads its hosts file. A stand-in for ssh says what it was asked to reach."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "run_cluster.sh"
CLEAN = "# the lab\none.example.org\nme@192.0.2.2:2222 # café\n"
FAKE_SSH = """#!/bin/sh
while [ "$1" != -- ]; do [ "$1" != -p ] || port=$2; shift; done
echo "$2 on port ${port:-default}"
"""


@pytest.fixture
def stop(tmp_path):
    (ssh := tmp_path / "ssh").write_text(FAKE_SSH)
    ssh.chmod(0o700)

    def stop(text, encoding="utf-8"):
        (file := tmp_path / "my hosts").write_bytes(text.encode(encoding))
        env = os.environ | {"SHOAL_SSH": str(ssh)}
        return subprocess.run([SCRIPT, "stop", file], capture_output=True, text=True, env=env)

    return stop


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        "\ufeff" + CLEAN.partition("\n")[2],
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n\xa0 "),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(stop, text):
    assert stop(text).stdout.splitlines() == [
        "one.example.org: one.example.org on port default",
        "me@192.0.2.2:2222: me@192.0.2.2 on port 2222",
    ]


@pytest.mark.parametrize(
    "text, said",
    [
        ("a\nb c", "line 2 of"),
        ("-oProxyCommand=x", "line 1 of"),
        ("$(id)", "is not [user@]host[:port]: $(id)"),
        ("a:65536", "line 1 of"),
        ("a\n\nme@A:22", "repeats the host of line 1"),
        ("# nothing", "lists no host"),
        pytest.param("\n".join(f"h{n}" for n in range(2001)), "over 2000 hosts", id="many"),
    ],
)
def test_a_mistake_is_named_and_no_host_is_called(stop, text, said):
    done = stop(text)
    assert (done.returncode, done.stdout) == (1, "") and said in done.stderr


def test_another_encoding_is_named(stop):
    assert "save it as UTF-8" in stop(CLEAN, "utf-16").stderr
