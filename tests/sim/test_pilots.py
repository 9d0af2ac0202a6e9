"""Pilots on virtual time: each allocation is submitted once, given back, and costs no row."""

import pytest

from tests.sim.pilots import with_pilots
from tests.sim.world import simulated


@simulated
async def test_a_pilot_follows_the_backlog_and_gives_its_nodes_back(tmp_path, monkeypatch):
    async with with_pilots(0, 3, tmp_path, monkeypatch) as farm:
        await farm.add_pilot(limit=2, follows_backlog=True, idle_timeout_s=20)
        await farm.cluster.pass_time(30)
        assert not farm.scheduler.submits
        await farm.submit("job", 1000, cost_s=0.1)
        assert await farm.is_exact("job", 1000)
        assert len(farm.scheduler.submits) == len(farm.by_node) == 2
        idle_s = await farm.cluster.until(lambda: not farm.scheduler.live, 60)
        assert idle_s > 15


@simulated
async def test_an_allocation_is_replaced_when_its_wall_time_ends(tmp_path, monkeypatch):
    async with with_pilots(1, 3, tmp_path, monkeypatch) as farm:
        await farm.add_pilot(walltime_s=60)
        await farm.submit("job", 1200, cost_s=0.1)
        assert await farm.is_exact("job", 1200)
        assert len(farm.by_node) >= 3


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
@simulated
async def test_crashes_submit_nothing_twice_and_leave_nothing_running(seed, tmp_path, monkeypatch):
    async with with_pilots(seed, 3, tmp_path, monkeypatch) as farm:
        cluster, scheduler = farm.cluster, farm.scheduler
        cluster.world.loss, cluster.world.duplication = 0.02, 0.1
        pilot = await farm.add_pilot(limit=2)
        await farm.submit("job", 1500, cost_s=0.1)
        for _ in range(3):
            await cluster.pass_time(cluster.random.uniform(0, 4))
            victim = cluster.leader or cluster["n1"]
            await victim.crash()
            await cluster.pass_time(cluster.random.uniform(1, 10))
            victim.boot()
        await cluster.until(lambda: farm.done("job") and scheduler.machines, 120)
        scheduler.end(next(iter(scheduler.machines)))
        assert await farm.is_exact("job", 1500)
        await farm.remove_pilot(pilot)
        await cluster.until(lambda: not scheduler.live, 60)
        assert set(scheduler.submits.values()) == {1}
