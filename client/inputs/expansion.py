"""Replacing each archive, data set and video in a listing by the images in it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import filterfalse, repeat
from typing import BinaryIO

from msgspec.structs import replace

from shoal.actors.inference.formats import MISSING, InputFile, KeptColumn
from shoal.client.errors import ShoalError, UsageError
from shoal.client.options import Options
from shoal.vision.containers.members import (
    CONTAINER_SUFFIXES,
    MAX_MEMBERS,
    TOO_MANY_MEMBERS,
    ContainerType,
    Entry,
    ParquetRow,
    container_type,
)
from shoal.vision.containers.parquet_files import ParquetImages
from shoal.vision.containers.tar_files import list_tar
from shoal.vision.containers.zip_files import list_zip
from shoal.vision.images.inputs import (
    IMAGE_SUFFIXES,
    BadImage,
    Unreadable,
    as_unreadable,
    container_of,
    error_result,
    is_url,
    is_web,
)
from shoal.vision.images.ranges import open_seekable
from shoal.vision.images.video_listing import list_frames

from .content import OpenBlob, require_source
from .filters import InputFilter
from .kept import declared_column, pack_kept
from .member_cache import MemberCache
from .member_index import MemberIndex
from .table_columns import in_words, named_column
from .tables import arrow_rows
from .urls import unknown_version_tag

SEPARATOR = "::"
_IMAGE_ENDINGS = {end[-4:].encode() for one in IMAGE_SUFFIXES for end in (one, one.upper())}
_MEMBER_PATH = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, CONTAINER_SUFFIXES))})){SEPARATOR}(.+)", re.I | re.S
)


def split_member_path(path: str) -> tuple[str, str] | None:
    """Split a row's path, such as a.zip::x.jpg, into its container and its member."""
    match = _MEMBER_PATH.fullmatch(path) if SEPARATOR in path else None
    is_chained_url = path.lower().startswith(("zip://", "tar://"))
    return (match[1], match[2]) if match and not is_chained_url else None


class Expander:
    def __init__(
        self,
        options: Options,
        input_filter: InputFilter,
        open_blob: OpenBlob | None,
        on_kept: Callable[[KeptColumn], None],
    ) -> None:
        self._options, self._filter = options, input_filter
        self._open_blob, self._on_kept = open_blob, on_kept
        self.cache: MemberCache | None = None
        self._index, self._url_tag = MemberIndex(), unknown_version_tag()

    def expand(
        self, files: Iterable[InputFile], named: str | None = None, is_cell: bool = False
    ) -> Iterator[InputFile]:
        """Pass the files on, with images in place of containers.

        `named` is the path that the user gave, if that is one of them. The options that name a
        table's columns are not for a data set in the cell of another table.
        """
        for file in files:
            # Only a URL that was named has no size, and it may end in a query.
            is_plain = file.size_bytes is not None and file.path[-4:] in _IMAGE_ENDINGS
            found = None if is_plain else _type_of(file.path)
            if not found or file.error or file.version_tag == MISSING:
                yield file
            else:
                members = self._members(file, found, os.fsdecode(file.path) == named, is_cell)
                yield from filterfalse(self._filter.excludes_member, members)

    def one_member(self, container: InputFile, name: str) -> InputFile:
        path = container.row_path + os.fsencode(SEPARATOR + name)
        # A listed URL has a new tag each time that it is named.
        known = replace(container, version_tag=b"") if is_url(container.path) else container
        find = self._index.members_of(replace(known, kept=b""), self._all_members)
        if member := find(path):
            return replace(member, version_tag=known.version_tag or self._url_tag)
        fault = find(container.row_path)
        why = fault.error if fault else None
        if container.version_tag == MISSING:
            why = "no such file"
        return InputFile(container.path, MISSING, error=why or "no such member", listed_path=path)

    def _all_members(self, container: InputFile) -> Iterator[InputFile]:
        return self.expand([container], os.fsdecode(container.path), is_cell=True)

    def _members(
        self, file: InputFile, found: ContainerType, is_named: bool, is_cell: bool
    ) -> Iterator[InputFile]:
        has_opened = False

        def open_container() -> BinaryIO:
            nonlocal has_opened
            blob, open_blob = file.blob, self._open_blob
            opened = open_blob(blob) if blob and open_blob else open_seekable(file.path)
            has_opened = True
            return opened

        try:
            if found == "parquet":
                yield from self._data_set(file, open_container, is_named, is_cell)
            else:
                yield from self._inputs_for(file, self._entries(file, found, open_container))
        except BadImage as error:
            # A URL that never opened is a bad line of a list, and no server that has gone.
            may_have_gone = has_opened or file.blob or not is_url(file.path)
            if isinstance(error, Unreadable) and may_have_gone and not self._options.skip_missing:
                require_source(file, error)
            yield replace(file, error=error_result(error).error, blob=None)

    def _entries(
        self, file: InputFile, found: ContainerType, open_container: Callable[[], BinaryIO]
    ) -> Iterator[Entry]:
        every_s, is_slow = self._options.every, is_web(file.path)
        listers: dict[str, Callable[[BinaryIO], Iterator[Entry]]] = {
            "zip": list_zip,
            "tar": partial(list_tar, is_wanted=_is_image, is_slow_to_reread=is_slow),
            "video": partial(list_frames, every_s=every_s),
        }

        def read() -> Iterator[Entry]:
            try:
                with open_container() as opened, as_unreadable(file.path):
                    yield from listers[found](opened)
            except Unreadable:
                raise
            except BadImage as error:  # damage in the file itself is cached like any entry
                yield Entry(b"", error=str(error))

        if self.cache is None or found == "zip" or not file.version_tag:
            return read()
        facts = os.path.abspath(file.path), file.version_tag, every_s if found == "video" else None
        return self.cache.entries(facts, read)

    def _inputs_for(self, file: InputFile, entries: Iterator[Entry]) -> Iterator[InputFile]:
        prefix = file.row_path + SEPARATOR.encode()
        for count, entry in enumerate(entries, 1):
            if count > MAX_MEMBERS:
                raise BadImage(TOO_MANY_MEMBERS)
            if entry.name and not self._filter.accepts_member(os.fsdecode(entry.name)):
                continue
            yield InputFile(
                file.path,
                file.version_tag,
                None if entry.error else file.blob,
                entry.error and error_result(BadImage(entry.error)).error,
                listed_path=prefix + entry.name if entry.name else file.listed_path,
                size_bytes=getattr(entry.member, "size_bytes", None),
                member=entry.member,
                digest=entry.digest,
                kept=file.kept,
                content=entry.content,
            )

    def _data_set(
        self, file: InputFile, open_container: Callable[[], BinaryIO], is_named: bool, is_cell: bool
    ) -> Iterator[InputFile]:
        name = os.fsdecode(file.path)
        with open_container() as opened:
            with as_unreadable(file.path):
                parquet = ParquetImages(opened)
                columns = parquet.image_columns()
            if not columns and not is_named:
                self._filter.skipped[".parquet"] += 1
                return
            if len(columns) > 1 and not (is_named or self._options.path_column):
                raise BadImage(f"name its column of images with --path-column: {in_words(columns)}")
            column = self._image_column(parquet, columns, name, is_cell)
            if parquet.rows > MAX_MEMBERS:
                raise BadImage(f"the data set has over {MAX_MEMBERS:,} rows; split it")
            kept = repeat(file.kept) if is_cell else self._kept_values(parquet, name)
            for number, values in zip(range(parquet.rows), kept, strict=False):
                path = b"%s%s%d" % (file.row_path, SEPARATOR.encode(), number)
                member = ParquetRow(column, number)
                yield InputFile(
                    file.path,
                    file.version_tag,
                    file.blob,
                    listed_path=path,
                    member=member,
                    kept=values,
                )

    def _image_column(
        self, parquet: ParquetImages, columns: list[str], name: str, is_cell: bool
    ) -> str:
        if self._options.path_column and not is_cell:
            chosen = named_column(parquet.schema.names, self._options.path_column, name)
            columns = [chosen] if parquet.can_hold_images(chosen) else []
        if not columns:
            raise ShoalError(
                f"{name} has no column with images in it. If it lists their paths, write @{name}"
            )
        if len(columns) > 1:
            raise UsageError(
                f"{name} has several columns of images.\n"
                f"Name one with --path-column: {in_words(columns)}"
            )
        return columns[0]

    def _kept_values(self, parquet: ParquetImages, name: str) -> Iterator[bytes]:
        kept = {key: named_column(parquet.schema.names, key, name) for key in self._options.keep}
        if not kept:
            return repeat(b"")
        for key, column in kept.items():
            self._on_kept(declared_column(key, parquet.schema.field(column).type))
        columns = [*dict.fromkeys(kept.values())]
        batches = parquet.file.iter_batches(1024, columns=columns, use_threads=False)
        return (
            pack_kept({key: row[column] for key, column in kept.items()}, f"row {n:,} of {name}")
            for n, row in enumerate(arrow_rows(batches, name))
        )


def _is_image(name: bytes) -> bool:
    return os.fsdecode(name).lower().endswith(IMAGE_SUFFIXES)


def _type_of(path: bytes) -> ContainerType | None:
    if container_of(path) != path:  # fsspec's own form, such as zip://x.jpg::a.zip
        return None
    return container_type(os.fsdecode(path.partition(b"?")[0] if is_web(path) else path))
