"""Fair sharing of slots between graphs, trainings, and the inference jobs together.

Each account adds up the slot-seconds that it holds, divided by its weight, and the lowest goes
next. A task cannot be preempted, so a graph that has had more than its share waits afterwards. An
account that wants nothing saves up nothing: it is kept level with a clock that follows those with
demand.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# What is held now counts as if it were held for this long, or one account would take every slot.
HORIZON_S = 5.0
# A new account starts with at most this much more usage than the account that is owed most.
GRACE_S = 5.0
# How far a graph may get ahead on a slot that it has already: changing hands costs a little.
TENURE_S = 2.0


@dataclass
class SlotDemand:
    """How many slots an account holds, and whether it wants more."""

    weight: float
    priority: int
    slots: int
    wants_more: bool


class SlotFairShare:
    def __init__(self) -> None:
        self._claims: Mapping[str, SlotDemand] = {}
        self._usage: dict[str, float] = {}
        self._clock = self._counted_at = 0.0

    def sync(self, claims: Mapping[str, SlotDemand], now: float) -> None:
        """Charge the previous demands for the time since the last call, and take these new ones.

        The caller keeps them up to date until the next call.
        """
        self._charge(now - self._counted_at)
        self._usage = {id: self._usage.get(id, self._clock) for id in claims}
        self._claims, self._counted_at = claims, now

    def rank(self, id: str) -> tuple[int, float]:
        """Return the key by which accounts take turns. The lowest goes next."""
        return -self._claims[id].priority, self._projected_usage(id, 0)

    def may_take(self, id: str, rival: str, slots: int, has_tenure: bool) -> bool:
        """Whether an account should have these slots, which its rival holds."""
        mine, theirs = self._claims[id], self._claims[rival]
        if mine.priority != theirs.priority:
            return mine.priority > theirs.priority
        lead = self._projected_usage(id, slots / 2) - self._projected_usage(rival, -slots / 2)
        return lead <= (TENURE_S if has_tenure else 0) / max(mine.weight, theirs.weight)

    def _projected_usage(self, id: str, more_slots: float) -> float:
        claim = self._claims[id]
        return self._usage[id] + HORIZON_S * (claim.slots + more_slots) / claim.weight

    def _charge(self, seconds: float) -> None:
        active = {
            id: claim for id, claim in self._claims.items() if claim.slots or claim.wants_more
        }
        for id, claim in active.items():
            self._usage[id] += seconds * claim.slots / claim.weight
        if active:
            held = sum(claim.slots for claim in active.values())
            self._clock += seconds * held / sum(claim.weight for claim in active.values())
        top = max((claim.priority for claim in active.values() if claim.wants_more), default=None)
        owed = {id for id, claim in active.items() if claim.wants_more and claim.priority == top}
        if owed:
            lowest = min(self._usage[id] for id in owed)
            self._clock = min(max(self._clock, lowest), lowest + GRACE_S)
        else:
            self._clock = max([self._clock, *self._usage.values()])
        for id in self._claims.keys() - owed:
            self._usage[id] = max(self._usage[id], self._clock)
