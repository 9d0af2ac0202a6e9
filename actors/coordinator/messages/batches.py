"""What the coordinator and the nodes' worker managers tell each other about batches."""

from typing import Literal

from shoal.actors.replication.messages import Digest
from shoal.bus import Message, Record, Request

from .jobs import Count, Index

# The actor that runs batches on every node that computes.
MANAGER = "manager"

# How many models a worker keeps loaded.
WARM_MODELS = 4


def assignment_topic(node: str) -> str:
    return f"assignment/{node}"


class Batch(Record, frozen=True, array_like=True):
    """`count` inputs from `first`, which are those from `offset` in a page."""

    job: str
    first: Index
    count: Count
    page: Digest
    offset: Index
    attempt: int = 0
    # Tells it from any other assignment of the same inputs.
    number: int = 0
    skips_missing: bool = False

    @property
    def span(self) -> range:
        return range(self.first, self.first + self.count)


class AssignmentVersion(Record, frozen=True, order=True, array_like=True):
    epoch: int = 0
    term: int = 0
    sequence: int = 0


class Assignment(Message, frozen=True):
    """All that a node should be working on, so that one that is lost does not matter.

    It is also the signal to preempt: a batch that it leaves out is stopped.
    """

    version: AssignmentVersion
    batches: tuple[Batch, ...]


class BatchProgress(Record, frozen=True, array_like=True):
    """A batch that a node is not done with: some of it is still to be computed or committed."""

    batch: Batch
    computed: Index = 0
    # The process that is computing it now.
    pid: int | None = None


class Blocker(Record, frozen=True):
    """Why a node cannot run a job."""

    job: str
    attempt: int
    reason: str
    # Waiting will not help. Once that holds on every node, the job fails.
    is_final: bool = False
    # The node would like one batch, to see whether the problem has passed.
    wants_retry: bool = False


class WorkerStatus(Record, frozen=True, array_like=True):
    pid: int
    state: Literal["starting", "idle", "working"]
    model: str | None
    served: int
    # The path of its log file, on its node.
    log: str = ""
    # On which it takes online requests, or 0.
    port: int = 0


class NodeReportReply(Message, frozen=True):
    """The coordinator's answer to a `BatchReport`."""

    # The node's assignment, if the node has missed it.
    assignment: Assignment | None
    # The jobs and attempts whose blockers no longer matter.
    over: tuple[tuple[str, int], ...] = ()


class BatchReport(Request[NodeReportReply], frozen=True):
    """Offers a node's slots, acknowledges its assignment, and gives back what it leaves out."""

    node: str
    slots: Index
    version: AssignmentVersion
    held: tuple[BatchProgress, ...] = ()
    blockers: tuple[Blocker, ...] = ()
    workers: tuple[WorkerStatus, ...] = ()
    # What its hardware can do, such as "bf16".
    capabilities: tuple[str, ...] = ()
    # Set while all its work is for its GPUs: only this many of its workers can then take batches.
    gpu_slots: Index | None = None


class RequestReport(Message, frozen=True):
    """Asks a node to send the leader a report now."""


class ReserveSlots(Message, frozen=True):
    """Tells a node's worker manager that tasks have this many of its slots."""

    slots: Index


class NodeWork(Record, frozen=True):
    node: str
    slots: int
    capabilities: tuple[str, ...]
    workers: tuple[WorkerStatus, ...]
    held: tuple[BatchProgress, ...]


class WorkerList(Message, frozen=True):
    nodes: tuple[NodeWork, ...]


class ListWorkers(Request[WorkerList], frozen=True):
    """List some of the nodes that take work, in the order of their names.

    The reply is empty at the end.
    """

    after: str = ""
