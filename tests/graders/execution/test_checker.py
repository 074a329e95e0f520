import fcntl
import os
import signal
import subprocess
import sys
import time
from functools import partial
from operator import truediv

import psutil
import pytest

from evalfleet.errors import HarnessError, StoppedError
from evalfleet.graders.execution.checker import run_check
from evalfleet.records.verdict import Verdict


def run(check, argument=None, cpu_seconds=60):
    return run_check(check, argument, cpu_seconds, lambda: None)


def consume_cpu(seconds):
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        pass
    return Verdict(True, str(os.getpid()))


def get_checker_pid():
    return int(run(consume_cpu, 0).detail)


def wait_for_exit(pid):
    deadline = time.monotonic() + 30
    while subprocess.getoutput(f"ps -o stat= -p {pid}").strip()[:1] not in ("", "Z"):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("check", "argument", "reason"),
    [
        (consume_cpu, 100, "timed out after 1s"),
        (bytes, 8 << 30, "too large"),
        (signal.raise_signal, signal.SIGABRT, "too large"),
    ],
    ids=["cpu", "memory", "crash"],
)
@pytest.mark.long
def test_exceeding_a_limit_is_a_fail_and_the_next_check_runs(check, argument, reason):
    verdict = run(check, argument, cpu_seconds=1)
    assert (verdict.passed, reason in verdict.detail) == (False, True)
    assert run(consume_cpu, 0).passed


def test_the_process_is_reused_and_the_cpu_limit_applies_to_each_check():
    first, second = (run(consume_cpu, 0.6, cpu_seconds=1) for _ in range(2))
    assert first.passed and first == second


@pytest.mark.parametrize(
    ("check", "argument", "is_temporary"),
    [(partial(truediv, 1), 0, False), (signal.raise_signal, signal.SIGKILL, True)],
)
def test_an_exception_or_a_kill_is_an_error(check, argument, is_temporary):
    with pytest.raises(HarnessError) as raised:
        run(check, argument)
    assert raised.value.temporary is is_temporary


def test_a_checker_killed_while_idle_is_replaced_by_one_without_the_parents_locks(tmp_path):
    pid = get_checker_pid()
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert get_checker_pid() != pid
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_stopping_the_job_kills_the_checker():
    def check_stop():
        raise StoppedError

    pid = get_checker_pid()
    with pytest.raises(StoppedError):
        run_check(time.sleep, 100, 100, check_stop)
    assert not psutil.pid_exists(pid)


def test_a_busy_checker_exits_with_its_parent():
    script = (
        "import os, time, psutil; from evalfleet.graders.execution.checker import run_check\n"
        "def exit_parent(): print(psutil.Process().children()[0].pid, flush=True); os._exit(0)\n"
        "run_check(time.sleep, 100, 100, exit_parent)"
    )
    wait_for_exit(int(subprocess.check_output([sys.executable, "-c", script], timeout=60)))
