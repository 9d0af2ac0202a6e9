"""Reading parts of a file that may be too large to fetch whole, wherever it is."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from .inputs import Unreadable, as_unreadable, is_url, is_web, open_input

# What is fetched at once from a server.
BUFFER_BYTES = 2 << 20


class RangeFile(io.RawIOBase):
    """A read-only file whose bytes come from a function of an offset and a size."""

    def __init__(
        self,
        read: Callable[[int, int], bytes],
        size_bytes: int | None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._read, self._size_bytes, self._on_close = read, size_bytes, on_close
        self._position = 0

    def buffered(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(self, BUFFER_BYTES))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size_bytes}[whence]
        if start is None:
            raise Unreadable("its server does not say how large it is; download it first")
        self._position = max(0, start + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = len(buffer)
        if self._size_bytes is not None:
            wanted = min(wanted, self._size_bytes - self._position)
        content = self._read(self._position, wanted) if wanted > 0 else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        if not self.closed:
            self._on_close()
        super().close()


def open_seekable(location: bytes) -> BinaryIO:
    """Open a path or a URL without fetching it. Raises `BadImage`, as a URL's reads do."""
    if not is_url(location):
        return open_input(location)
    with as_unreadable(location):
        if is_web(location):
            from .web import WebFile  # slow to import

            web = WebFile(os.fsdecode(location))
            return RangeFile(web.read, web.size_bytes, web.close).buffered()
        system, path = _file_system(location)
        system.invalidate_cache(path)
        size_bytes = system.size(path)
    return RangeFile(lambda *part: read_range(location, *part), size_bytes).buffered()


def read_range(location: bytes, offset: int, size_bytes: int) -> bytes:
    """Read part of a file that is not on a web server, in one request. Raises `BadImage`."""
    with as_unreadable(location):
        if is_url(location):
            system, path = _file_system(location)
            content: bytes = system.cat_file(path, start=offset, end=offset + size_bytes)
            return content
        with open_input(location) as file:
            file.seek(offset)
            return file.read(size_bytes)


def _file_system(url: bytes) -> tuple[Any, str]:
    import fsspec

    system, path = fsspec.url_to_fs(os.fsdecode(url))
    return system, path
