"""Applying the settings that a Harbor task declares to a sandbox, whether an agent's or a verifier's."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import ByteSize

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry, read_entry, walk_tree
from evalfleet.network.access import NetworkAccess
from evalfleet.records.harbor import Container, HealthCheck, NetworkRule
from evalfleet.sandbox.base import Command, CommandResult, ImageSandbox, TruncatingBuffer
from evalfleet.settings import MIB, Limits

_LOG_DIRECTORIES = ("agent", "artifacts", "verifier")
_MAX_LINK_DEPTH = 8
_STOP_POLL_SECONDS = 0.2


def create_network(rule: NetworkRule, extra_hosts: Iterable[str] = ()) -> NetworkAccess:
    return NetworkAccess([*rule.hosts, *extra_hosts], allow_public=rule.mode == "public")


def omit_if_closed(network: NetworkAccess) -> NetworkAccess | None:
    """A command that may reach no host needs no proxy."""
    return network if network.hosts or network.allow_public else None


def select_limits(limits: Limits, container: Container) -> Limits:
    """A task's resources replace the default limits, but never raise one that the user has set."""
    selected = {}
    for name, megabytes in (("max_memory", container.memory_mb), ("max_disk", container.storage_mb)):
        if megabytes:
            is_default = getattr(limits, name) == Limits.model_fields[name].default
            selected[name] = ByteSize(megabytes * MIB if is_default else min(megabytes * MIB, getattr(limits, name)))
    return limits.model_copy(update=selected)


def start_container(sandbox: ImageSandbox, container: Container) -> None:
    """Apply the limits, create the log directories and wait for the health check."""
    sandbox.spec.limits = select_limits(sandbox.spec.limits, container)
    sandbox.write_entries("/logs", [Entry(name, "directory", 0o777) for name in _LOG_DIRECTORIES])
    if container.healthcheck:
        wait_until_healthy(sandbox, container.healthcheck, container.network, sandbox.image_user)


def run_shell_command(
    sandbox: ImageSandbox, script: str, timeout: float, user: str | None, rule: NetworkRule | None = None
) -> str | None:
    """Return a description of the failure of `script`, or None if it succeeded."""
    output, network = TruncatingBuffer(), omit_if_closed(create_network(rule)) if rule else None
    result = sandbox.run(Command(["bash", "-c", script], timeout, output, network=network, user=user))
    return None if result.code == 0 else f"{describe_result(result)}\n{output}".strip()


def describe_result(result: CommandResult) -> str:
    return result.reason or f"exited with {result.code}"


def wait_until_healthy(sandbox: ImageSandbox, check: HealthCheck, rule: NetworkRule, user: str | None) -> None:
    """Raise `HarnessError` once `check` has failed `retries` times after its start period."""
    start_period_end, failure_count = time.monotonic() + check.start_period_sec, 0
    while True:
        is_starting = time.monotonic() < start_period_end
        if (failure := run_shell_command(sandbox, check.command, check.timeout_sec, user, rule)) is None:
            return
        failure_count += not is_starting
        if not is_starting and failure_count >= check.retries:
            raise HarnessError(f"the health check `{check.command}` failed: {failure}")
        deadline = time.monotonic() + (check.start_interval_sec if is_starting else check.interval_sec)
        while (remaining := deadline - time.monotonic()) > 0:
            sandbox.spec.check_stop()
            time.sleep(min(remaining, _STOP_POLL_SECONDS))


def iter_task_files(directory: Path, suite: Path, link_depth: int = _MAX_LINK_DEPTH) -> Iterator[Entry]:
    """Yield the contents of `directory`. A symlink to elsewhere in `suite` is replaced by its target."""
    directory, suite = directory.resolve(), suite.resolve()
    for entry in walk_tree(directory):
        target = (directory / entry.path).resolve() if entry.kind == "link" else directory
        is_external = target.is_relative_to(suite) and not target.is_relative_to(directory) and target.exists()
        if not is_external or not link_depth:
            yield entry
        elif linked := read_entry(str(target), entry.path):
            yield linked
            for inner in iter_task_files(target, suite, link_depth - 1) if linked.kind == "directory" else ():
                yield replace(inner, path=f"{entry.path}/{inner.path}", hard_link="")


def make_executable(entries: Iterable[Entry], script: str) -> Iterator[Entry]:
    for entry in entries:
        yield replace(entry, mode=entry.mode | 0o555) if entry.path == script else entry
