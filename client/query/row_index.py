"""A DuckDB table of what rows are filtered and sorted by.

DuckDB gets its rows as Arrow tables and is shut off from files and the network, so it can load no
extension. Labels, folders and true classes are stored as numbers, and a user's columns under
numbered names, so no text of a user's is ever part of a query.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Protocol

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.client.scratch import scratch_folder
from shoal.vision.hardware import usable_cores

from .columns import EXTRA, column, folders_of, is_number
from .labels import RANKED_COLUMNS, best_labels, every_label
from .result_set import ResultSet

ROWS_PER_STEP = 50_000
MAX_FILTER_COLUMNS = 32
# More than this goes to a temporary file.
MEMORY_LIMIT = "1GB"
_SCHEMA = """
    CREATE TABLE rows (
        position INTEGER, input_index BIGINT, path VARCHAR, folder INTEGER, is_error BOOLEAN,
        label INTEGER, score DOUBLE, truth INTEGER
    );
    -- For results in which a row has several labels.
    CREATE TABLE row_labels (position INTEGER, label INTEGER, score DOUBLE);
"""


class TruthSource(Protocol):
    @property
    def columns(self) -> list[str]: ...

    def of(self, table: Any) -> Any: ...


class NumberedNames:
    """Gives each distinct text a number."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}

    def numbers_of(self, names: Iterable[str | None]) -> list[int]:
        return [self._numbers[name] for name in names if name in self._numbers]

    def encode(self, texts: Any) -> Any:
        distinct = pc.dictionary_encode(texts)
        names = distinct.dictionary.to_pylist()
        for name in names:
            if name not in self._numbers:
                self.names.append(name)
                self._numbers[name] = len(self.names) - 1
        return pa.array(self.numbers_of(names), pa.int32()).take(distinct.indices)


class RowIndex:
    """One thread may add rows while others query."""

    def __init__(self, results: ResultSet, truth: TruthSource) -> None:
        self.results, self._truth, self._held = results, truth, ExitStack()
        self.labels, self.folders, self.truths = NumberedNames(), NumberedNames(), NumberedNames()
        # By a filterable column's name: N, for its numbers in number_N and its texts in text_N.
        self.filter_columns: dict[str, int] = {}
        # The position up to which rows have been added. It also shows whether they have changed.
        self.end = 0
        self._has_errors = False
        settings: dict[str, Any] = {
            "temp_directory": str(self._held.enter_context(scratch_folder())),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": usable_cores(),
            "memory_limit": MEMORY_LIMIT,
        }
        self._database = self._held.enter_context(duckdb.connect(config=settings))
        self._database.execute("SET enable_external_access = false; SET lock_configuration = true")
        self._database.execute(_SCHEMA)

    def close(self) -> None:
        self._held.close()

    def query(self, sql: str, values: Iterable[Any] = (), **tables: Any) -> Any:
        """Run a statement, which may name these Arrow tables, and return what it selects."""
        with self._database.cursor() as cursor:
            for name, table in tables.items():
                cursor.register(name, table)
            found = cursor.sql(sql, params=list(values))
            return None if found is None else found.to_arrow_table()

    def add_more(self) -> bool:
        """Add some of the rows that have been read, and return False if it has them all."""
        results = self.results
        ranked = RANKED_COLUMNS if results.has_several_labels else ("label", "score")
        extras = [EXTRA + name for name in self._note_filter_columns()]
        wanted = ["index", "path", "error", *ranked, *extras, *self._truth.columns]
        start, table = next(results.groups.scan(wanted, self.end, ROWS_PER_STEP), (0, None))
        if table is None:
            pa.default_memory_pool().release_unused()
            return False
        self._insert(start, table)
        self.end = start + len(table)
        return True

    def _note_filter_columns(self) -> list[str]:
        for name in self.results.extra_names:
            found = self.results.groups.columns[EXTRA + name]
            is_scalar = not (pa.types.is_nested(found) or pa.types.is_binary(found))
            number = len(self.filter_columns)
            if is_scalar and name not in self.filter_columns and number < MAX_FILTER_COLUMNS:
                self.query(f"ALTER TABLE rows ADD COLUMN number_{number} DOUBLE")
                self.query(f"ALTER TABLE rows ADD COLUMN text_{number} VARCHAR")
                self.filter_columns = self.filter_columns | {name: number}
        return list(self.filter_columns)

    def _insert(self, start: int, table: Any) -> None:
        positions, paths = (
            np.arange(start, start + len(table), dtype=np.int32),
            column(table, "path"),
        )
        is_error = column(table, "error").is_valid()
        own = {
            "position": positions,
            "input_index": pc.coalesce(column(table, "index"), positions.astype(np.int64)),
            "path": paths,
            "folder": self.folders.encode(folders_of(paths)),
            "is_error": is_error,
            "label": self.labels.encode(best_labels(table)),
            "score": pc.if_else(pc.is_nan(scores := column(table, "score")), None, scores),
            "truth": self.truths.encode(self._truth.of(table)),
        }
        selected = list(own)
        for name, number in self.filter_columns.items():
            values = column(table, EXTRA + name)
            if is_number(values.type):
                own[f"number_{number}"] = values.cast(pa.float64(), safe=False)
                selected.append(f"number_{number}")
            elif not (pa.types.is_nested(values.type) or pa.types.is_null(values.type)):
                # A CSV file has its numbers as text.
                own[f"text_{number}"] = values.cast(pa.string())
                selected += (
                    f"text_{number}",
                    f"TRY_CAST(text_{number} AS DOUBLE) AS number_{number}",
                )
        new_rows = pa.table(own)
        if self.results.job and self._has_errors:  # a retry brings new rows for them
            replaced = "is_error AND input_index IN (SELECT input_index FROM new_rows)"
            self.query(f"DELETE FROM rows WHERE {replaced}", new_rows=new_rows)
        if self.results.has_several_labels:
            found = every_label(table)
            labels = self.labels.encode(found["label"].combine_chunks())
            columns = {
                "position": pc.add(found["row"], start),
                "label": labels,
                "score": found["score"],
            }
            self.query("INSERT INTO row_labels FROM new_labels", new_labels=pa.table(columns))
        self.query(
            f"INSERT INTO rows BY NAME SELECT {', '.join(selected)} FROM new_rows",
            new_rows=new_rows,
        )
        self._has_errors = self._has_errors or is_error.true_count > 0
