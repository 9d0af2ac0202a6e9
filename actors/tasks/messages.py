"""Tasks, as clients, the coordinator and nodes see them.

To the coordinator a task is a width, the files that it reads and writes, and an opaque step. Files
have numbers: a graph's outputs count from 0 in the order of its tasks, and its inputs from -1 down.

A task across several nodes runs as a *gang*: one *part* on each node, each with a run of its own.
"""

import math
from typing import Annotated, Literal

import msgspec

from shoal.actors.coordinator.messages.jobs import Count, Index, JobStatus
from shoal.actors.replication.messages import MAX_BATCH_FILES, BlobRef
from shoal.bus import Bulk, Done, Message, Record, Request

# On every node that computes.
TASK_MANAGER = "task-manager"

MAX_TASKS = 100_000
# Of one task: the files or folders that it reads, with the tasks that it follows; those it writes.
MAX_NEEDS = 10_000
MAX_WRITES = MAX_BATCH_FILES
MAX_TASK_NODES = 256
# With the rank, it names the folder in the store for the files that a part leaves.
RANK_FOLDER = "rank-"
# Packed: one task, a page of them, and all of a graph's.
MAX_TASK_BYTES = 256 << 10
MAX_GRAPH_BYTES = 64 << 20
# Of tasks that submit tasks.
MAX_DEPTH = 32
# No folder has a longer path.
MAX_PATH_BYTES = 4096

TaskState = Literal["pending", "runnable", "running", "done", "failed", "cancelled"]
# `waiting` and `over` take no slots. `stopping` has been told to stop.
RunState = Literal["running", "waiting", "stopping", "over"]


class FileRef(Record, frozen=True, array_like=True, gc=False):
    """One exact version of a file; or of a folder, in which case the blob lists its files."""

    blob: BlobRef
    size_bytes: Index
    is_folder: bool = False
    # Nodes that had it on their disks when it was made.
    homes: tuple[str, ...] = ()


NamedFile = tuple[str, FileRef]


class TaskSpec(Record, frozen=True, array_like=True, gc=False):
    """One task of a graph, as the coordinator stores it."""

    name: str
    step: bytes
    # Tasks of one routine are expected to take equally long, unless they say otherwise.
    routine: str = ""
    reads: tuple[int, ...] = ()
    writes: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_WRITES)] = ()
    after: tuple[Index, ...] = ()
    cores: Count = 1
    retries: Index = 0
    estimate_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    time_limit_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    # The folder that its step runs in. It goes to a node that has this folder, if there is one.
    folder: Annotated[bytes, msgspec.Meta(max_length=MAX_PATH_BYTES)] = b""
    nodes: Annotated[int, msgspec.Meta(ge=1, le=MAX_TASK_NODES)] = 1


class InputsBound(Message, frozen=True):
    """The log entry that pins a graph's inputs to exact versions."""

    job: str
    attempt: int
    # The number of inputs before these. Before a retry, they may replace those that are there.
    after: Index
    inputs: tuple[NamedFile, ...]


class TasksAdded(Message, frozen=True):
    """The log entry that adds a page of tasks, each of which depends only on earlier ones."""

    job: str
    after: Index
    tasks: tuple[TaskSpec, ...]
    is_last: bool = False


class BindInputs(Request[Done], frozen=True):
    entry: InputsBound


class AddTasks(Request[JobStatus], frozen=True):
    entry: TasksAdded


class TaskRun(Record, frozen=True, array_like=True, gc=False):
    """Identifies one attempt to run a task."""

    job: str
    task: Index
    # The task's failures before this run. A run that is lost with its node is not one.
    tries: Index
    # Tells it from any other run.
    number: int
    # For a part: the number of the run of rank 0, and its own rank.
    gang: int = 0
    rank: Index = 0


class TaskResult(
    Record,
    frozen=True,
    array_like=True,
    gc=False,
    rename={"artifacts": "remains", "artifacts_blob": "remains_blob"},
):
    error: str | None = None
    exit_code: int | None = None
    # One for each of its writes, unless it failed.
    outputs: tuple[FileRef, ...] = ()
    # What it printed and returned (`TaskArtifacts`): here, or else in the store.
    artifacts: bytes = b""
    artifacts_blob: BlobRef | None = None
    # Of the step itself, without the moving of files.
    started_at: float = 0.0
    seconds: float = 0.0
    fetched_bytes: Index = 0
    was_stopped: bool = False
    # It ran in its scratch folder, since its node lacks the folder that it was submitted from.
    lacked_folder: bool = False
    # The files that it left in its scratch folder without `writes`, and where they are stored.
    left_files: Index = 0
    left_under: str = ""
    # The files of earlier runs that were moved out of the folders that it wrote.
    set_aside_files: Index = 0
    # It was stopped because another part of its gang had failed.
    was_aborted: bool = False
    # What it printed, under `Step.stdout` and `stderr`. They are named even if the task fails.
    streams: tuple[tuple[str, BlobRef], ...] = ()

    @property
    def was_interrupted(self) -> bool:
        """Whether it was stopped for a reason that says nothing about the task."""
        return self.was_stopped and not self.was_aborted


class TaskEnd(Record, frozen=True, array_like=True, gc=False, rename={"result": "ending"}):
    run: TaskRun
    node: str
    result: TaskResult

    @property
    def note(self) -> str | None:
        """What the user must be told about where the run's files are."""
        result, facts = self.result, []
        if result.lacked_folder:
            facts.append(f"it ran in a scratch folder, since {self.node} lacks your folder")
        if result.left_files:
            count = _files(result.left_files)
            facts.append(f"it left {count}, now in the store under {result.left_under}")
        if result.set_aside_files:
            count, target = _files(result.set_aside_files), set_aside_folder(self.run.job)
            facts.append(f"{count} that only earlier runs wrote moved to {target}")
        return "; ".join(facts) or None


def set_aside_folder(job: str) -> str:
    """Where this job moves the files of earlier runs, out of the folders that it writes."""
    return f"replaced/{job}/"


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"


class TasksEnded(Message, frozen=True):
    """The log entry that commits results. Of two runs of the same try, the first to end counts."""

    ends: tuple[TaskEnd, ...]


class CommitTasks(Request[Done], frozen=True):
    entry: TasksEnded


class TaskOrder(Record, frozen=True, array_like=True):
    """All that a node needs to run one task."""

    run: TaskRun
    name: str
    step: bytes
    cores: int
    inputs: tuple[NamedFile, ...]
    writes: tuple[str, ...]
    # Something waits for its end to be committed.
    is_awaited: bool
    # Tasks of one family may share a process. It is new with each submit and retry of the root.
    family: str
    # The tasks above it, each of which submitted the next.
    depth: int
    # Since it was assigned.
    age_s: float = 0.0
    # It was submitted by itself, and not in a graph.
    is_whole_job: bool = False
    nodes: int = 1


class PartAddress(Record, frozen=True, array_like=True):
    """Where the other parts of a gang can reach one, and a port that is free there."""

    host: str
    port: int


class GangAddresses(Message, frozen=True):
    by_rank: tuple[PartAddress, ...]


class AwaitGang(Request[GangAddresses], frozen=True):
    """Tell the task manager that a part is ready to start. The reply comes when all are."""

    number: int
    address: PartAddress


class TaskOrders(Message, frozen=True):
    """The leader's reply to a `TaskReport`: what to start and what to stop."""

    # A packed list of `TaskOrder`: those that the node has yet to acknowledge.
    start: Bulk
    stop: tuple[int, ...]
    # The slots that batches should leave alone, also between one task and the next.
    reserved_slots: int
    # The numbers of the reservations that are granted.
    reservations: tuple[int, ...] = ()
    # The folders that the node should look for, each under the number of its question.
    folder_questions: dict[int, bytes] = msgspec.field(default_factory=dict)
    # By the numbers of parts' runs: those that may start, those to stop because another part has
    # failed, and those that have ended and need not be reported any longer.
    gangs: dict[int, GangAddresses] = msgspec.field(default_factory=dict)
    abort: tuple[int, ...] = ()
    release: tuple[int, ...] = ()
    # The parts whose slots others may use, since a part of their gang waits for a job.
    lend: tuple[int, ...] = ()


class HeldTask(Record, frozen=True, array_like=True):
    run: TaskRun
    cores: int
    state: RunState
    elapsed_s: float
    # For a part that is ready to start; and whether it still waits for the others' addresses.
    address: PartAddress | None = None
    awaits_gang: bool = False


class SlotReservation(Record, frozen=True, array_like=True):
    """A slot that another of a node's actors wants for a job, such as for a trainer."""

    job: str
    number: int
    is_granted: bool = False


class ReserveSlot(Request[Done], frozen=True):
    """Ask the task manager for a slot.

    The reply comes when it is the job's turn and one is free.
    """

    job: str
    number: int


class ReleaseSlot(Request[Done], frozen=True):
    # Or every one, from a borrower that has been restarted.
    number: int | None


class TaskReport(Request[TaskOrders], frozen=True):
    """A node's report of its tasks. It sends one at a time, and starts tasks only on the reply."""

    node: str
    slots: Index
    # Random for each life of its task manager; and counting within that.
    life: int
    sequence: int
    # Each stays until its end is committed, and a part until it is released too.
    held: tuple[HeldTask, ...]
    # On a pilot's node: until it exits, and all of its wall time.
    left_s: float = math.inf
    life_s: float = math.inf
    reservations: tuple[SlotReservation, ...] = ()
    # Why it cannot start a process, and so takes no task for now.
    shortage: str | None = None
    # By the number of each question that it was asked: whether it has that folder.
    folder_answers: dict[int, bool] = msgspec.field(default_factory=dict)


class TaskLog(Message, frozen=True):
    # More of its output. None if the run is no longer there.
    output_buffer: Bulk | None


class PeekTask(Request[TaskLog], frozen=True):
    """Read a running task's output. The leader forwards it, since a guest has no open port."""

    node: str
    number: int
    offset: Index


class TaskWaits(Request[Done], frozen=True):
    """Give up a task's slots for as long as this is repeated.

    The last one, with `is_over`, is answered once the task has its slots again.
    """

    node: str
    number: int
    # Random, since it may wait for several things at once.
    token: int
    is_over: bool = False


class TaskStatus(Record, frozen=True, array_like=True):
    name: str
    state: TaskState
    cores: int
    tries: int
    reads: tuple[int, ...]
    after: tuple[int, ...]
    writes: tuple[str, ...]
    # The node, the number and the rank of each run that is under way.
    running: tuple[tuple[str, int, int], ...]
    # Its latest.
    end: TaskEnd | None
    # The task whose failure kept it from running.
    cause: str | None
    nodes: int
    # Across several nodes: the ends that `end` sums up.
    parts: tuple[TaskEnd, ...]
    routine: str
    estimate_s: float


class TaskStatuses(Message, frozen=True):
    # The index of the first.
    start: int
    # Packed.
    tasks: Bulk


class ListTasks(Request[TaskStatuses], frozen=True):
    """List one page of a graph's tasks, or only the one called `name`."""

    job: str
    start: Index = 0
    name: str | None = None


class GraphInputs(Message, frozen=True):
    inputs: tuple[NamedFile, ...]


class ListGraphInputs(Request[GraphInputs], frozen=True):
    """List one page of a graph's inputs. An empty page is the last."""

    job: str
    start: Index


class TaskContext(Record, frozen=True):
    """What a task finds in SHOAL_TASK, as JSON, so that the client knows where it is."""

    cluster_folder: bytes
    node: str
    run: TaskRun
    depth: int
    home: bytes


class RunnerSettings(Message, frozen=True):
    node: str
    cluster_folder: bytes
    # For each slot.
    threads: int
    # The node's own host, and then those of the nodes through which it joined.
    hosts: tuple[str, ...] = ()


class TaskOver(Message, frozen=True):
    result: TaskResult
    # Since its step began, if it did.
    age_s: float | None = None
    # Why its process could not be started, if that was for want of files, threads or memory.
    shortage: str | None = None


class RunTask(Request[TaskOver], frozen=True):
    """Ask a runner to run a task. The reply comes once everything that it made is stored."""

    # A packed `TaskOrder`.
    order: Bulk


class StopTask(Request[Done], frozen=True):
    """Ask a runner to stop a task. It may arrive before the `RunTask`."""

    number: int
