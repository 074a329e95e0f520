"""A store that starts to refuse writes: paid work stops, is kept, and is never repeated."""

import json
import signal

import pytest

from tests.support.cli import build_shell_agent_flags
from tests.support.gates import Gate, signal_worker
from tests.support.refusing_store import RefusingStore
from tests.support.rows import write_rows
from tests.support.rows_model import RowsModel, respond_correctly
from tests.support.servers import wait_until

TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "test -f done"}


@pytest.fixture
def store(cli, minio):
    with RefusingStore(minio) as proxy:
        cli.env |= proxy.env | {"EVALFLEET_SCRATCH": str(cli.directory / "scratch")}
        yield proxy


def list_spooled_attempts(cli):
    paths = cli.directory.glob("scratch/*/spool/*/[!.]*/*/evidence.json")
    return {json.loads(path.read_text())["attempt"] for path in paths}


def start_refusing_after_two_agents(cli, store, gate, *flags):
    process = cli.start(
        "run", cli.suite(TASK), *build_shell_agent_flags(f"{gate.name}; touch done"), "--trials", 6, *flags
    )
    gate.wait_for_blocked(2)
    store.refuses_writes = True
    gate.open()
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 3
    assert "AccessDenied" in stderr
    assert str(cli.directory / "scratch") in stderr


def assert_resume_keeps_attempts(cli, attempts):
    assert len(attempts) == 2
    assert cli("resume", "latest", "--json").json["passed"] == 6
    assert attempts < {grade["attempt"] for grade in cli.grades().values()}
    assert list_spooled_attempts(cli) == set()


@pytest.mark.long
def test_a_local_run_stops_and_resume_commits_its_spooled_evidence(cli, store):
    start_refusing_after_two_agents(cli, store, Gate(cli), "-j", 2)
    attempts = list_spooled_attempts(cli)
    assert str(cli.directory / "scratch") in cli("status", "latest", "--json").json["warnings"][0]
    assert "AccessDenied" in cli("resume", "latest", code=3).err
    store.refuses_writes = False
    assert_resume_keeps_attempts(cli, attempts)


@pytest.mark.parametrize("restart_worker", [False, True])
def test_a_fleet_run_halts_and_the_worker_commits_its_spooled_evidence(cli, store, broker, restart_worker):
    cli.env["EVALFLEET_BROKER"] = broker.url
    gate = Gate(cli)
    worker = cli.worker("--slots", 2)
    start_refusing_after_two_agents(cli, store, gate)
    attempts = list_spooled_attempts(cli)
    status = cli("status", "latest", "--json").json
    assert status["state"] == "incomplete"
    assert "AccessDenied" in status["warnings"][0]
    assert "AccessDenied" in cli("fleet", "--json").json["workers"][0]["store_error"]
    if restart_worker:
        signal_worker(worker, signal.SIGKILL)
    store.refuses_writes = False
    if restart_worker:
        cli.worker("--slots", 2)
    wait_until(lambda: not any(cli.directory.glob("scratch/*/spool/*/[!.]*")))
    assert_resume_keeps_attempts(cli, attempts)


@pytest.mark.parametrize("on_fleet", [False, True])
@pytest.mark.long
def test_rows_stop_calling_the_model_and_no_call_is_repeated(cli, store, request, on_fleet):
    with RowsModel() as model:

        def refuse_writes_from_tenth_call(call):
            store.refuses_writes |= len(model.calls) >= 10
            return respond_correctly(call)

        cli.env |= model.env
        model.script, model.delay = refuse_writes_from_tenth_call, 0.02
        if on_fleet:
            cli.env["EVALFLEET_BROKER"] = request.getfixturevalue("broker").url
            cli.worker()
        flags = "--model", "openai/subject", "--match", "exact", "-j", 4
        assert "AccessDenied" in cli("rows", write_rows(cli, 150), *flags, code=3).err
        assert len(model.calls) < 75
        model.script, store.refuses_writes = respond_correctly, False
        assert cli("resume", "latest", "--json").json["passed"] == 150
        assert sorted(model.subject_inputs) == sorted(f"q{index}" for index in range(150))
