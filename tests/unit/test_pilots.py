"""Scaling, the table of pilots, and back ends, with small scripts for PBS's and LSF's commands."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shoal.actors.coordinator.messages import Need
from shoal.actors.durable import UnreadableFormat
from shoal.actors.pilots import tending
from shoal.actors.pilots.dockets import Docket, Dockets
from shoal.actors.pilots.messages import (
    Allocation,
    Charge,
    Pilot,
    PilotSpec,
    ShiftReport,
    Sighting,
    Usage,
)
from shoal.actors.pilots.scaling import Room, shortfall
from shoal.actors.pilots.table import PilotAdded, PilotChanged, PilotRemoved, PilotTable
from shoal.actors.pilots.watch import USELESS, Watch
from shoal.bus import pack, unpack
from shoal.client import Cluster, UsageError
from tests.sim.machines import endpoints_of

ODD = "a b'c\"$(touch hacked)`touch hacked`é"


def pilot(number=1, live=0, **spec):
    spec = PilotSpec("slurm", **{"cores": 4, "limit": 3, "follows_backlog": True} | spec)
    allocations = tuple(Allocation(f"a{n}", f"tag{n}", "n1") for n in range(live))
    return Pilot(f"p{number}", number, spec, allocations=allocations)


@pytest.mark.parametrize(
    "needs, rooms, pilots, wanted",
    [
        ([], [], [pilot()], {}),
        ([], [], [pilot(live=1, follows_backlog=False)], {"p1": 2}),
        ([Need(1, 0, 5)], [], [pilot()], {"p1": 2}),
        ([Need(1, 0, 5)], [Room(2), Room(4)], [pilot()], {}),
        ([Need(1, 0, 13)], [], [pilot(), pilot(2)], {"p1": 3, "p2": 1}),
        ([Need(1, 0, 12)], [], [pilot(), pilot(2, follows_backlog=False)], {"p2": 3}),
        ([Need(8, 0, 1)], [Room(4)] * 9, [pilot(), pilot(2, cores=8)], {"p2": 1}),
        ([Need(1, 4000, 1)], [Room(4, 100)], [pilot(), pilot(2, walltime_s=7200)], {"p2": 1}),
        ([Need(1, 0, 500)], [], [pilot(cores=None)], {"p1": 1}),
        ([Need(1, 0, 9)], [], [pilot(nodes=2)], {"p1": 2}),
    ],
)
def test_the_backlog_goes_to_the_earliest_pilots_that_can_take_it(needs, rooms, pilots, wanted):
    assert shortfall(needs, rooms, pilots) == wanted


@given(st.integers(0, 60), st.lists(st.tuples(st.integers(1, 8), st.integers(1, 4)), max_size=4))
def test_pilots_ask_for_enough_within_their_limits_and_for_no_allocation_too_many(count, sizes):
    pilots = [pilot(at, cores=cores, limit=limit) for at, (cores, limit) in enumerate(sizes)]
    wanted = shortfall([Need(1, 0, count)], [], pilots)
    cores = [it.cores for it in pilots for _ in range(wanted[it.id])]
    assert all(wanted[it.id] <= it.spec.limit for it in pilots)
    assert sum(cores) >= min(count, sum(cores * limit for cores, limit in sizes))
    assert not cores or sum(cores[:-1]) < count


def test_entries_that_come_twice_or_late_change_nothing_and_a_snapshot_keeps_all():
    table, added = PilotTable(), PilotAdded(7, PilotSpec("local"))
    table.apply(added)
    first, second = (replace(table.pilots["p1"], version=n, made=n) for n in (1, 2))
    for entry in [added, *map(PilotChanged, [first, second, first]), PilotAdded(8, added.spec)]:
        table.apply(entry)
    assert table.pilots["p1"] == second
    table.apply(PilotRemoved("p2"))
    restored = PilotTable()
    for entry in [*table.save(), PilotAdded(8, added.spec), PilotAdded(9, added.spec)]:
        restored.apply(unpack(pack(entry)))
    assert list(restored.pilots) == ["p1", "p3"] and restored.pilots["p1"] == second


def report(tag="tag0", **usage):
    return ShiftReport(tag, "node", 4, Usage(**usage), age_s=1, shift_s=400, left_s=1000)


def test_failures_back_off_and_pause_but_those_of_one_try_count_once():
    watch, it, now, waits = Watch(0), pilot(live=4), 10, []
    for tags in (["tag0", "tag1"], ["tag2"], ["tag3"]):
        assert watch.may_ask(it, now)
        for tag in tags:
            watch.sight(Sighting(tag, "ended", detail="no such module"), now)
        it = watch.revised(it, now, 0)
        waits.append(watch.retries_in_s(it, now))
        now += waits[-1]
    assert (waits, it.is_paused, it.error) == ([4, 16, 0], True, "no such module")
    assert not watch.may_ask(it, now + 10_000)


@pytest.mark.parametrize(
    "usage, has_demand, outcome",
    [
        ({"idle_s": 301.0}, True, "it was idle"),
        ({"idle_s": 301.0, "is_holding": True}, False, ""),
        ({"idle_s": 299.0}, False, ""),
        ({}, False, "it was idle"),
        ({}, True, USELESS),
    ],
)
def test_an_idle_allocation_drains_and_one_that_can_do_nothing_is_a_failure(
    usage, has_demand, outcome
):
    watch = Watch(-1000)
    watch.note_demand(has_demand, 0)
    watch.hear(report(**usage), 0)
    (allocation,) = (it := watch.revised(pilot(live=1), 0, 0)).allocations
    assert (allocation.wish, allocation.outcome) == ("drain" if outcome else "stay", outcome)
    watch.sight(Sighting("tag0", "ended"), 1)
    assert watch.revised(it, 1, 0).failures == (outcome == USELESS)


def test_nodes_that_die_after_joining_pause_a_pilot_until_one_finishes_something():
    watch, it = Watch(0), pilot(live=4, follows_backlog=False)
    for number in range(4):
        watch.sight(Sighting(f"tag{number}", "queued"), 0)
    for number in range(3):
        watch.hear(report(f"tag{number}"), now := 100 * number + 10)
        it = watch.revised(it, now, 0)
        watch.sight(Sighting(f"tag{number}", "ended"), now)
        it = watch.revised(it, now, 0)
    assert it.is_paused
    watch.hear(report("tag3", idle_s=0.0), now)
    assert not watch.revised(it, now, 0).failures


def test_a_host_that_is_down_pauses_no_pilot_that_has_others():
    watch, it = Watch(0), pilot(hosts=("good", "bad"))
    for number, host in enumerate(["bad"] * 5 + ["good"]):
        assert not it.is_paused
        it = replace(it, allocations=(Allocation("a", f"tag{number}", "n1", host),))
        watch.sight(Sighting(f"tag{number}", "ended"), now := 1000 * number + 10)
        it = watch.revised(it, now, 0)
    assert it.is_paused


def test_an_allocation_outlasts_a_scheduler_that_is_down_but_not_an_agent_that_never_had_it():
    watch, it = Watch(0), replace(pilot(live=2, follows_backlog=False), wish="quit")
    it = watch.revised(it, 0, 0)
    watch.sight(Sighting("tag0", "queued", "5", problem="Unable to contact"), 1000)
    assert [a.phase for a in watch.revised(it, 1000, 0).allocations] == ["queued", "ended"]


@pytest.mark.parametrize(
    "backend, options, words",
    [
        ("sge", {}, "no back end 'sge'"),
        ("slurm", {"count": 1, "max": 1}, "exclude each other"),
        ("slurm", {"max": 10**9}, "--max must be"),
        ("slurm", {"walltime_s": 0}, "--walltime must be"),
        ("slurm", {"partition": "a\n#SBATCH -x"}, "--partition may have"),
        ("slurm", {"account": "$(id)"}, "--account may have"),
        ("slurm", {"args": ["-M", "other"]}, "another Slurm cluster"),
        ("slurm", {"hosts": "a"}, "slurm takes no --host"),
        ("slurm", {"setup": "x" * 40_000}, "up to 32 KiB"),
        ("local", {"partition": "a"}, "local takes no --partition"),
        ("ssh", {}, "name each machine"),
        ("ssh", {"hosts": "-oProxyCommand=x"}, "is not .USER@.HOST"),
        ("ssh", {"hosts": "a, b", "count": 3}, "only 2"),
    ],
)
def test_a_pilot_that_makes_no_sense_is_refused_without_a_cluster(
    backend, options, words, tmp_path
):
    with pytest.raises(UsageError, match=words):
        Cluster(tmp_path).pilots.add(backend, **options)


@pytest.mark.parametrize("backend", ["slurm", "pbs", "lsf", "flux", "local"])
def test_a_dry_run_is_valid_shell_with_the_set_up_lines_and_needs_nothing(backend, tmp_path):
    options = {"folder": tmp_path / ODD, "setup": "module load a\r\nmodule load b\r\n", "cores": 2}
    script = Cluster(tmp_path / "none").pilots.script(f" {backend.upper()}", **options)
    assert "\nmodule load a\nmodule load b\n" in script and not list(tmp_path.iterdir())
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


# Each keeps the job's script and arguments, and answers from the file `state`.
COMMANDS = {
    "qsub": 'echo "$@" >> "$D/submits"; cat > "$D/script"; echo 7.server',
    "qstat": """echo '{"Jobs": {"7.server": {"job_state": "'$(cat "$D/state")'"}}}'""",
    "qdel": 'echo F > "$D/state"',
    "bsub": 'echo "$@" >> "$D/submits"; cat > "$D/script"; echo "Job <7> is submitted."',
    "bjobs": """echo '{"RECORDS": [{"JOBID": "7", "STAT": "'$(cat "$D/state")'",
        "EXIT_REASON": "", "KILL_REASON": "", "SUSPEND_REASON": ""}]}'""",
    "bkill": 'echo EXIT > "$D/state"',
}


class Desk:
    """A node's dockets, and a scheduler of scripts."""

    def __init__(self, folder, backend):
        self.folder, self.dockets = folder, Dockets(folder / "pilots")
        (key := folder / "key").write_text("the-secret")
        self.key = key
        (python := folder / f"python {ODD}").write_text('#!/bin/sh\necho "started in $4"')
        python.chmod(0o755)
        options = {"folder": str(folder / ODD), "python": str(python), "partition": "long"}
        self.spec = PilotSpec(backend, cores=3, arguments=("-extra", "one two"), **options)
        self.allocation = Allocation("p1-1", "shoal-p1-1-0", "n1")
        (folder / "state").write_text({"pbs": "Q", "lsf": "PEND"}[backend])

    def tend(self, **changes):
        """As a new process would."""
        charge = Charge("p1", self.spec, (replace(self.allocation, **changes),))
        return tending.Tender(self.dockets, self.key).tend(charge, {"n1": endpoints_of("n1")})[0]

    def command(self, name, lines):
        (path := self.folder / name).write_text(f"#!/bin/sh\n{lines}\n")
        path.chmod(0o755)

    @property
    def submits(self):
        return (self.folder / "submits").read_text().splitlines()


@pytest.fixture(params=["pbs", "lsf"])
def desk(request, tmp_path, monkeypatch):
    desk = Desk(tmp_path, request.param)
    for name, lines in COMMANDS.items():
        desk.command(name, lines)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("D", str(tmp_path))
    return desk


def test_an_allocation_is_submitted_once_runs_in_an_odd_folder_and_is_cancelled(desk, tmp_path):
    assert [desk.tend().phase for _ in range(2)] == ["queued"] * 2
    ((submit,), folder) = desk.submits, Path(desk.spec.folder, "shoal-p1-1-0")
    script = (tmp_path / "script").read_text()
    assert "-extra one two" in submit and "long" in script
    assert "the-secret" not in submit + script + (folder / "start.sh").read_text()
    assert (folder / "cluster.key").stat().st_mode & 0o777 == 0o600
    place = dict.fromkeys(["PBS_O_WORKDIR", "LS_SUBCWD"], str(folder))
    subprocess.run(
        ["bash", "script"],
        cwd=tmp_path,
        env=os.environ | place | {"PBS_JOBID": "7", "LSB_JOBID": "7"},
        check=True,
    )

    desk.tend(wish="quit")
    assert not (folder / "cluster.key").exists()
    ended = desk.tend(wish="quit")
    assert (ended.phase, ended.was_cancelled, folder.exists()) == ("ended", True, False)
    assert desk.dockets.kept_log(ended.tag) == f"started in {folder}\n"
    assert desk.tend().phase == "ended" and len(desk.submits) == 1
    assert not list(tmp_path.rglob("hacked"))


def test_a_rejection_has_the_schedulers_words_and_its_silence_ends_nothing(desk):
    desk.tend()
    for name in ("qstat", "bjobs", "qsub", "bsub"):
        desk.command(name, "echo cannot connect to server >&2; exit 1")
    seen = desk.tend()
    assert (seen.phase, seen.problem) == ("queued", "cannot connect to server")
    assert tending.cancel_all(desk.dockets.folder, 0)[1][0][1] == "cannot connect to server"
    desk.dockets = Dockets(desk.folder / "others")
    seen = desk.tend(tag="other")
    assert (seen.phase, seen.detail, seen.was_cancelled) == (
        "ended",
        "cannot connect to server",
        False,
    )


def test_a_submit_that_a_crash_cut_short_is_never_repeated_nor_is_one_on_a_lost_disk(desk):
    desk.dockets.save(Docket("shoal-p1-1-0", "p1", desk.spec, "", str(desk.folder / "run"), 0.0))
    assert desk.tend().detail == "it was cancelled"
    desk.dockets = Dockets(desk.folder / "new disk")
    native_id = "7.server" if desk.spec.backend == "pbs" else "7"
    assert desk.tend(phase="queued", native_id=native_id).phase == "queued"
    assert not (desk.folder / "submits").exists()
    assert tending.cancel_all(desk.dockets.folder, 10) == (1, [])


def test_a_docket_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open/tag.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UnreadableFormat, match="newer Shoal"):
        Dockets(tmp_path).open_ones()
