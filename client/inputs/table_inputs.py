"""From the rows of a table to inputs, each with the columns that the user keeps."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from shoal.actors.inference.formats import MISSING, InputFile, KeptColumn
from shoal.client.errors import ShoalError
from shoal.client.options import Options
from shoal.vision.images.inputs import BadImage, content_digest, error_result, is_url

from .arguments import as_memory_image
from .expansion import split_member_path
from .kept import pack_kept
from .memory_images import MemoryImage
from .table_columns import named_column, path_column
from .tables import UserTable

MAX_PATH_CHARS = 8192


def memory_input(image: MemoryImage) -> InputFile:
    name = os.fsencode(image.name) or None
    try:
        content = image.content()
    except BadImage as error:
        return InputFile(b"", MISSING, error=error_result(error).error, listed_path=name)
    digest = content_digest(content)
    return InputFile(
        b"", digest, listed_path=name, size_bytes=len(content), digest=digest, content=content
    )


def table_inputs(
    table: UserTable,
    folder: str | None,
    options: Options,
    list_cell: Callable[[str, str], Iterator[InputFile]],
    on_kept: Callable[[KeptColumn], None],
) -> Iterator[InputFile]:
    """`folder` holds the table. `list_cell` takes a path, and the cell that it is from."""
    if not table.sample:
        for name in options.keep:
            on_kept(KeptColumn(name))
        return
    if options.path_column:
        column = named_column(table.columns, options.path_column, table.name)
    else:
        column = path_column(table.columns, table.sample, table.name)
    kept = {name: named_column(table.columns, name, table.name) for name in options.keep}
    for name, kept_column in kept.items():
        on_kept(table.describe(kept_column, name))
    start = _start_of_paths([row.get(column) for row in table.sample], folder)
    for number, row in table.rows([*dict.fromkeys([column, *kept.values()])]):
        where = f"{table.row_noun} {number:,} of {table.name}"
        values = pack_kept({name: row.get(found) for name, found in kept.items()}, where)
        cell = _unwrapped(row.get(column))
        if isinstance(cell, str):
            files = list_cell(_located(cell, start, where), cell)
        elif image := as_memory_image(cell):
            files = iter([memory_input(image)])
        else:
            fault = "has no path" if cell is None else f"has a {type(cell).__name__}, and no path"
            files = iter([InputFile(b"", MISSING, error=f"{where} {fault}")])
        yield from (replace(file, kept=values) for file in files) if values else files


def _unwrapped(cell: Any) -> Any:
    """Return a path as text without spaces around it, None for an empty cell, or the image."""
    if isinstance(cell, Mapping):  # Hugging Face's image type
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, os.PathLike):
        return os.fsdecode(cell)
    if isinstance(cell, str) and cell != cell.strip() and not os.path.lexists(cell):
        cell = cell.strip()
    return None if isinstance(cell, str) and not cell else cell


def _start_of_paths(cells: list[Any], folder: str | None) -> str:
    """Relative paths start from the working folder, unless more of them are beside the table."""
    texts = (cell for cell in map(_unwrapped, cells) if isinstance(cell, str))
    paths = [text for text in texts if not (os.path.isabs(text) or "://" in text)]
    if not (folder and paths):
        return ""
    here, there = (sum(bool(_existing(path, start)) for path in paths) for start in ("", folder))
    return folder if there > here or (is_url(os.fsencode(folder)) and not here) else ""


def _located(cell: str, start: str, where: str) -> str:
    if len(cell) > MAX_PATH_CHARS:
        raise ShoalError(f"the path in {where} has over {MAX_PATH_CHARS:,} characters")
    is_remote = is_url(cell.encode(errors="replace"))
    if not is_remote and (found := _existing(cell, start)):
        return found
    try:
        cell.encode()
    except UnicodeError:
        raise ShoalError(f"{where} is not UTF-8; save the table as UTF-8") from None
    return cell if is_remote else os.path.join(start, os.path.expanduser(cell))


def _existing(cell: str, start: str) -> str | None:
    """Find the file as the cell spells it, or as Windows or macOS would have meant it."""
    path = os.path.join(start, os.path.expanduser(cell))
    if os.path.lexists(path):
        return path
    whole, *_ = split_member_path(path) or (path,)
    slashed = whole.replace("\\", "/")
    spellings = whole, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    found = next(filter(os.path.lexists, spellings), None)
    return found and found + path[len(whole) :]
