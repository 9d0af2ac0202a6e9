"""Clusters under seeded faults. `.ci/run` and `make soak` run many more seeds."""

import pytest

from tests.sim.chaos import run_seed
from tests.sim.job_chaos import run_job_seed
from tests.sim.online_chaos import run_online_seed
from tests.sim.planted import (
    BUGS,
    JOB_BUGS,
    ROT_BUGS,
    SITE_BUGS,
    STORE_BUGS,
    TASK_BUGS,
    UPDATE_BUGS,
)
from tests.sim.rot_chaos import run_rot_seed
from tests.sim.site_chaos import run_site_seed
from tests.sim.soak import SCENARIOS, attempt
from tests.sim.store_chaos import run_store_seed
from tests.sim.task_chaos import run_late_commit_seed, run_task_seed
from tests.sim.training_chaos import run_training_seed
from tests.sim.update_chaos import run_update_seed
from tests.sim.world import simulate


@pytest.mark.parametrize("seed", range(8))
def test_no_write_is_lost_no_read_is_stale_and_the_cluster_heals(seed):
    counts = simulate(run_seed(seed))
    assert counts["writes"] and counts["reads"]


@pytest.mark.parametrize("seed", range(4))
def test_no_file_is_lost_no_needed_copy_is_deleted_and_the_store_heals(seed):
    counts = simulate(run_store_seed(seed))
    assert counts["puts"] and counts["gets"]


# In 19, a request for a voter's digests arrives twice.
@pytest.mark.parametrize("seed", [0, 1, 2, 19])
def test_rot_in_logs_and_snapshots_loses_no_write_and_no_file(seed):
    counts = simulate(run_rot_seed(seed))
    assert counts["rot_while_stopped"] + counts["rot_while_running"]


# In 25, a put meets one node that drains and one that is down, and the third then loses its disk.
# In 50, it meets two that drain.
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(item, marks=pytest.mark.slow) for item in (25, 50))]
)
def test_every_input_of_every_job_gets_exactly_its_own_row(seed):
    assert simulate(run_job_seed(seed))["rows"]


@pytest.mark.parametrize("seed", range(2))
def test_every_request_gets_its_own_answer_or_a_refusal_and_the_pool_heals(seed):
    assert simulate(run_online_seed(seed))["answers"]


@pytest.mark.parametrize("seed", range(2))
def test_every_graph_finishes_and_each_output_is_committed_once(seed):
    assert simulate(run_task_seed(seed))["tasks"]


@pytest.mark.parametrize("seed", range(2))
def test_every_round_is_the_average_that_its_record_describes(seed):
    assert simulate(run_training_seed(seed))["rounds"]


@pytest.mark.parametrize("seed", range(2))
def test_an_update_reuses_just_the_rows_that_it_has_and_every_input_gets_its_own(seed):
    assert simulate(run_update_seed(seed))["reused"]


@pytest.mark.parametrize("seed", range(2))
def test_sites_train_and_can_do_nothing_else_and_revoked_ones_stop(seed):
    counts = simulate(run_site_seed(seed))
    assert counts["revocations"] and counts["requests refused to sites"]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS.values())
def test_a_seed_replays_exactly(scenario):
    first, again, other = (simulate(scenario(seed)) for seed in (0, 0, 8))
    assert first == again and first["trace"] != other["trace"]


SUITES = (
    (BUGS, run_seed),
    (STORE_BUGS, run_store_seed),
    (ROT_BUGS, run_rot_seed),
    (JOB_BUGS, run_job_seed),
    (UPDATE_BUGS, run_update_seed),
    (TASK_BUGS, run_task_seed),
    (SITE_BUGS, run_site_seed),
)


# The search for these begins at a seed that has found them, to save time.
LATE_SEEDS = {
    "chunk_checksum_is_ignored": 5,
    "commit_is_counted_from_an_older_term": 45,
    "lost_task_is_forgotten": 1,
    "repeated_order_is_carried_out": 22,
    "repeated_write_is_applied_again": 102,
    "two_copies_always_do": 20,
}
# Fewer than one random seed in 70 brings about what these need.
DIRECTED_SCENARIOS = {"second_run_is_committed_too": run_late_commit_seed}


def test_a_second_runs_end_that_comes_late_changes_no_output():
    simulate(run_late_commit_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("plant", [plant for bugs, _ in SUITES for plant in bugs])
def test_a_planted_bug_is_found(plant, monkeypatch):
    symptom, scenario = next((bugs[plant], run) for bugs, run in SUITES if plant in bugs)
    scenario = DIRECTED_SCENARIOS.get(plant.__name__, scenario)
    plant(monkeypatch.setattr)
    first = LATE_SEEDS.get(plant.__name__, 0)
    results = (attempt(seed, scenario) for seed in range(first, first + 100))
    assert symptom in next((result for result in results if isinstance(result, str)), "unnoticed")
