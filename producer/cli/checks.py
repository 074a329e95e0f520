"""The checks of `evalfleet doctor`. Each exercises the real component."""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from evalfleet.errors import StoreError, UsageError, mask_passwords
from evalfleet.filesystem.scratch import get_scratch_root, open_session_directory
from evalfleet.records.plan import RunOptions
from evalfleet.sandbox.process import ProcessBackend
from evalfleet.sandbox.selection import BUBBLEWRAP_INSTALL_HINT, open_sandbox_backend
from evalfleet.settings import Settings, load_settings
from evalfleet.store import Store, open_store
from evalfleet.text import pluralize
from evalfleet.workers.agents import get_agent, list_agent_names
lazy from evalfleet.workers.fleet.registry import REDIS_ERRORS, JobRegistry

CheckStatus = Literal["ok", "note", "broken"]


class CheckResult(NamedTuple):
    check: str
    status: CheckStatus
    detail: str


def run_checks(store: str, broker: str | None) -> list[CheckResult]:
    checks: dict[str, Callable[[], tuple[CheckStatus, str]]] = {
        "sandbox": _check_sandbox,
        "images": _check_images,
        "store": lambda: _check_store(store),
        "broker": lambda: _check_broker(broker),
        "agents": _check_agents,
    }
    results = []
    for name, check in checks.items():
        try:
            status, detail = check()
        except (UsageError, StoreError, OSError) as error:
            status, detail = "broken", str(error)
        results.append(CheckResult(name, status, mask_passwords(detail)))
    return results


def _check_sandbox() -> tuple[CheckStatus, str]:
    settings = load_settings(Settings)
    with (
        open_session_directory(get_scratch_root(settings.scratch)) as scratch,
        open_sandbox_backend(settings, scratch) as sandbox,
    ):
        if isinstance(sandbox, ProcessBackend):
            return "note", f"plain processes, one trial at a time: {sandbox.fallback_reason}. {BUBBLEWRAP_INSTALL_HINT}"
        return "ok", "bubblewrap"


def _check_images() -> tuple[CheckStatus, str]:
    settings = load_settings(Settings)
    with (
        open_session_directory(get_scratch_root(settings.scratch)) as scratch,
        open_sandbox_backend(settings, scratch) as sandbox,
    ):
        if error := sandbox.image_error:
            return "note", f"tasks that have an image cannot run here: {error}"
    if not shutil.which("buildah"):
        return "note", "images from a registry can run here; to build Dockerfiles, install buildah 1.33 or later"
    return "ok", "images from a registry and Dockerfiles can run here"


def _check_store(url: str) -> tuple[CheckStatus, str]:
    store, key = open_store(url, retry_timeout=5), f"doctor-{secrets.token_hex(4)}"
    if "://" not in store.url and not Path(store.url).exists():
        nearest = next(parent for parent in Path(store.url).parents if parent.exists())
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            return "ok", f"{store.url} will be created by the first run"
    try:
        _check_conditional_writes(store, key)
    except StoreError:
        with suppress(StoreError):  # the failed write is the error to report
            store.delete(key)
        raise
    store.delete(key)
    return "ok", f"{store.url} takes create-only and compare-and-swap writes"


def _check_conditional_writes(store: Store, key: str) -> None:
    if not store.create(key, b"first") and store.get(key) is None:
        raise StoreError(f"{store.url} refuses If-None-Match for a new key, so no trial could be committed")
    if store.create(key, b"second") or store.get(key) != b"first":
        raise StoreError(f"{store.url} ignores If-None-Match, so a trial could be committed twice; upgrade the server")
    store.update(key, lambda _: b"updated")
    if "://" not in store.url:  # a directory store locks instead of comparing
        return

    def append_during_conflict(current: bytes | None) -> bytes:
        if current == b"updated":
            store.put(key, b"conflict")
        return (current or b"") + b" appended"

    store.update(key, append_during_conflict)
    if store.get(key) != b"conflict appended":
        raise StoreError(f"{store.url} ignores If-Match, so concurrent updates could be lost; upgrade the server")


def _check_broker(url: str | None) -> tuple[CheckStatus, str]:
    if not url:
        return "ok", "none given: runs are local"
    registry = JobRegistry(url)
    try:
        worker_count, info = len(registry.list_workers()), registry.get_server_info()
    except REDIS_ERRORS as error:
        return "broken", f"{registry.url}: {error}"
    detail = f"{registry.url}: Redis {info.get('redis_version', '6.2 or later')}, {pluralize(worker_count, 'worker')}"
    if "maxmemory_policy" not in info:
        detail += "; INFO is unavailable, so check yourself that maxmemory-policy is noeviction"
    elif info["maxmemory_policy"] != "noeviction":
        return "note", f"{detail}; set maxmemory-policy to noeviction, or it may drop a run's state"
    return "ok" if worker_count else "note", detail


def _check_agents() -> tuple[CheckStatus, str]:
    agents = [get_agent(name) for name in list_agent_names() if name != "solution"]
    requirements = {agent.name: agent.get_requirements(RunOptions()) for agent in agents}
    found = [name for name, required in requirements.items() if required and shutil.which(required[0])]
    return ("ok", f"on PATH: {', '.join(found)}") if found else ("note", "no agent CLI is on PATH")
