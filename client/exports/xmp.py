"""`--to xmp`: sidecar files with the labels as keywords. The photos themselves are not changed.

Lightroom looks for IMG_1.xmp beside IMG_1.CR2, and digiKam for IMG_1.CR2.xmp.
"""

import os
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from PIL import Image

from shoal.client.errors import ShoalError
from shoal.client.outputs.files import WholeFile
from shoal.client.query.columns import IDENTITY
from shoal.vision.images.decode import FORMATS
from shoal.vision.images.inputs import IMAGE_SUFFIXES, RAW_SUFFIXES

from .export import NotExported, ResultsExport
from .image_files import write_new
from .xmp_keywords import EMPTY_PACKET, UnusablePacket, keywords_in, with_keywords

MAX_SIDECAR_BYTES = 64 << 20
SUFFIX = ".xmp"


def export_xmp(export: ResultsExport) -> None:
    images, sidecars = export.results.images, Sidecars(export)
    # A video's frames share its sidecar.
    for photo, group in groupby(export.labelled_rows(), lambda pair: images.local_file(pair[0])):
        if photo is None:
            export.skipped["not a file of its own"] += sum(1 for _ in group)
            continue
        rows = list(group)
        with export.counting(rows[0][0], len(rows)):
            if not photo.exists():
                raise NotExported("no such file")
            for path in sidecars.of(photo):
                _add(export, path, photo, [label for _, labels in rows for label in labels])


class Sidecars:
    """Chooses the sidecars of photos."""

    def __init__(self, export: ResultsExport) -> None:
        self._export, self._names = export, export.sidecar_names
        self._files_in = lru_cache(64)(_files_by_stem)
        self._root = _common_folder(export) if export.place else None

    def of(self, photo: Path) -> list[Path]:
        """Return the sidecar files to write for a photo.

        By default these are its existing sidecars. If it has none, a RAW file gets Lightroom's
        name for one, and any other file digiKam's.
        """
        photo = Path(os.path.abspath(photo))
        folder = photo.parent
        if self._export.place and self._root:
            folder = self._export.place / folder.relative_to(self._root)
        short, long = (self._spelt(folder, stem) for stem in (photo.stem, photo.name))
        if self._names != "auto":
            return [short if self._names == "lightroom" else long]
        is_raw = photo.suffix.lower() in RAW_SUFFIXES
        # Beside IMG_1.CR2 and IMG_1.JPG, IMG_1.xmp is the RAW file's.
        namesakes = self._files_in(photo.parent).get(photo.stem, [])
        others = [name for name in namesakes if name != photo.name]
        owns_short = is_raw or not any(name.lower().endswith(IMAGE_SUFFIXES) for name in others)
        existing = [path for path in ([short, long] if owns_short else [long]) if path.exists()]
        return existing or [short if is_raw else long]

    def _spelt(self, folder: Path, stem: str) -> Path:
        """An existing sidecar may end in .XMP."""
        names = filter(_is_sidecar, self._files_in(folder).get(stem, []))
        return folder / next(names, stem + SUFFIX)


def _is_sidecar(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def _files_by_stem(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(FileNotFoundError):
        for name in sorted(os.listdir(folder), reverse=True):
            names[os.path.splitext(name)[0]].append(name)
    return names


def _common_folder(export: ResultsExport) -> Path | None:
    files = map(export.results.images.local_file, export.results.groups.all_rows(IDENTITY))
    folders = {os.path.abspath(file.parent) for file in files if file}
    return Path(os.path.commonpath(list(folders))) if folders else None


def _add(export: ResultsExport, path: Path, photo: Path, keywords: list[str]) -> None:
    exists = path.exists()
    if exists and not (path.is_file() and path.stat().st_size <= MAX_SIDECAR_BYTES):
        raise NotExported(f"{path} is kept, since it is not a file of up to 64 MiB")
    before = path.read_bytes() if exists else b""
    try:
        if before.strip():
            after = with_keywords(before, keywords)
        else:
            after = with_keywords(EMPTY_PACKET, _embedded_keywords(photo) + keywords)
        if after != before and not export.dry_run:
            if exists:
                WholeFile(path).make(lambda draft: draft.write_bytes(after))
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_new(path, lambda file: file.write(after))
    except UnusablePacket as error:
        raise NotExported(f"{path} is kept as it is, since {error}") from None
    except ShoalError as error:
        raise NotExported(error) from None
    export.count_file(path, after != before)


def _embedded_keywords(photo: Path) -> list[str]:
    """A sidecar's keywords hide those in the photo, so a new sidecar repeats them."""
    with suppress(Exception), Image.open(photo, formats=FORMATS) as image:  # any header may be odd
        packet = image.info["xmp"]
        return keywords_in(packet.encode() if isinstance(packet, str) else packet)
    return []
