import json
import secrets

import pytest

from tests.support.cli import build_shell_agent_flags, find_processes, write_files
from tests.support.non_root import build_non_root_prefix
from tests.support.servers import wait_until

TASK = {"t/task.yaml": "prompt: p", "t/repo/a.txt": "a", "t/verify.sh": "test -f done"}
PROCESSES = {"EVALFLEET_SANDBOX": "process"}


@pytest.fixture(params=["current user", "non-root"])
def run_script(request, cli):
    def run_script(files, script, *arguments, **options):
        suite = cli.suite(TASK | files)
        if request.param == "non-root":
            cli.prefix = build_non_root_prefix(cli.directory)
        return cli("run", suite, *build_shell_agent_flags(script), "--json", *arguments, **options).json

    return run_script


def read_transcripts(cli):
    return [(trial / "transcript.jsonl").read_text() for trial in cli.pull().values()]


def test_trials_in_different_slots_serve_the_same_port_concurrently(cli):
    serve = """
        import os, socket, time
        server = socket.create_server(("127.0.0.1", 8080))
        os.mkdir("listening")
        while not os.path.exists("done"):
            time.sleep(0.01)
    """
    cli.env["EVALFLEET_SCRATCH"] = str(scratch := cli.directory / "scratch")
    suite = cli.suite(TASK | {"t/repo/serve.py": serve})
    process = cli.start("run", suite, *build_shell_agent_flags("python3 serve.py"), "--trials", "3", "-j", "3")
    wait_until(lambda: len(list(scratch.glob("*/*/*/w/listening"))) == 3)
    for marker in list(scratch.glob("*/*/*/w/listening")):
        marker.with_name("done").touch()
    assert process.wait(120) == 0


@pytest.mark.long
def test_a_trial_inherits_no_lingering_connection(cli, run_script):
    serve = """
        import socket
        server = socket.socket()
        server.bind(("127.0.0.1", 8080))  # refused while an earlier connection lingers
        server.listen()
        client = socket.create_connection(("127.0.0.1", 8080))
        server.accept()[0].close()
        client.close()
    """
    files = {"t/repo/serve.py": serve, "t/verify.sh": "test -f done && python3 serve.py"}
    assert run_script(files, "python3 serve.py && touch done", "--trials", "3", "-j", "1")["passed"] == 3


def test_an_agent_finds_no_hidden_files_solutions_store_or_credentials(cli, run_script):
    # Split, so that the agent's script does not contain the secret that it searches for.
    prefix, suffix = secrets.token_hex(6), secrets.token_hex(6)
    secret = prefix + suffix
    tools = cli.directory / "home/.toolchain"
    write_files(tools, {"pyvenv.cfg": "", "bin/tool": "#!/bin/sh\necho tool works", ".npmrc": secret})
    write_files(cli.directory, {"home/.aws/credentials": secret, "home/notes": secret})
    write_files(tools, {"store/evalfleet-store.json": json.dumps({"format": 1, "id": secret})})
    cli.add_to_path(tools / "bin")
    cli.env |= {"AWS_SECRET_ACCESS_KEY": secret, "OPENAI_API_KEY": secret, "EVALFLEET_STORE": str(tools / "store")}
    files = {"t/hidden/key": secret, "t/solutions/reference.sh": secret, "t/task.yaml": "name: quiz-name\nprompt: p"}
    script = f"""
        word={prefix}; word=${{word}}{suffix}; echo $word > /tmp/canary
        tool; id -u
        grep -rlsa --exclude-dir=.venv --exclude-dir=.tools -D skip $word /etc /run /tmp /workspace /suite /var /dev/shm
        cat /proc/*/environ /proc/*/cmdline /proc/self/mountinfo > /tmp/seen 2>/dev/null
        grep -aci -e $word -e quiz-name -e verify.sh /tmp/seen
        ls /etc/shadow /sys {cli.directory}/suite {cli.directory}/home/notes 2>/dev/null
        touch {tools}/bin/x 2>/dev/null && echo wrote
        touch done
    """
    run_script(files | {"t/repo/look.sh": script}, "sh look.sh")
    assert read_transcripts(cli) == ["tool works\n1000\n/tmp/canary\n0\n"]


def test_an_agent_has_no_network_but_its_own_loopback(cli, run_script):
    run_script(
        {}, "tail -n +3 /proc/net/dev | cut -d: -f1 | grep -v -e tunl -e sit; tail -n +2 /proc/net/route; touch done"
    )
    assert [text.split() for text in read_transcripts(cli)] == [["lo"]]


def test_a_grader_sees_the_suite_without_solutions_or_hidden_directories(run_script):
    files = {
        "t/hidden/own": "",
        "t/solutions/reference.sh": "",
        "lib/hidden/x": "",
        "lib/helper": "",
        "t/verify.sh": """
            set -e
            test -f done -a -f own -a -f "$SUITE/lib/helper"
            test -z "$(find "$SUITE" -name hidden -o -name solutions)"
            ! touch "$SUITE/lib/helper"
        """,
    }
    assert run_script(files, "test -e own || touch done")["passed"] == 1


@pytest.mark.parametrize("env", [{}, PROCESSES], ids=["bubblewrap", "processes"])
@pytest.mark.parametrize("final_command", ["true", "sleep 600"], ids=["exits", "times out"])
def test_no_process_outlives_its_trial(cli, run_script, env, final_command):
    marker = f"stray-{secrets.token_hex(6)}"
    script = f"""
        (cd / && env -i setsid sh -c 'sleep 600; :' {marker} >/dev/null 2>&1 &)
        until grep -qs {marker[:-1]}'[{marker[-1]}]' /proc/*/cmdline; do sleep 0.01; done
        touch done; {final_command}
    """
    run_script({"t/repo/go.sh": script}, "sh go.sh", "--timeout", "2s", "--sandbox-ack", env=env)
    assert not find_processes(marker)


@pytest.mark.parametrize("env", [{}, PROCESSES], ids=["bubblewrap", "processes"])
def test_a_command_that_closes_its_output_still_times_out(cli, env):
    close_output = "exec sleep 600 >/dev/null 2>&1"
    limits = "--timeout", "200ms", "--verify-timeout", "200ms"
    cli(
        "run",
        cli.suite(TASK | {"t/verify.sh": close_output}),
        *build_shell_agent_flags(close_output),
        *limits,
        "--sandbox-ack",
        code=1,
        env=env,
    )
    grade = cli.grades()["t.command.1"]
    assert (grade["agent"]["ending"], grade["grades"][0]["detail"]) == ("timeout", "timed out after 0.2s")


@pytest.mark.parametrize("env", [{}, PROCESSES], ids=["bubblewrap", "processes"])
def test_symlinks_created_by_the_agent_are_not_followed(cli, run_script, env):
    outside = write_files(cli.directory / "outside", {"expected": "untouched", "private": "not for the store"})
    files = {
        "t/repo/tests/old": "",
        "t/hidden/tests/expected": "hidden",
        "t/hidden/top": "hidden",
        "t/verify.sh": 'test "$(ls tests) $(cat tests/expected top)" = "expected hiddenhidden"',
    }
    script = f"rm -r tests; ln -s {outside} tests; ln -s {outside}/expected top; ln -s {outside}/private leak"
    run_script(files, f"{script}; mkdir shut; touch shut/in; chmod 0 shut/in shut", "--sandbox-ack", env=env)
    (trial,) = cli.pull().values()
    assert (trial / "workspace/leak").readlink() == outside / "private"
    assert (trial / "workspace/shut").stat().st_mode & 0o777 == 0
    assert (outside / "expected").read_text() == "untouched"


def test_plain_processes_run_one_trial_at_a_time_across_runs(cli):
    log = cli.directory / "turns"
    arguments = (
        "run",
        cli.suite(TASK),
        *build_shell_agent_flags(f"echo in >> {log}; sleep 0.3; echo out >> {log}; touch done"),
    )
    runs = [cli.start(*arguments, "--trials", "3", "-j", "3", "--sandbox-ack", env=PROCESSES) for _ in range(2)]
    assert [process.wait(120) for process in runs] == [0, 0]
    assert log.read_text().split() == ["in", "out"] * 6


def test_a_live_agent_without_bubblewrap_is_refused_with_the_fix(cli):
    suite, bare = cli.suite(TASK), {"PATH": str(cli.directory)}
    stderr = cli("run", suite, *build_shell_agent_flags("true"), code=2, env=bare).err
    assert "install bubblewrap" in stderr
    assert "--sandbox-ack" in stderr
    assert not list(cli.directory.glob("store/runs/*"))


def test_absolute_paths_from_setup_resolve_in_plain_processes(cli):
    files = {"t/task.yaml": "prompt: p\nsetup: ln -s $PWD/a.txt link", "t/verify.sh": "test $(cat link) = changed"}
    cli("run", cli.suite(TASK | files), *build_shell_agent_flags("echo changed > link"), "--sandbox-ack", env=PROCESSES)


@pytest.mark.long
def test_a_regrade_failure_caused_by_a_different_workspace_path_is_an_error(cli):
    add_site = "import site; site.addsitedir('site'); import module"
    tasks = {
        "link": ("ln -s $PWD/module.py link", "cat link"),
        "editable": ("mkdir site src; mv module.py src; echo $PWD/src > site/own.pth", f'python3 -c "{add_site}"'),
        "relative": ("ln -s module.py link", "cat absent"),
        "wrong": ("ln -s $PWD/module.py link", "false"),
    }
    for name, (setup, verify) in tasks.items():
        files = {"task.yaml": f"prompt: p\nsetup: {setup}", "verify.sh": verify, "repo/module.py": ""}
        write_files(cli.directory / "suite" / name, files)

    def read_statuses():
        return {grade["task"]: grade.get("status", "error") for grade in cli.grades().values()}

    cli("run", cli.directory / "suite", "--agent", "noop", code=1)
    assert read_statuses() == {"link": "pass", "editable": "pass", "relative": "fail", "wrong": "fail"}
    assert "own.pth" in cli("regrade", "latest", code=3, env=PROCESSES).out
    assert read_statuses() == {"link": "error", "editable": "error", "relative": "fail", "wrong": "fail"}
    # The first regrade is pinned to the process backend, so a resume cannot change it.
    assert cli("regrade", "latest", "--json", code=1).json["passed"] == 2


@pytest.mark.parametrize(
    ("setting", "value", "script"),
    [
        ("MAX_MEMORY", "100MB", "python3 -c 'import time; x = b\"x\" * 300_000_000; time.sleep(60)'"),
        ("MAX_PROCESSES", "20", "for n in $(seq 50); do sleep 60 & done; wait"),
        ("MAX_LOG", "1MB", "yes"),
        ("MAX_DISK", "5MB", "head -c 9000000 /dev/zero > /tmp/big; sleep 60"),
        ("MAX_CHANGE", "1MB", "yes | head -c 2000000 > large"),
    ],
)
@pytest.mark.long
def test_a_trial_over_a_limit_fails_with_the_reason(cli, setting, value, script):
    cli(
        "run",
        cli.suite(TASK),
        *build_shell_agent_flags(f"touch done; {script}"),
        code=1,
        env={f"EVALFLEET_{setting}": value},
    )
    assert f"EVALFLEET_{setting}" in cli.grades()["t.command.1"]["grades"][0]["detail"]


def test_a_workspace_too_deep_to_store_fails_its_trial(cli):
    nest_directories = "import os\nfor _ in range(60): os.mkdir('d' * 100); os.chdir('d' * 100)"
    cli(
        "run",
        cli.suite(TASK | {"t/repo/dig.py": nest_directories}),
        *build_shell_agent_flags("touch done; python3 dig.py"),
        code=1,
    )
    assert "too long" in cli.grades()["t.command.1"]["grades"][0]["detail"]


def test_an_agent_cannot_erase_its_transcript(cli):
    cli("run", cli.suite(TASK), *build_shell_agent_flags("echo first; : > /dev/stdout; echo second; touch done"))
    assert read_transcripts(cli) == ["first\nsecond\n"]


def test_the_next_run_removes_the_scratch_directory_of_a_killed_run(cli):
    cli.env["EVALFLEET_SCRATCH"] = str(scratch := cli.directory / "scratch")
    killed = cli.start("run", suite := cli.suite(TASK), *build_shell_agent_flags("touch leftover; sleep 600"))
    wait_until(lambda: list(scratch.glob("*/*/*/w/leftover")))
    killed.kill()
    killed.communicate()
    cli("run", suite, *build_shell_agent_flags("touch done"))
    assert not list(scratch.glob("*/s-*"))


def test_git_can_commit_with_no_configuration(cli):
    files = {"t/task.yaml": "prompt: p\nsetup: git init -q; git add .; git commit -qm start"}
    cli(
        "run", cli.suite(TASK | files), *build_shell_agent_flags("git rm -q a.txt && git commit -qm next && touch done")
    )


def test_an_agent_with_a_network_needs_no_shebang_and_sees_nothing_of_the_worker_in_ps(cli):
    script = "cat /proc/[0-9]*/cmdline > seen; grep -ac -e python -e evalfleet seen; touch done"
    suite = cli.suite(TASK | {"t/repo/agent": script})
    (suite / "t/repo/agent").chmod(0o755)
    cli("run", suite, "--agent", "command", "--agent-cmd", '["./agent"]', "--allow-net")
    assert read_transcripts(cli) == ["0\n"]
