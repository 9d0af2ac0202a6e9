"""The text files that users write: lists of paths, and class names."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .errors import ShoalError

MAX_LINE_CHARS = 4096
MAX_LABELS = 1_000_000
MAX_JSON_BYTES = 64 << 20


def read_lines(path: Path, role: str) -> Iterator[str]:
    """The lines that are not blank, without their ends. Bytes that are not UTF-8 are kept."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS), ""), 1):
                if "\0" in line:
                    raise ShoalError(f"the {role} {path} is UTF-16 or not text; save it as UTF-8")
                if len(line) == MAX_LINE_CHARS:
                    raise ShoalError(f"line {number} of the {role} {path} is over 4,095 characters")
                if line.strip():
                    yield line.removesuffix("\n")
    except OSError as error:
        raise ShoalError(f"cannot read the {role} {path}: {error.strerror}") from error


def read_labels(path: Path) -> list[str]:
    """A name on each line; or in a .json file, a list, or an object between index and name."""
    if path.suffix.lower() == ".json":
        labels = _json_labels(path)
    else:
        labels = []
        for line in read_lines(path, "label file"):
            labels.append(line.strip())
            if len(labels) > MAX_LABELS:
                raise ShoalError(f"the label file {path} has over {MAX_LABELS:,} names")
    for label in labels:
        if label != label.encode(errors="replace").decode():
            shown = os.fsencode(label).decode(errors="replace")
            raise ShoalError(f"the label file {path} is not UTF-8, at {shown!r}; save it as UTF-8")
    if not labels:
        raise ShoalError(f"the label file {path} is empty")
    return labels


def _json_labels(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ShoalError(f"the label file {path} is over {MAX_JSON_BYTES >> 20} MiB")
        names = json.loads(path.read_bytes())
    except OSError as error:
        raise ShoalError(f"cannot read the label file {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ShoalError(f"the label file {path} is not valid JSON in UTF-8: {error}") from error
    if isinstance(names, dict):
        names = dict((str(v), k) if isinstance(v, int) else (k, v) for k, v in names.items())
        names = [names.get(str(index)) for index in range(len(names))]
    if not (
        isinstance(names, list) and all(isinstance(name, str) and name.strip() for name in names)
    ):
        raise ShoalError(
            f'the label file {path} must hold ["cat", "dog"] or {{"0": "cat", "1": "dog"}}'
        )
    return [name.strip() for name in names]
