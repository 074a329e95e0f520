"""Recovery from failures that could block a fleet run indefinitely or leak a worker's disk space."""

import json
import shutil
import signal

import psutil
import pytest

from evalfleet.workers.fleet.registry import SUMMARY_JOB
from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.gates import TASK, Gate, kill_slot, signal_worker
from tests.support.servers import wait_until


@pytest.fixture
def fleet(cli, broker):
    """Use a directory store, which a test can corrupt."""
    cli.env["EVALFLEET_BROKER"] = broker.url
    return cli


def enqueue_run(fleet, script="true", *arguments):
    return fleet("run", fleet.suite(TASK), *build_shell_agent_flags(script), *arguments, "--detach").out.strip()


def expire_leases(registry, run):
    """Expire the leases of `run` now. Return True once the run has left Redis."""
    if jobs := registry.redis.zrange(f"ef:{run}:leases", 0, -1):
        registry.redis.zadd(f"ef:{run}:leases", dict.fromkeys(jobs, 0), xx=True)
    registry.redis.delete(f"ef:{run}:summary")
    return not registry.list_runs()


@pytest.mark.long
def test_a_summary_that_keeps_failing_ends_the_wait_with_its_cause(fleet, registry):
    run = enqueue_run(fleet)
    report_path = fleet.directory / f"store/runs/{run}/RESULTS.md"
    report_path.mkdir()
    registry.redis.hset(f"ef:{run}:deaths", SUMMARY_JOB, 2)
    worker = fleet.worker()
    wait_until(lambda: "cannot write" in worker.log_path.read_text())
    wait_until(lambda: expire_leases(registry, run))
    assert fleet("status", run, "--json").json["state"] == "incomplete"
    assert "RESULTS.md" in fleet("status", run, "--wait", code=3).err
    report_path.rmdir()
    assert fleet("status", run, "--wait", "--json").json["passed"] == 1
    assert report_path.is_file()


def test_a_run_deleted_from_the_store_leaves_the_fleet(fleet, registry):
    run = enqueue_run(fleet)
    shutil.rmtree(fleet.directory / "store/runs" / run)
    registry.redis.hset(f"ef:{run}:deaths", mapping={0: 3, SUMMARY_JOB: 2})
    fleet.worker()
    wait_until(lambda: expire_leases(registry, run))


def test_workers_keep_serving_a_store_that_was_emptied(fleet):
    fleet.worker()
    fleet("run", fleet.suite(TASK), "--agent", "noop")
    (fleet.directory / "store").rename(fleet.directory / "old-store")  # atomically, since the worker may still write
    fleet("run", fleet.suite(TASK), "--agent", "noop")


@pytest.mark.long
def test_a_run_cancelled_while_it_had_no_worker_starts_nothing_later(fleet, registry):
    run = enqueue_run(fleet, "true", "--trials", "5")
    fleet("cancel", run, env={"EVALFLEET_BROKER": ""})
    fleet.worker()
    wait_until(lambda: not registry.list_runs())
    assert not list(fleet.directory.glob("store/runs/*/trials/*"))
    assert fleet("resume", run, "--json").json["passed"] == 5


def test_a_killed_slots_scratch_directory_is_removed(fleet):
    gate, scratch = Gate(fleet), fleet.directory / "scratch"
    worker = fleet.worker(env={"EVALFLEET_SCRATCH": str(scratch)})
    enqueue_run(fleet, f"touch left-behind; {gate.name}")
    (blocked,) = gate.wait_for_blocked()
    (leaked_file,) = scratch.rglob("left-behind")
    kill_slot(worker, blocked)
    wait_until(lambda: not leaked_file.exists())
    gate.open()
    worker.terminate()
    assert worker.wait(60) == 0
    assert not list(scratch.glob("*/*"))


@pytest.mark.dedicated_broker
def test_rejected_redis_writes_are_retried(fleet, registry):
    gate = Gate(fleet)
    worker = fleet.worker()
    enqueue_run(fleet, gate.name)
    gate.wait_for_blocked()
    slots = psutil.Process(worker.pid).children()
    registry.redis.config_set("min-replicas-to-write", 1)
    second = fleet.start("run", fleet.suite(TASK), "--agent", "noop", "--json")
    assert "to do on the fleet" in second.stderr.readline()
    gate.open()
    wait_until(lambda: "waiting for Redis" in worker.log_path.read_text())
    registry.redis.config_set("min-replicas-to-write", 0)
    assert json.loads(second.communicate(timeout=60)[0])["passed"] == 1
    wait_until(lambda: not registry.list_runs())
    assert psutil.Process(worker.pid).children() == slots


def test_ctrl_c_while_waiting_exits_3_and_the_run_continues(fleet, registry):
    process = fleet.start("status", enqueue_run(fleet), "--wait")
    assert "no worker is running" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 3
    assert registry.list_runs()


def test_ctrl_c_on_a_waiting_run_still_prints_json_that_names_it(fleet, registry):
    process = fleet.start("run", fleet.suite(TASK), "--agent", "noop", "--json")
    assert any("no worker is running" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    results = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, results["run"], results["state"]) == (3, registry.list_runs()[0].run, "running")


@pytest.mark.long
def test_an_agent_that_ended_while_its_worker_was_paused_is_not_committed(fleet):
    gate, paused = Gate(fleet), fleet.worker()
    run = enqueue_run(fleet, gate.name)
    (stale,) = gate.wait_for_blocked()
    signal_worker(paused, signal.SIGSTOP)
    fleet.worker("--name", "second")
    gate.wait_for_blocked(2)
    stale.kill()
    gate.wait_for_blocked(1)
    signal_worker(paused, signal.SIGCONT)
    wait_until(lambda: "gave up" in paused.log_path.read_text())
    gate.open()
    fleet("status", run, "--wait")
    assert (
        json.loads(next(fleet.directory.glob("store/runs/*/trials/*/evidence.json")).read_text())["worker"] == "second"
    )


@pytest.mark.dedicated_broker
def test_restoring_an_old_redis_snapshot_reruns_no_agent(fleet, broker, registry):
    run = enqueue_run(fleet, "true", "--trials", "3")
    registry.redis.save()
    fleet.worker()
    fleet("status", run, "--wait")
    wait_until(lambda: not registry.list_runs())
    broker.kill()
    broker.start()
    wait_until(lambda: not registry.list_runs())
    assert fleet("status", run, "--wait", "--json").json["passed"] == 3
    assert len(list(fleet.directory.glob("store/runs/*/trials/*/*/workspace.tar.zst"))) == 3


@pytest.mark.long
def test_a_worker_whose_slots_crash_at_startup_exits_3(fleet, registry):
    failing_start = "import celery.worker\ncelery.worker.WorkController.start = lambda self: 1 / 0"
    site = write_files(fleet.directory / "site", {"sitecustomize.py": failing_start})
    log = fleet("worker", env={"PYTHONPATH": str(site)}, code=3).err
    assert "ZeroDivisionError" in log
    assert "this worker stops" in log
    assert registry.list_workers() == []
