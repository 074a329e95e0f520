"""A machine whose scratch disk is full starts no trial."""

import errno
import json
from pathlib import Path

import pytest

from tests.support.cli import write_files
from tests.support.gates import TASK, Gate
from tests.support.servers import wait_until

# A disk counts as full below 2% free, which must exceed the space that a finished trial frees.
DISK_BYTES = 128 << 20


def use_small_scratch_disk(cli, *, prefill_bytes=0):
    """Give each later command its own tmpfs as scratch, in a private mount namespace."""
    (scratch := cli.directory / "scratch").mkdir()
    script = f"""
        #!/bin/sh
        mount -t tmpfs -o size={DISK_BYTES} tmpfs {scratch} || exit 99
        head -c {prefill_bytes} /dev/zero > {scratch}/filler || exit 99
        EVALFLEET_SCRATCH={scratch} exec "$@"
    """
    cli.prefix = [
        "unshare",
        "--map-root-user",
        "--mount",
        str(write_files(cli.directory, {"mount.sh": script}) / "mount.sh"),
    ]
    return scratch


def fill_disk(process, scratch):
    """Fill the scratch disk of `process`, and return the file that takes the space."""
    filler = Path(f"/proc/{process.pid}/root{scratch}/filler")
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
        filler.write_bytes(bytes(DISK_BYTES + 1))
    return filler


def test_a_run_that_starts_on_a_full_disk_names_it(cli):
    scratch = use_small_scratch_disk(cli, prefill_bytes=DISK_BYTES)
    assert str(scratch) in cli("run", cli.suite(TASK), "--agent", "noop", code=3).err


def test_a_local_run_halts_when_its_disk_fills(cli):
    scratch, gate = use_small_scratch_disk(cli), Gate(cli)
    suite = cli.suite(TASK | {"t/verify.sh": gate.name})
    process = cli.start("run", suite, "--agent", "noop", "--trials", 3, "-j", 1, "--json")
    gate.wait_for_blocked()
    fill_disk(process, scratch)
    gate.open()
    results = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, results["state"], results["failed"]) == (3, "incomplete", 0)
    assert results["passed"] + results["errors"] == 1
    assert str(scratch) in results["reason"]


def test_a_worker_takes_no_jobs_until_its_disk_has_free_space(fleet, registry):
    scratch = use_small_scratch_disk(fleet)
    worker = fleet.worker()
    fleet.prefix = []
    filler = fill_disk(worker, scratch)
    wait_until(lambda: any(info.disk_error for info in registry.list_workers()))
    assert str(scratch) in fleet("fleet", "--json").json["warnings"][0]
    run = fleet("run", fleet.suite(TASK), "--agent", "noop", "--trials", 2, "--detach", "--json").json["run"]
    status = fleet("status", run, "--json").json
    assert (status["passed"], status["errors"], len(status["warnings"])) == (0, 0, 1)
    assert str(scratch) in status["warnings"][0]
    filler.unlink()
    assert fleet("status", run, "--wait", "--json").json["passed"] == 2
