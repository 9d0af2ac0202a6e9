"""A job's rows as Arrow tables, each with what is needed to read its images."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from shoal.actors.coordinator.messages.jobs import JobStatus
from shoal.actors.inference.formats import InputFile, InputPage
from shoal.client.jobs.reader import JobReader, PageRows
from shoal.client.outputs.parquet import table_of_block
from shoal.client.results.input_columns import InputColumns
from shoal.vision.images.inputs import locate

from .columns import INPUT


def job_tables(reader: JobReader, status: JobStatus, follows: bool) -> Iterator[Any]:
    """Yield tables in input order, or with `follows` as rows are committed until the job ends.

    While it follows, it also yields each new `JobStatus`, and a retry brings rows again.
    """
    if not follows or status.state == "done":
        yield from (_table_of(reader, rows) for rows in reader.pages_in_order())
        return
    for now, pages in reader.commits():
        yield from (_table_of(reader, rows) for rows in pages)
        yield now


def _table_of(reader: JobReader, rows: PageRows) -> Any:
    columns = InputColumns()
    columns.add(rows.page)
    pictures = reader.bundle.settings.pictures
    table = table_of_block(rows.block, reader.kind, columns.with_those_of(reader.kind), pictures)
    return table.append_column(INPUT, _packed(rows.block.files, rows.page))


def _packed(files: Sequence[InputFile], page: InputPage) -> Any:
    encode = msgspec.msgpack.Encoder().encode
    located = (
        replace(file, path=file.path and locate(page.base, file.path), kept=b"") for file in files
    )
    return pa.array(list(map(encode, located)), pa.binary())
