"""Opening an input, whether it is a local file or a URL."""

import errno
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from shoal.vision.records import Result

RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf"),
    *(".rw2", ".rwl", ".pef", ".srw", ".3fr", ".iiq", ".erf", ".mrw", ".kdc", ".dcr", ".mef"),
)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif"),
    *(".tif", ".tiff", ".bmp", ".avif", ".heic", ".heif", ".hif", ".jxl"),
    *(".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm"),
    *RAW_SUFFIXES,
)
# An input's content is identified by this many bytes of its SHA-256.
DIGEST_BYTES = 16
MAX_ERROR_CHARS = 300
MAX_DOWNLOAD_BYTES = 1 << 30
TOO_LARGE = f"the file is over {MAX_DOWNLOAD_BYTES >> 30} GiB"

_URL = re.compile(rb"[a-zA-Z][a-zA-Z0-9+.-]+://")


class BadImage(Exception):
    """An input cannot be used. The text becomes its row's error."""


class Unreadable(BadImage):
    """An input's bytes could not be read, which may be the fault of its drive or server."""


class ServerBusy(Unreadable):
    """An input's server says that it cannot answer for now."""


def is_url(path: bytes) -> bool:
    return _URL.match(path) is not None


def is_web(url: bytes) -> bool:
    return url.lower().startswith((b"http://", b"https://"))


def container_of(path: bytes) -> bytes:
    """For a URL such as zip://a.jpg::photos.zip, the file that holds it. Otherwise the path."""
    return path.rpartition(b"::")[2] if is_url(path) and not is_web(path) else path


def locate(base: bytes, path: bytes) -> bytes:
    """Make the path absolute; or in a URL, that of the local file which holds it."""
    container = container_of(path)
    if is_url(container):
        return path
    return path.removesuffix(container) + os.path.join(base, container)


def content_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def file_content_digest(file: BinaryIO) -> bytes:
    """Hash a whole file, and leave it at its start."""
    file.seek(0)
    digest = hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").digest()
    file.seek(0)
    return digest[:DIGEST_BYTES]


def over_pixel_limit(max_pixels: int) -> str:
    return f"over the limit of {max_pixels / 1e6:g} MP; --max-megapixels raises it"


def require_within_pixel_limit(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadImage(f"{width} x {height} pixels is {over_pixel_limit(max_pixels)}")


def is_read_error(error: Exception) -> bool:
    """Whether the disk is at fault. A damaged file can only make a decoder seek out of range."""
    return getattr(error, "errno", None) not in (None, errno.EINVAL)


def open_input(location: bytes) -> BinaryIO:
    with as_unreadable(location):
        if is_web(location):
            from .web import download  # slow to import, and most runs have no URL

            return download(os.fsdecode(location))
        return _download(os.fsdecode(location)) if is_url(location) else _open_local(location)


@contextmanager
def as_unreadable(location: bytes) -> Iterator[None]:
    """Turn whatever reading from the location raises into a `BadImage`."""
    try:
        yield
    except FileNotFoundError:
        dangling = os.path.islink(location)
        raise Unreadable("the link's target is missing" if dangling else "no such file") from None
    except OSError as error:
        # s3fs gives this number for SlowDown and ServiceUnavailable.
        fault = ServerBusy if error.errno == errno.EBUSY and is_url(location) else Unreadable
        raise fault(f"cannot read the file: {error.strerror or error}") from None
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

    system, path = fsspec.url_to_fs(url)
    # A size from an earlier listing would cut short a file that has grown since.
    system.invalidate_cache(path)
    with system.open(path, "rb") as remote:
        content = io.BytesIO()
        while chunk := remote.read(8 << 20):
            content.write(chunk)
            if content.tell() > MAX_DOWNLOAD_BYTES:
                raise BadImage(TOO_LARGE)
    content.seek(0)
    return content


def error_result(error: BadImage) -> Result:
    """Return the result of an input that failed, with its reason on one short line."""
    reason = " ".join(str(error).split())[:MAX_ERROR_CHARS]
    return Result(reason.encode(errors="backslashreplace").decode())
