"""Clusters under seeded faults. `.ci/run` and `make soak` run many more seeds."""

import pytest

from tests.sim.chaos import run_seed
from tests.sim.planted import BUGS
from tests.sim.soak import attempt
from tests.sim.world import simulate


@pytest.mark.parametrize("seed", range(16))
def test_no_write_is_lost_no_read_is_stale_and_the_cluster_heals(seed):
    counts = simulate(run_seed(seed))
    assert counts["writes"] and counts["reads"]


def test_a_seed_replays_exactly():
    first, again, other = (simulate(run_seed(seed)) for seed in (1, 1, 9))
    assert first == again and first["trace"] != other["trace"]


@pytest.mark.parametrize("plant, symptom", BUGS.items(), ids=[bug.__name__ for bug in BUGS])
def test_a_planted_bug_is_found(plant, symptom, monkeypatch):
    plant(monkeypatch.setattr)
    results = map(attempt, range(100))
    assert symptom in next((result for result in results if isinstance(result, str)), "unnoticed")
