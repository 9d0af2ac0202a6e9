"""A node that computes batches, as the coordinator knows it from its reports."""

from dataclasses import dataclass, field

from shoal.actors.coordinator.liveness import SILENCE_S, ReportingNode
from shoal.actors.coordinator.messages.batches import (
    WARM_MODELS,
    Assignment,
    AssignmentVersion,
    Batch,
    BatchReport,
    Blocker,
)

from .backlog import Backlog


@dataclass(eq=False)
class BatchLease:
    """A batch that has been assigned to a node."""

    batch: Batch
    backlog: Backlog
    # The version of the first assignment that had it.
    version: AssignmentVersion
    # What each input that the node does not compute will be refunded.
    price: float = 0.0
    computed: int = 0
    # When it reached the front of the node's queue. None while it is still queued.
    started_at: float | None = None
    # When it was left out of the node's assignment. None while it is wanted there.
    revoked_at: float | None = None
    # A speculative copy of the same inputs at another node.
    speculative_copy: "BatchLease | None" = None

    @property
    def is_revoked(self) -> bool:
        return self.revoked_at is not None

    def running_s(self, now: float) -> float:
        return 0.0 if self.started_at is None else now - self.started_at

    @property
    def left(self) -> int:
        return 0 if self.is_revoked else self.batch.count - self.computed


@dataclass(eq=False)
class BatchNode(ReportingNode):
    report: BatchReport
    version: AssignmentVersion = field(default_factory=AssignmentVersion)
    is_draining: bool = False
    # Its slots that tasks have.
    reserved_slots: int = 0
    # By their batches' numbers, in the order of their assignment.
    leases: dict[int, BatchLease] = field(default_factory=dict)
    # The models that it was assigned last, the latest last.
    warm: list[str] = field(default_factory=list)
    # By job: how far ahead of the others it is here, in the units of `FairQueue`.
    leads: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.report.node

    @property
    def offered(self) -> int:
        return 0 if self.is_draining else self.report.slots

    @property
    def slots(self) -> int:
        """The number of its slots that are free for batches."""
        free = max(0, self.offered - self.reserved_slots)
        return min(free, self.report.gpu_slots or free)

    @property
    def due(self) -> list[BatchLease]:
        """The leases that it has yet to compute."""
        return [lease for lease in self.leases.values() if lease.left]

    @property
    def assignment(self) -> Assignment:
        kept = (lease.batch for lease in self.leases.values() if not lease.is_revoked)
        return Assignment(self.version, tuple(kept))

    def work_timeout_s(self) -> float | None:
        return SILENCE_S if self.leases else None

    def blocker(self, backlog: Backlog) -> Blocker | None:
        key = backlog.job.id, backlog.attempt
        return next(
            (blocker for blocker in self.report.blockers if (blocker.job, blocker.attempt) == key),
            None,
        )

    def may_take(self, backlog: Backlog) -> bool:
        if not (blocker := self.blocker(backlog)):
            return True
        return blocker.wants_retry and all(
            lease.backlog is not backlog for lease in self.leases.values()
        )

    def add(self, lease: BatchLease) -> None:
        self.leases[lease.batch.number] = lease
        model = lease.backlog.job.spec.model
        self.warm = [*(other for other in self.warm if other != model), model][-WARM_MODELS:]
