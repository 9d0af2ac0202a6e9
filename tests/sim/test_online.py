"""The pool of workers and the gateway, as short stories on virtual time."""

import asyncio
from itertools import pairwise

import pytest

from shoal.actors.membership.messages import MEMBERSHIP, SetIntent
from shoal.actors.serving.router import ServedModelInfo
from shoal.bus import Address, Unavailable
from shoal.client.store import blobs
from tests.sim.jobs import bundle_of, farming
from tests.sim.online import COST_S, LEASE_S, Front, serving
from tests.sim.world import simulated
from tests.support.records import classifier


@simulated
async def test_a_lone_request_waits_for_nothing_and_needs_no_more_workers():
    async with serving(1, 4) as (farm, front), front.load(1):
        await farm.cluster.pass_time(10)
        assert max(took_s for _, took_s, _ in front.answers) < COST_S + 0.005
        assert len(farm.workers()) == 1


@simulated
async def test_the_pool_grows_to_its_most_under_load_and_shrinks_to_its_least():
    async with serving(2, 4, max_workers=3, idle_timeout_s=5) as (farm, front):
        async with front.load(20):
            assert await farm.cluster.until(lambda: len(farm.answered) == 6, 5) < 1.5
            before = len(front.answers)
            await farm.cluster.pass_time(5)
            assert len(front.answers) - before > 0.95 * 6 * 5 / COST_S and len(farm.workers()) == 6
        async with front.load(1):
            assert await farm.cluster.until(lambda: len(farm.workers()) == 2, 10) > 4
            await farm.cluster.pass_time(10)
        assert len(farm.workers()) == 2 and not front.refusals and not front.gateway.retries


@simulated
async def test_from_no_workers_one_request_starts_one_in_the_whole_cluster():
    async with serving(3, 2, min_workers=0, idle_timeout_s=5) as (farm, front):
        await farm.cluster.pass_time(3)
        assert not farm.workers() and not front.ready()
        assert (await front.predict(b"7")).classes == (7,)
        await farm.cluster.pass_time(2)
        assert len(farm.workers()) == 1
        await farm.cluster.until(lambda: not farm.workers(), 10)


@simulated
async def test_cheap_requests_are_batched_while_the_worker_is_busy_and_a_bad_one_spoils_none():
    async with serving(1, 1) as (farm, front):
        await front.offer("cheap", cost_s=0.001)
        await front.predict(b"1", "cheap")
        began, images = farm.cluster.now, [b"%d" % n if n != 9 else b"bad" for n in range(40)]
        farm.cluster.world.delay_s = 0.02
        outcomes = await asyncio.gather(*(front.predict(image, "cheap") for image in images))
        assert [
            outcome if isinstance(outcome, str) else outcome.classes[0] for outcome in outcomes
        ] == [
            *range(9),
            "not an image",
            *range(10, 40),
        ]
        assert farm.cluster.now - began < 0.15  # two round trips, and not forty


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
@pytest.mark.slow
@simulated
async def test_a_job_keeps_its_share_under_load_and_takes_the_rest_back(share):
    async def job_share():
        before_s = farm.busy_s["job"]
        await farm.cluster.pass_time(40)
        return (farm.busy_s["job"] - before_s) / (2 * 40)

    async with serving(1, 2, batch_share=share) as (farm, front):
        await farm.submit("job", 6000, 0.03)
        await farm.cluster.pass_time(2)
        workers = farm.workers()
        async with front.load(10):
            await farm.cluster.pass_time(2)
            assert await job_share() == pytest.approx(share, abs=0.02)
        assert await job_share() > 0.95
        assert (
            await farm.is_exact("job", 6000) and farm.workers() == workers and not farm.recomputed
        )


@simulated
async def test_a_request_does_not_wait_for_a_job_that_fills_the_cluster():
    async with serving(3, 1) as (farm, front):
        await farm.submit("job", 5000, 0.1)
        await farm.cluster.pass_time(3)
        async with front.load(1):
            await farm.cluster.pass_time(20)
        times_s = sorted(took_s for _, took_s, _ in front.answers)
        assert times_s[len(times_s) // 2] < COST_S + 0.005 and times_s[-1] < COST_S + 0.11


async def kill_workers(farm):
    for worker in farm.workers():
        worker.kill()


async def kill_leader(farm):
    await farm.cluster.leader.crash()


async def kill_majority(farm):
    for machine in farm.cluster.running[:2]:
        await machine.crash()


async def pause_worker(farm):
    farm.cluster.world.wires[farm.workers()[0].address.peer].host.pause()


async def drain(farm):
    await farm.client.ctx.ask(Address("n1", MEMBERSHIP), SetIntent("draining"))
    await farm.cluster.until(lambda: not farm.workers("n1."), 10)


@pytest.mark.parametrize("fault", [kill_workers, kill_leader, kill_majority, pause_worker, drain])
@simulated
async def test_a_fault_costs_no_request(fault):
    async with serving(3, 1) as (farm, front), front.load(8):
        await farm.cluster.pass_time(2)
        await fault(farm)
        await farm.cluster.pass_time(8)
        assert not front.refusals and front.answers[-1][0] > farm.cluster.now - 1
        assert max(took_s for _, took_s, _ in front.answers) < 3.5


@pytest.mark.parametrize(("image", "cause"), [(b"crash", "crashed"), (b"hang", "hung for 30 s")])
@simulated
async def test_an_image_that_kills_workers_is_refused_and_is_no_jobs_fault(image, cause):
    async with serving(1, 2, min_workers=2) as (farm, front):
        await farm.submit("job", 300, 0.3, batch_size=1)
        async with front.load(2, pause_s=0.1):
            outcome = await front.predict(image)
            await farm.cluster.pass_time(5)
        assert f"two workers failed on this image alone; the last {cause}" in outcome
        assert not front.refusals and await farm.is_exact("job", 300)


@simulated
async def test_workers_that_keep_dying_are_replaced_ever_more_slowly():
    async with serving(1, 1) as (farm, front):
        waits_s = []
        for _ in range(5):
            (worker,) = farm.workers()
            worker.kill()
            waits_s.append(await farm.cluster.until(farm.workers, 20))
            await farm.cluster.until(front.ready, 5)
        assert all(a <= b for a, b in pairwise(waits_s)) and waits_s[-1] > 8 * waits_s[0]


@simulated
async def test_a_worker_that_does_not_start_in_time_is_replaced():
    async with serving(1, 1, min_workers=0, start_timeout_s=3, patience_s=5) as (farm, front):
        farm.load_s = 1000
        with pytest.raises(Unavailable, match="on n1, its worker did not start in 3 s"):
            await front.predict(b"1")
        farm.load_s = 0.5
        assert (await front.predict(b"2")).classes == (2,)


@simulated
async def test_a_node_that_cannot_load_the_model_leaves_it_to_the_others():
    async with serving(2, 1, min_workers=0) as (farm, front):
        farm.unloadable = {("n2", "net@1"), ("n1", "other@1"), ("n2", "other@1")}
        assert (await front.predict(b"1")).classes == (1,)
        await front.offer("other")
        with pytest.raises(Unavailable, match="it cannot be loaded: it is damaged"):
            await front.predict(b"1", "other")
        assert (await front.predict(b"2")).classes == (2,)


@simulated
async def test_a_variant_that_crashes_two_workers_at_once_gives_way_to_the_next():
    async with farming(0, 1, 2) as farm:
        farm.crashing_precisions = {"bf16"}
        await (front := Front(farm, min_workers=2)).offer()
        await farm.cluster.until(lambda: front.ready() == 2, 30)
        assert farm.precisions == {"net@1": "fp32"}


@pytest.mark.parametrize("workers", [1, 3])
@simulated
async def test_a_new_version_takes_over_without_a_pause_and_a_broken_one_does_not(workers):
    async with serving(2, workers) as (farm, front), front.load(4):
        farm.unloadable = {("n1", "net@2"), ("n2", "net@2")}
        await front.offer(version=2)
        await farm.cluster.until(lambda: front.notes, 60)
        await front.offer(version=3)
        await farm.cluster.pass_time(5)
        assert front.notes[0].startswith("Cannot switch to net, version 2: on n")
        assert front.notes[1:] == ["Serving net, version 3."] and not front.refusals
        assert [*dict.fromkeys(version for *_, version in front.answers)] == [1, 3]
        assert max(took_s for _, took_s, _ in front.answers) < 0.3
        assert all(worker.keys == ("net@3",) for worker in front.router.workers.values())


@simulated
async def test_gateways_share_workers_which_outlast_one_of_them_but_not_both():
    async with serving(1, 2) as (farm, one):
        await (other := Front(farm)).offer()
        await farm.cluster.until(other.ready, 5)
        assert len(farm.workers()) == 1
        async with one.load(1), other.load(1):
            await farm.cluster.pass_time(10)
        await one.gateway.discovery.leave()
        assert (await other.predict(b"5")).classes == (5,) and farm.workers()
        await other.client.ctx.close()
        assert await farm.cluster.until(lambda: not farm.workers(), 2 * LEASE_S) > LEASE_S / 2
        assert min(len(one.answers), len(other.answers)) > 0.8 * 10 / COST_S


@simulated
async def test_default_terms_do_not_lift_a_gateways_limit():
    async with serving(1, 4, max_workers=1) as (farm, one):
        await (other := Front(farm, min_workers=0, is_default=True)).offer()
        async with one.load(8), other.load(8):
            await farm.cluster.pass_time(5)
            assert len(farm.workers()) == 1 and other.answers


@simulated
async def test_a_gateway_forgets_retired_workers_and_stale_members():
    async with serving(1, 1, min_workers=0, idle_timeout_s=1) as (farm, front):
        known = farm.cluster.world.wires[front.client.ctx.address.peer].reachable
        for _ in range(3):
            await front.predict(b"1")
            (worker,) = (worker.address.peer for worker in farm.workers())
            assert worker in known
            await farm.cluster.pass_time(5)
            assert worker not in known and front.gateway.discovery.is_informed
        await farm.cluster["n1"].crash()
        await farm.cluster.until(lambda: not front.gateway.discovery.is_informed, 10)


@simulated
async def test_a_model_that_cannot_be_fetched_at_first_still_runs_in_its_best_precision():
    async with serving(1, 2, min_workers=0) as (farm, front):
        bundle, weights = bundle_of("late", COST_S)
        front.gateway.offer(ServedModelInfo("late", 1, "late", bundle, classifier(), 30.0))
        asking = asyncio.create_task(front.predict(b"1", "late"))
        await farm.cluster.until(lambda: front.router.problem(front.router.current["late"]), 30)
        await blobs.keep(front.client.catalog_client, [weights], "served")
        assert (await asking).classes == (1,) and farm.precisions["late"] == "bf16"
