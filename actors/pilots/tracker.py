"""Collects a leader's reports about allocations, and derives each pilot's next state."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from .messages import (
    MAX_TRIES,
    Allocation,
    AllocationStatus,
    DesiredState,
    Pilot,
    PilotHeartbeat,
    PilotSpec,
    PilotStatus,
    RunningStats,
)
from .scaling import NodeCapacity, capacities_of, margin_s

# The wait before a retry after the first failure. Each further wait is four times as long.
BACKOFF_S = 4.0
# A node that has not reported for this long is not at work.
QUIET_S = 5.0
# A submit agent that has not reported for this long is taken to be down.
AGENT_SILENCE_S = 30.0
# The time that a running allocation has to run its set-up lines, start a node and join.
JOIN_S = 600.0
# An allocation's key outlives its wall time by this much, since leaders' clocks may differ.
KEY_GRACE_S = 120.0
ENDED_KEPT = 10
USELESS = "it found no work that it could do"

_URGENCY: dict[DesiredState, int] = {"stay": 0, "drain": 1, "quit": 2}


@dataclass
class Observation:
    """What the leader has been told about one allocation."""

    # Each node's latest report, and when it came.
    reports: dict[str, tuple[PilotHeartbeat, float]] = field(default_factory=dict)
    status: AllocationStatus | None = None
    # When it was first known to this leader; first seen running; and last seen by its back end.
    known_at: float | None = None
    running_at: float | None = None
    status_at: float | None = None

    def is_late_to_join(self, now: float) -> bool:
        return self.running_at is not None and now > self.running_at + JOIN_S

    def active(self, now: float) -> list[PilotHeartbeat]:
        return [
            report
            for report, moment in self.reports.values()
            if now < moment + QUIET_S and not report.exit_reason
        ]

    def quiet_s(self, now: float) -> float:
        if self.known_at is None:
            return 0.0
        return now - max([self.known_at, *(moment for _, moment in self.reports.values())])

    @property
    def has_worked(self) -> bool:
        return any(report.usage.idle_s is not None for report, _ in self.reports.values())

    @property
    def dispatch(self) -> RunningStats:
        return sum((report.usage.dispatch for report, _ in self.reports.values()), RunningStats())


class AllocationTracker:
    def __init__(self, now: float) -> None:
        self._observations: defaultdict[str, Observation] = defaultdict(Observation)
        # By pilot: when it may try again.
        self._retry_at: dict[str, float] = {}
        # When work last waited for a slot; and when none last did.
        self._demand_at = self._no_demand_at = self._began = now

    def on_heartbeat(self, report: PilotHeartbeat, now: float) -> None:
        self._observations[report.tag].reports[report.node] = report, now

    def on_status(self, status: AllocationStatus, now: float) -> None:
        observation = self._observations[status.tag]
        observation.status = status
        if not status.problem:
            observation.status_at = now
        if status.phase == "running" and observation.running_at is None:
            observation.running_at = now

    def note_demand(self, is_waiting: bool, now: float) -> None:
        if is_waiting:
            self._demand_at = now
        else:
            self._no_demand_at = now

    def keep_only(self, tags: Collection[str]) -> None:
        for tag in self._observations.keys() - tags:
            del self._observations[tag]

    def may_ask(self, pilot: Pilot, now: float) -> bool:
        return pilot.desired_state == "stay" and not (
            pilot.is_paused or self.retries_in_s(pilot, now)
        )

    def retries_in_s(self, pilot: Pilot, now: float) -> float:
        if not pilot.failures or pilot.is_paused:
            return 0.0
        return max(0.0, self._retry_at.get(pilot.id, self._began + BACKOFF_S) - now)

    def is_missed(self, allocation: Allocation, now: float) -> bool:
        return allocation.phase == "running" and not self._observations[allocation.tag].active(now)

    def needs_agent(self, allocation: Allocation, now: float) -> bool:
        """Whether to wake the allocation's agent, which sleeps while it has no open submissions."""
        status_at = self._observations[allocation.tag].status_at
        is_status_stale = status_at is None or now > status_at + QUIET_S
        return (
            is_status_stale or allocation.phase == "requested" or allocation.desired_state == "quit"
        )

    def capacities(self, pilot: Pilot, now: float) -> Iterator[NodeCapacity]:
        for allocation in (
            allocation for allocation in pilot.live if allocation.desired_state == "stay"
        ):
            reports = [report for report, _ in self._observations[allocation.tag].reports.values()]
            yield from capacities_of(pilot)[len(reports) :]
            for report in self._observations[allocation.tag].active(now):
                if not report.is_draining:
                    yield NodeCapacity(
                        report.slots, report.left_s - margin_s(pilot.spec.walltime_s) / 2
                    )

    def status(self, pilot: Pilot, now: float) -> PilotStatus:
        observation = {
            allocation.tag: self._observations[allocation.tag] for allocation in pilot.live
        }
        statuses = [new.status for new in observation.values() if new.status]
        silent = (
            allocation.via for allocation in pilot.live if self._is_status_stale(allocation, now)
        )
        problems = [
            *(status.problem for status in statuses),
            *(f"{n} does not answer" for n in silent),
        ]
        return PilotStatus(
            pilot=pilot,
            reports=tuple(report for new in observation.values() for report in new.active(now)),
            dispatch=sum((new.dispatch for new in observation.values()), pilot.dispatch),
            details={status.tag: status.detail[:200] for status in statuses if status.detail},
            problem=next(filter(None, problems), ""),
            retries_in_s=self.retries_in_s(pilot, now),
        )

    def revised(self, pilot: Pilot, now: float, wall_time: float) -> Pilot:
        """Return the pilot with its allocations brought up to date with the reports so far."""
        for old in pilot.live:
            observation = self._observations[old.tag]
            if observation.known_at is None:
                observation.known_at = now
            new = _as_reported(old, observation, wall_time - now)
            if new.has_joined and not old.has_joined:
                pilot = _joined(pilot, new, observation)
            if observation.has_worked and not new.has_worked:
                new, pilot = replace(new, has_worked=True), without_failures(pilot)
            desired_state, why = self._desired_state(pilot, new, now)
            if _URGENCY[desired_state] > _URGENCY[new.desired_state]:
                new = replace(new, desired_state=desired_state, outcome=new.outcome or why)
            if ending := self._ending(pilot, new, now):
                pilot = self._ended(pilot, new, *ending, now)
                new = replace(new, phase="ended", outcome=ending[0])
            pilot = replace(
                pilot,
                allocations=tuple(
                    new if allocation is old else allocation for allocation in pilot.allocations
                ),
            )
        forgotten = [allocation for allocation in pilot.allocations if allocation.phase == "ended"][
            :-ENDED_KEPT
        ]
        return replace(
            pilot,
            allocations=tuple(
                allocation for allocation in pilot.allocations if allocation not in forgotten
            ),
        )

    def _desired_state(
        self, pilot: Pilot, allocation: Allocation, now: float
    ) -> tuple[DesiredState, str]:
        spec, observation = pilot.spec, self._observations[allocation.tag]
        reports = observation.active(now)
        if pilot.desired_state != "stay":
            return pilot.desired_state if allocation.has_joined else "quit", "its pilot was removed"
        if allocation.has_joined and observation.quiet_s(now) > spec.lost_timeout_s:
            return "quit", "its nodes stopped reporting"
        if not allocation.has_joined and observation.is_late_to_join(now):
            return "quit", f"it ran for {JOIN_S / 60:.0f} minutes without joining"
        if not spec.follows_backlog:
            return "stay", ""
        if not allocation.has_joined and now > self._demand_at + max(spec.idle_timeout_s, QUIET_S):
            return "quit", "the backlog was gone before it started"
        if reports and min(map(_idle_s, reports)) > spec.idle_timeout_s:
            was_wanted = now > self._no_demand_at + spec.idle_timeout_s
            return "drain", USELESS if was_wanted and not allocation.has_worked else "it was idle"
        return "stay", ""

    def _ending(self, pilot: Pilot, allocation: Allocation, now: float) -> tuple[str, bool] | None:
        """If the allocation has ended, return how, and whether that was a failure."""
        observation = self._observations[allocation.tag]
        status = observation.status
        if status and status.phase == "ended":
            exit_reason = next(
                (
                    report.exit_reason
                    for report, _ in observation.reports.values()
                    if report.exit_reason
                ),
                "",
            )
            is_late = not allocation.has_joined and observation.is_late_to_join(now)
            is_ours = status.was_cancelled and not is_late
            # An unexpected exit is a failure, or a task that kills its node would use up
            # allocations.
            was_expected = exit_reason or allocation.desired_state != "stay"
            has_died = bool(observation.reports) and not (was_expected or allocation.has_worked)
            is_failure = not is_ours and (has_died or not allocation.has_joined)
            is_failure |= allocation.outcome == USELESS
            return allocation.outcome or exit_reason or status.detail or "it ended", is_failure
        # Without a status it is given up once its nodes have exited, or would exit on starting.
        is_gone = allocation.has_joined and observation.quiet_s(now) > pilot.spec.lost_timeout_s
        is_gone |= bool(observation.reports) and all(
            report.exit_reason for report, _ in observation.reports.values()
        )
        is_void = allocation.phase == "requested" or (
            allocation.desired_state == "quit" and not allocation.has_joined
        )
        # An agent that reports will cancel it once its scheduler is back. An ssh host or a Ray
        # cluster may never come back.
        is_void &= not status or pilot.spec.ends_by_itself
        if self._is_status_stale(allocation, now) and (is_gone or is_void):
            return f"{allocation.via} could not say how it ended", False
        return None

    def _is_status_stale(self, allocation: Allocation, now: float) -> bool:
        observation = self._observations[allocation.tag]
        if observation.known_at is None:
            return False
        heard_at = max(observation.known_at, observation.status_at or observation.known_at)
        return now > heard_at + AGENT_SILENCE_S

    def _ended(
        self, pilot: Pilot, allocation: Allocation, outcome: str, is_failure: bool, now: float
    ) -> Pilot:
        pilot = replace(
            pilot, dispatch=pilot.dispatch + self._observations[allocation.tag].dispatch
        )
        if not is_failure:
            return pilot
        # Allocations that were asked for together fail together, and are one try.
        failures = pilot.failures if self.retries_in_s(pilot, now) else pilot.failures + 1
        self._retry_at[pilot.id] = now + BACKOFF_S * 4 ** (min(failures, 3) - 1)
        bad_hosts = tuple(filter(None, dict.fromkeys([*pilot.bad_hosts, allocation.host])))
        if len(bad_hosts) < len(pilot.spec.hosts):
            failures = min(failures, MAX_TRIES - 1)
        pilot = replace(pilot, bad_hosts=bad_hosts, failed_after_joining=allocation.has_joined)
        return replace(pilot, failures=failures, error=outcome)


def has_valid_key(allocation: Allocation, spec: PilotSpec, wall_time: float) -> bool:
    """Whether the allocation's key is still accepted.

    It expires with the wall time too, since the back end may never report the end.
    """
    if allocation.phase == "ended":
        return False
    if allocation.has_joined:
        return wall_time < allocation.started_at + spec.walltime_s + KEY_GRACE_S
    # On an ssh host there is no queue, so its wall time began when it was submitted.
    is_on_host = allocation.host and allocation.phase != "requested"
    if is_on_host and wall_time >= allocation.submitted_at + spec.walltime_s + KEY_GRACE_S:
        return False
    return allocation.desired_state != "quit"


def without_failures(pilot: Pilot) -> Pilot:
    return replace(pilot, failures=0, error="", failed_after_joining=False)


def _as_reported(
    allocation: Allocation, observation: Observation, wall_offset_s: float
) -> Allocation:
    seen = observation.status
    if seen and seen.phase != "requested":
        has_queued = seen.phase == "queued" and allocation.phase == "requested"
        is_later = has_queued or seen.phase == "running"
        allocation = replace(
            allocation,
            phase=seen.phase if is_later else allocation.phase,
            native_id=seen.native_id,
            submitted_at=seen.submitted_at or allocation.submitted_at,
        )
    if observation.reports and not allocation.has_joined:
        report, moment = next(iter(observation.reports.values()))
        started_at = wall_offset_s + moment - report.age_s
        allocation = replace(allocation, phase="running", has_joined=True, started_at=started_at)
    return allocation


def _joined(pilot: Pilot, allocation: Allocation, observation: Observation) -> Pilot:
    waited = RunningStats.of(max(0.0, allocation.started_at - allocation.submitted_at))
    cores = next(iter(observation.reports.values()))[0].slots
    pilot = replace(pilot, cores_seen=cores, queue_wait=pilot.queue_wait + waited)
    pilot = replace(
        pilot,
        bad_hosts=tuple(bad_host for bad_host in pilot.bad_hosts if bad_host != allocation.host),
    )
    return pilot if pilot.failed_after_joining else without_failures(pilot)


def _idle_s(report: PilotHeartbeat) -> float:
    usage = report.usage
    if usage.is_holding:
        return 0.0
    return report.uptime_s if usage.idle_s is None else usage.idle_s
