"""Each call of the scripted model costs $0.0003 at gpt-4o's price."""

import time

import pytest

from evalfleet.producer.dispatch.local import RowsRun
from evalfleet.runs.lookup import find_run
from evalfleet.store.directory import DirectoryStore
from evalfleet.workers.jobs import load_remaining_backlog
from tests.support.rows import write_rows
from tests.support.rows_model import HttpResponse, respond_correctly
from tests.support.servers import wait_until

PRICED_FLAGS = ("--model", "openai/gpt-4o", "--match", "exact")


class SlowStore(DirectoryStore):
    """Commits grades far more slowly than model calls return."""

    def create(self, key, data):
        if b'"verdict"' in data:
            time.sleep(0.3)
        return super().create(key, data)


def test_max_cost_requires_a_priced_model(model, cli):
    flags = ("--model", "openai/m", "--match", "exact", "--max-cost", 1)
    assert "no known price" in cli("rows", write_rows(cli, 1), *flags, code=2).err
    assert "has neither" in cli("rows", "inputs.jsonl", "--cmd", '["cat"]', *flags[2:], code=2).err


@pytest.mark.parametrize("in_flight", [1, 4])
def test_no_row_starts_after_max_cost_despite_slow_commits(model, cli, monkeypatch, in_flight):
    cli("rows", write_rows(cli, 100), *PRICED_FLAGS, "--max-cost", 0, "-j", in_flight, code=3)
    assert model.calls == []
    for name, value in model.env.items():
        monkeypatch.setenv(name, value)
    store = SlowStore(cli.directory / "store")
    plan = find_run(store, "latest").replace(max_cost=0.001)

    results = RowsRun(store, plan, load_remaining_backlog(store, plan)).finish()
    assert "--max-cost" in results.reason
    assert 4 <= len(model.calls) < 4 + in_flight
    assert results.passed == len(model.calls)


def test_a_fleet_exceeds_max_cost_by_at_most_the_rows_in_flight(model, fleet, registry):
    for _ in range(2):
        fleet.worker("--slots", "1")
    wait_until(lambda: len(registry.list_workers()) == 2)
    model.delay = 0.3  # so that both are likely to hold a batch
    results = fleet("rows", write_rows(fleet, 40), *PRICED_FLAGS, "--max-cost", 0.0001, "-j", 4, "--json", code=3).json
    assert "--max-cost" in results["reason"]
    assert 1 <= results["passed"] == len(model.calls) <= 4


@pytest.mark.long
def test_resume_counts_the_cost_of_ungraded_outputs(model, anywhere):
    cli = anywhere
    model.script = lambda call: HttpResponse(400, "no") if call.verifier_data else respond_correctly(call)
    models = ("--model", "openai/gpt-4o", "--verifier-model", "openai/gpt-4o")
    results = cli("rows", write_rows(cli, 20), *models, "--max-cost", 0.001, "-j", 1, "--json", code=3).json
    assert "--max-cost" in results["reason"]
    assert len(model.subject_inputs) == 4

    model.script, model.calls = respond_correctly, []
    cli("resume", "latest", code=3)
    assert model.calls == []
    results = cli("resume", "latest", "--max-cost", 0.0028, "--json", code=3).json
    assert (len(model.subject_inputs), len(model.verifier_inputs), results["passed"]) == (1, 5, 5)
    assert results["cost"] == pytest.approx(0.003)
