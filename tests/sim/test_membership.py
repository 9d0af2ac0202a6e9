"""Gossip among real membership actors, on virtual time."""

import pytest

from shoal.actors.election.messages import LOG, TransferLeadership
from shoal.actors.inference.api.worker_plan import WorkerPlan
from shoal.actors.membership.messages import MEMBERSHIP, InspectGossip, ListMembers
from shoal.bus import Address
from tests.sim.cluster import started
from tests.sim.world import simulated

SEEDS = pytest.mark.parametrize("seed", range(3))


def everywhere(cluster, name, state):
    return all(machine.state_of(name) == state for machine in cluster.running)


def total(cluster, count):
    return sum(machine.swim.counts[count] for machine in cluster.running)


@SEEDS
@pytest.mark.parametrize("killed", [["n2"], ["n1", "n5", "n10"]])
@simulated
async def test_the_killed_are_soon_dead_in_every_view_and_can_rejoin(seed, killed):
    async with started(seed, 10) as cluster:
        for name in killed:
            await cluster[name].crash()
        await cluster.until(lambda: all(everywhere(cluster, n, "dead") for n in killed), 8)
        for name in killed:
            cluster[name].boot()
        await cluster.pass_time(0.1)
        await cluster.converge(within_s=5)
        assert total(cluster, "false_deaths") == total(cluster, "false_suspicions") == 0


@simulated
async def test_heavy_loss_raises_suspicions_that_are_denied_and_counted():
    async with started(0, 10) as cluster:
        cluster.world.loss = 0.25
        await cluster.pass_time(60)
        assert total(cluster, "false_suspicions") > 0 == total(cluster, "false_deaths")
        client, cluster.world.loss = cluster.client(), 0
        report = await client.ctx.ask(Address("n3", MEMBERSHIP), InspectGossip())
        assert report.probes_sent > 60 and 500 < report.gossip_bytes_per_s < 10_000


@SEEDS
@simulated
async def test_one_broken_link_raises_no_suspicion(seed):
    async with started(seed, 6) as cluster:
        cluster.cut(["n2"], ["n6"])
        await cluster.pass_time(30)
        assert total(cluster, "probes_missed") == 0


@SEEDS
@simulated
async def test_a_node_that_is_cut_off_doubts_itself_and_harms_nobody(seed):
    async with started(seed, 8) as cluster:
        cluster.isolate("n8")
        await cluster.until(lambda: cluster["n8"].swim.local_health >= 2, within_s=10)
        await cluster.until(lambda: not cluster["n8"].swim.view.present, within_s=120)
        cluster.world.cuts.clear()
        await cluster.converge(within_s=10)
        # Each had n8 for dead, and none took its word about the others.
        assert [m.swim.counts["false_deaths"] for m in cluster.running[:7]] == [1] * 7


@SEEDS
@simulated
async def test_a_long_partition_heals_by_itself(seed):
    async with started(seed, 5) as cluster:
        cluster.isolate("n1", "n2")
        await cluster.pass_time(120)
        assert cluster["n1"].state_of("n5") == cluster["n5"].state_of("n1") == "dead"
        cluster.world.cuts.clear()
        await cluster.converge(within_s=10)


@simulated
async def test_a_short_pause_is_not_a_death_and_a_long_one_blames_nobody():
    async with started(0, 6) as cluster:
        for pause_s, deaths in [(2.5, 0), (20, 5)]:
            cluster["n6"].host.pause()
            await cluster.pass_time(pause_s)
            cluster["n6"].host.resume()
            await cluster.converge(within_s=5)
            assert total(cluster, "false_deaths") == deaths
        assert cluster["n6"].swim.counts["probes_missed"] == 0


@simulated
async def test_a_goodbye_is_known_at_once_and_raises_no_suspicion():
    async with started(0, 10) as cluster:
        await cluster["n9"].stop()
        await cluster.until(lambda: everywhere(cluster, "n9", "left"), within_s=1)
        await cluster.pass_time(10)
        assert everywhere(cluster, "n9", "left")
        cluster["n9"].boot()
        await cluster.until(lambda: everywhere(cluster, "n9", "alive"), within_s=2)


@simulated
async def test_a_node_joins_through_any_one_address_and_rejoins_when_that_is_gone():
    async with started(0, 4) as cluster:
        for name in ("late", "later"):
            cluster.add(name, seeds=["n4"]).boot()
        await cluster.pass_time(5)
        for name in ("n4", "late"):
            await cluster[name].crash()
        cluster["late"].boot()
        await cluster.pass_time(0.1)
        await cluster.converge()


@simulated
async def test_slots_and_load_reach_every_node():
    async with started(0, 10) as cluster:
        await (machine := cluster["n7"]).crash()
        machine.plan, machine.load = WorkerPlan(4, 1), lambda: 7.5
        machine.boot()
        await cluster.pass_time(12)
        records = [machine.swim.view.get("n7") for machine in cluster.running]
        assert {(record.slots, record.load) for record in records} == {(4, 7.5)}


@simulated
async def test_a_guest_keeps_a_lease_through_a_change_of_leader_and_never_votes():
    async def state_on_leader():
        view = await client.ctx.ask(Address(cluster.leader.name, MEMBERSHIP), ListMembers())
        return [member.state for member in view.members if member.is_guest]

    async with started(0, 4) as cluster:
        client, guest = cluster.client(), cluster.add("visitor", seeds=["n4"], is_guest=True)
        guest.boot()
        await cluster.pass_time(2)
        assert await state_on_leader() == ["alive"]
        former = cluster.leader
        await client.ctx.ask(Address(former.name, LOG), TransferLeadership())
        await cluster.pass_time(3)
        assert cluster.leader is not former and await state_on_leader() == ["alive"]
        await cluster.pass_time(10)
        seen = await client.ctx.ask(Address(former.name, MEMBERSHIP), ListMembers())
        assert {member.state for member in seen.members} == {"alive"}
        await cluster.leader.crash()
        await cluster.pass_time(40)
        assert await state_on_leader() == ["alive"] and "visitor" not in cluster.voters
        await guest.crash()
        await cluster.pass_time(8)
        assert await state_on_leader() == ["dead"]
