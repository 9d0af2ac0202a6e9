"""Whether a node keeps a task that was submitted on it, or passes it on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from .scenario import Scenario

# How many tasks' starts and lengths a node remembers.
HISTORY = 10


class Where(Enum):
    HERE = auto()
    BEING_MADE_HERE = auto()
    ELSEWHERE = auto()
    NOWHERE_YET = auto()


@dataclass(frozen=True, slots=True)
class LocalState:
    """What a node knows about itself when a task is submitted on it."""

    now: float
    scenario: Scenario
    # This node's slots, and the number of nodes that the cluster has now.
    slots: int
    nodes: int
    has_free_slot: bool
    # Queued and running.
    tasks: int
    # Each of the task's inputs, with its bytes.
    inputs: Sequence[tuple[Where, int]] = ()
    recent_starts: Sequence[float] = ()
    recent_lengths_s: Sequence[float] = ()


class LocalDecision(NamedTuple):
    keeps: bool
    reason: str


class LocalPolicy(ABC):
    @abstractmethod
    def decide(self, node: LocalState) -> LocalDecision: ...


class Forward(LocalPolicy):
    def decide(self, node: LocalState) -> LocalDecision:
        return LocalDecision(False, "the local policy keeps no task")


class KeepIfReady(LocalPolicy):
    def decide(self, node: LocalState) -> LocalDecision:
        if not node.has_free_slot:
            return LocalDecision(False, "it had no free slot")
        if all(where is Where.HERE for where, _ in node.inputs):
            return LocalDecision(True, "it had a free slot and every input")
        return LocalDecision(False, "it lacked an input")


class Threshold(KeepIfReady):
    """Keeps what `KeepIfReady` does and, while the load is low, tasks that must queue or fetch."""

    def decide(self, node: LocalState) -> LocalDecision:
        if (decision := super().decide(node)).keeps:
            return decision
        scenario, load = node.scenario, _load(node)
        low = 1.8 * node.slots / node.nodes if scenario.low_load is None else scenario.low_load
        high = 3 * low if scenario.high_load is None else scenario.high_load
        remote = [each for each in node.inputs if each[0] in (Where.ELSEWHERE, Where.NOWHERE_YET)]
        if not remote and load <= min(low, high):
            return LocalDecision(
                True, f"its load of {load:.3g} was within the low limit, {low:.3g}"
            )
        if load >= high:
            return LocalDecision(
                False, f"its load of {load:.3g} reached the high limit, {high:.3g}"
            )
        if not remote:
            return LocalDecision(False, f"its load of {load:.3g} was over the low limit, {low:.3g}")
        if any(where is Where.NOWHERE_YET for where, _ in remote):
            return LocalDecision(False, "an input was still to be made elsewhere")
        fetch_s = scenario.transfer_s(sum(size for _, size in remote))
        is_cheap = fetch_s <= 5 * scenario.message_delay_s
        verdict = "within" if is_cheap else "over"
        return LocalDecision(
            is_cheap, f"its inputs' copies, of {fetch_s:.3g} s, were {verdict} 5 delays"
        )


def _load(node: LocalState) -> float:
    if not node.recent_starts or not any(node.recent_lengths_s):
        return 0.0
    between_starts_s = (node.now - node.recent_starts[0]) / len(node.recent_starts)
    mean_length_s = sum(node.recent_lengths_s) / len(node.recent_lengths_s)
    return node.tasks * between_starts_s / mean_length_s


LOCAL_POLICIES: dict[str, LocalPolicy] = {
    "forward": Forward(),
    "keep-if-ready": KeepIfReady(),
    "threshold": Threshold(),
}
DEFAULT_LOCAL_POLICY = "forward"
