"""`--to yolo`: images/ and labels/, with a line for each box, and data.yaml for Ultralytics."""

import os
from pathlib import Path

import yaml

from shoal.client.errors import ShoalError
from shoal.client.results.types import Row

from .export import NotExported, ResultsExport, cause_of, detector_classes
from .image_files import ImageFiles, write_new


def export_yolo(export: ResultsExport) -> None:
    classes, files = detector_classes(export), ImageFiles(export)
    names = [classes.get(index, f"class_{index}") for index in range(max(classes, default=-1) + 1)]
    # Without a `path`, Ultralytics looks beside this file.
    config = {"train": "images", "val": "images", "names": dict(enumerate(names))}
    try:
        images, labels = files.folder("images"), files.folder("labels")
        _write(export, files.root / "data.yaml", yaml.safe_dump(config, sort_keys=False))
        lines = (" ".join(name.split()) + "\n" for name in names)
        _write(export, files.root / "classes.txt", "".join(lines))
    except (NotExported, OSError) as error:
        raise ShoalError(f"{cause_of(error)}.\nExport to another folder with -o.") from None
    for stored in export.rows_with_boxes():
        with export.counting(stored):
            image = files.put(stored, images, by_stem=True)
            _write(export, labels / f"{image.stem}.txt", _lines_of(stored.row))


def _lines_of(row: Row) -> str:
    """Each box is its class, then its centre and its size as shares of the image's sides."""
    lines = []
    for found in row.detections or []:
        assert row.width and row.height
        left, top, right, bottom = found.box
        sides = (row.width, row.height) * 2
        pixels = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        shares = (f"{value / side:.6f}" for value, side in zip(pixels, sides, strict=True))
        lines.append(f"{found.class_index} {' '.join(shares)}\n")
    return "".join(lines)


def _write(export: ResultsExport, path: Path, text: str) -> None:
    """Someone may have corrected the file since an earlier export, so it is kept by default."""
    content, is_new = text.encode(), not os.path.lexists(path)
    if not is_new and path.read_bytes() != content:
        if not export.overwrite:
            raise NotExported(f"{path} has other content, and is kept unless you pass --overwrite")
        is_new = True
    if is_new and not export.dry_run:
        write_new(path, lambda file: file.write(content))
    export.count_file(path, is_new)
