"""Which rows a page shows, and in what order. It is written in the page's URL."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from shoal.client.errors import UsageError

# How a function's or a kept column is tested. The URL has such keys as from.width=100.
COLUMN_TESTS = "from", "to", "is", "has"


class ColumnTest(NamedTuple):
    test: str
    column: str
    value: float | str


@dataclass(frozen=True)
class RowSelection:
    # A row is chosen if it has any of these.
    labels: tuple[str, ...] = ()
    min_score: float | None = None
    max_score: float | None = None
    # What its path begins with, and what the path contains in any letter case.
    folder: str = ""
    path: str = ""
    # "ok", "error", or "unlabelled" for a row that succeeded without a label.
    status: str = ""
    # A cell of the confusion matrix, or with `is_mistake` all but the diagonal.
    truth: str | None = None
    predicted: str | None = None
    is_mistake: bool = False
    column_tests: tuple[ColumnTest, ...] = ()
    # "score" or "+" and a column's name, after a "-" for the largest first. Empty is input order.
    sort: str = ""

    @classmethod
    def from_query(cls, pairs: Iterable[tuple[str, str]]) -> Self:
        """Read a URL's keys and values. Those that are not a selection's are ignored."""
        given = [(key, value) for key, value in pairs if value]
        last, tests = dict(given), []
        for key, value in given:
            test, dot, column = key.partition(".")
            if dot and test in COLUMN_TESTS:
                is_number = test in ("from", "to")
                tests.append(ColumnTest(test, column, _number(value) if is_number else value))
        return cls(
            labels=tuple(value for key, value in given if key == "label"),
            min_score=_number(last["min"]) if "min" in last else None,
            max_score=_number(last["max"]) if "max" in last else None,
            folder=last.get("folder", ""),
            path=last.get("path", ""),
            status=last.get("status", ""),
            truth=last.get("truth"),
            predicted=last.get("predicted"),
            is_mistake="mistakes" in last,
            column_tests=tuple(tests),
            sort=last.get("sort", ""),
        )


def _number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise UsageError(f"{text[:40]!r} is not a number")
