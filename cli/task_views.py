"""Tasks, laid out for a person."""

from rich.console import RenderableType
from rich.text import Text

from ..client import TaskInfo
from .job_views import STYLES, table_of


def task_table(tasks: list[TaskInfo]) -> RenderableType:
    rows = (
        (
            task.name,
            Text(task.state, STYLES.get(task.state, "")),
            str(task.cores),
            task.node or "",
            "" if task.seconds is None else f"{task.seconds:,.2f}",
            _remark(task),
        )
        for task in tasks
    )
    return table_of(("task~", "state", "cores>", "node~", "seconds>", "note~"), rows, "No tasks.")


def _remark(task: TaskInfo) -> str:
    if task.state == "failed":
        return str(task.error) + f" ({task.failures} runs)" * (task.failures > 1)
    earlier = f"failed {task.failures:,} time{'s' * (task.failures > 1)}"
    return (earlier + f": {task.error}" * bool(task.error)) * bool(task.failures)
