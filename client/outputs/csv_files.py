"""Writing rows as CSV, in which no text of the user's can run as a formula."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import msgspec

from shoal.client.results.rows import RowBlocks, RowCounts, to_row
from shoal.client.results.types import Row
from shoal.vision.kinds.base import OutputColumn, rounded
from shoal.vision.kinds.classify import Classify, Ranking
from shoal.vision.records import Result

from .value_columns import as_records, as_text

# A cell that begins with one of these, even after spaces, may run in a spreadsheet.
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
TEXT_GUARD = "'"
RANK_FIELDS = "label", "class_index", "score"
# A spreadsheet takes this for a number, and runs nothing.
_NUMBER = re.compile(r"[+-](\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
# A path like this is written as it is.
_PLAIN_PATH = re.compile(rb'[\w./][^",\r\n]*')
# Between 0 and this, a score with seven digits is written as Python writes a float.
_BELOW_ONE = 0.9999999

Columns = Sequence[OutputColumn]


def write_rows(path: Path, rows: Iterator[Row], columns: Columns) -> None:
    with _open(path) as file:
        csv.writer(file).writerows(csv_rows(rows, columns, path.parent))


def has_fast_path(rows: RowBlocks) -> bool:
    """Whether `write_blocks` can write these rows: a classifier's, with no other columns."""
    kind = rows.kind
    is_only_classes = isinstance(kind, Classify) and not kind.params.embeddings
    return is_only_classes and list(rows.columns) == list(kind.columns())


def write_blocks(path: Path, rows: RowBlocks, counts: RowCounts) -> None:
    """Write what `write_rows` would, with one formatting operation for each usual row."""
    kind, decode = rows.kind, msgspec.msgpack.Decoder(Ranking).decode
    assert isinstance(kind, Classify)
    ranks, labels = kind.top_k, kind.labels
    # For each class: its label's and its index's cells, and the place for its score.
    starts = [
        f",{_quoted(inert(label, TEXT_GUARD))},{index}," for index, label in enumerate(labels)
    ]
    templates = [start.replace("%", "%%") + "%.7g" for start in starts]
    with _open(path) as file:
        writer = csv.writer(file)
        writer.writerows(csv_rows((), rows.columns, None))
        for block in rows.blocks:
            usual, best = list[Result](), list[int]()
            for index, input_file, result in zip(*block, strict=True):
                ranking, name = (
                    None if result.error else decode(result.payload),
                    input_file.row_path,
                )
                if not ranking:
                    row = counts.add(to_row(index, input_file, result, kind))
                    writer.writerow([*csv_rows([row], rows.columns, None)][1])
                    continue
                classes, scores = ranking.classes, ranking.scores
                if scores and scores[-1] > 0 and scores[0] < _BELOW_ONE:
                    cells = "".join([templates[one] for one in classes]) % scores
                else:
                    pairs = zip(classes, scores, strict=True)
                    cells = "".join([f"{starts[one]}{rounded(score)}" for one, score in pairs])
                cells += ",,," * (ranks - len(classes))  # for those below a threshold
                text = os.fsdecode(name)
                if not _PLAIN_PATH.fullmatch(name):
                    text = _quoted(inert(text, "./"))
                file.write(f"{index},{text},ok,{cells}\r\n")
                usual.append(result)
                best += classes[:1]
            counts.rows += len(usual)
            counts.labels.update([labels[one] for one in best])
            counts.add_marks(usual)


def _open(path: Path) -> TextIO:
    # A name that is not UTF-8 keeps its bytes, so that the path still opens.
    return path.open("w", encoding="utf-8", errors="surrogateescape", newline="")


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def csv_rows(rows: Iterable[Row], columns: Columns, folder: Path | None) -> Iterator[list[Any]]:
    """Yield the header, and then each row's cells. `folder` is for a temporary file."""
    columns = [column for column in columns if column.in_csv]
    fixed = [column for column in columns if column.type != "json"]
    with as_records(rows, columns, folder) as table:
        headers = [header for column in fixed for header in _csv_headers(column)]
        headers = [inert(header, TEXT_GUARD) for header in headers]
        headers += (inert(name, TEXT_GUARD) for name in table.shapes)
        yield ["index", "path", "status", "error", *headers]
        for record in table.records:
            cells = [record["index"], inert(record["path"] or "", "./"), record["status"]]
            cells.append(inert(record["error"] or "", TEXT_GUARD))
            for column in fixed:
                cells += _csv_cells(column, record[column.name])
            yield [*cells, *(_csv_value(record.get(name)) for name in table.shapes)]


def _csv_value(value: Any) -> Any:
    return inert(as_text(value), TEXT_GUARD) if isinstance(value, str | list | dict) else value


def _csv_headers(column: OutputColumn) -> list[str]:
    """Predictions get columns from the second rank on, since the best has columns of its own."""
    if column.type != "predictions":
        return [column.name]
    return [f"{name}_{rank}" for rank in range(2, column.length + 1) for name in RANK_FIELDS]


def _csv_cells(column: OutputColumn, value: Any) -> list[Any]:
    if column.type == "predictions":
        cells: list[Any] = []
        for rank in (value or [])[1:]:
            cells += inert(rank["label"], TEXT_GUARD), rank["class_index"], rank["score"]
        return cells + [None] * (len(RANK_FIELDS) * (column.length - 1) - len(cells))
    if column.type == "kept" and isinstance(value, str) and _NUMBER.fullmatch(value):
        return [value]
    if value is not None and column.type == "numbers":
        return [json.dumps(shortened(value))]
    if value is not None and column.type in ("text", "path"):
        return [inert(value, "./" if column.type == "path" else TEXT_GUARD)]
    return [_csv_value(value)]


def inert(text: str, guard: str) -> str:
    """Put `guard` before text that a spreadsheet would otherwise run as a formula."""
    is_risky = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return guard + text if is_risky else text


def shortened(embedding: list[float]) -> list[float]:
    """Keep nine digits, which pin down a float32. The rest would double the file."""
    return [float(f"{value:.9g}") for value in embedding]
