"""Reading a job's rows from the cluster, a thousand or so at a time."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple

from shoal.actors.coordinator.api import RangeSet
from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    ENDED,
    AwaitJob,
    DescribeJob,
    JobStatus,
    ListPages,
    has_rows,
    lacks,
)
from shoal.actors.coordinator.messages.rows import FollowRows, ListRows, RowSegment
from shoal.actors.inference.formats import (
    InputPage,
    ModelBundle,
    decode_page,
    decode_results,
    read_bundle,
)
from shoal.actors.replication.api.bundles import bundles
from shoal.bus import Request
from shoal.bus.message import ReplyT
from shoal.client.errors import ShoalError
from shoal.client.results.input_columns import InputColumns
from shoal.client.results.rows import RowBlock, RowBlocks
from shoal.client.results.run_record import RunRecord, read_record
from shoal.client.results.types import Row
from shoal.client.reuse.planner import checked_result
from shoal.client.run.manifest import PAGE_SIZE
from shoal.client.store import blobs
from shoal.client.store.session import StoreSession
from shoal.client.transport.connection import Connection
from shoal.vision.kinds.base import Kind
from shoal.vision.labels import decode_labels
from shoal.vision.records import Result

POLL_S = 0.2
# The most bytes of row blocks that are read at once, and kept for the next pages.
BLOCK_BYTES = 8 << 20
CACHED_PAGES = 32
PAGES_AHEAD = 16


class PageRows(NamedTuple):
    """Some rows of one page of inputs."""

    page: InputPage
    block: RowBlock


class JobReader:
    def __init__(self, connection: Connection, id: str) -> None:
        self._connection, self._session, self._id = connection, StoreSession(connection), id
        self._digests: list[bytes] = []
        self._starts = [0]
        self._pages: dict[int, InputPage] = {}
        self._blocks: dict[bytes, list[Result]] = {}

    @cached_property
    def bundle(self) -> ModelBundle:
        spec = self._ask(DescribeJob(self._id))
        if not has_rows(spec.kind):
            raise ShoalError(lacks(spec.kind, spec.name or spec.id, spec.id, "rows"))
        return read_bundle(spec.settings)

    @cached_property
    def kind(self) -> Kind[Any, Any]:
        assert self.bundle.labels
        (labels,) = self._read([self.bundle.labels.digest], "the job's labels")
        return self.bundle.settings.open_kind(decode_labels(labels))

    @property
    def page_count(self) -> int:
        return len(self._digests)

    def pages(self) -> Iterator[InputPage]:
        for numbers in self._groups():
            self._load_in_order(numbers)
            yield from (self._pages[number] for number in numbers)

    @cached_property
    def record(self) -> bytes:
        """The JSON that names the model and its options. A job of release 0.1.0 has none."""
        blob = self.bundle.record
        return self._read([blob.digest], "the job's model")[0] if blob else b""

    def described(self) -> RunRecord:
        if self.record:
            return read_record(self.record, "the job")
        return RunRecord(kind=self.kind.name, labels=list(self.kind.labels))

    def pages_with_results(self) -> Iterator[tuple[InputPage, list[Result | None]]]:
        """Yield each page as it is stored, with the results that its inputs have so far."""
        for numbers in self._groups():
            first, stop = self._starts[numbers[0]], self._starts[numbers[-1] + 1]
            start, segments = first, list[RowSegment]()
            while start < stop and (some := self._ask(ListRows(self._id, start, stop)).segments):
                segments += some
                start = some[-1].first + some[-1].count
            self._load_in_order(numbers)
            results = dict(self._results(segments))
            for number in numbers:
                page, start = self._pages[number], self._starts[number]
                own = ((file, results.get(index)) for index, file in enumerate(page.files, start))
                yield page, [result and checked_result(file, result) for file, result in own]

    def rows(self) -> RowBlocks:
        """Return the rows that exist, in input order."""
        columns = InputColumns()
        for page in self.pages():
            columns.add(page)
        # Pages that are added from here on could bring columns of their own.
        blocks = (rows.block for rows in islice(self.pages_in_order(), self.page_count))
        pictures = self.bundle.settings.pictures
        with_rows = (block for block in blocks if block.indexes)
        return RowBlocks(with_rows, self.kind, columns.with_those_of(self.kind), pictures)

    def in_order(self) -> Iterator[Row]:
        """Yield the rows that exist, in input order."""
        return self._rows_of(self.pages_in_order())

    def pages_in_order(self) -> Iterator[PageRows]:
        start = 0
        for page, results in self.pages_with_results():
            yield _page_rows(page, start, ((at, one) for at, one in enumerate(results) if one))
            start += len(page.files)

    def as_committed(self) -> Iterator[Row]:
        """Yield rows as they are committed, and raise at the end unless the job is done."""
        for job, pages in self.commits():  # noqa: B007 (the last one is checked)
            yield from self._rows_of(pages)
        require_done(job)

    def commits(self) -> Iterator[tuple[JobStatus, Iterator[PageRows]]]:
        """Yield the job's status with its new rows, if any, again and again until it ends.

        After a retry, the inputs that had failed come again.
        """
        seen, attempt, given = 0, 0, RangeSet()
        while True:
            job, reply = self._ask(AwaitJob(self._id, 0)), self._ask(FollowRows(self._id, seen))
            if reply.attempt != attempt:
                seen, attempt = 0, reply.attempt
                continue
            seen += len(reply.segments)
            yield job, self._new_rows(reply.segments, given)
            if not reply.segments:
                if job.state in ENDED:
                    return
                time.sleep(POLL_S)

    def _new_rows(self, segments: Sequence[RowSegment], given: RangeSet) -> Iterator[PageRows]:
        def page_number(item: tuple[int, Result]) -> int:
            if item[0] >= self._starts[-1]:
                self._list_pages()
            return bisect_right(self._starts, item[0]) - 1

        results = self._results(segments) if segments else ()
        new = (item for item in results if given.first_from(item[0]) != item[0])
        for number, items in groupby(new, page_number):
            if number not in self._pages:
                self._load_pages([number])
            start, page, own = self._starts[number], self._pages[number], []
            for index, result in items:
                if not result.error:
                    given.add(range(index, index + 1))
                own.append((index - start, checked_result(page.files[index - start], result)))
            yield _page_rows(page, start, own)

    def _rows_of(self, pages: Iterable[PageRows]) -> Iterator[Row]:
        blocks = (rows.block for rows in pages)
        return RowBlocks(blocks, self.kind, (), self.bundle.settings.pictures).rows()

    def _groups(self) -> Iterator[range]:
        self._list_pages()
        first, count = 0, self.page_count
        while first < count:
            stop = bisect_right(self._starts, self._starts[first] + PAGE_SIZE) - 1
            yield range(first, first := min(max(stop, first + 1), first + CACHED_PAGES, count))

    def _list_pages(self) -> None:
        while pages := self._ask(ListPages(self._id, self.page_count)).pages:
            for page in pages:
                self._digests.append(page.digest)
                self._starts.append(self._starts[-1] + page.count)

    def _load_in_order(self, numbers: range) -> None:
        """Load the pages that follow too, since each request to the store takes milliseconds."""
        if any(number not in self._pages for number in numbers):
            stop = min(numbers.start + PAGES_AHEAD, self.page_count)
            self._load_pages(range(numbers.start, max(stop, numbers.stop)))

    def _load_pages(self, numbers: Sequence[int]) -> None:
        contents = self._read([self._digests[number] for number in numbers], "the job's inputs")
        for number, content in zip(numbers, contents, strict=True):
            self._pages.pop(number, None)
            self._pages[number] = decode_page(content)
        while len(self._pages) > CACHED_PAGES:
            del self._pages[next(iter(self._pages))]

    def _results(self, segments: Sequence[RowSegment]) -> Iterator[tuple[int, Result]]:
        """Yield the results in these segments, each with its index in the pages."""

        def from_blocks() -> Iterator[tuple[int, Result]]:
            for digest, block in self._blocks.items():
                for row_segment in uses.pop(digest, ()):
                    yield from enumerate(
                        block[row_segment.offset : row_segment.offset + row_segment.count],
                        row_segment.first,
                    )

        catalog, uses = self._session.catalog_client, defaultdict[bytes, list[RowSegment]](list)
        for segment in segments:
            uses[segment.digest].append(segment)
        yield from from_blocks()
        located = self._session.run(catalog.locate(uses))
        for bundle in bundles(located, BLOCK_BYTES):
            reading = blobs.read(
                catalog, {blob: located[blob] for blob in bundle}, "the job's rows"
            )
            self._blocks = {d: decode_results(c) for d, c in self._session.run(reading).items()}
            yield from from_blocks()
        if uses:
            raise ShoalError("cannot read the job's rows: it has been removed")

    def _read(self, digests: Sequence[bytes], what: str) -> list[bytes]:
        return self._session.run(blobs.read_all(self._session.catalog_client, digests, what))

    def _ask(self, request: Request[ReplyT]) -> ReplyT:
        return self._connection.ask_leader(COORDINATOR, request)


def _page_rows(page: InputPage, start: int, results: Iterable[tuple[int, Result]]) -> PageRows:
    """Put results, which come with their positions in the page, in the order of the inputs."""
    found = {}
    for position, result in results:
        file = page.files[position]
        found[start + (position if file.place is None else file.place)] = file, result
    indexes = sorted(found)
    files, own = [found[i][0] for i in indexes], [found[i][1] for i in indexes]
    return PageRows(page, RowBlock(indexes, files, own))


def require_done(job: JobStatus) -> None:
    if job.state != "done":
        how = f"failed: {job.error}" if job.error else "was cancelled"
        raise ShoalError(f"job {job.name} {how}")
