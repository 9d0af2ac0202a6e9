"""What tasks give back. Later releases may add fields, so read them by name."""

from dataclasses import dataclass
from typing import Literal

from shoal.actors.tasks.messages import TaskEnd, TaskResult, TaskStatus


@dataclass(frozen=True)
class TaskInfo:
    name: str
    state: Literal["pending", "runnable", "running", "done", "failed", "cancelled"]
    cores: int
    # Where it runs, or last ran.
    node: str | None
    # Of its runs so far, those that failed.
    failures: int
    # The rest is about its last run that ended. After a signal, the exit code is 128 + its number.
    exit_code: int | None
    error: str | None
    started_at: float | None  # as `time.time()` gives it
    seconds: float | None
    # The size of the inputs that had to be fetched from other nodes.
    fetched_bytes: int
    # The folder in the store with what it left in its scratch folder, if it has no `writes`.
    stored_under: str | None = None
    # In words: that it lacked its folder, left files, or set aside those of an earlier run.
    note: str | None = None
    # How many nodes it runs across; and those where it runs, or last ran, by rank.
    nodes: int = 1
    placed_on: tuple[str, ...] = ()


@dataclass(frozen=True)
class TaskOutput:
    """A piece of what a task has printed."""

    task: str
    stream: Literal["stdout", "stderr"]
    data: bytes
    rank: int = 0


def ends_of(task: TaskStatus) -> tuple[TaskEnd, ...]:
    """The ends of the task's last run on each of its nodes, by rank."""
    return task.parts or ((task.end,) if task.end else ())


def task_info(task: TaskStatus) -> TaskInfo:
    result = task.end.result if task.end else TaskResult()
    placed_on = [node for node, *_ in task.running] or [end.node for end in ends_of(task)]
    return TaskInfo(
        name=task.name,
        state=task.state,
        cores=task.cores,
        node=placed_on[0] if placed_on else None,
        failures=task.tries,
        exit_code=result.exit_code,
        error=f"it needs task {task.cause}, which failed" if task.cause else result.error,
        started_at=result.started_at or None,
        seconds=round(result.seconds, 6) if result.started_at else None,
        fetched_bytes=result.fetched_bytes,
        stored_under=result.left_under if result.left_files else None,
        note=task.end.note if task.end else None,
        nodes=task.nodes,
        placed_on=tuple(placed_on),
    )
