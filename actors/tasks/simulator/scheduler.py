"""The simulated global scheduler: it hears from the nodes, and asks a policy after each message."""

from collections.abc import Callable
from itertools import count

from shoal.actors.coordinator.api import Candidate, Policy, fetch_time_s

from .durations import Durations, EstimatedDurations, TrueDurations
from .errors import quoted
from .event_queue import FIRST, LAST, EventQueue
from .explanation import Explainer
from .paths import Paths
from .placement_view import SimulatedPlacementView
from .scenario import Scenario
from .trace import Trace
from .waiting import Waiting


class SimulatedScheduler:
    def __init__(
        self,
        trace: Trace,
        paths: Paths,
        scenario: Scenario,
        policy: Policy[int],
        events: EventQueue,
        assign: Callable[[int, int], None],
        explainer: Explainer,
    ) -> None:
        self._trace, self._paths, self._scenario = trace, paths, scenario
        self._policy, self._events, self._assign = policy, events, assign
        self._explainer, self._has_root_ended = explainer, False
        kind = TrueDurations if scenario.true_durations else EstimatedDurations
        self._durations: Durations = kind(trace, paths)
        self._view = SimulatedPlacementView(scenario)
        self._pending = Waiting()
        self._kept_on: dict[int, int] = {}
        self._orders = count()
        self._alarms: set[float] = set()
        self._last_alarm_at = 0.0
        self._is_gathering = False

    def submitted(self, task: int, kept_on: int | None) -> None:
        if kept_on is not None:
            self._kept_on[task] = kept_on
        needs = self._trace.tasks[task].phases[0].needs
        if lacking := [key for key in needs if not self._view.exists(key)]:
            self._pending.add(task, lacking)
        else:
            self._runnable(task)
        self._on_message()

    def created(self, key: int, node: int) -> None:
        self._exists(key, node)
        self._on_message()

    def copied(self, key: int, node: int) -> None:
        self._view.hold(key, node)
        self._policy.copied(key)
        self._on_message()

    def ended(self, task: int, node: int) -> None:
        self._view.give_back(task)
        if task == self._trace.root:
            self._has_root_ended = True
        else:
            self._durations.note_end(task)
        for key in self._trace.tasks[task].results:
            self._exists(key, node)
        self._on_message()

    def joined(self, node: int) -> None:
        self._view.add_node(node)
        self._on_message()

    def left(self, node: int) -> None:
        tasks = self._view.remove_node(node)
        if not (node or self._has_root_ended):
            tasks.insert(0, self._trace.root)
        self._kept_on = {task: where for task, where in self._kept_on.items() if where != node}
        for task in tasks:
            self._explainer.note(task, self._events.now_s, f"Node {node} has left without it done.")
            self._runnable(task)
        self._on_message()

    def _exists(self, key: int, node: int) -> None:
        self._view.hold(key, node)
        for task in self._pending.release(key):
            if task == self._explainer.task:
                text = f"Its last input, {quoted(self._trace.objects[key].id)}, is on node {node}."
                self._explainer.note(task, self._events.now_s, text)
            self._runnable(task)

    def _runnable(self, index: int) -> None:
        task, objects = self._trace.tasks[index], self._trace.objects
        duration_s, remaining_s = self._durations.of(index)
        candidate = Candidate(
            id=index,
            order=next(self._orders),
            runnable_at=self._events.now_s,
            inputs=[(key, objects[key].size_bytes) for key in task.phases[0].needs],
            depth=self._paths.depths[index],
            duration_s=duration_s,
            remaining_s=remaining_s,
        )
        if index in self._kept_on:
            self._take_slot(candidate, self._kept_on.pop(index), 0.0)
        else:
            self._policy.add(candidate)
            self._explainer.queued(index, self._events.now_s)
            self._explainer.note(index, self._events.now_s, "It is runnable.")

    def _take_slot(self, task: Candidate, node: int, messages_s: float) -> None:
        # A real cluster expects a slot to be free again after the task's own duration.
        is_exact = self._scenario.true_durations
        before_s = messages_s + fetch_time_s(self._view, task, node) if is_exact else 0.0
        self._view.take(task.id, node, self._events.now_s + before_s + task.duration_s)

    def _on_message(self) -> None:
        if not self._policy.batches_updates:
            self._schedule()
        elif not self._is_gathering:
            self._is_gathering = True
            self._events.after(0, self._gathered, rank=LAST)

    def _gathered(self) -> None:
        self._is_gathering = False
        self._schedule()

    def _schedule(self) -> None:
        # An alarm fires on the nearest tick, which may be just before the time that was asked.
        now, delay_s = max(self._events.now_s, self._last_alarm_at), self._scenario.message_delay_s
        for task, node in self._policy.place(self._view, now):
            why = self._policy.task_reason, self._policy.node_reason
            self._explainer.placed(task, node, self._view, self._events.now_s, why)
            self._take_slot(task, node, 2 * delay_s)
            self._events.after(delay_s, self._assign, task.id, node)
        self._explainer.after_placing(self._view, self._events.now_s)
        when = self._policy.wakes_at()
        if when is not None and when not in self._alarms:
            self._alarms.add(when)
            self._events.after(when - self._events.now_s, self._on_alarm, when, rank=FIRST)

    def _on_alarm(self, when: float) -> None:
        self._alarms.remove(when)
        self._last_alarm_at = max(self._last_alarm_at, when)
        self._on_message()
