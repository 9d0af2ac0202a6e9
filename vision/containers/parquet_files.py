"""Parquet data sets that hold their images in a column, as Hugging Face's do."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any, BinaryIO

from shoal.vision.images.inputs import BadImage, is_read_error

from .members import HAS_CHANGED, MAX_MEMBER_BYTES, MEMBER_TOO_LARGE, ParquetRow, expands_too_much

# A row group is decoded this many bytes at a time, however large it is.
BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20
# How many values of a binary column are tried, to tell whether it holds images.
_TRIED_ROWS = 8


class ParquetImages:
    """An open Parquet file. Its methods raise `BadImage`. Reading rows in order is fastest."""

    def __init__(self, file: BinaryIO) -> None:
        from pyarrow.parquet import ParquetFile

        size_bytes = file.seek(0, 2)
        with as_parquet_damage():
            self.file = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            self.schema = self.file.schema_arrow
        metadata = self.file.metadata
        self._groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self.rows = sum(group.num_rows for group in self._groups)
        if self.rows != metadata.num_rows or any(group.num_rows < 0 for group in self._groups):
            raise BadImage("the data set is damaged: its counts of rows disagree")
        if expands_too_much(sum(group.total_byte_size for group in self._groups), size_bytes):
            raise BadImage("the data set expands to far more than any images would")
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = []
        # The column that is being read, and the rows of its batch and of its row group.
        self._column, self._batch_start, self._group_end = "", 0, 0

    def image_columns(self) -> list[str]:
        """Name the columns of Hugging Face's image type, or else the binary ones with images."""
        fields = [field for field in self.schema if self.can_hold_images(field.name)]
        structs = [field.name for field in fields if field.type.num_fields]
        return structs or [field.name for field in fields if self._begins_with_images(field.name)]

    def can_hold_images(self, column: str) -> bool:
        import pyarrow as pa

        index = self.schema.get_field_index(column)
        found = self.schema.field(index).type if index >= 0 else pa.null()
        if pa.types.is_struct(found) and found.get_field_index("bytes") >= 0:
            found = found.field("bytes").type
        return found in (pa.binary(), pa.large_binary(), pa.binary_view())

    def read(self, row: ParquetRow) -> bytes:
        if row.number >= self.rows or not self.can_hold_images(row.column):
            raise BadImage(HAS_CHANGED)
        with as_parquet_damage():
            if row.column != self._column or not self._batch_start <= row.number < self._group_end:
                self._open_group_of(row)
            while row.number >= self._batch_start + len(self._batch):
                self._batch_start += len(self._batch)
                self._batch = []
                batch = next(self._batches, None)
                if batch is None:
                    raise BadImage("the data set is damaged: its row group cannot be read")
                self._batch = batch.column(0)
        value = self._batch[row.number - self._batch_start].as_py()
        content: bytes | None = value.get("bytes") if isinstance(value, dict) else value
        if content is None:
            raise BadImage(f"the row has no image in the column {row.column}")
        if len(content) > MAX_MEMBER_BYTES:
            raise BadImage(MEMBER_TOO_LARGE)
        return content

    def _open_group_of(self, row: ParquetRow) -> None:
        start = 0
        for number, group in enumerate(self._groups):
            if row.number < start + group.num_rows:
                rows = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                self._batches = self.file.iter_batches(
                    min(max(1, rows), MAX_BATCH_ROWS), [number], [row.column], use_threads=False
                )
                self._column, self._batch = row.column, []
                self._batch_start, self._group_end = start, start + group.num_rows
                return
            start += group.num_rows

    def _begins_with_images(self, column: str) -> bool:
        from shoal.vision.images.decode import EncodedImage
        from shoal.vision.records import DEFAULT_MAX_PIXELS

        for number in range(min(self.rows, _TRIED_ROWS)):
            try:
                EncodedImage(BytesIO(self.read(ParquetRow(column, number))), DEFAULT_MAX_PIXELS)
            except BadImage:
                continue
            return True
        return False


@contextmanager
def as_parquet_damage() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_read_error(error):
            raise
        raise BadImage(f"not a Parquet file, or a damaged one: {error}") from None
