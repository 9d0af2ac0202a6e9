"""The coordinator's dealings with the nodes, for one reign: it publishes what each should do.

Published messages get lost. So each carries a node's whole assignment, and it is published again
when the node subscribes, and at intervals until the node has acknowledged it.
"""

import asyncio
from contextlib import suppress

from ...bus import Context, Unavailable
from ..oversight.messages import note
from ..replica import Replica
from ..settings.messages import SETTINGS, SHARE, ReadSettings
from .dispatch import Dispatch
from .entries import JobStopped
from .messages import MANAGER, NodeReport, Orders, Stamp, assignment_topic
from .muster import Muster
from .stations import Station
from .table import JobTable

TICK_S = 0.25
# For the nodes to say what they hold; longer only delays the work, if one of them is dead.
MUSTER_S = 0.6
SETTINGS_S = 1.0


class Foreman:
    def __init__(self, ctx: Context, replica: Replica[JobTable]) -> None:
        self._ctx, self._replica = ctx, replica
        stamp = Stamp(ctx.epoch.current, replica.reign)
        self.dispatch = Dispatch(replica.state, stamp, ctx.random.getrandbits(48))
        self.nodes = Muster(ctx, MANAGER, self.dispatch.stations.__contains__)
        self._has_work, self._mustering = asyncio.Event(), asyncio.Lock()

    def follow_jobs(self) -> None:
        for backlog, batches in self.dispatch.follow_jobs(self._ctx.now()):
            note(self._ctx, f"batches preempted for {backlog.job.name}: {batches}")
        if self.dispatch.backlogs:
            self._has_work.set()
        self.publish_changes()

    def hear(self, report: NodeReport) -> Orders:
        dispatch = self.dispatch
        known = dispatch.stations.get(report.node)
        has_missed = not known or report.stamp < known.stamp
        station = dispatch.hear(report, self._ctx.now())
        self.publish_changes()
        self.nodes.note_answer()
        jobs = self._replica.state.jobs
        over = (
            (it.job, it.attempt)
            for it in report.obstacles
            if it.job not in jobs or jobs[it.job].has_ended or jobs[it.job].attempt > it.attempt
        )
        return Orders(station.assignment if has_missed else None, tuple(over))

    def on_subscription(self, topic: str) -> None:
        if station := self.dispatch.stations.get(topic.removeprefix(assignment_topic(""))):
            self._publish(station)

    async def muster(self) -> None:
        """Returns once every node that computes has reported, or has had time to."""
        async with self._mustering:
            await self.nodes.call(0 if self.dispatch.is_dealing else MUSTER_S)
            self.dispatch.is_dealing = True
            self._tick()

    async def keep_dealing(self) -> None:
        while await self._has_work.wait():
            await self.muster()
            with suppress(Unavailable):
                await self._fail_the_hopeless()
            await self._ctx.sleep(TICK_S)
            stations = self.dispatch.stations.values()
            if not (self.dispatch.backlogs or any(station.leases for station in stations)):
                self._has_work.clear()

    async def keep_to_settings(self) -> None:
        while await self._has_work.wait():
            with suppress(Unavailable):
                settings = await self._ctx.ask(self._ctx.local(SETTINGS), ReadSettings())
                self.dispatch.share.count_by_time(settings.values[SHARE] == "time")
            await self._ctx.sleep(SETTINGS_S)

    def publish_changes(self) -> set[Station]:
        for station in (changed := self.dispatch.take_changed()):
            self._publish(station)
        return set(changed)

    def _tick(self) -> None:
        for name in self.dispatch.tick(self._ctx.now(), self.nodes.draining, self.nodes.absent):
            note(self._ctx, f"{name} is silent, so its batches go to others", is_warning=True)
        changed = self.publish_changes()
        for station in self.dispatch.stations.values():
            if station.report.stamp < station.stamp and station not in changed:
                self._publish(station)

    async def _fail_the_hopeless(self) -> None:
        stations = [station for station in self.dispatch.stations.values() if station.offered]
        for backlog in list(self.dispatch.backlogs.values()) if stations else ():
            obstacles = (station.obstacle(backlog) for station in stations)
            if all(it and it.is_final for it in obstacles) and not self.nodes.unheard():
                first = stations[0].obstacle(backlog)
                assert first
                await self._replica.record(JobStopped(first.job, first.reason, first.attempt))
                return

    def _publish(self, station: Station) -> None:
        self._ctx.publish(assignment_topic(station.name), station.assignment)
