"""Workers in separate network and mount namespaces, under a network partition."""

import json

import pytest

from tests.support.cli import build_shell_agent_flags
from tests.support.gates import TASK, Gate
from tests.support.network import VirtualNetwork
from tests.support.servers import Minio, Redis, wait_until


def create_hub_server(server_type, network, directory):
    class Remote(server_type):
        def build_command(self):
            argv, env = super().build_command()
            return [*network.hub.prefix, "env", "-C", self.directory, *argv], env | {"PATH": "/usr/bin:/bin"}

        def is_ready(self):
            return True  # unreachable from this namespace; `doctor` checks it from inside

    return Remote(directory, network.address)


@pytest.fixture
def network(cli):
    data = cli.directory / "minio/data"
    (data / Minio.bucket).mkdir(parents=True)
    with (
        VirtualNetwork() as network,
        create_hub_server(Redis, network, cli.directory / "redis") as broker,
        create_hub_server(Minio, network, data.parent) as minio,
    ):
        cli.env |= minio.env | {"EVALFLEET_BROKER": broker.url, "EVALFLEET_STORE": minio.create_store_url()}
        cli.prefix = network.add_host().prefix
        wait_until(lambda: cli("doctor", code=None).exit_code == 0)
        yield network


def start_worker(cli, network, name):
    """Start a worker that cannot see the test's directory, which holds the suite, the store's data and HOME."""
    host, client_prefix = network.add_host(cli.directory, "/dev/shm"), cli.prefix
    assert host.run("ls", "-A", cli.directory) == ""
    cli.prefix = host.prefix
    host.worker = cli.worker("--name", name, "--slots", "2", env={"TMPDIR": str(cli.directory)})
    cli.prefix = client_prefix
    return host


def test_a_partitioned_workers_trials_are_committed_once_by_another(cli, network, tmp_path_factory):
    gate = Gate(cli, tmp_path_factory.mktemp("gate"))
    run_arguments = "run", cli.suite(TASK), *build_shell_agent_flags(gate.name), "--trials", "2", "--detach"
    partitioned = start_worker(cli, network, "partitioned")
    run = cli(*run_arguments).out.strip()
    finished_trial, running_trial = gate.wait_for_blocked(2)
    network.disconnect_host(partitioned)
    finished_trial.kill()
    spare = start_worker(cli, network, "spare")

    for restarted in gate.wait_for_blocked(2, exclude=[finished_trial, running_trial]):
        restarted.kill()
    results = cli("status", run, "--wait", "--json").json
    assert (results["state"], results["trials"], results["passed"]) == ("finished", 2, 2)
    grades = cli.grades(run)
    assert gate.list_blocked() == [running_trial], "a partitioned worker must keep its trial running"

    network.reconnect_host(partitioned)
    wait_until(lambda: not gate.list_blocked(), message="the stale trial was never fenced off")
    spare.worker.terminate()
    assert spare.worker.wait(60) == 0
    # Two trials at once show that both of its slots have recovered.
    cli(*run_arguments)
    gate.wait_for_blocked(2)
    gate.open()
    assert cli("status", "latest", "--wait", "--json").json["passed"] == 2

    assert (cli.grades(run), cli("status", run, "--wait", "--json").json) == (grades, results)
    evidence = [json.loads((trial / "evidence.json").read_text()) for trial in cli.pull(run).values()]
    assert [record["worker"] for record in evidence] == ["spare", "spare"]
