"""The rows' embeddings as unit vectors, and the nearest of them to a query."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shoal.client.errors import ShoalError

from .columns import column
from .result_set import ResultSet
from .row_groups import RowGroups

BLOCK_ROWS = 8192


class VectorBlock(NamedTuple):
    positions: np.ndarray
    vectors: np.ndarray


class NearestRows(NamedTuple):
    """Positions of rows, best first, and their cosines to the query."""

    positions: np.ndarray
    cosines: np.ndarray


def require_embeddings(results: ResultSet) -> None:
    if "embedding" not in results.groups.columns:
        raise ShoalError(
            f"{results.name} has no embeddings.\nRun a classifier with --embeddings, or a model "
            "such as facebook/dinov2-small; to search by words, google/siglip-base-patch16-224."
        )


def vector_blocks(groups: RowGroups, start: int = 0) -> Iterator[tuple[int, VectorBlock | None]]:
    """Yield the position at which each table ends, and the vectors that it has."""
    for first, table in groups.scan(["embedding"], start, BLOCK_ROWS):
        yield first + len(table), _block_of(first, column(table, "embedding"))


def all_blocks(groups: RowGroups) -> Iterator[VectorBlock]:
    return (block for _, block in vector_blocks(groups) if block)


def all_vectors(groups: RowGroups) -> VectorBlock:
    """Read every vector into one array, without holding them twice."""
    positions, vectors, count = np.empty(0, np.int64), np.empty((0, 0), np.float32), 0
    for block in all_blocks(groups):
        if not count:
            positions = np.empty(groups.rows, np.int64)
            vectors = np.empty((groups.rows, block.vectors.shape[1]), np.float32)
        _require_width(block.vectors.shape[1], vectors.shape[1])
        own = slice(count, count := count + len(block.positions))
        positions[own], vectors[own] = block
    return VectorBlock(positions[:count], vectors[:count])


def unit(vector: Any) -> np.ndarray:
    values = np.asarray(vector, np.float32)
    return values / (np.linalg.norm(values) or 1)


def nearest(
    blocks: Iterable[VectorBlock], query: np.ndarray, count: int, among: np.ndarray | None = None
) -> NearestRows:
    """Compare the query with every vector. `among` says by position which rows may be chosen."""
    found = [(np.empty(0, np.int64), np.empty(0, np.float32))]
    for block in blocks:
        _require_width(len(query), block.vectors.shape[1])
        found.append((block.positions, block.vectors @ query))
    positions, cosines = map(np.concatenate, zip(*found, strict=True))
    if among is not None:
        is_allowed = among[positions]
        positions, cosines = positions[is_allowed], cosines[is_allowed]
    least = np.partition(cosines, -count)[-count] if count < len(cosines) else -np.inf
    best = np.flatnonzero(cosines >= least)
    best = best[np.argsort(-cosines[best], kind="stable")[:count]]
    return NearestRows(positions[best], cosines[best].clip(-1, 1))


class LoadedEmbeddings:
    """Keeps the vectors in memory for many queries, and takes in rows that are added."""

    def __init__(self, groups: RowGroups) -> None:
        self._groups, self._lock = groups, threading.Lock()
        self._blocks: list[VectorBlock] = []
        self._end = 0

    def blocks(self) -> list[VectorBlock]:
        with self._lock:
            for end, block in vector_blocks(self._groups, self._end):
                self._end = end
                self._blocks += [block] if block else []
            return list(self._blocks)


def _block_of(first: int, lists: Any) -> VectorBlock | None:
    if lists.null_count == len(lists):
        return None
    has_vector = lists.is_valid().to_numpy(False)
    lists = lists.drop_null() if lists.null_count else lists
    if hasattr(lists, "value_lengths"):
        widths = lists.value_lengths().to_numpy()
        _require_width(widths.min(), widths.max())
    values = lists.flatten().to_numpy(False).astype(np.float32, copy=False).reshape(len(lists), -1)
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    positions, is_usable = first + np.flatnonzero(has_vector), np.isfinite(lengths) & (lengths > 0)
    if not is_usable.all():
        positions, values, lengths = positions[is_usable], values[is_usable], lengths[is_usable]
    return VectorBlock(positions, values / lengths[:, None]) if len(positions) else None


def _require_width(one: int, other: int) -> None:
    if one != other:
        raise ShoalError(
            f"embeddings of {one:,} and of {other:,} numbers cannot be compared; "
            "they come from different models"
        )
