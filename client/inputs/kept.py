"""The user's own columns, on their way from a table to the rows.

They travel as JSON values. A Parquet or Arrow table's types travel beside them, so that a Parquet
output has the same.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from shoal.actors.inference.formats import KeptColumn
from shoal.client.errors import ShoalError

MAX_KEPT_BYTES = 64 << 10
MAX_DEPTH = 32


def pack_kept(values: Mapping[str, Any], where: str) -> bytes:
    """`where` names the table's row, for errors."""
    try:
        packed = msgspec.msgpack.encode(_plain(values, MAX_DEPTH)) if values else b""
    except UnicodeError:
        raise ShoalError(f"{where} is not UTF-8; save the table as UTF-8") from None
    except RecursionError:
        raise ShoalError(f"{where} has values nested over {MAX_DEPTH} deep") from None
    if len(packed) > MAX_KEPT_BYTES:
        raise ShoalError(f"the kept columns of {where} take over 64 KiB; keep fewer")
    return packed


def unpack_kept(packed: bytes) -> dict[str, Any]:
    return msgspec.msgpack.decode(packed, type=dict[str, Any]) if packed else {}


def arrow_values(column: Any) -> list[Any]:
    """Return an Arrow column's values. Times and decimals become text, which loses no digit."""
    import pyarrow as pa

    try:
        if _is_text(column.type):
            column, own_type = column.cast(pa.string()), column.type
            column.cast(own_type)  # as the output will, which must not fail
        values: list[Any] = column.to_pylist()
    except (pa.ArrowInvalid, OverflowError) as error:
        raise ShoalError(f"a column of the table has a value out of range: {error}") from None
    return values


def declared_column(name: str, arrow_type: Any) -> KeptColumn:
    """Describe a column, with its type if `typed_array` can restore that."""
    import pyarrow as pa

    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    if not (_is_json(arrow_type) or _is_text(arrow_type) or _is_binary(arrow_type)):
        return KeptColumn(name)
    return KeptColumn(name, pa.schema([("", arrow_type)]).serialize().to_pybytes())


def declared_type(arrow_schema: bytes) -> Any:
    import pyarrow as pa

    return pa.ipc.read_schema(pa.py_buffer(arrow_schema)).field(0).type


def typed_array(values: list[Any], arrow_type: Any) -> Any:
    """Undo `arrow_values` and `pack_kept`."""
    import pyarrow as pa

    if _is_text(arrow_type):
        return pa.array(values, pa.string()).cast(arrow_type)
    if _is_binary(arrow_type):
        values = [None if value is None else bytes.fromhex(value) for value in values]
    return pa.array(values, arrow_type)


def _plain(value: Any, depth_left: int) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if depth_left < 0:
        raise RecursionError
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth_left - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth_left - 1) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), depth_left - 1)
    return value.hex() if isinstance(value, bytes) else str(value)


def _is_text(arrow_type: Any) -> bool:
    from pyarrow import types

    checks = types.is_timestamp, types.is_date, types.is_decimal
    return any(check(arrow_type) for check in checks)


def _is_binary(arrow_type: Any) -> bool:
    from pyarrow import types

    checks = types.is_binary, types.is_large_binary, types.is_fixed_size_binary
    return any(check(arrow_type) for check in checks)


def _is_json(arrow_type: Any) -> bool:
    from pyarrow import types

    nested = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_struct
    if any(check(arrow_type) for check in nested):
        fields = map(arrow_type.field, range(arrow_type.num_fields))
        return arrow_type.num_fields > 0 and all(_is_json(field.type) for field in fields)
    numbers = types.is_integer, types.is_float32, types.is_float64, types.is_boolean
    return any(check(arrow_type) for check in (*numbers, types.is_string, types.is_large_string))
