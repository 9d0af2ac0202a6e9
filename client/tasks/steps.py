"""From a task as it was declared to the step that a node runs."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
from msgspec.structs import replace

from shoal.actors.tasks.formats import Step
from shoal.client.errors import UsageError
from shoal.client.folders import as_path

from .task import Task

# At the start of a word or a path, it stands for the graph's own folder.
HERE = "{here}"

_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def step_of(task: Task, home: Path, is_in_file: bool) -> Step:
    """Turn a task into the step that a node runs. `StepPackager` completes the step of a model."""

    def word(text: str | os.PathLike[str]) -> bytes:
        is_here = is_in_file and os.fspath(text).partition("/")[0] == HERE
        return os.fsencode(f"{home}{os.fspath(text).removeprefix(HERE)}" if is_here else text)

    environment = {os.fsencode(key): word(value) for key, value in task.env.items()}
    folder = b""
    if task.folder is not None:
        folder = os.fsencode(home / as_path(os.fsdecode(word(task.folder))))
    step = Step(
        environment=tuple(environment.items()),
        home=os.fsencode(home),
        folder=folder,
        time_limit_s=float(task.time_limit_s or 0),
        stdout=task.stdout or "",
        stderr=task.stderr or "",
    )
    if task.function:
        return _calling(task, step)
    if task.shell:
        return replace(step, command=(b"/bin/sh", b"-c", os.fsencode(task.shell)))
    return replace(step, command=tuple(map(word, task.command or ())))


def routine_of(step: Step) -> str:
    """Return a key that tasks of similar length share: their function, or their command without
    numbers.
    """
    words = b" ".join(step.command).decode(errors="replace")
    return (step.function or re.sub(r"\d+", "", words))[:100]


def _calling(task: Task, step: Step) -> Step:
    function = task.function
    if callable(function):
        function, home = _address_of(function)
        step = replace(step, home=home or step.home)
    if not (isinstance(function, str) and _FUNCTION.fullmatch(function.strip())):
        raise UsageError(f"function is written module:name, and not {repr(function)[:80]}")
    try:
        arguments = msgpack.packb([task.args, dict(task.kwargs)])
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"its arguments must be what msgpack can hold: {error}") from None
    return replace(step, function=function.strip(), arguments=arguments)


def _address_of(function: Callable[..., Any]) -> tuple[str, bytes]:
    """Return a function's "module:name" and, unless it is installed, its folder."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = getattr(function, "__qualname__", "")
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    file = getattr(module, "__file__", None)
    if not module or found != function or (module.__name__ == "__main__" and not file):
        raise UsageError(
            f"a node cannot import {name or repr(function)[:80]}: "
            "a function must be at the top level of a .py file"
        )
    if not file:
        return f"{module.__name__}:{name}", b""
    path = Path(file).absolute()
    module_name = module.__spec__.name if module.__spec__ else path.stem
    depth = module_name.count(".")
    root = path.parents[depth + 1 if path.stem == "__init__" else depth]
    is_installed = root.is_relative_to(sys.prefix) or root.is_relative_to(sys.base_prefix)
    return f"{module_name}:{name}", b"" if is_installed else os.fsencode(root)
