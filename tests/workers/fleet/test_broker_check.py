"""Redis servers that are restricted or unusable, and Celery's environment variables."""

import json

import pytest

from evalfleet.workers.fleet.broker import PROBE_COMMANDS, BrokerUnusableError
from evalfleet.workers.fleet.registry import JobRegistry
from tests.support.cli import build_shell_agent_flags
from tests.support.gates import TASK, Gate
from tests.support.servers import Redis, reserve_port, wait_until
from tests.support.tcp_proxy import run_proxy

pytestmark = pytest.mark.dedicated_broker
NO_DANGEROUS_COMMANDS = "~* +@all -@dangerous"


def get_unusable_reason(url):
    with pytest.raises(BrokerUnusableError) as raised:
        JobRegistry(url)
    return raised.value.reason


@pytest.mark.long
def test_a_run_and_a_scale_in_work_without_dangerous_commands(fleet, broker, registry):
    fleet.env["EVALFLEET_BROKER"] = broker.create_user(NO_DANGEROUS_COMMANDS)
    broker.client.config_resetstat()
    with (fleet.directory / "autoscale.log").open("w") as log:
        fleet.start("autoscale", "--max", "1", "--idle", "1s", stderr=log)
    assert fleet("run", fleet.suite(TASK), "--agent", "noop", "--trials", "2", "--json").json["passed"] == 2
    wait_until(lambda: "removed idle worker" in (fleet.directory / "autoscale.log").read_text())
    assert broker.client.acl_log() == []
    used_commands = {name.removeprefix("cmdstat_").split("|")[0] for name in broker.client.info("commandstats")}
    probed_commands = {command.split()[0].lower() for command in PROBE_COMMANDS}
    assert used_commands - probed_commands - {"acl", "config", "hello", "client"} == set()
    fleet("doctor")


def test_the_probe_succeeds_and_leaves_no_key(broker):
    broker.client.config_resetstat()
    JobRegistry(broker.url)
    statistics = broker.client.info("commandstats")
    assert [name for name, counts in statistics.items() if counts["failed_calls"] and "client" not in name] == []
    assert broker.client.keys() == []


@pytest.mark.parametrize(
    ("flags", "database", "expected_term"),
    [
        (["--cluster-enabled", "yes", "--cluster-port", None], 0, "cluster mode"),
        (["--cluster-enabled", "yes", "--cluster-port", None], 1, "cluster mode"),
        (["--maxmemory", "1"], 0, "maxmemory"),
        (["--replicaof", "127.0.0.1", None], 0, "replica"),
        (["--rename-command", "EVALSHA", ""], 0, "EVALSHA"),
    ],
)
def test_a_permanent_error_is_named(tmp_path, flags, database, expected_term):
    server = Redis(tmp_path)
    server.extra_flags = [str(reserve_port()) if flag is None else flag for flag in flags]
    with server:
        assert expected_term in get_unusable_reason(f"{server.url.removesuffix('0')}{database}")


@pytest.mark.parametrize("rules", ["~* +@all -@scripting", "~* +@all -brpop", "~* +@all -multi", "~ef:* +@all"])
def test_an_acl_that_denies_a_required_command_or_key_is_named(broker, rules):
    assert "ACL" in get_unusable_reason(broker.create_user(rules))


def test_a_server_without_lpop_count_is_named(broker):
    def add_lpop_argument(chunk):  # Redis 8 then gives the reply that 6.0 gives to a count
        return chunk.replace(b"*3\r\n$4\r\nLPOP\r\n", b"*4\r\n$4\r\nLPOP\r\n$1\r\n1\r\n")

    with run_proxy(broker, add_lpop_argument) as port:
        assert "6.2" in get_unusable_reason(broker.url.replace(f":{broker.port}/", f":{port}/"))


def test_a_revoked_password_is_a_permanent_error(broker, registry):
    registry.redis.config_set("requirepass", "changed")
    registry.redis.connection_pool.disconnect()
    with pytest.raises(BrokerUnusableError):
        registry.check_usable()


def test_one_dropped_connection_at_startup_is_retried(broker):
    dropped = iter([None])
    with run_proxy(broker, lambda chunk: next(dropped, chunk)) as port:
        assert JobRegistry(broker.url.replace(f":{broker.port}/", f":{port}/")).list_runs() == []


def test_maxmemory_during_a_run_is_named_and_the_running_trial_is_committed(fleet, broker, registry):
    gate = Gate(fleet)
    fleet.worker()
    run = fleet.start("run", fleet.suite(TASK), *build_shell_agent_flags(gate.name), "--trials", "2", "--json")
    gate.wait_for_blocked()
    broker.client.config_set("maxmemory", 1)
    output, errors = run.communicate(timeout=60)
    assert (run.returncode, json.loads(output)["state"]) == (3, "incomplete")
    assert "maxmemory" in errors
    assert broker.password not in output + errors
    assert "maxmemory" in fleet("doctor", "--json", code=3).out
    assert "maxmemory" in fleet("run", fleet.suite(TASK), "--agent", "noop", code=2).err
    status = fleet("status", "latest", "--json")
    assert (status.json["trials"], "maxmemory" in status.err) == (2, True)
    assert "maxmemory" in fleet("status", "latest", "--wait", code=3).err
    gate.open()
    wait_until(lambda: registry.get_counts(json.loads(output)["run"]).passed)
    assert [grade["status"] for grade in fleet.grades().values()] == ["pass"]
    broker.client.config_set("maxmemory", 0)
    assert fleet("status", "latest", "--wait", "--json").json["passed"] == 2


def test_celery_variables_do_not_override_the_broker_and_still_reach_a_task(fleet, broker):
    other_database = f"{broker.url.removesuffix('0')}1"
    for name in "BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND":
        fleet.env[f"CELERY_{name}"] = other_database
    fleet.env |= dict.fromkeys(["CELERY_CONFIG_MODULE", "CELERY_LOADER", "DJANGO_SETTINGS_MODULE"], "no_such.module")
    fleet.worker()
    suite = fleet.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "test -e found"})
    agent = build_shell_agent_flags('test -n "$CELERY_LOADER" && touch found')
    assert fleet("run", suite, *agent, "--pass-env", "CELERY_LOADER", "--json", timeout=60).json["passed"] == 1
    assert "cmdstat_select" not in broker.client.info("commandstats")
