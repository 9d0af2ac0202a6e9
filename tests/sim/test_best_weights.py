"""Which weights a training keeps as its best, and when it stops early, as clients come and go."""

import pytest
from msgspec.structs import replace

from shoal.actors.federation.checkpoints import CheckpointStore
from shoal.actors.federation.formats.rounds import GLOBAL, BestScore, EvalCounts
from tests.sim.trainings import schooling
from tests.sim.world import simulated

BY_ACCURACY = {"best": "accuracy", "cloud": {"test": 1}}
# Together they take the model's number from 0 towards 55. Alone, a takes it towards 10.
TWO_SITES = {"x@n1": {"a@n1": 10, "b@g1": 61}}


def grade_two_sites(school):
    """Any model gets a's one class right. Only a high number gets b's classes right."""
    school.hits = {"a": lambda _: 10, "b": int}


async def stop_guest_after(school, rounds):
    await school.cluster.until(lambda: school.done("fed") >= rounds, 200)
    await school.cluster["g1"].crash()


def last_round_with(records, clients):
    return max(
        r.number for r in records[1:] if r.counts_by_split[GLOBAL]["test"].clients == clients
    )


async def registered_number(school):
    (model,) = await school.models("fed")
    return float((await school.read(model.weights))["w"][0])


@simulated
async def test_a_perfect_score_without_a_client_does_not_replace_the_best():
    async with schooling(1) as school:
        school.add_guest("g1")
        grade_two_sites(school)
        await school.train("fed", TWO_SITES, rounds=14, evaluation=BY_ACCURACY, personal_mix=0.5)
        await stop_guest_after(school, 6)
        assert (await school.finish("fed")).state == "done"
        records = await school.records("fed")
        for whose in (GLOBAL, "x"):
            best = records[-1].state.best[whose]["test"]
            assert best.round == last_round_with(records, clients=2) == 6
            assert (await school.read(best.weights))["w"] > 50
        assert await registered_number(school) > 50 > await school.number("fed")
        # The best was evaluated again only once, when the clients changed.
        assert {at for _, at, number in school.evaluations if at > 6 and number > 50} == {7}


@simulated
async def test_a_client_that_returns_finds_the_best_of_before_and_lets_it_be_beaten():
    async with schooling(1) as school:
        school.add_guest("g1")
        grade_two_sites(school)
        school.seconds = {"a": 3}
        await school.train("fed", TWO_SITES, rounds=20, evaluation=BY_ACCURACY)
        await stop_guest_after(school, 3)
        await school.cluster.until(lambda: school.done("fed") >= 8, 200)
        school.cluster["g1"].boot()
        await school.finish("fed")
        records = (await school.records("fed"))[1:]
        back = next(r for r in records[8:] if r.counts_by_split[GLOBAL]["test"].clients == 2)
        assert back.state.best[GLOBAL]["test"].round == 3
        assert records[-1].state.best[GLOBAL]["test"].round == 20


@pytest.mark.parametrize(
    ("hits_at_b", "is_replaced"), [(int, True), (lambda n: 61 - int(n), False)]
)
@simulated
async def test_when_a_client_joins_the_best_is_evaluated_there_too(hits_at_b, is_replaced):
    async with schooling(1) as school:
        school.hits, school.seconds = {"a": lambda _: 10, "b": hits_at_b}, {"a": 3}
        edges = {"x@n1": {"a@n1": 10}, "y@g1": {"b@g1": 61}}
        await school.train("fed", edges, rounds=8, evaluation={"cloud": {"validation": 1}})
        await school.cluster.until(lambda: school.done("fed") >= 3, 200)
        school.add_guest("g1")
        await school.finish("fed")
        assert (await registered_number(school) > 10) == is_replaced


@simulated
async def test_losing_a_small_client_does_not_hold_back_a_model_that_is_better_anyway():
    async with schooling(1) as school:
        school.add_guest("g1")
        school.hits = {"a": int, "b": lambda _: 2}
        edges = {"x@n1": {"a@n1": 100, "b@g1": 2}}
        await school.train("fed", edges, rounds=6, evaluation=BY_ACCURACY)
        await stop_guest_after(school, 1)
        await school.finish("fed")
        assert await registered_number(school) == await school.number("fed") > 95


@simulated
async def test_a_draw_of_an_easy_client_does_not_make_worse_weights_the_best():
    async with schooling(1) as school:
        school.hits = {"a": lambda _: 10, "b": lambda number: 61 - int(number)}
        edges, evaluation = {"x@n1": {"a@n1": 10, "b@n1": 61}}, BY_ACCURACY | {"fraction": 0.5}
        await school.train("fed", edges, rounds=8, evaluation=evaluation)
        await school.finish("fed")
        assert {name for name, at, _ in school.evaluations if at > 1} == {"a", "b"}
        assert (await school.records("fed"))[-1].state.best[GLOBAL]["test"].round == 1


@pytest.mark.parametrize("tier", ["cloud", "edge"])
@simulated
async def test_draws_of_unlike_clients_do_not_stop_a_training_that_improves(tier):
    async with schooling(1) as school:
        # Each step gets more right at both, but a's accuracy is always the higher.
        school.hits = {"a": lambda n: 500 + int(n / 2), "b": lambda n: int(n / 4)}
        await school.train(
            "fed",
            {"x@n1": {"a@n1": 1000, "b@n1": 1000}},
            seed=1,
            evaluation={tier: {"test": 1}, "fraction": 0.5},
            early_stopping={tier: {"split": "test", "metric": "accuracy", "patience": 1}},
            **({"rounds": 6} if tier == "cloud" else {"rounds": 1, "edge_rounds": 6}),
        )
        await school.finish("fed")
        assert {name for name, *_ in school.evaluations} == {"a", "b"}
        assert len(school.lessons) == 2 * 6


@simulated
async def test_a_client_that_goes_during_a_reevaluation_leaves_it_fair(monkeypatch):
    def counts(client, samples, number, classes):
        rounds = [at for name, at, _ in school.evaluations if name == client]
        is_unreadable = client == "c" and rounds.count(2) > 1
        return (
            EvalCounts(0, 0, samples, 0, (0, 0), (0, 0), (0, 0))
            if is_unreadable
            else plain(client, samples, number)
        )

    async with schooling(1) as school:
        plain = school.counts
        monkeypatch.setattr(school, "counts", counts)
        school.hits, school.seconds = {"a": int, "b": lambda _: 1, "c": lambda _: 1}, {"a": 20}
        edges = {"x@n1": {"a@n1": 100, "c@n1": 1}, "y@g1": {"b@g1": 1}}
        await school.train("fed", edges, rounds=2, evaluation=BY_ACCURACY)
        await school.cluster.until(lambda: school.done("fed") == 1, 200)
        school.add_guest("g1")
        await school.finish("fed")
        # The new weights, the best alone, and then both in one request.
        numbers = [number for name, at, number in school.evaluations if (name, at) == ("a", 2)]
        assert [number > 60 for number in numbers] == [True, False, False, True]
        assert (await school.records("fed"))[-1].state.best[GLOBAL]["test"].round == 2


@simulated
async def test_a_personal_model_is_evaluated_only_at_its_own_edge():
    async with schooling(1) as school:
        school.add_guest("g1")
        edges = {"x@n1": {"a@n1": 10, "b@g1": 10}, "y@n1": {"c@n1": 1000}}
        await school.train("fed", edges, {"x": {"personal_mix": 1}}, rounds=3)
        await stop_guest_after(school, 1)
        await school.finish("fed")
        # The personal model of round 1 is 5, and the global ones are in the hundreds.
        assert ("a", 2, 5) in school.evaluations
        assert min(number for name, _, number in school.evaluations if name == "c") > 400


@simulated
async def test_early_stopping_keeps_its_reference_when_a_client_goes():
    async with schooling(1) as school:
        school.add_guest("g1")
        grade_two_sites(school)
        stopping = {"cloud": {"split": "test", "metric": "accuracy", "patience": 3}}
        # The best weights go by another metric, so only early stopping needs those of round 3.
        school.target, evaluation = 0, {"best": "loss", "cloud": {"test": 1}}
        await school.train(
            "fed", TWO_SITES, rounds=30, evaluation=evaluation, early_stopping=stopping
        )
        await stop_guest_after(school, 3)
        job = await school.finish("fed")
        state = (await school.records("fed"))[-1].state
        assert (job.state, job.done, state.ending) == ("done", 6, "early stopping")
        assert state.stop_reference.round == 3
        assert await school.read(state.stop_reference.weights)


@simulated
async def test_a_best_from_a_record_without_counts_by_client_is_kept(monkeypatch):
    async def resume_as_released(checkpoint_store):
        record = await resume(checkpoint_store)
        if record is None:
            return None
        best = record.state.best[GLOBAL]["test"]
        best_score = BestScore(best.best_score.score, best.best_score.cohort)
        bests = {GLOBAL: {"test": replace(best, best_score=best_score)}}
        resumed_at.append(record.number)
        return replace(record, state=replace(record.state, best=bests))

    resume, resumed_at = CheckpointStore.resume, []
    monkeypatch.setattr(CheckpointStore, "resume", resume_as_released)
    async with schooling(1) as school:
        school.add_guest("g1")
        grade_two_sites(school)
        await school.train("fed", TWO_SITES, rounds=8, evaluation=BY_ACCURACY)
        await stop_guest_after(school, 3)
        await school.cluster["n1"].crash()
        school.cluster["n1"].boot()
        await school.finish("fed")
        assert resumed_at == [3]
        assert (await school.records("fed"))[-1].state.best[GLOBAL]["test"].round == 3
