from evalfleet.producer.autoscale.demand import DemandEstimator, read_fleet_state
from tests.support.registries import add_run, claim_job, finish_jobs, register_workers


def compute_target(registry, *members, estimator=None):
    return (estimator or DemandEstimator(slots=4)).compute_target(read_fleet_state(registry), members)


def test_trials_share_slots_across_runs_and_each_rows_batch_needs_a_worker(registry):
    assert compute_target(registry) == 0
    add_run(registry, 5, run="a")
    add_run(registry, 2, 2, run="b")
    assert compute_target(registry) == 3
    add_run(registry, 2, run="few-rows", is_io_bound=True)
    assert compute_target(registry) == 3
    add_run(registry, 5, run="more-rows", is_io_bound=True)
    assert compute_target(registry) == 7


def test_a_job_held_by_a_dead_worker_counts_though_the_queue_is_empty(registry):
    add_run(registry, 1)
    claim_job(registry, "dead", 0)
    assert (registry.count_queued_jobs("r", "r-0"), compute_target(registry)) == (0, 1)


def test_a_job_held_by_a_live_worker_outside_the_group_does_not_count(registry):
    add_run(registry, 5)
    register_workers(registry, "laptop")
    claim_job(registry, "laptop", 0)
    assert (compute_target(registry), compute_target(registry, "laptop")) == (1, 2)


def test_a_halted_or_finished_run_needs_one_worker_for_its_summary(registry):
    add_run(registry, 100, run="halted")
    registry.halt_run("halted", "--max-cost")
    assert compute_target(registry) == 1
    registry.unregister_run(registry.get_active_run("halted"))
    add_run(registry, 2)
    finish_jobs(registry, [0, 1])
    assert compute_target(registry) == 1


def test_unservable_jobs_need_no_workers_until_the_run_is_resumed(registry):
    estimator = DemandEstimator(slots=4)
    add_run(registry, 2, 98)
    assert compute_target(registry, estimator=estimator) == 25
    register_workers(registry, "w", lacks={"r-1": ["node"]})
    assert compute_target(registry, "w", estimator=estimator) == 1
    assert "node" in estimator.rejection_reasons["r"]
    finish_jobs(registry, [0, 1])
    registry.unregister_worker("w")
    assert compute_target(registry, estimator=estimator) == 0
    add_run(registry, 0, 98)
    assert compute_target(registry, estimator=estimator) == 25


def test_a_run_on_another_store_needs_no_workers(registry):
    estimator = DemandEstimator(slots=4)
    add_run(registry, 100)
    register_workers(registry, "w", store="other", store_url="/other")
    assert compute_target(registry, "w", estimator=estimator) == 0
    assert "--store" in estimator.rejection_reasons["r"]
