"""`show`, `runs`, and `report` and `pull` of a run that is not whole."""

import json
import shutil

import pytest

import evalfleet
from tests.support.cli import Cli, build_shell_agent_flags

HOSTILE = r"printf '\033[2J\033]0;title\007\rfix.command.1 passed.\n'"
SUITE = {
    "fix/task.yaml": "prompt: Mend the greeting.",
    "fix/repo/greeting": "helo\n",
    "fix/verify.sh": "echo still misspelt; exit 1",
    "fix-more/task.yaml": "prompt: Do more.",
    "fix-more/verify.sh": "true",
    "broken/task.yaml": "prompt: Never asked.\nsetup: echo no compiler >&2; exit 1",
    "broken/verify.sh": "true",
    "no-tool/task.yaml": "prompt: Asked.",
    "no-tool/verify.sh": "no-such-tool-anywhere",
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("show"))
    agent = build_shell_agent_flags(f"echo mending; echo warned >&2; echo hullo > greeting; {HOSTILE}")
    cli.run = cli("run", cli.suite(SUITE), *agent, "--json", code=3).json["run"]
    return cli


def test_a_task_name_wins_over_a_prefix_and_shows_all_of_the_trial(ran):
    shown = ran("show", "latest", "fix").out
    for fact in ("Mend the greeting.", "1  mending", "-helo", "+hullo", "warned", "still misspelt"):
        assert fact in shown
    assert shown.endswith("fix.command.1 failed: verify.\n")


def test_an_agent_cannot_write_to_the_terminal_or_forge_a_verdict(ran):
    shown = ran("show", "latest", "fix.command.1").out
    assert not {"\x1b", "\x07", "\r"} & set(shown)
    assert "fix.command.1 passed." in shown and "\nfix.command.1 passed." not in shown


def test_a_unique_prefix_gives_the_same_facts_as_json(ran):
    shown = ran("show", ran.run[:10], "fix-", "--json").json
    assert (shown["trial"], shown["status"], shown["prompt"]) == ("fix-more.command.1", "pass", "Do more.")
    assert shown["transcript"][0]["text"] == "mending" and shown["stderr"] == ["warned"]
    assert [(file["path"], file["change"]) for file in shown["changes"]] == [("greeting", "added")]


def test_an_errored_trial_shows_its_cause_and_what_evidence_it_has(ran):
    assert "no compiler" in ran("show", "latest", "broken").out
    shown = ran("show", "latest", "no-tool").out
    assert "Error in the grade step" in shown and "mending" in shown and "left out of every rate" in shown


def test_an_ambiguous_or_unknown_name_is_refused_with_what_to_type(ran):
    assert ran("show", "latest", "f", code=2).err.splitlines()[1:] == [
        "  fix.command.1  fail",
        "  fix-more.command.1  pass",
    ]
    assert "such as broken.command.1" in ran("show", "latest", "nothing", code=2).err


def test_a_row_is_found_by_its_id(cli):
    rows = [{"id": name, "input": f"Spell {name}.", "expected": "right"} for name in ("q1", "q10")]
    outputs = [{"id": "q1", "output": "wrong"}, {"id": "q10", "output": "right"}]
    files = {"in.jsonl": "\n".join(map(json.dumps, rows)), "out.jsonl": "\n".join(map(json.dumps, outputs))}
    cli.suite(files, name=".")
    cli("rows", "in.jsonl", "--outputs", "out.jsonl", "--match", "exact", code=1)
    shown = " ".join(cli("show", "latest", "q1").out.split())
    assert "Input Spell q1. Expected right Output wrong Reason" in shown and shown.endswith("q1.1 failed.")


def test_runs_lists_newest_first_and_a_damaged_run_hides_no_other(ran, cli):
    runs = shutil.copytree(ran.directory / "store", cli.directory / "store") / "runs"
    newest = cli("run", cli.suite(SUITE), "--agent", "noop", "--task", "fix-more", "--json").json["run"]
    cli.suite({"zz-stray/run.json": "{", "20200101-000000-half/progress.json": ""}, name=runs)
    listed = cli("runs", "--json").json
    assert [(card["run"], card["state"], card["passed"], card["errors"]) for card in listed] == [
        (newest, "finished", 1, 0),
        (ran.run, "finished", 1, 2),
        ("20200101-000000-half", "damaged", 0, 0),
        ("zz-stray", "damaged", 0, 0),
    ]
    table = cli("runs").out
    assert "noop 100.0%" in table and "Run zz-stray is damaged: runs/zz-stray/run.json cannot be read" in table
    assert [card["run"] for card in cli("runs", "--last", 1, "--json").json] == [newest]
    assert cli("show", "latest", "fix-more", "--json").json["run"] == newest


def test_a_lost_list_of_trials_does_not_turn_a_failed_run_green(ran, cli):
    directory = shutil.copytree(ran.directory / "store", cli.directory / "store") / "runs" / ran.run
    (directory / "trials.jsonl").unlink()
    assert cli("report", "latest", "--junit").out == (directory / "junit.xml").read_text()
    for form in ("--csv", "--markdown"):
        assert cli("report", "latest", form).out == ran("report", "latest", form).out


@pytest.mark.long
def test_the_advice_for_a_damaged_summary_mends_it(ran, cli):
    directory = shutil.copytree(ran.directory / "store", cli.directory / "store") / "runs" / ran.run
    (directory / "results.json").write_text('{"format": 1, "ru')
    assert "`evalfleet resume` rebuilds it" in cli("runs").out
    cli("resume", "latest", code=3)
    assert cli("runs", "--json").json[0]["state"] == "finished"


def test_pull_warns_that_a_run_which_has_not_ended_has_no_current_reports(ran, cli):
    directory = shutil.copytree(ran.directory / "store", cli.directory / "store") / "runs" / ran.run
    assert "warning" not in cli("pull", "latest", "out").err
    (directory / "progress.json").write_text('{"state": "running", "trials": 4}')
    assert "has not ended" in cli("pull", "latest", "out").err


def test_an_empty_store_says_so(cli):
    assert cli("runs", "--json").json == []
    assert "holds no runs" in cli("runs").err
    assert "holds no runs" in cli("view", "--export", "site", code=2).err


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("fix", ["fix.command.1"]),
        ("fix*", ["fix-more.command.1", "fix.command.1"]),
        ("fix-, broken.command.1", ["broken.command.1", "fix-more.command.1"]),
    ],
)
def test_pull_writes_only_the_selected_trials_and_reports_progress(ran, tmp_path, selection, expected):
    run, counts = evalfleet.load_run(ran.run, store=ran.env["EVALFLEET_STORE"]), []
    run.pull(tmp_path, trial=selection, on_progress=lambda *count: counts.append(count))
    assert sorted(path.name for path in tmp_path.glob("trials/*")) == expected
    assert counts == [(index + 1, len(expected)) for index in range(len(expected))]


@pytest.mark.parametrize("selection", ["", [], "fix,none"])
def test_pull_of_an_unknown_trial_writes_nothing(ran, tmp_path, selection):
    with pytest.raises(evalfleet.UsageError):
        evalfleet.load_run(ran.run, store=ran.env["EVALFLEET_STORE"]).pull(tmp_path / "out", trial=selection)
    assert not (tmp_path / "out").exists()
