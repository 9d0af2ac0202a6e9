"""Telling, without running it, whether a function may ask for its image's path.

If it does, identical images may get different rows. In doubt the answer is yes, which only costs
time.
"""

import ast
import inspect
from collections.abc import Callable
from typing import Any

PATH = "path"


def callable_may_use_path(function: Callable[..., Any]) -> bool:
    # A class is made first, and then its instance is called.
    called = function.__call__ if inspect.isclass(function) else function
    try:
        return PATH in inspect.signature(called).parameters
    except (TypeError, ValueError):
        return True


def source_may_use_path(source: bytes, name: str) -> bool:
    """Only a plain `def`, or a class with a plain `__call__` of its own, is certain."""
    try:
        found = _sole_definition(ast.parse(source), name)
    except (SyntaxError, ValueError, RecursionError):
        return True
    if isinstance(found, ast.ClassDef):
        found = _sole_definition(found, "__call__")
    if not isinstance(found, ast.FunctionDef):
        return True
    return PATH in {one.arg for one in (*found.args.args, *found.args.kwonlyargs)}


def _sole_definition(scope: ast.Module | ast.ClassDef, name: str) -> ast.AST | None:
    """Return what defines the name, unless it is decorated or anything else may bind the name."""

    def binds(node: ast.AST) -> bool:
        if isinstance(node, ast.alias):
            return (node.asname or node.name) in (name, "*")
        if isinstance(node, ast.Name):
            return node.id == name and isinstance(node.ctx, ast.Store)
        return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name

    bindings = list(filter(binds, ast.walk(scope)))
    is_plain = len(bindings) == 1 and not getattr(bindings[0], "decorator_list", True)
    return bindings[0] if is_plain and bindings[0] in scope.body else None
