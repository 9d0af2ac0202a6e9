"""A node that takes work, as the coordinator knows it from its reports. Pure."""

import math
from dataclasses import dataclass, field

from .backlog import Backlog
from .messages import WARM_MODELS, Assignment, Batch, NodeReport, Obstacle, Stamp


@dataclass(eq=False)
class Lease:
    """A batch at a node."""

    batch: Batch
    backlog: Backlog
    # Of the first assignment that had it.
    stamp: Stamp
    # What each input that the node does not compute will be refunded.
    price: float = 0.0
    computed: int = 0
    # When it had a slot to itself; and when it was called back.
    started_at: float = math.inf
    recalled_at: float = math.inf
    # The same inputs at another node.
    twin: "Lease | None" = None

    @property
    def is_recalled(self) -> bool:
        return self.recalled_at < math.inf

    @property
    def left(self) -> int:
        return 0 if self.is_recalled else self.batch.count - self.computed


@dataclass(eq=False)
class Station:
    report: NodeReport
    heard_at: float
    stamp: Stamp = field(default_factory=Stamp)
    is_draining: bool = False
    # Its slots that tasks have.
    lent: int = 0
    # By their batches' numbers, in the order of dealing.
    leases: dict[int, Lease] = field(default_factory=dict)
    # The models that it was dealt last, the latest last.
    warm: list[str] = field(default_factory=list)
    # By job: how far ahead of the others it is here, in the units of `FairShare`.
    leads: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.report.node

    @property
    def offered(self) -> int:
        return 0 if self.is_draining else self.report.slots

    @property
    def slots(self) -> int:
        """For batches."""
        return max(0, self.offered - self.lent)

    @property
    def due(self) -> list[Lease]:
        """Those that it has yet to compute."""
        return [lease for lease in self.leases.values() if lease.left]

    @property
    def assignment(self) -> Assignment:
        kept = (lease.batch for lease in self.leases.values() if not lease.is_recalled)
        return Assignment(self.stamp, tuple(kept))

    def obstacle(self, backlog: Backlog) -> Obstacle | None:
        key = backlog.job.id, backlog.attempt
        return next((it for it in self.report.obstacles if (it.job, it.attempt) == key), None)

    def may_take(self, backlog: Backlog) -> bool:
        if not (obstacle := self.obstacle(backlog)):
            return True
        return obstacle.wants_trial and all(
            it.backlog is not backlog for it in self.leases.values()
        )

    def add(self, lease: Lease) -> None:
        self.leases[lease.batch.number] = lease
        model = lease.backlog.job.spec.model
        self.warm = [*(other for other in self.warm if other != model), model][-WARM_MODELS:]
