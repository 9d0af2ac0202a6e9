"""Where output images and masks go, and what each is called.

A picture has its input's name and place within the folder that was searched, with `.png`. Where
two would have one name, the later gets a number. A picture replaces only what the same model made
from the same folder of inputs; see `vision/images/picture_files.py`.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.api.names import MAX_NAME_BYTES, fault_of
from shoal.client.errors import ShoalError, UsageError
from shoal.client.folders import as_path
from shoal.client.inputs.sources import Rooted
from shoal.client.options import Model, Options, PathLike, model_text
from shoal.client.store.select import SCHEME
from shoal.vision.images.inputs import is_url
from shoal.vision.images.picture_files import (
    is_own_picture,
    is_still_there,
    name_taken,
    remove_abandoned_drafts,
)
from shoal.vision.kinds.base import Kind
from shoal.vision.loaders.repository import CONFIG_FILE
from shoal.vision.records import Result

# With room for a number and the suffix.
MAX_STEM_BYTES = 230
MAX_PREFIX_BYTES = 500
KEY_BYTES = 12

_UNFIT = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class PictureDestination:
    def __init__(
        self, given: PathLike, has_store: bool, model_key: bytes = b"", overwrite: bool = False
    ) -> None:
        """`model_key` comes from `model_key_of`."""
        self.model_key, self.overwrite = model_key, overwrite
        text = os.fspath(given)
        self.is_store = text.startswith(SCHEME)
        if self.is_store and has_store:
            name = text.removeprefix(SCHEME).removesuffix("/")
            too_long = len(os.fsencode(name)) > MAX_PREFIX_BYTES and "it is over 500 bytes"
            if fault := fault_of(name) or too_long:
                raise UsageError(f"{text[:80]!r} cannot be a prefix in the store: {fault}")
            self.prefix = f"{SCHEME}{name}/"
        elif not text or is_url(os.fsencode(text)):
            either = "a folder or store://PREFIX" if has_store else "a folder"
            raise UsageError(f"pictures go to {either}, which {text[:80]!r} is not")
        else:
            self.prefix = os.path.join(os.path.abspath(as_path(given)), "")
        self._real = (
            self.prefix if self.is_store else os.path.join(os.path.realpath(self.prefix), "")
        )
        # It is passed over where it lies among the inputs.
        self.own_files = set() if self.is_store else {self._real.removesuffix("/")}
        # By the hash of a name: how many have wanted it.
        self._taken: dict[int, int] = {}
        self._resolve = lru_cache(256)(os.path.realpath)
        self._cleaned_folders: set[Path] = set()

    def has_files(self) -> bool:
        """Whether the folder exists and holds anything."""
        try:
            with os.scandir(self.prefix) as entries:
                return any(entries)
        except OSError:
            return False

    def require_free(self, files: Iterable[InputFile]) -> None:
        """Refuse if a picture would replace a file in the folder that it may not.

        It also removes the drafts that killed workers have left beside the pictures.
        """
        for file in files:
            if not file.target:
                continue
            path = Path(self.prefix, file.target)
            if path.parent not in self._cleaned_folders:
                self._cleaned_folders.add(path.parent)
                remove_abandoned_drafts(path.parent)
            is_free = self.overwrite or not os.path.lexists(path)
            if not (is_free or is_own_picture(path, file.picture_key)):
                raise ShoalError(name_taken(os.fspath(path)))

    def has_picture(self, file: InputFile, result: Result) -> bool:
        """Whether the folder still has the picture that an earlier row names."""
        return is_still_there(f"{self.prefix}{file.target}", result.picture_id)

    def make(self) -> None:
        if self.is_store:
            return
        try:
            os.makedirs(self.prefix, exist_ok=True)
        except OSError as error:
            raise ShoalError(f"cannot make the folder {self.prefix}: {error.strerror}") from error
        if not os.access(self.prefix, os.W_OK):
            raise ShoalError(f"cannot write in {self.prefix}: it is read-only")

    def name(self, inputs: Iterable[Rooted], arguments: Iterable[str] = ()) -> Iterator[Rooted]:
        """Give each input the name of its picture.

        `arguments` tell which folders of the store were searched.
        """
        in_store = [_searched(argument) for argument in arguments if argument.startswith(SCHEME)]
        for index, (root, file) in enumerate(inputs):
            if file.error:
                yield root, file
                continue
            if not file.path:
                yield root, self.with_picture(file, f"image-{index}")
                continue
            path = os.fsdecode(file.path)
            if self._holds(path):
                raise UsageError(
                    f"the input {path} is in {self.prefix}, where a picture could replace it.\n"
                    "Choose a place for the pictures that holds none of the inputs."
                )
            roots = in_store if root is None else [os.fsdecode(root)]
            yield root, self.with_picture(file, _stem(path, roots, _within_container(file)))

    def with_picture(self, file: InputFile, stem: str) -> InputFile:
        """Give the input its picture's name and key. One that was given as bytes has no path."""
        target, path = self._unique(stem), os.fsdecode(file.path)
        if is_url(file.path):
            folder = os.path.dirname(path.partition("?")[0])
        else:
            folder = path and self._resolve(os.path.dirname(path))
        facts = b"\0".join([self.model_key, os.fsencode(folder), target.encode()])
        key = hashlib.sha256(facts).digest()[:KEY_BYTES]
        return replace(file, target=target, picture_key=key, overwrites=self.overwrite)

    def _unique(self, stem: str) -> str:
        # Some file systems do not tell letter cases apart.
        key, name = hash(stem.lower()), stem
        while hash(name.lower()) in self._taken:
            self._taken[key] += 1
            name = f"{stem}-{self._taken[key]}"
        self._taken[hash(name.lower())] = 1
        return f"{name}.png"

    def _holds(self, path: str) -> bool:
        if is_url(os.fsencode(path)):
            return path.removeprefix("file://").startswith(self._real)
        real = os.path.realpath(path) if os.path.islink(path) else None
        return (real or self._resolve(os.path.dirname(path)) + "/").startswith(self._real)


def model_key_of(model: Model) -> bytes:
    """Return what stands for the MODEL in a picture's key, whatever its version or options."""
    text = model_text(model)
    path = as_path(text)
    is_local = os.path.isfile(path) or os.path.isfile(path / CONFIG_FILE)
    name = os.path.realpath(path) if is_local else text.strip().lower()
    unversioned = re.sub(r"@\d+$", "", name)
    return hashlib.sha256(os.fsencode(unversioned)).digest()[:KEY_BYTES]


def destination_for(
    model: Model, kind: type[Kind[Any, Any]], options: Options, has_store: bool
) -> PictureDestination | None:
    if not kind.makes_pictures:
        return None
    if options.pictures is None:
        either = "FOLDER or --pictures store://PREFIX" if has_store else "FOLDER"
        raise UsageError(f"{kind.model_noun} needs a place for its output: --pictures {either}")
    return PictureDestination(options.pictures, has_store, model_key_of(model), options.overwrite)


def _searched(argument: str) -> str:
    fixed, *glob = re.split(r"[*?[]", argument, maxsplit=1)
    return fixed[: fixed.rfind("/") + 1] if glob else fixed.removesuffix("/") + "/"


def _within_container(file: InputFile) -> str:
    """The pictures of an archive or a video go in a folder that is named after it."""
    if file.frame:
        return f"{file.frame.number:06}"
    name = os.fsdecode(file.row_path.partition(b"::")[2]) if file.member else ""
    return os.path.splitext(name.replace("\\", "/"))[0]


def _stem(path: str, roots: list[str], member: str = "") -> str:
    root = max((root for root in roots if path.startswith(root)), key=len, default=None)
    if root is not None:
        within = path.removeprefix(root)
    elif path.lower().startswith(("http://", "https://")):
        within = os.path.basename(unquote(re.split("[?#]", path)[0]))
    else:
        within = os.path.basename(path)
    stem = os.path.splitext(within)[0]
    parts = _UNFIT.sub("_", f"{stem.removesuffix('.tar')}/{member}" if member else stem).split("/")
    kept = [_cut(part) for part in parts if part not in ("", ".", "..")] or ["image"]
    is_too_deep = len("/".join(kept).encode()) > MAX_NAME_BYTES - MAX_PREFIX_BYTES - 20
    return kept[-1] if is_too_deep else "/".join(kept)


def _cut(part: str) -> str:
    return part.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
