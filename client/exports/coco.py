"""`--to coco`: one JSON file of images, categories, and annotations that have scores."""

from collections.abc import Iterator
from typing import Any

from shoal.vision.kinds.base import as_json_value

from .export import ResultsExport, detector_classes
from .json_files import write_json


def export_coco(export: ResultsExport) -> None:
    categories = [{"id": index, "name": name} for index, name in detector_classes(export).items()]
    members = {
        "licenses": [],
        "categories": categories,
        "images": _images(export),
        "annotations": _annotations(export),
    }
    info = {"description": f"Labelled by the model {export.results.record.model}".strip()}
    write_json(export, info, members)


def _images(export: ResultsExport) -> Iterator[dict[str, Any]]:
    for position, row, _ in export.rows_with_boxes():
        export.rows += 1
        frame = {} if row.frame is None else {"frame": row.frame, "time_s": row.time_s}
        size = {"width": row.width, "height": row.height}
        yield {"id": position + 1, "file_name": row.path or row.place, **size, **frame}


def _annotations(export: ResultsExport) -> Iterator[dict[str, Any]]:
    kept = ((one.position, box) for one in export.all_rows() for box in export.boxes_of(one.row))
    # pycocotools takes an id of 0 for no annotation.
    for id, (position, found) in enumerate(kept, 1):
        left, top, right, bottom = found.box
        width, height = round(right - left, 4), round(bottom - top, 4)
        yield {
            "id": id,
            "image_id": position + 1,
            "category_id": found.class_index,
            "bbox": [left, top, width, height],
            "area": round(width * height, 4),
            "iscrowd": 0,
            "score": found.score,
            **({"top": as_json_value(found.top)} if found.top else {}),
        }
