"""`--to megadetector`: the JSON that Timelapse and other camera-trap programs read.

The format is described at https://lila.science/megadetector-output-format. A video has one entry,
whose boxes each name their frame.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from shoal.client.query.columns import StoredRow
from shoal.client.results.types import Row
from shoal.vision.containers.members import container_type
from shoal.vision.images.inputs import BadImage
from shoal.vision.images.video_files import as_video_fault, open_video, picture_stream

from .export import ResultsExport, detector_classes
from .json_files import write_json

FORMAT_VERSION = "1.5"
UNKNOWN_FRAME_RATE = -1


def export_megadetector(export: ResultsExport) -> None:
    record, classifications = export.results.record, dict[int, str]()
    info = {"detector": record.model, "classifier": record.options.get("then")}
    members = {
        # MegaDetector's own classes 0, 1 and 2 are known as 1, 2 and 3.
        "detection_categories": _categories(detector_classes(export), first=1),
        "images": _entries(export, classifications),
        "classification_categories": lambda: _categories(classifications, first=0),
    }
    known = {name: value for name, value in info.items() if value}
    write_json(export, {"format_version": FORMAT_VERSION, **known}, members)


def _categories(names: dict[int, str], first: int) -> dict[str, str]:
    return {str(index + first): names[index].strip() or f"class_{index}" for index in sorted(names)}


def _entries(export: ResultsExport, classifications: dict[int, str]) -> Iterator[dict[str, Any]]:
    def video_or_row(stored: StoredRow) -> object:
        return (
            stored.row.path if container_type(stored.row.path or "") == "video" else stored.position
        )

    for key, group in groupby(export.rows_with_boxes(keeps_errors=True), video_or_row):
        stored = list(group)
        rows = [one.row for one in stored if not one.row.error]
        export.rows += len(stored)
        entry: dict[str, Any] = {"file": stored[0].row.path or stored[0].row.place}
        if isinstance(key, str):
            rate = _frame_rate(export, stored[-1], rows)
            entry |= {"frame_rate": rate, "frames_processed": [row.frame for row in rows]}
            # The format allows an unknown rate only beside this key.
            entry |= {"failure": None} if rate == UNKNOWN_FRAME_RATE else {}
        if rows:
            entry["detections"] = [box for row in rows for box in _boxes(row, classifications)]
        else:
            entry |= {"failure": stored[0].row.error, "detections": None}
        yield entry


def _boxes(row: Row, classifications: dict[int, str]) -> Iterator[dict[str, Any]]:
    for found in row.detections or []:
        assert row.width and row.height
        left, top, right, bottom = found.box
        pixels, sides = (left, top, right - left, bottom - top), (row.width, row.height) * 2
        box: dict[str, Any] = {
            "category": str(found.class_index + 1),
            "conf": float(found.score),
            "bbox": [round(value / side, 6) for value, side in zip(pixels, sides, strict=True)],
        }
        if found.top:
            classifications.update((one.class_index, one.label) for one in found.top)
            box["classifications"] = [[str(one.class_index), one.score] for one in found.top]
        yield box if row.frame is None else box | {"frame_number": row.frame}


def _frame_rate(export: ResultsExport, stored: StoredRow, rows: list[Row]) -> float:
    if rows and rows[-1].frame and rows[-1].time_s:
        return round(rows[-1].frame / rows[-1].time_s, 3)
    if path := export.results.images.local_file(stored):
        with (
            suppress(BadImage, OSError),
            as_video_fault(),
            path.open("rb") as file,
            open_video(file) as video,
        ):
            return float(picture_stream(video).average_rate or UNKNOWN_FRAME_RATE)
    return UNKNOWN_FRAME_RATE
