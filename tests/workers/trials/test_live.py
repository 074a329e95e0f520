"""The live transcript: what a worker uploads, and what `logs`, `status` and `show` read."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalfleet
from evalfleet.errors import StoreError
from evalfleet.masking import Masker
from evalfleet.records.evidence import TrialError
from evalfleet.records.results import Progress
from evalfleet.runs import live
from evalfleet.runs.logs import LogReader
from evalfleet.store import layout
from evalfleet.store.directory import DirectoryStore
from evalfleet.workers.trials import live as publishing
from evalfleet.workers.trials.live import LivePublisher, read_masked_chunk
from tests.support.cli import build_shell_agent_flags
from tests.support.gates import TASK, Gate
from tests.support.servers import wait_until

SECRETS = {"A_TOKEN": "sk-0123456789abcdef", "B_TOKEN": "first\nsecond\nthird"}
TRIAL = "t.command.1"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "UPLOAD_INTERVAL_SECONDS", 0.02)
    return DirectoryStore(tmp_path / "store")


def append_log(directory, data):
    directory.mkdir(exist_ok=True)
    with (directory / layout.TRANSCRIPT).open("ab") as file:
        file.write(data)


def read_live_log(store, attempt):
    return b"".join(live.iter_live_chunks(store, "r", TRIAL, attempt, layout.TRANSCRIPT))


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*SECRETS.values(), "\n", "first\n", "sk-0123", "x", "y" * 50]), max_size=20),
    st.lists(st.integers(1, 30), min_size=1, max_size=5),
)
def test_chunks_are_a_prefix_of_the_masked_file_wherever_it_is_split(tmp_path, monkeypatch, parts, write_sizes):
    monkeypatch.setattr(publishing, "MAX_CHUNK_BYTES", 40)
    content, path, uploaded, size = ("".join(parts) + ".\n").encode(), tmp_path / "log", b"", 0
    path.write_bytes(content)
    for write_size in write_sizes * len(content):
        size = min(len(content), size + write_size)
        while chunk := read_masked_chunk(path, len(uploaded), size, Masker(SECRETS)):
            uploaded += chunk
        if size == len(content):
            break
    assert uploaded == Masker(SECRETS).mask_bytes(content)


def test_a_trial_that_ends_within_the_first_interval_writes_nothing(tmp_path, store, monkeypatch):
    monkeypatch.setattr(live, "UPLOAD_INTERVAL_SECONDS", 600)
    with LivePublisher(store, "r", TRIAL, "w") as publisher, publisher.publish_logs("a", tmp_path, dict):
        append_log(tmp_path, b"line\n")
    assert not os.path.exists(store.url)


def test_an_unacknowledged_upload_is_repeated_with_the_same_bytes(tmp_path, store, monkeypatch):
    put, written = store.put, []

    def put_without_acknowledgement(key, data):
        put(key, data)
        if layout.LIVE in key:
            written.append(data)
            if len(written) == 1:
                append_log(tmp_path, b"two\n")
                raise StoreError("timed out")

    monkeypatch.setattr(store, "put", put_without_acknowledgement)
    append_log(tmp_path, b"one\n")
    with LivePublisher(store, "r", TRIAL, "w") as publisher, publisher.publish_logs("a", tmp_path, dict):
        wait_until(lambda: read_live_log(store, "a") == b"one\ntwo\n")
    assert written[:2] == [b"one\n", b"one\n"]
    wait_until(lambda: not list(store.keys("runs/")))


def test_a_store_that_hangs_does_not_block_the_end_of_the_trial(store, monkeypatch):
    is_hanging, has_recovered = threading.Event(), threading.Event()
    monkeypatch.setattr(store, "put", lambda *_: (is_hanging.set(), has_recovered.wait()))
    monkeypatch.setattr(publishing, "_CLEANUP_TIMEOUT_SECONDS", 0.01)
    with LivePublisher(store, "r", TRIAL, "w"):
        assert is_hanging.wait(60)
    assert "live" in [thread.name for thread in threading.enumerate()]
    has_recovered.set()


def test_a_stale_marker_is_not_running(store):
    for trial, age in {"fresh.a.1": 0, "stale.a.1": live.HEARTBEAT_TIMEOUT_SECONDS + 1}.items():
        store.put(key := live.get_marker_key("r", trial, 1000), live.RunningMarker(worker="w").encode())
        os.utime(f"{store.url}/{key}", (0, time.time() - age))
    assert [running.trial for running in live.list_running_trials(store, "r")] == ["fresh.a.1"]


def test_following_continues_into_a_retry_and_ends_with_the_last_error(tmp_path, store):
    def fail_attempt(publisher, attempt):
        with publisher.publish_logs(attempt, directory := tmp_path / attempt, dict):
            append_log(directory, b"live\n")
            wait_until(lambda: (attempt, b"live\n") in chunks)
        append_log(directory, b"stored")
        error = TrialError(task="t", trial=TRIAL, step="agent", message="overloaded")
        store.put(layout.get_trial_key("r", TRIAL, f"{attempt}/{layout.ERROR}"), error.encode())
        store.put(layout.get_trial_key("r", TRIAL, f"{attempt}/{layout.TRANSCRIPT}"), directory / layout.TRANSCRIPT)

    store.put(layout.get_run_key("r", layout.PROGRESS), Progress(trials=2, fleet=True).encode())
    chunks = []
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(
            lambda: [chunks.append(c) for c in LogReader(store, "r", TRIAL, layout.TRANSCRIPT).follow()]
        )
        with LivePublisher(store, "r", TRIAL, "w") as publisher:
            fail_attempt(publisher, "a")
            fail_attempt(publisher, "b")
        following.result(60)
    assert chunks == [("a", b"live\n"), ("a", b"stored"), ("b", b"live\n"), ("b", b"stored")]


@pytest.mark.parametrize("dispatcher", [pytest.param("local", marks=pytest.mark.long), "fleet"])
def test_a_running_trial_is_listed_shown_and_followed_into_its_stored_transcript(request, cli, dispatcher):
    gate = Gate(cli)
    cli.env |= SECRETS
    if dispatcher == "fleet":
        request.getfixturevalue("fleet").worker("--slots", "1")
    request.getfixturevalue("api_environment")
    agent = build_shell_agent_flags(f'echo "key $A_TOKEN"; printf "half "; {gate.name}; echo line; printf last')
    running = cli.start("run", cli.suite(TASK), *agent, "--pass-env", "A_TOKEN")
    gate.wait_for_blocked()
    follower = cli.start("logs", "latest", "t", "--follow")
    first_line = follower.stdout.readline()
    assert first_line == f"key {'*' * len(SECRETS['A_TOKEN'])}\n"
    assert [item["trial"] for item in cli("status", "latest", "--json").json["running"]] == [TRIAL]
    shown = cli("show", "latest", "t", "--json").json
    assert (shown["status"], [event["text"] for event in shown["transcript"]]) == ("running", [first_line.strip()])
    gate.open()
    assert (follower.stdout.read(), follower.wait(), running.wait()) == ("half line\nlast", 0, 0)
    run = evalfleet.load_run()
    assert b"".join(chunk.data for chunk in evalfleet.iter_logs(run, "t")).decode() == f"{first_line}half line\nlast"
    assert evalfleet.list_running_trials(run) == []
    wait_until(lambda: not [key for key in run.store.keys("runs/") if "/live/" in key or "/running/" in key])
