"""`delete` and `gc`."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evalfleet
from evalfleet.records.results import Progress
from evalfleet.runs.lookup import list_run_ids
from evalfleet.store import layout, locks, open_store
from evalfleet.store.blobs import put_blob
from evalfleet.store.directory import DirectoryStore
from tests.support.cli import ROOT, Cli, write_files

SUITE = {"t/task.yaml": "{prompt: p, setup: ': >built', cache_setup: true}", "t/verify.sh": "test -e built"}
ORPHAN = "0" * 64


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A store with a run, its regrade, and a regrade of that."""
    cli = Cli(tmp_path_factory.mktemp("cleanup"))
    script = (
        "import evalfleet as e; a = e.run_suite('suite', agent='noop'); b = e.regrade_run(a); "
        "print(a.id, b.id, e.regrade_run(b).id)"
    )
    cli.suite(SUITE)
    ids = subprocess.check_output([sys.executable, "-c", script], cwd=cli.directory, env=cli.env, text=True).split()
    return cli.directory / "store", ids


@pytest.fixture
def runs(template):
    return template[1]


@pytest.fixture
def store(template, api_environment):
    opened = open_store(str(shutil.copytree(template[0], api_environment.env["EVALFLEET_STORE"])))
    opened.put(layout.get_blob_key(ORPHAN), b"orphan")
    return opened


def list_keys(store, *prefixes):
    return {key for prefix in prefixes or ("runs/", "blobs/", "bases/", "deleted/") for key in store.keys(prefix)}


def run_sweep_driver(cli, seed, round_count):
    command = [sys.executable, "-m", "tests.producer.api.sweep_driver", str(seed), str(round_count)]
    return json.loads(subprocess.check_output(command, cwd=cli.directory, env=cli.env | {"PYTHONPATH": str(ROOT)}))


def test_gc_against_runs_that_are_starting_resuming_and_regrading_loses_nothing(cli):
    counts = run_sweep_driver(cli, 1, 1)
    assert counts["completed"].keys() == {"start", "resume", "regrade", "rows"}
    assert counts["sweeps"].keys() == {"removed", "kept", "blocked"}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 110))
def test_gc_loses_nothing_in_longer_sequences(cli, seed):
    assert run_sweep_driver(cli, seed, 3)["sweeps"]["removed"]


def test_a_deleted_runs_files_stay_until_no_regrade_needs_them(store, runs, tmp_path):
    original, regrade, last = runs
    removal = evalfleet.delete_runs([original, regrade])
    assert [(item.run, item.needed_by) for item in removal.runs] == [(original, [regrade]), (regrade, [last])]
    assert list(evalfleet.collect_garbage(min_age=0).blobs) == [ORPHAN]
    assert list_run_ids(store) == [last]
    with pytest.raises(evalfleet.UsageError):
        evalfleet.load_run(original)
    assert evalfleet.regrade_run(last, stored=True).results.passed == 1
    evalfleet.delete_runs(list_run_ids(store))
    assert [item.run for item in evalfleet.collect_garbage(min_age=0).runs] == sorted([original, regrade])
    assert list_keys(store) == set()


def test_a_gated_run_keeps_its_baseline_run(store, runs, api_environment):
    gated = evalfleet.run_suite(api_environment.suite(SUITE), agent="noop", baseline=runs[0])
    assert [item.needed_by for item in evalfleet.delete_runs(runs).runs] == [[gated.id], [], []]
    assert evalfleet.collect_garbage(min_age=0).runs == []
    assert evalfleet.load_run(gated.id).exit_code == 0


def test_nothing_is_removed_if_declined_or_too_young_or_running(store, runs):
    before = list_keys(store)
    assert not evalfleet.delete_runs(runs, confirm=lambda _: False).is_applied
    assert not evalfleet.collect_garbage(min_age=0, confirm=lambda _: False).is_applied
    assert evalfleet.collect_garbage().is_empty
    store.put(layout.get_run_key(runs[1], layout.PROGRESS), Progress(trials=1, fleet=True).encode())
    with pytest.raises(evalfleet.UsageError, match="running"):
        evalfleet.delete_runs(runs)
    assert list_keys(store) == before
    os.utime(f"{store.url}/blobs/{ORPHAN}", (0, time.time() - 3 * 86400))
    assert [list(evalfleet.collect_garbage(min_age=age).blobs) for age in ("4d", "2d")] == [[], [ORPHAN]]


@pytest.mark.parametrize("age", ["", "soon", "5", "-1h", -1, float("nan")])
def test_an_invalid_age_is_a_usage_error(store, age):
    with pytest.raises(evalfleet.UsageError, match="--min-age"):
        evalfleet.collect_garbage(min_age=age)


@pytest.mark.parametrize(
    ("name", "content"),
    [("run.json", b"{"), ("run.json", None), ("bases/t.json", b"{}"), ("trials/t.noop.1/evidence.json", b"")],
)
def test_gc_refuses_while_a_record_is_unreadable_and_that_run_can_be_deleted(store, runs, name, content):
    key = layout.get_run_key(runs[0], name)
    store.delete(key) if content is None else store.put(key, content)
    with pytest.raises(evalfleet.StoreError, match=key):
        evalfleet.collect_garbage(min_age=0)
    assert store.exists(layout.get_blob_key(ORPHAN))
    evalfleet.delete_runs(runs)
    evalfleet.collect_garbage(min_age=0)
    assert list_keys(store) == set()


def test_a_blob_that_a_run_reuses_during_confirmation_is_kept(store, runs, api_environment):
    evalfleet.delete_runs(runs)
    started = []

    def start_run(removal):
        started.append(evalfleet.run_suite(api_environment.suite(SUITE), agent="noop"))
        return len(removal.blobs) > 1

    assert list(evalfleet.collect_garbage(min_age=0, confirm=start_run).blobs) == [ORPHAN]
    assert evalfleet.regrade_run(started[0], stored=True).results.passed == 1


@pytest.mark.parametrize("writer", ["producer", "worker"])
def test_a_writer_that_arrives_after_the_mark_waits_and_uploads_again(store, runs, tmp_path, monkeypatch, writer):
    def write_blob():
        if writer == "worker":
            return put_blob(store, path, run=runs[0])
        with locks.hold_start_lock(store):
            return put_blob(store, path)

    def delete_once_the_writer_waits(self, key):
        if key == layout.get_blob_key(digest):
            writes.append(pool.submit(write_blob))
            writes[0].add_done_callback(lambda _: is_waiting.set())
            assert is_waiting.wait(60)
        delete(self, key)

    digest = put_blob(store, path := write_files(tmp_path, {"blob": "content"}) / "blob")
    delete, is_waiting, writes = DirectoryStore.delete, threading.Event(), []
    monkeypatch.setattr(DirectoryStore, "delete", delete_once_the_writer_waits)
    monkeypatch.setattr(locks, "_SILENT_WAIT_SECONDS", 0)
    monkeypatch.setattr(locks.logger, "warning", lambda *_: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        assert digest in evalfleet.collect_garbage(min_age=0).blobs
    assert store.get(layout.get_blob_key(writes[0].result())) == b"content"


def test_a_lock_is_ignored_once_it_expires_or_its_process_exits(store, monkeypatch):
    monkeypatch.setattr(locks, "START_WAIT_SECONDS", 0)
    script = "from evalfleet.store import locks, open_store; locks.StoreLock(open_store('store'), 'start').write()"
    subprocess.run([sys.executable, "-c", script], check=True)
    store.put(remote_lock := f"{layout.LOCKS}start.other-host.1.token", b"held")
    with pytest.raises(evalfleet.StoreError, match=remote_lock):
        evalfleet.collect_garbage(min_age=0)
    os.utime(Path(store.url, remote_lock), (0, 0))
    assert evalfleet.collect_garbage(min_age=0).other_objects.keys() == {remote_lock}


def test_a_sweep_whose_lock_may_have_expired_removes_nothing(store, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", -1)
    monkeypatch.setitem(locks.LIFETIME_SECONDS, "sweep", -1)
    with pytest.raises(evalfleet.StoreError, match="expired"):
        evalfleet.collect_garbage(min_age=0)
    assert store.exists(layout.get_blob_key(ORPHAN))


def test_delete_and_gc_empty_an_s3_store(store, runs, minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    remote = open_store(minio.create_store_url())
    for key in list_keys(store):
        remote.put(key, store.get(key))
    assert evalfleet.collect_garbage(min_age="1h", store=remote.url).is_empty
    evalfleet.delete_runs(runs, store=remote.url)
    evalfleet.collect_garbage(min_age=0, store=remote.url)
    assert list(remote.keys("")) == []


def test_the_commands_show_what_they_would_remove_and_ask(store, runs, cli):
    assert runs[2] in cli("delete", runs[2], code=2).out and ORPHAN in cli("gc", "--min-age", "0", code=2).out
    master, slave = os.openpty()
    with open(master, "wb", 0) as keyboard, open(slave) as terminal:
        keyboard.write(b"y\n")
        assert cli.start("delete", runs[2], stdin=terminal).wait() == 0
    assert set(list_run_ids(store)) == set(runs[:2])
    assert cli("gc", "--yes", "--min-age", "0s", "--json").json["blobs"] == {ORPHAN: 6}
