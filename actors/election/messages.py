"""The log, as the other actors see it.

An entry is a packed message that the log does not look into. Its owner appends it, reads the log
back, and changes its state only from what it reads. Whoever reads the same entries in the same
order holds the same state, whether after a restart or on another node.
"""

from collections.abc import Iterable
from typing import Self

import msgspec

from ...bus import Bulk, Message, Request

LOG = "log"


class Appended(Message, frozen=True):
    index: int


class Append(Request[Appended], frozen=True):
    """Answered once the entry is committed. A repeat may add it twice."""

    command: Bulk


class Entries(Message, frozen=True):
    term: int
    committed: int
    packed: Bulk

    @classmethod
    def of(cls, term: int, committed: int, commands: Iterable[bytes]) -> Self:
        return cls(term, committed, Bulk(msgspec.msgpack.encode(list(commands))))

    def commands(self) -> list[bytes]:
        return msgspec.msgpack.decode(self.packed.data, type=list[bytes])


class ReadLog(Request[Entries], frozen=True):
    """Some of the committed entries that follow `after`. Indexes count from 1."""

    after: int
