"""Class names in lines of text or in a table, with or without their indexes."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from io import StringIO

from shoal.client.inputs.table_columns import heading

# Headings, without spaces and punctuation, from the likeliest for the column of names on.
_NAME_HEADINGS = (
    *("displayname", "classname", "labelname", "categoryname", "name", "names", "commonname"),
    *("label", "labels", "class", "classes", "category", "species"),
)
_INDEX_HEADINGS = (
    *("index", "idx", "classindex", "classidx", "labelindex", "id", "classid", "labelid"),
    *("categoryid", "number", "no"),
)
_SEPARATORS = "\t", ";", ",", "|"
# The header may come after this many rows of titles.
MAX_TITLE_ROWS = 5

# A full stop, a bracket or a dash needs a space after it, since "001.ak47" and "1-up" are names.
_NUMBER_FIRST = re.compile(r"(?P<index>\d{1,9})(?:\s*[:,;=|]\s*|\s*[.)-]\s+|\s+)(?P<name>\S.*)")
_NUMBER_LAST = re.compile(r"(?P<name>.*?[^\s:,;=|])[\s:,;=|]{1,20}(?P<index>\d{1,9})")
MAX_LINE_CHARS = 4095


class BadLabels(Exception):
    """The text says what is wrong with the file, which it calls "it"."""


def in_index_order(entries: Sequence[tuple[int, str]]) -> list[str]:
    """The indexes must count from 0 or from 1, in any order, without a gap or a repeat."""
    if fault := _fault_in([index for index, _ in entries]):
        raise BadLabels(f"{fault}. If the numbers are parts of names, save those as a JSON list")
    return [name for _, name in sorted(entries)]


def names_in_lines(lines: Sequence[str]) -> list[str]:
    """A name on each line; or on each a name and its index, perhaps below a heading."""
    if max(map(len, lines)) > MAX_LINE_CHARS:
        raise BadLabels(f"it has a line of over {MAX_LINE_CHARS:,} characters")
    headings = {heading(word) for word in re.split(r"[\s:,;=|]+", lines[0])}
    has_header = headings & {*_INDEX_HEADINGS} and headings & {*_NAME_HEADINGS}
    body = lines[1:] if has_header and len(headings) == 2 else lines
    for pattern in _NUMBER_FIRST, _NUMBER_LAST:
        matches = [match for match in map(pattern.fullmatch, body) if match]
        entries = [(int(match["index"]), _unquoted(match["name"])) for match in matches]
        if len(matches) == len(body) > 1 and _are_numbered(entries, pattern is _NUMBER_FIRST):
            return in_index_order(entries)
    return list(lines)


def names_in_table(text: str) -> list[str]:
    """A CSV or TSV table, with a column of names and perhaps one of indexes."""
    rows = _rows(text)
    header, rows = _split_header(rows)
    if not rows:
        return []
    if len(rows) == 1 and not header:
        return [cell for cell in rows[0] if cell]
    width = len(header or rows[0])
    for row in rows:
        if len(row) > width:
            raise BadLabels(
                f"the row {', '.join(row)[:80]!r} has more cells than the first; "
                "put quotes around a name that has a comma"
            )
    columns = [[row[index] if index < len(row) else "" for row in rows] for index in range(width)]
    numbers = [index for index, cells in enumerate(columns) if all(map(_is_number, cells))]
    names = columns[_name_column(header, columns, numbers)]
    if "" in names:
        raise BadLabels(f"the row {', '.join(rows[names.index('')])[:80]!r} has no name")
    candidates = [index for index in numbers if columns[index] is not names]
    if header:
        headed = [
            index for heading in _INDEX_HEADINGS for index in candidates if header[index] == heading
        ]
        whole = [index for index in candidates if not _fault_in([*map(int, columns[index])])]
        # Under another heading, such as "count", only the first column can be an index.
        candidates = (
            [index for index in headed if index in whole]
            or headed
            or [index for index in whole if not index]
        )
    if not candidates:
        return names
    return in_index_order([*zip(map(int, columns[candidates[0]]), names, strict=True)])


def _rows(text: str) -> list[list[str]]:
    """Split at the separator that the most lines have. Empty rows and columns at the end go."""
    lines = [line for line in text.split("\n", 200)[:200] if line.strip()]
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    if not any(separator in line for line in lines):
        separator = ","
    try:
        reader = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise BadLabels(f"it is not a valid table: {error}") from error
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return [row for row in rows if row]


def _split_header(rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Return the headings, which are empty if there are none, and the rows below them."""
    usual_width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        headings = [heading(cell) for cell in row]
        is_known = any(heading in (*_NAME_HEADINGS, *_INDEX_HEADINGS) for heading in headings)
        # Below the first row of one column, such a word is rather a class.
        if len(row) == 1:
            if index == 0 and usual_width == 1 and headings[0] in _NAME_HEADINGS:
                return headings, rows[1:]
            if index == 0 and usual_width == 1 and headings[0] in ("id", "index"):
                raise BadLabels("it has a column of indexes, and none of names")
            continue
        below = rows[index + 1 :]
        is_above_numbers = any(
            not _is_number(cell)
            and all(place < len(other) and _is_number(other[place]) for other in below)
            for place, cell in enumerate(row)
        )
        # pandas writes 0 above a column that has no name.
        has_numbers = any(map(_is_number, row)) and row[0] != ""
        if not has_numbers and (is_known or (below and is_above_numbers)):
            return headings, below
        return [], rows[index:] if usual_width > 1 else rows
    return [], rows


def _name_column(header: list[str], columns: list[list[str]], numbers: list[int]) -> int:
    texts = [index for index, cells in enumerate(columns) if index not in numbers and any(cells)]
    headed = [header.index(heading) for heading in _NAME_HEADINGS if heading in header]
    if found := [index for index in headed if index in texts] or (
        texts if len(texts) == 1 else headed
    ):
        return found[0]
    if len(columns) == 1:
        return 0
    raise BadLabels('it is unclear which column has the names; give that one the heading "name"')


def _are_numbered(entries: Sequence[tuple[int, str]], is_number_first: bool) -> bool:
    """Whether the numbers are indexes, and no parts of names such as "2 stars" or "Apollo 1"."""
    indexes = [index for index, _ in entries]
    distinct = len({name.lower().removesuffix("s") for _, name in entries})
    # A list from 0 may well repeat a name, but not only one.
    least_distinct = 2 if is_number_first and 0 in indexes else 0.75 * len(entries)
    if distinct < max(2, least_distinct):
        return False
    if not _fault_in(indexes):
        return True
    # These are meant as indexes, and their gap or repeat is to be reported.
    has_text = not all(name.isdecimal() for _, name in entries)
    return is_number_first and has_text and min(indexes) <= 1 and max(indexes) <= 2 * len(entries)


def _fault_in(indexes: Sequence[int]) -> str | None:
    counts, first = Counter(indexes), 0 if 0 in indexes else 1
    if repeated := [index for index, count in counts.items() if count > 1]:
        return f"it has the class index {repeated[0]} twice"
    for index in range(first, first + len(indexes)):
        if index not in counts:
            return f"it has no name for the class index {index}"
    return None


def _is_number(cell: str) -> bool:
    return cell.isdecimal() and len(cell) < 10


def _unquoted(name: str) -> str:
    is_quoted = name[1:-1].strip() and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1] if is_quoted else name
