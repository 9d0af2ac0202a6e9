"""Records why one task of a replay went where it did."""

from dataclasses import dataclass, field
from heapq import nsmallest

from shoal.actors.coordinator.api import Candidate

from .placement_view import SimulatedPlacementView

SHOWN_NODES = 8


@dataclass(frozen=True, slots=True)
class NodeChoice:
    """One node, as the scheduler saw it when it placed the task."""

    node: int
    free_slots: int
    lacking_inputs: int
    lacking_bytes: int
    is_chosen: bool


@dataclass(slots=True)
class Explanation:
    task: str
    # Each with its time.
    events: list[tuple[float, str]] = field(default_factory=list)
    # The chosen node, and those that lacked the fewest bytes. Empty if its node kept the task.
    nodes: list[NodeChoice] = field(default_factory=list)


def node_choices(view: SimulatedPlacementView, task: Candidate, chosen: int) -> list[NodeChoice]:
    choices = []
    for node in view.nodes():
        lacking = [size for key, size in task.inputs if node not in view.holders(key)]
        choices.append(
            NodeChoice(node, view.free(node), len(lacking), sum(lacking), node == chosen)
        )
    return nsmallest(
        SHOWN_NODES,
        choices,
        key=lambda one: (not one.is_chosen, one.lacking_bytes, -one.free_slots),
    )


class Explainer:
    """Receives the events of every task, and records those of the task to be explained."""

    def __init__(self, task: int | None, name: str) -> None:
        self.task, self.explanation = task, Explanation(name)
        self._runnable_at = self._idle_s = 0.0
        self._is_queued, self._overtaken = False, 0
        self._free_since: float | None = None

    def note(self, task: int, now: float, text: str) -> None:
        if task == self.task:
            self.explanation.events.append((now, text))

    def queued(self, task: int, now: float) -> None:
        if task == self.task:
            self._is_queued, self._runnable_at, self._overtaken, self._idle_s = True, now, 0, 0.0

    def after_placing(self, view: SimulatedPlacementView, now: float) -> None:
        """Add up the time for which the task was left waiting though a slot was free."""
        if self._is_queued:
            self._count_idle_time(now)
            self._free_since = now if any(True for _ in view.free_nodes()) else None

    def placed(
        self,
        task: Candidate,
        node: int,
        view: SimulatedPlacementView,
        now: float,
        why: tuple[str, str],
    ) -> None:
        if task.id != self.task:
            self._overtaken += self._is_queued
            return
        self._count_idle_time(now)
        self._is_queued, self.explanation.nodes = False, node_choices(view, task, node)
        if waited_s := now - self._runnable_at:
            text = f"It had waited {waited_s:,.3f} s, while {self._overtaken:,} others were placed."
            if self._idle_s:
                text += (
                    f" For {self._idle_s:,.3f} s a slot was free, but it waited for a better node."
                )
            self.note(task.id, now, text)
        self.note(task.id, now, f"The policy chose it, since {why[0]}.")
        self.note(task.id, now, f"The policy chose node {node}, since {why[1]}.")

    def _count_idle_time(self, now: float) -> None:
        if self._free_since is not None:
            self._idle_s += now - self._free_since
        self._free_since = None
