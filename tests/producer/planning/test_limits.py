"""Each limit at its real default size, just under and just over. `pytest -m long -s` prints what each costs."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from evalfleet.settings import GIB, MIB
from tests.support.cli import build_shell_agent_flags
from tests.support.servers import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "true"}
MOST_MEMORY = 150 * MIB
# A child of pytest itself would inherit pytest's peak.
METER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10], file=open("cost", "w"))
sys.exit(code)
"""


@pytest.fixture(autouse=True)
def _remove_large_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def measured(cli, *arguments, meanwhile=None):
    """A command's exit code, the end of its output, and the peak memory of its largest process, an agent's included."""
    cli.prefix = [sys.executable, "-c", METER]
    with (cli.directory / "out").open("w") as out, (cli.directory / "err").open("w") as err:
        meter = cli.start(*arguments, stdout=out, stderr=err)
    if meanwhile:
        meanwhile(psutil.Process(meter.pid))
    meter.wait()
    seconds, peak = json.loads((cli.directory / "cost").read_text())
    print(f"\n{arguments[0]} exits {meter.returncode}: {seconds:.1f} s of CPU, {peak // MIB} MiB")
    shown = subprocess.check_output(["tail", "-c", "10000", "err", "out"], cwd=cli.directory, text=True)
    return meter.returncode, shown, peak


def in_bounded_memory(cli, *arguments, code=0, **options):
    ended, shown, peak = measured(cli, *arguments, **options)
    assert ended == code, shown
    assert peak < MOST_MEMORY
    return shown


def test_the_largest_suite(cli):
    size = 2 * GIB - MIB
    suite = cli.suite(TASK | {"t/repo/data": "", "t/verify.sh": f'test "$(stat -c %s data)" = {size}'})
    with (suite / "t/repo/data").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(size // MIB))
    in_bounded_memory(cli, "run", suite, "--agent", "noop")
    os.truncate(suite / "t/repo/data", 2 * GIB + 1)
    assert "EVALFLEET_MAX_BUNDLE" in in_bounded_memory(cli, "run", suite, "--agent", "noop", code=2)


@pytest.mark.parametrize(
    ("script", "limit", "setting"),
    [
        ("head -c {} /dev/urandom > data", GIB, "EVALFLEET_MAX_CHANGE"),
        ("yes an ordinary line that an agent might print again and again | head -c {}", 256 * MIB, "EVALFLEET_MAX_LOG"),
        ("head -c {} /dev/zero | tr '\\0' x", 256 * MIB, "EVALFLEET_MAX_LOG"),
        ("yes an ordinary line of warning | head -c {} >&2", 256 * MIB, "EVALFLEET_MAX_LOG"),
    ],
    ids=["change", "transcript", "transcript of one line", "stderr"],
)
def test_the_largest_evidence(cli, script, limit, setting):
    suite = cli.suite(TASK)
    in_bounded_memory(cli, "run", suite, *build_shell_agent_flags(script.format(limit - MIB)))
    in_bounded_memory(cli, "regrade", "latest")
    in_bounded_memory(cli, "show", "latest", "t")
    in_bounded_memory(cli, "pull", "latest", "pulled")
    assert limit - MIB in {path.stat().st_size for path in (cli.directory / "pulled").rglob("*")}
    assert setting in in_bounded_memory(cli, "run", suite, *build_shell_agent_flags(script.format(limit + 1)), code=1)


def test_the_most_trials(cli):
    run = "run", cli.suite(TASK), "--agent", "noop", "--json", "--trials"
    assert "EVALFLEET_MAX_TRIALS" in in_bounded_memory(cli, *run, 1_000_001, code=2)

    def interrupt(meter):
        wait_until(lambda: any(cli.directory.glob("store/runs/*/trials/*/grade.json")))
        meter.children()[0].send_signal(signal.SIGINT)

    in_bounded_memory(cli, *run, 1_000_000, code=3, meanwhile=interrupt)
    results = json.loads((cli.directory / "out").read_text())
    assert (results["state"], results["trials"]) == ("incomplete", 1_000_000)
    assert results["passed"] > 0
    in_bounded_memory(cli, "status", "latest")
    in_bounded_memory(cli, "report", "latest")
    in_bounded_memory(cli, "pull", "latest", "pulled")


def test_the_most_trials_on_a_fleet(fleet):
    in_bounded_memory(fleet, "run", fleet.suite(TASK), "--agent", "noop", "--trials", 1_000_000, "--detach")
    in_bounded_memory(fleet, "resume", "latest", "--detach")
    assert "Cancelled" in in_bounded_memory(fleet, "cancel", "latest")


@pytest.mark.parametrize(
    ("script", "under", "over", "setting"),
    [
        ("for n in $(seq {}); do sleep 600 & done", 1000, 1050, "EVALFLEET_MAX_PROCESSES"),
        ("head -c {}M /dev/zero > data", 8000, 8400, "EVALFLEET_MAX_DISK"),
        ("python3 -c \"import time; a = b'x' * ({} << 20); time.sleep($0)\"", 8000, 8400, "EVALFLEET_MAX_MEMORY"),
    ],
    ids=["processes", "disk", "memory"],
)
def test_the_most_that_a_trial_may_use(cli, script, under, over, setting):
    """Needs 9 GiB of free memory. Past the limit, the agent waits until it is stopped."""
    for amount, seconds, code in ((under, 3, 0), (over, 600, 1)):
        agent = build_shell_agent_flags(f"{script.format(amount)}; sleep $0; rm -f data".replace("$0", str(seconds)))
        ended, shown, _ = measured(cli, "run", cli.suite(TASK), *agent)
        assert (ended, setting in shown) == (code, bool(code)), shown
