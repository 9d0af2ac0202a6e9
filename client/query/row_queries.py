"""The questions that a page asks of a `RowIndex`: which rows, and how many of each sort."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shoal.client.errors import UsageError

from .labels import NO_LABEL
from .row_index import RowIndex
from .selection import RowSelection

SCORE_BINS = 20
# A column with up to this many values is filtered by choosing one.
MAX_CHOICES = 30
_STATUSES = {
    "ok": "NOT is_error",
    "error": "is_error",
    "unlabelled": "NOT is_error AND label IS NULL",
}
_COLUMN_TESTS = {
    "from": "number_{} >= ?",
    "to": "number_{} <= ?",
    "is": "text_{} = ?",
    "has": "contains(lower(text_{}), lower(?))",
}
_FOLDER_END = re.compile(r"/+|::")

# By a true class as the user has spelt it: the model's name for it, or None.
ModelNames = Mapping[str, str | None]


class ChosenRows(NamedTuple):
    """A query for the selected rows, with its values and the Arrow tables that it names."""

    sql: str
    values: list[Any]
    tables: dict[str, Any]


class RowQueries:
    def __init__(self, index: RowIndex, model_names: Callable[[], ModelNames]) -> None:
        self._index, self._model_names = index, model_names

    def count(self, selection: RowSelection) -> int:
        return int(self._ask("SELECT count(*) AS n FROM chosen", selection)["n"][0].as_py())

    def positions(self, selection: RowSelection, offset: int = 0, limit: int = 2**31) -> np.ndarray:
        order = self._order(selection.sort)
        sql = f"SELECT position FROM chosen ORDER BY {order} LIMIT {limit:d} OFFSET {offset:d}"
        return np.asarray(self._ask(sql, selection)["position"], np.int64)

    def is_chosen(self, selection: RowSelection) -> np.ndarray:
        """Say for each position whether the selection has its row."""
        chosen = np.asarray(self._ask("SELECT position FROM chosen", selection)["position"])
        mask = np.zeros(self._index.results.groups.rows, bool)
        mask[chosen] = True
        return mask

    def spread_sample(self, count: int) -> np.ndarray:
        """Draw rows from each label in turn, and return them by label, the most confident first."""
        drawn = (
            "SELECT *, count(*) OVER (PARTITION BY label) AS size, "
            "row_number() OVER (PARTITION BY label ORDER BY hash(position)) AS turn "
            f"FROM chosen ORDER BY turn, size DESC, label LIMIT {count:d}"
        )
        order = "label IS NULL, size DESC, label, score DESC, input_index"
        found = self._ask(
            f"SELECT position FROM ({drawn}) ORDER BY {order}", RowSelection(status="ok")
        )
        return np.asarray(found["position"], np.int64)

    def label_counts(self, selection: RowSelection) -> Counter[str]:
        """Count the rows of each label, as if that label alone were chosen."""
        chosen = self._chosen(replace(selection, labels=()), for_each_label=True)
        counts = self._counts_by("own_label", chosen)
        return Counter({self._index.labels.names[label]: n for label, n in counts.items()})

    def status_counts(self, selection: RowSelection) -> dict[str, int]:
        counts = ", ".join(
            f"count(*) FILTER ({test}) AS {name}" for name, test in _STATUSES.items()
        )
        (found,) = self._ask(
            f"SELECT {counts} FROM chosen", replace(selection, status="")
        ).to_pylist()
        return dict(found)

    def folder_counts(self, selection: RowSelection) -> tuple[str, Counter[str]]:
        """Return the selection's folder, or the one that has all rows; and those directly in it."""
        names, below = self._index.folders.names, Counter[str]()
        common = os.path.commonprefix(names)  # noqa: RUF071 (it is cut at a separator next)
        top = common[: max((end.end() for end in _FOLDER_END.finditer(common)), default=0)]
        parent = selection.folder or top
        for folder, count in self._counts_by("folder", self._chosen(selection)).items():
            if end := _FOLDER_END.search(names[folder], len(parent)):
                below[names[folder][: end.end()]] += count
        return top, below

    def score_counts(self, selection: RowSelection, low: float, high: float) -> list[int]:
        step = (high - low) / SCORE_BINS or 1
        bin = f"least({SCORE_BINS - 1}, floor((score - {low!r}) / {step!r}))"
        chosen = self._chosen(replace(selection, min_score=None, max_score=None))
        counts = self._counts_by(f"CASE WHEN isfinite(score) THEN {bin} END", chosen)
        return [counts.get(number, 0) for number in range(SCORE_BINS)]

    def score_range(self) -> tuple[float, float] | None:
        """Return 0 and 1, unless the scores are raw values. Without scores, return None."""
        sql = "SELECT min(score) AS low, max(score) AS high FROM rows WHERE isfinite(score)"
        (found,) = self._index.query(sql).to_pylist()
        if found["low"] is None:
            return None
        return (0, 1) if found["low"] >= 0 and found["high"] <= 1 else (found["low"], found["high"])

    def truth_counts(self) -> dict[str, int]:
        counts = self._counts_by("truth", self._chosen(RowSelection(status="ok")))
        return {self._index.truths.names[truth]: count for truth, count in counts.items()}

    def pair_counts(self, selection: RowSelection) -> Counter[tuple[str, str]]:
        """Count the rows by true class and predicted class."""
        sql = "SELECT truth, label, count(*) FROM chosen WHERE truth IS NOT NULL GROUP BY ALL"
        whole = replace(selection, truth=None, predicted=None, is_mistake=False, status="ok")
        found, names, pairs = self._ask(sql, whole), self._model_names(), Counter[tuple[str, str]]()
        for truth, label, count in zip(*found.to_pydict().values(), strict=True):
            text = self._index.truths.names[truth]
            predicted = NO_LABEL if label is None else self._index.labels.names[label]
            pairs[names.get(text) or text, predicted] += count
        return pairs

    def described_columns(self) -> list[dict[str, Any]]:
        """Describe each filterable column: by its range, its few values, or only as text."""
        described = []
        for name, n in self._index.filter_columns.items():
            (facts,) = self._index.query(
                f"SELECT min(number_{n}) FILTER (isfinite(number_{n})) AS low, "
                f"max(number_{n}) FILTER (isfinite(number_{n})) AS high, "
                f"count(text_{n}) FILTER (number_{n} IS NULL) AS texts FROM rows"
            ).to_pylist()
            if not facts.pop("texts"):
                described += [{"name": name, **facts}] if facts["low"] is not None else []
                continue
            values = f"SELECT DISTINCT text_{n} AS value FROM rows WHERE text_{n} IS NOT NULL"
            choices = self._index.query(f"{values} LIMIT {MAX_CHOICES + 1}")["value"].to_pylist()
            is_few = len(choices) <= MAX_CHOICES
            described.append({"name": name, "choices": sorted(choices) if is_few else None})
        return described

    def _counts_by(self, key: str, chosen: ChosenRows) -> dict[int, int]:
        counts = (
            f"SELECT {key} AS key, count(*) AS n FROM chosen WHERE key IS NOT NULL GROUP BY ALL"
        )
        found = self._ask(counts, chosen).to_pydict()
        return dict(zip(found["key"], found["n"], strict=True))

    def _ask(self, sql: str, selection: RowSelection | ChosenRows) -> Any:
        chosen = self._chosen(selection) if isinstance(selection, RowSelection) else selection
        whole = f"WITH chosen AS NOT MATERIALIZED ({chosen.sql}) {sql}"
        return self._index.query(whole, chosen.values, **chosen.tables)

    def _order(self, sort: str) -> str:
        key, direction = sort.removeprefix("-"), "DESC" if sort.startswith("-") else "ASC"
        if key.startswith("+"):
            number = self._column_number(key[1:])
            keys = [f"number_{number}", f"text_{number}"]
        else:
            keys = ["score"] if key == "score" else []
        return ", ".join(
            [*(f"{one} {direction} NULLS LAST" for one in keys), "input_index, position"]
        )

    def _column_number(self, name: str) -> int:
        if name not in self._index.filter_columns:
            raise UsageError(f"the rows have no column {name[:80]!r}")
        return self._index.filter_columns[name]

    def _chosen(self, selection: RowSelection, for_each_label: bool = False) -> ChosenRows:
        """With several labels in a row, its score is that of the chosen label."""
        index, tables = self._index, dict[str, Any]()

        def among(name: str, numbers: list[int]) -> str:
            tables[f"chosen_{name}"] = pa.table({"number": pa.array(numbers, pa.int32())})
            return f"{name} IN (FROM chosen_{name})"

        tests: list[tuple[Any, ...]] = [(_STATUSES.get(selection.status, "true"),)]
        source = "(SELECT *, label AS own_label FROM rows)"
        is_label = selection.labels and among("label", index.labels.numbers_of(selection.labels))
        if index.results.has_several_labels and (is_label or for_each_label):
            best = "SELECT position, max(score) AS score, any_value(label) AS label FROM row_labels"
            labels = f"({best} WHERE {is_label} GROUP BY position)" if is_label else "row_labels"
            source = (
                "(SELECT rows.* REPLACE (own.score AS score), own.label AS own_label "
                f"FROM rows JOIN {labels} AS own USING (position))"
            )
        elif is_label:
            tests.append((is_label,))
        if selection.folder:
            inside = (name for name in index.folders.names if name.startswith(selection.folder))
            tests.append((among("folder", index.folders.numbers_of(inside)),))
        if selection.truth is not None:
            names = self._model_names()
            spellings = (text for text in names if (names[text] or text) == selection.truth)
            tests.append((among("truth", index.truths.numbers_of(spellings)),))
        if selection.is_mistake:
            tables["right_labels"] = self._right_labels()
            is_right = "right_labels.truth = own_rows.truth AND right_labels.label = own_rows.label"
            tests.append(
                (f"truth IS NOT NULL AND NOT EXISTS (FROM right_labels WHERE {is_right})",)
            )
        tests += self._tests_with_values(selection)
        where = " AND ".join(f"({test[0]})" for test in tests)
        values = [value for test in tests for value in test[1:]]
        return ChosenRows(f"FROM {source} AS own_rows WHERE {where}", values, tables)

    def _tests_with_values(self, selection: RowSelection) -> list[tuple[Any, ...]]:
        tests: list[tuple[Any, ...]] = [
            (sql, value)
            for sql, value in [
                ("score >= ?", selection.min_score),
                ("score <= ?", selection.max_score),
                ("contains(lower(path), lower(?))", selection.path or None),
            ]
            if value is not None
        ]
        for test, name, value in selection.column_tests:
            tests.append((_COLUMN_TESTS[test].format(self._column_number(name)), value))
        if selection.truth is not None or selection.is_mistake:
            tests.append((_STATUSES["ok"],))
        if selection.predicted == NO_LABEL:
            tests.append((_STATUSES["unlabelled"],))
        elif selection.predicted is not None:
            tests.append(
                ("label = ?", [*self._index.labels.numbers_of([selection.predicted]), -1][0])
            )
        return tests

    def _right_labels(self) -> Any:
        truths, labels = self._index.truths, self._index.labels
        pairs = [
            {"truth": truth, "label": label}
            for text, name in self._model_names().items()
            for truth in truths.numbers_of([text])
            for label in labels.numbers_of([name])
        ]
        return pa.Table.from_pylist(pairs, pa.schema({"truth": pa.int32(), "label": pa.int32()}))
