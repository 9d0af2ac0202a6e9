"""Writing a JSON object whose lists are too long to hold.

Its last member is `info`, with a hash of all that comes before. A later export replaces the file
only if that still fits, so it never costs the user a file of their own, or their corrections.
"""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shoal.client.errors import ShoalError, UsageError
from shoal.client.outputs.files import WholeFile

from .export import ResultsExport

HASH_KEY = "shoal_sha256"
MAX_PIECE_BYTES = 1 << 20
_INFO = '"info": '


def write_json(export: ResultsExport, info: dict[str, Any], members: Mapping[str, Any]) -> None:
    """A member that is an iterator becomes a list, and a function is called in its turn."""
    assert export.place
    if export.place.suffix.lower() != ".json":
        raise UsageError(f"the output {export.place} must end in .json")
    own = export.results.path
    if own and os.path.realpath(own) == os.path.realpath(export.place):
        raise UsageError(f"{export.place} is both the results and the output")
    file = WholeFile(export.place)
    if file.path.exists() and not (export.overwrite or _is_unchanged_export(file.path)):
        raise ShoalError(
            f"{export.place} has been edited, or is not an export.\n"
            "Choose another -o, or pass --overwrite."
        )

    def write(draft: Path) -> None:
        digest = hashlib.sha256()
        with draft.open("wb") as opened:
            for piece in map(str.encode, _pieces(members)):
                digest.update(piece)
                opened.write(piece)
            last = json.dumps(info | {HASH_KEY: digest.hexdigest()})
            opened.write(f"{_INFO}{last}\n}}\n".encode())

    if export.dry_run:
        deque(_pieces(members), maxlen=0)
    else:
        file.make(write)
    export.count_file(export.place, is_new=True)


def _pieces(members: Mapping[str, Any]) -> Iterator[str]:
    yield "{\n"
    for name, value in members.items():
        yield f"{json.dumps(name)}: "
        if isinstance(value, Iterator):
            yield "["
            yield from (("," if at else "") + "\n" + json.dumps(v) for at, v in enumerate(value))
            yield "\n],\n"
        else:
            yield json.dumps(value() if callable(value) else value) + ",\n"


def _is_unchanged_export(path: Path) -> bool:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while (line := file.readline(MAX_PIECE_BYTES)) and not line.startswith(_INFO.encode()):
            digest.update(line)
        return not file.tell() or (digest.hexdigest().encode() in line and file.read(3) == b"}\n")
