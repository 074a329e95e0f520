import os

import pytest

from evalfleet.producer.planning import suite_plan
from evalfleet.records.plan import Arm, RunOptions
from evalfleet.runs.lookup import load_results
from evalfleet.settings import Settings
from evalfleet.store import layout, open_store
from evalfleet.workers import aggregate
from evalfleet.workers.jobs import run_job
from evalfleet.workers.runtime.cache import Cache
from evalfleet.workers.runtime.machine import open_machine
from evalfleet.workers.runtime.workload import JobControl


@pytest.fixture
def machine_and_plan(cli, monkeypatch):
    monkeypatch.setenv("PATH", cli.env["PATH"])
    suite = suite_plan.read_suite(cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "test -f a"}))
    options = RunOptions(agent_cmd=["sh", "-c", "date +%N > a"])
    store, settings = open_store(cli.env["EVALFLEET_STORE"]), Settings()
    draft = suite_plan.draft_plan(suite, suite.tasks, [Arm(agent="command")], options, settings.limits)
    plan = suite_plan.upload_suite(store, suite, draft.replace(repeats=2))
    with open_machine(store, settings, 1, sandbox_ack=False) as machine:
        yield machine, plan


def test_concurrent_attempts_both_grade_the_committed_evidence(machine_and_plan):
    machine, plan = machine_and_plan
    key = layout.get_trial_key(plan.run, "t.command.1", layout.EVIDENCE)
    calls = []

    def run_concurrent_attempt():
        if not calls:
            calls.append(run_job(machine, plan, 0, JobControl(lambda: None)))
            calls.append(machine.store.get(key))

    late_result = run_job(machine, plan, 0, JobControl(run_concurrent_attempt))
    assert len([name for name in machine.store.keys("runs/") if name.endswith(layout.WORKSPACE)]) == 2
    assert [late_result, machine.store.get(key)] == calls


def test_an_older_aggregation_never_replaces_a_newer_one(machine_and_plan, monkeypatch):
    machine, plan = machine_and_plan
    store, write_reports = machine.store, aggregate.render_report_files
    run_job(machine, plan, 0, JobControl(lambda: None))

    def run_newer_aggregation(*arguments):
        monkeypatch.setattr(aggregate, "render_report_files", write_reports)
        run_job(machine, plan, 1, JobControl(lambda: None))
        aggregate.aggregate_run(store, plan)
        return write_reports(*arguments)

    monkeypatch.setattr(aggregate, "render_report_files", run_newer_aggregation)
    aggregate.aggregate_run(store, plan)
    assert (load_results(store, plan.run).state, load_results(store, plan.run).passed) == ("finished", 2)
    assert b"2 passed" in store.get(layout.get_run_key(plan.run, "RESULTS.md"))


def test_the_cache_evicts_the_oldest_directory_that_is_not_in_use(tmp_path):
    cache = Cache(tmp_path / "cache", max_bytes=350_000)

    def open_directory(name):
        return cache.open_directory(name, lambda path: (path / "f").write_bytes(os.urandom(100_000)), lambda: None)

    with open_directory("open"):
        for name in "abcde":
            with open_directory(name):
                pass
    assert {path.parent.name for path in cache.root.glob("*/f")} == {"open", "e"}


def test_a_failing_setup_runs_three_times_for_all_trials_together(cli):
    attempt_log = cli.directory / "tries"
    suite = cli.suite({"t/task.yaml": f"prompt: p\nsetup: echo >> {attempt_log}; false", "t/verify.sh": "true"})
    arguments = "run", suite, "--agent", "noop", "--trials", "20", "--json"
    env = {"EVALFLEET_SANDBOX": "process", "EVALFLEET_LEASE": "1s"}  # the lease sets the retry delays
    assert cli(*arguments, code=3, env=env).json["errors"] == 20
    assert attempt_log.read_text() == "\n" * 3
