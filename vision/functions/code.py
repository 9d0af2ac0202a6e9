"""A function's code, in the form in which it travels with a job."""

from pathlib import Path
from typing import Self

import msgspec

from shoal.bus import Record
from shoal.bus.atomic_files import split_version

FORMAT = 1


class ModuleSource(Record, frozen=True):
    # Where it lay on the submitting machine. A package without an __init__.py has its folder here.
    path: bytes
    source: bytes
    is_package: bool = False


class FunctionCode(Record, frozen=True):
    # The user's own modules, by name. Installed packages do not travel.
    modules: dict[str, ModuleSource]
    # The working folder of the command that submitted it.
    folder: bytes
    # Either the function is `attribute` of `module`, or it is pickled with cloudpickle.
    module: str = ""
    attribute: str = ""
    pickled: bytes = b""
    # The Python that pickled it, such as "3.11". Bytecode differs from one to the next.
    python: str = ""
    # The data files whose content is in its digest, by their paths on the submitting machine.
    hashed_files: tuple[bytes, ...] = ()
    # Its strings that may turn an input's path into that of a sidecar file, such as "_mask.png",
    # and the folders that it names, where such files may lie too.
    name_endings: tuple[bytes, ...] = ()
    named_folders: tuple[bytes, ...] = ()
    # The arguments of its calls such as `path.replace("images", "masks")`.
    replacements: tuple[tuple[bytes, bytes], ...] = ()

    @classmethod
    def load(cls, path: str) -> Self:
        _, raw = split_version(Path(path).read_bytes(), FORMAT, "a function")
        return msgspec.msgpack.decode(raw, type=cls)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode([FORMAT, self], order="deterministic")
