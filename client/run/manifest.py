"""A run's inputs, in pages in a temporary file, so that no process ever holds them all."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import MAX_INPUTS
from shoal.actors.inference.api.source_check import SourceGone, require_url
from shoal.actors.inference.formats import (
    SOURCE_TIMEOUT_S,
    InputFile,
    InputPage,
    KeptColumn,
    decode_page,
    encode_page,
)
from shoal.client.errors import ShoalError
from shoal.client.inputs.sources import Rooted, sources_of
from shoal.client.results.input_columns import InputColumns
from shoal.vision.images.inputs import container_of, is_url

PAGE_SIZE = 1000
# A page ends early once its inputs' content and kept columns take this much.
PAGE_CONTENT_BYTES = 4 << 20
# How much content is listed before the model is prepared. Listing then keeps pace with the workers.
AHEAD_BYTES = 32 << 20


def in_parts(inputs: Iterable[Rooted]) -> Iterator[list[Rooted]]:
    """Group inputs into lists that fit a page."""
    part: list[Rooted] = []
    size_bytes = 0
    for rooted in inputs:
        part.append(rooted)
        file = rooted[1]
        if file.content or file.kept:
            size_bytes += len(file.content or b"") + len(file.kept)
        if len(part) == PAGE_SIZE or size_bytes >= PAGE_CONTENT_BYTES:
            yield part
            part, size_bytes = [], 0
    if part:
        yield part


class InputManifest:
    """Lists the inputs as they are needed. Its methods raise `OSError` if the disk is full."""

    def __init__(
        self,
        inputs: Iterable[Rooted],
        folder: Path,
        kept_columns: Callable[[], tuple[KeptColumn, ...]],
        on_count: Callable[[int], None],
    ) -> None:
        self._parts, self._kept_columns, self._on_count = in_parts(inputs), kept_columns, on_count
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._ends = [0]
        # By number: the pages that have been listed ahead with their content.
        self._with_content: dict[int, InputPage] = {}
        self._is_reachable = cache(_is_reachable)
        self.total, self.columns = 0, InputColumns()

    def close(self) -> None:
        self._file.close()

    def list_ahead(self) -> None:
        """List all inputs, unless their content would fill the memory."""
        held_bytes = 0
        while held_bytes < AHEAD_BYTES and (page := self._list_page()):
            if size_bytes := sum([len(file.content) for file in page.files if file.content]):
                self._with_content[len(self._ends) - 2] = page
                held_bytes += size_bytes

    def listed(self) -> Iterator[InputPage]:
        """Yield the pages that have been listed so far."""
        for number in range(len(self._ends) - 1):
            yield self._with_content.get(number) or decode_page(self._read(number))

    def take_listed(self) -> Iterator[InputPage]:
        """Yield the pages that have been listed so far, and stop holding their content."""
        for number, page in enumerate(self.listed()):
            self._with_content.pop(number, None)
            yield page

    def rest(self) -> Iterator[InputPage]:
        return iter(self._list_page, None)

    def stored(self) -> Iterator[tuple[InputPage, bytes]]:
        """Yield every page without content, and also encoded without its kept columns."""
        for number in range(len(self._ends) - 1):
            page = decode_page(encoded := self._read(number))
            if page.kept_columns:
                files = tuple(replace(file, kept=b"") for file in page.files)
                encoded = encode_page(replace(page, files=files, kept_columns=()))
            yield page, encoded

    def _read(self, number: int) -> bytes:
        start, end = self._ends[number : number + 2]
        return os.pread(self._file.fileno(), end - start, start)

    def _list_page(self) -> InputPage | None:
        if not (part := next(self._parts, None)):
            return None
        self.total += len(part)
        if self.total > MAX_INPUTS:
            raise ShoalError(f"a run takes at most {MAX_INPUTS:,} inputs; split them into several")
        self._on_count(self.total)
        own_roots, files = zip(*part, strict=True)
        roots = set(own_roots)
        if None in roots:
            roots.remove(None)
            urls = filter(is_url, (container_of(file.path) for root, file in part if root is None))
            # A server that was never there has not gone: its URLs are lines that do not exist.
            roots.update(filter(self._is_reachable, sources_of(urls, len(part))))
        page = InputPage(os.getcwdb(), files, tuple(sorted(roots)), self._kept_columns())
        self.columns.add(page)
        self._file.write(encode_page(replace(page, files=_without_content(files))))
        self._file.flush()
        self._ends.append(self._file.tell())
        return page


def _without_content(files: Iterable[InputFile]) -> tuple[InputFile, ...]:
    return tuple([file if file.content is None else replace(file, content=None) for file in files])


def _is_reachable(url: bytes) -> bool:
    try:
        require_url(url, SOURCE_TIMEOUT_S)
    except SourceGone:
        return False
    return True
