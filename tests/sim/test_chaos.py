"""Clusters under seeded faults. `.ci/run` and `make soak` run many more seeds."""

import pytest

from tests.sim.chaos import run_seed
from tests.sim.planted import BUGS, STORE_BUGS
from tests.sim.soak import attempt
from tests.sim.store_chaos import run_store_seed
from tests.sim.world import simulate


@pytest.mark.parametrize("seed", range(16))
def test_no_write_is_lost_no_read_is_stale_and_the_cluster_heals(seed):
    counts = simulate(run_seed(seed))
    assert counts["writes"] and counts["reads"]


@pytest.mark.parametrize("seed", range(8))
def test_no_file_is_lost_no_needed_copy_is_deleted_and_the_store_heals(seed):
    counts = simulate(run_store_seed(seed))
    assert counts["puts"] and counts["gets"]


@pytest.mark.parametrize("scenario", [run_seed, run_store_seed])
def test_a_seed_replays_exactly(scenario):
    first, again, other = (simulate(scenario(seed)) for seed in (1, 1, 9))
    assert first == again and first["trace"] != other["trace"]


@pytest.mark.parametrize("plant", BUGS | STORE_BUGS)
def test_a_planted_bug_is_found(plant, monkeypatch):
    symptom, scenario = (BUGS | STORE_BUGS)[plant], run_seed if plant in BUGS else run_store_seed
    plant(monkeypatch.setattr)
    results = (attempt(seed, scenario) for seed in range(100))
    assert symptom in next((result for result in results if isinstance(result, str)), "unnoticed")
