"""Messages and stored records of pilots.

A pilot is a standing request for allocations of one resource, such as a Slurm partition. Each
allocation runs guest nodes. The leader's `PilotAutoscaler` decides which allocations there should
be, and the `SubmitAgent` of one node submits and cancels them.
"""

import math
from typing import Annotated, Literal

import msgspec

from shoal.bus import Done, Endpoints, Message, Record, Request

# It answers only on the leader. Snapshots are stored under this name, so it never changes.
PILOT_AUTOSCALER = "harbourmaster"
# This actor runs on every node but a guest.
SUBMIT_AGENT = "submit-agent"
# This actor runs on each of a pilot's nodes.
PILOT_LIFECYCLE = "pilot-lifecycle"

MAX_PILOTS = 100
MAX_ALLOCATIONS = 256
# After this many failed allocations in a row, the pilot is paused.
MAX_TRIES = 3

Backend = Literal["slurm", "pbs", "lsf", "flux", "ray", "ssh", "local"]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Phase = Literal["requested", "queued", "running", "ended"]
# `drain` lets running work finish.
DesiredState = Literal["stay", "drain", "quit"]


class PilotSpec(Record, frozen=True):
    """What the user asked for in `shoal pilot add`. It is stored in the log."""

    backend: Backend
    # How many allocations it keeps; or if it follows the backlog, the most.
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_ALLOCATIONS)] = 1
    follows_backlog: bool = False
    nodes: Positive = 1
    # Of each node. None is all that it has.
    cores: Positive | None = None
    gpus: int = 0
    walltime_s: Seconds = 3600.0
    idle_timeout_s: Seconds = 300.0
    # A node that has not heard from the cluster for this long exits.
    lost_timeout_s: Seconds = 300.0
    partition: str = ""
    account: str = ""
    folder: str = ""
    python: str = ""
    setup: tuple[str, ...] = ()
    # For the scheduler's submit command; or for ssh.
    arguments: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    ssh: tuple[str, ...] = ("ssh",)
    # The nodes that can submit it, in the order of preference.
    via: tuple[str, ...] = ()
    # The host on which the scheduler's commands are run, over ssh.
    login: str = ""
    # Of the Ray cluster.
    address: str = ""

    @property
    def is_remote(self) -> bool:
        """Whether its allocations' folders are on machines that the submitting node cannot see."""
        return bool(self.login) or self.backend in ("ssh", "ray")

    @property
    def ends_by_itself(self) -> bool:
        """Whether its allocations can be given up on when their back end is gone for good."""
        return self.backend in ("ssh", "ray")


class RunningStats(Record, frozen=True, array_like=True):
    """The count, mean and standard deviation of some durations, kept as sums."""

    count: int = 0
    sum_s: float = 0.0
    sum_of_squares: float = 0.0

    @classmethod
    def of(cls, seconds: float) -> "RunningStats":
        return cls(1, seconds, seconds * seconds)

    def __add__(self, other: "RunningStats") -> "RunningStats":
        squares = self.sum_of_squares + other.sum_of_squares
        return RunningStats(self.count + other.count, self.sum_s + other.sum_s, squares)

    @property
    def mean_s(self) -> float:
        return self.sum_s / max(1, self.count)

    @property
    def stdev_s(self) -> float:
        spread = self.sum_of_squares - self.mean_s * self.sum_s
        return math.sqrt(max(0.0, spread) / max(1, self.count - 1))


class Allocation(Record, frozen=True, rename={"desired_state": "wish"}):
    """One job in a scheduler, or one process on a host, that runs the pilot's nodes."""

    # Its nodes are called this too, with their ranks if there are several.
    name: str
    # What the back end and its folder call it. No other cluster has the same.
    tag: str
    via: str
    host: str = ""
    phase: Phase = "requested"
    desired_state: DesiredState = "stay"
    native_id: str = ""
    # As `time.time()` gives them.
    submitted_at: float = 0.0
    started_at: float = 0.0
    has_joined: bool = False
    has_worked: bool = False
    # Why it is being given back, or how it ended.
    outcome: str = ""


class Pilot(
    Record, frozen=True, rename={"desired_state": "wish", "failed_after_joining": "is_barren"}
):
    """A pilot and its allocations, as the log stores it."""

    id: str
    token: int
    spec: PilotSpec
    # One more with each change, so that an entry that is applied twice does nothing.
    version: int = 0
    # For all its allocations. Unless they may stay, the pilot goes when they have ended.
    desired_state: DesiredState = "stay"
    made: int = 0
    # Those that have not ended, and the latest that have.
    allocations: tuple[Allocation, ...] = ()
    failures: int = 0
    error: str = ""
    # The last allocation to fail had joined, so only finished work resets `failures`.
    failed_after_joining: bool = False
    # The hosts whose last allocations failed. The pilot is not paused while it has other hosts.
    bad_hosts: tuple[str, ...] = ()
    # The cores of the last node that joined.
    cores_seen: int = 0
    queue_wait: RunningStats = RunningStats()
    # The dispatch times (see `Usage`) of the allocations that have ended.
    dispatch: RunningStats = RunningStats()

    @property
    def live(self) -> list[Allocation]:
        return [allocation for allocation in self.allocations if allocation.phase != "ended"]

    @property
    def is_paused(self) -> bool:
        return self.failures >= MAX_TRIES

    @property
    def cores(self) -> int:
        """The cores of each of its nodes, or 0 until that is known."""
        return self.spec.cores or self.cores_seen


class Usage(Message, frozen=True):
    """How busy a node is."""

    busy: int = 0
    # It has work that is not finished and committed.
    is_holding: bool = False
    # Since it last finished any; None if it never has.
    idle_s: float | None = None
    # From a task's being assigned to its start.
    dispatch: RunningStats = RunningStats()


class ReadUsage(Request[Usage], frozen=True):
    """Ask a node's worker manager or task manager how busy it is."""


class WalltimeNotice(Message, frozen=True):
    """Tell a pilot node's task manager how much time the node has left."""

    left_s: float
    life_s: float
    is_draining: bool
    # It has been signalled, and so may its tasks have been.
    is_terminating: bool


class PilotCommand(Message, frozen=True):
    desired_state: DesiredState


class PilotHeartbeat(Request[PilotCommand], frozen=True):
    """The report that a pilot's node sends to the leader every second."""

    tag: str
    node: str
    slots: int
    usage: Usage
    # Since the allocation began; since the node did; and until its wall time ends.
    age_s: float
    uptime_s: float
    left_s: float
    is_draining: bool = False
    # Why it is about to exit, if it is.
    exit_reason: str = ""


class AllocationStatus(Record, frozen=True):
    """The state of an allocation according to its back end."""

    tag: str
    phase: Phase
    native_id: str = ""
    submitted_at: float = 0.0
    # Why the scheduler keeps it waiting; or how it ended, with its last lines of output.
    detail: str = ""
    # It ended because we asked.
    was_cancelled: bool = False
    # Why the back end could not be asked. The rest is then as it last was.
    problem: str = ""


class DesiredAllocations(Record, frozen=True):
    """The allocations of one pilot that one agent should keep submitted."""

    pilot: str
    spec: PilotSpec
    allocations: tuple[Allocation, ...]
    # The tags of running allocations whose nodes have stopped reporting, and may have ended.
    missed: tuple[str, ...] = ()


class DesiredAllocationList(Message, frozen=True):
    desired_by_pilot: tuple[DesiredAllocations, ...]


class ReportAllocations(Request[DesiredAllocationList], frozen=True):
    """An agent's report to the leader. The agent cancels any allocation that the reply omits."""

    node: str
    statuses: tuple[AllocationStatus, ...]


class WakeAgent(Message, frozen=True):
    pass


class AllocationStatuses(Message, frozen=True):
    statuses: tuple[AllocationStatus, ...]


class Reconcile(Request[AllocationStatuses], frozen=True):
    """Ask the back-end process to submit, poll or cancel each of one pilot's allocations."""

    desired: DesiredAllocations
    seeds: dict[str, Endpoints]


class CheckBackend(Request[Done], frozen=True):
    """Ask an agent whether its node could submit this. If not, the request is refused."""

    spec: PilotSpec


class AllocationLog(Message, frozen=True):
    text: str


class ReadAllocationLog(Request[AllocationLog], frozen=True):
    """Ask the agent that submitted an allocation what its nodes printed."""

    tag: str


class BackendProcessSettings(Message, frozen=True):
    folder: bytes
    key_file: bytes


class PilotStatus(Record, frozen=True):
    pilot: Pilot
    # The latest heartbeat of each node that is at work.
    reports: tuple[PilotHeartbeat, ...]
    # The dispatch times of all of the pilot's nodes, whether they are at work or have exited.
    dispatch: RunningStats
    # By an allocation's tag: its `AllocationStatus.detail`.
    details: dict[str, str]
    problem: str = ""
    retries_in_s: float = 0.0


class PilotPage(Message, frozen=True):
    # None after the last.
    status: PilotStatus | None


class ReadPilot(Request[PilotPage], frozen=True):
    """Ask for the status of the first pilot whose number is at least `number`."""

    number: int


class PilotNamed(Message, frozen=True):
    id: str


class AddPilot(Request[PilotNamed], frozen=True):
    # Random. A repeat finds its pilot by it.
    token: int
    spec: PilotSpec


class SetPilotState(Request[Done], frozen=True):
    """Remove a pilot with `drain` or `quit`, or make a paused pilot try again with `stay`."""

    id: str
    desired_state: DesiredState


def number_of(id: str) -> int:
    return int(id.removeprefix("p"))
