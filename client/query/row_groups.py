"""Rows on disk, in groups that can be read one at a time and in any order.

A Parquet file is read where it lies. Other rows are first copied to a temporary file, as Arrow.
"""

import os
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from shoal.client.errors import ShoalError

from .columns import StoredRow, rows_of, standard_names, with_every_error

# Reading one row costs reading its group, so groups are kept small.
GROUP_ROWS = 5000
GROUP_BYTES = 2 << 20
# How many rows `take` holds at once.
TAKE_ROWS = 50_000

# Standard names, or None for all.
Names = Collection[str] | None


class RowGroups:
    """One thread may add groups while others read."""

    def __init__(self, name: str) -> None:
        self._name, self._held = name, ExitStack()
        self._readers: list[Callable[[Names], Any]] = []
        self._starts = [0]
        # The standard names of the columns that any group has, with their types.
        self.columns: dict[str, Any] = {}

    def close(self) -> None:
        self._held.close()

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def add_parquet(self, parquet: Any) -> None:
        """Add the row groups of an open `ParquetFile`, which is closed with this."""
        self._held.callback(parquet.close, force=True)
        names, lock = self._note_columns(parquet.schema_arrow), threading.Lock()

        def read(number: int, wanted: Names) -> Any:
            chosen = [name for name in names if wanted is None or names[name] in wanted]
            with lock:
                table = parquet.read_row_group(number, chosen, use_threads=False)
            return table.rename_columns([names[name] for name in table.schema.names])

        for number in range(parquet.num_row_groups):
            self._add(partial(read, number), parquet.metadata.row_group(number).num_rows)

    def add_table(self, table: Any) -> None:
        # The type of a column that has only nulls here is a guess, which other rows may disprove.
        empty = [name for name in table.schema.names if table[name].null_count == len(table)]
        table = table.drop_columns([name for name in empty if name != "status"])
        table = table.rename_columns(list(self._note_columns(table.schema).values()))
        size = max(1, min(GROUP_ROWS, GROUP_BYTES * len(table) // max(1, table.nbytes)))
        for batch in table.to_batches(size):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            try:
                offset, size_bytes = self._spool.tell(), self._spool.write(sink.getvalue())
                self._spool.flush()
            except OSError as error:
                raise ShoalError(f"cannot write a temporary file: {error.strerror}") from error
            self._add(partial(self._read_spooled, offset, size_bytes), len(batch))

    def scan(self, names: Names, start: int = 0, least_rows: int = 1) -> Iterator[tuple[int, Any]]:
        """Yield tables with their first positions. `start` must be where one of them ended.

        Neighbouring groups are joined up to `least_rows`, if their columns are alike.
        """
        tables: list[Any] = []
        for number in range(bisect_right(self._starts, start) - 1, len(self._starts) - 1):
            table, here = self._read(number, names), self._starts[number]
            if tables and (here - start >= least_rows or table.schema != tables[0].schema):
                yield start, pa.concat_tables(tables)
                start, tables = here, []
            tables.append(table)
        if tables:
            yield start, pa.concat_tables(tables)

    def all_rows(self, names: Names) -> Iterator[StoredRow]:
        for start, table in self.scan(names):
            yield from rows_of(table, range(start, start + len(table)))

    def take(self, positions: Sequence[int] | np.ndarray, names: Names) -> Iterator[StoredRow]:
        """Yield the rows at these positions, in this order."""
        for first in range(0, len(positions), TAKE_ROWS):
            some = [int(position) for position in positions[first : first + TAKE_ROWS]]
            found = {stored.position: stored for stored in self._in_order(sorted(some), names)}
            yield from (found[position] for position in some)

    def _in_order(self, positions: Iterable[int], names: Names) -> Iterator[StoredRow]:
        for number, inside in groupby(positions, lambda at: bisect_right(self._starts, at) - 1):
            own, start = list(inside), self._starts[number]
            yield from rows_of(self._read(number, names).take([at - start for at in own]), own)

    def _read(self, number: int, names: Names) -> Any:
        try:
            # Every table has a status, so it keeps its length even with none of the other columns.
            table = self._readers[number](None if names is None else {*names, "status"})
        except (pa.ArrowException, OSError) as error:
            raise ShoalError(f"cannot read {self._name}: it is damaged ({error})") from error
        return with_every_error(table) if names is None or "error" in names else table

    def _read_spooled(self, offset: int, size_bytes: int, wanted: Names) -> Any:
        table = pa.ipc.open_stream(os.pread(self._spool.fileno(), size_bytes, offset)).read_all()
        return table.select([n for n in table.schema.names if wanted is None or n in wanted])

    def _add(self, reader: Callable[[Names], Any], rows: int) -> None:
        if rows:
            self._readers.append(reader)
            self._starts.append(self.rows + rows)

    def _note_columns(self, schema: Any) -> dict[str, str]:
        names = standard_names(schema)
        self.columns = self.columns | {names[field.name]: field.type for field in schema}
        return names

    @cached_property
    def _spool(self) -> BinaryIO:
        return self._held.enter_context(tempfile.TemporaryFile())
