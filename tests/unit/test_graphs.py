"""From a user's declarations to a graph, and the graph in the log."""

import os
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.coordinator.entries import JobRetried, JobSubmitted, TaskPublished
from shoal.actors.coordinator.graphs.graph import TaskPhase
from shoal.actors.coordinator.messages.jobs import JobSpec
from shoal.actors.coordinator.table import JobTable
from shoal.actors.tasks import cache
from shoal.actors.tasks.formats import Step
from shoal.actors.tasks.messages import (
    FileRef,
    TaskEnd,
    TaskResult,
    TaskRun,
    TasksAdded,
    TasksEnded,
    TaskSpec,
)
from shoal.bus import pack, unpack
from shoal.bus.atomic_files import UnreadableFormat
from shoal.client import Cluster, ShoalError, Task
from shoal.client.tasks.dependencies import wire
from shoal.client.tasks.graph_file import read_graph
from shoal.client.tasks.steps import step_of
from tests.sim.cluster import blob_of
from tests.sim.tasks import specs_of, task

CLEAN = """name = "café"
[tasks.a]
command = ["{here}/go", "x{here}"]
writes = "out/café.txt"
time_limit = "10m"
env = { N = 4 }

[tasks.b]
function = "m:f"
reads = ["store://out/café.txt"]
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "g.toml").write_bytes(text.encode())
        return read_graph(path)

    return load


def needs(*tasks):
    return {item.task.name: sorted(other.task.name for other in item.needs) for item in wire(tasks)}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("writes", "Writes").replace("tasks", "TASKS").replace("10m", " 10 M"),
        CLEAN.replace('"10m"', "600"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, text, tmp_path):
    graph = load(text)
    assert graph == load(CLEAN)
    assert needs(*graph.tasks) == {"a": [], "b": ["a"]}
    step = step_of(graph.tasks[0], tmp_path, is_in_file=True)
    assert step.command == (bytes(tmp_path / "go"), b"x{here}")
    assert (step.time_limit_s, step.environment) == (600, ((b"N", b"4"),))


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("writes", "write", "unknown key tasks.a.write; did you mean writes?"),
        ("name", "title", "unknown key title"),
        ('["{here}/go", "x{here}"]', '"ls -l"', "task a: command is a list"),
        ('"x{here}"', "3", "task a: the words of command must be text"),
        ('function = "m:f"', "", "task b: it does nothing"),
        ("env =", 'shell = "x"\nenv =', "task a: it has command and shell"),
        ("10m", "soon", "tasks.a.time_limit: 'soon' is not a duration"),
        ("env =", "cores = 0\nenv =", "task a: cores must be"),
        ("env =", "args = [1]\nenv =", "task a: only a function takes args"),
        ('"out/café.txt"', '"../up"', "task a: '../up' cannot be a name in the store"),
        ("name =", "format = 2\nname =", "from a newer Shoal"),
        ("[tasks.b]", "[tasks.a]", "twice"),
        (CLEAN, "", "write a [tasks.NAME] table"),
    ],
)
def test_a_mistake_in_a_file_is_named(load, old, new, words):
    with pytest.raises(ShoalError, match=re.escape(words)) as refusal:
        load(CLEAN.replace(old, new, 1))
    assert "g.toml" in str(refusal.value)


def test_the_example_loads_also_with_its_suggestions(load):
    text = Cluster.config_example("two-models")
    for variant in (text, re.sub(r"(?m)^# (\w+ = )", r"\1", text)):
        assert needs(*load(variant).tasks)["compare"] == ["resnet18", "resnet50"]


def test_a_read_finds_its_writers_by_name_folder_glob_and_accent():
    writers = task("f", writes="f/"), task("p1", writes="p/1.a"), task("p2", writes="p/\xe9.b")
    for reads, found, parts in [
        ("f", ["f"], []),
        ("f/x/y", ["f"], ["f/x/y"]),
        (["f/x", "f/"], ["f"], []),
        ("f/*.jpg", ["f"], ["f/*.jpg"]),
        ("*/x.jpg", ["f"], ["*/x.jpg"]),
        ("**/*.a", ["f", "p1"], ["**/*.a"]),
        ("p/", ["p1", "p2"], []),
        ("p/*.a", ["p1"], []),
        ("p/e\u0301.b", ["p2"], []),
        (["p/3", "own/"], [], []),
    ]:
        reader = wire([task("r", reads=reads, writes="own/index"), *writers])
        (reader,) = (item for item in reader if item.task.name == "r")
        assert [need.task.name for need in reader.needs] == found
        assert reader.parts == [("f/", part) for part in parts]
        assert reader.inputs == ([] if found else reads)


@pytest.mark.parametrize(
    "tasks, words",
    [
        (
            [
                task("z", reads="x"),
                task("a", reads="y", writes="x"),
                task("b", after="a", writes="y"),
            ],
            "cycle: a reads y from b; b is after a",
        ),
        ([task("a", reads="x", writes="x")], "cycle: a reads x from a"),
        ([task("a", writes="x"), task("b", writes="x")], "tasks a and b both write x"),
        ([task("a", writes="x/y/z"), task("b", writes="x/")], "a writes x/y/z, which overlaps x/"),
        ([task("a", writes="x"), task("b", reads="x/y")], "a writes x as a file"),
        ([task("a"), task("a")], "two tasks are named a"),
        ([task("first"), task("b", after="frist")], "b is after frist.*did you mean first"),
        ([], "from 1 to 100,000 tasks"),
    ],
)
def test_a_graph_that_cannot_run_is_refused_with_its_tasks_named(tasks, words):
    with pytest.raises(ShoalError, match=words):
        wire(tasks)


def test_a_long_chain_is_ordered_and_a_long_cycle_is_shown_in_part():
    chain = [Task(f"t{n}", shell=":", after=f"t{n + 1}") for n in range(3000)]
    assert wire([*chain, Task("t3000", shell=":")])[0].task.name == "t3000"
    with pytest.raises(ShoalError, match=r"t0 is after t1; .* and 2,989 more$"):
        wire([*chain, Task("t3000", shell=":", after="t0")])


def table_with(specs):
    table = JobTable()
    table.apply(JobSubmitted(JobSpec("g", "graph", b"", (), is_open=True, policy="auto")))
    table.apply(TasksAdded("g", 0, specs, is_last=True))
    return table


@st.composite
def graphs(draw):
    tasks = []
    for number in range(draw(st.integers(1, 7))):
        earlier = draw(st.lists(st.sampled_from(tasks), max_size=3)) if tasks else []
        reads, after = (
            [n for item in earlier for n in item.writes],
            [item.name for item in earlier[:1]],
        )
        writes, retries = [f"f{number}"] * draw(st.booleans()), draw(st.integers(0, 1))
        tasks.append(task(str(number), reads=reads, after=after, writes=writes, retries=retries))
    return tasks


events = st.tuples(st.sampled_from("sssspppffr"), st.integers(0, 6), st.integers(0, 2))


@given(graphs(), st.lists(events, min_size=10, max_size=60))
def test_ends_in_any_order_commit_once_fail_only_dependents_and_survive_a_snapshot(tasks, history):
    table, needed, winners = table_with(specs_of(tasks)), needs(*tasks), {}
    graph = table.jobs["g"]
    for number, (what, index, tries) in enumerate(history):
        index %= len(tasks)
        outputs = (FileRef(blob_of(b"%d" % number), 1),) * len(tasks[index].writes)
        ending = TaskResult("no") if what == "f" else TaskResult(outputs=outputs)
        entry = {
            "p": TaskPublished("g", index, tries),
            "r": JobRetried("g", graph.attempt + 1),
        }.get(what, TasksEnded((TaskEnd(TaskRun("g", index, tries, number), "n1", ending),)))
        table.apply(entry)
        table.apply(entry)

        phases = {task.spec.name: task.phase for task in graph.tasks}
        for item in graph.tasks:
            before = {phases[name] for name in needed[item.spec.name]}
            assert (item.phase is TaskPhase.SKIPPED) == bool(
                before & {TaskPhase.FAILED, TaskPhase.SKIPPED}
            )
            assert (item.phase in (TaskPhase.PENDING, TaskPhase.SKIPPED)) == bool(
                before - {TaskPhase.DONE}
            )
            if item.phase in (TaskPhase.SEALED, TaskPhase.DONE) or item in winners:
                assert winners.setdefault(item, item.end) == item.end
        failed = sum(phase >= TaskPhase.FAILED for phase in phases.values())
        assert (graph.failed, graph.done) == (
            failed,
            failed + [*phases.values()].count(TaskPhase.DONE),
        )

    restored = JobTable()
    for entry in (saved := [pack(entry) for entry in table.save()]):
        restored.apply(unpack(entry))
    twin = restored.jobs["g"]
    assert [pack(entry) for entry in restored.save()] == saved
    assert (twin.state, twin.done, twin.sealed.keys()) == (
        graph.state,
        graph.done,
        graph.sealed.keys(),
    )
    assert [(t.phase, t.blockers) for t in twin.tasks] == [
        (t.phase, t.blockers) for t in graph.tasks
    ]


@pytest.mark.parametrize("needs", [{"reads": (0,)}, {"reads": (-1,)}, {"after": (0,)}])
def test_the_log_passes_over_tasks_that_need_what_is_not_there(needs):
    assert table_with((TaskSpec("t", b"", **needs),)).jobs["g"].total == 0


def test_a_record_from_a_newer_release_is_refused():
    with pytest.raises(UnreadableFormat, match="from a newer Shoal"):
        Step.decode(Step(format=2).encode())


def test_the_cache_keeps_its_limit_when_each_runner_sees_one_small_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 20)
    monkeypatch.setattr(cache, "MIN_AGE_S", -1)
    for number in range(5):
        (path := tmp_path / "output").write_bytes(content := b"%10d" % number)
        cache.TaskFileCache(tmp_path / "c").take_in([(path, blob_of(content))])
    assert len(list((tmp_path / "c").iterdir())) == 2


def test_the_cache_drops_what_was_used_longest_ago_but_nothing_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 20)
    blobs, files = (
        [blob_of(b"%10d" % n) for n in range(4)],
        cache.TaskFileCache(folder := tmp_path / "c"),
    )
    for number, blob in enumerate(blobs):
        (path := tmp_path / "output").write_bytes(b"%10d" % number)
        files.take_in([(path, blob)])
    files.sweep()
    assert len(list(folder.iterdir())) == 4
    for number, blob in enumerate(blobs):
        os.utime(folder / blob.digest.hex(), (0, time.time() - 1000 + number))
    assert files.copy_out([(tmp_path / "a", blobs[0])])
    files.sweep()
    assert [files.copy_out([(tmp_path / "a", blob)]) for blob in blobs] == [
        True,
        False,
        False,
        True,
    ]
