"""Loading the user's function in a worker, and calling it."""

import gc
import importlib
import inspect
import linecache
import os
import pickle
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.abc import Loader as ImportLoader
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from operator import attrgetter
from types import ModuleType
from typing import Any

from PIL import Image

from shoal.bus.limits import is_shortage
from shoal.vision.hardware import visible_gpus
from shoal.vision.images.inputs import BadImage
from shoal.vision.kinds.function import ReturnedValue

from .code import FunctionCode
from .file_reads import ReadTracker
from .values import encode_value

# What a function gets besides the image, if it has a parameter of that name.
EXTRA_PARAMETERS = "path", "content"

# A request may start while a job's function runs, but a process has one working folder and one
# table of modules.
_one_function_at_a_time = threading.Lock()


class UnloadableFunction(Exception):
    """The function cannot be imported, found or made."""


class _Importer(MetaPathFinder, ImportLoader):
    """Imports one function's modules from the source that came with it.

    A worker may hold several functions whose modules have the same names, such as two versions of
    one file. So each puts its own modules in place before any of its code runs.
    """

    def __init__(self, code: FunctionCode) -> None:
        self._sources = code.modules
        self._imported: dict[str, ModuleType] = {}

    def activate(self) -> None:
        previous = sys.meta_path[0]
        if previous is self:
            return
        for finder in [one for one in sys.meta_path if isinstance(one, _Importer)]:
            sys.meta_path.remove(finder)
            names = finder._sources.keys() & sys.modules.keys()
            finder._imported = {name: sys.modules.pop(name) for name in names}
        for name in self._sources:
            sys.modules.pop(name, None)
        sys.modules.update(self._imported)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not (module := self._sources.get(name)):
            return None
        path = os.fsdecode(module.path)
        spec = ModuleSpec(name, self, origin=path, is_package=module.is_package)
        spec.has_location = True
        if module.is_package:
            folder = os.path.dirname(path) if path.endswith(".py") else path
            spec.submodule_search_locations = [folder]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        own = self._sources[module.__name__]
        path, text = os.fsdecode(own.path), decode_source(own.source)
        # So that tracebacks show this source, whatever the node has at that path.
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        exec(compile(own.source, path, "exec", dont_inherit=True), vars(module))


class UserFunction:
    """The function, ready to be called. Raises `UnloadableFunction`."""

    def __init__(self, code: FunctionCode, gpu: int) -> None:
        self._code, self._importer, self._reads = code, _Importer(code), ReadTracker(code)
        # One thread does all, since what a class sets up may belong to its thread: a database
        # connection, the current GPU, or torch's switch for gradients.
        self._thread = ThreadPoolExecutor(1, "function")
        self._function = self._thread.submit(self._load, gpu).result()
        self.wanted: set[str] = set()
        with suppress(ValueError):  # some built-in functions have no signature
            self.wanted = {*list(inspect.signature(self._function).parameters)[1:]}
        self.wanted &= {*EXTRA_PARAMETERS}

    def __call__(self, image: Image.Image, **extras: Any) -> ReturnedValue:
        """Call the function. Raises `BadImage`."""
        return self._thread.submit(self._call, image, extras).result()

    def _call(self, image: Image.Image, extras: dict[str, Any]) -> ReturnedValue:
        given = {name: extras[name] for name in self.wanted}
        try:
            with self._as_submitted(), self._reads.watching(given.get("path")) as stamps:
                value = encode_value(self._function(image, **given))
            return ReturnedValue(value, stamps)
        except BadImage:
            raise
        except BaseException as error:  # sys.exit too
            traceback.print_exc()
            raise BadImage(self._described(error)) from None

    def _load(self, gpu: int) -> Callable[..., Any]:
        try:
            with self._as_submitted(), self._reads.watching():
                gc.collect()  # an earlier copy's modules may hold a model, in reference cycles
                found = self._find()
                _choose_gpu(gpu, self._code)
                function: Callable[..., Any] = found() if isinstance(found, type) else found
        except UnloadableFunction:
            raise
        except BaseException as error:
            if isinstance(error, OSError) and is_shortage(error):
                raise
            traceback.print_exc()
            raise UnloadableFunction(self._described(error)) from None
        if not callable(function):
            raise UnloadableFunction(
                f"{self._code.attribute or 'it'} is neither a function nor a class with __call__"
            )
        return function

    def _find(self) -> Any:
        code, here = self._code, sysconfig.get_python_version()
        if code.pickled and code.python != here:
            raise UnloadableFunction(
                f"it was pickled by Python {code.python}, and this node has {here}; "
                "put it in a file, and name it as py:FILE.py:NAME"
            )
        if code.pickled:
            return pickle.loads(code.pickled)
        module = importlib.import_module(code.module)
        try:
            return attrgetter(code.attribute)(module)
        except AttributeError:
            own = [
                name
                for name, value in vars(module).items()
                if callable(value) and getattr(value, "__module__", None) == code.module
            ]
            file = os.path.basename(getattr(module, "__file__", None) or code.module)
            there = f"; it has {', '.join(own[:10])}" if own else ""
            raise UnloadableFunction(f"{file} has no function {code.attribute}{there}") from None

    @contextmanager
    def _as_submitted(self) -> Iterator[None]:
        """Use the function's modules and, if this machine has it, the submitter's folder."""
        with _one_function_at_a_time:
            self._importer.activate()
            before = os.open(".", os.O_PATH)
            try:
                with suppress(OSError):
                    os.chdir(self._code.folder)
                yield
            finally:
                os.chdir(before)
                os.close(before)

    def _described(self, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return f"the package {error.name} is not installed for {sys.executable}"
        own = {os.fsdecode(module.path) for module in self._code.modules.values()}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in own]
        place = (
            f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})"
            if frames
            else ""
        )
        return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def _choose_gpu(gpu: int, code: FunctionCode) -> None:
    """Spread the workers over the GPUs, for a function whose "cuda" names none of them."""
    texts = code.pickled, *(module.source for module in code.modules.values())
    if gpu and visible_gpus() > 1 and any(b"torch" in text for text in texts):
        with suppress(ImportError):  # a class may import it only in its __init__
            importlib.import_module("torch")
    torch = sys.modules.get("torch")
    if torch and (count := torch.cuda.device_count()) > 1:
        torch.cuda.set_device(gpu % count)
