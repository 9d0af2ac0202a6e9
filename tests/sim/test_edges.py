"""Edges with their own settings, models, heads, best weights and checkpoints."""

import asyncio

from pytest import approx

from shoal.actors.coordinator.messages.jobs import StopJob
from shoal.actors.federation.formats.rounds import GLOBAL
from tests.sim.tasks import task
from tests.sim.trainings import replayed, schooling
from tests.sim.world import simulated

TWO = {"x@n1": {"a@n1": 20}, "y@n2": {"b@n2": 60}}


async def tensors(school, model):
    return {name: item.tolist() for name, item in (await school.read(model.weights)).items()}


def checkpoint_files(school):
    return [path for path in school.folder.glob("*.checkpoints/**/*") if path.is_file()]


@simulated
async def test_a_personal_model_is_carried_from_round_to_round():
    async with schooling(3) as school:
        more = {"x": {"algorithm": "personal", "personal_mix": 0.75}, "y": {"personal_mix": 0.75}}
        await school.train("fed", TWO, more, rounds=3)
        assert (await school.finish("fed")).state == "done"
        shared = personal = 0
        for _ in range(3):
            x, y = (personal + 20) / 2, (shared + 60) / 2
            shared = (x + 3 * y) / 4
            personal = 0.75 * x + 0.25 * shared
        found = [await school.number("fed", whose) for whose in (GLOBAL, "x", "y")]
        assert found == approx([shared, personal, 0.75 * y + 0.25 * shared])
        (added,) = await school.models("fed-x")
        assert (await tensors(school, added))["w"] == approx([personal])
        assert (await school.records("fed"))[-1].global_accuracy.keys() == {"x", "y"}


@simulated
async def test_each_edge_follows_its_own_settings():
    async with schooling(3) as school:
        school.target = 64
        edges = {"x@n1": {"a@n1": 20, "b@n1": 30}, "y@n2": {"c@n2": 64}, "z@n3": {"d@n3": 5}}
        rule = {"split": "validation", "patience": 1, "min_change": 5}
        more = {
            "x": {"edge_rounds": 3, "fraction": 0.5},
            "y": {"edge_rounds": 9, "evaluation": {"validation": 1}, "early_stopping": rule},
        }
        await school.train("fed", edges, more, rounds=1)
        await school.finish("fed")
        records = await school.records("fed")
        rounds = records[1].edge_rounds
        assert [len(one.clients.counted) for one in rounds["x"]] == [1, 1, 1]
        assert [one.counts_by_split["validation"].loss / 64 for one in rounds["y"]] == [
            32,
            16,
            8,
            4,
        ]
        assert len(rounds["z"]) == 1 and not rounds["z"][0].counts_by_split
        assert await school.number("fed") == approx(replayed(records))


@simulated
async def test_edges_share_the_backbone_and_keep_their_heads_also_when_they_join_late():
    async with schooling(3) as school:
        more = {
            "x": {"classes": ["p", "q", "r"]},
            "z": {"classes": [*"stuv"], "model_name": "late"},
        }
        school.seconds = {"a": 10}
        await school.train("fed", TWO | {"z@g1": {"c@g1": 20}}, more, rounds=6)
        await school.cluster.until(lambda: school.done("fed") == 2, 90)
        school.add_guest("g1")
        await school.cluster.until(lambda: school.done("fed") == 4, 90)
        await (leader := school.cluster.leader).crash()
        leader.boot()
        assert (await school.finish("fed")).state == "done"
        records = await school.records("fed")
        taken = {edge: sum(edge in one.edges.counted for one in records[1:]) for edge in "xyz"}
        assert 0 < taken["z"] < 5 and not await school.models("fed")
        assert (await tensors(school, records[-1].state.latest[GLOBAL])).keys() == {"w", "steps"}
        for name, edge, samples, classes in [
            ("fed-x", "x", 20, 3),
            ("fed-y", "y", 60, 2),
            ("late", "z", 20, 4),
        ]:
            own = await tensors(school, records[-1].state.latest[edge])
            assert own["w"] == approx([replayed(records)])
            assert own["head"] == [taken[edge] * samples] * classes
            assert [model.classes for model in await school.models(name)] == [classes]


@simulated
async def test_with_a_head_for_each_edge_it_stops_once_none_of_them_improves():
    async with schooling(3) as school:
        school.hits = {
            "a": lambda number: min(20, int(number)),
            "b": lambda number: min(45, int(number)),
        }
        rule = {"cloud": {"split": "validation", "metric": "accuracy", "patience": 2}}
        await school.train(
            "fed", TWO, rounds=50, model={"head_per_edge": True}, early_stopping=rule
        )
        assert (await school.finish("fed")).done == 6  # the backbone passes 45 in round 4


@simulated
async def test_an_edges_best_weights_are_kept_from_whichever_edge_round_and_no_others():
    async with schooling(3) as school:
        school.target, every = 60, {"edge": {"validation": 1}, "best": "loss"}
        await school.train("fed", {"x@n1": {"a@n2": 64}}, rounds=3, edge_rounds=3, evaluation=every)
        await school.finish("fed")
        records = await school.records("fed")
        first, best = (records[number].state.edge_best["x"]["validation"] for number in (1, 3))
        assert (first.round, first.edge_round, best.round, best.edge_round) == (1, 3, 2, 1)
        assert (await tensors(school, best))["w"] == [60]
        assert (await tensors(school, records[-1].state.edge_last["x"]))["w"] == [63.875]
        claims = school.cluster.invariants.store.catalog.namespace.claims_of
        assert len(claims((("fed/edge/", "fed/edge0"),), 10)) == 2


@simulated
async def test_a_restarted_edge_goes_on_within_its_cloud_round():
    async with schooling(3) as school:
        school.add_guest("g1")
        cluster, school.seconds = school.cluster, {"a": 5}
        await school.train("fed", {"x@g1": {"a@g1": 64}}, rounds=2, edge_rounds=4)
        await cluster.until(lambda: ("a", 2, 3) in school.lessons, 90)
        await cluster["g1"].crash()
        await asyncio.sleep(30)
        cluster["g1"].boot()
        assert (await school.finish("fed")).state == "done"
        assert [one for one in school.lessons if school.lessons.count(one) > 1] == [("a", 2, 3)] * 2
        assert await school.number("fed") == 63.75
        assert len((await school.records("fed"))[2].edge_rounds["x"]) == 4
        await cluster.until(lambda: not checkpoint_files(school), 30)


@simulated
async def test_a_damaged_checkpoint_is_ignored_and_one_of_an_ended_job_is_removed():
    async with schooling(3) as school:
        school.add_guest("g1")
        cluster, school.seconds = school.cluster, {"a": 5}
        await school.train("fed", {"x@g1": {"a@g1": 64}}, rounds=2, edge_rounds=3)
        await cluster.until(lambda: ("a", 1, 3) in school.lessons, 90)
        await cluster["g1"].crash()
        (weights,) = (path for path in checkpoint_files(school) if len(path.name) == 64)
        weights.write_bytes(weights.read_bytes()[:-1] + b"?")
        cluster["g1"].boot()
        await cluster.until(lambda: ("a", 2, 2) in school.lessons, 90)
        assert school.lessons.count(("a", 1, 1)) == 2 and await school.number("fed") == 56
        await cluster["g1"].crash()
        await school.ask(StopJob("fed", "cancelled by the test"))
        assert checkpoint_files(school)
        cluster["g1"].boot()
        await cluster.until(lambda: not checkpoint_files(school), 30)


@simulated
async def test_an_edge_that_still_improves_keeps_the_training_going_while_it_is_away():
    async with schooling(3) as school:
        school.add_guest("g1")
        school.hits = {"a": lambda _: 1, "b": int}
        rule = {"cloud": {"split": "validation", "metric": "accuracy", "patience": 3}}
        edges, model = {"x@n1": {"a@n1": 1}, "y@g1": {"b@g1": 1000}}, {"head_per_edge": True}
        await school.train("fed", edges, rounds=8, model=model, early_stopping=rule)
        await school.cluster.until(lambda: school.done("fed") == 2, 90)
        await school.cluster["g1"].crash()
        assert (await school.finish("fed")).done == 8


@simulated
async def test_a_new_edge_that_never_answers_its_survey_holds_no_round_past_its_deadline():
    async with schooling(3) as school:
        await school.submit_graph("hog", [task("hog", 10_000)])
        await school.cluster.until(lambda: school.started("hog"), 30)
        ((busy, _),) = school.started("hog")
        free = "n1" if busy != "n1" else "n2"
        edges = {f"x@{free}": {f"a@{free}": 8}, f"z@{free}": {f"c@{busy}": 8}}
        await school.train("fed", edges, rounds=2, deadline=5, model={"head_per_edge": True})
        assert (await school.finish("fed", 100)).state == "done"
        assert (await school.records("fed"))[-1].edges.absent == {"z": "it missed the deadline"}
