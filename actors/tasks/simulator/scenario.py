"""The cluster that is simulated."""

import math
from dataclasses import dataclass

# The upper limit of any time or duration that a user gives.
MAX_SECONDS = 1e9


@dataclass(frozen=True, slots=True)
class NodePlan:
    slots: int
    joins_at: float = 0.0
    leaves_at: float = math.inf


@dataclass(frozen=True, slots=True)
class Scenario:
    nodes: tuple[NodePlan, ...]
    seconds_per_byte: float
    message_delay_s: float
    # The threshold policy's limits on a node's load. By default they follow from the cluster.
    low_load: float | None = None
    high_load: float | None = None
    # Whether policies are told the trace's durations, instead of the estimates of a real cluster.
    true_durations: bool = False

    def transfer_s(self, size_bytes: int) -> float:
        return self.message_delay_s + size_bytes * self.seconds_per_byte

    def slot_seconds(self, until: float) -> float:
        """The time of all slots together, from the start."""
        return sum(n.slots * max(0, min(n.leaves_at, until) - n.joins_at) for n in self.nodes)

    def time_for(self, work_s: float) -> float:
        """When the slots would have done this much work, if none was ever idle."""
        changes = [(node.joins_at, node.slots) for node in self.nodes]
        changes += ((node.leaves_at, -node.slots) for node in self.nodes)
        now, slots = 0.0, 0
        for moment, change in sorted(changes):
            if slots and slots * (moment - now) >= work_s:
                return now + work_s / slots
            work_s, now, slots = work_s - slots * (moment - now), moment, slots + change
        return now
