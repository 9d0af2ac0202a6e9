"""Jobs through each fault, as short stories on virtual time."""

import asyncio

import pytest

from shoal.actors.coordinator.messages.batches import MANAGER, ListWorkers
from shoal.actors.coordinator.messages.jobs import (
    COORDINATOR,
    JobSpec,
    ListJobs,
    RemoveJobs,
    RetryJob,
    StopJob,
    SubmitJob,
    input_owner,
)
from shoal.actors.inference.api.worker_plan import WorkerPlan
from tests.sim.jobs import farming
from tests.sim.world import simulated

COUNT = 1500
# What one worker computes in the 2 s that its rows may take to be committed.
IN_FLIGHT = 70


async def kill_worker(farm):
    farm.workers()[0].kill()


async def kill_node(farm):
    await next(m for m in farm.cluster.running if m is not farm.cluster.leader).crash()


async def wipe_leader(farm):
    await (leader := farm.cluster.leader).crash()
    leader.wipe()
    leader.boot()


async def pause(host, farm):
    host.pause()
    await farm.cluster.pass_time(8)
    host.resume()


async def pause_worker(farm):
    await pause(farm.cluster.world.wires[farm.workers()[0].address.peer].host, farm)


async def pause_leader(farm):
    await pause(farm.cluster.leader.host, farm)


async def cut_off_leader(farm):
    farm.cluster.isolate(farm.cluster.leader.name)
    await farm.cluster.pass_time(8)
    farm.cluster.world.cuts.clear()


@pytest.mark.parametrize(
    "fault", [kill_worker, kill_node, wipe_leader, pause_worker, pause_leader, cut_off_leader]
)
@pytest.mark.slow
@simulated
async def test_after_a_fault_only_what_was_in_flight_is_computed_again(fault):
    async with farming(1, 3) as farm:
        await farm.submit("a", COUNT)
        await farm.cluster.pass_time(4)
        await fault(farm)
        assert await farm.is_exact("a", COUNT)
        # A node that is cut off works through its queue, too.
        assert farm.recomputed <= IN_FLIGHT * (3 if "leader" in fault.__name__ else 1)


@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_the_others_keep_working_through_an_election(seed):
    async with farming(seed, 3) as farm:
        await farm.submit("a", COUNT)
        await farm.cluster.pass_time(4)
        await farm.cluster.leader.crash()
        before = farm.busy_s.total()
        await farm.cluster.pass_time(2)
        assert farm.busy_s.total() - before > 0.9 * 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize("killed", [3, 7])
@simulated
async def test_three_of_seven_die_at_once_or_all_of_them_for_a_while(killed):
    async with farming(0, 7) as farm:
        await farm.submit("a", 400, 0.2, stored=True, page_size=500)
        await farm.cluster.pass_time(4)
        victims = sorted(farm.cluster.running, key=lambda m: m is not farm.cluster.leader)[:killed]
        await asyncio.gather(*(machine.crash() for machine in victims))
        for machine in victims if killed == 7 else ():
            machine.boot()
        assert await farm.is_exact("a", 400)


@simulated
async def test_a_submit_whose_answer_dies_with_the_leader_makes_one_job():
    async with farming(0, 3) as farm:
        cluster, leader = farm.cluster, farm.cluster.leader
        await farm.ask(ListJobs())
        cluster.cut([leader.name], [farm.client.name], both_ways=False)
        submitting = asyncio.create_task(farm.submit("a", 10))
        await cluster.until(lambda: farm.job("a"), 5)
        await leader.crash()
        await submitting
        assert len((await farm.ask(ListJobs())).jobs) == 1 and await farm.is_exact("a", 10)


@pytest.mark.parametrize("actor", [COORDINATOR, MANAGER])
@simulated
async def test_an_actor_that_restarts_picks_up_where_it_was(actor):
    async with farming(0, 3) as farm:
        await farm.submit("a", COUNT)
        await farm.cluster.pass_time(4)
        farm.cluster.emit = lambda record: None
        farm.cluster.leader.actors[actor].ctx.crashed.set_result(KeyError("planted"))
        assert await farm.is_exact("a", COUNT) and farm.recomputed <= IN_FLIGHT


@simulated
async def test_a_node_that_cannot_see_the_inputs_gets_none_and_a_job_without_any_waits():
    async with farming(0, 3) as farm:
        farm.blind.add("n2")
        await farm.submit("a", COUNT)
        await farm.cluster.pass_time(4)
        job = await farm.status("a")
        assert job.blockers == {"n2": "cannot read /share/: it is empty"} and not job.waiting_on
        assert not farm.by_node["n2"]
        farm.blind.update(farm.cluster.machines)
        await farm.cluster.pass_time(2)
        for _ in range(30):
            assert "cannot read /share/" in (await farm.status("a")).waiting_on
            await farm.cluster.pass_time(0.7)
        farm.blind.clear()
        assert await farm.is_exact("a", COUNT) and farm.by_node["n2"]


@simulated
async def test_a_model_that_no_node_can_load_fails_its_own_job_and_a_retry_tries_again():
    async with farming(0, 3) as farm:
        farm.unloadable = {(node, "bad") for node in farm.cluster.machines} | {("n1", "good")}
        await farm.submit("good", COUNT)
        await farm.submit("bad", 10)
        failed = await farm.finish("bad", within_s=12)
        assert (failed.state, failed.done) == ("failed", 0) and "it is damaged" in failed.error
        farm.unloadable.clear()
        await farm.ask(RetryJob("bad", 1))
        assert await farm.is_exact("bad", 10) and await farm.is_exact("good", COUNT)


@simulated
async def test_a_job_with_no_workers_says_so_and_runs_on_a_guest_in_what_precision_it_has():
    async with farming(0, 3, workers=0) as farm:
        await farm.submit("a", 200, stored=True, page_size=500)
        await farm.cluster.pass_time(1)
        assert "every node has 0" in (await farm.status("a")).waiting_on
        guest = farm.cluster.add("g1", seeds=["n1"], is_guest=True)
        guest.plan = WorkerPlan(2, 1, capabilities=("cuda",))
        guest.boot()
        assert await farm.is_exact("a", 200) and (await farm.status("a")).remarks == {
            "g1": "fp32 openvino cpu"
        }


@simulated
async def test_a_node_with_two_gpus_runs_two_workers_and_is_sent_work_for_two():
    async with farming(0, 3, workers=0) as farm:
        guest = farm.cluster.add("g1", seeds=["n1"], is_guest=True)
        guest.plan = WorkerPlan(16, 1, 2, ("cuda",), has_worker_per_gpu=True)
        guest.boot()
        await farm.submit("a", 2000)
        await farm.cluster.pass_time(20)
        (node,) = (await farm.ask(ListWorkers())).nodes
        assert len(node.workers) == 2 and 2 <= len(node.held) <= 12
        assert await farm.is_exact("a", 2000) and "cuda" in (await farm.status("a")).remarks["g1"]


@simulated
async def test_a_job_waits_for_room_for_its_rows():
    async with farming(0, 3) as farm:
        await farm.submit("a", COUNT)
        for machine in farm.cluster.running:
            machine.blobs.is_full = True
        await farm.cluster.pass_time(10)
        assert "is full" in (await farm.status("a")).waiting_on
        for machine in farm.cluster.running:
            machine.blobs.is_full = False
        assert await farm.is_exact("a", COUNT)


@pytest.mark.slow
@simulated
async def test_a_job_whose_rows_can_reach_no_other_disk_says_so():
    async with farming(0, 3) as farm:
        await farm.submit("a", COUNT)
        await farm.cluster.pass_time(3)
        farm.cluster.world.loses_files = True
        # A commit that has enough copies waits 60 s for the last. The next tries twice for as long.
        await farm.cluster.pass_time(3 * 60 + 10)
        assert "too few nodes can take a copy" in (await farm.status("a")).waiting_on
        farm.cluster.world.loses_files = False
        assert await farm.is_exact("a", COUNT)


@simulated
async def test_what_a_late_client_uploads_for_a_job_that_is_over_is_freed():
    async with farming(0, 3) as farm:
        for id in ("cancelled", "removed"):
            await farm.ask(SubmitJob(JobSpec(id, "", b"", (), is_open=True, claims_inputs=True)))
            await farm.ask(StopJob(id))
        await farm.ask(RemoveJobs(("removed",)))
        await farm.cluster.pass_time(3)
        for id in ("cancelled", "removed"):
            await farm.client.put({None: id.encode()}, (input_owner(id, 0),))
            assert farm.cluster.holding(id.encode())
        await farm.cluster.until(lambda: not any(m.blobs for m in farm.cluster.running), 60)
