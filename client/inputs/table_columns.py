"""Finding the column of a table that has the inputs, and the columns that the user names."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.client.errors import UsageError
from shoal.vision.containers.members import CONTAINER_SUFFIXES
from shoal.vision.images.inputs import IMAGE_SUFFIXES, is_url

from .memory_images import is_array, is_picture

# Without spaces and punctuation.
PATH_HEADINGS = frozenset(
    {
        *("path", "paths", "file", "files", "filename", "filepath", "url", "urls", "uri"),
        *("image", "images", "imagepath", "imagefile", "imageurl", "img", "imgpath", "imgurl"),
        *("photo", "photopath", "photourl", "picture", "video", "videopath"),
    }
)
SHOWN_COLUMNS = 12
_SUFFIXES = *IMAGE_SUFFIXES, *CONTAINER_SUFFIXES
_PARQUET_ROW = re.compile(r"\.parquet::\d+$")


def heading(name: str) -> str:
    """Return a name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name)).casefold()


def looks_like_input(value: Any) -> bool:
    if isinstance(value, str):
        text = value.strip()
        if text.lower().endswith(_SUFFIXES) or _PARQUET_ROW.search(text):
            return True
        # A label may happen to be the name of a folder, so only a file or a longer path counts.
        exists = os.path.exists if "/" in text.strip("/") else os.path.isfile
        return is_url(text.encode(errors="replace")) or exists(text)
    if isinstance(value, Mapping):
        return "bytes" in value
    is_image = is_picture(value) or (is_array(value) and len(value.shape) > 1)
    return is_image or isinstance(value, bytes | os.PathLike) or hasattr(value, "read")


def named_column(columns: Sequence[str], name: str, table: str) -> str:
    """Find a column by its name, or else in any letter case and spacing. Raises `UsageError`."""
    found = [column for column in columns if column == name] or [
        column for column in columns if heading(column) == heading(name) != ""
    ]
    if not found:
        raise UsageError(f"{table} has no column {name!r}; its columns are {in_words(columns)}")
    if len(found) > 1:
        raise UsageError(f"{table} has {len(found)} columns called {name!r}; rename all but one")
    return found[0]


def path_column(columns: Sequence[str], sample: Sequence[Mapping[str, Any]], table: str) -> str:
    """Choose the column that has the inputs, going by the first rows. Raises `UsageError`."""

    def has_inputs(column: str) -> bool:
        values = [row.get(column) for row in sample]
        filled = [v for v in values if v is not None and not (isinstance(v, str) and not v.strip())]
        return 2 * sum(map(looks_like_input, filled)) >= max(1, len(filled))

    by_content = [column for column in columns if has_inputs(column)]
    candidates = by_content or list(columns)
    by_heading = [column for column in candidates if heading(column) in PATH_HEADINGS]
    for choice in (candidates, by_heading):
        if len(choice) == 1:
            return named_column(columns, choice[0], table)
    raise UsageError(
        f"it is unclear which column of {table} has the images.\n"
        f"Name it with --path-column: {in_words(by_content or by_heading or columns)}"
    )


def in_words(names: Sequence[str], limit: int = SHOWN_COLUMNS) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:limit])
    more = len(names) - limit
    return f"{shown} and {more:,} more" if more > 0 else shown or "none"
