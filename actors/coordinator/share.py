"""Which job goes next, and with how many inputs. Pure.

Each job has a tag: what it has been dealt, over its weight. That is counted in inputs, which
evens out rates, or in the workers' seconds. Of the highest priority, the lowest tag goes next. So
it needs no number of workers to divide, and holds for one worker as for a thousand.
"""

from collections.abc import Sequence

from .backlog import Backlog
from .messages import WARM_MODELS

# The following are in seconds of the whole cluster's progress.
# A turn. Two jobs' rows drift apart by a few of these, or by one on a lone slot.
TURN_S = 0.15
# How far ahead a job may get because a node is at it already.
STICKINESS_S = 0.07
# A job that could not use its share is owed no more than this.
CREDIT_S = 3.0
# With more models than a worker keeps, each switch is a load; so a worker stays for this long.
CROWDED_TURN_S = 3.0


class FairShare:
    def __init__(self) -> None:
        self._by_time = False
        self._tags: dict[str, float] = {}
        # Where the jobs that keep up have got to.
        self._clock = 0.0

    def count_by_time(self, by_time: bool) -> None:
        if by_time != self._by_time:
            self._by_time, self._tags, self._clock = by_time, {}, 0.0

    def price(self, backlog: Backlog, node: str | None) -> float:
        """Of one input."""
        return (backlog.cost.on(node) if self._by_time else 1) / backlog.job.weight

    def choose(
        self, ready: Sequence[Backlog], slots: int, warm: Sequence[str]
    ) -> tuple[Backlog, float | None]:
        """`warm` are a node's models, the latest last. Also gives the inputs for a turn."""
        top = max(backlog.job.priority for backlog in ready)
        rivals = [backlog for backlog in ready if backlog.job.priority == top]
        # How fast the tags rise.
        speed = slots / sum(rival.cost.on() / self.price(rival, None) for rival in rivals)
        for rival in rivals:
            self._tags[rival.job.id] = max(self._tag(rival), self._clock - CREDIT_S * speed)
        # Of equals the newest, which has waited for its first rows.
        chosen = min(reversed(rivals), key=self._tag)
        self._clock = max(self._clock, lowest := self._tag(chosen))
        if len(rivals) == 1:
            return chosen, None
        is_crowded = len({rival.job.spec.model for rival in rivals}) > WARM_MODELS
        lead_s = CROWDED_TURN_S * len(rivals) / slots if is_crowded else 0
        near = [r for r in rivals if self._tag(r) <= lowest + max(lead_s, STICKINESS_S) * speed]
        for model in reversed(warm if chosen.cost.is_known else ()):
            if same := [rival for rival in near if rival.job.spec.model == model]:
                chosen = min(same, key=self._tag)
                break
        return chosen, max(lead_s / 4, TURN_S * max(1, 2 / slots)) * speed / self.price(
            chosen, None
        )

    def charge(self, backlog: Backlog, amount: float) -> None:
        """Or, with a negative amount, refund."""
        tag = self._tags[backlog.job.id] = self._tag(backlog) + amount
        self._clock = min(self._clock, tag) if amount < 0 else self._clock

    def forget(self, job: str) -> None:
        self._tags.pop(job, None)

    def _tag(self, backlog: Backlog) -> float:
        return self._tags.get(backlog.job.id, self._clock)
