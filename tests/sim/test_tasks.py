"""Tasks among jobs and faults, each as a short story on virtual time."""

import pytest

from shoal.actors.coordinator.messages.jobs import ListJobs, RemoveJobs, StopJob
from shoal.actors.coordinator.placement import POLICIES
from shoal.actors.tasks.messages import TASK_MANAGER
from tests.sim.tasks import shopping, task
from tests.sim.world import simulated


def many(count, seconds, prefix="t", **declared):
    return [task(f"{prefix}{number}", seconds, **declared) for number in range(count)]


async def shares(shop, seconds):
    """The slots that the graph `g`, and the job `rows`, held on average."""
    before = shop.held_s["g"], shop.busy_s["rows"]
    await shop.cluster.pass_time(seconds)
    return (shop.held_s["g"] - before[0]) / seconds, (shop.busy_s["rows"] - before[1]) / seconds


@pytest.mark.parametrize(
    "nodes, slots, task_s, weight", [(1, 1, 0.5, 1), (3, 1, 2, 1), (1, 4, 0.3, 3), (1, 2, 8, 1)]
)
@pytest.mark.slow
@simulated
async def test_a_graph_and_an_inference_job_share_slot_time_by_weight(nodes, slots, task_s, weight):
    async with shopping(0, nodes, slots) as shop:
        await shop.submit("rows", 3000, 0.15)
        await shop.cluster.pass_time(5)
        await shop.submit_graph("g", many(1000, task_s), weight=float(weight))
        await shop.cluster.pass_time(10)
        tasks, batches = await shares(shop, 30 + 8 * task_s)
        assert tasks / (tasks + batches) == pytest.approx(weight / (weight + 1), abs=0.07)
        assert tasks + batches == pytest.approx(nodes * slots, rel=0.12)
        assert not shop.recomputed


@simulated
async def test_priority_decides_and_slots_that_batches_cannot_use_go_to_tasks():
    async with shopping(0, 1, 2) as shop:
        await shop.submit("rows", 3000, 0.2, priority=1)
        await shop.cluster.pass_time(3)
        await shop.submit_graph("g", many(500, 0.5))
        assert (await shares(shop, 10))[0] == 0
        assert (await shop.status("g")).waiting_on == "its turn"
        await shop.change("g", priority=2)
        await shop.cluster.pass_time(1)
        assert await shares(shop, 10) == (pytest.approx(2, rel=0.1), 0)
        await shop.change("g", priority=0)
        shop.blind.add("n1")
        await shop.cluster.pass_time(2)
        assert (await shares(shop, 10))[0] > 1.5
        await shop.change("g", is_paused=True)
        await shop.cluster.pass_time(1)
        assert (await shares(shop, 5))[0] == 0


@pytest.mark.slow
@simulated
async def test_two_graphs_share_by_time_and_not_by_count():
    async with shopping(0, 1, 3) as shop:
        await shop.submit_graph("long", many(100, 4))
        await shop.submit_graph("short", many(900, 0.4, "s"))
        await shop.cluster.pass_time(80)
        assert shop.held_s["long"] / shop.held_s["short"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("rivals", ["in its graph", "in one graph", "in new jobs"])
@simulated
async def test_a_wide_task_is_not_starved_by_narrow_ones(rivals):
    async with shopping(0, 1, 4) as shop:
        chains = [task(f"c{n}", 1 + n % 4 / 3, after=[f"c{n - 4}"] * (n >= 4)) for n in range(200)]
        wide = task("wide", cores=4, after=["c1"] * (rivals == "in its graph"))
        if rivals == "in its graph":
            await shop.submit_graph("g", [*chains, wide])
        else:
            await shop.submit_graph("narrow", chains if rivals == "in one graph" else chains[:4])
            await shop.cluster.pass_time(0.5)
            await shop.submit_graph("g", [wide])
            assert (await shop.status("g")).waiting_on == "4 free slots on one node"
        for number in range(40):
            if rivals == "in new jobs":
                await shop.submit_graph(f"j{number}", [task("one", 1.3)])
            await shop.cluster.pass_time(0.2)
        assert len(shop.started("wide")) == 1


@pytest.mark.parametrize("policy", POLICIES)
@simulated
async def test_each_policy_runs_a_diamond_in_order_and_once(policy):
    async with shopping(0, 3) as shop:
        sides = [task(name, reads="top", writes=name) for name in ("left", "right")]
        graph = [task("bottom", reads=["left", "right"]), *sides, task("top", writes="top")]
        await shop.submit_graph("g", graph, policy)
        assert (await shop.finish("g", 6)).state == "done"
        order = [name for name, *_ in shop.starts]
        assert (order[0], sorted(order[1:3]), order[3:]) == ("top", ["left", "right"], ["bottom"])


@simulated
async def test_a_task_runs_on_through_the_leaders_death_and_again_after_its_own_nodes():
    async with shopping(0, 5) as shop:
        cluster = shop.cluster
        await shop.submit_graph("g", [task(f"t{n}", 30, writes=f"f{n}") for n in range(5)])
        await cluster.until(lambda: len(shop.starts) == 5, 5)
        await (leader := cluster.leader).crash()
        assert (await shop.finish("g")).state == "done"
        lost = [name for name, node, _ in shop.starts[:5] if node == leader.name]
        assert [name for name, *_ in shop.starts[5:]] == lost and lost
        assert all(task.tries == 0 for task in (await shop.tasks("g")).values())


@pytest.mark.slow
@simulated
async def test_a_run_that_was_cut_off_commits_nothing_over_the_one_that_replaced_it():
    async with shopping(0, 5) as shop:
        cluster, shop.is_strict = shop.cluster, False
        await shop.submit_graph("g", [task("t", 20, writes=["a", "b"])])
        await cluster.until(lambda: shop.starts, 5)
        cluster.isolate(node := shop.starts[0][1])
        assert (await shop.finish("g")).state == "done"
        cluster.world.cuts.clear()
        await cluster.until(lambda: not cluster[node].actors[TASK_MANAGER]._runs, 60)
        assert len(shop.starts) == 2 and (await shop.tasks("g"))["t"].end.node != node
        assert [len(await shop.client.versions(name)) for name in "ab"] == [1, 1]


@simulated
async def test_tasks_that_wait_for_their_own_fill_no_cluster_and_end_with_their_root():
    async with shopping(0, 1) as shop:
        grandchildren = [{"seconds": 1}] * 2
        parents = many(12, 0.1, children=[{"seconds": 0.1, "children": grandchildren}])
        await shop.submit_graph("g", parents)
        assert (await shop.finish("g", 120)).state == "done"
        assert len(shop.starts) == 12 * 4

        await shop.submit_graph("h", [task("p", children=[{"children": [{"seconds": 1000}]}])])
        await shop.cluster.until(lambda: len(shop.starts) == 12 * 4 + 3, 10)
        await shop.ask(StopJob("h"))
        assert [job.state for job in (await shop.ask(ListJobs())).jobs[-3:]] == ["cancelled"] * 3
        await shop.cluster.until(lambda: not shop.at_work, 3)
        for id in "gh":
            await shop.ask(RemoveJobs((id,)))
        assert not (await shop.ask(ListJobs())).jobs


@simulated
async def test_a_task_that_is_run_again_finds_the_job_that_it_had_submitted():
    async with shopping(0, 3) as shop:
        cluster = shop.cluster
        await shop.submit_graph("g", [task("parent", children=[{"seconds": 1}, {"seconds": 60}])])
        await cluster.until(lambda: len(shop.starts) == 3, 5)
        (node, _), (other, _) = shop.started("parent")[0], shop.started("child1")[0]
        assert node != other
        await cluster[node].crash()
        assert (await shop.finish("g")).state == "done"
        assert [len(shop.started(name)) for name in ("parent", "child1")] == [2, 1]
        assert len((await shop.ask(ListJobs())).jobs) == 2


@simulated
async def test_a_wide_task_does_not_wait_for_the_one_node_that_has_a_long_task():
    async with shopping(0, 3, 2) as shop:
        await shop.submit_graph("long", [task("long", 300)])
        await shop.submit_graph("narrow", many(400, 1))
        await shop.submit_graph("g", [task("wide", cores=2)])
        assert (await shop.finish("g", 12)).state == "done"


@simulated
async def test_tasks_that_wait_are_limited_in_number_and_keep_no_other_job_out():
    async with shopping(0, 1) as shop:
        await shop.submit_graph("gate", [task("first"), task("second", after="first")])
        await shop.cluster.until(lambda: shop.starts, 5)
        await shop.change("gate", is_paused=True)
        await shop.submit_graph("g", many(30, 0, awaits="gate"))
        await shop.cluster.pass_time(20)
        assert len(shop.starts) == 1 + 4
        await shop.change("gate", is_paused=False)
        assert (await shop.finish("g", 60)).state == "done"


@simulated
async def test_a_pause_and_a_priority_reach_the_jobs_that_tasks_have_submitted():
    async with shopping(0, 1) as shop:
        await shop.submit_graph("g", [task("parent", children=[{"seconds": 5}] * 3)])
        await shop.cluster.until(lambda: len(shop.starts) == 2, 5)
        await shop.change("g", is_paused=True, priority=7)
        await shop.cluster.pass_time(20)
        child = (await shop.ask(ListJobs())).jobs[1]
        assert (child.state, child.priority, len(shop.starts)) == ("paused", 7, 2)
        await shop.change("g", is_paused=False)
        assert (await shop.finish("g", 20)).state == "done"
