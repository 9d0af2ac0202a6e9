"""Reading a graph's TOML file. An error names the file, the task and the key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from shoal.actors.deployment.config import convert_table, known_keys, parse_toml, read_text
from shoal.bus import Record
from shoal.client.durations import parse_duration
from shoal.client.errors import ShoalError, public_errors

from .task import Task

FORMAT = 1
MAX_BYTES = 16 << 20


class TaskEntry(Record, frozen=True):
    # `Task` checks this one, with advice.
    command: Any = None
    shell: str | None = None
    function: str | None = None
    args: list[Any] = msgspec.field(default_factory=list)
    kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    model: str | None = None
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    reads: str | tuple[str, ...] = ()
    writes: str | tuple[str, ...] = ()
    after: str | tuple[str, ...] = ()
    cores: int = 1
    env: dict[str, str | int] = msgspec.field(default_factory=dict)
    folder: str | None = None
    time_limit: str | float | None = None
    retries: int = 0
    estimate: str | float | None = None
    nodes: int = 1
    stdout: str | None = None
    stderr: str | None = None


class GraphEntry(Record, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT
    name: str | None = None
    policy: str | None = None
    tasks: Any = None


@dataclass(frozen=True)
class GraphFile:
    name: str | None
    policy: str | None
    tasks: list[Task]


def read_graph(path: Path) -> GraphFile:
    with public_errors():
        try:
            table = parse_toml(read_text(path, MAX_BYTES), path, FORMAT)
            graph = convert_table(known_keys(table, GraphEntry, ""), GraphEntry, "")
            if not (isinstance(graph.tasks, dict) and graph.tasks):
                raise ValueError("write a [tasks.NAME] table for each task")
            tasks = [_task(name, entry) for name, entry in graph.tasks.items()]
        except (ValueError, RecursionError) as error:
            raise ShoalError(f"{path}: {error}") from error
    return GraphFile(graph.name, graph.policy, tasks)


def _task(name: str, table: object) -> Task:
    where = f"tasks.{name[:80]}"
    if not isinstance(table, dict):
        raise ValueError(f"{where}: write a table, [{where}], with a command in it")
    entry = convert_table(known_keys(table, TaskEntry, f"{where}."), TaskEntry, f"{where}.")
    values = asdict(entry)
    for key in ("time_limit", "estimate"):
        try:
            given = values.pop(key)
            values[f"{key}_s"] = parse_duration(given) if isinstance(given, str) else given
        except ValueError as error:
            raise ValueError(f"{where}.{key}: {error}") from error
    values["env"] = {key: str(value) for key, value in entry.env.items()}
    values["options"] = {key.lower(): value for key, value in entry.options.items()}
    return Task(name, **values)
