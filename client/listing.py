"""From the INPUT arguments to the files that they mean, one at a time and in order."""

import glob
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat, takewhile
from pathlib import Path

from ..actors.inference.blobs import MISSING, InputFile
from ..actors.vision.sources import is_url
from .errors import ShoalError, UsageError
from .folders import as_path
from .options import PathLike
from .outputs import WRITERS
from .textfiles import read_lines
from .urls import list_url, unknown_stamp, url_root
from .walking import Walker

Inputs = PathLike | Iterable[PathLike]
# A file, with the folder or prefix that was searched for it, if any.
Rooted = tuple[bytes | None, InputFile]
ListStore = Callable[[str, Counter[str]], Iterator[InputFile]]

STORE = "store://"


def as_arguments(inputs: Inputs) -> list[str]:
    return [*map(os.fsdecode, [inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


class Listing:
    def __init__(
        self, arguments: Iterable[str], own_files: set[str], list_store: ListStore | None = None
    ) -> None:
        """`own_files` are the run's output and state, which may lie among the photos."""
        self.arguments = list(arguments)
        self.skipped: Counter[str] = Counter()
        self._own_files, self._list_store = own_files, list_store
        self._walker = Walker(self.skipped, own_files)

    def __iter__(self) -> Iterator[InputFile]:
        return (file for _, file in self.rooted())

    def rooted(self) -> Iterator[Rooted]:
        # A typing mistake in the last argument should not wait for the first to be searched.
        for root, files in [self._argument(argument) for argument in self.arguments]:
            yield from zip(repeat(None if root is None else os.fsencode(root)), files)

    def skipped_in_words(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())

    def emptiness(self) -> ShoalError:
        where, skipped = ", ".join(self.arguments[:3]), self.skipped_in_words()
        return ShoalError(
            f"there are no images in {where}" + (skipped and f" (skipped: {skipped})")
        )

    def _argument(self, argument: str) -> tuple[str | None, Iterator[InputFile]]:
        if argument.startswith(STORE):
            return None, self._at_least_one(argument, self._in_store(argument))
        if is_url(os.fsencode(argument)):
            return url_root(argument), self._at_least_one(
                argument, list_url(argument, self.skipped)
            )
        # What exists is taken at its word, even if its name looks like a list or a glob.
        path = argument if os.path.lexists(argument) else os.path.expanduser(argument)
        if os.path.isdir(path):
            if not os.access(path, os.R_OK | os.X_OK):
                raise ShoalError(f"cannot read the folder {path}: permission denied")
            return os.path.join(path, ""), self._local(path)
        if os.path.lexists(path):
            return None, self._local(path)
        if path.startswith("@"):
            if os.path.realpath(as_path(path[1:])) in self._own_files:
                raise UsageError(f"{path[1:]} is both an input and the output")
            return None, self._listed(as_path(path[1:]))
        if glob.has_magic(path):
            fixed = takewhile(lambda part: not glob.has_magic(part), Path(path).parts)
            matches = map(_stamped, self._walker.matches(path))
            return os.path.join("", *fixed, ""), self._at_least_one(argument, matches)
        try:
            os.lstat(path)
        except OSError as error:
            why = f"{error.strerror}{self._hint(argument)}"
            raise ShoalError(f"cannot read {argument or repr('')}: {why}") from error
        return None, self._local(path)

    def _hint(self, argument: str) -> str:
        if Path(argument).suffix.lower() in WRITERS:
            return ". A file for the rows goes after -o."
        if self._list_store and argument and not os.path.isabs(argument):
            return f". If it is in the store, write {STORE}{argument}"
        return ""

    def _in_store(self, argument: str) -> Iterator[InputFile]:
        if not self._list_store:
            raise ShoalError(
                f"{argument} is in a cluster's store, which `shoal run` does not use.\n"
                "Use `shoal job submit`."
            )
        return self._list_store(argument, self.skipped)

    def _local(self, path: str) -> Iterator[InputFile]:
        return map(_stamped, self._walker.images_in(path) if os.path.isdir(path) else [path])

    def _listed(self, list_file: Path) -> Iterator[InputFile]:
        for line in read_lines(list_file, "list"):
            # Spaces and quotes around a path are the typist's, unless the file really has them.
            bare = os.path.expanduser(line.strip().strip("\"'"))
            if bare.startswith(STORE) and self._list_store:
                first = next(files := self._in_store(bare), None)
                yield first or InputFile(os.fsencode(bare), MISSING, error="no such file")
                yield from files
            elif is_url(os.fsencode(bare)):
                # Asking after each could take as long as the job, so it counts as changed.
                yield InputFile(os.fsencode(bare), unknown_stamp())
            else:
                yield from self._local(line if bare == line or os.path.lexists(line) else bare)

    @staticmethod
    def _at_least_one(argument: str, files: Iterator[InputFile]) -> Iterator[InputFile]:
        first = next(files, None)
        if first is None:
            raise ShoalError(f"no image matches {argument}")
        yield first
        yield from files


def _stamped(path: str) -> InputFile:
    try:
        file = os.stat(path)
    except OSError:
        return InputFile(os.fsencode(path), MISSING)
    # Copying can keep a file's size and its modification time, but not its change time.
    facts = file.st_size, file.st_ino, file.st_mtime_ns % 2**64, file.st_ctime_ns % 2**64
    return InputFile(os.fsencode(path), struct.pack("<4Q", *facts))
