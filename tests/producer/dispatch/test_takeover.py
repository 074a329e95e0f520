from threading import Thread

import pytest

from evalfleet.producer.dispatch.following import follow_fleet
from evalfleet.runs.lookup import load_plan
from evalfleet.store import open_store
from evalfleet.workers.fleet.registry import JobRegistry
from tests.support.cli import build_shell_agent_flags
from tests.support.gates import Gate
from tests.support.servers import wait_until


@pytest.mark.long
def test_a_worker_that_starts_during_a_local_resume_drops_the_run(cli, broker):
    gate, fleet = Gate(cli), ("--broker", broker.url)
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    cli("run", suite, *build_shell_agent_flags(gate.name), "--trials", "3", "--detach", *fleet)
    waiting = cli.start("status", "latest", "--wait", *fleet)
    resumed = cli.start("resume", "latest", "-j", "1")
    gate.wait_for_blocked()
    cli.worker(*fleet)
    wait_until(lambda: not JobRegistry(broker.url).list_runs())
    assert len(gate.list_blocked()) == 1
    gate.open()
    assert (resumed.wait(), waiting.wait()) == (0, 0)
    assert len(list(cli.directory.glob("store/runs/*/trials/*/*/workspace.tar.zst"))) == 3


@pytest.mark.parametrize("closer", ["worker", "waiting command"])
@pytest.mark.long
def test_a_fleet_that_owed_only_a_summary_does_not_close_a_local_resume(cli, broker, registry, closer):
    gate, fleet = Gate(cli), ("--broker", broker.url)
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    run = cli("run", suite, *build_shell_agent_flags(gate.name), "--detach", "--json", *fleet).json["run"]
    registry.halt_run(run, "Stopped, and then its worker died.")
    resumed = cli.start("resume", "latest")
    gate.wait_for_blocked()
    if closer == "worker":
        cli.worker(*fleet)
    else:
        store = open_store(cli.env["EVALFLEET_STORE"])
        Thread(target=follow_fleet, args=(store, load_plan(store, run), registry, None), daemon=True).start()
    wait_until(lambda: not registry.list_runs())
    assert cli("status", run, "--json", code=None).json["state"] == "running"
    gate.open()
    assert resumed.wait() == 0
