"""A task as a user declares it, checked as far as it can be by itself."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

from shoal.actors.deployment.config import MAX_WORKERS
from shoal.actors.tasks.formats import stream_names
from shoal.actors.tasks.messages import MAX_NEEDS, MAX_TASK_NODES, MAX_WRITES
from shoal.client.errors import UsageError
from shoal.client.options import Model, PathLike
from shoal.client.store.select import SCHEME, checked_name

MAX_NAME_CHARS = 200
MAX_RETRIES = 1000
MAX_SECONDS = 1e8

# One name, or several.
Names = str | Iterable[str]


@dataclass(frozen=True)
class Task:
    """One task of a graph. One of `command`, `shell`, `function` and `model` says what it does.

    `reads` and `writes` are names in the store; one that ends in / is a folder. A task runs after
    those that write what it reads, and after those that `after` names.
    """

    name: str
    _: KW_ONLY
    # A program and its arguments, which no shell sees.
    command: Sequence[PathLike] | None = None
    # A line for `sh -c`.
    shell: str | None = None
    # A function at the top level of a module that the nodes can import, or its "module:name".
    function: Callable[..., Any] | str | None = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # An inference job on what it reads, whose rows it writes. `options` are those of `Options`.
    model: Model | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    reads: Names = ()
    writes: Names = ()
    after: Names = ()
    cores: int = 1
    env: Mapping[str, str] = field(default_factory=dict)
    # The folder on the node to run in. By default it runs in a scratch folder, with what it reads.
    folder: PathLike | None = None
    time_limit_s: float | None = None
    retries: int = 0
    # How long it is expected to take, which helps the `auto` policy.
    estimate_s: float | None = None
    # It runs once on each of this many nodes, all at the same time, with `cores` on each.
    nodes: int = 1
    # Names in the store for all that it prints. They count as `writes`, and may be the same.
    stdout: str | None = None
    stderr: str | None = None

    @property
    def all_writes(self) -> tuple[str, ...]:
        """`writes`, and then the names of each rank's stdout and stderr."""
        by_rank = (stream_names(self.stdout, self.stderr, rank) for rank in range(self.nodes))
        return *self.writes, *(name for names in by_rank for name in names)

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_CHARS):
            raise UsageError(
                f"{repr(name)[:80]} cannot name a task: "
                f"use 1 to {MAX_NAME_CHARS} printable characters"
            )
        try:
            self._check_step()
            self._check_numbers()
            self._tidy_names()
            self._tidy_streams()
        except UsageError as error:
            raise UsageError(f"task {name}: {error}") from None

    def _check_step(self) -> None:
        steps = "command", "shell", "function", "model"
        given = [key for key in steps if getattr(self, key) is not None]
        if len(given) != 1:
            has = f"it has {' and '.join(given)}" if given else "it does nothing"
            raise UsageError(f"{has}; give one of command, shell, function and model")
        if self.command is not None:
            is_list = isinstance(self.command, list | tuple)
            _require(is_list, 'command is a list, such as ["ls", "-l"]; or use shell for a line')
            _require(all(map(_is_text, self.command)), "the words of command must be text")
        first = self.command[0] if self.command else getattr(self, given[0])
        _require(bool(first), f"{given[0]} is empty")
        _require(self.shell is None or _is_text(self.shell), "shell must be text")
        _require(
            self.function is not None or not (self.args or self.kwargs),
            "only a function takes args",
        )
        _require(isinstance(self.args, list | tuple), "args must be a list")
        _require(self.model is not None or not self.options, "only a model takes options")
        _require(self.model is None or self.nodes == 1, "a model uses all nodes; leave out nodes")
        _require(self.folder is None or _is_text(self.folder), "folder must be a path")
        _require(isinstance(self.env, Mapping), "env must map names to texts")
        for key, value in self.env.items():
            is_name = _is_text(key) and key and "=" not in key
            _require(bool(is_name) and _is_text(value), f"env.{key} must be a name with a text")

    def _check_numbers(self) -> None:
        for key, low, high in (
            ("cores", 1, MAX_WORKERS),
            ("nodes", 1, MAX_TASK_NODES),
            ("retries", 0, MAX_RETRIES),
        ):
            value = getattr(self, key)
            fits = isinstance(value, Integral) and low <= int(value) <= high
            _require(fits, f"{key} must be a whole number from {low} to {high:,}")
        for key, what in (("time_limit_s", "the time limit"), ("estimate_s", "the estimate")):
            value = getattr(self, key)
            fits = value is None or (isinstance(value, Real) and 0 < float(value) <= MAX_SECONDS)
            _require(fits, f"{what} must be above 0, and under 3 years")

    def _tidy_names(self) -> None:
        for key, most in (("reads", MAX_NEEDS), ("writes", MAX_WRITES), ("after", MAX_NEEDS)):
            names = getattr(self, key) or ()
            names = (
                [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
            )
            _require(len(names) <= most, f"{key} has over {most:,} names; a folder counts as one")
            _require(all(isinstance(name, str) for name in names), f"{key} must be names, as str")
            if key != "after":
                names = [checked_name(name, may_be_folder=True) for name in names]
            object.__setattr__(self, key, tuple(dict.fromkeys(names)))

    def _tidy_streams(self) -> None:
        for key in ("stdout", "stderr"):
            if (name := getattr(self, key)) is not None:
                _require(isinstance(name, str), f"{key} must be a name in the store")
                object.__setattr__(self, key, checked_name(name, may_be_folder=False))
        names = self.all_writes
        _require(len(set(names)) == len(names), "stdout or stderr has a name that it writes too")
        _require(
            len(names) <= MAX_WRITES, f"with stdout and stderr it has over {MAX_WRITES} writes"
        )


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise UsageError(problem)


def task_path(row_path: str) -> str:
    """Return the path at which a task finds the stored file that a row is about.

    A row names its input as store://NAME, and a task that reads that file has it as NAME.
    """
    return row_path.removeprefix(SCHEME)
