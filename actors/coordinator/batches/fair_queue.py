"""Start-time fair queueing among jobs: which goes next, and with how many inputs.

Each job has a tag: the work that it has been assigned, divided by its weight. Work is counted in
inputs, which evens out rates, or in the workers' seconds. Among the jobs of the highest priority,
the lowest tag goes next. This needs no number of workers to divide, and holds for one as for a
thousand.
"""

from collections.abc import Sequence

from shoal.actors.coordinator.messages.batches import WARM_MODELS

from .backlog import Backlog
from .nodes import BatchNode

# A node commits many rows at once. With more slots than this, the commits even out, and a node may
# keep to one job. With fewer, the rates would be uneven unless each commit has rows of every job.
FEW_SLOTS = 8

# The following are in seconds of the whole cluster's progress.
# A turn. Two jobs' rows drift apart by a few of these, or by one on a lone slot.
TURN_S = 0.15
# How far ahead a job may get because a node has its model loaded already.
STICKINESS_S = 0.07
# A job that could not use its share is owed no more than this.
CREDIT_S = 3.0
# With more models than a worker keeps, each switch is a load; so a worker stays for this long.
CROWDED_TURN_S = 3.0


class FairQueue:
    def __init__(self) -> None:
        self._by_time = False
        self._tags: dict[str, float] = {}
        # The virtual time: the tag of the jobs that use their whole share.
        self._clock = 0.0

    def count_by_time(self, by_time: bool) -> None:
        if by_time != self._by_time:
            self._by_time, self._tags, self._clock = by_time, {}, 0.0

    def price(self, backlog: Backlog, node: str | None) -> float:
        """Return how much one input raises a job's tag."""
        return (backlog.cost.on(node) if self._by_time else 1) / backlog.job.weight

    def choose(
        self, ready: Sequence[Backlog], slots: int, node: BatchNode
    ) -> tuple[Backlog, float | None]:
        """Choose the job for a node's next batch.

        Also returns the inputs in one turn, if jobs compete.
        """
        top = max(backlog.job.priority for backlog in ready)
        rivals = [backlog for backlog in ready if backlog.job.priority == top]
        # How fast the tags rise.
        speed = slots / sum(rival.cost.on() / self.price(rival, None) for rival in rivals)
        for rival in rivals:
            self._tags[rival.job.id] = max(self._tag(rival), self._clock - CREDIT_S * speed)
        # Among equal tags, choose the newest job, which is waiting for its first rows.
        chosen = min(reversed(rivals), key=self._tag)
        self._clock = max(self._clock, self._tag(chosen))
        if len(rivals) == 1:
            node.leads.clear()
            return chosen, None
        turn = TURN_S * max(1, 2 / slots) * speed
        if len({rival.job.spec.model for rival in rivals}) > WARM_MODELS:
            lead = CROWDED_TURN_S * len(rivals) / slots * speed
            chosen = self._warmest(rivals, max(lead, STICKINESS_S * speed), node) or chosen
            turn = max(turn, lead / 4)
        elif slots > FEW_SLOTS:
            chosen = self._warmest(rivals, STICKINESS_S * speed, node) or chosen
        else:
            step = max(turn, *(self.price(rival, node.name) for rival in rivals))
            chosen = self._furthest_behind(rivals, (slots + 1) * step, node)
        return chosen, turn / self.price(chosen, None)

    def charge(self, backlog: Backlog, amount: float, node: BatchNode) -> None:
        """Raise a job's tag by `amount`, or lower it if that is negative."""
        tag = self._tags[backlog.job.id] = self._tag(backlog) + amount
        self._clock = min(self._clock, tag) if amount < 0 else self._clock
        if backlog.job.id in node.leads:
            node.leads[backlog.job.id] += amount

    def forget(self, job: str) -> None:
        self._tags.pop(job, None)

    def _tag(self, backlog: Backlog) -> float:
        return self._tags.get(backlog.job.id, self._clock)

    def _near(self, rivals: Sequence[Backlog], lead: float) -> list[Backlog]:
        lowest = min(map(self._tag, rivals))
        return [rival for rival in reversed(rivals) if self._tag(rival) <= lowest + lead]

    def _warmest(self, rivals: Sequence[Backlog], lead: float, node: BatchNode) -> Backlog | None:
        """Choose a job whose model is loaded, if its tag is within `lead` of the lowest."""
        if min(reversed(rivals), key=self._tag).cost.is_known:
            near = self._near(rivals, lead)
            for model in reversed(node.warm):
                if same := [rival for rival in near if rival.job.spec.model == model]:
                    return min(same, key=self._tag)
        return None

    def _furthest_behind(self, rivals: Sequence[Backlog], lead: float, node: BatchNode) -> Backlog:
        """Choose the job that has had the least on this node, among those within `lead` of the
        lowest tag.
        """
        ids = [rival.job.id for rival in rivals]
        least = min((node.leads[id] for id in ids if id in node.leads), default=0)
        node.leads = {id: min(lead, node.leads.get(id, least) - least) for id in ids}
        return min(self._near(rivals, lead), key=lambda rival: node.leads[rival.job.id])
