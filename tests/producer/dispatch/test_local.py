import json
import os
import signal

import pytest

from tests.support.cli import build_shell_agent_flags
from tests.support.gates import Gate


def test_ctrl_c_while_the_summary_is_written_does_not_lose_it(cli):
    gate, suite = Gate(cli), cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    running = cli.start("run", suite, *build_shell_agent_flags(gate.name), "--json")
    gate.wait_for_blocked()
    results = next(cli.directory.glob("store/runs/*")) / "results.json"
    os.mkfifo(results)  # holds the summary at its first read
    gate.open()
    with results.open("w"):
        running.send_signal(signal.SIGINT)
        results.unlink()
    assert json.loads(running.communicate(timeout=60)[0])["passed"] == 1
    assert json.loads(results.read_text())["state"] == "finished"


def test_a_killed_slot_costs_no_other_trial_and_a_resume_finishes_the_run(cli):
    gate, suite = Gate(cli), cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    running = cli.start("run", suite, *build_shell_agent_flags(gate.name), "--trials", "2", "-j", "2", "--json")
    held = gate.wait_for_blocked(2)[0]
    next(process for process in held.parents() if process.ppid() == running.pid).kill()
    gate.wait_for_blocked(1)
    gate.open()
    results = json.loads(running.communicate(timeout=60)[0])
    assert (running.returncode, results["passed"], results["state"]) == (3, 1, "incomplete")
    assert "was killed" in results["reason"]
    assert cli("resume", "latest", "--json").json["passed"] == 2


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
@pytest.mark.parametrize("end", ["killed", "its terminal closes"])
@pytest.mark.long
def test_a_slot_that_outlives_its_run_commits_no_grade_for_the_grader_that_it_ends(cli, sandbox, end):
    gate = Gate(cli)
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": gate.name})
    cli.prefix = ["env", "--default-signal=HUP"]  # the tests may run under nohup
    running = cli.start("run", suite, "--agent", "noop", env={"EVALFLEET_SANDBOX": sandbox})
    gate.wait_for_blocked()
    if end == "killed":
        running.kill()
    else:
        os.killpg(running.pid, signal.SIGHUP)
    running.communicate(timeout=120)  # the slot holds its output open
    gate.wait_for_blocked(0)
    assert [path.name for path in cli.directory.glob("store/runs/*/trials/*/*.json")] == ["evidence.json"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.long
def test_a_run_whose_output_nobody_reads_finishes_with_its_own_exit_code(cli, flags):
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        assert cli.start("run", suite, "--agent", "noop", *flags, stdout=pipe, stderr=pipe).wait(120) == 0
        assert cli.start("list", suite, stdout=pipe).wait(120) == 3  # not the 1 of a failed gate
    (results,) = cli.directory.glob("store/runs/*/results.json")
    assert json.loads(results.read_text())["passed"] == 1
