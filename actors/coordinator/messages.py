"""Jobs, as clients and nodes see them.

To the coordinator a job is a count of inputs, listed in pages in the store, each of which needs
one row. What an input or a row is, and what `settings` mean, is up to the nodes that do its kind.
"""

from typing import Annotated, Literal

import msgspec

from ...bus import Done, Message, Record, Request
from ..replication.messages import Digest

COORDINATOR = "coordinator"

Index = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]
JobState = Literal["running", "done", "failed", "cancelled"]


def assignment_topic(node: str) -> str:
    return f"assignment/{node}"


class Page(Record, frozen=True, array_like=True):
    digest: Digest
    count: Count


class JobSpec(Message, frozen=True):
    id: str
    kind: str
    settings: bytes
    pages: tuple[Page, ...]
    # The most inputs in a batch; otherwise it follows their measured cost.
    batch_size: Count | None = None


class JobStatus(Message, frozen=True):
    id: str
    state: JobState
    total: int
    done: int
    failed: int
    # Inputs a second, from the start of the first batch that this coordinator saw.
    rate: float
    error: str | None
    attempt: int


class SubmitJob(Request[JobStatus], frozen=True):
    """Under a known id, this keeps the job's rows and sets it running again."""

    spec: JobSpec


class RetryJob(Request[JobStatus], frozen=True):
    """Drop the error rows, so that their inputs are done again."""

    job: str
    # One more than the job's, which makes a repeat of this request harmless.
    attempt: int


class StopJob(Request[Done], frozen=True):
    """Fail the job, or without an error, cancel it."""

    job: str
    error: str | None = None


class DescribeJob(Request[JobSpec], frozen=True):
    job: str


class AwaitJob(Request[JobStatus], frozen=True):
    """Answered when the job ends or the time is up."""

    job: str
    wait_s: float


class Jobs(Message, frozen=True):
    jobs: tuple[JobStatus, ...]


class ListJobs(Request[Jobs], frozen=True):
    pass


class CommitRows(Request[Done], frozen=True):
    """The blob holds a row for each of `count` inputs from `first`. The first commit wins."""

    job: str
    first: Index
    count: Count
    digest: Digest
    failed: tuple[Index, ...] = ()
    # What computing them took, if they were computed just now.
    seconds: float | None = None


class Segment(Record, frozen=True, array_like=True):
    """The rows of `count` inputs from `first` are those from `offset` in a blob."""

    first: int
    count: int
    digest: Digest
    offset: int


class Segments(Message, frozen=True):
    segments: tuple[Segment, ...]


class ListRows(Request[Segments], frozen=True):
    """Some of the segments that begin at `start` or later, in order; none at the end."""

    job: str
    start: Index


class Batch(Record, frozen=True):
    """`count` inputs from `first`, which are those from `offset` in a page."""

    job: str
    first: Index
    count: Count
    page: Digest
    offset: Index
    attempt: int = 0


class Stamp(Record, frozen=True, order=True, array_like=True):
    term: int = 0
    sequence: int = 0


class Assignment(Message, frozen=True):
    """All that a node should be working on, so that one that is lost does not matter."""

    stamp: Stamp
    batches: tuple[Batch, ...]


class NodeReport(Message, frozen=True):
    """Offers a node's slots, and acknowledges its latest assignment by repeating it."""

    node: str
    slots: Index
    assignment: Assignment
