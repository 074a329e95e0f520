import json
import sys
from datetime import UTC, datetime

import pytest

from evalfleet.records.cli_log import read_calls
from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.non_root import build_non_root_prefix

TOOLS = {
    "tool": '#!/bin/sh\ncat; printf "%s|" "$@"; echo warning >&2; exit "${CODE:-0}"\n',
    "outer": '#!/bin/sh\ncd /usr; env -i PATH="$PATH" sh -c "tool nested; :" </dev/null; exec tool last\n',
    "gofastr": '#!/bin/sh\necho "$@"\n',
}


@pytest.fixture(params=["bubblewrap", "process"])
def each_backend(request, cli):
    cli.env["EVALFLEET_SANDBOX"] = request.param


def run_script(cli, script, task="prompt: p\nshims: [tool, outer, absent]", files=None, **options):
    """Return the agent's output and the logged calls."""
    cli.add_to_path(write_files(cli.directory / "tools", TOOLS))
    suite = cli.suite({"t/task.yaml": task, "t/verify.sh": "", "t/repo/sub/a": "", **(files or {})})
    cli("run", suite, *build_shell_agent_flags(script), "--sandbox-ack", **options)
    (trial,) = cli.pull().values()
    return (trial / "transcript.jsonl").read_text(errors="replace"), list(read_calls(trial / "cli.log"))


def test_each_call_is_logged_with_its_cwd_time_and_caller(cli, each_backend):
    start_time = datetime.now(UTC)
    _, calls = run_script(cli, "cd sub; tool a 'b c' ''; echo 'outer go on' > s.sh; sh s.sh; tool")
    assert [(call.tool, call.args, call.caller, call.under) for call in calls] == [
        ("tool", ["a", "b c", ""], "agent", None),
        ("outer", ["go", "on"], "agent", None),
        ("tool", ["nested"], "outer go", 2),
        ("tool", ["last"], "outer go", 2),
        ("tool", [], "agent", None),
    ]
    assert calls[0].cwd.endswith("/sub") and calls[2].cwd == "/usr"
    assert start_time < datetime.fromisoformat(calls[0].time) <= datetime.fromisoformat(calls[-1].time)


def test_a_non_root_worker_logs_calls_and_their_callers(cli, each_backend):
    suite = cli.suite({"t/task.yaml": "prompt: p\nshims: [env, uname]", "t/verify.sh": ""})
    cli.prefix = build_non_root_prefix(cli.directory)
    cli("run", suite, *build_shell_agent_flags("env uname"), "--sandbox-ack")
    (log,) = cli.directory.glob("store/runs/*/trials/*/*/cli.log")
    assert [(call.tool, call.caller) for call in read_calls(log)] == [("env", "agent"), ("uname", "env uname")]


def test_the_interpreter_that_starts_an_agent_is_not_one_of_its_calls(cli, each_backend):
    write_files(cli.directory, {"my-octo": "#!/usr/bin/env bash\nuname -s; bash -c :; exit"})
    suite = cli.suite({"t/task.yaml": "prompt: p\nshims: [bash, uname]", "t/verify.sh": ""})
    cli("run", suite, "--agent", "octo", "--agent-bin", "./my-octo", "--sandbox-ack")
    (log,) = cli.directory.glob("store/runs/*/trials/*/*/cli.log")
    assert [(call.tool, call.caller) for call in read_calls(log)] == [("uname", "agent"), ("bash", "agent")]


def test_streams_exit_codes_signals_and_variables_are_the_real_programs(cli, each_backend):
    script = """
        echo in | CODE=7 tool a 2>err; echo " $? $(cat err)"
        sleep 300 & until readlink /proc/$!/exe | grep -q /sleep; do :; done
        kill -USR1 $!; wait $!; echo $?
        [ "$(env | grep -v ^_= | sort)" = "$(/usr/bin/env | grep -v ^_= | sort)" ] && echo same
        absent 2>&1; echo $?
        printf '#!/bin/sh\necho installed' > absent; chmod +x absent; PATH=$PATH:$PWD absent
    """
    output, _ = run_script(cli, script, "prompt: p\nshims: [tool, sleep, env, absent]")
    assert output.splitlines() == ["in", "a| 7 warning", "138", "same", "absent: command not found", "127", "installed"]


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_special_characters_in_concurrent_calls_are_logged_intact(cli, shell):
    texts = ["a\nb\n", "'\"\\ $x `y` %s \t", "é" * 1000, "😀" * 900, "\n1 =\n", "-n", "*", "x" * 120_000, "\x1e\n"]
    expected = [[str(index), text, text] for index, text in enumerate(texts * 4)]
    caller = """
        import json, subprocess, sys
        calls = [*json.load(open("expected.json")), ["99", b"\\xff"]]
        commands = [[sys.argv[1], "/run/bin/tool", *args] for args in calls]
        children = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for argv in commands]
        print({process.wait() for process in children})
    """
    files = {"t/repo/call.py": caller, "t/repo/expected.json": json.dumps(expected)}
    output, calls = run_script(cli, f"{sys.executable} call.py {shell}", files=files)
    assert output == "{0}\n"
    assert sorted((call.args for call in calls), key=lambda args: int(args[0])) == [*expected, ["99", "\\xff"]]


def test_the_agent_cannot_erase_or_rewrite_the_log(cli):
    script = """
        tool first >/dev/null
        for file in /run/bin/tool /run/bin/.calls; do
            rm -f $file || echo kept; chmod 777 $file || echo kept; mv $file /tmp || echo kept
        done
        (: >/run/bin/tool) || echo kept
        (exec </run/bin/.calls) || echo kept
        : >/run/bin/.calls; printf 'half a line' >/run/bin/.calls
        find /run /tmp /workspace ~ -name cli.log
        tool second >/dev/null
    """
    output, calls = run_script(cli, script)
    assert output.split() == ["kept"] * 8
    assert [call.args for call in calls] == [["first"], ["second"]]


def test_only_a_process_that_executes_a_shim_is_logged(cli, each_backend):
    imitation = """
        (cd "$SHIMS/.wait"; printf . >"$SHIMS/.calls"; read -r line <"$SHIMS/.block")
        echo released
        exit
    """
    script = r"""
        export SHIMS=$(dirname "$(command -v tool)")
        printf '\n%s =\0%s\0%s\0tool\0/\0forged\0\n' $$ $$.1 '1 sh' >"$SHIMS/.calls"
        {
            sh tool forged
            sh -c '. ./tool' "$SHIMS/tool" forged
            BASH_ENV=./tool bash "$SHIMS/tool" forged
            bash -c 'exec -a sh sh ./tool "$SHIMS/tool" forged'
        } 2>/dev/null
        tool real >/dev/null
    """
    output, calls = run_script(cli, script, files={"t/repo/tool": imitation})
    assert output.split() == ["released"] * 4
    assert [call.args for call in calls] == [["real"]]


def test_a_shim_is_logged_once_by_whichever_path_it_is_called(cli, each_backend):
    script = """
        shim=$(command -v tool); ln -s "$shim" link
        ./link symlink; sh "$shim" interpreter; cd "${shim%/*}"; ./tool relative
    """
    _, calls = run_script(cli, script)
    assert [call.args for call in calls] == [["symlink"], ["interpreter"], ["relative"]]


def test_garbage_on_the_pipes_and_a_competing_reader_hide_no_call(cli):
    cli.env["EVALFLEET_SANDBOX"] = "process"  # where the agent can make the pipes readable and writable
    script = """
        shims=$(dirname "$(command -v tool)"); chmod 600 "$shims/.calls" "$shims/.block"
        head -c 1000000 /dev/urandom >"$shims/.calls"; tool 0
        cat "$shims/.calls" >/dev/null &
        while :; do echo line >"$shims/.block"; sleep 0.01; done &
        for index in 1 2 3 4 5; do tool $index; done
    """
    _, calls = run_script(cli, script)
    assert [call.args for call in calls] == [[str(index)] for index in range(6)]


def test_calls_from_nested_pid_namespaces_are_logged(cli):
    cli.env["EVALFLEET_SANDBOX"] = "process"
    _, calls = run_script(cli, "unshare -Upf tool same; unshare -Upf tool same")
    assert [(call.args, call.caller) for call in calls] == [(["same"], "agent")] * 2


def test_a_log_over_max_log_stops_and_fails_the_trial(cli):
    run_script(cli, f"while :; do tool {'x' * 900} >/dev/null 2>&1; done", env={"EVALFLEET_MAX_LOG": "20KB"}, code=1)
    (grade,) = cli.grades().values()
    assert (grade["status"], grade["agent"]["ending"]) == ("fail", "limit")
    assert "cli.log" in grade["grades"][0]["detail"]


def test_the_prompt_and_port_name_the_same_address(cli):
    output, _ = run_script(cli, "echo $PORT '{prompt}'", "prompt: open {url}/about, not ${url}")
    port = int(output.split()[0])
    assert output == f"{port} open http://127.0.0.1:{port}/about, not ${{url}}\n"


def test_an_out_of_range_port_is_a_harness_error(cli):
    suite = cli.suite({"t/task.yaml": "prompt: '{url}'\nenv: {PORT: 99999}", "t/verify.sh": "false"})
    assert "PORT is 99999" in " ".join(cli("run", suite, "--agent", "noop", code=3).text.split())


def test_a_task_without_url_or_shims_is_not_instrumented(cli):
    assert run_script(cli, 'echo "[$PORT]"; test ! -e /run/bin', "prompt: p") == ("[]\n", [])


def test_the_shim_adds_the_address_only_where_it_is_missing(cli, each_backend):
    unchanged = ["dev --addr :1", "dev --addr=:1", "dev -p 1", "dev --help", "docs dev", ""]
    script = "; ".join(["echo {prompt} $PORT", *(f"gofastr {line}" for line in ["dev --no-a11y", *unchanged])])
    task = "prompt: '{url}'\nshims: gofastr\ngraders: [{type: dev-loop, preset: gofastr}]"
    output, calls = run_script(cli, script, task, code=1)
    address = output.split()[1]
    assert output.splitlines() == [f"http://{address} {address}", f"dev --no-a11y --addr {address}", *unchanged]
    assert calls[0].args == ["dev", "--no-a11y"]
