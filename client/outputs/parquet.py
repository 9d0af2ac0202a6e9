"""Writing rows as Parquet. Arrow encodes one row group on a thread while the next is built."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from shoal.client.results.rows import RowBlock, RowBlocks, RowCounts, to_row
from shoal.client.results.run_record import PARQUET_KEY
from shoal.client.results.types import Row
from shoal.vision.kinds.base import Kind

from .arrow_tables import Columns, escaped, group_rows, schema_of, table_of_rows, tables_of

_REPEATING_COLUMNS = ["status", "error", "label", "top.list.element.label"]


def write_rows(path: Path, rows: Iterator[Row], columns: Columns, record: bytes) -> None:
    with tables_of(rows, columns, path.parent) as (schema, tables):
        _write(path, schema, tables, record)


def has_fast_path(rows: RowBlocks) -> bool:
    """Whether `write_blocks` can write these rows."""
    is_only_kind = list(rows.columns) == list(rows.kind.columns())
    return is_only_kind and rows.kind.arrow_columns([]) is not None


def write_blocks(path: Path, rows: RowBlocks, counts: RowCounts, record: bytes) -> None:
    schema, least_rows = schema_of(rows.columns), group_rows(rows.columns)

    def groups() -> Iterator[Any]:
        tables: list[Any] = []
        for block in rows.blocks:
            tables.append(_table_of(block, rows.kind, schema, counts))
            if sum(map(len, tables)) >= least_rows:
                yield _counted(pa.concat_tables(tables), counts)
                tables = []
        if tables:
            yield _counted(pa.concat_tables(tables), counts)

    _write(path, schema, groups(), record)


def table_of_block(block: RowBlock, kind: Kind[Any, Any], columns: Columns, pictures: bytes) -> Any:
    """Return the table that a Parquet file of only these rows would hold."""
    rows = RowBlocks(iter([block]), kind, columns, pictures)
    if has_fast_path(rows):
        return _table_of(block, kind, schema_of(columns), RowCounts())
    return table_of_rows(rows.rows(), columns)


def _write(path: Path, schema: Any, tables: Iterator[Any], record: bytes) -> None:
    schema = schema.with_metadata({PARQUET_KEY: record}) if record else schema
    # A dictionary of an embedding's numbers is slow to build, and only makes the file larger.
    use_dictionary = _REPEATING_COLUMNS if "embedding" in schema.names else True
    with (
        path.open("wb") as file,
        ParquetWriter(file, schema, use_dictionary=use_dictionary) as writer,
        ThreadPoolExecutor(1, "parquet") as thread,
    ):
        writing: Future[None] | None = None
        for table in tables:
            if writing:
                writing.result()
            writing = thread.submit(writer.write_table, table)
        if writing:
            writing.result()


def _table_of(block: RowBlock, kind: Kind[Any, Any], schema: Any, counts: RowCounts) -> Any:
    decode = msgspec.msgpack.Decoder(kind.Payload).decode
    errors = [result.error for result in block.results]
    arrays = kind.arrow_columns([None if r.error else decode(r.payload) for r in block.results])
    assert arrays is not None
    paths = [(f.path if f.listed_path is None else f.listed_path) or None for f in block.files]
    try:
        arrays |= {"path": pa.array(paths, pa.string()), "path_bytes": pa.nulls(len(paths))}
    except pa.ArrowInvalid:
        texts = [escaped(os.fsdecode(path)) if path else None for path in paths]
        exact = [None if not t or t.encode() == p else p for p, t in zip(paths, texts, strict=True)]
        arrays |= {"path": pa.array(texts, pa.string()), "path_bytes": pa.array(exact, pa.binary())}
    arrays["index"], arrays["error"] = pa.array(block.indexes), pa.array(errors, pa.string())
    arrays["status"] = pa.array(["ok", "error"]).take(arrays["error"].is_valid().cast(pa.int8()))
    counts.rows += len(errors) - (failed := len(errors) - errors.count(None))
    counts.add_marks(block.results)
    for index, file, result in zip(*block, strict=True) if failed else ():
        if result.error:
            counts.add(to_row(index, file, result, kind))
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def _counted(table: Any, counts: RowCounts) -> Any:
    if "label" in table.schema.names:
        labels, numbers = table["label"].drop_null().value_counts().flatten()
        counts.labels.update(dict(zip(labels.to_pylist(), numbers.to_pylist(), strict=True)))
    return table
