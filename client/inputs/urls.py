"""The images at an fsspec URL: one file, a prefix, or a glob."""

import glob
import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.api.globs import GlobPattern
from shoal.client.errors import ShoalError
from shoal.vision.images.inputs import is_web

from .filters import InputFilter
from .walk import UnreadableFolder

# How the various file systems say which version of a file they hold.
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "last_modified")
# Beside the types that fsspec gives to entries, such as "file" and "directory".
_UNREADABLE = "unreadable folder"


def unknown_version_tag() -> bytes:
    """Make a tag that equals no other, so that the row of a changed file is not reused."""
    return os.urandom(16)


def list_url(url: str, input_filter: InputFilter) -> tuple[str | None, Iterator[InputFile]]:
    """Return the prefix that is searched, if there is one, and the files."""
    if is_web(os.fsencode(url)):
        # Asking for its version would take a second request, which a signed URL may refuse.
        return None, _unless_excluded(url, {}, input_filter)
    import fsspec

    with _as_shoal_error(url):
        system, path = fsspec.url_to_fs(url)
        # fsspec keeps listings for as long as the process lives.
        system.invalidate_cache()
        # What exists is taken at its word, even if its name looks like a glob.
        is_glob = glob.has_magic(path) and not system.exists(path)
        is_file = not is_glob and system.isfile(path)
        info = system.info(path) if is_file else {}
    url_of = _url_maker(url, system, path)
    folder = os.path.dirname(path) if is_file else _before_glob(path) if is_glob else path
    # The source of an archive's members is the folder of that archive, which is found later.
    root = None if "::" in url else url_of(f"{folder.rstrip('/')}/")
    if is_file:
        return root, _unless_excluded(url, info, input_filter)

    def files() -> Iterator[InputFile]:
        with _as_shoal_error(url):
            found = _search(system, folder, path if is_glob else None)
        for name in sorted(found, key=lambda name: name.split("/")):
            entry = found[name]
            if entry["type"] == "directory" or input_filter.hides(f"/{name}", f"/{folder}"):
                continue
            if entry["type"] == _UNREADABLE:
                yield UnreadableFolder(url_of(name), entry["error"]).as_input()
            elif input_filter.accepts(name, path if is_glob else ""):
                yield _input(url_of(name), entry)

    return root, files()


def _unless_excluded(
    url: str, info: dict[str, Any], input_filter: InputFilter
) -> Iterator[InputFile]:
    if not input_filter.excludes(url):
        yield _input(url, info)


def _input(url: str, info: dict[str, Any]) -> InputFile:
    size_bytes = info.get("size") if isinstance(info.get("size"), int) else None
    etag = str(info.get("ETag") or info.get("etag") or "")
    checksum = hashlib.sha256(etag.encode()).digest()[:8] if etag else b""
    return InputFile(os.fsencode(url), _version_tag(info), size_bytes=size_bytes, checksum=checksum)


@contextmanager
def _as_shoal_error(url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ShoalError(f"cannot read {url}: {error}. Shoal's s3 extra adds S3.") from error
    except FileNotFoundError as error:
        raise ShoalError(f"cannot read {url}: {error.__cause__ or 'it does not exist'}") from error
    except Exception as error:  # each file system has errors of its own
        raise ShoalError(f"cannot read {url}: {error}") from error


def _url_maker(url: str, system: Any, path: str) -> Callable[[str], str]:
    """Return a function from a path in the file system to its URL.

    fsspec's own drops the user, the host, the port, and the archive after `::`.
    """
    own, separator, container = url.partition("::")
    scheme, _, rest = own.partition("://")
    rest, path = rest.rstrip("/"), path.strip("/")
    if not rest.endswith(path):  # a relative path, which fsspec has made absolute
        return lambda name: f"{system.unstrip_protocol(name)}{separator}{container}"
    server = rest.removesuffix(path)
    if server and not server.endswith("/"):
        server += "/"
    return lambda name: f"{scheme}://{server}{name.lstrip('/')}{separator}{container}"


def _search(system: Any, folder: str, pattern: str | None) -> dict[str, dict[str, Any]]:
    """Return what is below the folder and, if there is a pattern, matches it."""
    from fsspec import AbstractFileSystem

    # File systems with real folders share this `find`, which leaves out what it cannot list.
    if type(system).find is AbstractFileSystem.find:
        return _walk(system, folder, pattern or os.path.join(glob.escape(folder), "**"))
    return dict(system.glob(pattern, detail=True) if pattern else system.find(folder, detail=True))


def _walk(system: Any, top: str, pattern: str) -> dict[str, dict[str, Any]]:
    """Return what `find` or `glob` would, and an entry for each folder that cannot be listed."""
    from fsspec.utils import glob_translate

    root = top or system.root_marker
    wanted = re.compile(glob_translate(pattern))
    folders_wanted = GlobPattern(pattern.split("/"), sees_hidden=True)
    most_slashes = math.inf if "**" in pattern else pattern.count("/")
    found: dict[str, dict[str, Any]] = {}
    folders = [root]
    while folders:
        folder = folders.pop()
        try:
            entries = system.ls(folder, detail=True)
        except OSError as error:
            if folder != root or not isinstance(error, FileNotFoundError):
                found[folder] = {"type": _UNREADABLE, "error": error}
            continue
        for entry in entries:
            name = entry["name"].rstrip("/")
            if entry["type"] == "directory":
                may_match = name.count("/") < most_slashes and folders_wanted.reaches_into(name)
                if may_match and name != folder:
                    folders.append(name)
            elif wanted.match(name):
                found[name] = entry
    return found


def _before_glob(path: str) -> str:
    return "/".join(takewhile(lambda part: not glob.has_magic(part), path.rstrip("/").split("/")))


def _version_tag(info: dict[str, Any]) -> bytes:
    versions = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    if not versions:
        return unknown_version_tag()
    return hashlib.sha256(repr([info.get("size"), versions]).encode()).digest()[:16]
