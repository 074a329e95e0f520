"""Fetching a package's release from the sources that were available to the agent."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalfleet.graders.base import GradingContext, undo_all
from evalfleet.network.access import NetworkAccess
from evalfleet.sandbox.base import Command, TruncatingBuffer

# Neither pattern matches an option, a path or a URL.
NAME_PATTERN, VERSION_PATTERN = r"(?:@[\w.-]+/)?\w[\w.-]*", r"\d[\w.+!-]*"
_FETCH_TIMEOUT_SECONDS = 600


class UnverifiableReleaseError(Exception):
    """An installed package could not be compared with its release."""


def build_agent_network(context: GradingContext) -> NetworkAccess | None:
    hosts, allow_public = context.task.allow_hosts, context.plan.get_options(context.arm).allow_net
    return NetworkAccess(hosts, allow_public) if hosts or allow_public else None


@contextmanager
def fetch_release(context: GradingContext, script: str, unpublished_pattern: str) -> Iterator[Path]:
    """Run the installer `script` and yield its `$out` directory, empty if the output matches `unpublished_pattern`.

    The script runs on the base, so the agent's files cannot affect it.
    """
    with context.open_sandbox(undo=undo_all) as sandbox:
        directory, output, network = sandbox.spec.scratch / "release", TruncatingBuffer(), build_agent_network(context)
        directory.mkdir()
        sandbox.env["out"] = sandbox.mount_path(directory, "/run/release", writable=True)
        result = sandbox.run(Command(["sh", "-c", script], _FETCH_TIMEOUT_SECONDS, output, network=network))
        has_network_error = network and any(decision.error for decision in network.latest_decisions.values())
        if result.code != 0 and (has_network_error or not re.search(unpublished_pattern, str(output))):
            raise UnverifiableReleaseError(f"its release could not be fetched: {result.reason or str(output)[-1000:]}")
        yield directory
