"""`shell`: a command in the sandbox of a stored trial's grader."""

import os
import select
import shutil
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evalfleet
from tests.support.cli import Cli, build_shell_agent_flags
from tests.support.harbor import build_task_files

SUITE = {
    "t/task.yaml": """
        prompt: p
        env: {COLOUR: red}
        graders:
          - {type: absent, paths: nothing}
          - {id: tests, type: command, run: "cat answer expected; exit 7", hidden: true}
          - {id: lint, type: command, run: "true", pass_env: LINT_MODE}
          - {id: script, type: python, file: grade.py}
        """,
    "t/grade.py": "def grade(trial):\n    print('graded', trial.task)\n    return True",
    "t/repo/node_modules/dependency/index.js": "original\n",
    "t/hidden/expected": "42\n",
    "static/task.yaml": "prompt: p\ngraders: [{type: absent, paths: nothing}]",
    "broken/task.yaml": "prompt: p\nsetup: sleep 9\ngraders: [{type: absent, paths: nothing}]\nsetup_timeout: 1ms",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A CLI whose store holds one run, and whose suite no longer exists."""
    cli = Cli(tmp_path_factory.mktemp("shell"))
    agent = build_shell_agent_flags("echo 41 > answer; echo patched > node_modules/dependency/index.js")
    cli("run", suite := cli.suite(SUITE), *agent, code=3, env={"LINT_MODE": "strict"})
    shutil.rmtree(suite)
    return cli


@pytest.fixture
def shell(stored, api_environment, tmp_path):
    def run_script(script, trial="t", stdin=b"", **options):
        views, output = [], tmp_path / "output"
        (tmp_path / "input").write_bytes(stdin)
        with (tmp_path / "input").open("rb") as source, output.open("wb") as sink:
            options |= {"stdin": source, "stdout": sink, "on_start": views.append}
            command = script and ["sh", "-c", script]
            code = evalfleet.run_shell("latest", trial, command, store=stored.env["EVALFLEET_STORE"], **options)
        return code, output.read_text(), views[0]

    return run_script


def read_store(cli):
    files = (path for path in Path(cli.env["EVALFLEET_STORE"]).rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in files}


def test_the_command_sees_the_graders_files_and_variables_and_changes_nothing_stored(stored, shell):
    before = read_store(stored)
    code, output, view = shell("cat answer expected node_modules/*/index.js; echo $COLOUR $TASK; rm -r *; exit 5")
    assert (code, output, view.grader) == (5, "41\n42\noriginal\nred /suite/t\n", "tests")
    assert shell(view.command)[:2] == (7, "41\n42\n")
    assert read_store(stored) == before


def test_each_grader_has_its_own_view(shell, monkeypatch):
    monkeypatch.setenv("LINT_MODE", "strict")
    assert shell("ls; echo $LINT_MODE", grader="lint")[1] == "answer\nnode_modules\nstrict\n"
    assert shell("echo $LINT_MODE", grader="tests")[1] == "\n"
    assert "graded t" in shell(shell("true", grader="script")[2].command + " 2>&1", grader="script")[1]


def test_without_a_command_grader_the_workspace_is_the_agents_and_stdin_is_a_script(shell):
    code, output, view = shell(None, "static", stdin=b"cat answer\nexit 3\n")
    assert (code, output, view.grader) == (3, "41\n", None)


@pytest.mark.parametrize("arguments", [{"trial": "broken"}, {"trial": "none"}, {"grader": "none"}])
def test_an_unknown_name_or_a_trial_without_evidence_is_a_usage_error(shell, arguments):
    with pytest.raises(evalfleet.UsageError):
        shell("true", **arguments)


def check_terminal_session(store, trial):
    """The shell must have its own pty, with job control and the user's window size."""
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (30, 100))
    original_mode, output = termios.tcgetattr(slave), bytearray()

    def expect_output(text):
        while text.encode() not in output:
            assert select.select([master], [], [], 60)[0], output
            output.extend(os.read(master, 4096))

    with open(master, "wb", 0) as keyboard, open(slave, "wb") as terminal, ThreadPoolExecutor(1) as pool:
        options = {"stdin": terminal, "stdout": terminal, "store": store}
        session = pool.submit(evalfleet.run_shell, "latest", trial, **options)
        try:
            keyboard.write(b"stty size; echo device $(stat -L -c %d /dev/stdin) $((6 * 7))\n")
            expect_output(" 42\r\n")
            assert b"30 100" in output and f"device {os.fstat(slave).st_dev} ".encode() not in output
            termios.tcsetwinsize(master, (40, 120))
            keyboard.write(b"sh -c 'stty size; exec sleep 600'\n")
            expect_output("40 120")
        finally:
            keyboard.write(b"\x03")
            expect_output("^C")
            keyboard.write(b"exit $?\n")
        assert session.result(60) == 130
        assert termios.tcgetattr(slave) == original_mode


def test_a_terminal_gets_its_own_pty(stored, api_environment):
    check_terminal_session(stored.env["EVALFLEET_STORE"], "t")


@pytest.mark.long
def test_an_image_task_and_a_harbor_task_open_with_the_agents_changes_to_the_image(api_environment, base_image, capfd):
    install = "echo installed >/opt/tool"
    suite = {"t/task.yaml": f"prompt: p\nimage: {base_image}", "t/verify.sh": "cat /opt/tool; exit 4"}
    harbor_files = {"environment/Dockerfile": None, "solution/solve.sh": install}
    harbor_files["tests/test.sh"] = "echo 0 >/logs/verifier/reward.txt; cat /opt/tool; exit 4"
    toml = f'[environment]\ndocker_image = "{base_image}"\nhealthcheck = {{command = "true"}}'
    suite |= {"t/solutions/reference.sh": install} | build_task_files(toml, name="harbor", **harbor_files)
    run = evalfleet.run_suite(api_environment.suite(suite), agent="reference", jobs=1)
    before, views = read_store(api_environment), []
    for trial in ("t", "harbor"):
        assert evalfleet.run_shell(run, trial, ["true"], on_start=views.append) == 0
        assert evalfleet.run_shell(run, trial, ["sh", "-c", views[-1].command]) == 4
        assert capfd.readouterr().out == "installed\n"
    check_terminal_session(run.store.url, "harbor")
    assert read_store(api_environment) == before


@pytest.mark.long
def test_a_rerun_of_the_baseline_opens_with_the_baselines_task(api_environment, capfd):
    def run_agent(script, **options):
        suite = api_environment.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "test -e done"})
        return evalfleet.run_suite(suite, agent="command", agent_cmd=["sh", "-c", script], jobs=1, **options)

    run = run_agent("echo new", baseline=run_agent("echo base | tee done"), max_reruns=2)
    (rerun,) = [name for name in run.store.list_directories(f"runs/{run.id}/trials/") if name.endswith("base-1")]
    assert (evalfleet.run_shell(run, rerun, ["cat", "done"]), capfd.readouterr().out) == (0, "base\n")
    assert [chunk.data for chunk in evalfleet.iter_logs(run, rerun)] == [b"base\n"]
    run.pull("out", trial=rerun)
    assert os.listdir("out/trials") == [rerun]


def test_the_command_line_prints_the_graders_command_to_stderr_and_keeps_the_exit_code(stored):
    result = stored("shell", "latest", "t", "--", "sh", "-c", "cat answer; exit 130", code=130)
    assert result.out == "41\n" and "cat answer expected; exit 7" in result.err
