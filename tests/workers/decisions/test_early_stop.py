import pytest

import evalfleet
from tests.support.gates import Gate
from tests.support.rows import write_rows
from tests.support.rows_model import respond_correctly

SUITE = {
    f"t{number}/{name}": content
    for number in range(6)
    for name, content in {
        "task.yaml": "prompt: p",
        "verify.sh": "test -f done",
        "solutions/reference.sh": "touch done",
    }.items()
}


@pytest.mark.long
def test_a_decided_run_is_finished_and_neither_resume_nor_regrade_adds_a_trial(api_environment):
    run = evalfleet.run_suite(api_environment.suite(SUITE), agent="reference,noop", trials=20, early_stop=True, jobs=1)
    results, (effect,) = run.results, run.results.effects
    assert (results.state, results.stopped_early, effect.decision) == ("finished", True, "worse")
    assert (results.trials, results.passed, results.failed) == (14, 7, 7)
    assert effect.interval[1] < 0
    assert results.sequential_tests[0].trajectory[-1].worse >= results.sequential_tests[0].worse_threshold
    keys = set(run.store.keys("runs/"))
    assert (evalfleet.resume_run(run).results.trials, set(run.store.keys("runs/"))) == (14, keys)
    regraded = evalfleet.regrade_run(run).results
    assert (regraded.state, regraded.trials, regraded.errors) == ("finished", 14, 0)


@pytest.mark.long
def test_a_run_stops_on_a_drop_from_its_baseline(api_environment):
    suite = api_environment.suite(SUITE)
    base = evalfleet.run_suite(suite, agent="reference", trials=2)
    new = evalfleet.run_suite(suite, agent="noop", trials=2, baseline=base, early_stop=True, jobs=1)
    assert (new.exit_code, new.results.stopped_early, new.results.trials) == (1, True, 6)
    assert evalfleet.compare_runs(base, new).pairs[0]["significant_drop"]


def test_early_stop_needs_a_comparison(api_environment):
    with pytest.raises(evalfleet.UsageError, match="--baseline"):
        evalfleet.run_suite(api_environment.suite(SUITE), agent="noop", early_stop=True)


def test_a_detached_run_stops_on_the_fleet_with_the_evidence_from_before_a_resume(fleet, api_environment):
    gate = Gate(fleet)
    fleet.worker("--slots", "1")
    options = {"agent": "reference,command", "agent_cmd": ["sh", "-c", gate.name], "trials": 20, "early_stop": True}
    run = evalfleet.run_suite(fleet.suite(SUITE), **options, detach=True)
    (first,) = gate.wait_for_blocked()
    first.kill()
    gate.wait_for_blocked(exclude=[first])
    assert evalfleet.cancel_run(run).results.state == "cancelled"
    gate.open()
    results = evalfleet.resume_run(run, detach=True).wait()
    assert (results.state, results.stopped_early) == ("finished", True)
    assert 14 <= results.trials < 20  # the decision needs 14; others may have started before it was reached
    assert (results.effects[0].decision, evalfleet.resume_run(run).results.trials) == ("worse", results.trials)


@pytest.mark.long
def test_rows_are_shuffled_and_stop_once_two_models_are_told_apart(model, anywhere):
    # The first model is better only on the last three quarters of the file.
    model.script = lambda call: (
        respond_correctly(call) if (call.body["model"] == "a") == (int(call.user_message[1:]) >= 250) else "wrong"
    )
    arguments = "rows", write_rows(anywhere, 1000), "--model", "openai/a,openai/b", "--match", "exact", "-j", "4"
    results = anywhere(*arguments, "--early-stop", "--json", code=1).json
    assert (results["state"], results["stopped_early"], results["effects"][0]["decision"]) == (
        "finished",
        True,
        "worse",
    )
    assert len(model.calls) == results["trials"] == results["passed"] + results["failed"] < 1000
    assert anywhere("resume", "latest", "--json", code=1).json["trials"] == len(model.calls) == results["trials"]
    regraded = anywhere("regrade", "latest", "--json", code=1).json
    assert (regraded["state"], regraded["trials"], regraded["errors"]) == ("finished", results["trials"], 0)
