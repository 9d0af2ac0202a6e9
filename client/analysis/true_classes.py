"""Where the rows' true classes come from: their folders' names, a table, or a column of theirs."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shoal.client.errors import ShoalError, UsageError
from shoal.client.inputs.table_columns import heading, in_words, named_column, path_column
from shoal.client.inputs.tables import IsDataSet, IsPlainList, UserTable, open_table
from shoal.client.outputs.arrow_tables import escaped
from shoal.client.query.columns import EXTRA, column, folders_of
from shoal.client.query.result_set import ResultSet
from shoal.client.results.rows import KEPT_PREFIX

from .class_matching import ClassMatcher
from .path_matching import PathTable

# Headings of a column of classes, without spaces and punctuation. An earlier one is preferred.
CLASS_HEADINGS = (
    *("truth", "trueclass", "truelabel", "groundtruth", "label", "class", "classname"),
    *("category", "species", "target"),
)


class TrueClasses:
    def __init__(self, results: ResultSet, file: Path | None, column_name: str | None) -> None:
        self._results, self._file = results, file
        self._table: PathTable[str] | None = None
        self._column: str | None = None
        self._class_of_folder = lru_cache(1 << 16)(self._folder_name)
        if file:
            self._table = _read_table(file, column_name, os.fsdecode(results.images.base))
        elif column_name:
            names = results.extra_names
            kept = KEPT_PREFIX + column_name
            self._column = named_column(names, kept if kept in names else column_name, results.name)

    @property
    def are_folders(self) -> bool:
        return not (self._table or self._column)

    @property
    def columns(self) -> list[str]:
        """The columns that `of` needs."""
        return ["path", EXTRA + self._column] if self._column else ["path"]

    def of(self, table: Any) -> Any:
        """Return the rows' true classes as the user has spelt them, with nulls for unknown ones."""
        if self._column:
            cells = column(table, EXTRA + self._column).to_pylist()
            return pa.array(map(_class_text, cells), pa.string())
        paths = column(table, "path")
        if by_path := self._table:
            return pa.array((path and by_path.get(path) for path in paths.to_pylist()), pa.string())
        folders = pc.dictionary_encode(folders_of(paths))
        names = map(self._class_of_folder, folders.dictionary.to_pylist())
        return pa.array(names, pa.string()).take(folders.indices)

    def model_names(self, texts: Iterable[str], matcher: ClassMatcher) -> dict[str, str | None]:
        """Return the model's name for each true class.

        A folder's number is not taken as a class index, since folders sort as 0, 1, 10, 2. So with
        over ten classes, the folder 2 need not be `class_2` either.
        """
        names = {text: matcher.match(text, may_be_index=not self.are_folders) for text in texts}
        if self.are_folders and any(re.fullmatch(r"class_\d\d+", name) for name in matcher.names):
            return {text: None if name == f"class_{text}" else name for text, name in names.items()}
        return names

    def mismatch(self, texts: Iterable[str], matcher: ClassMatcher) -> ShoalError:
        if self.are_folders:
            advice = "Give the true classes with --truth FILE, or name the model's with --labels."
            return matcher.mismatch(texts, "the images' folders are", advice)
        advice = "Run the model with --labels, to give its classes your names."
        return matcher.mismatch(texts, f"{self._file or self._column} has", advice)

    def absence(self, example: str) -> ShoalError:
        """Return the error for results in which no row has a true class."""
        if self._table:
            return ShoalError(
                f"no path in {self._file} is among the results: it has "
                f"{self._table.first_path!r}, and they have {example!r}"
            )
        return ShoalError(f"no row of {self._results.name} has a true class.\nPass --truth FILE.")

    def _folder_name(self, folder: str) -> str | None:
        whole = os.path.join(os.fsdecode(self._results.images.base), folder.replace("::", "/"))
        return os.path.basename(os.path.normpath(whole)).encode(errors="replace").decode() or None


def _read_table(file: Path, column_name: str | None, base: str) -> PathTable[str]:
    classes = PathTable[str](str(file), base)
    try:
        with open_table(os.fspath(file), ["", column_name or "label"]) as table:
            paths, labels = _columns_of(table, column_name)
            for number, row in table.rows([paths, labels]):
                path, label = _class_text(row.get(paths)), _class_text(row.get(labels))
                if path and label and classes.setdefault(path, label) != label:
                    raise ShoalError(
                        f"{table.row_noun} {number:,} of {file} gives {path} a second class"
                    )
    except (IsPlainList, IsDataSet):
        raise ShoalError(
            f"{file} needs a column of paths and one of classes.\n"
            "For a data set's own classes, run with --keep COLUMN, and pass --truth-column COLUMN."
        ) from None
    if not classes.first_path:
        raise ShoalError(f"{file} has no row with both a path and a class")
    return classes


def _columns_of(table: UserTable, column_name: str | None) -> tuple[str, str]:
    """Choose the columns of the paths and of the classes."""
    filled = [name for name in table.columns if any(row.get(name) for row in table.sample)]
    columns = [n for n in table.columns if n in filled or not n.isdecimal()]
    if len(columns) < 2:
        raise ShoalError(f"{table.name} needs a column of paths and one of classes")
    by_heading = {heading(name): name for name in columns}
    labels = next((by_heading[known] for known in CLASS_HEADINGS if known in by_heading), None)
    labels = named_column(columns, column_name, table.name) if column_name else labels
    try:
        paths = path_column([name for name in columns if name != labels], table.sample, table.name)
    except UsageError:
        raise UsageError(
            f"it is unclear which column of {table.name} has the images: {in_words(columns)}.\n"
            "Call that one path."
        ) from None
    others = [name for name in columns if name != paths]
    if not labels and len(others) > 1:
        raise UsageError(
            f"it is unclear which column of {table.name} has the classes.\n"
            f"Name it with --truth-column: {in_words(others)}"
        )
    return paths, labels or others[0]


def _class_text(cell: Any) -> str | None:
    if isinstance(cell, list | dict):
        raise ShoalError("a row can have only one true class, and a cell has several values")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = "" if cell is None or cell != cell else str(cell)  # NaN is an empty cell
    try:
        # Bytes that are not UTF-8 are spelt as in the rows' paths.
        return unicodedata.normalize("NFC", escaped(text.strip()) or "") or None
    except UnicodeError:  # JSON can spell half of a character
        raise ShoalError(f"{text[:80]!a} is not valid text, so it cannot be a true class") from None
