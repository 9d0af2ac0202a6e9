"""What a caller gives as inputs: paths and URLs, images in memory, and tables in memory."""

import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from shoal.client.errors import UsageError

from .memory_images import MemoryImage, is_array, is_picture

# One INPUT, image or table, or any iterable of them.
Inputs = Any

_ACCEPTED = (
    "an input is a path or a URL, a PIL image, an array, the bytes of a file, a file that is open "
    "in binary mode, or a pandas or Arrow table"
)


class MemoryTable(NamedTuple):
    table: Any


Argument = str | MemoryImage | MemoryTable


class Arguments:
    """The caller's inputs. An iterator is read only as far as its first image, until it is listed.

    So a generator of images never has to fit in memory.
    """

    def __init__(self, inputs: Inputs) -> None:
        """Raises `UsageError`."""
        items = [inputs] if _is_one(inputs) else inputs
        arguments = chain.from_iterable(map(_as_arguments, items))
        self._known: list[Argument] = []
        for argument in arguments:
            self._known.append(argument)
            if not (isinstance(argument, str) or isinstance(items, Sequence)):
                break
        self._rest: Iterator[Argument] = arguments
        if not self._known:
            raise UsageError("name at least one input")
        self.texts = [argument for argument in self._known if isinstance(argument, str)]
        self.has_only_texts = len(self.texts) == len(self._known)
        # By the path of a list or table that is a pipe: its content.
        self._piped: dict[str, IO[bytes]] = {}

    def __iter__(self) -> Iterator[Argument]:
        return chain(self._known, self._rest)

    def make_repeatable(self) -> None:
        """Read an iterator or a pipe to its end, so that the inputs can be listed again."""
        # A generator may give the same array again and again, with new pixels in it.
        self._known = [one.frozen() if isinstance(one, MemoryImage) else one for one in self]
        for path in (os.path.expanduser(text[1:]) for text in self.texts if text.startswith("@")):
            if Path(path).is_fifo() and path not in self._piped:
                self._piped[path] = copy = tempfile.NamedTemporaryFile(suffix=Path(path).suffix)  # noqa: SIM115
                with open(path, "rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
                copy.flush()

    def to_read(self, path: str) -> str:
        """Return where a list or table can be read: at its path, or in the copy of a pipe."""
        return self._piped[path].name if path in self._piped else path


def as_arguments(inputs: Inputs) -> Arguments:
    return inputs if isinstance(inputs, Arguments) else Arguments(inputs)


def as_memory_image(value: Any) -> MemoryImage | None:
    """Return None for a value that is no single image. Raises `UsageError` for an unfit array."""
    is_file = hasattr(value, "read") and not isinstance(value, io.TextIOBase)
    is_bytes = isinstance(value, bytes | bytearray | memoryview)
    return (
        MemoryImage(value) if is_file or is_bytes or is_picture(value) or is_array(value) else None
    )


def _is_one(inputs: Inputs) -> bool:
    if isinstance(inputs, str | os.PathLike | bytes | bytearray | memoryview | Mapping):
        return True
    is_image = is_picture(inputs) or is_array(inputs) or hasattr(inputs, "read")
    return is_image or _is_table(inputs) or not isinstance(inputs, Iterable)


def _is_table(value: Any) -> bool:
    return hasattr(value, "columns") and (
        hasattr(value, "__arrow_c_stream__") or hasattr(value, "iloc")
    )


def _as_arguments(value: Any) -> Iterator[Argument]:
    if (arrow := sys.modules.get("pyarrow")) and isinstance(value, arrow.Scalar):
        value = value.as_py()
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif _is_table(value):
        yield MemoryTable(value)
    elif is_array(value) and len(value.shape) == 4:
        yield from map(MemoryImage, value)
    elif image := as_memory_image(value):
        yield image
    else:
        raise UsageError(f"{_ACCEPTED}; {type(value).__name__} is none of those")
