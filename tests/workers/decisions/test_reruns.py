import json
import shutil

import pytest

import evalfleet
from evalfleet.workers.jobs import load_remaining_backlog
from tests.support.cli import write_files
from tests.support.gates import Gate
from tests.support.rows import write_rows
from tests.support.rows_model import RowsModel, respond_correctly

SUITE = {
    **{f"{name}/task.yaml": "prompt: p" for name in "abc"},
    **{f"{name}/verify.sh": f"test -f {name}" for name in "abc"},
}


def run_script(cli, script, **options):
    return evalfleet.run_suite(cli.suite(SUITE), agent="command", agent_cmd=["sh", "-c", script], **options)


def list_reruns(run):
    (confirmation,) = evalfleet.load_run(run.id).results.confirmations
    return [f"{rerun.case} {rerun.side} {rerun.status}" for rerun in confirmation.reruns]


@pytest.fixture
def model(api_environment, monkeypatch):
    with RowsModel() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


def test_a_baseline_reruns_both_sides_and_keeps_the_reruns_out_of_the_rates(api_environment):
    base = run_script(api_environment, "touch a b c")
    new = run_script(api_environment, "touch b c", baseline=base)
    assert list_reruns(new) == ["a new fail", "a base pass"] * 3
    assert (new.exit_code, new.results.passed, new.results.failed, len(list(new.iter_trials()))) == (1, 2, 1, 3)
    assert evalfleet.compare_runs(base, new).regressions == ["a"]

    # As after a crash between a rerun's commit and its entry in the log.
    log_path = api_environment.directory / "store/runs" / new.id / "reruns.json"
    log, keys = json.loads(log_path.read_text()), set(new.store.keys("runs/"))
    del log["confirmations"][0]["reruns"][1:]
    log_path.write_text(json.dumps(log))
    assert evalfleet.resume_run(new).exit_code == 1
    assert (len(list_reruns(new)), set(new.store.keys("runs/"))) == (6, keys)


@pytest.mark.long
def test_each_side_is_rerun_from_its_own_instructions(api_environment):
    suite = api_environment.suite(
        {"a/task.yaml": "prompt: p", "a/verify.sh": "test -f a", "a/repo/AGENTS.md": "touch a"}
    )
    options = {"agent": "command", "agent_cmd": ["sh", "-c", ". ./AGENTS.md"]}
    base = evalfleet.regrade_run(evalfleet.run_suite(suite, **options))
    new = evalfleet.run_suite(write_files(suite, {"a/repo/AGENTS.md": "true"}), **options, baseline=base)
    assert list_reruns(new) == ["a new fail", "a base pass"] * 3
    rerun = new.results.confirmations[0].reruns[1]
    assert api_environment("show", new.id, rerun.trial, "--json").json["status"] == "pass"


@pytest.mark.long
def test_a_case_that_passes_its_rerun_is_cleared(api_environment, monkeypatch):
    base = run_script(api_environment, "touch a b c")
    monkeypatch.setenv("FILES", "b c")
    new = run_script(api_environment, "touch $FILES", pass_env="FILES")
    assert (evalfleet.compare_runs(base, new).exit_code, new.results.confirmations) == (3, [])
    monkeypatch.setenv("FILES", "a b c")
    comparison = evalfleet.compare_runs(base, new, confirm=True)
    assert (comparison.exit_code, comparison.cleared, list_reruns(new)) == (0, ["a"], ["a new pass"])


@pytest.mark.long
def test_a_spent_budget_leaves_a_case_unconfirmed_until_confirm_adds_another(api_environment):
    base = run_script(api_environment, "touch a b c")
    new = run_script(api_environment, "touch b c", baseline=base, max_reruns=2)
    assert (new.exit_code, evalfleet.resume_run(new).exit_code, len(list_reruns(new))) == (3, 3, 2)
    assert (evalfleet.compare_runs(base, new, confirm=True).exit_code, len(list_reruns(new))) == (1, 6)
    assert run_script(api_environment, "touch b c", baseline=base, max_reruns=0).results.confirmations == []


@pytest.mark.long
def test_an_agent_that_was_replaced_on_the_path_is_not_rerun_as_the_base(api_environment, monkeypatch):
    programs = api_environment.directory / "bin"
    monkeypatch.setenv("PATH", f"{programs}:{api_environment.env['PATH']}")
    options = {"suite": api_environment.suite(SUITE), "agent": "command", "agent_cmd": ["my-agent"]}
    write_files(programs, {"my-agent": "#!/bin/sh\ntouch a b c"})
    base = evalfleet.run_suite(**options)
    write_files(programs, {"my-agent": "#!/bin/sh\ntrue"})
    new = evalfleet.run_suite(**options, baseline=base)
    assert {rerun.partition(" ")[2] for rerun in list_reruns(new)} == {"new fail", "base error"}
    assert evalfleet.compare_runs(base, new).regressions == ["a", "b", "c"]


def test_a_program_that_was_edited_in_place_is_confirmed_by_its_own_reruns(api_environment):
    options = {"inputs": write_rows(api_environment, 4), "cmd": ["sh", "subject.sh"], "match": "exact"}
    write_files(api_environment.directory, {"subject.sh": "tr q Q | tr 3 x"})
    base = evalfleet.run_rows(**options)
    write_files(api_environment.directory, {"subject.sh": "tr q Q | tr 0 x"})
    new = evalfleet.run_rows(**options, baseline=base)
    assert (new.exit_code, set(list_reruns(new))) == (1, {"r0 new fail", "r3 new pass"})


def test_rows_rerun_the_base_model_and_count_the_cost_up_to_max_cost(api_environment, model):
    model.script = lambda call: (
        "wrong" if (call.body["model"], call.user_message) == ("gpt-4o-mini", "q1") else respond_correctly(call)
    )
    options = {"inputs": write_rows(api_environment, 4), "match": "exact"}
    base = evalfleet.run_rows(**options, model="openai/gpt-4o")
    new = evalfleet.run_rows(**options, model="openai/gpt-4o-mini", baseline=base, max_cost=base.results.cost / 4)
    assert (new.exit_code, list_reruns(new)) == (3, ["r1 new fail", "r1 base pass"])
    with pytest.raises(evalfleet.UsageError, match="--max-cost"):
        evalfleet.compare_runs(base, new, confirm=True)
    new = evalfleet.resume_run(new, max_cost=1)
    assert (new.exit_code, len(model.calls), new.results.trials) == (1, 4 + 4 + 6, 4)
    planned_cost = sum(trial["cost"] for trial in new.iter_trials())
    assert new.results.cost == pytest.approx(planned_cost * 7 / 4 + base.results.cost * 3 / 4)


def test_confirm_needs_the_new_run_in_the_store(api_environment):
    base, new = (run_script(api_environment, script) for script in ("touch a", "true"))
    moved = shutil.move(api_environment.directory / "store/runs" / new.id, "moved")
    with pytest.raises(evalfleet.UsageError, match="--store"):
        evalfleet.compare_runs(base, f"./{moved}", confirm=True)
    with pytest.raises(evalfleet.UsageError, match="--confirm"):
        evalfleet.compare_runs(base, base, max_cost=1)


def test_a_detached_run_confirms_on_the_fleet_and_a_resume_continues_its_reruns(fleet, api_environment):
    gate = Gate(fleet)
    fleet.worker("--slots", "1")
    base = run_script(fleet, f"touch a b c; {gate.name}", task="a", detach=True)
    gate.wait_for_blocked()[0].kill()
    assert base.wait().passed == 1
    new = run_script(fleet, "true", task="a", baseline=base, detach=True)
    gate.wait_for_blocked()  # the first rerun of the base
    assert (new.results.state, list_reruns(new)) == ("running", ["a new fail"])
    evalfleet.cancel_run(new)
    assert evalfleet.load_run(new.id).exit_code == 3
    gate.open()
    resumed = evalfleet.resume_run(new, detach=True)
    resumed.wait()
    assert (resumed.exit_code, list_reruns(new)) == (1, ["a new fail", "a base pass"] * 3)
    assert not load_remaining_backlog(new.store, new.plan).jobs


@pytest.mark.long
def test_confirm_reruns_the_uploaded_programs_of_rows_on_the_fleet(fleet, api_environment):
    fleet.worker("--slots", "1")
    options = {"inputs": write_rows(fleet, 2), "cmd": ["sh", "subject.sh"], "match": "exact"}
    runs = []
    for script in ("tr q Q", "tr q0 Qx"):
        write_files(fleet.directory, {"subject.sh": script})
        runs.append(evalfleet.run_rows(**options))
    assert evalfleet.compare_runs(*runs, confirm=True).regressions == ["r0"]
    assert list_reruns(runs[1]) == ["r0 new fail", "r0 base pass"] * 3
