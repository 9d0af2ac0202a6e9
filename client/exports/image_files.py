"""Putting rows' images into folders, as links or copies. Nothing that is there is replaced."""

import hashlib
import io
import os
import re
import shutil
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from shoal.client.errors import ShoalError
from shoal.client.inputs.walk import EXPORT_MARK
from shoal.client.outputs.drafts import create_draft, remove_abandoned_drafts
from shoal.client.query.columns import StoredRow
from shoal.vision.images.decode import FORMATS, EncodedImage
from shoal.vision.images.inputs import IMAGE_SUFFIXES, file_content_digest

from .export import NotExported, ResultsExport

# With room for a hash and a suffix.
MAX_NAME_BYTES = 200
FRAME_QUALITY = 95
_UNFIT = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')


class ImageFiles:
    def __init__(self, export: ResultsExport) -> None:
        assert export.place
        self._export, self._images, self.root = export, export.results.images, export.place
        if os.path.lexists(self.root) and not self.root.is_dir():
            raise ShoalError(f"cannot export to {self.root}: it is not a folder")
        self._folders: set[Path] = set()
        # By a name's key: the image that has it, as a hash of its full path.
        self._owners: dict[bytes, bytes] = {}

    def folder(self, name: str) -> Path:
        """Return a folder directly within the export, and make it."""
        folder = self.root / name
        if folder not in self._folders:
            if folder.is_symlink():
                raise NotExported(f"{folder} is a link, which may lead out of {self.root}")
            if not self._export.dry_run:
                folder.mkdir(parents=True, exist_ok=True)
                remove_abandoned_drafts(folder)
                if not (self._folders or self._export.copy):
                    (self.root / EXPORT_MARK).write_text("links 1\n")
            self._folders.add(folder)
        return folder

    def put(self, stored: StoredRow, folder: Path, by_stem: bool = False) -> Path:
        """Put the row's image in the folder, and return its path there.

        If its name is another image's, it gets a hash of its full path. With `by_stem`, names that
        differ only in their suffixes count as one.
        """
        source = self._images.local_file(stored) if stored.row.frame is None else None
        identity = f"{self._images.full_path(stored)}#{stored.row.frame}"
        owner = hashlib.sha256(os.fsencode(identity)).digest()[:8]
        with self._open(stored) as content:
            stem, suffix = _name_of(stored, content)
            for name in (stem, f"{stem}-{owner.hex()[:6]}", f"{stem}-{owner.hex()}"):
                path = folder / (name + suffix)
                key = os.fsencode(f"{folder.name}/{name if by_stem else path.name}".casefold())
                if self._owners.get(key, owner) != owner:
                    continue
                if not os.path.lexists(path) or _holds(path, source, content):
                    self._owners[key] = owner
                    self._write(content, source, path)
                    return path
        raise NotExported(f"other files in {folder} have its name")

    def _write(self, content: BinaryIO, source: Path | None, path: Path) -> None:
        """The path is free, or has this image. With `--copy`, a copy takes the place of a link."""
        is_new = not os.path.lexists(path) or (self._export.copy and path.is_symlink())
        if is_new and not self._export.dry_run:
            if source and not self._export.copy:
                _link(source, path)
            else:
                _copy(content, source, path)
        self._export.count_file(path, is_new)

    def _open(self, stored: StoredRow) -> BinaryIO:
        file = self._images.open(stored)
        if stored.row.frame is None:
            return file
        with file:
            picture = EncodedImage(file, self._images.options.max_pixels).decode()
        picture.save(encoded := io.BytesIO(), "JPEG", quality=FRAME_QUALITY)
        return encoded


def safe_name(text: str) -> str:
    """Return a name that is valid on any file system, and is neither hidden nor a path."""
    name = _UNFIT.sub("_", unicodedata.normalize("NFC", text))
    name = os.fsencode(name)[:MAX_NAME_BYTES].decode(errors="ignore").strip()
    return re.sub(r"^\.|\.$", "_", name) or "_"


def write_new(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write a file so that it is never seen half-written."""
    descriptor, draft = create_draft(path.parent)
    try:
        with open(descriptor, "wb") as file:
            write(file)
            file.flush()
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _name_of(stored: StoredRow, content: BinaryIO) -> tuple[str, str]:
    path = stored.row.path or f"input-{stored.row.index}"
    if path.lower().startswith(("http://", "https://")) and "::" not in path:
        path = unquote(urlsplit(path).path)
    container, _, member = path.rpartition("::")
    stem, suffix = os.path.splitext(os.path.basename(member))
    if stored.row.frame is not None:
        return f"{safe_name(stem)}-frame-{stored.row.frame:06}", ".jpg"
    if container.lower().endswith(".parquet"):
        stem = f"{Path(container).stem}-{stem}"
    if suffix.lower() not in IMAGE_SUFFIXES:
        stem, suffix = stem + suffix, _suffix_of(content)
    return safe_name(stem), suffix


def _suffix_of(content: BinaryIO) -> str:
    from PIL import Image

    with suppress(OSError, Image.DecompressionBombError):
        format = (Image.open(content, formats=FORMATS).format or "").lower()
        return ".jpg" if format in ("jpeg", "mpo") else f".{format}"
    return ""


def _holds(path: Path, source: Path | None, content: BinaryIO) -> bool:
    """Whether the path is this image already: a link to it, or a copy."""
    with suppress(OSError):
        if source and path.samefile(source):
            return True
        is_copy = path.is_file() and not path.is_symlink()
        if is_copy and path.stat().st_size == content.seek(0, os.SEEK_END):
            with path.open("rb") as file:
                return file_content_digest(file) == file_content_digest(content)
    return False


def _link(source: Path, path: Path) -> None:
    try:
        path.symlink_to(os.path.realpath(source))
    except PermissionError as error:
        raise NotExported(
            f"cannot make the link {path}: {error.strerror}; if its drive has no links, pass --copy"
        ) from None


def _copy(content: BinaryIO, source: Path | None, path: Path) -> None:
    content.seek(0)
    write_new(path, lambda file: shutil.copyfileobj(content, file))
    if source:
        status = source.stat()
        with suppress(OSError):  # some drives keep no times
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
