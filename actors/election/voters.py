"""Which nodes should vote. Given how things stand, it names the one next change.

The aim is the largest odd number of nodes, up to 7, spread over their hosts. A voter that has been
silent for long is replaced. With no node to replace it, it is removed, unless that would leave
fewer than 3 voters: those could survive no failure, and it may come back. Only `node leave` goes
lower.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from shoal.actors.membership.messages import Member

from .messages import (
    MAX_VOTERS,
    AddVoter,
    LogStatus,
    RemoveVoter,
    TransferLeadership,
    Voter,
    quorum,
)

MIN_VOTERS = 3
# A voter that has not answered for this long is not relied on.
QUIET_S = 1.0

Change = AddVoter | RemoveVoter | TransferLeadership


def voter_count(nodes: int) -> int:
    return max(1, min(MAX_VOTERS, nodes - 1 + nodes % 2))


class VoterPolicy:
    def __init__(
        self,
        status: LogStatus,
        members: Sequence[Member],
        replace_after_s: float,
        failures: Mapping[str, int],
    ) -> None:
        """`failures` counts, by id, the times that a node has failed to catch up."""
        self._status, self._voters, self._failures = status, status.voters, failures
        self._members = {member.name: member for member in members if not member.is_guest}
        self._voters_per_host = Counter(voter.host for voter in self._voters)
        self._lost = [v for v in self._voters if self._is_lost(v, replace_after_s)]
        self._leaving = [v for v in self._voters if self._intent(v) == "leaving"]
        ids = {voter.id for voter in self._voters}
        self._spare = [
            Voter(member.id, member.name, member.host)
            for member in self._members.values()
            if member.state == "alive" and not member.intent and member.id not in ids
        ]

    def is_settled(self) -> bool:
        """Whether no change is due, now or once a voter that lost its disk has been silent for long
        enough.
        """
        is_in_doubt = any(self._has_new_disk(v) and v not in self._lost for v in self._voters)
        return not is_in_doubt and self.next_change() is None

    def next_change(self) -> Change | None:
        count = len(self._voters)
        if going := self._lost + self._leaving:
            if count <= MIN_VOTERS and self._spare:
                return self._add()
            return self._remove(going[0]) if count > MIN_VOTERS or self._leaving else None
        wanted = voter_count(count + len(self._spare))
        if count < wanted:
            return self._add()
        if count > wanted:
            return self._remove(max(self._voters, key=self._unfitness))
        return self._add() if self._is_swap_worthwhile() else None

    def _is_swap_worthwhile(self) -> bool:
        """Whether to replace a voter by a better node.

        That adds one too many, and the next change removes one.
        """
        if not self._spare or any(map(self._is_quiet, self._voters)):
            return False
        emptiest = min(self._voters_per_host[spare.host] for spare in self._spare)
        return max(self._voters_per_host.values()) > emptiest + 1 or any(
            map(self._intent, self._voters)
        )

    def _add(self) -> AddVoter:
        def fitness(spare: Voter) -> tuple[int, int, int, str]:
            failures = self._failures.get(spare.id, 0)
            return failures, self._voters_per_host[spare.host], len(spare.name), spare.name

        return AddVoter(min(self._spare, key=fitness))

    def _remove(self, voter: Voter) -> Change | None:
        awake = sum(v != voter and not self._is_quiet(v) for v in self._voters)
        if len(self._voters) == 1 or awake < quorum(len(self._voters) - 1):
            return None
        return TransferLeadership() if voter.id == self._status.id else RemoveVoter(voter.id)

    def _unfitness(self, voter: Voter) -> tuple[bool, bool, int, bool, int]:
        return (
            self._is_quiet(voter),
            bool(self._intent(voter)),
            self._voters_per_host[voter.host],
            voter.id != self._status.id,
            self._voters.index(voter),
        )

    def _is_lost(self, voter: Voter, replace_after_s: float) -> bool:
        is_given_up = self._has_new_disk(voter) or self._intent(voter) == "leaving"
        return self._silence_s(voter) >= (QUIET_S if is_given_up else replace_after_s)

    def _has_new_disk(self, voter: Voter) -> bool:
        member = self._members.get(voter.name)
        return member is not None and member.state == "alive" and member.id != voter.id

    def _is_quiet(self, voter: Voter) -> bool:
        return self._silence_s(voter) >= QUIET_S

    def _silence_s(self, voter: Voter) -> float:
        return self._status.silence_s.get(voter.id, 0.0)

    def _intent(self, voter: Voter) -> str:
        member = self._members.get(voter.name)
        return member.intent if member else ""
