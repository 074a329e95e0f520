import asyncio
import json
import threading
import time
from collections import Counter
from math import ceil
from types import SimpleNamespace

import pytest

from evalfleet.producer.planning.datasets import compute_batch_size
from evalfleet.workers.fleet.registry import JobRegistry
from evalfleet.workers.fleet.throttle import FleetThrottle
from tests.support.rows import MODEL_FLAGS, read_statuses, write_rows
from tests.support.rows_model import HttpResponse, respond_correctly
from tests.support.servers import wait_until


def has_min_interval(calls, start_time, seconds):
    """Check only a lower bound on each call's time, which a slow machine cannot violate."""
    call_times = sorted(call.time for call in calls)
    return all(call_time - start_time >= index * seconds for index, call_time in enumerate(call_times))


def block_q0_until(row_input):
    requested = threading.Event()

    def script(call):
        if call.user_message == row_input:
            requested.set()
        is_blocked = call.user_message == "q0" and not requested.wait(100)
        return HttpResponse(400, f"{row_input} was never requested") if is_blocked else respond_correctly(call)

    return script


def test_concurrency_is_maintained_across_batches_within_the_limit(model, cli):
    respond = block_q0_until("q299")
    model.script, model.delay = lambda call: wait_until(lambda: model.max_in_flight >= 12) and respond(call), 0.01
    cli("rows", write_rows(cli, 300), *MODEL_FLAGS, "-j", 12)
    assert model.max_in_flight == 12


def test_resume_after_a_kill_reuses_committed_outputs(model, anywhere):
    cli = anywhere
    model.script = lambda call: (call.verifier_data and model.released.wait() and None) or respond_correctly(call)
    process = cli.start("rows", write_rows(cli, 8), *MODEL_FLAGS)
    wait_until(lambda: len(model.verifier_inputs) == 8)
    cli.close()
    process.communicate()
    model.released.set()
    if "EVALFLEET_BROKER" in cli.env:
        cli.worker()
    assert cli("resume", "latest", "--json").json["passed"] == 8
    assert len(model.subject_inputs) == 8


def test_cancel_interrupts_hung_calls_and_keeps_committed_grades(model, cli):
    model.script = lambda call: (
        (call.user_message == "q1" and model.released.wait() and None) or respond_correctly(call)
    )
    process = cli.start("rows", write_rows(cli, 2), *MODEL_FLAGS, "--json")
    wait_until(lambda: list(cli.directory.glob("store/runs/*/batches/0/1.jsonl")))
    cli("cancel", "latest")
    results = json.loads(process.communicate()[0])
    assert (process.returncode, results["state"], results["passed"]) == (3, "cancelled", 1)
    assert read_statuses(cli) == ["pass", "error"]


@pytest.mark.long
def test_batches_spread_over_workers_within_fleet_wide_limits(model, fleet):
    # A worker runs one batch at a time, so only the second worker can reach the last row.
    model.script, model.delay = block_q0_until("q99"), 0.02
    for _ in range(2):
        fleet.worker()
    fleet("rows", write_rows(fleet, 100), *MODEL_FLAGS, "-j", 5)
    assert model.max_in_flight <= 5
    assert set(Counter(model.subject_inputs + model.verifier_inputs).values()) == {2}

    model.calls, start_time = [], time.monotonic()
    fleet("rows", write_rows(fleet, 16), *MODEL_FLAGS, "--rpm", 600)
    assert has_min_interval(model.calls, start_time, 0.1)


@pytest.mark.parametrize(
    ("trials", "workers", "batches"), [(100, 2, 4), (1000, 1, 1), (1000, 4, 4), (1000, 0, 4), (100_000, 1, 98)]
)
def test_batch_count_depends_on_trial_and_worker_counts(trials, workers, batches):
    assert ceil(trials / compute_batch_size(trials, 64, workers)) == batches


def test_rpm_limit_spaces_local_calls(model, cli):
    start_time = time.monotonic()
    cli("rows", write_rows(cli, 6), *MODEL_FLAGS, "--rpm", 300)
    assert has_min_interval(model.calls, start_time, 0.2)


def test_a_dead_workers_concurrency_share_expires(broker):
    plan = SimpleNamespace(run="r", rows_plan=SimpleNamespace(in_flight=1, per_minute=None))
    dead, live = (FleetThrottle(JobRegistry(broker.url), plan) for _ in range(2))

    async def request_share(worker, lease_ms):
        return (await worker._run_script("share", 1, 1, 0, 0, lease_ms))[0]

    async def run_scenario():
        assert [await request_share(dead, 600_000), await request_share(live, 600_000)] == [1, 0]
        async with live.activate():
            await request_share(dead, 200)
            async with live:
                pass

    asyncio.run(run_scenario())
