"""Submitting, changing and asking about jobs.

To the coordinator a job is a count of inputs, listed in pages in the store, each of which needs one
row. What an input or a row is, and what `settings` mean, is up to the nodes that do its kind. A
graph is a job too, with tasks for inputs; `tasks/messages.py` has the rest about those. So is a
training, which counts rounds; see `federation/messages.py`.
"""

from typing import Annotated, Literal

import msgspec

from shoal.actors.replication.messages import Digest
from shoal.bus import Done, Message, Record, Request

COORDINATOR = "coordinator"

MAX_INPUTS = 20_000_000
MAX_JOBS = 10_000
# Jobs that tasks have submitted are counted apart, so that they never keep users from submitting.
MAX_NESTED_JOBS = 100_000
MAX_REMOVED_AT_ONCE = 100

Index = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Weight = Annotated[float, msgspec.Meta(ge=0.001, le=1000)]
JobState = Literal["queued", "running", "paused", "done", "failed", "cancelled"]
ENDED = "done", "failed", "cancelled"
GRAPH_KINDS = "task", "graph"
TRAINING = "training"


def input_owner(job: str, index: int) -> str:
    """Return the owner that claims one input's blob in the store.

    The job's id claims its other blobs.
    """
    return f"{job}/{index:07x}"


def has_rows(kind: str) -> bool:
    return kind not in (*GRAPH_KINDS, TRAINING)


def lacks(kind: str, name: str, id: str, wanted: str) -> str:
    """Word the error for asking a job for rows, tasks or rounds when it has another of those."""
    unit, command = "rows", "job results --help"
    if not has_rows(kind):
        unit, command = (
            ("rounds", f"fed show {id}") if kind == TRAINING else ("tasks", f"task ls {id}")
        )
    return f"job {name} has {unit}, not {wanted}.\nSee `shoal {command}`."


class Page(Record, frozen=True, array_like=True, omit_defaults=True):
    """A blob that lists some of a job's inputs."""

    digest: Digest
    count: Count
    # From the page's start: runs of inputs that are on one node's disk.
    homes: tuple[tuple[str, Count], ...] = ()


class Shortcuts(Record, frozen=True):
    """The inputs of a newly added page that no worker needs to compute, by their indexes."""

    # A block of rows from an earlier job, and the ranges that it has rows for: (first, count).
    reused_block: Digest | None = None
    reused: tuple[tuple[Index, Count], ...] = ()
    # Each input that is identical to another, with that other. It gets the other's row, and is
    # computed only if the other fails.
    duplicates: tuple[tuple[Index, Index], ...] = ()


class ParentTask(Record, frozen=True):
    """The run of a task that submitted a job."""

    job: str
    task: int
    tries: int
    run: int
    depth: int
    # The id under which a later run asked for the same job again, and was given this one.
    alias: str = ""
    rank: int = 0


class JobSpec(Message, frozen=True):
    """A job as it was submitted."""

    id: str
    kind: str
    settings: bytes
    pages: tuple[Page, ...]
    # The most inputs in a batch; otherwise it follows their measured cost.
    batch_size: Count | None = None
    name: str = ""
    # Jobs of one model share their statistics, and what a worker has loaded.
    model: str = ""
    weight: Weight = 1.0
    priority: int = 0
    # More pages will be added. `origin` lets the same command find the job and add the rest.
    is_open: bool = False
    origin: str = ""
    # Some inputs are claimed under `input_owner`, until their rows have succeeded.
    claims_inputs: bool = False
    submitted_at: float = 0.0
    lineage: ParentTask | None = None
    # A graph's placement policy.
    policy: str = ""


class JobStatus(Message, frozen=True):
    id: str
    name: str
    kind: str
    model: str
    state: JobState
    total: int
    done: int
    failed: int
    # Inputs a second: since the first batch that this coordinator saw, and lately.
    rate: float
    recent_rate: float
    # Its recent share of the workers' time.
    share: float
    error: str | None
    attempt: int
    weight: float
    priority: int
    batch_size: int | None
    submitted_at: float
    waiting_on: str | None
    # By node: why it takes none of the job; and the precision, engine and device that it used.
    blockers: dict[str, str]
    remarks: dict[str, str]
    origin: str
    # How long an open job's client has been silent. None once all its inputs are in.
    unfed_s: float | None
    # The job whose task submitted it.
    parent: str | None = None
    # Sentences for the user about where its tasks' files went.
    notes: tuple[str, ...] = ()
    # How many of its rows come from an earlier job, and how many from identical inputs.
    resumed: int = 0
    duplicates: int = 0


class SubmitJob(Request[JobStatus], frozen=True):
    """Add a job. If its id is known and the job is not open, it keeps its rows and runs again."""

    spec: JobSpec


class AddPages(Request[JobStatus], frozen=True):
    """Add inputs to an open job. Without pages, it only shows that the client is still at work."""

    job: str
    # The number of pages before these.
    after: Index = 0
    pages: tuple[Page, ...] = ()
    is_last: bool = False
    shortcuts: Shortcuts | None = None


class RetryJob(Request[JobStatus], frozen=True):
    """Drop the error rows, so that their inputs are done again. A failed job carries on."""

    job: str
    # One more than the job's, which makes a repeat of this request harmless.
    attempt: int


class StopJob(Request[Done], frozen=True):
    """Fail the job, or without an error, cancel it."""

    job: str
    error: str | None = None


class JobChanged(Message, frozen=True):
    """The log entry that changes a job. A field that is None stays as it is."""

    job: str
    # Random, so that a repeat that arrives after a later change does not undo that.
    token: int
    is_paused: bool | None = None
    weight: Weight | None = None
    priority: int | None = None
    # 0 goes back to the model's.
    batch_size: Index | None = None
    # Until the next retry, inputs whose source has gone get error rows.
    skips_missing: bool = False


class ModelTuned(Message, frozen=True):
    """The log entry that sets a model's batch size."""

    model: str
    token: int
    # For its unfinished jobs and its future ones. 0 follows the measured cost.
    batch_size: Index


class ChangeJobs(Request[Done], frozen=True):
    change: JobChanged | None = None
    tuning: ModelTuned | None = None


class RemoveJobs(Request[Done], frozen=True):
    jobs: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_REMOVED_AT_ONCE)]


class DescribeJob(Request[JobSpec], frozen=True):
    job: str


class AwaitJob(Request[JobStatus], frozen=True):
    """Ask for a job's status, by its id or name.

    The reply waits up to `wait_s` for the job to end.
    """

    job: str
    wait_s: float


class JobList(Message, frozen=True):
    jobs: tuple[JobStatus, ...]


class ListJobs(Request[JobList], frozen=True):
    """List some jobs from position `start`, oldest first. The reply is empty at the end."""

    start: Index = 0
    only_open: bool = False


class Pages(Message, frozen=True):
    pages: tuple[Page, ...]


class ListPages(Request[Pages], frozen=True):
    """List some of a job's pages from position `start`. The reply is empty at the end."""

    job: str
    start: Index
