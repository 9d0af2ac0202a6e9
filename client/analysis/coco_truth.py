"""Reading true boxes from a COCO file."""

import os
from pathlib import Path

import msgspec

from shoal.client.errors import ShoalError

MAX_FILE_BYTES = 4 << 30

Id = int | str


class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    # For one frame of a video, as `shoal export` writes it.
    frame: int | None = None


class CocoBox(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    # x, y, width and height. A data set may note an empty image with an annotation that has none.
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: int | bool = 0


class CocoCategory(msgspec.Struct):
    id: Id
    name: str


class CocoFile(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[CocoBox]
    categories: list[CocoCategory]


def is_coco(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_coco(path: Path) -> CocoFile:
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise ShoalError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB")
        coco = msgspec.json.decode(path.read_text("utf-8-sig"), type=CocoFile, strict=False)
    except OSError as error:
        raise ShoalError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError:
        raise ShoalError(f"{path} is not UTF-8; save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ShoalError(
            f"{path} is not a COCO file: {error}.\n"
            "For true classes, give a CSV file with the columns path and label."
        ) from None
    images, categories = {one.id for one in coco.images}, {one.id for one in coco.categories}
    for number, box in enumerate(coco.annotations):
        if box.image_id not in images or box.category_id not in categories:
            raise ShoalError(f"annotation {number:,} of {path} has an unknown image or category")
        if box.bbox and len(box.bbox) != 4:
            raise ShoalError(f"annotation {number:,} of {path} does not have 4 numbers in its bbox")
    return coco
