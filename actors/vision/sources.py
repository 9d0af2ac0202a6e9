"""Opening an input, whether a local file or a URL."""

import io
import os
import re
import stat
from typing import BinaryIO

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif"),
    *(".tif", ".tiff", ".bmp", ".avif", ".heic", ".heif", ".hif"),
)
MAX_DOWNLOAD_BYTES = 1 << 30
BUSY_STATUSES = 429, 502, 503, 504

_URL = re.compile(rb"[a-zA-Z][a-zA-Z0-9+.-]+://")


class BadImage(Exception):
    """The input's fault. The text is its row's reason."""


class Unreadable(BadImage):
    """Its bytes could not be had, which may be its source's fault."""


class ServerBusy(Unreadable):
    """Its server says that it cannot answer for now."""


def is_url(path: bytes) -> bool:
    return _URL.match(path) is not None


def locate(base: bytes, path: bytes) -> bytes:
    return path if is_url(path) else os.path.join(base, path)


def open_input(location: bytes) -> BinaryIO:
    try:
        return _download(os.fsdecode(location)) if is_url(location) else _open_local(location)
    except FileNotFoundError as error:
        # fsspec calls every refusal from a web server that.
        if (status := getattr(error.__cause__, "status", 404)) != 404:
            fault = ServerBusy if status in BUSY_STATUSES else Unreadable
            raise fault(f"its server answers with status {status}") from None
        dangling = os.path.islink(location)
        raise Unreadable("the link's target is missing" if dangling else "no such file") from None
    except OSError as error:
        raise Unreadable(f"cannot read the file: {error.strerror or error}") from None
    except BadImage:
        raise
    except Exception as error:  # each kind of URL has errors of its own
        raise Unreadable(f"cannot read the file: {str(error) or type(error).__name__}") from None


def _open_local(path: bytes) -> BinaryIO:
    # Opening a named pipe would wait for ever.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BadImage("not a regular file")
    return open(path, "rb")


def _download(url: str) -> BinaryIO:
    import fsspec

    # Unbuffered, the file comes as one stream, which any server can give.
    options = {"block_size": 0} if url.startswith("http") else {}
    with fsspec.open(url, "rb", expand=False, **options) as remote:
        content = io.BytesIO()
        while chunk := remote.read(8 << 20):
            content.write(chunk)
            if content.tell() > MAX_DOWNLOAD_BYTES:
                raise BadImage(f"the file is over {MAX_DOWNLOAD_BYTES >> 30} GiB")
    content.seek(0)
    return content
