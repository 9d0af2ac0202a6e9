"""The log, as other actors and clients see it.

An entry is a packed message. Its owner appends it, reads the log back, and changes its state only
from what it reads. Whoever reads the same entries in the same order holds the same state, whether
after a restart or on another node. `api/replicated_state.py` does this on an actor's behalf.
"""

from random import Random
from typing import Annotated, Literal

import msgspec

from shoal.actors.membership.messages import Member
from shoal.bus import Bulk, Done, Endpoints, Message, Record, Request
from shoal.bus.codec import MAX_BODY_BYTES

LOG = "log"
VOTER_MANAGER = "voter-manager"

MAX_VOTERS = 7
# An entry must fit in a message by itself.
MAX_COMMAND_BYTES = MAX_BODY_BYTES - (4 << 10)
_EPOCHS_PER_GENERATION = 10**6

Index = Annotated[int, msgspec.Meta(ge=0)]
Role = Literal["leader", "voter", "member", "guest"]


def generation(epoch: int) -> int:
    """Return 1 for a new cluster's epoch, and one more for each recovery since."""
    return epoch // _EPOCHS_PER_GENERATION


def next_epoch(epoch: int, random: Random) -> int:
    """Choose the next generation's epoch.

    Its random digits keep apart two clusters with one key.
    """
    first = (generation(epoch) + 1) * _EPOCHS_PER_GENERATION
    return first + random.randrange(_EPOCHS_PER_GENERATION)


def successor_id(old_id: str, new_id: str) -> str:
    """The id of a node that has set a damaged log aside: a new voter, on the same disk."""
    return f"{disk_of(old_id)}-{new_id}"


def disk_of(id: str) -> str:
    """The part of an id under which the node holds its stored files."""
    return id.partition("-")[0]


def quorum(voters: int) -> int:
    return voters // 2 + 1


class Voter(Record, frozen=True, array_like=True):
    # The id belongs to a log. A node that has lost its log keeps its name, and has a new id.
    id: str
    name: str
    host: str


class LogId(Record, frozen=True, order=True, array_like=True, rename={"index": "position"}):
    """The term and index of an entry.

    Of two logs, the one whose last entry has the greater `LogId` is more up to date.
    """

    term: Index = 0
    index: Index = 0


class Snapshot(Record, frozen=True):
    """Stands for every entry up to `last`. Its chunks hold the readers' state at that point."""

    last: LogId = LogId()
    voters: tuple[Voter, ...] = ()
    chunks: Index = 0
    # The CRC-32 of the chunks in their order. It tells apart two snapshots that were made at one
    # index.
    checksum: int = 0


class Committed(Message, frozen=True):
    index: int


class Append(Request[Committed], frozen=True):
    """Append an entry.

    The leader answers once it is committed. A repeated request may append it twice.
    """

    command: Annotated[bytes, msgspec.Meta(min_length=1)]


class ReadIndex(Request[Committed], frozen=True):
    """Ask for an index that covers every write which ended before this request."""


class Entries(Message, frozen=True):
    """The committed entries that a reader has not seen yet."""

    epoch: int
    # The term in which this node leads, if these entries bring the reader up to date; otherwise 0.
    leader_term: int = 0
    # Raft's own entries are empty.
    commands: tuple[bytes, ...] = ()
    # The reader must start again from this.
    restore: Snapshot | None = None
    # The reader must apply the commands, and then save its state.
    checkpoint: bool = False


class ReadLog(Request[Entries], frozen=True):
    """Ask for the entries after an index, waiting until there is news. Indexes count from 1."""

    reader: str
    epoch: int
    after: Index
    leader_term: int


class Chunk(Message, frozen=True):
    reader: str
    content: Bulk


class SaveChunk(Request[Done], frozen=True):
    """A reader's state at `index`, in parts that are numbered from 0. None marks the end."""

    reader: str
    index: int
    number: int
    content: Bulk | None


class FetchChunk(Request[Chunk], frozen=True):
    snapshot: Snapshot
    number: Index
    # If one is named, the chunks of other readers come back empty.
    reader: str | None = None


class LogStatus(Message, frozen=True):
    id: str
    epoch: int
    term: int
    leader: str | None
    is_leading: bool
    voters: tuple[Voter, ...]
    voters_index: int
    last: LogId
    committed: int
    snapshot: int
    # On a leader: for how long each other voter has not answered, by id.
    silence_s: dict[str, float]
    # On a leader: the voters are committed, so that they may be changed again.
    is_steady: bool
    is_disk_full: bool = False
    # It has set a damaged log aside, and no leader has begun to refill it.
    awaits_refill: bool = False


class InspectLog(Request[LogStatus], frozen=True):
    pass


class LogVerified(Message, frozen=True):
    # What was wrong with the log on disk, which has been written anew from the node's memory.
    damage: str | None


class VerifyLog(Request[LogVerified], frozen=True):
    """Read the whole log from the disk, and check it."""


class PauseReaders(Request[Committed], frozen=True):
    """Keep the readers at the index in the answer, until `DigestState` or for a few seconds."""

    token: int


class StateDigests(Message, frozen=True):
    # The SHA-256 of each reader's state.
    digests: dict[str, bytes]


class DigestState(Request[StateDigests], frozen=True):
    """Hash the state at an index that is no earlier than that of the pause with this token."""

    token: int
    index: Index


class SalvageReport(Record, frozen=True):
    """What can still be read of a damaged log."""

    epoch: int
    last: LogId
    snapshot: LogId
    # How many entries the log had after `last`.
    lost_entries: int
    is_snapshot_whole: bool


class Salvageable(Message, frozen=True):
    report: SalvageReport | None


class InspectSalvage(Request[Salvageable], frozen=True):
    """Ask about the logs that this node has set aside as damaged."""


class LeadershipChanged(Message, frozen=True):
    """Tells the voter manager that the leader or the voters have changed."""


class AddVoter(Request[Done], frozen=True):
    """Make a node a voter.

    The reply comes once it has caught up and the change has been proposed.
    """

    voter: Voter


class RemoveVoter(Request[Done], frozen=True):
    id: str


class TransferLeadership(Request[Done], frozen=True):
    """Have another voter take over, if this node leads.

    The reply comes then, or after a timeout.
    """


class Bootstrap(Request[Done], frozen=True):
    """Carry on from this node's log as the only voter, under a new epoch."""

    epoch: int
    command: bytes = b""
    # Not from its present log, but from what can be read of one that it set aside as damaged.
    from_salvage: bool = False


class ExpectEpoch(Request[Done], frozen=True):
    """Let the node drop its log and join this epoch when it meets it. Otherwise it would stop."""

    epoch: int


class LeaderInfo(Message, frozen=True):
    """Who leads, as far as one node knows."""

    epoch: int
    term: int
    leader: str | None
    voters: tuple[Voter, ...]
    # The id of the node that answers.
    id: str
    endpoints: dict[str, Endpoints]
    # Its log cannot be written.
    is_disk_full: bool = False
    awaits_refill: bool = False

    @property
    def roles(self) -> tuple[str | None, list[str]]:
        return self.leader, [voter.id for voter in self.voters]


class GetLeader(Request[LeaderInfo], frozen=True):
    pass


class ClusterView(Message, frozen=True):
    leadership: LeaderInfo
    members: tuple[Member, ...]
    log: LogStatus
    # On a leader: the voters are those that these members call for.
    is_settled: bool
    # On a leader: the names of the nodes that have left for good.
    departed: tuple[str, ...] = ()

    def role(self, member: Member) -> Role:
        if member.is_guest:
            return "guest"
        if not any(
            v.name == member.name and member.id in (v.id, "") for v in self.leadership.voters
        ):
            return "member"
        return "leader" if member.name == self.leadership.leader else "voter"


class GetClusterView(Request[ClusterView], frozen=True):
    """One node's whole view of the cluster."""

    # If set, a node that does not lead answers `Unavailable`.
    of_leader: bool = False
