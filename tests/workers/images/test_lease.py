import pytest

from evalfleet.errors import StoppedError
from evalfleet.images.records import BuildLease
from evalfleet.store import open_store
from evalfleet.workers.images.lease import hold_lease
from tests.support.servers import wait_until


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def test_the_lease_of_a_dead_worker_is_taken_over(store):
    store.put("images/a.lease", BuildLease(holder="dead").encode())
    with hold_lease(store, "images/a.lease", 0.1, lambda: None):
        assert b"dead" not in store.get("images/a.lease")
    assert store.get("images/a.lease") == BuildLease().encode()


def test_a_renewed_lease_outlasts_its_timeout(store):
    poll_count = 0

    def renew_then_stop():
        nonlocal poll_count
        store.put("images/a.lease", BuildLease(holder="alive", renewal_count=(poll_count := poll_count + 1)).encode())
        if poll_count > 11:
            raise StoppedError

    renew_then_stop()
    with pytest.raises(StoppedError), hold_lease(store, "images/a.lease", 0.2, renew_then_stop):
        pass


def test_a_holder_renews_its_lease(store):
    with hold_lease(store, "images/a.lease", 0.05, lambda: None):
        wait_until(lambda: BuildLease.model_validate_json(store.get("images/a.lease")).renewal_count >= 2)
