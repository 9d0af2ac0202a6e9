"""Infers the dependencies between tasks from the files that they read and write."""

import difflib
import glob
import heapq
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

from shoal.actors.replication.api.globs import GlobPattern
from shoal.actors.tasks.messages import MAX_NEEDS, MAX_TASKS
from shoal.client.errors import ShoalError

from .task import Task

# Of all of a graph's tasks together.
MAX_LINKS = 1_000_000
SHOWN_TASKS = 12


@dataclass(eq=False)
class ResolvedTask:
    task: Task
    # Its place as it was declared; and later, in the graph's order.
    index: int
    # The outputs that it reads: each is the writing task, and an index into that task's writes.
    outputs: dict[tuple["ResolvedTask", int], None] = field(default_factory=dict)
    # What it reads from the store; and what it reads of a folder that another task writes.
    inputs: list[str] = field(default_factory=list)
    parts: list[tuple[str, str]] = field(default_factory=list)
    after: list["ResolvedTask"] = field(default_factory=list)

    @property
    def needs(self) -> dict["ResolvedTask", None]:
        return dict.fromkeys([*(writer for writer, _ in self.outputs), *self.after])


# A task, and a place among its writes.
Output = tuple[ResolvedTask, int]


def wire(tasks: Sequence[Task]) -> list[ResolvedTask]:
    """Resolve each task's dependencies, and sort the tasks so that each follows those it needs."""
    if not 0 < len(tasks) <= MAX_TASKS:
        raise ShoalError(f"a graph has from 1 to {MAX_TASKS:,} tasks")
    named: dict[str, ResolvedTask] = {}
    for index, task in enumerate(tasks):
        if named.setdefault(normalize("NFC", task.name), ResolvedTask(task, index)).index != index:
            raise ShoalError(f"two tasks are named {task.name}")
    writers, links = Writers(list(named.values())), 0
    for wired in named.values():
        wired.after = [_named(name, wired.task, named) for name in wired.task.after]
        writers.connect(wired)
        own = len(wired.outputs) + len(wired.inputs) + len(wired.after)
        links += own
        if own > MAX_NEEDS or links > MAX_LINKS:
            raise ShoalError(
                f"task {wired.task.name} needs too much: the limit is {MAX_NEEDS:,} files and "
                f"tasks for one, and {MAX_LINKS:,} for a graph. A folder that one task writes "
                "counts as one."
            )
    return _in_order(list(named.values()))


class Writers:
    def __init__(self, tasks: Sequence[ResolvedTask]) -> None:
        self._by_key: dict[str, Output] = {}
        for wired in tasks:
            for place, name in enumerate(wired.task.all_writes):
                other = self._by_key.setdefault(_key(name), (wired, place))
                if other != (wired, place):
                    raise _clash(other, (wired, place))
        for key, output in self._by_key.items():
            if outer := self._around(key):
                raise _clash(outer, output)
        self._keys = sorted(self._by_key)
        self._matches: dict[str, dict[Output, bool]] = {}

    def connect(self, wired: ResolvedTask) -> None:
        whole, parts = set[Output](), list[tuple[Output, str]]()
        for name in wired.task.reads:
            found = self._covered(name, wired)
            wired.outputs |= dict.fromkeys(found)
            if not found:
                wired.inputs.append(name)
            whole.update(output for output, is_whole in found.items() if is_whole)
            parts += ((output, name) for output, is_whole in found.items() if not is_whole)
        wired.parts = [(_name(folder), name) for folder, name in parts if folder not in whole]

    def _covered(self, name: str, reader: ResolvedTask) -> dict[Output, bool]:
        """The outputs that a read takes, each with whether it takes all of it."""
        key = _key(name)
        if key in self._by_key:
            return {self._by_key[key]: True}
        if not (outer := self._around(key)):
            if key not in self._matches:
                self._matches[key] = self._matching(key)
            return {
                match: whole
                for match, whole in self._matches[key].items()
                if match[0] is not reader
            }
        if not _name(outer).endswith("/"):
            raise ShoalError(
                f"task {reader.task.name} reads {name}, but task {outer[0].task.name} "
                f"writes {_name(outer)} as a file; a folder's name ends in /"
            )
        return {outer: False}

    def _around(self, key: str) -> Output | None:
        while key := key.rpartition("/")[0]:
            if key in self._by_key:
                return self._by_key[key]
        return None

    def _matching(self, key: str) -> dict[Output, bool]:
        """The outputs in the folder called `key`, or else those that `key` may match as a glob."""
        inside = self._beginning_with(f"{key}/")
        if inside or not glob.has_magic(key):
            return {self._by_key[each]: True for each in inside}
        pattern, found = GlobPattern(key.split("/"), sees_hidden=True), {}
        for item in self._beginning_with(re.split(r"[*?[]", key)[0]):
            is_whole, output = pattern.matches(item), self._by_key[item]
            if is_whole or (_name(output).endswith("/") and pattern.reaches_into(item)):
                found[output] = is_whole
        return found

    def _beginning_with(self, prefix: str) -> list[str]:
        keys = self._keys
        return keys[bisect_left(keys, prefix) : bisect_left(keys, prefix + "\U0010ffff")]


def _key(name: str) -> str:
    return normalize("NFC", name).removesuffix("/")


def _name(output: Output) -> str:
    return output[0].task.all_writes[output[1]]


def _clash(first: Output, second: Output) -> ShoalError:
    one, other = first[0].task.name, second[0].task.name
    if _name(first) == _name(second):
        return ShoalError(f"tasks {one} and {other} both write {_name(first)}")
    return ShoalError(
        f"task {other} writes {_name(second)}, which overlaps {_name(first)} of task {one}"
    )


def _named(name: str, asker: Task, named: dict[str, ResolvedTask]) -> ResolvedTask:
    if found := named.get(normalize("NFC", name)):
        return found
    close = difflib.get_close_matches(name[:100], list(named)[:1000], 1)
    hint = f"; did you mean {close[0]}?" if close else ""
    raise ShoalError(f"task {asker.name} is after {name[:100]}, and there is no such task{hint}")


def _in_order(tasks: list[ResolvedTask]) -> list[ResolvedTask]:
    blockers, dependents = {}, {wired: list[ResolvedTask]() for wired in tasks}
    for wired in tasks:
        needs = wired.needs
        blockers[wired] = len(needs)
        for needed in needs:
            dependents[needed].append(wired)
    ready, ordered = [wired.index for wired in tasks if not blockers[wired]], list[ResolvedTask]()
    while ready:
        wired = tasks[heapq.heappop(ready)]
        ordered.append(wired)
        for dependent in dependents[wired]:
            blockers[dependent] -= 1
            if not blockers[dependent]:
                heapq.heappush(ready, dependent.index)
    if len(ordered) < len(tasks):
        raise _cycle({wired: None for wired in tasks if blockers[wired]})
    for index, wired in enumerate(ordered):
        wired.index = index
    return ordered


def _cycle(stuck: dict[ResolvedTask, None]) -> ShoalError:
    path, wired = dict[ResolvedTask, int](), next(iter(stuck))
    while wired not in path:
        path[wired] = len(path)
        wired = next(needed for needed in wired.needs if needed in stuck)
    ring = list(path)[path[wired] :]
    steps = [_link(one, other) for one, other in zip(ring, [*ring[1:], wired], strict=True)]
    more = f"; and {len(steps) - SHOWN_TASKS:,} more" if len(steps) > SHOWN_TASKS else ""
    return ShoalError(f"the tasks form a cycle: {'; '.join(steps[:SHOWN_TASKS])}{more}")


def _link(wired: ResolvedTask, needed: ResolvedTask) -> str:
    output = next((output for output in wired.outputs if output[0] is needed), None)
    how = f"reads {_name(output)} from" if output else "is after"
    return f"{wired.task.name} {how} {needed.task.name}"
