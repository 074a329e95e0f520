import csv
import io
import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest

from evalfleet.producer.cli.conclusion import append_step_summary
from evalfleet.reports.formats.document import Verbatim
from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.results import write_verdicts
from tests.support.servers import wait_until

SUITE = {
    **{f"{name}/task.yaml": "prompt: p" for name in "abc"},
    **{f"{name}/verify.sh": f"test -f {name}" for name in "abc"},
}


def test_diff_of_two_runs_finds_the_regression_and_refuses_changed_graders(cli):
    suite = cli.suite(SUITE)
    old = cli("run", suite, *build_shell_agent_flags("touch a"), "--json", code=1).json["run"]
    cli("run", suite, *build_shell_agent_flags("touch b c"), code=1)
    suspected = cli("diff", old, "latest", "--json", code=3).json
    assert (suspected["unconfirmed"], "diff --confirm" in suspected["reasons"][0]) == (["a"], True)
    found = cli("diff", old, "latest", "--confirm", "--json", code=1).json
    assert (found["regressions"], found["new_passes"], found["errored"]) == (["a"], ["b", "c"], [])
    assert found["pairs"][0]["differences"]["agent cmd"]["new"] == "['sh', '-c', 'touch b c']"
    shown = cli("diff", cli.directory / "store/runs" / old / "results.json", "latest", code=1).out
    assert "33.3%  66.7%  +33.3 points (" in shown
    assert shown.endswith("Gate failed (exit 1): 1 regression (a).\n")

    write_files(suite, {"a/verify.sh": "true"})
    cli("regrade", "latest")
    assert "the graders of 1 case changed (a)" in cli("diff", old, "latest", code=2).err
    assert "despite a mismatch" in cli("diff", old, "latest", "--allow-mismatch", "--markdown").out


def test_diff_of_two_plain_files_needs_no_store(cli):
    base = write_verdicts(cli.directory / "base", {"a": "pp", "b": "pf", "c": "p", "gone": "p"})
    new = write_verdicts(cli.directory / "new.jsonl", {"a": "ff", "b": "pp", "c": "e", "added": "f"})
    found = cli("diff", base.name, new.name, "--json", "--store", "bad://store", code=3).json
    lists = [found[name] for name in ("regressions", "new_passes", "flappy", "added", "removed", "errored")]
    assert lists == [["a"], [], ["b"], ["added"], ["gone"], ["c"]]
    assert "No such file" in cli("diff", base, "missing.jsonl", code=2).err


def test_diff_asks_which_arms_and_takes_the_answer(cli):
    suite = cli.suite(SUITE | {f"{name}/solutions/reference.sh": f"touch {name}" for name in "abc"})
    cli("run", suite, "--agent", "reference,noop", code=1)
    base = write_verdicts(cli.directory / "base.jsonl", {"a": "p"})
    assert "1 'reference', 2 'noop'; choose with --base-arm" in cli("diff", base, "latest", code=2).err
    assert "ambiguous" in cli("run", suite, "--agent", "reference,noop", "--baseline", base, code=2).err
    cli("diff", base, "latest", "--new-arm", "reference")
    assert cli("diff", "latest", "latest", "--base-arm", "1", "--new-arm", "noop", "--json", code=1).json[
        "regressions"
    ] == ["a", "b", "c"]


@pytest.mark.long
def test_baseline_replaces_the_gate_and_refuses_a_mismatch_before_anything_runs(cli):
    suite = cli.suite(SUITE)
    cli("run", suite, *build_shell_agent_flags("touch a"), code=1)
    assert (
        "Gate passed: no regression"
        in cli("run", suite, *build_shell_agent_flags("touch a c"), "--baseline", "latest").out
    )
    worse = cli("run", suite, *build_shell_agent_flags("touch a"), "--baseline", "latest", "--json", code=1)
    assert f"evalfleet show {worse.json['run']} c.command.1" in worse.err
    assert "1 regression (c)" in (cli.directory / "store/runs" / worse.json["run"] / "RESULTS.md").read_text()

    write_files(suite, {"b/task.yaml": "prompt: q"})
    assert "input of 1 case changed (b)" in cli("run", suite, "--agent", "noop", "--baseline", "latest", code=2).err
    assert "is empty" in cli("run", suite, "--agent", "noop", "--baseline", "", code=2).err
    assert len(list(cli.directory.glob("store/runs/*"))) == 3
    cli("run", suite, *build_shell_agent_flags("touch a"), "--baseline", "latest", "--allow-mismatch")


@pytest.mark.long
def test_a_calibration_in_between_is_not_the_latest_baseline(cli):
    suite = cli.suite(SUITE)
    cli("run", suite, *build_shell_agent_flags("touch a"), code=1)
    cli("calibrate", suite)
    assert "1 regression (a)" in cli("run", suite, *build_shell_agent_flags("true"), "--baseline", "latest", code=1).out


@pytest.mark.long
def test_a_detached_run_is_judged_against_a_baseline_file_that_is_gone(fleet):
    suite, base = fleet.suite(SUITE), write_verdicts(fleet.directory / "base.jsonl", {"a": "p", "b": "f"})
    fleet("run", suite, "--agent", "noop", "--baseline", base, "--detach")
    base.unlink()
    shutil.rmtree(suite)
    assert "0 passed, 0 failed, 0 errors, 3 to go" in fleet("report", "latest").out
    fleet.worker()
    summary = fleet.directory / "summary.md"
    summary.write_text("earlier")
    judged = fleet("status", "latest", "--wait", code=1, env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert "1 regression (a)" in judged.out
    fleet("pull", "latest", "pulled")
    assert summary.read_text() == f"earlier\n{(fleet.directory / 'pulled/RESULTS.md').read_text()}\n"
    assert ElementTree.parse(fleet.directory / "pulled/junit.xml").getroot().get("failures") == "3"


def test_report_shows_a_run_that_is_still_going(cli):
    suite = cli.suite(SUITE | {"b/repo/slow": ""})
    cli.start("run", suite, *build_shell_agent_flags("test ! -e slow || sleep 600"), "-j", "1")
    wait_until(lambda: list(cli.directory.glob("store/runs/*/trials/a.*/grade.json")))
    shown = cli("report", "latest", "--store", cli.env.pop("EVALFLEET_STORE")).out
    assert "Running: 0 passed, 1 failed, 0 errors, 2 to go" in shown
    assert f"--wait --store {cli.directory}/store" in shown
    cli.env["EVALFLEET_STORE"] = "store"
    lines = csv.DictReader(io.StringIO(cli("report", "latest", "--csv").out))
    assert [(line["case"], line["status"]) for line in lines] == [("a", "fail")]
    assert "still running" in cli("run", suite, "--agent", "noop", "--baseline", "latest", code=2).err
    assert cli("diff", "latest", "latest", "--json", code=3).json["not_run"] == ["b", "c"]


def test_a_step_summary_stays_under_githubs_cap_and_never_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := tmp_path / "summary.md"))
    for _ in range(3):
        append_step_summary(["title", Verbatim("x" * 400_000)])
    assert 800_000 < summary.stat().st_size <= 1 << 20
    assert "The rest is left out" in summary.read_text()[-100:]
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    append_step_summary(["title"])
    assert "warning: cannot append" in capsys.readouterr().err


def test_a_calibrations_reports_fail_only_what_is_a_mismatch(cli):
    solutions = {f"{name}/solutions/reference.sh": "touch a b" for name in "abc"}
    cli("calibrate", cli.suite(SUITE | solutions), code=1)
    (run,) = cli.directory.glob("store/runs/*")
    assert cli("report", "latest", "--junit").out == (run / "junit.xml").read_text()
    cases = list(ElementTree.parse(run / "junit.xml").iter("testcase"))
    assert (len(cases), [case.get("name") for case in cases if len(case)]) == (6, ["c"])
    assert "MISMATCH" in (run / "RESULTS.md").read_text()


def test_a_retrieval_run_lists_its_misses_and_is_judged_against_its_committed_verdicts(cli):
    rows = [{"id": "-1 $(x)", "input": '["p", "q"]', "expected": "p"}, {"id": "b", "input": '["r"]', "expected": "r"}]
    write_files(cli.directory, {"in.jsonl": "\n".join(map(json.dumps, rows))})
    cli("rows", "in.jsonl", "--match", "rank", "--cmd", '["cat"]')
    cli("pull", "latest", "base")
    swapped = "--cmd", '["tr", "pq", "qp"]', "--baseline", "base/verdicts.jsonl"
    assert "graders of 2 cases changed" in cli("rows", "in.jsonl", "--match", "exact", *swapped, code=2).err
    shown = cli("rows", "in.jsonl", "--match", "rank", *swapped, code=1).out
    assert "-1 $(x)  fail    p is ranked 2; q came first" in shown
    assert "Not checked" not in shown
    (suggested,) = (line for line in shown.splitlines() if line.startswith("evalfleet show"))
    assert "q came first" in cli(*shlex.split(suggested)[1:]).out
    confirmed = cli("diff", "base", "latest", "--confirm", code=1).out
    assert "recall@1 1 0.5 -0.5000" in " ".join(confirmed.split())


def test_diff_shows_what_changed_in_the_settings_of_shared_tasks_only(cli):
    suite = cli.suite(SUITE | {"suite.yaml": "ablations: {lean: {remove: docs}}"})
    arms = "--agent", "noop", "--ablation", "full,lean"
    old = cli("run", suite, *arms, "--task", "a,b", "--json", code=1).json["run"]
    edits = {
        "suite.yaml": "defaults: {timeout: 90s}\nablations: {lean: {remove: notes}}",
        "a/task.yaml": "prompt: p\nshims: [go]\nallow_hosts: example.com",
        "c/repo/AGENTS.md": "only in the added task",
    }
    cli("run", write_files(suite, edits), *arms, code=1)
    full, lean = (pair["differences"] for pair in cli("diff", old, "latest", "--json").json["pairs"])
    assert full == {
        "timeout of every task": {"base": None, "new": "1m30s"},
        "shims of a": {"base": None, "new": "go"},
        "allow_hosts of a": {"base": None, "new": "example.com"},
    }
    assert lean == full | {"ablation lean": {"base": "remove docs", "new": "remove notes"}}
