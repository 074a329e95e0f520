import pytest


@pytest.fixture(autouse=True)
def lease_seconds(cli):
    """Shorten the lease, but keep it long enough to be renewed on a loaded machine."""
    cli.env["EVALFLEET_LEASE"] = "4s"
    return 4
