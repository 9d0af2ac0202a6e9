"""Reading a CSV or TSV table as a spreadsheet saves it. Every cell stays text."""

import csv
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
    header, skipped = _header_of([cells for _, cells in sample], named)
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
    # Unless it is strict, a quote that is never closed swallows all the later rows.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise ShoalError(
            f"line {number:,} of {table} is not valid CSV, perhaps for a stray quote: {error}"
        ) from None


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


def _header_of(rows: Sequence[list[str]], named: Sequence[str]) -> tuple[list[str], int]:
    """Return the header, empty if there is none, and the number of rows before the data."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # A title has one cell, so in a wider table it is neither the header nor data.
    least = min(2, max(filled, default=0))
    known = PATH_HEADINGS | {heading(name) for name in named if not name.isdecimal()}
    has_input = [any(map(looks_like_input, row)) for row in rows]
    data = [i for i in range(len(rows)) if has_input[i] and filled[i] >= least]
    first_data = data[0] if data else len(rows)
    leading = [i for i in range(min(first_data, MAX_TITLE_ROWS + 1)) if filled[i] >= least]
    if not leading:
        # Above the first full row, a row with only a path is data too.
        return [], has_input.index(True) if data else 0
    headed = [i for i in leading if not known.isdisjoint(map(heading, rows[i]))]
    if least == 1 and data:
        index = (headed or leading)[-1]
    else:
        index = max(headed or leading, key=filled.__getitem__)
    return rows[index], index + 1
