"""What a node's log holds, and the checksummed rows in which it is stored.

A row's last column is the CRC-32 of the others, which include its place in the log, so a row that
is intact but misplaced fails too. The head row has the term, the vote and the snapshot's record. It
also says where the entries end, so a row that is missing is noticed like one that is wrong.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from shoal.bus import Fatal, Record

from .messages import LogId, Snapshot, Voter
from .wire import LogEntry

Row = tuple[Any, ...]
# The name of the reader that saved it, and its content.
StoredChunk = tuple[str, bytes]


class DamagedLog(Fatal):
    """The stored log is not what was written. The text says what is wrong with it."""


class HardState(Record, frozen=True):
    """What Raft must never forget: this node's id, the term and the vote."""

    id: str = ""
    epoch: int = 0
    term: int = 0
    vote: str | None = None
    # The term of the leader that began to fill this log. The node does not campaign until its log
    # reaches that term, since earlier entries may name it as a voter from before a recovery.
    first_term: int = 0


class PersistedState(NamedTuple):
    """All that a log holds on disk, apart from its snapshot's chunks."""

    hard_state: HardState = HardState()
    snapshot: Snapshot = Snapshot()
    # Those that follow the snapshot.
    entries: Sequence[LogEntry] = ()

    @property
    def last(self) -> LogId:
        if not self.entries:
            return self.snapshot.last
        return LogId(self.entries[-1].term, self.snapshot.last.index + len(self.entries))


class LogWrite(NamedTuple):
    """One atomic change to the log on disk."""

    hard_state: HardState
    # It replaces the entries up to its last, and the chunks of earlier snapshots.
    snapshot: Snapshot | None
    # These replace every entry after that index.
    after: int
    entries: Sequence[LogEntry]


class HeadRow(NamedTuple):
    hard_state: HardState = HardState()
    snapshot: Snapshot = Snapshot()
    last_index: int = 0
    # How many writes the log has had. A log that has lost its latest ones has too low a count.
    writes: int = 0


HEAD_COLUMNS = "id", "epoch", "term", "vote", "first_term", "snapshot", "last", "writes", "checksum"


def head_row(head: HeadRow) -> Row:
    hard_state = msgspec.structs.astuple(head.hard_state)
    snapshot = msgspec.msgpack.encode(head.snapshot)
    return with_checksum((*hard_state, snapshot, head.last_index, head.writes))


def entry_row(index: int, entry: LogEntry) -> Row:
    voters = msgspec.msgpack.encode(entry.voters) if entry.voters else None
    return with_checksum((index, entry.term, entry.command, voters))


def chunk_row(index: int, number: int, reader: str, content: bytes) -> Row:
    return with_checksum((index, number, reader, content))


def with_checksum(columns: Row) -> Row:
    return (*columns, zlib.crc32(msgspec.msgpack.encode(columns)))


def is_intact(row: Row) -> bool:
    return bool(row) and zlib.crc32(msgspec.msgpack.encode(row[:-1])) == row[-1]


def read_head(row: Row) -> HeadRow:
    if not is_intact(row):
        raise DamagedLog("its term, vote or snapshot record fails its checksum")
    *hard_state, snapshot, last_index, writes, _ = row
    return HeadRow(
        HardState(*hard_state), msgspec.msgpack.decode(snapshot, type=Snapshot), last_index, writes
    )


def read_entry(index: int, row: Row) -> LogEntry:
    if not is_intact(row):
        raise DamagedLog(f"entry {index} fails its checksum")
    found_index, term, command, voters, _ = row
    if found_index != index:
        raise DamagedLog(f"entry {index} is missing")
    if not voters:
        return LogEntry(term, command)
    return LogEntry(term, command, msgspec.msgpack.decode(voters, type=tuple[Voter, ...]))


def read_chunk(index: int, number: int, row: Row) -> StoredChunk:
    if not is_intact(row) or row[:2] != (index, number):
        raise DamagedLog(f"chunk {number} of its snapshot fails its checksum")
    return row[2], row[3]


def read_log(
    head: HeadRow, entry_rows: Iterable[Row], chunk_rows: Iterable[Row | None]
) -> PersistedState:
    """Check a whole log. `chunk_rows` has an item for each chunk of the head's snapshot."""
    start = head.snapshot.last.index
    entries = [read_entry(index, row) for index, row in enumerate(entry_rows, start + 1)]
    if start + len(entries) != head.last_index:
        raise DamagedLog(f"it ends at entry {start + len(entries)}, not {head.last_index}")
    for number, row in enumerate(chunk_rows):
        if row is None:
            raise DamagedLog(f"chunk {number} of its snapshot is missing")
        read_chunk(start, number, row)
    return PersistedState(head.hard_state, head.snapshot, entries)


def require_latest_writes(head: HeadRow, copy: HeadRow | None) -> None:
    """Raise `DamagedLog` if the log is behind the copy of its head from the last write."""
    if copy and copy.writes > head.writes:
        raise DamagedLog(f"it has lost {copy.writes - head.writes} of its latest writes")
