"""Raft on one node: terms, elections, and following a leader. It has no clock, disk or network.

The actor feeds in messages and ticks, writes what `take_write` returns, one write at a time, and
sends what `take_messages` returns. Nothing is sent while the term or the vote is unsaved, and an
entry is acknowledged only once it is saved (thesis, 3.8). All else goes on during a write, so a
slow disk does not look like a dead node. `leader.py` is the leader's half.
"""

from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from .entries import EntryLog, LogLimits
from .leader import Leader
from .messages import LogId, Snapshot, Voter, quorum
from .rows import LogWrite, PersistedState
from .wire import (
    AppendAccepted,
    AppendEntries,
    AppendRejected,
    Header,
    InstallSnapshot,
    LogEntry,
    RaftMessage,
    RemovedVoterNotice,
    RequestVote,
    TimeoutNow,
    VoteResponse,
)

HEARTBEAT_S = 0.15
# A follower campaigns after a random election timeout between these (paper, 5.2).
MIN_ELECTION_TIMEOUT_S = 0.65
MAX_ELECTION_TIMEOUT_S = 1.0
# An election is retried after 1 to 2 times this, multiplied by the tries so far. So a split vote
# ends quickly, and a voter with a slow disk eventually has time to save its vote.
ELECTION_S = 0.25
MAX_ELECTION_TRIES = 20
MAX_HELD_MESSAGES = 64


@dataclass
class Election:
    pre_vote: bool
    votes: set[str] = field(default_factory=set)


class Raft:
    def __init__(
        self, me: Voter, saved: PersistedState, limits: LogLimits, random: Random, now: float
    ) -> None:
        self.me = me
        self.hard_state = saved.hard_state
        self.log = EntryLog(saved.snapshot, saved.entries)
        self.committed = saved.snapshot.last.index
        self.leader_name: str | None = None
        self.leading: Leader | None = None
        # A snapshot that the actor should fetch from the leader, and then `install`.
        self.offered: Snapshot | None = None
        self._limits, self._random = limits, random
        self._saved_hard_state = self._handed_hard_state = saved.hard_state
        self._election: Election | None = None
        self._tries = 0
        self._following: Voter | None = None
        self._heard_at = self._deadline = now
        self._matched = self._round = self._acknowledged = 0
        self._outbox: list[tuple[Voter, RaftMessage]] = []
        self._wait_for_leader(now)
        self._campaign_if_alone(now)

    @property
    def term(self) -> int:
        return self.hard_state.term

    @property
    def is_voter(self) -> bool:
        return any(voter.id == self.me.id for voter in self.log.voters)

    @property
    def _may_campaign(self) -> bool:
        # After a recovery, old entries name us as a voter, but we have dropped what we promised.
        return self.is_voter and self.log.last.term >= self.hard_state.first_term

    def adopt_epoch(self, epoch: int) -> None:
        self.hard_state = replace(self.hard_state, epoch=epoch)

    def bootstrap(self, epoch: int, command: bytes, now: float) -> None:
        """Become the only voter of a new epoch.

        All that this log holds, committed or not, then counts.
        """
        self.adopt_epoch(epoch)
        self._outbox.clear()
        self._enter_term(self.term + 1, now)
        self.log.extend([LogEntry(self.term, command, (self.me,))])
        self._campaign_if_alone(now)

    def tick(self, now: float) -> None:
        if self.leading:
            self.leading.tick(now)
            if not self.leading.has_quorum(now):
                self._step_down(now)
        elif now >= self._deadline:
            self.leader_name = self._following = None
            if self._may_campaign:
                self._campaign(now, pre_vote=True)
        elif self._election:
            self._request_votes(self._election)

    def step(self, message: RaftMessage, now: float) -> None:
        """Handle a message.

        A later term makes this node a follower, and an earlier one is rejected (paper, 5.1).
        """
        header = message.header
        if (header.epoch, header.to) != (self.hard_state.epoch, self.me.id):
            return
        if header.term > self.term:
            self._enter_term(header.term, now)
        if header.term == self.term:
            self._handle(message, now)
        elif isinstance(message, RequestVote | AppendEntries | InstallSnapshot):
            # Tells the sender our term. Otherwise it might never learn of it.
            self._send(VoteResponse(self._header(header.sender), True, False), header.sender)

    def install(self, snapshot: Snapshot) -> None:
        """Adopt the leader's snapshot, whose chunks are already on disk (paper, 7)."""
        if snapshot.last.index > self.committed and not self.leading:
            # Entries after it may have been acknowledged, if our log agrees with it.
            if not self.log.has(snapshot.last):
                self.log.replace(snapshot, self.committed)
            self.committed = snapshot.last.index

    @property
    def has_unwritten(self) -> bool:
        return self.hard_state != self._handed_hard_state or not self.log.is_handed

    def take_write(self) -> LogWrite:
        self._handed_hard_state = self.hard_state
        return LogWrite(self.hard_state, *self.log.hand_to_disk())

    def on_written(self) -> None:
        self._saved_hard_state = self._handed_hard_state
        self.log.on_written()
        if self.leading:
            self.leading.count_saved()
            self._follow_own_commit(self.leading)
        elif min(self._matched, self.log.saved) > self._acknowledged:
            self._acknowledge()

    def take_messages(self) -> list[tuple[Voter, RaftMessage]]:
        # A node that forgot its vote in a crash could vote twice in one term.
        if not self.is_hard_state_saved:
            del self._outbox[:-MAX_HELD_MESSAGES]  # a full disk may last for days
            return []
        outbox, self._outbox = self._outbox, []
        return outbox + self.leading.messages() if self.leading else outbox

    @property
    def is_hard_state_saved(self) -> bool:
        return self.hard_state == self._saved_hard_state

    def _handle(self, message: RaftMessage, now: float) -> None:
        match message:
            case AppendEntries():
                self._on_leader_message(message, now)
                self._on_append_entries(message)
            case AppendAccepted() | AppendRejected() if self.leading:
                self.leading.on_answer(message, now)
                self._follow_own_commit(self.leading)
            case InstallSnapshot():
                self._on_leader_message(message, now)
                if message.snapshot.last.index > self.committed:
                    self.offered = message.snapshot
                self._acknowledge()
            case RequestVote():
                self._on_request_vote(message, now)
            case VoteResponse(header, pre_vote, True) if self._election:
                if pre_vote == self._election.pre_vote:
                    self._count_vote(self._election, header.sender, now)
            case TimeoutNow() if self._may_campaign and not self.leading:
                self._campaign(now, pre_vote=False)
            case RemovedVoterNotice(_, voter):
                self._notify_removed_voter(voter, now)

    def _enter_term(self, term: int, now: float) -> None:
        self.hard_state = replace(self.hard_state, term=term, vote=None)
        self._matched = self._round = self._acknowledged = 0
        # Only a leader or a granted vote resets our election timer; a losing candidate must not.
        deadline = None if self.leading else self._deadline
        self._step_down(now)
        self._deadline = deadline or self._deadline

    def _step_down(self, now: float) -> None:
        self.leading = self._election = self.leader_name = self._following = None
        self._wait_for_leader(now)

    def _wait_for_leader(self, now: float) -> None:
        self._deadline = now + self._random.uniform(MIN_ELECTION_TIMEOUT_S, MAX_ELECTION_TIMEOUT_S)

    def _campaign_if_alone(self, now: float) -> None:
        if self._may_campaign and len(self.log.voters) == 1:
            self._campaign(now, pre_vote=False)

    def _campaign(self, now: float, pre_vote: bool) -> None:
        """Start an election, or with `pre_vote` a pre-vote, which raises no term (thesis, 9.6)."""
        if not pre_vote:
            self._enter_term(self.term + 1, now)
            self.hard_state = replace(self.hard_state, vote=self.me.id)
            self._tries = min(self._tries + 1, MAX_ELECTION_TRIES)
        self._deadline = now + ELECTION_S * max(1, self._tries) * self._random.uniform(1, 2)
        election = self._election = Election(pre_vote)
        self._request_votes(election)
        self._count_vote(election, self.me, now)

    def _request_votes(self, election: Election) -> None:
        for voter in self.log.voters:
            if voter.id != self.me.id and voter.id not in election.votes:
                self._send(
                    RequestVote(self._header(voter), self.log.last, election.pre_vote), voter
                )

    def _count_vote(self, election: Election, voter: Voter, now: float) -> None:
        election.votes.add(voter.id)
        if sum(v.id in election.votes for v in self.log.voters) < quorum(len(self.log.voters)):
            return
        if election.pre_vote:
            self._campaign(now, pre_vote=False)
        else:
            self._election, self._tries, self.leader_name = None, 0, self.me.name
            self.leading = Leader(self.me, self.log, self._header, self._limits, now)

    def _on_request_vote(self, request: RequestVote, now: float) -> None:
        """Grant a vote to a candidate whose log is at least as up to date as ours (paper, 5.4.1).

        Whether we think that we are a voter plays no part, since the candidate's log may be newer.
        """
        candidate = request.header.sender
        if request.pre_vote:
            # A node that was cut off must not depose a leader that the rest of us can hear (thesis,
            # 4.2.3).
            is_led = self._following and now < self._heard_at + MIN_ELECTION_TIMEOUT_S - HEARTBEAT_S
            is_free = not (is_led or self.leading)
        else:
            is_free = self.hard_state.vote in (None, candidate.id)
        is_granted = is_free and request.last >= self.log.last
        if is_granted and not request.pre_vote:
            self.hard_state = replace(self.hard_state, vote=candidate.id)
            self._election = None
            self._wait_for_leader(now)
        self._send(VoteResponse(self._header(candidate), request.pre_vote, is_granted), candidate)
        self._notify_removed_voter(candidate, now)

    def _notify_removed_voter(self, candidate: Voter, now: float) -> None:
        """Have the leader send a removed voter the entry that removed it.

        Until then it keeps campaigning.
        """
        if self.leading and self.leading.is_steady:
            self.leading.add_learner(candidate, now)
        elif self._following and candidate not in self.log.voters:
            self._send(
                RemovedVoterNotice(self._header(self._following), candidate), self._following
            )

    def _on_leader_message(self, message: AppendEntries | InstallSnapshot, now: float) -> None:
        assert not self.leading, f"two leaders in term {self.term}"
        self._following, self.leader_name = message.header.sender, message.header.sender.name
        self._election, self._tries, self._heard_at = None, 0, now
        self._round = max(self._round, message.round)
        if not self.log.last_index:
            self.hard_state = replace(self.hard_state, first_term=self.term)
        self._wait_for_leader(now)

    def _on_append_entries(self, message: AppendEntries) -> None:
        """Append the leader's entries if our log has the one before them, replacing any that
        conflict (paper, 5.3).
        """
        previous, leader = message.previous.index, message.header.sender
        if not self.log.has(message.previous):
            hint = self._hint(previous)
            self._send(AppendRejected(self._header(leader), previous, hint, self._round), leader)
            return
        for known, entry in enumerate(message.entries):
            index = previous + known + 1
            if not self.log.has(LogId(entry.term, index)):
                assert index > self.committed, f"committed entry {index} was to be replaced"
                self.log.truncate(index - 1)
                self.log.extend(message.entries[known:])
                break
        self._matched = max(self._matched, previous + len(message.entries))
        self.committed = max(self.committed, min(message.committed, self._matched))
        if not message.entries or self._matched <= self.log.saved:
            self._acknowledge()

    def _hint(self, mismatch: int) -> int:
        """Return the index at which the leader should try next.

        It skips a whole term of ours at a time.
        """
        if mismatch > self.log.last_index:
            return self.log.last_index
        term, index = self.log.log_id(mismatch).term, mismatch
        while index > self.committed and self.log.log_id(index).term == term:
            index -= 1
        return index

    def _acknowledge(self) -> None:
        if leader := self._following:
            matched = max(self._matched, self.committed)
            saved = self._acknowledged = min(matched, self.log.saved)
            self._send(AppendAccepted(self._header(leader), matched, saved, self._round), leader)

    def _follow_own_commit(self, leading: Leader) -> None:
        self.committed = max(self.committed, leading.committed)

    def _header(self, to: Voter) -> Header:
        return Header(self.hard_state.epoch, self.term, self.me, to.id)

    def _send(self, message: RaftMessage, to: Voter) -> None:
        self._outbox.append((to, message))
