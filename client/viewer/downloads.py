"""A selection as a CSV file, or as a list of paths that `@LIST` takes."""

import csv
import io
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from shoal.bus.batched import batched
from shoal.client.outputs.csv_files import csv_rows
from shoal.client.query.columns import IDENTITY, column
from shoal.client.query.result_set import ResultSet
from shoal.vision.kinds.base import ColumnType, OutputColumn

ROWS_PER_CHUNK = 1000
_OWN_COLUMNS: dict[str, ColumnType] = {
    "label": "text",
    "class_index": "integer",
    "score": "number",
    "top": "predictions",
    "output": "path",
    "width": "integer",
    "height": "integer",
    "detections": "detections",
    "frame": "integer",
    "time_s": "number",
}


def csv_chunks(results: ResultSet, positions: np.ndarray) -> Iterator[bytes]:
    """The file has the columns of the results, apart from the embeddings."""
    own = {name: type for name, type in _OWN_COLUMNS.items() if name in results.groups.columns}
    ranks = _most_ranks(results) if "top" in own else 0
    if not ranks:
        own.pop("top", None)
    columns = [OutputColumn(name, type, ranks) for name, type in own.items()]
    columns += (OutputColumn(name, "kept") for name in results.extra_names if name not in own)
    rows = (stored.row for stored in results.groups.take(positions, results.small_columns))
    cells = csv_rows(rows, columns, None)
    for some in batched(cells, ROWS_PER_CHUNK):
        csv.writer(text := io.StringIO()).writerows(some)
        yield text.getvalue().encode(errors="surrogateescape")


def list_chunks(results: ResultSet, positions: np.ndarray) -> Iterator[bytes]:
    """Paths are absolute and in input order. A video is listed once, for all its frames."""
    stored, last = results.groups.take(np.sort(positions), IDENTITY), None
    for some in batched(stored, ROWS_PER_CHUNK):
        lines = []
        for path in map(results.images.full_path, some):
            # A list cannot name an image from memory, or a path with a line break.
            if path and path != last and not {"\n", "\r"} & set(path):
                lines.append(f"{path}\n")
            last = path
        yield "".join(lines).encode(errors="surrogateescape")


def _most_ranks(results: ResultSet) -> int:
    tops = (column(table, "top") for _, table in results.groups.scan(["top"]))
    lengths = (pc.max(top.value_lengths()).as_py() for top in tops if top.null_count < len(top))
    return max(lengths, default=0)
