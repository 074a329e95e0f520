import json

import pytest

import evalfleet
from evalfleet.reports.analysis.forecast import compute_detectable_difference
from evalfleet.store import layout
from tests.support.cli import SMOKE, write_files


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_a_dry_run_creates_no_store_and_says_what_is_unknown(cli):
    arguments = "run", SMOKE, "--agent", "claude", "--model", "a,b", "--trials", "5", "--dry-run"
    assert "Cost: unknown" in cli(*arguments).out
    preview = cli(*arguments, "--json").json
    assert (preview["trials"], preview["cost"], preview["seconds"]) == (preview["cases"] * 10, None, None)
    assert not (cli.directory / "store").exists()


def test_estimates_come_from_the_same_cases_of_earlier_runs(api_environment):
    store = api_environment.directory / "store"
    task = {"task.yaml": "prompt: x", "verify.sh": "true"}
    suite = api_environment.suite({f"{name}/{file}": text for name in "abc" for file, text in task.items()})
    agent = {"agent": "command", "agent_cmd": ["true"]}
    earlier = evalfleet.run_suite(suite, task="a,b", **agent)
    trials_path = store / layout.get_run_key(earlier.id, layout.TRIALS)
    outcomes = map(json.loads, trials_path.read_text().splitlines())
    edited = (outcome | {"cost": cost, "seconds": cost * 10} for outcome, cost in zip(outcomes, (1, 3), strict=True))
    trials_path.write_text("".join(f"{json.dumps(outcome)}\n" for outcome in edited))
    (suite / "c/new-file").touch()
    before = list_files(store)

    def get_preview(**options):
        run = evalfleet.run_suite(suite, trials=4, jobs=2, dry_run=True, **agent | options)
        assert run.exit_code == 0
        return run.preview

    preview = get_preview(task="b,c", baseline=earlier)  # the new task gets the mean of the known ones
    assert (preview.cost, preview.seconds, preview.arms[0].based_on) == (20, 100, [earlier.id])
    assert get_preview(agent_cmd=["false"]).cost is None
    assert list_files(store) == before


def test_a_dry_run_of_rows_validates_them_and_stores_nothing(api_environment):
    directory = write_files(api_environment.directory, {"rows.csv": "id,input,expected\n1,a,a\n2,b,b\n"})
    preview = evalfleet.run_rows("rows.csv", cmd=["cat"], match="exact", trials=2, dry_run=True).preview
    assert (preview.cases, preview.trials) == (2, 4)
    with pytest.raises(evalfleet.UsageError):
        evalfleet.run_rows("rows.csv", cmd=["cat"], match="number", dry_run=True)
    assert not (directory / "store").exists()


def test_the_detectable_difference_matches_the_normal_approximation_for_many_cases():
    assert compute_detectable_difference(2, 1, 0.05) is None
    # (1.96 + 0.84) standard errors of a difference between two rates near 50%.
    assert compute_detectable_difference(10_000, 2, 0.05) == pytest.approx(2.8 * (0.5 / 20_000) ** 0.5, rel=0.2)
