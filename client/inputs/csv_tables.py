"""Reading a CSV or TSV table as a spreadsheet saves it. Every cell stays text."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from shoal.client.errors import ShoalError

from .table_columns import PATH_HEADINGS, heading, looks_like_input

# In the order in which they win a tie.
SEPARATORS = "\t", ";", "|", ","
SAMPLE_LINES = 200
# The header may come after this many rows of titles.
MAX_TITLE_ROWS = 20

# The number of a line, and its cells by column.
NumberedRow = tuple[int, dict[str, str]]


def read_csv(
    lines: Iterator[str], table: str, named: Sequence[str]
) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return the columns and the rows. Without a header, the columns are "1", "2" and so on.

    `named` are the columns that the user has asked for, which help to find the header.
    """
    start = list(islice(lines, SAMPLE_LINES))
    if start and (declared := re.fullmatch(r'"?sep=(.)"?\s*', start[0], re.IGNORECASE)):
        separator, start[0] = declared[1], ""  # Excel's way to name it
    else:
        separator = _separator_of(start)
    rows = _rows(chain(start, lines), separator, table)
    sample = list(islice(rows, SAMPLE_LINES))
    header, skipped = _header_of(sample, named)
    width = max((len(cells) for _, cells in sample[skipped:]), default=0)
    columns = [name.strip() or str(index + 1) for index, name in enumerate(header or [""] * width)]

    def by_column() -> Iterator[NumberedRow]:
        for number, cells in chain(sample[skipped:], rows):
            if any(map(str.strip, cells[len(columns) :])):
                raise ShoalError(
                    f"line {number:,} of {table} has more cells than its header; "
                    f"put quotes around a cell that has a {separator!r}"
                )
            if cells != header:  # tables that were joined repeat it
                yield number, dict(zip(columns, cells, strict=False))

    return columns, by_column()


def _rows(lines: Iterable[str], separator: str, table: str) -> Iterator[tuple[int, list[str]]]:
    def noted() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    # Unless it is strict, a quote that is never closed swallows all the later rows.
    reader = csv.reader(noted(), delimiter=separator, skipinitialspace=True, strict=True)
    row_lines: list[str] = []
    while True:
        number, row_lines[:] = reader.line_num + 1, []
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write TSV with no quoting, so a quote there may be only text.
            if separator != "\t" or len(row_lines) > 1 or "field limit" in str(error):
                raise ShoalError(f"line {number:,} of {table} is not valid CSV: {error}") from None
            cells = row_lines[0].rstrip("\r\n").split(separator)
        if len(row_lines) > 1 and _swallows_an_input(cells, separator):
            raise ShoalError(
                f"line {number:,} of {table} opens a quote that takes in the next row; "
                "write a quote within a cell twice, and put the cell in quotes"
            )
        if any(map(str.strip, cells)):
            yield number, cells


def _swallows_an_input(cells: Sequence[str], separator: str) -> bool:
    """Whether a cell of several lines has a file that exists between separators."""
    lines = (line for cell in cells if separator in cell for line in cell.splitlines())
    return any(os.path.isfile(part) for line in lines for part in line.split(separator))


def _separator_of(lines: Sequence[str]) -> str:
    """Choose the one that splits the most lines into the same number of cells."""

    def consistent_lines(separator: str) -> int:
        try:
            widths = Counter(map(len, csv.reader(lines, delimiter=separator)))
        except csv.Error:
            return 0
        is_split = 2 * sum(n for width, n in widths.items() if width > 1) >= widths[1]
        return max((n for width, n in widths.items() if width > 1), default=0) if is_split else 0

    best = max(SEPARATORS, key=consistent_lines)
    return best if consistent_lines(best) else ","


def _header_of(
    sample: Sequence[tuple[int, list[str]]], named: Sequence[str]
) -> tuple[list[str], int]:
    """Return the header, empty if there is none, and the number of rows before the data.

    A row that may be data is never dropped as a title. Without a path, it gets an error row.
    """
    rows = [cells for _, cells in sample]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # A title has one cell, so in a wider table it is not the header.
    least = min(2, max(filled, default=0))
    inputs = [[i for i, cell in enumerate(row) if looks_like_input(cell)] for row in rows]
    first_data = next((i for i in range(len(rows)) if inputs[i] and filled[i] >= least), None)
    above = range(min(len(rows) if first_data is None else first_data, MAX_TITLE_ROWS + 1))
    leading = [i for i in above if filled[i] >= least]
    known = PATH_HEADINGS | {heading(name) for name in named if not name.isdecimal()} - {""}
    if headed := [i for i in leading if not known.isdisjoint(map(heading, rows[i]))]:
        leading = headed[-1:] if least == 1 else headed
    elif first_data is not None:
        # The column of paths has a heading, and a blank line sets a title apart from it.
        leading = [i for i in leading if "".join(rows[i][inputs[first_data][0] :][:1]).strip()]
        apart = [i for i in leading if i and sample[i][0] > sample[i - 1][0] + 1]
        leading = (apart or leading)[:1] if least == 1 else leading
    if not leading:
        width = 0 if first_data is None else len(rows[first_data])
        return [], next((i for i, row in enumerate(rows) if inputs[i] or len(row) >= width), 0)
    index = max(leading, key=filled.__getitem__)
    return rows[index], index + 1
