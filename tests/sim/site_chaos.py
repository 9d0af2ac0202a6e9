"""One seed's worth of trouble for federated sites, which hold keys of their own.

Two sites train, and keep asking for what their keys do not allow. Others are invited and revoked
meanwhile. The real keyrings and access rules decide which messages arrive.
"""

import asyncio
import math
from collections import Counter
from contextlib import suppress

from shoal.actors.coordinator.messages.jobs import COORDINATOR, ListJobs
from shoal.actors.membership.messages import MEMBERSHIP, ListMembers
from shoal.actors.settings.messages import (
    SETTINGS,
    ChangeSites,
    ListSites,
    ReadSettings,
    SiteInvited,
    SiteRevoked,
)
from shoal.bus import Address, NoReply, Refused
from shoal.bus.keyring import WITHDRAWN
from tests.sim.chaos import Nemesis, draw_cluster
from tests.sim.machines import KEY
from tests.sim.trainings import replayed, schooling

SITES = "east", "west"
FORBIDDEN = (SETTINGS, ReadSettings()), (COORDINATOR, ListJobs()), (MEMBERSHIP, ListMembers())


class SiteNemesis(Nemesis):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.repertoire += [self.crash_a_site, self.cut_off_a_site]

    async def crash_a_site(self, _):
        if (site := self.cluster[self.random.choice(SITES)]).node:
            await self.crash(site)

    async def cut_off_a_site(self, _):
        await self.partition(self.cluster[self.random.choice(SITES)])


class Sites:
    def __init__(self, school):
        self.school, self.cluster, self.random = school, school.cluster, school.cluster.random
        self.nodes, self.revoked, self.is_over = [*self.cluster.machines], [], False
        self.counts = Counter()

    async def ask(self, request):
        return await self.school.client.leader_client.ask_leader(SETTINGS, request, 10_000)

    async def invite(self, name):
        site = self.cluster.add(name, seeds=self.nodes, is_guest=True)
        site.key, site.checks_keys = KEY.for_site(name), True
        site.plan, site.spool = self.cluster["n1"].plan, self.school.folder / name
        await self.ask(ChangeSites(SiteInvited(name, site.key.public)))
        site.boot()
        return site

    async def invite_and_revoke(self):
        while not self.is_over:
            site = await self.invite(f"visitor{len(self.revoked)}")
            await asyncio.sleep(self.random.random() * 8)
            await self.ask(ChangeSites(revocation=SiteRevoked(site.key.public)))
            self.revoked.append(site)

    async def ask_for_too_much(self):
        while not self.is_over:
            await asyncio.sleep(self.random.random())
            if not (node := self.cluster[self.random.choice(SITES)].node):
                continue
            actor, request = self.random.choice(FORBIDDEN)
            to, ctx = Address(self.random.choice(self.nodes), actor), node.runtime.context("user")
            # A site that crashes takes the request's timers with it.
            with suppress(NoReply, TimeoutError):
                try:
                    await asyncio.wait_for(ctx.ask(to, request, 1), 2)
                except Refused as error:
                    is_by_rule = "only for its part" in str(error)
                    self.cluster.invariants.require(is_by_rule, f"a site got an answer: {error}")
                    self.counts["requests refused to sites"] += 1
                else:
                    self.cluster.invariants.require(False, f"a site got an answer to {request}")


async def run_site_seed(seed):
    """Raises `Violation`, perhaps in a group. Returns what happened, in counts."""
    cluster = draw_cluster(seed)
    random, require = cluster.random, cluster.invariants.require
    for machine in cluster.machines.values():
        machine.checks_keys = True
    async with schooling(cluster) as school:
        sites, rounds = Sites(school), random.randint(3, 8)
        for name in SITES:
            await sites.invite(name)
        edges = {
            f"e{edge}@{random.choice([name, *sites.nodes[:1]])}": {
                f"a{edge}@{name}": random.randint(1, 99),
                f"b{edge}@{random.choice([*SITES, *sites.nodes[:1]])}": random.randint(1, 99),
            }
            for edge, name in enumerate(SITES)
        }
        await school.train("fed", edges, rounds=rounds)
        async with asyncio.TaskGroup() as group:
            group.create_task(sites.invite_and_revoke())
            group.create_task(sites.ask_for_too_much())
            await (nemesis := SiteNemesis(cluster)).run()
            sites.is_over = True
        job = await school.finish("fed", 600)
        require((job.state, job.done) == ("done", rounds), f"it ended so: {job.error}")
        records, number = await school.records("fed"), await school.number("fed")
        require(math.isclose(number, replayed(records), rel_tol=1e-5), "the records do not add up")
        invited = (await sites.ask(ListSites())).public_keys
        require(invited == {name: cluster[name].key.public for name in SITES}, f"{invited}")
        await cluster.until(lambda: all(m.failure for m in sites.revoked), 60, "revoked sites' end")
        for machine in cluster.machines.values():
            expected = WITHDRAWN if machine in sites.revoked else None
            failure = machine.failure and str(machine.failure)
            require(failure == expected, f"{machine.name} stopped: {failure}")
        counts = {"rounds": rounds, "revocations": len(sites.revoked), "trace": cluster.world.trace}
        return Counter(counts) + sites.counts + nemesis.faults
