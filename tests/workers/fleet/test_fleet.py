import signal

import psutil
import pytest

from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.gates import TASK, Gate, kill_slot, signal_worker
from tests.support.registries import wait_for_workers
from tests.support.servers import wait_until


@pytest.fixture
def gate(fleet):
    return Gate(fleet)


def enqueue_run(fleet, script, *arguments, files=None):
    return fleet(
        "run", fleet.suite(TASK | (files or {})), *build_shell_agent_flags(script), *arguments, "--detach", "--json"
    ).json


def wait_for_results(fleet, run, code=0):
    return fleet("status", run["run"], "--wait", "--json", code=code).json


def count_attempts(fleet, minio):
    prefix = fleet.env["EVALFLEET_STORE"].removeprefix(f"s3://{minio.bucket}/")
    objects = minio.client.list_objects_v2(Bucket=minio.bucket, Prefix=prefix)["Contents"]
    return sum(item["Key"].endswith("workspace.tar.zst") for item in objects)


def expire_lease(registry, run):
    """Expire the lease of job 0 now."""
    registry.redis.zadd(f"ef:{run['run']}:leases", {0: 0}, xx=True)


@pytest.mark.long
def test_a_run_with_no_worker_warns_waits_and_can_be_followed_from_the_store_alone(fleet, registry):
    started = fleet("run", fleet.suite(TASK), "--agent", "noop", "--trials", "3", "--detach", "--json")
    assert "no worker is running" in started.err
    assert fleet("status", "latest", "--json").json["state"] == "running"
    fleet.worker()
    assert fleet("status", "latest", "--wait", "--json", env={"EVALFLEET_BROKER": ""}).json["passed"] == 3
    wait_until(lambda: not registry.list_runs())
    wait_until(lambda: not registry.redis.keys("ef:q:*"))


@pytest.mark.long
def test_a_worker_with_threads_spawns_its_children_and_restarts_one(fleet, gate):
    start_thread = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    worker = fleet.worker(
        env={"PYTHONPATH": str(write_files(fleet.directory / "site", {"sitecustomize.py": start_thread}))}
    )
    run = enqueue_run(fleet, gate.name)
    (blocked,) = gate.wait_for_blocked()
    assert ["-c" in child.cmdline() for child in psutil.Process(worker.pid).children()] == [True] * 3
    kill_slot(worker, blocked)
    gate.open()
    assert wait_for_results(fleet, run)["passed"] == 1
    worker.terminate()
    assert worker.wait(60) == 0
    assert f"INFO {run['run']} t.command.1" in worker.log_path.read_text()


@pytest.mark.long
def test_the_chord_fires_the_summary_and_messages_hold_only_ids(fleet, registry):
    run = enqueue_run(fleet, "echo words of the agent", "--trials", "2")
    (queue,) = registry.list_runs()[0].queues
    assert ["words" in message for message in registry.redis.lrange(f"{queue}#1", 0, -1)] == [False, False]
    registry.redis.set(f"ef:{run['run']}:summary", "blocks the maintenance loop's summary message")
    fleet.worker()
    wait_until(lambda: not registry.list_runs())
    assert wait_for_results(fleet, run)["passed"] == 2


def test_a_draining_worker_writes_the_summary_of_the_run_that_it_finishes(fleet, gate, registry):
    worker = fleet.worker()
    enqueue_run(fleet, gate.name)
    gate.wait_for_blocked()
    wait_for_workers(registry)
    worker.terminate()
    wait_for_workers(registry, draining=True)
    gate.open()
    assert worker.wait(60) == 0
    assert fleet("status", "latest", "--json").json["state"] == "finished"


@pytest.mark.long
def test_a_waiting_command_writes_the_summary_when_no_worker_is_left(fleet):
    fleet("run", fleet.suite(TASK), "--agent", "noop", env={"EVALFLEET_BROKER": ""})
    assert fleet("resume", "latest", "--json").json["state"] == "finished"


@pytest.mark.long
def test_a_busy_slot_prefetches_nothing_and_renews_its_lease(fleet, gate, registry, minio, lease_seconds):
    worker = fleet.worker()
    run = enqueue_run(fleet, gate.name, "--trials", "3")
    first = gate.wait_for_blocked()
    wait_for_workers(registry)
    fleet_status = fleet("fleet", "--json").json
    assert fleet_status["workers"][0]["trials"] == [f"{run['run']}/t.command.1"]
    assert fleet_status["queues"][0]["waiting"] == 2
    fleet.worker("--slots", "3")
    gate.wait_for_blocked(3)
    leases_key = f"ef:{run['run']}:leases"
    deadline_ms = registry.redis.zscore(leases_key, 0)
    wait_until(lambda: registry.redis.zscore(leases_key, 0) > deadline_ms + 1200 * lease_seconds)
    assert len(gate.list_blocked()) == 3
    assert first[0].is_running()
    gate.open()
    assert (wait_for_results(fleet, run)["passed"], count_attempts(fleet, minio)) == (3, 3)
    assert "restarting" not in worker.log_path.read_text()


def test_a_worker_that_dies_while_grading_does_not_run_the_agent_again(fleet, gate, minio):
    first_worker = fleet.worker()
    run = enqueue_run(fleet, "true", files={"t/verify.sh": gate.name})
    (grader,) = gate.wait_for_blocked()
    fleet.worker()
    first_worker.kill()
    gate.wait_for_blocked(exclude=[grader])
    wait_until(lambda: grader not in gate.list_blocked())
    gate.open()
    assert (wait_for_results(fleet, run)["passed"], count_attempts(fleet, minio)) == (1, 1)


@pytest.mark.long
def test_a_resumed_worker_with_an_expired_lease_kills_its_sandbox(fleet, gate, registry, minio):
    paused = fleet.worker()
    run = enqueue_run(fleet, gate.name)
    (stale,) = gate.wait_for_blocked()
    signal_worker(paused, signal.SIGSTOP)
    expire_lease(registry, run)
    fleet.worker()
    gate.wait_for_blocked(2)
    signal_worker(paused, signal.SIGCONT)
    assert stale not in gate.wait_for_blocked(1)
    assert registry.get_expiration_count(run["run"], 0) == 0
    gate.open()
    assert (wait_for_results(fleet, run)["passed"], count_attempts(fleet, minio)) == (1, 1)


def test_a_trial_that_kills_its_worker_three_times_is_an_error_until_resumed(fleet, gate, registry):
    worker = fleet.worker()
    run = enqueue_run(fleet, gate.name)
    killed = []
    for _ in range(3):
        killed += gate.wait_for_blocked(exclude=killed)
        kill_slot(worker, killed[-1])
        expire_lease(registry, run)
    assert "3 workers died" in next(iter(wait_for_results(fleet, run, code=3)["error_messages"]))
    gate.open()
    assert fleet("resume", "latest", "--json").json["passed"] == 1


def test_resume_rebuilds_a_flushed_run_without_restarting_its_running_trial(fleet, gate, registry, minio):
    fleet.worker()
    files = {"u/task.yaml": "prompt: p", "u/repo/slow": "", "u/verify.sh": "true"}
    run = enqueue_run(fleet, f"test ! -e slow || {gate.name}", "--trials", "2", files=files)
    (running,) = gate.wait_for_blocked()
    registry.redis.flushall()
    assert "evalfleet resume" in fleet("status", "latest").err
    fleet("resume", "latest", "--detach")
    assert gate.list_blocked() == [running]
    gate.open()
    assert (wait_for_results(fleet, run)["passed"], count_attempts(fleet, minio)) == (4, 4)


@pytest.mark.parametrize("env", [{}, {"EVALFLEET_BROKER": ""}], ids=["through Redis", "through the store"])
def test_cancel_stops_queued_and_running_trials(fleet, gate, registry, env):
    fleet.worker()
    files = {"u/task.yaml": "prompt: p", "u/repo/slow": "", "u/verify.sh": "true"}
    run = enqueue_run(fleet, f"test ! -e slow || {gate.name}", "--trials", "5", files=files)
    gate.wait_for_blocked()
    cancelled = fleet("cancel", "latest", "--json", env=env).json
    assert (cancelled["state"], cancelled["passed"], cancelled["errors"]) == ("cancelled", 1, 0)
    gate.wait_for_blocked(0)
    wait_until(lambda: not registry.list_runs())
    assert wait_for_results(fleet, run, code=3)["state"] == "cancelled"
    gate.open()
    assert fleet("resume", "latest", "--json").json["passed"] == 10


def test_sigterm_drains_and_a_second_signal_requeues_the_trial(fleet, gate, registry):
    draining_worker, releasing_worker = fleet.worker("--name", "draining"), fleet.worker("--name", "releasing")
    run = enqueue_run(fleet, gate.name, "--trials", "3")
    gate.wait_for_blocked(2)
    wait_for_workers(registry, 2)
    for worker in (draining_worker, releasing_worker):
        signal_worker(worker, signal.SIGTERM)
    wait_for_workers(registry, 2, draining=True)
    releasing_worker.terminate()
    assert releasing_worker.wait(60) == 0
    assert list(registry.get_lease_holders(run["run"]).values()) == ["draining"]
    gate.open()
    assert draining_worker.wait(60) == 0
    assert (registry.get_counts(run["run"]).passed, registry.count_unfinished_jobs(run["run"])) == (1, 2)
    assert sum(registry.count_queued_jobs(run["run"], queue) for queue in registry.list_runs()[0].queues) == 2


@pytest.mark.long
def test_a_trial_is_routed_to_a_worker_that_satisfies_its_requirements(fleet, registry):
    fleet.worker()
    run = enqueue_run(fleet, "true", files={"u/task.yaml": "prompt: p\nrequires: rare", "u/verify.sh": "rare"})
    wait_until(lambda: "no worker has rare" in fleet("status", "latest").err and registry.get_counts(run["run"]).passed)
    fleet.add_to_path(write_files(fleet.directory / "tools", {"rare": "#!/bin/sh"}))
    fleet.worker()
    assert wait_for_results(fleet, run)["passed"] == 2


def test_a_worker_without_a_sandbox_takes_no_live_agent(fleet):
    fleet.worker(env={"EVALFLEET_SANDBOX": "process"})
    enqueue_run(fleet, "true")
    wait_until(lambda: "no worker has bubblewrap" in fleet("status", "latest").err)
    assert fleet("status", "latest", "--json").json["passed"] == 0


def test_a_worker_on_another_store_refuses_the_run(fleet, registry, minio):
    worker = fleet.worker("--store", minio.create_store_url())
    run = enqueue_run(fleet, "true")
    wait_for_workers(registry)
    assert "which is not the run's" in fleet("status", "latest").err
    wait_until(lambda: f"refusing run {run['run']}" in worker.log_path.read_text())


def test_a_large_run_does_not_starve_a_small_one(fleet, registry):
    large = enqueue_run(fleet, "sleep 0.2", "--trials", "10000")
    fleet.worker()
    assert fleet("run", fleet.suite(TASK), "--agent", "noop", "--trials", "2", "--json").json["passed"] == 2
    assert registry.count_unfinished_jobs(large["run"]) > 9000
