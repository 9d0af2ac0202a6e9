"""Building the Arrow columns of many rows at once, with no Python object for each value."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from .base import rounded

# The largest power of ten that a float64 holds exactly.
_MAX_POWER = 22
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_POWER + 1)])


def ranking_arrays(
    classes: Sequence[tuple[int, ...]],
    scores: Sequence[tuple[float, ...]],
    is_null: Sequence[bool],
    labels: Any,
) -> dict[str, Any]:
    """Return `label`, `class_index`, `score` and `top`. `labels` is an Arrow array."""
    lengths = np.fromiter(map(len, classes), np.int32, len(classes))
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    indexes = pa.array(np.fromiter(chain.from_iterable(classes), np.int64, offsets[-1]))
    values = all_rounded(np.fromiter(chain.from_iterable(scores), np.float64, offsets[-1]))
    fields = {"label": labels.take(indexes), "class_index": indexes, "score": pa.array(values)}
    ranks = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    best = pa.array(offsets[:-1], mask=lengths == 0)
    top = pa.ListArray.from_arrays(offsets, ranks, mask=pa.array(is_null, pa.bool_()))
    return {name: array.take(best) for name, array in fields.items()} | {"top": top}


def embedding_array(embeddings: Sequence[bytes | None]) -> Any:
    """Each embedding is little-endian float32."""
    lengths = np.array([len(one or b"") // 4 for one in embeddings], np.int32)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    values = np.frombuffer(b"".join(filter(None, embeddings)), "<f4")
    is_null = pa.array([one is None for one in embeddings], pa.bool_())
    return pa.ListArray.from_arrays(offsets, pa.array(values), mask=is_null)


def all_rounded(scores: np.ndarray) -> np.ndarray:
    """Give exactly what `rounded` does for each score."""
    with np.errstate(all="ignore"):
        powers = 6 - np.floor(np.log10(np.abs(scores)))
        is_plain = (powers >= 0) & (powers <= _MAX_POWER)
        scale = _POWERS_OF_TEN[np.where(is_plain, powers, 0).astype(np.intp)]
        scaled = scores * scale
        result: np.ndarray = np.rint(scaled) / scale
        # Near a tie, the error of the product could decide.
        is_plain &= np.abs(scaled - np.floor(scaled) - 0.5) > 1e-6
    for index in np.flatnonzero(~is_plain & (scores != 0)):
        result[index] = rounded(scores[index])
    return result
