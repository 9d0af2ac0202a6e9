"""The three tiers, on virtual time."""

import asyncio
import os

import numpy as np
import pytest
from pytest import approx

from shoal.actors.coordinator.messages.jobs import RetryJob
from shoal.actors.federation.formats.rounds import GLOBAL
from shoal.actors.federation.round_state import OVERDUE, SILENT
from shoal.actors.federation.round_summary import missing_participants, participants
from shoal.actors.federation.wire import PutWeights, SubmitUpdate
from shoal.bus.router import Router
from tests.sim.trainings import mean, model, replayed, schooling
from tests.sim.world import simulated

UNEQUAL = {"x@n1": {"a@n1": 10}, "y@n2": {"b@n2": 20, "c@n3": 70, "d@n3": 300}}


def absences(record):
    return {name: why for name, why, _ in missing_participants(record)}


@simulated
async def test_two_tiers_of_unequal_groups_average_as_one_does():
    async with schooling(3) as school:
        await school.train("tiers", UNEQUAL, rounds=3)
        await school.train("flat", {"x@n3": UNEQUAL["x@n1"] | UNEQUAL["y@n2"]}, rounds=3)
        expected = 7 / 8 * mean((n, n) for n in (10, 20, 70, 300))
        for id in ("tiers", "flat"):
            assert (await school.finish(id)).state == "done"
            assert await school.number(id) == approx(expected, rel=1e-6)
            weights = await school.read((await school.records(id))[-1].state.latest[GLOBAL].weights)
            assert weights["steps"].dtype == np.int64 and weights["steps"] == 900


@simulated
async def test_a_clients_weights_go_only_to_its_edge_and_a_guest_is_never_dialled(monkeypatch):
    def send(post, peer, envelope):
        if isinstance(envelope.message, PutWeights):
            routes.add((post.peer, envelope.sender, peer))
        plain(post, peer, envelope)

    routes, plain = set(), Router.send
    monkeypatch.setattr(Router, "send", send)
    async with schooling(3) as school:
        for name in ("g1", "g2"):
            school.add_guest(name)
        await school.train("fed", {"x@g1": {"a@g1": 1, "b@g1": 2}, "y@n2": {"c@g2": 3}})
        assert (await school.finish("fed")).state == "done"
        leader = school.cluster.leader.name
        to_edges = {("g1", "clients", "g1"), ("g2", "clients", "n2")}
        assert routes == to_edges | {("g1", "edges", leader), ("n2", "edges", leader)}
        assert not school.cluster["g1"].blobs and not school.cluster["g2"].blobs


@pytest.mark.parametrize("count_unselected", [False, True])
@pytest.mark.slow
@simulated
async def test_a_fraction_is_drawn_by_the_seed_and_the_rest_may_count(count_unselected):
    async with schooling(3) as school:
        edges, draws = {"x@n1": {f"c{n}@n2": n for n in (10, 20, 30, 40)}}, []
        for id, seed in [("a", 1), ("b", 1), ("c", 2)]:
            terms = {"fraction": 0.5, "count_unselected": count_unselected, "seed": seed}
            await school.train(id, edges, rounds=4, **terms)
            await school.finish(id)
            draws.append(
                [
                    record.edge_rounds["x"][0].clients.counted
                    for record in (await school.records(id))[1:]
                ]
            )
        assert draws[0] == draws[1] != draws[2] and {len(draw) for draw in draws[0]} == {2}
        number = 0
        for drawn in (draw.values() for draw in draws[0]):
            rest = [(number, 100 - sum(drawn))] * count_unselected
            number = mean([*(((number + n) / 2, n) for n in drawn), *rest])
        assert await school.number("a") == approx(number)


@simulated
async def test_a_round_waits_past_its_deadline_for_a_quorum_and_no_longer():
    async with schooling(3, slots=4) as school:
        school.seconds = {"a": 1, "b": 40, "c": 1000, "d": 1000}
        edges = {"x@n1": {f"{name}@n2": 10 for name in "abcd"}}
        await school.train("fed", edges, rounds=1, deadline=20, quorum=0.5)
        await school.finish("fed")
        record = (await school.records("fed"))[1]
        assert participants(record) == ["x/a", "x/b"] and 40 < record.seconds < 45
        assert absences(record) == {"x/c": OVERDUE, "x/d": OVERDUE}
        assert school.held_s["fed"] < 130


@simulated
async def test_late_misshapen_and_non_finite_updates_are_refused_and_recorded(monkeypatch):
    def send(post, peer, envelope):
        is_slow = (
            isinstance(envelope.message, SubmitUpdate)
            and envelope.message.participant.client == "late"
        )
        delay_s = 5 * bool(is_slow and b"weights" in envelope.message.result.data)
        asyncio.get_running_loop().call_later(delay_s, plain, post, peer, envelope)

    plain = Router.send
    async with schooling(3, slots=4) as school:
        school.updates = {"nan": model(np.nan), "wide": model([1, 2]), "odd": {"v": np.zeros(1)}}
        clients = {"good@n2": 8, "nan@n2": 50, "wide@n2": 50, "odd@n2": 50, "late@n3": 50}
        school.seconds = {"good": 4, "late": 2}
        await school.train("fed", {"x@n1": clients}, rounds=2, deadline=5)
        monkeypatch.setattr(Router, "send", send)
        await school.finish("fed")
        first = (await school.records("fed"))[1].edge_rounds["x"][0].clients
        assert first.counted == {"good": 8} and first.absent == {"late": OVERDUE}
        assert "not finite, in w" in first.refused["nan"]
        assert "w is F32[1, 2], not F32[1]" in first.refused["wide"]
        assert "misshapen: steps is absent" in first.refused["odd"]
        second = (await school.records("fed"))[2].edge_rounds["x"][0].clients
        assert second.refused["late"] == "its update for round 1, edge round 1, came too late"
        assert await school.number("fed") == 6


@simulated
async def test_an_edge_over_its_load_sits_out_and_others_join_halfway(monkeypatch):
    async with schooling(3) as school:
        monkeypatch.setattr(os, "getloadavg", lambda: (9 if school.done("fed") < 2 else 1, 0, 0))
        edges = {"x@n1": {"a@n1": 10}, "busy@n2": {"b@n2": 20}, "late@g1": {"c@g1": 30}}
        school.seconds = {"a": 10}
        plan = await school.train("fed", edges, {"busy": {"max_load": 4}}, rounds=6)
        await school.cluster.until(lambda: school.done("fed") == 2, 90)
        school.add_guest("g1")
        await school.join("fed", plan, {"new@n3": {"d@n3": 40}})
        await school.finish("fed")
        records = await school.records("fed")
        assert absences(records[2]) == {"busy": "its load average is 9.00, over 4", "late": SILENT}
        assert records[-1].edges.counted == {"x": 10, "busy": 20, "late": 30, "new": 40}
        assert await school.number("fed") == approx(replayed(records))


@simulated
async def test_an_edge_joins_a_training_that_still_waits_for_its_first_client():
    async with schooling(3) as school:
        plan = await school.train("fed", {"late@g1": {"a@g1": 10}}, rounds=1)
        await school.cluster.pass_time(5)
        await school.join("fed", plan, {"new@n3": {"b@n3": 40}})
        await school.finish("fed")
        assert (await school.records("fed"))[-1].edges.counted == {"new": 40}


@simulated
async def test_with_no_client_left_it_fails_keeps_its_model_and_can_go_on():
    async with schooling(3) as school:
        school.add_guest("g1")
        await school.train("fed", {"x@n1": {"a@g1": 64}}, rounds=6, wait_for_clients=20)
        await school.cluster.until(lambda: school.done("fed") == 2, 60)
        await school.cluster["g1"].crash()
        await asyncio.sleep(20)
        assert "it needs g1, n1" in (await school.status("fed")).waiting_on
        job = await school.finish("fed")
        assert job.state == "failed" and job.error.startswith("no client is left")
        (kept,) = await school.models("fed")
        assert (await school.read(kept.weights))["w"] == 48
        school.cluster["g1"].boot()
        await school.ask(RetryJob("fed", 1))
        assert (await school.finish("fed")).state == "done" and await school.number("fed") == 63
        assert len(await school.models("fed")) == 2


@simulated
async def test_a_training_that_diverges_fails_at_once_and_says_where():
    async with schooling(3) as school:
        school.updates = {"a": model(np.inf)}
        await school.train("fed", {"x@n1": {"a@n2": 5}})
        assert (
            "client x/a on n2: its update is not finite" in (await school.finish("fed", 20)).error
        )


@simulated
async def test_a_new_leader_costs_no_work_and_a_restart_only_the_round_under_way():
    async with schooling(3) as school:
        for name in ("g1", "g2"):
            school.add_guest(name)
        cluster, school.seconds = school.cluster, {"a": 10, "b": 10}
        await school.train(
            "fed", {"x@g1": {"a@g1": 8}, "y@g2": {"b@g2": 24}}, rounds=4, edge_rounds=2
        )
        await cluster.until(lambda: ("a", 2, 2) in school.lessons, 90)
        await (leader := cluster.leader).crash()
        await cluster.until(lambda: ("a", 3, 2) in school.lessons, 90)
        assert len(school.lessons) == len(set(school.lessons))
        await asyncio.gather(
            *(machine.crash() for machine in cluster.machines.values() if machine is not leader)
        )
        for machine in cluster.machines.values():
            machine.boot()
        await school.finish("fed")
        assert {lesson[1] for lesson in school.lessons if school.lessons.count(lesson) > 1} == {3}
        assert await school.number("fed") == approx(20 * 255 / 256)


@simulated
async def test_the_best_is_kept_and_registered_and_either_tier_stops_early():
    async with schooling(3) as school:
        school.target, edges = 48, {"x@n1": {"a@n2": 64}}
        rule = {"split": "validation", "patience": 2}
        await school.train(
            "cloud",
            edges,
            rounds=50,
            early_stopping={"cloud": rule},
            evaluation={"cloud": {"validation": 1, "train": 9}, "best": "loss"},
            checkpoint_every=3,
        )
        job = await school.finish("cloud")
        state = (await school.records("cloud"))[-1].state
        assert (job.done, job.total, state.ending) == (4, 4, "early stopping")
        assert state.best[GLOBAL]["train"].round == 4
        assert (await school.read((await school.models("cloud"))[0].weights))["w"] == 48
        assert len(await school.client.versions("fed/cloud/checkpoint.safetensors")) == 2

        school.target, every = 64, {"edge": {"validation": 1}}
        rule = {"edge": {"split": "validation", "patience": 1, "min_change": 5}}
        await school.train(
            "edge", edges, rounds=1, edge_rounds=9, early_stopping=rule, evaluation=every
        )
        await school.finish("edge")
        rounds = (await school.records("edge"))[1].edge_rounds["x"]
        assert [item.counts_by_split["validation"].loss / 64 for item in rounds] == [32, 16, 8, 4]


@pytest.mark.parametrize(("stops_on_test", "number"), [(False, 60), (True, 48)])
@simulated
async def test_the_test_split_chooses_the_model_only_if_it_may_stop_the_training(
    stops_on_test, number
):
    async with schooling(1) as school:
        school.target = 48
        rules = {"cloud": {"split": "test", "patience": 9}} if stops_on_test else {}
        evaluation = {"cloud": {"test": 1}, "best": "loss"}
        edges = {"x@n1": {"a@n1": 64}}
        await school.train("fed", edges, rounds=4, evaluation=evaluation, early_stopping=rules)
        await school.finish("fed")
        assert (await school.records("fed"))[-1].state.best[GLOBAL]["test"].round == 2
        assert (await school.read((await school.models("fed"))[0].weights))["w"] == number


@simulated
async def test_each_edge_has_its_own_mix_evaluated_on_its_own_data():
    async with schooling(3) as school:
        edges = {"x@n1": {"a@n1": 20}, "y@n2": {"b@n2": 60}}
        await school.train("fed", edges, {"y": {"personal_mix": 1}}, rounds=1, personal_mix=0.25)
        await school.finish("fed")
        assert [await school.number("fed", item) for item in (GLOBAL, "x", "y")] == [25, 21.25, 30]
        counts_by_split = (await school.records("fed"))[1].counts_by_split
        found = {
            who: (
                counts["validation"].images,
                counts["validation"].loss / counts["validation"].images,
            )
            for who, counts in counts_by_split.items()
        }
        assert found == {GLOBAL: (80, 75), "x": (20, 78.75), "y": (60, 70)}


@simulated
async def test_it_shares_slots_by_weight_and_frees_them_while_paused():
    async with schooling(1, slots=2) as school:
        await school.submit("rows", 5000, 0.1)
        edges = {"x@n1": {f"c{n}@n1": 1 for n in range(12)}}
        await school.train("fed", edges, weight=3.0, rounds=1000, evaluation={"cloud": {}})
        await asyncio.sleep(20)
        before = school.held_s["fed"], school.busy_s["rows"]
        await asyncio.sleep(60)
        ours, theirs = school.held_s["fed"] - before[0], school.busy_s["rows"] - before[1]
        assert ours / (ours + theirs) == approx(0.75, abs=0.08)
        # Each slot may also be credited with a lesson and an image that straddle the minute.
        assert 100 < round(ours + theirs, 1) <= 2 * (60 + 1 + 0.1)
        await school.change("fed", is_paused=True)
        await asyncio.sleep(3)
        done = school.done("fed")
        assert {peer.split(".")[1].split("-")[0] for peer in school.cluster.world.children} == {
            "worker"
        }
        await school.change("fed", is_paused=False)
        await school.cluster.until(lambda: school.done("fed") > done, 60)


@simulated
async def test_clients_that_share_a_slot_take_turns_at_missing_the_deadline():
    async with schooling(1) as school:
        await school.train("fed", {"x@n1": {f"{name}@n1": 1 for name in "abcd"}}, deadline=1.5)
        await school.finish("fed")
        counted = [participants(record) for record in (await school.records("fed"))[1:]]
        assert counted == [["x/a", "x/b"], ["x/c", "x/d"]]
