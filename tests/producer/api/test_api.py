import asyncio
import csv
import io
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import evalfleet
from tests.support.cli import write_files

SUITE = {
    "add/task.yaml": "{prompt: p, tags: [math, easy]}",
    "add/verify.sh": "test -f done",
    "add/solutions/reference.sh": "touch done",
}
ROWS = '{"id": "a", "input": "x", "expected": "x"}\n{"id": "b", "input": "y", "expected": "z"}\n'


@pytest.fixture
def suite(api_environment):
    return write_files(api_environment.directory / "suite", SUITE)


def test_it_runs_in_a_thread_with_an_event_loop_and_neither_prints_nor_handles_signals(suite, capfd):
    async def run_in_cell():
        run = evalfleet.run_suite(suite, agent=["reference", "noop"], trials=2, timeout=30, on_progress=updates.append)
        (suite / "rows.jsonl").write_text(ROWS)
        return run, evalfleet.run_rows(suite / "rows.jsonl", cmd=["cat"], match="exact")

    updates, handlers = [], [signal.getsignal(number) for number in signal.Signals]
    with ThreadPoolExecutor(1) as executor:
        run, rows = executor.submit(asyncio.run, run_in_cell()).result()
    assert (run.results.passed, run.results.failed, run.exit_code) == (2, 2, 1)
    assert [(record["case"], record["status"]) for record in rows.iter_trials()] == [("a", "pass"), ("b", "fail")]
    assert (updates[-1].run, updates[-1].done, updates[-1].trials) == (run.id, 4, 4)
    assert capfd.readouterr() == ("", "")
    assert [signal.getsignal(number) for number in signal.Signals] == handlers
    assert evalfleet.load_run("latest").id == rows.id


def test_trials_and_comparisons_equal_those_of_the_command_line(suite, api_environment):
    base, new = evalfleet.run_suite(suite, agent="reference"), evalfleet.run_suite(suite, agent="noop")
    (record,) = new.iter_trials()
    (line,) = csv.DictReader(io.StringIO(api_environment("report", new.id, "--csv").out))
    assert list(line) == list(record)
    assert (record["arm"], record["tags"], line["tags"]) == ("noop", ["math", "easy"], "math,easy")
    comparison = evalfleet.compare_runs(base, new)
    assert (comparison.regressions, comparison.exit_code) == (["add"], 1)
    assert (
        json.loads(json.dumps(comparison.to_dict())) == api_environment("diff", base.id, new.id, "--json", code=1).json
    )
    assert evalfleet.run_suite(suite, agent="noop", baseline=new).exit_code == 0


def test_a_regrade_uses_the_store_of_its_run_and_the_plan_is_immutable(suite, tmp_path):
    run = evalfleet.run_suite(suite, agent="noop", store=tmp_path / "other")
    (suite / "add/verify.sh").write_text("true")
    regrade = evalfleet.regrade_run(run)
    assert (regrade.results.passed, regrade.store.url, run.results.passed) == (1, run.store.url, 0)
    assert evalfleet.calibrate_suite(suite).exit_code == 1
    for record, name in ((run.plan, "repeats"), (run.plan.options, "timeout"), (run.plan.gate, "fail_under")):
        with pytest.raises(pydantic.ValidationError):
            setattr(record, name, 1)


@pytest.mark.parametrize("state", ["incomplete", "cancelled"])
def test_an_interrupted_or_cancelled_run_can_be_resumed_by_the_same_process(suite, state, monkeypatch):
    def stop(status):
        if state == "incomplete":
            raise KeyboardInterrupt
        if canceller.ident is None:
            canceller.start()

    canceller = threading.Thread(target=evalfleet.cancel_run, args=["latest"])
    monkeypatch.setenv("DELAY", "600")
    options = {"agent": "command", "agent_cmd": ["sh", "-c", "sleep $DELAY; touch done"], "pass_env": "DELAY"}
    try:
        run = evalfleet.run_suite(suite, **options, on_progress=stop)
        canceller.join()
    except evalfleet.RunInterrupted as interruption:
        run = interruption.run
    assert (run.results.state, run.get_status().state, run.exit_code) == (state, state, 3)
    monkeypatch.setenv("DELAY", "0")
    assert evalfleet.resume_run(run).results.passed == 1


def test_a_detached_run_is_followed_to_its_end(suite, fleet, monkeypatch):
    for name, value in fleet.env.items():
        monkeypatch.setenv(name, value)
    run = evalfleet.run_suite(suite, agent="reference", trials=2, detach=True)
    assert (run.results.state, run.exit_code, len(run.get_status().warnings)) == ("running", 3, 1)
    fleet.worker()
    assert (run.wait().passed, run.exit_code) == (2, 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"agent": "nobody"},
        {"agent": 3},
        {"agent": "noop", "trails": 3},
        {"agent": "noop", "trials": 0},
        {"agent": "noop", "trials": "3"},
        {"agent": "noop", "trials": None},
        {"agent": "noop", "k": 2},
        {"agent": "noop", "fail_under": float("nan")},
        {"agent": "noop", "max_cost": float("inf")},
        {"agent": "noop", "timeout": "soon"},
        {"agent": "noop", "timeout": -1},
        {"agent": "noop", "task": []},
        {"agent": "noop", "detach": True},
        {"agent": "noop", "store": ""},
        {"agent": "noop", "baseline": "missing"},
        {"agent": "command", "agent_cmd": []},
    ],
)
def test_bad_input_raises_usage_error_and_starts_no_run(suite, options):
    with pytest.raises(evalfleet.UsageError):
        evalfleet.run_suite(suite, **options)
    assert not os.path.exists(f"{os.environ['EVALFLEET_STORE']}/runs")
