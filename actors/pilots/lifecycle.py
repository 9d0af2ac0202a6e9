"""The actor on a pilot's node that sends heartbeats to the leader, and decides when to drain and
exit.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from shoal.actors.coordinator.messages.batches import MANAGER
from shoal.actors.election.api.leader_client import LeaderClient
from shoal.actors.membership.messages import MEMBERSHIP, SetIntent
from shoal.actors.monitoring.messages import emit_event
from shoal.actors.tasks.messages import TASK_MANAGER
from shoal.bus import Actor, Context, Endpoints, Refused

from .messages import (
    PILOT_AUTOSCALER,
    DesiredState,
    PilotHeartbeat,
    ReadUsage,
    Usage,
    WalltimeNotice,
)
from .scaling import margin_s

REPORT_S = 1.0
TICK_S = 0.2
# How long a new node tries to reach the cluster; less if it was given only loopback addresses.
JOIN_S, LOOPBACK_JOIN_S = 60.0, 10.0
# How long a node may drain after SIGTERM. Slurm by default kills it after 30 s.
GRACE_S = 20.0
# A draining node stays this long, for work assigned just before the leader heard of the drain.
DRAIN_DELAY_S = 1.0


@dataclass
class LifecycleConfig:
    tag: str
    slots: int
    walltime_s: float
    # How much of that had passed when the node started.
    age_s: float
    lost_timeout_s: float
    is_loopback: bool
    # It may block. Once it is false, the allocation has been cancelled.
    has_key: Callable[[], bool]
    on_exit: Callable[[str, bool], None]  # with why, and whether that is a failure
    is_terminating: bool = False


class PilotLifecycle(Actor):
    def __init__(
        self, ctx: Context, seeds: Mapping[str, Endpoints], config: LifecycleConfig
    ) -> None:
        super().__init__(ctx)
        self._leader_client, self._config, self._began = LeaderClient(ctx, seeds), config, ctx.now()
        self._ends_at = ctx.now() + config.walltime_s - config.age_s
        self._margin_s = margin_s(config.walltime_s)
        self._usage = Usage()
        self._last_reply_at: float | None = None
        self._desired_state: DesiredState = "stay"
        # Why it drains, and since when.
        self._drain_reason, self._draining_at = "", 0.0

    async def start(self) -> None:
        self.ctx.start_task(self._run_until_exit())

    async def _run_until_exit(self) -> None:
        reporting = self.ctx.start_task(self._keep_reporting())
        outcome = await self._check()
        while outcome is None:
            await self.ctx.sleep(TICK_S)
            outcome = await self._check()
        reason, is_failure = outcome
        reporting.cancel()
        await self._report(reason)
        self._config.on_exit(reason, is_failure)

    async def _keep_reporting(self) -> None:
        while True:
            await self._report("")
            await self.ctx.sleep(REPORT_S if self._last_reply_at else 0)

    async def _report(self, exit_reason: str) -> None:
        config, now = self._config, self.ctx.now()
        report = PilotHeartbeat(
            tag=config.tag,
            node=self.ctx.address.peer,
            slots=config.slots,
            usage=self._usage,
            age_s=config.age_s + now - self._began,
            uptime_s=now - self._began,
            left_s=self._ends_at - now,
            is_draining=bool(self._drain_reason),
            exit_reason=exit_reason,
        )
        # If the key has been withdrawn, the node's lease is refused too, and that stops it.
        with suppress(Refused):
            command = await self._leader_client.ask_leader(PILOT_AUTOSCALER, report, 2 * REPORT_S)
            self._desired_state, self._last_reply_at = command.desired_state, self.ctx.now()

    async def _check(self) -> tuple[str, bool] | None:
        """Drain if that is due.

        If the node should exit now, return why, and whether that is a failure.
        """
        ctx, config = self.ctx, self._config
        usages = [await ctx.ask(ctx.local(actor), ReadUsage()) for actor in (MANAGER, TASK_MANAGER)]
        self._usage = Usage(
            busy=min(config.slots, sum(usage.busy for usage in usages)),
            is_holding=any(usage.is_holding for usage in usages),
            idle_s=min(
                (usage.idle_s for usage in usages if usage.idle_s is not None), default=None
            ),
            dispatch=usages[1].dispatch,
        )
        if self._desired_state == "quit" or not await ctx.offload(config.has_key):
            return "it was cancelled", False
        await self._drain_if_due()
        now = ctx.now()
        left_s = self._ends_at - self._margin_s / 3 - now
        ctx.tell(
            ctx.local(TASK_MANAGER),
            WalltimeNotice(
                left_s, config.walltime_s, bool(self._drain_reason), config.is_terminating
            ),
        )
        is_done = (
            self._drain_reason
            and not self._usage.is_holding
            and now > self._draining_at + DRAIN_DELAY_S
        )
        if is_done or left_s <= 0:
            return self._drain_reason, False
        return self._exit_if_disconnected(now)

    async def _drain_if_due(self) -> None:
        now, reason = self.ctx.now(), "it was given back" if self._desired_state == "drain" else ""
        if self._config.is_terminating:
            reason = "it got SIGTERM"
            self._ends_at = min(self._ends_at, now + GRACE_S + self._margin_s / 3)
        elif now >= self._ends_at - self._margin_s:
            reason = "its wall time was up"
        if reason and not self._drain_reason:
            self._drain_reason, self._draining_at = reason, now
            emit_event(self.ctx, f"draining, since {reason}")
            await self.ctx.ask(self.ctx.local(MEMBERSHIP), SetIntent("draining"))

    def _exit_if_disconnected(self, now: float) -> tuple[str, bool] | None:
        config = self._config
        if self._last_reply_at is not None:
            if now < self._last_reply_at + config.lost_timeout_s:
                return None
            return f"it has had no leader for {config.lost_timeout_s:g} s", True
        is_shut_out = config.is_loopback and not self._leader_client.answers
        timeout_s = min(LOOPBACK_JOIN_S if is_shut_out else JOIN_S, config.lost_timeout_s)
        if now < self._began + timeout_s:
            return None
        if is_shut_out:
            return (
                "the cluster listens only on loopback, which this machine cannot reach; "
                "give its nodes addresses on the network, as `shoal init HOST` does"
            ), True
        return (
            f"cannot reach the cluster: {' '.join(self._leader_client.diagnosis().split())}",
            True,
        )
