"""Finding a data set in a folder: class folders, IDX files, or images with masks.

Names of splits, classes and files are matched whatever their letter case. Errors name folders, but
no image, since they leave the site.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from shoal.actors.deployment.config import read_text
from shoal.actors.federation.dataset_schema import folded
from shoal.actors.federation.formats.plan import MAX_CLASSES, MAX_MASK_CLASSES, Split
from shoal.actors.replication.api.globs import is_hidden
from shoal.bus import Refused
from shoal.vision.images.inputs import IMAGE_SUFFIXES

from .idx import read_idx

CLASSES_FILE = "classes.txt"
MAX_CLASS_CHARS = 200
TWO_CLASSES = "background", "foreground"

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "eval"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
_IDX = re.compile(rf"(?:.*[-_])?({'|'.join(_SPLITS)})[-_](images|labels)[-._]idx\d-ubyte(?:\.gz)?")
# If every would-be class matches this, the folders are not classes.
_NO_CLASS = re.compile(
    rf"(.*[-_ ])?({'|'.join(_SPLITS)}|pred|images|labels|annotations)([-_ ].*|\d*|set)"
)
_LAYOUTS = "It should hold [train/]CLASS/, or [train/]images/ and masks/, or IDX files."


@dataclass(frozen=True)
class Samples:
    # Paths; or from IDX files, the pixels.
    images: np.ndarray
    # Classes' indexes; or the paths of masks, with None where there is none.
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, chosen: np.ndarray) -> "Samples":
        return Samples(self.images[chosen], self.targets[chosen])


@dataclass(frozen=True)
class DataSet:
    layout: Literal["folders", "idx", "masks"]
    # None of them is empty.
    splits: dict[Split, Samples]
    classes: tuple[str, ...]
    is_numbered: bool = False

    @property
    def size(self) -> tuple[int, int] | None:
        shape = self.splits["train"].images.shape
        return (shape[1], shape[2]) if self.layout == "idx" else None


def open_set(folder: Path, classes: Sequence[str] = ()) -> DataSet:
    """Open the data set in `folder`, or raise `Refused`.

    `classes` replace those that the data names.
    """
    try:
        if not folder.is_dir():
            raise Refused(f"there is no folder {folder}")
        found = _open_idx(folder, classes) or _open_folders(folder, classes)
    except OSError as error:
        raise Refused(f"cannot read all of {folder}: {error.strerror}") from error
    splits = {split: samples for split, samples in found.splits.items() if len(samples)}
    if "train" not in splits:
        raise Refused(f"{folder} has no training images.\n{_LAYOUTS}")
    return DataSet(found.layout, splits, found.classes, found.is_numbered)


def checked_classes(names: Sequence[str], where: object) -> tuple[str, ...]:
    if len(names) > MAX_CLASSES or any(
        not 0 < len(name.strip()) <= MAX_CLASS_CHARS for name in names
    ):
        raise Refused(
            f"{where}: there may be {MAX_CLASSES:,} classes, of 1 to {MAX_CLASS_CHARS} characters"
        )
    seen = set()
    for name in names:
        if folded(name) in seen:
            raise Refused(f"{where}: the class {name.strip()!r} is there twice")
        seen.add(folded(name))
    raw = (name.strip().encode(errors="surrogateescape") for name in names)
    texts = (name.decode(errors="backslashreplace") for name in raw)
    return tuple(unicodedata.normalize("NFC", text) for text in texts)


def _listed_classes(folder: Path) -> tuple[str, ...]:
    for path in (entry for entry in _entries(folder) if entry.name.lower() == CLASSES_FILE):
        return checked_classes(
            [splitline for splitline in read_text(path).splitlines() if splitline.strip()], path
        )
    return ()


def _idx_files(folder: Path) -> dict[tuple[Split, str], Path]:
    files: dict[tuple[Split, str], Path] = {}
    for path in _entries(folder):
        match = _IDX.fullmatch(path.name.lower())
        if match and path.is_file():
            other = files.setdefault((_SPLITS[match[1]], match[2]), path)
            # A file may lie beside its own archive.
            if other.name.lower() != path.name.lower().removesuffix(".gz") and other != path:
                raise Refused(f"{folder} has both {other.name} and {path.name}; keep one set there")
    return files


def _open_idx(folder: Path, classes: Sequence[str]) -> DataSet | None:
    files, splits = _idx_files(folder), {}
    for (split, kind), path in files.items():
        if not (other := files.get((split, "labels" if kind == "images" else "images"))):
            raise Refused(f"{path} needs a file of {'labels' if kind == 'images' else 'images'}")
        if kind == "images":
            splits[split] = samples = Samples(read_idx(path, 3), read_idx(other, 1))
            if len(samples.images) != len(samples):
                raise Refused(
                    f"{path} has {len(samples.images):,} images, but {len(samples):,} labels"
                )
    if not splits:
        return None
    count = 1 + max(int(split.targets.max(initial=0)) for split in splits.values())
    if not (names := tuple(classes) or _listed_classes(folder)):
        return DataSet("idx", splits, tuple(map(str, range(count))), is_numbered=True)
    if count > len(names):
        raise Refused(
            f"{folder} has the label {count - 1}, but only {len(names)} classes are named"
        )
    return DataSet("idx", splits, names)


def _split_folders(folder: Path) -> dict[Split, Path]:
    roots: dict[Split, Path] = {}
    for name, path in _folders(folder):
        if name in _SPLITS and (other := roots.setdefault(_SPLITS[name], path)) != path:
            raise Refused(f"{folder} has both {other.name} and {path.name}; keep one")
    return roots


def _open_folders(folder: Path, classes: Sequence[str]) -> DataSet:
    roots, classes = _split_folders(folder), tuple(classes) or _listed_classes(folder)
    # A class may be called "train" too, but it has no folders of its own.
    if not any(_folders(root) for root in roots.values()):
        roots = {"train": folder}
    inner = {split: _folders(root) for split, root in roots.items()}
    if any({"images", "masks"} <= {name for name, _ in item} for item in inner.values()):
        return _open_masks(roots, classes or TWO_CLASSES)
    spellings = dict(sorted((name, path.name) for item in inner.values() for name, path in item))
    if spellings and not classes and all(map(_NO_CLASS.fullmatch, spellings)):
        raise Refused(
            f"in {folder}, {' and '.join(spellings.values())} would be the classes.\n{_LAYOUTS}"
        )
    names = tuple(classes) or checked_classes([*spellings.values()], folder)
    indexes = {
        key: index for index, key in enumerate(map(folded, classes) if classes else spellings)
    }
    if strange := next((name for key, name in spellings.items() if key not in indexes), None):
        raise Refused(f"{folder} has the class {strange!r}, which `classes` does not list")
    splits = {}
    for split, found in inner.items():
        pairs = [(file, indexes[name]) for name, path in found for file in _images(path)]
        images = np.array([file for file, _ in pairs], object)
        splits[split] = Samples(images, np.array([index for _, index in pairs], np.int32))
    return DataSet("folders", splits, names)


def _open_masks(roots: dict[Split, Path], classes: tuple[str, ...]) -> DataSet:
    if len(classes) > MAX_MASK_CLASSES:
        raise Refused(f"masks may have {MAX_MASK_CLASSES} classes, not {len(classes):,}")
    splits = {}
    for split, root in roots.items():
        inner = dict(_folders(root))
        if not {"images", "masks"} <= inner.keys():
            raise Refused(f"{root} needs both images/ and masks/")
        # The splits may be within the two, as in images/train/.
        images, masks = _split_folders(inner["images"]), _split_folders(inner["masks"])
        for name, path in (images or {split: inner["images"]}).items():
            splits[name] = _with_masks(path, masks.get(name, inner["masks"]))
    return DataSet("masks", splits, classes)


def _with_masks(image_folder: Path, mask_folder: Path) -> Samples:
    def stem(file: str, folder: Path) -> str:
        return folded(os.path.splitext(os.path.relpath(file, folder))[0])

    masks = {stem(image, mask_folder): image for image in _images(mask_folder)}
    images = [*_images(image_folder)]
    stems = [stem(picture, image_folder) for picture in images]
    targets = [masks.get(stem) or masks.get(f"{stem}_mask") for stem in stems]
    if images and not any(targets):
        raise Refused(f"no mask in {mask_folder} is named as an image is, such as NAME.png")
    return Samples(np.array(images, object), np.array(targets, object))


def _is_skipped(name: str) -> bool:
    return is_hidden(name) or name == "__pycache__"


def _entries(folder: Path) -> list[Path]:
    return sorted(item for item in folder.iterdir() if not _is_skipped(item.name))


def _folders(folder: Path) -> list[tuple[str, Path]]:
    return sorted((folded(entry.name), entry) for entry in _entries(folder) if entry.is_dir())


def _images(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    # It follows links, but enters no folder twice, and none above.
    seen = {folder.resolve(), *folder.resolve().parents}
    for parent, inner, names in os.walk(folder, onerror=fail, followlinks=True):
        real = {
            Path(parent, item).resolve(): item for item in sorted(inner) if not _is_skipped(item)
        }
        inner[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        for name in sorted(names):
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("."):
                yield os.path.join(parent, name)
