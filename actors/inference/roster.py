"""Which worker has which images, and whom to blame when one dies. Pure.

A worker does its pieces in order, so only the first can have killed it. The images of that piece
are tried again one by one. An image is given up only after it has killed two workers that had
done nothing else, since a worker with a past may die of its past.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..coordinator.messages import Batch
from .blobs import InputPage

STRIKES_TO_FAIL = 2


@dataclass(frozen=True)
class Piece:
    """Consecutive inputs of a batch."""

    batch: Batch
    first: int
    page: InputPage
    needs_fresh_worker: bool = False
    strikes: int = 0

    @property
    def count(self) -> int:
        return len(self.page.files)

    def part(self, offset: int, count: int) -> "Piece":
        return replace(self, first=self.first + offset, page=self.page.part(offset, count))


@dataclass
class Hand:
    """What one worker holds, by ticket."""

    pieces: dict[int, Piece] = field(default_factory=dict)
    last_ticket: int = 0
    delivered: int = 0  # of the first piece
    loaded_job: str | None = None

    @property
    def current(self) -> Piece | None:
        return next(iter(self.pieces.values()), None)

    @property
    def is_loading(self) -> bool:
        """Or still starting."""
        return self.last_ticket == 0 or (
            self.current is not None and self.current.batch.job != self.loaded_job
        )


class Roster:
    def __init__(self) -> None:
        self.hands: dict[str, Hand] = {}
        self._assigned: set[Batch] = set()
        self._queue: deque[Piece] = deque()
        self._for_fresh: deque[Piece] = deque()

    def assign(self, batches: Iterable[Batch]) -> list[Batch]:
        """Take the node's whole assignment. Returns the new batches, whose pages `add` needs."""
        batches = list(batches)
        new = [batch for batch in batches if batch not in self._assigned]
        self._assigned = set(batches)
        self._queue = deque(self._still_assigned(self._queue))
        self._for_fresh = deque(self._still_assigned(self._for_fresh))
        return new

    def add(self, batch: Batch, page: InputPage) -> None:
        piece = Piece(batch, batch.first, page.part(batch.offset, batch.count))
        self._queue.extend(self._still_assigned([piece]))

    def next_piece(self) -> Piece | None:
        return next(iter(self._for_fresh or self._queue), None)

    def needs_worker(self) -> bool:
        fresh = sum(hand.last_ticket == 0 for hand in self.hands.values())
        return (
            len(self._for_fresh) > fresh or len(self._queue) + len(self._for_fresh) > self._idle()
        )

    def take(self, worker: str, ticket: int) -> Piece | None:
        hand = self.hands[worker]
        if ticket <= hand.last_ticket:
            return hand.pieces.get(ticket)
        # No worker gets a piece in reserve while another has none.
        if hand.last_ticket == 0 and self._for_fresh:
            hand.pieces[ticket] = self._for_fresh.popleft()
        elif len(self._queue) > (self._idle() if hand.pieces else 0):
            hand.pieces[ticket] = self._queue.popleft()
        else:
            return None
        hand.last_ticket = ticket
        return hand.pieces[ticket]

    def deliver(self, worker: str, ticket: int, offset: int, count: int) -> Piece | None:
        """Returns the part that the answers are for, or None if they are a repeat."""
        hand = self.hands[worker]
        piece = hand.pieces.get(ticket)
        if piece is None or offset != hand.delivered:
            return None
        assert piece is hand.current and offset + count <= piece.count
        hand.delivered += count
        if hand.delivered == piece.count:
            del hand.pieces[ticket]
            hand.delivered = 0
        return piece.part(offset, count)

    def bury(self, worker: str) -> Piece | None:
        """Take back a dead worker's pieces. Returns the image to give up on, if there is one."""
        hand = self.hands.pop(worker)
        pieces = list(hand.pieces.values())
        if pieces and not hand.is_loading:
            suspect = pieces.pop(0)
            strikes = suspect.strikes + (1 in hand.pieces)  # only a worker's first piece counts
            if suspect.count > 1:
                pieces[:0] = [suspect.part(at, 1) for at in range(hand.delivered, suspect.count)]
            elif strikes < STRIKES_TO_FAIL:
                pieces.insert(0, replace(suspect, needs_fresh_worker=True, strikes=strikes))
            else:
                self._put_back(pieces)
                return suspect
        self._put_back(pieces)
        return None

    def _idle(self) -> int:
        return sum(not hand.pieces for hand in self.hands.values())

    def _put_back(self, pieces: list[Piece]) -> None:
        for piece in reversed(self._still_assigned(pieces)):
            (self._for_fresh if piece.needs_fresh_worker else self._queue).appendleft(piece)

    def _still_assigned(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [piece for piece in pieces if piece.batch in self._assigned]
