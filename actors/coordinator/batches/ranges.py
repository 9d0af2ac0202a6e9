"""A set of indexes, kept as sorted ranges that do not touch."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator


class RangeSet:
    def __init__(self, span: range = range(0)) -> None:
        # Starts and stops by turns, so an odd position in this list is inside the set.
        self._edges = [span.start, span.stop] if span else []
        self.size = len(span)

    def __iter__(self) -> Iterator[range]:
        return (range(*self._edges[start : start + 2]) for start in range(0, len(self._edges), 2))

    def __contains__(self, index: int) -> bool:
        return bool(bisect_right(self._edges, index) % 2)

    def first_from(self, index: int) -> int | None:
        position = bisect_right(self._edges, index)
        return index if position % 2 else next(iter(self._edges[position : position + 1]), None)

    def within(self, span: range) -> list[range]:
        """The parts of `span` that are in the set."""
        if not span:
            return []
        low, high = bisect_right(self._edges, span.start), bisect_left(self._edges, span.stop)
        edges = [span.start] * (low % 2) + self._edges[low:high] + [span.stop] * (high % 2)
        return [range(*edges[start : start + 2]) for start in range(0, len(edges), 2)]

    def add(self, span: range) -> None:
        if span:
            self.size += len(span) - sum(map(len, self.within(span)))
            low, high = bisect_left(self._edges, span.start), bisect_right(self._edges, span.stop)
            self._edges[low:high] = [span.start] * (1 - low % 2) + [span.stop] * (1 - high % 2)

    def remove(self, span: range) -> list[range]:
        """Remove `span` from the set, and return the parts of it that were there."""
        removed = self.within(span)
        if removed:
            low, high = bisect_left(self._edges, span.start), bisect_right(self._edges, span.stop)
            self._edges[low:high] = [span.start] * (low % 2) + [span.stop] * (high % 2)
            self.size -= sum(map(len, removed))
        return removed
