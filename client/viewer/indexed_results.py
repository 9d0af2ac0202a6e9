"""Results with their index and their true classes, as both the viewer and the report use them."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from shoal.client.analysis.class_metrics import matcher_of
from shoal.client.analysis.coco_truth import is_coco
from shoal.client.analysis.true_classes import TrueClasses
from shoal.client.errors import ShoalError, UsageError
from shoal.client.query.columns import StoredRow
from shoal.client.query.result_set import ResultSet
from shoal.client.query.row_index import RowIndex
from shoal.client.query.row_queries import ModelNames, RowQueries
from shoal.client.query.thumbnails import Thumbnails

# A folder of holiday photos may happen to be called "seashore". Folders count as true classes only
# if at least this share of the rows are in one that names a class.
LEAST_MATCHED_SHARE = 0.5


class IndexedResults:
    def __init__(self, results: ResultSet, truth: TrueClasses, index: RowIndex) -> None:
        self.results, self.index, self._truth = results, index, truth
        self.queries = RowQueries(index, self.model_names)
        self.thumbnails = Thumbnails(results.images)
        self._names: tuple[int, ModelNames] = 0, {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self.thumbnails.close()

    def load_more(self) -> bool:
        """Index some more rows, reading them first if need be. Returns False at the end."""
        return self.index.add_more() or self.results.load_more()

    def model_names(self) -> ModelNames:
        """Match the true classes so far with the model's. It is empty if they are not known."""
        with self._lock:
            if self._names[0] != (end := self.index.end):
                self._names = end, self._matched()
            return self._names[1]

    def require_matching_truth(self) -> None:
        """Raise `ShoalError` if true classes were given, and are of no use."""
        if not (self._truth.are_folders or self.model_names()):
            if counts := self.queries.truth_counts():
                raise self._truth.mismatch(counts, matcher_of(self.results))
            first = next(self.results.groups.all_rows(["path"]), None)
            raise self._truth.absence(first.row.place if first else "")

    def true_classes(self, rows: list[StoredRow]) -> dict[int, str]:
        """Return the true class of those rows that have one, by position."""
        if not (names := self.model_names()):
            return {}
        sql = "SELECT position, truth FROM rows WHERE truth IS NOT NULL AND position IN ?"
        found = self.index.query(sql, [[stored.position for stored in rows]]).to_pylist()
        texts = {one["position"]: self.index.truths.names[one["truth"]] for one in found}
        return {position: names.get(text) or text for position, text in texts.items()}

    def _matched(self) -> ModelNames:
        if not self.index.labels.names:
            return {}
        counts = self.queries.truth_counts()
        names = self._truth.model_names(counts, matcher_of(self.results, self.index.labels.names))
        matched = sum(count for text, count in counts.items() if names[text])
        least = LEAST_MATCHED_SHARE * sum(counts.values()) if self._truth.are_folders else 0
        return names if matched and matched >= least else {}


@contextmanager
def indexed(
    results: ResultSet, truth: Path | None, truth_column: str | None
) -> Iterator[IndexedResults]:
    """Yield the results with an empty index, which `load_more` fills."""
    if truth and is_coco(truth):
        raise UsageError("here --truth takes a table of classes; `shoal eval` takes a COCO file")
    # The first rows show the columns, and the folder that relative paths start from.
    while not results.groups.rows and results.load_more() and not results.is_running:
        pass
    if truth_column and not truth and results.is_running and not results.groups.rows:
        raise ShoalError(f"{results.name} has no rows yet, so its columns are unknown; try again")
    classes = TrueClasses(results, truth, truth_column)
    with (
        closing(RowIndex(results, classes)) as index,
        closing(IndexedResults(results, classes, index)) as made,
    ):
        yield made
