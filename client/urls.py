"""The images at an fsspec URL: one file, a prefix, or a glob."""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ..actors.inference.blobs import InputFile
from ..actors.vision.sources import IMAGE_SUFFIXES
from .errors import ShoalError
from .walking import HIDDEN, is_wanted

# How the various file systems say which version of a file they hold.
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "last_modified")


def unknown_stamp() -> bytes:
    """Matches no other, so that a row is never reused for a file that may have changed."""
    return os.urandom(16)


def url_root(url: str) -> str | None:
    """The prefix that is searched. None for the web, where nothing is."""
    if _is_web(url):
        return None
    root = _before_glob(url)
    return f"{os.path.dirname(root) if root.lower().endswith(IMAGE_SUFFIXES) else root}/"


def list_url(url: str, skipped: Counter[str]) -> Iterator[InputFile]:
    import fsspec

    try:
        system, path = fsspec.url_to_fs(url)
        if _is_web(url) or (not glob.has_magic(path) and system.isfile(path)):
            yield InputFile(os.fsencode(url), _stamp(system.info(path)))
            return
        found = (system.glob if glob.has_magic(path) else system.find)(path, detail=True)
    except ImportError as error:
        raise ShoalError(f"cannot read {url}: {error}. Shoal's s3 extra adds S3.") from error
    except FileNotFoundError as error:
        raise ShoalError(f"cannot read {url}: {error.__cause__ or 'it does not exist'}") from error
    except Exception as error:  # each file system has errors of its own
        raise ShoalError(f"cannot read {url}: {error}") from error
    root = _before_glob(path)
    for name in sorted(found, key=lambda name: name.split("/")):
        if found[name]["type"] == "directory":
            continue
        if "/." in name.removeprefix(root):
            skipped[HIDDEN] += 1
        elif is_wanted(name, skipped):
            yield InputFile(os.fsencode(system.unstrip_protocol(name)), _stamp(found[name]))


def _is_web(url: str) -> bool:
    return url.lower().startswith("http")


def _before_glob(path: str) -> str:
    return "/".join(takewhile(lambda part: not glob.has_magic(part), path.rstrip("/").split("/")))


def _stamp(info: dict[str, Any]) -> bytes:
    versions = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    if not versions:
        return unknown_stamp()
    return hashlib.sha256(repr([info.get("size"), versions]).encode()).digest()[:16]
