import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalfleet.errors import CorruptDataError, UsageError
from evalfleet.records.base import Record, load_record
from evalfleet.records.plan import Arm, Plan, Source
from evalfleet.runs.lookup import find_run
from evalfleet.store import layout, open_store
from evalfleet.store.blobs import download_verified, put_blob


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path, monkeypatch):
    if request.param == "directory":
        return open_store(str(tmp_path / "store"))
    minio = request.getfixturevalue("minio")
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return open_store(minio.create_store_url())


def test_exactly_one_concurrent_create_succeeds(store):
    with ThreadPoolExecutor(8) as pool:
        created = list(pool.map(lambda n: store.create("a/key", bytes([n])), range(16)))
    assert created.count(True) == 1
    assert store.get("a/key") == bytes([created.index(True)])


def test_concurrent_updates_are_atomic(store):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store.update("a/count", lambda old: (old or b"") + b"x"), range(20)))
    assert store.get("a/count") == b"x" * 20


def test_listings_are_paginated_and_limited_to_their_prefix(store):
    keys = {f"runs/r/{n}" for n in range(1005)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store.put(key, b""), [*keys, "runs/r2/x"]))
    assert set(store.keys("runs/r/")) == keys
    assert sorted(store.list_directories("runs/")) == ["r", "r2"]
    assert (list(store.keys("none/")), list(store.list_directories("none/")), store.get("none")) == ([], [], None)


def test_large_blob_round_trips_and_a_digest_mismatch_raises(store, tmp_path):
    (tmp_path / "big").write_bytes(data := os.urandom(20 << 20))
    digest = put_blob(store, tmp_path / "big")
    assert download_verified(store, layout.get_blob_key(digest), digest, tmp_path / "copy").read_bytes() == data
    store.put(layout.get_blob_key(digest), b"other")
    with pytest.raises(CorruptDataError):
        download_verified(store, layout.get_blob_key(digest), digest, tmp_path / "copy")


def test_an_unpickled_store_reads_the_same_keys(store):
    store.put("key", b"data")
    assert pickle.loads(pickle.dumps(store)).get("key") == b"data"


def test_a_record_of_a_later_format_is_rejected(store):
    store.put("a.json", b'{"format": 2}')
    with pytest.raises(CorruptDataError, match="format"):
        load_record(store, "a.json", Record)


def test_a_run_is_found_by_id_unique_prefix_or_latest(store):
    for run in ("20270101-000000-ffff", "20270102-000000-ffff", "20270102-000000-0000"):
        plan = Plan(run=run, name="s", source=Source(path="s", digest=""), arms=[Arm(agent="noop")])
        store.put(layout.get_run_key(run, layout.PLAN), plan.encode())
    assert find_run(store, "latest").run == "20270102-000000-0000"
    assert find_run(store, "20270101").run == "20270101-000000-ffff"
    with pytest.raises(UsageError, match="matches 2 runs"):
        find_run(store, "20270102")
    with pytest.raises(UsageError, match="no run"):
        find_run(store, "2028")
