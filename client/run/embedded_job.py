"""The job that computes a run's inputs, on a node inside this process.

The job is open, and gets its pages while it runs. Inputs that the client has read stay in a file in
memory, which the workers open through /proc, until their rows are committed.
"""

import ctypes
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from shoal.actors.coordinator.messages.batches import MANAGER
from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    ENDED,
    AddPages,
    AwaitJob,
    ChangeJobs,
    JobChanged,
    JobSpec,
    JobStatus,
    ListPages,
    Page,
    Shortcuts,
    SubmitJob,
)
from shoal.actors.coordinator.messages.rows import ListRows
from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.inference.formats import (
    HeldBytes,
    InputFile,
    InputPage,
    decode_page,
    decode_results,
    encode_page,
)
from shoal.actors.pilots.messages import ReadUsage
from shoal.client.errors import ShoalError
from shoal.client.inputs.sources import FolderGone
from shoal.client.reuse.duplicates import DuplicateFinder
from shoal.client.reuse.planner import checked_result
from shoal.client.transport.embedded import EmbeddedNode
from shoal.vision.hardware import free_memory_bytes
from shoal.vision.records import Result

from .manifest import PAGE_CONTENT_BYTES, PAGE_SIZE

PROGRESS_INTERVAL_S = 0.25
ROOM_POLL_S = 0.05
# How long a run that has failed waits for the rows that its workers had computed.
LAST_ROWS_TIMEOUT_S = 5.0
# A page that is not full is added anyway after this long, so that the workers have something.
PAGE_WAIT_S = 0.5
# Inputs that the client has read are held for `HELD_WORK_S` of work, and at least
# `LEAST_HELD_INPUTS` for each worker, but never beyond the limit in bytes.
HELD_WORK_S, LEAST_HELD_INPUTS = 4.0, 128
MAX_HELD_BYTES_PER_WORKER = 256 << 20
CACHED_BLOCKS = 8

_MFD_CLOEXEC = 1


class HeldPage(NamedTuple):
    indexes: range
    # Of its content, in the file in memory.
    offsets: range


class EmbeddedJob:
    def __init__(
        self,
        node: EmbeddedNode,
        spec: JobSpec,
        plan: WorkerPlan,
        finder: DuplicateFinder | None,
        on_status: Callable[[JobStatus], None],
    ) -> None:
        self._node, self._plan, self._finder, self._on_status = node, plan, finder, on_status
        self.status = node.ask(COORDINATOR, SubmitJob(spec))
        self._least_held = max(LEAST_HELD_INPUTS, 2 * (spec.batch_size or 0)) * plan.workers
        self._max_held_bytes = min(
            MAX_HELD_BYTES_PER_WORKER * plan.workers, free_memory_bytes() // 4
        )
        self._memory = _file_in_memory()
        self._memory_path = os.fsencode(
            os.path.realpath("/proc/self") + f"/fd/{self._memory.fileno()}"
        )
        self._held: deque[HeldPage] = deque()
        self._pages = self._total = 0
        self._page_due_at = 0.0
        self._start_page()

    def close(self) -> None:
        self._memory.close()

    def skip_missing(self) -> None:
        self._node.ask(COORDINATOR, ChangeJobs(JobChanged(self.status.id, 1, skips_missing=True)))

    def add(self, file: InputFile, roots: tuple[bytes, ...]) -> None:
        """Add an input, waiting first if the workers are far behind with the held ones."""
        index = self._total + len(self._files)
        if self._finder:
            original, file = self._finder.original_of(index, file)
            self._duplicates += [] if original is None else [(index, original)]
        if file.content is not None:
            held = HeldBytes(self._memory_path, self._memory.tell(), len(file.content))
            self._memory.write(file.content)
            file = replace(file, held=held, content=None)
        self._files.append(replace(file, kept=b"") if file.kept else file)
        self._roots.update(roots)
        is_heavy = file.held and self._memory.tell() - self._page_offset >= PAGE_CONTENT_BYTES
        if is_heavy or len(self._files) == PAGE_SIZE:
            self._add_page()
            self._wait_for_room()

    def keep_going(self) -> None:
        """Call this often while no input is added."""
        if time.monotonic() >= self._page_due_at:
            if self._files:
                self._add_page()
            else:
                self._page_due_at = time.monotonic() + PAGE_WAIT_S
                self._poll(0)

    def finish(self) -> None:
        """Close the job, and wait until every input has a row."""
        self._add_page(is_last=True)
        while self.status.state != "done":
            self._poll(PROGRESS_INTERVAL_S)

    def results(self) -> Iterator[Result]:
        for page, results in pages_with_results(self._node, self.status.id):
            for file, result in zip(page.files, results, strict=True):
                assert result
                yield checked_result(file, result)

    def _start_page(self) -> None:
        self._files: list[InputFile] = []
        self._roots: set[bytes] = set()
        self._duplicates: list[tuple[int, int]] = []
        # Memory is given back in whole pages of the kernel's.
        end = self._memory.tell()
        self._page_offset = self._memory.seek(end + -end % mmap.PAGESIZE)
        self._page_due_at = time.monotonic() + PAGE_WAIT_S

    def _add_page(self, is_last: bool = False) -> None:
        indexes, pages = range(self._total, self._total + len(self._files)), list[Page]()
        if offsets := range(self._page_offset, self._memory.tell()):
            self._memory.flush()
            self._held.append(HeldPage(indexes, offsets))
        if self._files:
            page = InputPage(os.getcwdb(), tuple(self._files), tuple(sorted(self._roots)))
            pages.append(Page(self._node.put(encode_page(page)), len(indexes)))
        shortcuts = Shortcuts(duplicates=tuple(self._duplicates)) if self._duplicates else None
        request = AddPages(self.status.id, self._pages, tuple(pages), is_last, shortcuts)
        status = self._node.ask(COORDINATOR, request)
        if not self._pages:
            self._node.start_computing(self._plan)
        self._pages, self._total = self._pages + len(pages), indexes.stop
        self._start_page()
        self._take(status)

    def _wait_for_room(self) -> None:
        while self._held:
            while self._held and self._has_rows(self._held[0].indexes):
                offsets = self._held.popleft().offsets
                with mmap.mmap(self._memory.fileno(), len(offsets), offset=offsets.start) as part:
                    part.madvise(mmap.MADV_REMOVE)
            enough = max(self._least_held, HELD_WORK_S * self.status.rate)
            held_bytes = sum(len(page.offsets) for page in self._held)
            held_inputs = sum(len(page.indexes) for page in self._held)
            if held_inputs < enough and held_bytes < self._max_held_bytes:
                return
            self._poll(ROOM_POLL_S)

    def _has_rows(self, indexes: range) -> bool:
        request = ListRows(self.status.id, indexes.start, indexes.stop)
        spans = (
            range(max(one.first, indexes.start), min(one.first + one.count, indexes.stop))
            for one in self._node.ask(COORDINATOR, request).segments
        )
        return sum(map(len, spans)) == len(indexes)

    def _poll(self, wait_s: float) -> None:
        self._take(self._node.ask(COORDINATOR, AwaitJob(self.status.id, wait_s)))

    def _take(self, status: JobStatus) -> None:
        self.status = status
        self._on_status(status)
        if status.state in ENDED and status.state != "done":
            self._wait_for_last_rows()
            cause = status.error or "the job was cancelled"
            raise FolderGone(cause) if cause.startswith("cannot read ") else ShoalError(cause)

    def _wait_for_last_rows(self) -> None:
        deadline = time.monotonic() + LAST_ROWS_TIMEOUT_S
        while self._node.ask(MANAGER, ReadUsage()).is_holding and time.monotonic() < deadline:
            time.sleep(ROOM_POLL_S)


def pages_with_results(
    node: EmbeddedNode, job: str
) -> Iterator[tuple[InputPage, list[Result | None]]]:
    """Yield each page of a job, with the results that its inputs have so far."""
    block = lru_cache(CACHED_BLOCKS)(lambda digest: decode_results(node.get(digest)))
    count = start = 0
    while pages := node.ask(COORDINATOR, ListPages(job, count)).pages:
        count += len(pages)
        for page in pages:
            results: list[Result | None] = [None] * page.count
            stop = start + page.count
            # A page has no more segments than inputs, and that many fit one reply.
            segments = node.ask(COORDINATOR, ListRows(job, start, stop)).segments
            for one in sorted(segments, key=lambda segment: segment.digest):
                low, high = max(one.first, start), min(one.first + one.count, stop)
                offset = one.offset + low - one.first
                results[low - start : high - start] = block(one.digest)[
                    offset : offset + high - low
                ]
            yield decode_page(node.get(page.digest)), results
            start = stop


def _file_in_memory() -> BinaryIO:
    """Call the C library, since conda's Pythons are built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"shoal-inputs", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b")
