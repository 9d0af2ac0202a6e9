"""From the INPUT arguments to the files that they mean, one at a time and in order."""

import glob
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..actors.inference.blobs import InputFile
from ..actors.inference.sources import is_url
from .errors import ShoalError, UsageError
from .folders import as_path
from .textfiles import read_lines
from .urls import list_url, unknown_stamp
from .walking import Walker


class Listing:
    def __init__(self, arguments: Iterable[str], own_files: set[str]) -> None:
        """`own_files` are the run's output and state, which may lie among the photos."""
        self.arguments = list(arguments)
        self.skipped: Counter[str] = Counter()
        self._own_files = own_files
        self._walker = Walker(self.skipped, own_files)

    def __iter__(self) -> Iterator[InputFile]:
        # A typing mistake in the last argument should not wait for the first to be searched.
        for files in [self._argument(argument) for argument in self.arguments]:
            yield from files

    def _argument(self, argument: str) -> Iterator[InputFile]:
        if argument.startswith("store://"):
            raise ShoalError(f"{argument} is in a cluster's store, which `shoal run` does not use")
        if is_url(os.fsencode(argument)):
            return self._at_least_one(argument, list_url(argument, self.skipped))
        # What exists is taken at its word, even if its name looks like a list or a glob.
        path = argument if os.path.lexists(argument) else os.path.expanduser(argument)
        if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):
            raise ShoalError(f"cannot read the folder {path}: permission denied")
        if os.path.lexists(path):
            return self._local(path)
        if path.startswith("@"):
            if os.path.realpath(as_path(path[1:])) in self._own_files:
                raise UsageError(f"{path[1:]} is both an input and the output")
            return self._listed(as_path(path[1:]))
        if glob.has_magic(path):
            return self._at_least_one(argument, map(_stamped, self._walker.matches(path)))
        try:
            os.lstat(path)
        except OSError as error:
            raise ShoalError(f"cannot read {argument or repr('')}: {error.strerror}") from error
        return self._local(path)

    def _local(self, path: str) -> Iterator[InputFile]:
        return map(_stamped, self._walker.images_in(path) if os.path.isdir(path) else [path])

    def _listed(self, list_file: Path) -> Iterator[InputFile]:
        for line in read_lines(list_file, "list"):
            # Spaces and quotes around a path are the typist's, unless the file really has them.
            bare = os.path.expanduser(line.strip().strip("\"'"))
            if is_url(os.fsencode(bare)):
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
        return InputFile(os.fsencode(path), b"missing")
    # Copying can keep a file's size and its modification time, but not its change time.
    facts = file.st_size, file.st_ino, file.st_mtime_ns % 2**64, file.st_ctime_ns % 2**64
    return InputFile(os.fsencode(path), struct.pack("<4Q", *facts))
