import signal
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli import SMOKE, build_shell_agent_flags, find_processes
from tests.support.gates import TASK, Gate
from tests.support.registries import add_run, wait_for_workers
from tests.support.servers import Minio, reserve_port, wait_until


def start_autoscaler(cli, *arguments, env=None):
    log = cli.directory / "autoscale.log"
    with log.open("w") as file:
        process = cli.start("autoscale", *arguments, env=env, stdout=file, stderr=file)
    process.log_path = log
    wait_until(lambda: "autoscaler is ready" in log.read_text() or process.poll() is not None)
    assert process.poll() is None, log.read_text()
    return process


def list_worker_processes(autoscaler):
    return psutil.Process(autoscaler.pid).children()


def fetch_metrics(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_a_run_scales_the_fleet_up_from_zero_and_back_without_interrupting_a_trial(fleet, broker, registry):
    gate, port = Gate(fleet), reserve_port()
    autoscaler = start_autoscaler(fleet, "--max", "2", "--idle", "0.5s", "--metrics-port", port)
    wait_until(lambda: fetch_metrics(port).get("evalfleet_workers_wanted") == 0)
    assert list_worker_processes(autoscaler) == []

    run = fleet(
        "run", fleet.suite(TASK), *build_shell_agent_flags(gate.name), "--trials", "3", "--detach", "--json"
    ).json["run"]
    slow, quick = gate.wait_for_blocked(2)
    assert len(list_worker_processes(autoscaler)) == 2
    assert not any(broker.password in " ".join(worker.cmdline()) for worker in list_worker_processes(autoscaler))
    busy = {"evalfleet_jobs_unfinished": 3, "evalfleet_jobs_running": 2, "evalfleet_workers_wanted": 2}
    wait_until(lambda: busy.items() <= fetch_metrics(port).items())
    quick.kill()
    (third,) = gate.wait_for_blocked(exclude=[slow, quick])
    third.kill()

    # The queue is empty and one worker is surplus. The other is kept until its trial finishes.
    wait_until(lambda: len(list_worker_processes(autoscaler)) == 1)
    assert gate.list_blocked() == [slow]  # the original process, so the trial was not restarted
    wait_until(lambda: fetch_metrics(port).get(f"evalfleet_run_trials {run} pass") == 2)
    slow.kill()
    results = fleet("status", run, "--wait", "--json").json
    assert (results["state"], results["passed"]) == ("finished", 3)
    wait_until(lambda: not list_worker_processes(autoscaler) and not registry.list_workers())
    log = autoscaler.log_path.read_text()
    assert (log.count("started worker"), log.count("removed idle worker"), log.count("1 passed")) == (2, 2, 3)


@pytest.mark.long
def test_an_unservable_run_keeps_no_worker_and_reports_the_missing_requirement(cli, broker, registry):
    cli.env["EVALFLEET_BROKER"] = broker.url
    autoscaler = start_autoscaler(cli, "--max", "1", "--idle", "0.1s")
    wait_until(lambda: registry.get_scaling_note("any"))
    suite = cli.suite(TASK | {"t/task.yaml": "prompt: p\nrequires: [no-such-tool]"})
    assert "autoscaler" in cli("run", suite, "--agent", "noop", "--detach").err
    wait_until(
        lambda: "removed idle worker" in autoscaler.log_path.read_text() and not list_worker_processes(autoscaler)
    )
    assert "the autoscaler's workers lack no-such-tool" in cli("status", "latest").err
    assert autoscaler.log_path.read_text().count("started worker") == 1


@pytest.mark.long
def test_a_last_worker_that_dies_holding_the_last_job_is_replaced(fleet):
    gate, autoscaler = Gate(fleet), start_autoscaler(fleet, "--max", "1")
    fleet("run", fleet.suite(TASK), *build_shell_agent_flags(gate.name), "--detach")
    (first,) = gate.wait_for_blocked()
    list_worker_processes(autoscaler)[0].kill()
    gate.wait_for_blocked(exclude=[first])
    gate.open()
    assert fleet("status", "latest", "--wait", "--json").json["passed"] == 1


@pytest.mark.long
def test_the_first_signal_drains_workers_and_the_second_requeues_their_trials(fleet, registry):
    gate, autoscaler = Gate(fleet), start_autoscaler(fleet, "--max", "1", "--slots", "2")
    run = fleet("run", fleet.suite(TASK), *build_shell_agent_flags(gate.name), "--trials", "2", "--detach").out.strip()
    finishing_trial, _ = gate.wait_for_blocked(2)
    wait_for_workers(registry)
    autoscaler.send_signal(signal.SIGINT)
    wait_for_workers(registry, draining=True)
    finishing_trial.kill()
    wait_until(lambda: registry.get_counts(run).passed == 1)
    autoscaler.send_signal(signal.SIGINT)
    assert autoscaler.wait(60) == 0
    assert (registry.get_lease_holders(run), registry.count_unfinished_jobs(run)) == ({}, 1)
    gate.wait_for_blocked(0)


@pytest.mark.long
def test_workers_do_not_outlive_a_killed_autoscaler(cli, broker, registry):
    autoscaler = start_autoscaler(cli, "--min", "1", "--broker", broker.url)
    wait_until(registry.list_workers)
    (worker,) = registry.list_workers()
    assert find_processes(worker.name)
    autoscaler.kill()
    wait_until(lambda: not find_processes(worker.name))
    assert registry.list_workers() == []


def test_an_invalid_worker_configuration_is_rejected_at_startup(cli, broker):
    env = {"EVALFLEET_SANDBOX": "bubblewrap", "PATH": str(cli.directory)}
    assert "bubblewrap" in cli("autoscale", "--broker", broker.url, env=env, code=2).err


@pytest.mark.long
def test_workers_are_restarted_until_the_store_is_available(cli, broker, registry, tmp_path):
    with Minio(tmp_path / "minio") as minio:
        cli.env |= minio.env | {"EVALFLEET_BROKER": broker.url, "EVALFLEET_STORE": minio.create_store_url()}
        autoscaler = start_autoscaler(cli)
        minio.kill()
        add_run(registry, 1)
        wait_until(lambda: "exited with code 2" in autoscaler.log_path.read_text())
        minio.start()
        wait_until(registry.list_workers)


def test_driver_none_starts_no_worker_and_omits_gauges_during_a_redis_outage(cli, broker):
    port = reserve_port()
    autoscaler = start_autoscaler(cli, "--driver=none", "--slots=2", "--metrics-port", port, "--broker", broker.url)
    cli("run", SMOKE, "--task", "count-errors", "--agent", "noop", "--trials", "5", "--detach", "--broker", broker.url)
    wait_until(lambda: fetch_metrics(port).get("evalfleet_workers_wanted") == 3)
    assert list_worker_processes(autoscaler) == []
    broker.kill()
    wait_until(lambda: fetch_metrics(port) == {"evalfleet_up": 0})
    broker.start()
    wait_until(lambda: fetch_metrics(port)["evalfleet_up"] == 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--min 3 --max 2", "--max 2"),
        ("--driver aws", "--group"),
        ("--driver local --group g", "--group"),
        ("--driver none", "--metrics-port"),
        ("--idle 30", "--idle"),
        ("--metrics-port {used_port}", "cannot serve metrics"),
    ],
)
def test_invalid_usage_is_rejected(cli, broker, arguments, message):
    arguments = arguments.format(used_port=broker.port).split()
    assert message in cli("autoscale", "--broker", broker.url, *arguments, code=2).err
