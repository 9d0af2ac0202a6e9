"""From the INPUT arguments to the files that they mean, one at a time and in order."""

import glob
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat, takewhile
from pathlib import Path
from typing import BinaryIO, Protocol

from msgspec.structs import replace

from shoal.actors.inference.api.source_check import DEVICE_ERRORS, local_path, require_folder_of
from shoal.actors.inference.formats import MISSING, InputFile, KeptColumn
from shoal.actors.replication.messages import BlobRef
from shoal.client.errors import ShoalError, UsageError
from shoal.client.folders import as_path
from shoal.client.options import Options
from shoal.client.outputs.files import SUFFIXES as OUTPUT_SUFFIXES
from shoal.client.store.select import SCHEME
from shoal.vision.images.inputs import is_url

from .arguments import Argument, Inputs, MemoryTable, as_arguments
from .content import ContentReader
from .expansion import Expander, split_member_path
from .filters import EXCLUDED, InputFilter, skipped_in_words
from .memory_images import MemoryImage
from .sampling import sampled
from .sources import FolderGone, Rooted, as_folder_gone
from .table_inputs import memory_input, table_inputs
from .tables import TABLE_SUFFIXES, IsDataSet, IsPlainList, UserTable, memory_table, open_table
from .text_files import read_lines
from .urls import list_url, unknown_version_tag
from .walk import PlainImages, UnreadableFolder, Walked, Walker

_STAMP, _64_BITS = struct.Struct("<4Q"), 2**64 - 1


class InputStore(Protocol):
    """A cluster's store, as a source of inputs."""

    # Whether an argument may match no image.
    allows_empty: bool

    def list(self, argument: str, input_filter: InputFilter) -> Iterator[InputFile]: ...

    def open(self, blob: BlobRef) -> BinaryIO: ...


class Listing:
    def __init__(
        self,
        inputs: Inputs,
        own_files: set[str],
        options: Options | None = None,
        store: InputStore | None = None,
    ) -> None:
        """`own_files` are the run's output and state, which may lie among the photos.

        Without `--skip-missing`, a folder that goes while it is listed raises `FolderGone`.
        """
        self.arguments, self._options = as_arguments(inputs), options or Options()
        self._filter = InputFilter(self._options.exclude, self._options.videos)
        self.skipped = self._filter.skipped
        self._own_files, self._store = own_files, store
        self._walker = Walker(self._filter, own_files)
        self._skip_missing = self._options.skip_missing
        open_blob = store.open if store else None
        self.expander = Expander(self._options, self._filter, open_blob, self._add_kept)
        # For the bytes of what is listed. Whoever uses it closes it.
        self.reader = ContentReader(open_blob, self._skip_missing, self._options.max_pixels)
        # The user's columns, of the tables that have been reached so far.
        self.kept_columns: tuple[KeptColumn, ...] = ()
        self._outputs = {_file_identity(path) for path in own_files if os.path.isfile(path)}
        self._last_found: str | None = None
        # Absolute paths: the folders that were searched, and those in which an input is missing.
        self._searched: set[bytes] = set()
        self._incomplete: set[bytes] = set()

    def __iter__(self) -> Iterator[InputFile]:
        return (file for _, file in self.rooted())

    def rooted(self) -> Iterator[Rooted]:
        """Yield the inputs, with `--sample` and `--limit` applied."""
        inputs, options = self._all(), self._options
        if options.sample:
            inputs = sampled(inputs, options.sample, options.seed)
        return islice(inputs, options.limit) if options.limit else inputs

    def _all(self) -> Iterator[Rooted]:
        # A typing mistake in the last argument should not wait for the first to be searched.
        checked = [self._argument(text) for text in self.arguments.texts][::-1]
        for argument in self.arguments:
            is_checked = checked and isinstance(argument, str)
            root, files = checked.pop() if is_checked else self._any_argument(argument)
            yield from zip(repeat(None if root is None else os.fsencode(root)), files)
        if self._options.keep and not self.kept_columns:
            raise UsageError("--keep is for the columns of a table, such as @photos.csv")

    def _add_kept(self, column: KeptColumn) -> None:
        if column not in self.kept_columns:
            self.kept_columns += (column,)

    def covers(self, folder: bytes) -> bool:
        """Whether the arguments, once listed, asked for files in this folder or one above it."""
        while folder not in self._searched and folder not in self._incomplete:
            folder, name = os.path.split(folder)
            if not name:
                return False
        return True

    def has_missing_files(self, folder: bytes) -> bool:
        return folder in self._incomplete

    def emptiness(self) -> ShoalError:
        where = ", ".join(self.arguments.texts[:3]) or "the inputs"
        skipped = skipped_in_words(self.skipped)
        return ShoalError(
            f"there are no images in {where}" + (skipped and f" (skipped: {skipped})")
        )

    def _any_argument(self, argument: Argument) -> tuple[str | None, Iterator[InputFile]]:
        if isinstance(argument, MemoryImage):
            return None, iter([memory_input(argument)])
        if isinstance(argument, MemoryTable):
            return None, self._table(memory_table(argument.table), None)
        return self._argument(argument)

    def _argument(self, argument: str) -> tuple[str | None, Iterator[InputFile]]:
        if not os.path.lexists(argument) and split_member_path(argument):
            return None, self._line(argument)
        if argument.startswith("@") and not os.path.lexists(argument):
            return None, self._list_or_table(argument[1:])
        root, files = self._files_of(argument)
        return root, self.expander.expand(files, os.path.expanduser(argument))

    def _files_of(self, argument: str) -> tuple[str | None, Iterator[InputFile]]:
        if argument.startswith(SCHEME):
            files = self._in_store(argument)
            may_be_empty = self._store and self._store.allows_empty
            return None, files if may_be_empty else self._at_least_one(argument, files)
        if is_url(os.fsencode(argument)):
            return self._at_url(argument)
        # What exists is taken at its word, even if its name looks like a list or a glob.
        path = argument if os.path.lexists(argument) else os.path.expanduser(argument)
        if os.path.isdir(path):
            if not os.access(path, os.R_OK | os.X_OK):
                raise ShoalError(f"cannot read the folder {path}: permission denied")
            return os.path.join(path, ""), self._local(path)
        if os.path.lexists(path):
            return None, self._local(path)
        if glob.has_magic(path):
            fixed = takewhile(lambda part: not glob.has_magic(part), Path(path).parts)
            root = os.path.join("", *fixed, "")
            self._searched.add(os.path.abspath(os.fsencode(root)))
            return root, self._at_least_one(argument, self._stamped(self._walker.matches(path)))
        try:
            os.lstat(path)
        except OSError as error:
            why = f"{error.strerror}{self._hint(argument)}"
            raise ShoalError(f"cannot read {argument or repr('')}: {why}") from error
        return None, self._local(path)

    def _at_url(self, url: str) -> tuple[str | None, Iterator[InputFile]]:
        root, files = list_url(url, self._filter)
        local_root = local_path(os.fsencode(root)) if root else None
        if local_root:
            self._searched.add(os.path.abspath(local_root))
        return root, self._at_least_one(url, files)

    def _hint(self, argument: str) -> str:
        if Path(argument).suffix.lower() in OUTPUT_SUFFIXES:
            return ". A file for the rows goes after -o."
        if self._store and argument and not os.path.isabs(argument):
            return f". If it is in the store, write {SCHEME}{argument}"
        return ""

    def _in_store(self, argument: str) -> Iterator[InputFile]:
        if not self._store:
            raise ShoalError(
                f"{argument} is in a cluster's store, which `shoal run` does not use.\n"
                "Use `shoal job submit`."
            )
        return self._store.list(argument, self._filter)

    def _local(self, path: str) -> Iterator[InputFile]:
        is_folder = os.path.isdir(path)
        # Of a folder that is named, only its own name can exclude it; of a file, any in its path.
        above = os.path.dirname(os.path.abspath(path)) if is_folder else None
        if self._filter.excludes(path, above):
            return iter(())
        if not is_folder:
            return map(_with_table_hint, map(self._input, [path]))
        self._searched.add(os.path.abspath(os.fsencode(path)))
        return self._stamped(self._walker.images_in(path))

    def _stamped(self, found: Iterator[Walked]) -> Iterator[InputFile]:
        return chain.from_iterable(
            self._plain_inputs(one) if isinstance(one, PlainImages) else [self._input(one)]
            for one in found
        )

    def _plain_inputs(self, images: PlainImages) -> Iterable[InputFile]:
        """Stamp neighbouring files together. If one fails or is the output, go one at a time."""
        prefix, names = os.fsencode(images.prefix), os.fsencode("/".join(images.names)).split(b"/")
        with suppress(OSError):
            folder = os.open(prefix or b".", os.O_PATH)
            try:
                files = [os.stat(name, dir_fd=folder) for name in names]
            finally:
                os.close(folder)
            if {inode for _, inode in self._outputs}.isdisjoint([file.st_ino for file in files]):
                self._last_found = images.prefix + images.names[-1]
                return list(map(_stamped_input, [prefix + name for name in names], files))
        return (self._input(images.prefix + name) for name in images.names)

    def _input(self, path: str | UnreadableFolder) -> InputFile:
        if isinstance(path, UnreadableFolder):
            return self._unreadable_folder(path)
        try:
            file = os.stat(path)
        except OSError as error:
            return self._unreadable_file(path, error)
        except ValueError:
            return InputFile(path.encode(errors="replace"), MISSING, error="not a valid path")
        if self._outputs and (file.st_dev, file.st_ino) in self._outputs:
            raise UsageError(f"{path} is both an input and the output")
        self._last_found = path
        return _stamped_input(os.fsencode(path), file)

    def _unreadable_file(self, path: str, error: OSError) -> InputFile:
        self._require_last_folder()
        if error.errno in DEVICE_ERRORS:
            # Not marked as missing, so a worker finds out whether the file or its drive has failed.
            return InputFile(os.fsencode(path), unknown_version_tag())
        self._incomplete.add(os.path.dirname(os.path.abspath(os.fsencode(path))))
        return InputFile(os.fsencode(path), MISSING)

    def _unreadable_folder(self, folder: UnreadableFolder) -> InputFile:
        self._require_last_folder()
        # It was listed a moment ago, so it can be missing only if it has gone since.
        has_gone = isinstance(folder.error, FileNotFoundError) and not os.path.islink(folder.path)
        if (has_gone or folder.error.errno in DEVICE_ERRORS) and not self._skip_missing:
            raise FolderGone(f"cannot read {folder.path}: {folder.error.strerror}")
        return folder.as_input()

    def _require_last_folder(self) -> None:
        """Check the folder of the last file found, in case its drive has been unplugged."""
        if self._last_found and not self._skip_missing and not os.path.exists(self._last_found):
            with as_folder_gone():
                require_folder_of(os.fsencode(self._last_found))

    def _list_or_table(self, text: str) -> Iterator[InputFile]:
        path = text if is_url(os.fsencode(text)) else os.fspath(as_path(text))
        if os.path.realpath(path) in self._own_files:
            raise UsageError(f"{text} is both an input and the output")
        if path.lower().endswith(TABLE_SUFFIXES):
            return self._table_file(path)
        return self._list(read_lines(Path(self.arguments.to_read(path)), "list"))

    def _list(self, lines: Iterable[str]) -> Iterator[InputFile]:
        for line in lines:
            # Spaces and quotes around a path are the typist's, unless the file really has them.
            bare = os.path.expanduser(line.strip().strip("\"'"))
            yield from self._line(line if bare == line or os.path.lexists(line) else bare)

    def _table_file(self, path: str) -> Iterator[InputFile]:
        named = [self._options.path_column or "", *self._options.keep]
        try:
            with open_table(self.arguments.to_read(path), named) as table:
                yield from self._table(table, os.path.dirname(path))
        except IsPlainList as plain:
            yield from self._list(plain.lines)
        except IsDataSet:
            yield from self._argument(path)[1]

    def _table(self, table: UserTable, folder: str | None) -> Iterator[InputFile]:
        return table_inputs(table, folder, self._options, self._line, self._add_kept)

    def _line(self, path: str, shown: str | None = None) -> Iterator[InputFile]:
        """List what a line of a list or a cell of a table names. What is missing gets a row too.

        `shown` is the cell, which the rows have in place of the path.
        """
        if not path.isascii() and sys.getfilesystemencoding() == "ascii":
            raise ShoalError(f"cannot name {path!a} in an ASCII locale; set LC_ALL=C.UTF-8")
        parts = None if os.path.lexists(path) else split_member_path(path)
        whole = parts[0] if parts else path
        files = self._named(whole)
        if shown is not None and shown != path:
            own, instead = (
                os.fsencode(whole),
                os.fsencode(shown).removesuffix(os.fsencode(path[len(whole) :])),
            )
            files = (replace(f, listed_path=instead) if f.path == own else f for f in files)
        if parts:
            return (self.expander.one_member(container, parts[1]) for container in files)
        return self.expander.expand(files, path, is_cell=shown is not None)

    def _named(self, path: str) -> Iterator[InputFile]:
        if path.startswith(SCHEME) and self._store:
            missing = InputFile(os.fsencode(path), MISSING, error="no such file")
            return self._at_least_one(path, self._in_store(path), missing)
        if not is_url(os.fsencode(path)):
            return self._local(path)
        # Asking the server for each URL's version could take as long as the job, so only the
        # content can show a change.
        file = InputFile(os.fsencode(path), unknown_version_tag())
        return iter(() if self._filter.excludes(path) else [file])

    def _at_least_one(
        self, argument: str, files: Iterator[InputFile], otherwise: InputFile | None = None
    ) -> Iterator[InputFile]:
        """An argument that means no file is an error, unless the user has excluded its files."""
        excluded_before = self.skipped[EXCLUDED]
        if first := next(files, None):
            yield first
            yield from files
        elif self.skipped[EXCLUDED] == excluded_before:
            if otherwise is None:
                raise ShoalError(f"no image matches {argument}")
            yield otherwise


def _stamped_input(path: bytes, file: os.stat_result) -> InputFile:
    # Copying can keep a file's size and its modification time, but not its change time.
    times = file.st_mtime_ns & _64_BITS, file.st_ctime_ns & _64_BITS
    return InputFile(path, _STAMP.pack(file.st_size, file.st_ino, *times), size_bytes=file.st_size)


def _with_table_hint(file: InputFile) -> InputFile:
    if file.path.lower().endswith((b".csv", b".tsv", b".jsonl")) and file.version_tag != MISSING:
        return replace(file, error="not an image; to read the paths in a table, put @ before it")
    return file


def _file_identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
