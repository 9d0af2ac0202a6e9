"""Who is in the cluster, as other actors and clients see it. Safety never depends on it."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from shoal.bus import Done, Endpoints, Message, Record, Request

MEMBERSHIP = "membership"

# A whole view must fit in one message.
MAX_MEMBERS = 2000
# The refusal of a lease to a guest that has left.
HAS_LEFT = "this node has left the cluster"

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
# `left` is a node that announced its stop, or a dead one that the user has given up.
State = Literal["alive", "suspect", "dead", "left"]
Intent = Literal["", "draining", "leaving"]


class LeaderHint(Record, frozen=True, order=True, array_like=True):
    """What a leader gossips about its term, for the nodes that are not voters."""

    epoch: int
    term: int
    # Orders the changes of voters within a term.
    index: int
    voters: tuple[tuple[str, str], ...]  # id and name


class Member(Record, frozen=True, array_like=True):
    """One node's record, as gossip spreads it."""

    name: Name
    id: str
    endpoints: Endpoints
    host: str
    pid: int = 0
    data_dir: str = ""
    slots: int = 0
    is_guest: bool = False
    intent: Intent = ""
    leader_hint: LeaderHint | None = None
    # Only the node itself raises this: to change any of the above, or to refute a suspicion.
    incarnation: Count = 0
    state: State = "alive"
    # The load changes too often to be gossiped by itself. The higher `reading` has the later load.
    reading: Count = 0
    load: float = 0.0
    # A guest in a pilot's allocation.
    is_pilot: bool = False
    # A guest with a site's key. It has no `slots` for jobs or tasks, only these for trainers.
    is_site: bool = False
    training_slots: Count = 0
    # Random in a process that the user started in order to add the node, even if it had left.
    # Empty in one that only resumes, such as a service's.
    join_token: str = ""
    # It has no PyTorch, and its slots are only for converted models.
    is_light: bool = False

    @property
    def is_present(self) -> bool:
        return self.state in ("alive", "suspect")


def has_left(member: Member, join_tokens: Mapping[str, str]) -> bool:
    """Whether a node has left for good.

    `join_tokens` has the token that each such node had when it left.
    """
    token = join_tokens.get(member.name)
    return token is not None and member.join_token in ("", token) and not member.is_site


class Members(Message, frozen=True):
    members: tuple[Member, ...]
    # The newest leader hint in gossip, and the node that announced it, if it still claims to lead.
    leader_hint: LeaderHint | None = None
    leader: str | None = None
    # In a leader's whole view: the names of the nodes that have left for good.
    departed: tuple[str, ...] = ()


class ListMembers(Request[Members], frozen=True):
    # Only these, and the latest leader term's voters.
    names: tuple[str, ...] | None = None


class AnnounceLeader(Message, frozen=True):
    """Tell the cluster that this node leads, or no longer does."""

    leader_hint: LeaderHint | None


class SetIntent(Request[Done], frozen=True):
    intent: Intent


class Leave(Request[Done], frozen=True):
    """Tell the cluster that this node is about to stop."""


class RemoveMember(Request[Done], frozen=True):
    """Give up a node that is not running. If it returns after all, it is listed again."""

    member: Member


class RenewLease(Request[Done], frozen=True):
    """A guest tells the leader that it is still there."""

    guest: Member


class SetSites(Message, frozen=True):
    """The names of all invited sites, from the settings of a node that leads; otherwise none."""

    names: tuple[str, ...]


class SetDepartures(Message, frozen=True):
    """The nodes that have left, from the settings of a node that leads; otherwise none."""

    join_tokens: dict[str, str]


class Expel(Message, frozen=True):
    """From the leader to a node that had this token when it left: stop, and stay stopped."""

    join_token: str


class GossipReport(Message, frozen=True):
    member: Member
    # What it has sent over about the last minute. Full syncs are counted apart.
    gossip_bytes_per_s: float = 0.0
    sync_bytes_per_s: float = 0.0
    probes_sent: int = 0
    # No answer came, even by way of others, so the target was suspected.
    probes_missed: int = 0
    # How many of those targets then answered without having been restarted.
    false_suspicions: int = 0
    # Times that a node was dead in this one's view, and came back without a restart.
    false_deaths: int = 0
    # Lifeguard's local health multiplier. Above 0, this node may itself be slow to receive.
    local_health: int = 0
    # On a guest: the leader has answered its latest request for a lease.
    has_lease: bool = False


class InspectGossip(Request[GossipReport], frozen=True):
    pass
