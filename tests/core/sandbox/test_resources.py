"""Exhaustion of the machine's CPU, memory or disk never fails a trial."""

import json
import os
import ssl
from contextlib import ExitStack
from pathlib import Path

import pytest

from scripts.tools import ensure_conda_bin
from tests.support.certificates import create_certificates
from tests.support.cli import build_shell_agent_flags
from tests.support.web import RecordingServer

ONE_CPU = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]


@pytest.mark.long
def test_cpu_contention_does_not_count_towards_a_timeout_but_a_loop_still_times_out(cli):
    use_cpu = "python3 -ISc 'import time\nwhile time.process_time() < 0.5: pass'"
    files = {f"t{index}/verify.sh": use_cpu for index in range(8)} | {"loop/verify.sh": "while :; do :; done"}
    files |= {path.replace("verify.sh", "task.yaml"): "prompt: p" for path in files}
    cli.prefix = ONE_CPU
    run = cli("run", cli.suite(files), "--agent", "noop", "-j", 9, "--verify-timeout", "2s", "--json", code=1)
    assert [case["id"] for case in run.json["arms"][0]["cases"] if not case["passed"]] == ["loop"]
    assert run.json["failed"] == 1


@pytest.fixture
def memory_cgroup():
    """The `cgroup.procs` file of a new cgroup that is limited to 400 MiB."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = Path(f"/sys/fs/cgroup/memory{paths['memory']}" if "memory" in paths else "/sys/fs/cgroup")
    if not os.access(parent, os.W_OK) and not os.environ.get("CI"):
        pytest.skip("creating a cgroup needs root")
    (directory := parent / f"evalfleet-test-{os.getpid()}").mkdir()
    (directory / ("memory.limit_in_bytes" if "memory" in paths else "memory.max")).write_text(str(400 << 20))
    yield directory / "cgroup.procs"
    directory.rmdir()


@pytest.mark.long
def test_an_out_of_memory_kill_within_the_limit_is_an_error_and_a_kill_by_the_agent_is_not(cli, memory_cgroup):
    allocate = "python3 -ISc 'b\"x\" * (900 << 20)'"
    solutions = {"agent": f"{allocate}; sleep 0.6; true", "grader": "true", "self-kill": "sh -c 'kill -9 $$'"}
    files = {f"{name}/solutions/reference.sh": script for name, script in solutions.items()}
    files |= {f"{name}/task.yaml": "prompt: p" for name in solutions}
    files |= {"agent/verify.sh": "false", "grader/verify.sh": allocate, "self-kill/verify.sh": "kill -9 $$"}
    cli.prefix = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', memory_cgroup]
    cli("run", cli.suite(files), "--agent", "reference", "-j", 1, code=None)
    cli.prefix = []
    outcomes = {grade["task"]: (grade["status"], grade.get("step")) for grade in cli.grades().values()}
    assert outcomes == {"agent": ("error", "agent"), "grader": ("error", "grade"), "self-kill": ("fail", None)}
    assert len(list(cli.directory.glob("store/runs/*/trials/agent.*/*/error.json"))) == 3


@pytest.mark.parametrize(("max_disk", "status"), [("1GiB", "error"), ("8MiB", "fail")])
def test_a_full_scratch_disk_is_an_error_unless_the_trial_exceeded_its_own_limit(cli, max_disk, status):
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "false"})
    (scratch := cli.directory / "scratch").mkdir()
    small_disk = ["--size", str(40 << 20), "--tmpfs", scratch]
    cli.prefix = [ensure_conda_bin("bubblewrap") / "bwrap", "--dev-bind", "/", "/", *small_disk]
    env = {"EVALFLEET_SCRATCH": str(scratch), "EVALFLEET_MAX_DISK": max_disk}
    cli("run", suite, *build_shell_agent_flags("head -c 100M /dev/zero > big"), env=env, code=None)
    cli.prefix = []
    assert [grade["status"] for grade in cli.grades().values()] == [status]


def test_a_grader_that_fails_while_a_granted_host_is_unavailable_is_an_error(cli, tmp_path):
    cli.env["SSL_CERT_FILE"] = str(create_certificates(tmp_path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "public.crt", tmp_path / "private.key")
    servers = {
        f"{scheme}-{status}": RecordingServer("text", status) for scheme in ("http", "https") for status in (503, 404)
    }
    files = {}
    with ExitStack() as stack:
        for name, server in servers.items():
            scheme = name.partition("-")[0]
            if scheme == "https":
                server.socket = context.wrap_socket(server.socket, server_side=True)
            stack.enter_context(server)
            fetch = f"import urllib.request as web; web.urlopen('{scheme}://{server.host}/simple')"
            grader = {"type": "command", "run": f'python3 -c "{fetch}" 2>&-', "allow_hosts": server.host}
            files[f"{name}/task.yaml"] = json.dumps({"prompt": "p", "graders": [grader]})
        cli("run", cli.suite(files), "--agent", "noop", "-j", 4, code=None)
    statuses = {grade["task"]: grade["status"] for grade in cli.grades().values()}
    assert statuses == {"http-503": "error", "https-503": "error", "http-404": "fail", "https-404": "fail"}
