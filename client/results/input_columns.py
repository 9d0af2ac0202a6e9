"""The columns that rows get from their inputs: a video's frame and time, and the user's own."""

from typing import Any

from shoal.actors.inference.formats import InputPage
from shoal.client.inputs.kept import unpack_kept
from shoal.client.outputs.value_columns import Shape, merged_shape
from shoal.vision.kinds.base import Kind, OutputColumn

from .rows import kept_name


class InputColumns:
    """A file's columns come before its rows, so every page is added before any row is written."""

    def __init__(self) -> None:
        self._has_frames = False
        # By column: the types that its tables declare, and the shape of its values.
        self._declared: dict[str, set[bytes | None]] = {}
        self._shapes: dict[str, Shape] = {}

    def add(self, page: InputPage) -> None:
        self._has_frames = self._has_frames or any(f.frame for f in page.files if f.member)
        for column in page.kept_columns:
            self._declared.setdefault(column.name, set()).add(column.arrow_schema)
        for file in page.files if page.kept_columns else ():
            for name, value in unpack_kept(file.kept).items():
                self._shapes[name] = merged_shape(self._shapes.get(name), value)

    def with_those_of(self, kind: Kind[Any, Any]) -> list[OutputColumn]:
        columns = list(kind.columns())
        if self._has_frames:
            columns += OutputColumn("frame", "integer"), OutputColumn("time_s", "number")
        for name, schemas in self._declared.items():
            declared = next(iter(schemas)) if len(schemas) == 1 else None
            kept_type = declared or self._shapes.get(name)
            columns.append(OutputColumn(kept_name(name, kind), "kept", kept_type=kept_type))
        return columns
