"""Gathering a job's inputs into pages, and hashing those that are uploaded."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle

from msgspec.structs import replace

from shoal.actors.inference.api.source_check import require_readable_folder_of
from shoal.actors.inference.formats import MISSING, RESULT_BYTES, InputFile, KeptColumn
from shoal.actors.replication.api.upload import UploadItem
from shoal.actors.replication.messages import MAX_BATCH_FILES
from shoal.client.inputs.content import ContentReader, is_handed_over, without_rereadable_content
from shoal.client.inputs.sources import FolderGone, Rooted, as_folder_gone, sources_of
from shoal.client.reuse.duplicates import DuplicateFinder
from shoal.client.run.manifest import PAGE_CONTENT_BYTES, PAGE_SIZE
from shoal.client.store.blobs import upload_item_of_bytes, upload_item_of_file
from shoal.vision.images.inputs import is_url
from shoal.vision.records import Result

# The first page has few uploads, so that work starts at once.
FIRST_UPLOADS = 16
# A page ends when its uploads that are held in memory reach `HELD_BYTES`, or when all its uploads
# reach `PAGE_BYTES`.
HELD_BYTES = 16 << 20
PAGE_BYTES = 256 << 20
# `--count` repeats up to this many inputs from memory. More are listed again for each round.
REMEMBERED = 20_000

# An input, with the row that an earlier job has for it, if any.
Planned = tuple[bytes | None, InputFile, Result | None]


@dataclass
class PendingPage:
    """A page that is being filled, in the user's order."""

    skip_missing: bool = False
    files: list[InputFile] = field(default_factory=list)
    roots: set[bytes] = field(default_factory=set)
    rootless: list[bytes] = field(default_factory=list)
    kept_columns: tuple[KeptColumn, ...] = ()
    # The files that are to be uploaded, by digest.
    upload_items: dict[bytes, UploadItem] = field(default_factory=dict)
    # By place: an earlier job's row; and the index of an identical input, in the user's order.
    reused: dict[int, Result] = field(default_factory=dict)
    originals: dict[int, int] = field(default_factory=dict)
    # Whether it has frames of a video that the page before is uploading.
    shares_upload: bool = False
    blobs: int = 0
    held_bytes: int = 0
    size_bytes: int = 0
    # Of its kept columns, and of its reused rows.
    kept_bytes: int = 0
    reused_bytes: int = 0

    def add(self, root: bytes | None, file: InputFile, reused: Result | None = None) -> None:
        if reused:
            self.reused[len(self.files)] = reused
            self.reused_bytes += reused.size_bytes
        elif file.blob:
            self.blobs += 1
        elif root is not None:
            self.roots.add(root)
        elif not file.error and file.version_tag != MISSING:
            self.rootless.append(file.path)
        self.kept_bytes += len(file.kept)
        self.files.append(file if file.content is None else replace(file, content=None))

    def add_upload(self, upload_item: UploadItem, is_counted: bool = True) -> None:
        if upload_item.blob.digest in self.upload_items:
            return
        self.upload_items[upload_item.blob.digest] = upload_item
        self.shares_upload |= not is_counted
        if is_counted:
            self.size_bytes += upload_item.blob.size_bytes
            if isinstance(upload_item.content, bytes):
                self.held_bytes += upload_item.blob.size_bytes

    def is_full(self, is_first: bool) -> bool:
        is_heavy = self.held_bytes >= HELD_BYTES or self.size_bytes >= PAGE_BYTES
        is_long = self.kept_bytes >= PAGE_CONTENT_BYTES or self.reused_bytes >= RESULT_BYTES
        most_blobs = FIRST_UPLOADS if is_first and self.upload_items else MAX_BATCH_FILES
        return is_heavy or is_long or self.blobs >= most_blobs or len(self.files) >= PAGE_SIZE

    def all_roots(self) -> tuple[bytes, ...]:
        return tuple(sorted(self.roots | sources_of(self.rootless, len(self.files))))

    def require_source(self, file: InputFile) -> None:
        """Raise `FolderGone` if that is why a file could not be read for its upload."""
        if file.path and file.version_tag != MISSING and not self.skip_missing:
            with as_folder_gone():
                require_readable_folder_of(file.path)


@dataclass
class PageBuilder:
    reader: ContentReader
    # Whether local files are uploaded, and not read in place.
    uploads: bool = False
    skip_missing: bool = False
    finds_duplicates: bool = False
    kept_columns: Callable[[], tuple[KeptColumn, ...]] = tuple
    # The last video that was hashed for its upload.
    _video: tuple[bytes, UploadItem] | None = None

    def pages(self, inputs: Iterable[Planned], first_index: int = 0) -> Iterator[PendingPage]:
        page, is_first = PendingPage(self.skip_missing), True
        try:
            with closing(DuplicateFinder(self.reader)) as finder:
                for index, (root, file, reused) in enumerate(inputs, first_index):
                    if not reused:
                        file = self._with_blob(file, page)
                    if self.finds_duplicates and not reused:
                        original, file = finder.original_of(index, file)
                        page.originals |= {} if original is None else {len(page.files): original}
                    page.add(root, file, reused)
                    page.kept_columns = self.kept_columns()
                    if page.is_full(is_first):
                        yield page
                        page, is_first = PendingPage(self.skip_missing), False
        except FolderGone:
            # With these files in the job, the next `submit` can tell if their folder is still away.
            if page.files:
                yield page
            raise
        if page.files:
            yield page

    def _with_blob(self, file: InputFile, page: PendingPage) -> InputFile:
        """Give a blob to an input that the nodes cannot read where it is."""
        is_uploaded = self.uploads and not (file.blob or is_url(file.path))
        if file.error or not (is_uploaded or is_handed_over(file)):
            return file
        if file.content is None and (file.frame or not file.member):
            return self._hashed(file, page)
        file = self.reader.loaded(file)
        if file.content is None:
            return file
        page.add_upload(upload_item := upload_item_of_bytes(file.content))
        return replace(file, blob=upload_item.blob, is_extracted=True, content=None)

    def _hashed(self, file: InputFile, page: PendingPage) -> InputFile:
        if file.frame and self._video and self._video[0] == file.path:
            page.add_upload(self._video[1], is_counted=False)
            return replace(file, blob=self._video[1].blob)
        try:
            if not stat.S_ISREG(os.stat(file.path).st_mode):
                return replace(file, error="not a regular file")
            upload_item = upload_item_of_file(os.fsdecode(file.path))
        except OSError as error:
            page.require_source(file)
            if isinstance(error, FileNotFoundError):
                return replace(file, error="no such file")
            return replace(file, error=f"cannot read the file: {error.strerror or error}")
        self._video = (file.path, upload_item) if file.frame else None
        page.add_upload(upload_item)
        return replace(file, blob=upload_item.blob)


def all_new(inputs: Iterable[Rooted]) -> Iterator[Planned]:
    return ((root, file, None) for root, file in inputs)


def repeated(first: Iterator[Rooted], again: Callable[[], Iterator[Rooted]]) -> Iterator[Rooted]:
    """Repeat the inputs for ever, unless there are none."""
    inputs = first
    while True:
        seen: list[Rooted] = []
        for root, file in inputs:
            if len(seen) <= REMEMBERED:
                seen.append((root, without_rereadable_content(file)))
            yield root, file
        if len(seen) <= REMEMBERED:
            yield from cycle(seen)
            return
        inputs = again()
