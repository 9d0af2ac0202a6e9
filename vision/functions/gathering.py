"""Gathering a function's code on the submitting machine, without running any of it.

The function's file travels, and so do the user's own modules that it imports, as far as import
statements show them. All of that is in the digest which decides whether a row may be reused, with
what `dependencies.py` finds.
"""

import ast
import dis
import hashlib
import importlib.util
import inspect
import io
import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from msgspec.structs import replace

from shoal.bus import Refused

from .code import FunctionCode, ModuleSource
from .dependencies import (
    MAX_SIDECAR_FOLDERS,
    data_file_digests,
    folders_named,
    name_endings,
    outputs_in,
    package_versions,
    replacements_in,
    strings_in,
    variables_named,
)
from .parameters import callable_may_use_path, source_may_use_path

PREFIX = "py:"
MAX_SOURCE_BYTES = 16 << 20
MAX_PICKLE_BYTES = 1 << 30


class GatheredFunction(NamedTuple):
    content: bytes
    # Differs whenever the function's results could.
    digest: str
    may_use_path: bool


def gather_named(text: str) -> GatheredFunction:
    """Gather py:FILE.py:NAME or py:MODULE:NAME. Raises `Refused`."""
    place, _, attribute = text[len(PREFIX) :].strip().rpartition(":")
    if not (place and all(part.isidentifier() for part in attribute.split("."))) or (
        attribute.endswith(".py")
    ):
        raise Refused(f"{text!r} names no function; write py:FILE.py:NAME or py:MODULE:NAME")
    collector, installed = _Collector(), b""
    path = Path(os.path.expanduser(place)).absolute()
    if place.lower().endswith(".py") or path.is_file() or "/" in place:
        module = _name_for_file(path)
        collector.add_file(module, path, path.parent)
    elif not all(part.isidentifier() for part in place.split(".")):
        raise Refused(f"{place!r} is neither a Python file nor the name of a module")
    else:
        module = place
        root = Path.cwd() if _find(Path.cwd(), module) else _root_of(module)
        collector.note_package(module)
        if root and not _is_installed(root):
            collector.add_module(module, root)
        elif root and (found := _find(root, module)) and found.is_file():
            installed = found.read_bytes()
    code, dependencies = collector.code_and_dependencies()
    code = replace(code, module=module, attribute=attribute)
    source = collector.modules[module].source if module in collector.modules else installed
    digest = hashlib.sha256(_for_digest(code) + installed + dependencies).hexdigest()
    return GatheredFunction(code.encode(), digest, source_may_use_path(source, attribute))


def gather_callable(function: Callable[..., Any]) -> GatheredFunction:
    """Pickle a function, class or other callable. Raises `Refused`."""
    pickled, collector = _pickle(function), _Collector()
    for name in sorted(pickled.module_names):
        collector.add_imported(name)
    for name in sorted(pickled.imported_later):
        collector.add_named(name, Path(sys.path[0]).absolute())
    collector.strings |= pickled.strings
    collector.outputs |= pickled.outputs
    collector.replacements |= pickled.replacements
    code, dependencies = collector.code_and_dependencies()
    code = replace(code, pickled=pickled.content, python=sysconfig.get_python_version())
    content = code.encode()
    if pickled.has_sets:
        code = replace(code, pickled=_pickle(function, sorts_sets=True).content)
    steady = _for_digest(code)
    for random_id in pickled.random_ids:
        steady = steady.replace(random_id, b"")
    digest = hashlib.sha256(steady + dependencies).hexdigest()
    return GatheredFunction(content, digest, callable_may_use_path(function))


def _for_digest(code: FunctionCode) -> bytes:
    """Encode it without its folders, since its first run may create one for its output."""
    return replace(code, named_folders=()).encode()


class _Pickled(NamedTuple):
    content: bytes
    # The modules that it refers to, and those that its functions import when they are called.
    module_names: set[str]
    imported_later: set[str]
    random_ids: set[bytes]
    has_sets: bool
    strings: set[str]
    outputs: set[str]
    replacements: set[tuple[bytes, bytes]]


def _pickle(function: Callable[..., Any], sorts_sets: bool = False) -> _Pickled:
    """A set's order differs in each process. `sorts_sets` gives a pickle that is only to hash."""
    import cloudpickle

    module_names, imported_later, random_ids = set[str](), set[str](), set[bytes]()
    strings, functions = set[str](), list[FunctionType]()

    class NotingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        has_sets = False

        def persistent_id(self, value: Any) -> list[str] | None:
            if isinstance(value, str | PurePath):
                strings.add(str(value))
            is_set = type(value) in (set, frozenset) and all(map(_is_plain, value))
            self.has_sets |= is_set
            return (
                [type(value).__name__, *sorted(map(repr, value))] if is_set and sorts_sets else None
            )

        def reducer_override(self, value: Any) -> Any:
            reduced = super().reducer_override(value)
            if isinstance(value, ModuleType):
                module_names.add(value.__name__)
            elif isinstance(value, type | FunctionType) and reduced is NotImplemented:
                module_names.add(value.__module__)  # it is pickled by name
            elif isinstance(value, type):
                # cloudpickle gives a class a new id in every process, which must stay out of the
                # digest, or a script could never resume.
                texts = (item for item in reduced[1] if isinstance(item, str))
                random_ids.update(t.encode() for t in texts if re.fullmatch("[0-9a-f]{32}", t))
            elif isinstance(value, FunctionType):
                imported_later.update(_imports_in_body(value.__code__))
                functions.append(value)
            return reduced

    stream = io.BytesIO()
    try:
        (pickler := NotingPickler(stream)).dump(function)
    except Exception as error:
        raise Refused(
            f"the function cannot be sent to the workers: {error}.\n"
            "Open files, locks and connections in a class's __init__, and pass the class."
        ) from error
    if stream.tell() > MAX_PICKLE_BYTES:
        raise Refused("the function holds over 1 GiB of data; load that in a class's __init__")
    tree, variables = _source_of(functions)
    return _Pickled(
        stream.getvalue(),
        module_names,
        imported_later,
        random_ids,
        pickler.has_sets,
        strings,
        set(outputs_in(tree, variables)),
        set(replacements_in(tree)),
    )


def _source_of(functions: list[FunctionType]) -> tuple[ast.Module, dict[str, object]]:
    """Parse the functions, and collect the variables that they use.

    Without a function's source, as at Python's prompt, each file that it names is an input.
    """
    # One tree, since one method may set the name of the file that another writes.
    tree, variables = ast.Module([], []), dict[str, object]()
    for function in functions:
        with suppress(OSError, SyntaxError, TypeError, ValueError):
            tree.body += ast.parse(textwrap.dedent(inspect.getsource(function))).body
            used = inspect.getclosurevars(function)
            variables |= {**used.globals, **used.nonlocals}
    return tree, variables


def _is_plain(value: Any) -> bool:
    """Whether its `repr` shows all of it."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, bytes, int, float, bool)


class _Collector:
    """Collects the user's own modules, and those that they import."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleSource] = {}
        self.strings: set[str] = set()
        # Those of the strings that name files which the code writes.
        self.outputs: set[str] = set()
        self.replacements: set[tuple[bytes, bytes]] = set()
        self._packages: set[str] = set()
        self._size_bytes = 0

    def code_and_dependencies(self) -> tuple[FunctionCode, bytes]:
        """Return the collected code, and a description of all else that it names."""
        starts = sorted(
            {Path.cwd(), *(Path(os.fsdecode(one.path)).parent for one in self.modules.values())}
        )
        versions = package_versions(self._packages - self.modules.keys())
        variables = variables_named(self.strings)
        strings = {*self.strings, *variables.values()}
        folders = folders_named(strings - self.outputs, starts)
        digests = data_file_digests(strings, self.outputs, starts, folders)
        others = [os.fsencode(os.path.abspath(folder)) for folder in folders if folder.name]
        code = FunctionCode(
            self.modules,
            os.getcwdb(),
            hashed_files=tuple(digests),
            name_endings=name_endings(self.strings, self.outputs),
            named_folders=tuple(others[:MAX_SIDECAR_FOLDERS]),
            replacements=tuple(sorted(self.replacements)),
        )
        return code, repr([versions, variables, digests]).encode()

    def note_package(self, name: str) -> None:
        if not _is_reserved(name):
            self._packages.add(name.partition(".")[0])

    def add_imported(self, name: str) -> None:
        """Add a module that this process has imported, if it is the user's own."""
        self.note_package(name)
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "").absolute()
        if path.suffix != ".py" or _is_installed(path) or _is_reserved(name):
            return
        depth = name.count(".") + (path.name == "__init__.py")
        root = path.parents[min(depth, len(path.parents) - 1)]
        self.add_module(name, root)
        if name not in self.modules:  # it was loaded under a name that is not its file's
            self.add_file(name, path, path.parent)

    def add_named(self, name: str, near: Path) -> None:
        """Add what an import statement in the folder `near` names, if it is the user's own."""
        self.note_package(name)
        package = name.partition(".")[0]
        root = near if _find(near, package) else _root_of(package)
        # A script often adds one of these to its own path.
        for folder in () if root else (near.parent, Path.cwd()):
            if (found := _find(folder, package)) and found.is_file():
                root = folder
        if root and (root == near or not _is_installed(root)):
            self.add_module(name, root)

    def add_module(self, name: str, root: Path) -> None:
        if _is_reserved(name) or not (_find(root, name.partition(".")[0]) and _find(root, name)):
            return
        parts = name.split(".")
        for package in (".".join(parts[: depth + 1]) for depth in range(len(parts))):
            path = _find(root, package)
            if path and package not in self.modules:
                self.add_file(package, path, root)

    def add_file(self, name: str, path: Path, root: Path) -> None:
        is_package = path.name == "__init__.py" or path.is_dir()
        source = b"" if path.is_dir() and path.suffix != ".py" else self._read(path)
        self.modules[name] = ModuleSource(os.fsencode(path), source, is_package)
        try:
            tree = ast.parse(source, path)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            if len(self.modules) > 1:
                return  # it may never be imported, and if it is, the worker says so
            line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
            raise Refused(f"{path}{line}: {getattr(error, 'msg', error)}") from error
        self.strings.update(strings_in(tree))
        self.outputs.update(outputs_in(tree, {}))
        self.replacements.update(replacements_in(tree))
        for imported in _imports(tree, name if is_package else name.rpartition(".")[0]):
            self.add_named(imported, root)

    def _read(self, path: Path) -> bytes:
        try:
            if not path.is_file():
                raise Refused(f"cannot read {path}: there is no such file")
            self._size_bytes += path.stat().st_size
            if self._size_bytes > MAX_SOURCE_BYTES:
                raise Refused(f"with {path}, the function has over 16 MiB of source")
            return path.read_bytes()
        except OSError as error:
            raise Refused(f"cannot read {path}: {error.strerror}") from error


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield every name that an import statement may mean as a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from [base, *(f"{base}.{alias.name}" for alias in node.names)]


def _imports_in_body(code: CodeType) -> Iterator[str]:
    """Do what `_imports` does for a compiled function."""
    base = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            base = instruction.argval
            yield base
        elif instruction.opname == "IMPORT_FROM":
            yield f"{base}.{instruction.argval}"
        elif isinstance(instruction.argval, CodeType):
            yield from _imports_in_body(instruction.argval)


def _find(root: Path, name: str) -> Path | None:
    """Return a module's file under the root, or the folder of a package without an __init__.py."""
    path = root.joinpath(*name.split("."))
    for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
        if os.path.isfile(file):
            return file
    # As in Python, an installed package wins over a plain folder of the same name.
    is_package = os.path.isdir(path) and _root_of(name) in (None, root)
    return path if is_package else None


def _root_of(name: str) -> Path | None:
    """Return the folder from which this Python would import a module, without importing it."""
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name.partition(".")[0])
    if not (spec and spec.origin and spec.has_location):
        return None
    return Path(spec.origin).absolute().parents[1 if spec.submodule_search_locations else 0]


def _name_for_file(path: Path) -> str:
    """Name a file's module by its stem, unless that would hide a module which others need."""
    name = re.sub(r"\W", "_", path.stem)
    is_taken = _is_reserved(name) or _root_of(name) not in (None, path.parent)
    return f"user_{name}" if is_taken else name


def _is_reserved(name: str) -> bool:
    return name.partition(".")[0] in {*sys.stdlib_module_names, "shoal", "__main__"}


def _is_installed(path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
