"""One job as the log describes it: its pages, its terms, and which inputs have rows. Pure."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from ...bus import Message
from ..replication.messages import Digest
from .entries import JobSaved, JobStopped, PagesAdded, RowsSaved
from .messages import ENDED, Batch, JobSpec, JobState, Page, Run, Segment
from .ranges import RangeSet

SAVED_PER_ENTRY = 2000
PAGES_PER_ENTRY = 200


class Job:
    def __init__(self, spec: JobSpec, name: str) -> None:
        self.spec, self.id, self.name = spec, spec.id, name
        self.weight, self.priority, self.batch_size = spec.weight, spec.priority, spec.batch_size
        self.is_open, self.is_paused, self.skips_missing = spec.is_open, False, False
        self.stopped: JobStopped | None = None
        self.attempt = 0
        # Counts the changes that should take effect at once. It is not saved.
        self.revision = 0
        self.remarks: dict[str, str] = {}
        self.pages: list[Page] = []
        # And then the total.
        self.page_starts = [0]
        self.missing, self.failures = RangeSet(), RangeSet()
        # The segments in the order of their commits; and how many have had their inputs freed.
        self.history: list[Segment] = []
        self.freed: int | None = 0
        self._segments: list[Segment] = []
        self.add_pages(spec.pages)

    @property
    def total(self) -> int:
        return self.page_starts[-1]

    @property
    def done(self) -> int:
        return self.total - self.missing.size

    @property
    def state(self) -> JobState:
        if self.stopped:
            return "failed" if self.stopped.error else "cancelled"
        if not (self.missing.size or self.is_open):
            return "done"
        return "paused" if self.is_paused else "running"

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    def add_pages(self, pages: Iterable[Page]) -> None:
        before = self.total
        for page in pages:
            self.pages.append(page)
            self.page_starts.append(self.total + page.count)
        self.missing.add(range(before, self.total))

    def commit(self, digest: Digest, run: Run) -> int:
        """Returns how many rows were new."""
        # Only indexes without a row take one, so a batch may be run twice or cut differently.
        parts = self.missing.remove(run.span)
        for part in parts:
            self._keep(Segment(part.start, len(part), digest, run.offset + part.start - run.first))
            self._fail(index for index in run.failed if index in part)
        return sum(map(len, parts))

    def retry(self) -> None:
        segments, self._segments, self.history = self._segments, [], []
        for old in segments:
            for part in self.successes(old):
                offset = old.offset + part.start - old.first
                self._keep(Segment(part.start, len(part), old.digest, offset))
        for span in self.failures:
            self.missing.add(span)
        self.failures, self.stopped, self.freed = RangeSet(), None, 0
        self.attempt, self.skips_missing = self.attempt + 1, False

    def successes(self, segment: Segment) -> RangeSet:
        good = RangeSet(span := range(segment.first, segment.first + segment.count))
        for failed in self.failures.within(span):
            good.remove(failed)
        return good

    def segments(self, span: range, limit: int) -> list[Segment]:
        low = bisect_right(self._segments, span.start, key=lambda it: it.first + it.count)
        high = bisect_left(self._segments, span.stop, key=_start)
        return self._segments[low : min(high, low + limit)]

    def batch(self, span: range, number: int) -> Batch:
        """As much of `span` as lies in one page."""
        page = bisect_right(self.page_starts, span.start) - 1
        count = min(span.stop, self.page_starts[page + 1]) - span.start
        offset, digest = span.start - self.page_starts[page], self.pages[page].digest
        return Batch(
            self.id, span.start, count, digest, offset, self.attempt, number, self.skips_missing
        )

    def save(self) -> Iterator[Message]:
        terms = self.weight, self.priority, self.batch_size
        yield JobSaved(
            self.spec,
            self.attempt,
            self.stopped,
            self.name,
            self.is_paused,
            terms,
            self.remarks,
            self.freed,
            self.skips_missing,
        )
        for at in range(len(self.spec.pages), len(self.pages), PAGES_PER_ENTRY):
            yield PagesAdded(self.id, at, tuple(self.pages[at : at + PAGES_PER_ENTRY]))
        if self.spec.is_open and not self.is_open:
            yield PagesAdded(self.id, len(self.pages), (), is_last=True)
        failed = chain.from_iterable(self.failures)
        for at in range(0, max(len(self.history), self.failures.size), SAVED_PER_ENTRY):
            segments = tuple(self.history[at : at + SAVED_PER_ENTRY])
            yield RowsSaved(self.id, segments, tuple(islice(failed, SAVED_PER_ENTRY)))

    @classmethod
    def restored(cls, saved: JobSaved) -> "Job":
        job = cls(saved.spec, saved.name)
        job.attempt, job.stopped, job.is_paused = saved.attempt, saved.stopped, saved.is_paused
        job.remarks, job.freed = dict(saved.remarks), saved.freed
        job.skips_missing = saved.skips_missing
        if saved.terms:
            job.weight, job.priority, job.batch_size = saved.terms
        return job

    def restore_rows(self, rows: RowsSaved) -> None:
        for segment in rows.segments:
            self.missing.remove(range(segment.first, segment.first + segment.count))
            self._keep(segment)
        self._fail(rows.failed)

    def _keep(self, segment: Segment) -> None:
        self.history.append(segment)
        insort(self._segments, segment, key=_start)

    def _fail(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            self.failures.add(range(index, index + 1))


def _start(segment: Segment) -> int:
    return segment.first
