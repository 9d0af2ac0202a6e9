"""Writing a JSON object whose lists are too long to hold."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shoal.client.errors import UsageError
from shoal.client.outputs.files import WholeFile

from .export import Export


def write_json(export: Export, members: Mapping[str, Any]) -> None:
    """A member that is an iterator becomes a list, and a function is called in its turn."""
    assert export.place
    if export.place.suffix.lower() != ".json":
        raise UsageError(f"the output {export.place} must end in .json")
    own = export.results.path
    if own and os.path.realpath(own) == os.path.realpath(export.place):
        raise UsageError(f"{export.place} is both the results and the output")
    file = WholeFile(export.place)

    def write(draft: Path) -> None:
        with draft.open("w", encoding="ascii") as opened:
            opened.writelines(_pieces(members))

    if export.dry_run:
        deque(_pieces(members), maxlen=0)
    else:
        file.make(write)
    export.count_file(export.place, is_new=True)


def _pieces(members: Mapping[str, Any]) -> Iterator[str]:
    for number, (name, value) in enumerate(members.items()):
        yield ("," if number else "{") + f"\n{json.dumps(name)}: "
        if isinstance(value, Iterator):
            yield "["
            yield from (("," if at else "") + "\n" + json.dumps(v) for at, v in enumerate(value))
            yield "\n]"
        else:
            yield json.dumps(value() if callable(value) else value)
    yield "\n}\n"
