"""An inference job as the log describes it: its pages, and which inputs have rows."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from msgspec.structs import replace

from shoal.actors.coordinator.entries import PagesAdded, RowsSaved, ShortcutsSaved
from shoal.actors.coordinator.job import BaseJob
from shoal.actors.coordinator.messages.batches import Batch
from shoal.actors.coordinator.messages.jobs import MAX_INPUTS, JobSpec, Page, Shortcuts
from shoal.actors.coordinator.messages.rows import RowRange, RowSegment
from shoal.actors.replication.messages import Digest
from shoal.bus import Message

from .ranges import RangeSet

SAVED_PER_ENTRY = 2000
PAGES_PER_ENTRY = 200
FREED_AT_ONCE = 5000


class InferenceJob(BaseJob):
    units = "rows"

    def __init__(self, spec: JobSpec, name: str) -> None:
        super().__init__(spec, name)
        self.pages: list[Page] = []
        # The index of each page's first input, followed by the total.
        self.page_starts = [0]
        self.missing, self.failures = RangeSet(), RangeSet()
        # The segments in the order of their commits. `freed` counts them.
        self.history: list[RowSegment] = []
        self._segments: list[RowSegment] = []
        # By an input without a row: the identical inputs that wait for it; and all of those.
        self._duplicates: dict[int, list[int]] = {}
        self.waiting = RangeSet()
        # Those that have stopped waiting because the other input failed. It is not saved.
        self.released: list[int] = []
        self.add_pages(spec.pages)

    @property
    def total(self) -> int:
        return self.page_starts[-1]

    @property
    def done(self) -> int:
        return self.total - self.missing.size

    @property
    def failed(self) -> int:
        return self.failures.size

    def unneeded(self) -> tuple[int | None, RangeSet] | None:
        if self.state == "cancelled":
            return None, RangeSet(range(MAX_INPUTS))
        assert self.freed is not None
        segments, spans = self.history[self.freed : self.freed + FREED_AT_ONCE], RangeSet()
        for span in (span for segment in segments for span in self.successes(segment)):
            spans.add(span)
        return (self.freed + len(segments), spans) if segments else None

    def add_pages(self, pages: Iterable[Page]) -> None:
        before = self.total
        for page in pages:
            self.pages.append(page)
            self.page_starts.append(self.total + page.count)
        self.missing.add(range(before, self.total))

    def commit(self, digest: Digest, run: RowRange) -> int:
        """Record where some rows are stored. Returns how many of them were new."""
        # Only indexes without a row take one, so a batch may be run twice or cut differently.
        parts = self.missing.remove(run.span)
        for part in parts:
            self._keep(
                RowSegment(part.start, len(part), digest, run.offset + part.start - run.first)
            )
            self._fail(index for index in run.failed if index in part)
        if self._duplicates:
            originals = (index for part in parts for index in part if index in self._duplicates)
            self._settle([(copy, i) for i in originals for copy in self._duplicates.pop(i)])
        return sum(map(len, parts))

    def take_shortcuts(self, shortcuts: Shortcuts) -> None:
        offset = 0
        for first, count in shortcuts.reused:
            assert shortcuts.reused_block
            self.resumed += self.commit(shortcuts.reused_block, RowRange(first, count, offset))
            offset += count
        self._wait(pair for pair in shortcuts.duplicates if pair[1] in self.missing)
        self._settle([pair for pair in shortcuts.duplicates if pair[1] not in self.missing])

    def _wait(self, duplicates: Iterable[tuple[int, int]]) -> None:
        for copy, original in duplicates:
            self._duplicates.setdefault(original, []).append(copy)
            self.waiting.add(range(copy, copy + 1))

    def _settle(self, duplicates: list[tuple[int, int]]) -> None:
        """Give duplicates the rows of their originals, in as few segments as possible."""
        segments: list[RowSegment] = []
        for copy, original in sorted(duplicates):
            self.waiting.remove(range(copy, copy + 1))
            if original in self.failures:  # the cause may be its own, such as a missing file
                self.released.append(copy)
            elif self.missing.remove(range(copy, copy + 1)):
                (source,) = self.segments(range(original, original + 1), 1)
                own = RowSegment(copy, 1, source.digest, source.offset + original - source.first)
                if segments and _continues(segments[-1], own):
                    segments[-1] = replace(segments[-1], count=segments[-1].count + 1)
                else:
                    segments.append(own)
                self.shared += 1
        for segment in segments:
            self._keep(segment)

    def retry(self) -> None:
        segments, self._segments, self.history = self._segments, [], []
        for old in segments:
            for part in self.successes(old):
                offset = old.offset + part.start - old.first
                self._keep(RowSegment(part.start, len(part), old.digest, offset))
        for span in self.failures:
            self.missing.add(span)
        self.failures, self.freed, self.skips_missing = RangeSet(), 0, False
        self.released = []
        super().retry()

    def successes(self, segment: RowSegment) -> RangeSet:
        span = range(segment.first, segment.first + segment.count)
        good = RangeSet(span)
        for failed in self.failures.within(span):
            good.remove(failed)
        return good

    def segments(self, span: range, limit: int) -> list[RowSegment]:
        low = bisect_right(
            self._segments, span.start, key=lambda segment: segment.first + segment.count
        )
        high = bisect_left(self._segments, span.stop, key=_start)
        return self._segments[low : min(high, low + limit)]

    def batch(self, span: range, number: int) -> Batch:
        """Make a batch of as much of `span` as lies in one page."""
        page = bisect_right(self.page_starts, span.start) - 1
        count = min(span.stop, self.page_starts[page + 1]) - span.start
        offset, digest = span.start - self.page_starts[page], self.pages[page].digest
        return Batch(
            self.id, span.start, count, digest, offset, self.attempt, number, self.skips_missing
        )

    def save(self) -> Iterator[Message]:
        yield from super().save()
        for start in range(len(self.spec.pages), len(self.pages), PAGES_PER_ENTRY):
            yield PagesAdded(self.id, start, tuple(self.pages[start : start + PAGES_PER_ENTRY]))
        if self.spec.is_open and not self.is_open:
            yield PagesAdded(self.id, len(self.pages), (), is_last=True)
        failed = chain.from_iterable(self.failures)
        for start in range(0, max(len(self.history), self.failures.size), SAVED_PER_ENTRY):
            segments = tuple(self.history[start : start + SAVED_PER_ENTRY])
            yield RowsSaved(self.id, segments, tuple(islice(failed, SAVED_PER_ENTRY)))
        waiting = [(copy, i) for i, copies in self._duplicates.items() for copy in copies]
        for start in range(0, len(waiting) or bool(self.resumed or self.shared), SAVED_PER_ENTRY):
            some = tuple(waiting[start : start + SAVED_PER_ENTRY])
            yield ShortcutsSaved(self.id, self.resumed, self.shared, some)

    def restore_shortcuts(self, saved: ShortcutsSaved) -> None:
        self.resumed, self.shared = saved.resumed, saved.shared
        self._wait(saved.waiting)

    def restore_rows(self, rows: RowsSaved) -> None:
        for segment in rows.segments:
            self.missing.remove(range(segment.first, segment.first + segment.count))
            self._keep(segment)
        self._fail(rows.failed)

    def _keep(self, segment: RowSegment) -> None:
        self.history.append(segment)
        insort(self._segments, segment, key=_start)

    def _fail(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            self.failures.add(range(index, index + 1))


def _continues(segment: RowSegment, following: RowSegment) -> bool:
    ends = segment.first + segment.count, segment.digest, segment.offset + segment.count
    return ends == (following.first, following.digest, following.offset)


def _start(segment: RowSegment) -> int:
    return segment.first
