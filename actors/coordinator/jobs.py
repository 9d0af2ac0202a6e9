"""The jobs that the log describes. Pure: the same entries always give the same table.

The log's entries are stored data. Their names and fields never change; new fields have defaults.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from itertools import accumulate

from ...bus import Message
from ..replication.messages import Digest
from .messages import Batch, JobSpec, JobState, Segment
from .ranges import RangeSet

SAVED_PER_ENTRY = 2000


class JobSubmitted(Message, frozen=True):
    spec: JobSpec


class JobStopped(Message, frozen=True):
    job: str
    error: str | None


class JobRetried(Message, frozen=True):
    job: str
    attempt: int


class RowsCommitted(Message, frozen=True):
    job: str
    first: int
    count: int
    digest: Digest
    failed: tuple[int, ...]


class JobSaved(Message, frozen=True):
    """In snapshots, as is `RowsSaved`."""

    spec: JobSpec
    attempt: int
    stopped: JobStopped | None


class RowsSaved(Message, frozen=True):
    job: str
    segments: tuple[Segment, ...]
    failed: tuple[int, ...]


class Job:
    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self._page_starts = [0, *accumulate(page.count for page in spec.pages)]
        self.total = self._page_starts[-1]
        self.missing = RangeSet(range(self.total))
        self.attempt = 0
        self._failed = array("q")
        self.stopped: JobStopped | None = None
        self._segments: list[Segment] = []

    @property
    def done(self) -> int:
        return self.total - self.missing.size

    @property
    def failed(self) -> int:
        return len(self._failed)

    @property
    def state(self) -> JobState:
        if self.stopped:
            return "failed" if self.stopped.error else "cancelled"
        return "running" if self.missing.size else "done"

    def commit(self, rows: RowsCommitted) -> None:
        # Only indexes without a row take one, so a batch may be run twice or cut differently.
        for part in self.missing.remove(range(rows.first, rows.first + rows.count)):
            segment = Segment(part.start, len(part), rows.digest, part.start - rows.first)
            insort(self._segments, segment, key=_start)
            self._failed.extend(index for index in rows.failed if index in part)

    def retry(self) -> None:
        good = RangeSet(range(self.total))
        for index in sorted(self._failed):
            good.remove(range(index, index + 1))
        segments, self._segments = self._segments, []
        self.missing, self._failed = RangeSet(range(self.total)), array("q")
        self.attempt += 1
        for old in segments:
            for part in good.within(range(old.first, old.first + old.count)):
                self.missing.remove(part)
                offset = old.offset + part.start - old.first
                self._segments.append(Segment(part.start, len(part), old.digest, offset))

    def save(self) -> Iterator[Message]:
        yield JobSaved(self.spec, self.attempt, self.stopped)
        for at in range(0, max(len(self._segments), self.failed), SAVED_PER_ENTRY):
            part = slice(at, at + SAVED_PER_ENTRY)
            yield RowsSaved(self.spec.id, tuple(self._segments[part]), tuple(self._failed[part]))

    def restore(self, rows: RowsSaved) -> None:
        for segment in rows.segments:
            self.missing.remove(range(segment.first, segment.first + segment.count))
        self._segments += rows.segments
        self._failed.extend(rows.failed)

    def segments(self, start: int, limit: int) -> list[Segment]:
        at = bisect_left(self._segments, start, key=_start)
        return self._segments[at : at + limit]

    def batch(self, span: range) -> Batch:
        """As much of `span` as lies in one page."""
        page = bisect_right(self._page_starts, span.start) - 1
        count = min(span.stop, self._page_starts[page + 1]) - span.start
        offset = span.start - self._page_starts[page]
        digest = self.spec.pages[page].digest
        return Batch(self.spec.id, span.start, count, digest, offset, self.attempt)


class JobTable:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}

    def apply(self, entry: Message) -> None:
        """Entries that belong to other actors are passed over."""
        match entry:
            case JobSubmitted(spec):
                job = self.jobs.setdefault(spec.id, Job(spec))
                if job.spec.pages == spec.pages:
                    job.spec, job.stopped = spec, None
            case JobStopped() if self.jobs[entry.job].state == "running":
                self.jobs[entry.job].stopped = entry
            case JobRetried(id, attempt) if attempt == self.jobs[id].attempt + 1:
                self.jobs[id].retry()
            case RowsCommitted():
                self.jobs[entry.job].commit(entry)
            case JobSaved(spec, attempt, stopped):
                job = self.jobs[spec.id] = Job(spec)
                job.attempt, job.stopped = attempt, stopped
            case RowsSaved():
                self.jobs[entry.job].restore(entry)

    def save(self) -> Iterator[Message]:
        for job in self.jobs.values():
            yield from job.save()


def _start(segment: Segment) -> int:
    return segment.first
