"""Grouping unit vectors that are linked by cosines at or above a threshold.

A small collection is compared in full. A large one is split into cells by k-means, and each vector
is compared with the members of its nearest few cells. How many it takes is measured: a sample is
searched exactly, and enough cells are taken to find nearly all of the sample's pairs.
"""

import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# Comparing in full takes count² * width / 2 multiplications.
MAX_EXACT_WORK = 100_000**2 * 384
TILE_ROWS = 2048
CELL_ROWS = 500
TRAINING_ROWS_PER_CELL = 30
SAMPLE_ROWS = 1000
# A vector with many copies counts for no more than this many of the sample's pairs.
PAIRS_PER_SAMPLE_ROW = 10
FOUND_SHARE = 0.995
MIN_PROBES = 8
MAX_PROBES = 64
MAX_PENDING_LINKS = 1 << 20
# Equal vectors may have a cosine just under 1 in float32.
ROUNDING = 1e-6

# Two arrays of the vectors' numbers, all of whose pairs are compared.
Tile = tuple[np.ndarray, np.ndarray]
OnProgress = Callable[[int, int], None]


class Components:
    """The connected components of a graph whose links are added many at a time."""

    def __init__(self, count: int) -> None:
        self.labels = np.arange(count)
        self._pending: list[np.ndarray] = []
        self._pending_count = 0

    def link(self, some: np.ndarray, others: np.ndarray) -> None:
        self._pending.append(np.stack([self.labels[some], self.labels[others]]))
        self._pending_count += len(some)
        if self._pending_count > MAX_PENDING_LINKS:
            self.merge()

    def merge(self) -> np.ndarray:
        """Apply the links so far, and return each node's component."""
        if self._pending:
            links, count = np.concatenate(self._pending, axis=1), len(self.labels)
            graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
            self.labels = connected_components(graph, directed=False)[1][self.labels]
            self._pending, self._pending_count = [], 0
        return self.labels


def linked_components(
    vectors: np.ndarray, threshold: float, on_progress: OnProgress = lambda done, total: None
) -> np.ndarray:
    """Return a number for each vector, which it shares with all that a chain links it to."""
    count, least = len(vectors), threshold - ROUNDING
    components, is_exact = Components(count), count * vectors.size <= MAX_EXACT_WORK
    if is_exact:
        everything = np.arange(count)
        tiles = [
            (everything[at : at + TILE_ROWS], everything[at:]) for at in range(0, count, TILE_ROWS)
        ]
    else:
        on_progress(0, count)
        tiles = _tiles_of_cells(vectors, least)
    work = np.cumsum([len(some) * len(others) for some, others in tiles])
    for done, (some, others) in zip(work, tiles, strict=True):
        for part in _parts(some):
            own = vectors[part]
            for other_part in _parts(others):
                _compare(own, part, other_part, vectors, least, components)
        on_progress(int(count * (done / work[-1])), count)
    return components.merge()


def groups_of(labels: np.ndarray) -> list[np.ndarray]:
    """List the members of each label that several have, in ascending order."""
    members = np.flatnonzero(np.bincount(labels)[labels] > 1)
    members = members[np.argsort(labels[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(labels[members])) + 1) if len(members) else []


def _compare(
    own: np.ndarray,
    some: np.ndarray,
    others: np.ndarray,
    vectors: np.ndarray,
    least: float,
    components: Components,
) -> None:
    labels, other_labels = components.labels[some], components.labels[others]
    # Without this, a million blank frames would each be compared with all the others.
    if labels.min() == labels.max() == other_labels.min() == other_labels.max():
        return
    rows, columns = np.divmod(np.flatnonzero(own @ vectors[others].T >= least), len(others))
    is_new = labels[rows] != other_labels[columns]
    if is_new.any():
        components.link(some[rows[is_new]], others[columns[is_new]])


def _tiles_of_cells(vectors: np.ndarray, least: float) -> list[Tile]:
    """Pair each cell's members with the vectors that have it among their nearest cells."""
    random, count = np.random.default_rng(0), len(vectors)
    cells = max(1, min(count // CELL_ROWS, 2 * math.isqrt(count)))
    training = vectors[random.choice(count, min(count, cells * TRAINING_ROWS_PER_CELL), False)]
    with warnings.catch_warnings(action="ignore"):  # an empty cell does no harm
        centres, _ = kmeans2(training, training[:cells], iter=4, minit="matrix")
    centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(ROUNDING)
    probes = _needed_probes(vectors, centres, least, random)
    nearest = np.concatenate(
        [_nearest_cells(vectors[part], centres, probes) for part in _parts(np.arange(count))]
    )
    members, visitors = _by_cell(nearest[:, :1], cells), _by_cell(nearest, cells)
    return [tile for tile in zip(members, visitors, strict=True) if len(tile[0])]


def _needed_probes(
    vectors: np.ndarray, centres: np.ndarray, least: float, random: np.random.Generator
) -> int:
    sample = random.choice(len(vectors), min(len(vectors), SAMPLE_ROWS), replace=False)
    own, counts = vectors[sample], np.zeros(len(sample), int)
    pairs = [np.empty((2, 0), int)]
    for part in _parts(random.permutation(len(vectors))):
        is_open = np.flatnonzero(counts < PAIRS_PER_SAMPLE_ROW)
        is_near = (own[is_open] @ vectors[part].T >= least) & (sample[is_open, None] != part)
        rows = np.flatnonzero(is_near.any(axis=1))
        counts[is_open[rows]] += 1
        pairs.append(np.stack([sample[is_open[rows]], part[is_near[rows].argmax(axis=1)]]))
    some, others = (vectors[side] @ centres.T for side in np.concatenate(pairs, axis=1))
    # A pair is found from either side.
    ranks = np.minimum(_rank_of_cell(some, others), _rank_of_cell(others, some))
    needed = 1 + math.ceil(np.quantile(ranks, FOUND_SHARE)) if len(ranks) else 0
    return min(max(needed, MIN_PROBES), MAX_PROBES, len(centres))


def _rank_of_cell(cosines: np.ndarray, partners_cosines: np.ndarray) -> np.ndarray:
    """For each vector: how many cells are nearer to it than its partner's own cell is."""
    cells = partners_cosines.argmax(axis=1, keepdims=True)
    ranks: np.ndarray = (cosines > np.take_along_axis(cosines, cells, axis=1)).sum(axis=1)
    return ranks


def _nearest_cells(vectors: np.ndarray, centres: np.ndarray, probes: int) -> np.ndarray:
    """Return each vector's nearest cells, the nearest first."""
    cosines, rows = vectors @ centres.T, np.arange(len(vectors))
    nearest = np.empty((len(vectors), probes), np.int32)
    for probe in range(probes):  # for so few, this is quicker than a partition
        nearest[:, probe] = cosines.argmax(axis=1)
        cosines[rows, nearest[:, probe]] = -np.inf
    return nearest


def _by_cell(nearest: np.ndarray, cells: int) -> list[np.ndarray]:
    order = np.argsort(nearest.ravel(), kind="stable") // nearest.shape[1]
    return np.split(order, np.bincount(nearest.ravel(), minlength=cells).cumsum()[:-1])


def _parts(numbers: np.ndarray) -> Iterator[np.ndarray]:
    return (numbers[start : start + TILE_ROWS] for start in range(0, len(numbers), TILE_ROWS))
