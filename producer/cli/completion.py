"""Shell completion of values. Each function receives the incomplete word."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from typer import Context

from evalfleet.errors import UsageError
from evalfleet.producer.api import DEFAULT_STORE
lazy from evalfleet.runs.lookup import list_run_ids
lazy from evalfleet.store import open_store
lazy from evalfleet.suites.loader import Suite, load_suite
lazy from evalfleet.workers.agents import list_agent_names


def complete_run(ctx: Context, incomplete: str) -> list[str]:
    url = ctx.params.get("store") or os.environ.get("EVALFLEET_STORE") or DEFAULT_STORE
    with suppress(UsageError, OSError):
        if "://" not in url:  # an unresponsive bucket would hang the shell
            return ["latest", *filter(_is_shell_safe, list_run_ids(open_store(url)))]
    return ["latest"]


def complete_agent(incomplete: str) -> list[str]:
    return _complete_list(incomplete, (name for name in list_agent_names() if name != "solution"))


def complete_task(ctx: Context, incomplete: str) -> list[str]:
    return _complete_from_suite(ctx, incomplete, lambda suite: (task.name for task in suite.tasks))


def complete_tag(ctx: Context, incomplete: str) -> list[str]:
    return _complete_from_suite(ctx, incomplete, lambda suite: (tag for task in suite.tasks for tag in task.tags))


def complete_ablation(ctx: Context, incomplete: str) -> list[str]:
    return _complete_from_suite(ctx, incomplete, lambda suite: suite.ablations)


def _complete_from_suite(ctx: Context, incomplete: str, get_names: Callable[[Suite], Iterable[str]]) -> list[str]:
    # While an option lacks its value, the parser leaves the positional arguments in `ctx.args`.
    with suppress(UsageError, OSError):
        if directory := ctx.params.get("suite") or next(iter(ctx.args), None):
            return _complete_list(incomplete, get_names(load_suite(Path(directory).expanduser(), lambda *_: None)))
    return []


def _complete_list(incomplete: str, names: Iterable[str]) -> list[str]:
    prefix, comma, _ = incomplete.rpartition(",")
    return [prefix + comma + name for name in sorted(set(names)) if _is_shell_safe(name)]


def _is_shell_safe(name: str) -> bool:
    """A shell inserts a completion without quoting it."""
    return all(character.isalnum() or character in "-_.+" for character in name)
