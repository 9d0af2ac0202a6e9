"""Finding the image that a row names, so that it can be read again.

A job's row comes with its input. A run keeps its inputs in `FILE.shoal/`, with the offsets of
archives' members and videos' frames. Without either, or once a container has changed, there is only
the row's path, and its container is listed again.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.messages import BlobRef
from shoal.client.errors import ShoalError, public_errors
from shoal.client.inputs.content import ContentReader
from shoal.client.inputs.expansion import SEPARATOR, split_member_path
from shoal.client.inputs.filters import InputFilter
from shoal.client.inputs.listing import Listing
from shoal.client.jobs.stored_inputs import StoredInputs
from shoal.client.options import Options
from shoal.client.results.run_record import RunRecord
from shoal.client.results.types import Row
from shoal.client.reuse.row_file import RowFileInputs
from shoal.client.run.run_folder import FINISHED_ROWS, state_path
from shoal.client.store.select import SCHEME
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection
from shoal.vision.images.inputs import BadImage, Unreadable, is_url, locate

from .columns import IDENTITY, StoredRow
from .row_groups import RowGroups

# How many rows show which folder relative paths start from.
SAMPLE_ROWS = 20
LISTED_CONTAINERS = 64
_STORE = SCHEME.encode()

# By a member's name and a frame's number.
Members = dict[tuple[str, int | None], InputFile]


class RowImages:
    """Several threads may use it."""

    def __init__(
        self,
        groups: RowGroups,
        record: RunRecord,
        path: Path | None,
        connection: Callable[[], Connection],
    ) -> None:
        self._groups, self._record, self._path = groups, record, path
        self._connection = connection
        self.options = Options(**record.options_among("max_megapixels", "bits", "every"))
        self._reader = ContentReader(self._open_blob, max_pixels=self.options.max_pixels)
        self._run_inputs: RowFileInputs | None = None
        if path:
            with suppress(OSError):
                finished = state_path(Path(os.path.realpath(path))) / FINISHED_ROWS
                self._run_inputs = RowFileInputs(finished)
        self._members_of = lru_cache(LISTED_CONTAINERS)(self._list_members)
        self._listing = threading.Lock()

    def close(self) -> None:
        self._reader.close()
        if self._run_inputs:
            self._run_inputs.close()

    @cached_property
    def base(self) -> bytes:
        """The folder that relative paths start from, even if it has moved with the results."""
        sample = map(self._listed, islice(self._groups.all_rows(IDENTITY), SAMPLE_ROWS))
        files, recorded = [file for file in sample if file.path], self._record.working_folder
        base = os.fsencode(recorded)
        if recorded and any(os.path.exists(locate(base, file.path)) for file in files):
            return base

        def found_in(folder: bytes) -> int:
            return sum(_is_still_in(folder, file) for file in files)

        beside = self._path.absolute().parents[:2] if self._path else ()
        # Another collection may have the same names, so the working folder is a last resort.
        folders = [recorded, *map(str, beside)] if recorded else [*map(str, beside), os.getcwd()]
        return max(map(os.fsencode, folders), key=found_in)

    def input_of(self, stored: StoredRow) -> InputFile:
        """Return the row's input, with an absolute path. That is empty for an image from memory."""
        file = self._listed(stored)
        return replace(file, path=locate(self.base, file.path)) if file.path else file

    def full_path(self, stored: StoredRow) -> str:
        """Return the path that names the row's image from any folder. A frame's is its video's."""
        path = os.fsdecode(self.input_of(stored).path)
        name = member_name(stored.row)
        return os.path.normpath(path) + name if path.startswith("/") else path + name

    def local_file(self, stored: StoredRow) -> Path | None:
        """Return the image's file or its video, unless it is in an archive or at a URL."""
        path = self.input_of(stored).path.removeprefix(b"file://")
        is_local = path and not is_url(path) and not member_name(stored.row)
        return Path(os.fsdecode(path)) if is_local else None

    def open(self, stored: StoredRow) -> BinaryIO:
        """Open the row's image. A video's frame comes as a PPM file. Raises `BadImage`."""
        fault: BadImage = Unreadable("the image was given in memory, so there is no file to read")
        for file in self._ways_to(stored):
            try:
                return self._reader.open(file)
            except BadImage as error:
                fault = error
        raise fault

    def open_output(self, row: Row) -> BinaryIO:
        """Open the picture or the mask that the model made. Raises `BadImage`."""
        if not row.output:
            raise BadImage("the row has no output image")
        return self._reader.open(self._whole_file(os.fsencode(row.output)), self.base)

    def _listed(self, stored: StoredRow) -> InputFile:
        if stored.packed_input:
            return msgspec.msgpack.decode(stored.packed_input, type=InputFile)
        row, path = stored.row, stored.row.path or ""
        known = self._run_inputs.input_at(row.index) if self._run_inputs else None
        # The user may have edited the file, and a CSV file has ./ before some names.
        spellings = os.fsencode(path), os.fsencode(path.removeprefix("./"))
        frame = known.frame.number if known and known.frame else None
        if known and known.row_path in spellings and frame == row.frame:
            return known
        return InputFile(os.fsencode(path.removesuffix(member_name(row))), b"")

    def _ways_to(self, stored: StoredRow) -> Iterator[InputFile]:
        file, key = self.input_of(stored), (member_name(stored.row), stored.row.frame)
        if file.blob:
            yield file
        if not file.path:
            return
        # An upload is freed once it has a row, so its path is tried too.
        whole = self._whole_file(file.path)
        if file.member or not is_member(stored):
            yield replace(whole, member=file.member, version_tag=file.version_tag)
        if is_member(stored):
            with self._listing:
                members = self._members_of(file.path, file_stamp(file.path))
            missing = "no such member" if members else "no such file"
            yield members.get(key) or replace(whole, error=missing)

    def _whole_file(self, path: bytes) -> InputFile:
        if not path.startswith(_STORE):
            return InputFile(path, b"")
        try:
            with public_errors():
                files = self._store().list(os.fsdecode(path), InputFilter())
                return next(files, InputFile(path, b"", error="no such file"))
        except ShoalError as error:
            return InputFile(path, b"", error=str(error).partition("\n")[0])

    def _list_members(self, container: bytes, stamp: bytes | None) -> Members:
        """`stamp` is only for the cache of this method's results."""
        # Without a record, it is unknown which frames were chosen.
        every = self.options.every if self._record.model else 0
        options = Options(every=every, skip_missing=True)
        members: Members = {}
        with suppress(ShoalError), public_errors():
            store = self._store() if container.startswith(_STORE) else None
            for file in Listing([os.fsdecode(container)], set(), options, store):
                name = os.fsdecode(file.row_path.removeprefix(container))
                frame = file.frame.number if file.frame else None
                members[name, frame] = replace(file, content=None)
        return members

    def _store(self) -> StoredInputs:
        return StoredInputs(StoreSession(self._connection()))

    def _open_blob(self, blob: BlobRef) -> BinaryIO:
        return self._store().open(blob)


def _is_still_in(folder: bytes, file: InputFile) -> bool:
    """Whether the folder has a file of that name, and of that size if the run has noted it."""
    try:
        size_bytes = os.path.getsize(locate(folder, file.path))
    except (OSError, ValueError):
        return False
    return file.member is not None or file.size_bytes in (None, size_bytes)


def member_name(row: Row) -> str:
    """Return the end of a path such as a.zip::x.jpg, from its separator on; or else nothing."""
    parts = split_member_path(row.path or "")
    return SEPARATOR + parts[1] if parts else ""


def is_member(stored: StoredRow) -> bool:
    """Whether the row's image lies in an archive, a data set or a video."""
    return stored.row.frame is not None or bool(member_name(stored.row))


def file_stamp(path: bytes) -> bytes | None:
    """Return what changes whenever a local file does, or None if there is no such file."""
    try:
        file = os.stat(path)
    except (OSError, ValueError):
        return None
    return b"%d %d %d %d" % (file.st_size, file.st_ino, file.st_mtime_ns, file.st_ctime_ns)
