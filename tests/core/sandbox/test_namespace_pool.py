"""Sandboxes that start from a slot's pooled namespaces behave like standalone ones."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from evalfleet.environments.base import Mount
from evalfleet.sandbox.bubblewrap.mounts import MountTable, RootFileSystem
from tests.support.cli import Cli
from tests.support.non_root import build_non_root_prefix

PRIVATE_DIRECTORIES = "/dev/shm /home/sandbox /run /tmp /var/tmp /workspace"
SKIPPED_PATHS = r"\( -path /proc -o -path /dev/pts -o -path '/*/*/*/*' \) -prune"
OPEN_PTY = "python3 -c 'import multiprocessing, os; multiprocessing.Lock(); print(os.ttyname(os.openpty()[1]))'"
# Each runs in a new sandbox, in this order.
SCRIPTS = {
    "writable": f"find / {SKIPPED_PATHS} -o -type d -writable -print -prune | sort | xargs",
    "write": f"for directory in {PRIVATE_DIRECTORIES}; do touch $directory/marker; done",
    "leftovers": f"ls -a {PRIVATE_DIRECTORIES} | grep -c marker",
    "listing": "ls -A / /dev /etc /home /run /tmp /var /var/tmp /dev/shm",
    "kernel settings": "find /proc/sys /proc/irq /proc/bus -type f -writable 2>/dev/null"
    " | grep -e core_pattern -e affinity -e pci",
    "first pty": OPEN_PTY,
    "second pty": OPEN_PTY,
    "touch null": "touch /dev/null",
    "fake bwrap error": "echo 'bwrap: execvp x: gone' >&2; exit 1",
    "killed": "kill -9 0",
}
# Each sandbox binds the same port, waits until all three have, and prints its network namespace.
SERVER = """
import os, socket, tempfile, time
server = socket.create_server(("127.0.0.1", 8080))
tempfile.mkstemp(dir="/run/shared")
while len(os.listdir("/run/shared")) < 3:
    time.sleep(0.01)
socket.create_connection(("127.0.0.1", 8080)).send(b"x")
assert server.accept()[0].recv(1) == b"x"
print(os.readlink("/proc/self/ns/net"))
"""


@pytest.fixture(scope="module", params=["current user", "non-root"])
def report(request, tmp_path_factory):
    """The output of `namespace_driver.py`, which needs a process of its own."""
    directory = tmp_path_factory.mktemp("pool")
    env = Cli(directory).env
    prefix = build_non_root_prefix(directory) if request.param == "non-root" else []
    argv = [*prefix, sys.executable, "-P", Path(__file__).with_name("namespace_driver.py"), json.dumps(SCRIPTS), SERVER]
    return json.loads(subprocess.check_output(argv, env=env, cwd=directory))


@pytest.fixture(params=["standalone", "pooled"])
def results(request, report):
    return report[request.param]


def test_a_command_can_write_only_to_private_directories_which_start_empty(results):
    assert results["writable"] == [0, PRIVATE_DIRECTORIES]
    assert (results["write"], results["leftovers"]) == ([0, ""], [1, "0"])


def test_pooled_and_standalone_sandboxes_show_the_same_files_and_no_scratch_directory(report):
    assert report["pooled"]["listing"] == report["standalone"]["listing"]
    assert "sbx-" not in report["pooled"]["listing"][1]


def test_a_command_cannot_change_kernel_settings(results):
    assert results["kernel settings"] == [1, ""]


def test_terminals_and_shared_memory_work(results):
    assert results["first pty"] == results["second pty"] == [0, "/dev/pts/0"]


def test_concurrent_commands_serve_the_same_port_in_separate_network_namespaces(report):
    assert [code for code, _ in report["concurrent"]] == [0, 0, 0]
    assert len({namespace for _, namespace in report["concurrent"]}) == 3


@pytest.mark.parametrize("report", ["non-root"], indirect=True)
def test_dev_null_can_be_touched_without_root(results):
    assert results["touch null"] == [0, ""]


def test_a_sandbox_failure_raises_and_a_command_failure_returns_its_exit_code(results):
    assert results["missing mount"] == "HarnessError"
    assert [results[name][0] for name in ("missing program", "fake bwrap error", "killed")] == [127, 1, 137]


def test_host_files_do_not_count_as_the_memory_of_a_starting_sandbox():
    table = MountTable(RootFileSystem([], "/home/sandbox", Path("/scratch")), [Mount("bind", "/any", "/home/sandbox")])
    assert table.measure_tmpfs_bytes([psutil.Process()]) == 0
