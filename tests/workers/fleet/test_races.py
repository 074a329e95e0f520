"""Rare interleavings of events, reproduced deterministically."""

from types import SimpleNamespace

import pytest

from evalfleet.errors import StoppedError
from evalfleet.workers.fleet import lease
from evalfleet.workers.fleet.registry import LEASE_SECONDS
from tests.support.registries import add_run


def test_a_closed_run_keeps_its_halt_reason_until_it_is_registered_again(registry):
    active = add_run(registry, 2)
    registry.halt_run("r", "reason", cancel=True)
    registry.unregister_run(active)
    assert registry.get_halt_state("r") == ("reason", True)
    add_run(registry, 2)
    assert registry.get_halt_state("r") == ("", False)


def test_a_renewal_whose_reply_is_read_after_a_pause_is_repeated(monkeypatch):
    clock, replies = SimpleNamespace(now=0), [True, False]

    def renew_then_pause(*arguments):
        clock.now += 2 * LEASE_SECONDS
        return replies.pop(0)

    monkeypatch.setattr(lease, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(lease.LeaseRenewer, "_renew_forever", lambda self: None)
    renewer = lease.LeaseRenewer(SimpleNamespace(renew_lease=renew_then_pause), "worker")
    with renewer.hold_lease(renewer.create_lease("r", 0)):
        renewer._renew_lease()
        with pytest.raises(StoppedError):
            renewer.check_stop()
