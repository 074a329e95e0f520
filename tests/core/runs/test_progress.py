from datetime import timedelta

import pytest

from evalfleet.errors import UsageError
from evalfleet.producer.dispatch.following import check_not_running
from evalfleet.records.base import get_utc_now
from evalfleet.records.results import OutcomeCounts, estimate_remaining_seconds
from evalfleet.runs.lookup import load_progress
from evalfleet.runs.progress import get_run_state, start_progress
from evalfleet.store import open_store
from tests.support.results import make_run


@pytest.fixture
def started_run(tmp_path):
    """A store, and the plan of a run that this process has started in it."""
    store, plan = open_store(str(tmp_path)), make_run({"case": "p"})[0]
    start_progress(store, plan, OutcomeCounts(), fleet=False)
    return store, plan


def advance_clock(monkeypatch, progress, seconds):
    monkeypatch.setattr(
        f"evalfleet.runs.progress.{get_utc_now.__name__}", lambda: progress.updated + timedelta(seconds=seconds)
    )


def test_a_remote_run_is_running_until_its_heartbeat_expires(started_run, monkeypatch):
    store, plan = started_run
    original = load_progress(store, plan.run)
    monkeypatch.setattr("socket.gethostname", lambda: "another-machine")
    advance_clock(monkeypatch, original, 1)
    assert get_run_state(original) == "running"
    with pytest.raises(UsageError, match="another process"):
        start_progress(store, plan, OutcomeCounts(), fleet=False)
    advance_clock(monkeypatch, original, 11)
    assert get_run_state(original) == "incomplete"
    start_progress(store, plan, OutcomeCounts(), fleet=False)
    assert load_progress(store, plan.run).started != original.started


def test_a_run_with_a_live_process_cannot_restart_after_its_heartbeat_expires(started_run, monkeypatch):
    store, plan = started_run
    original = load_progress(store, plan.run)
    advance_clock(monkeypatch, original, 3600)
    assert get_run_state(original) == "running"
    with pytest.raises(UsageError):
        check_not_running(store, plan, fleet=True)
    with pytest.raises(UsageError, match="another process"):
        start_progress(store, plan, OutcomeCounts(), fleet=False)


@pytest.mark.parametrize("done, remaining, seconds", [(0, 0, None), (1, 999, None), (20, 980, 2940), (2, 4, 120)])
def test_remaining_time_is_unknown_until_enough_trials_are_done(done, remaining, seconds):
    assert estimate_remaining_seconds(60, done, remaining) == seconds
