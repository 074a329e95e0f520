"""Static graders, which read the agent's work in the checker process and execute none of it."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

from evalfleet.filesystem.trees import Entry
from evalfleet.filesystem.workspace import apply_change_to_listing, get_listing
from evalfleet.graders.base import Grader, GradingContext
from evalfleet.graders.execution.checker import run_check
from evalfleet.records.verdict import Verdict


class ContextSnapshot:
    """The picklable part of a `GradingContext`: `evidence`, `arm`, `plan.arms` and the requested content."""

    def __init__(
        self, context: GradingContext, *, before: bool = True, after: bool = True, files: Iterable[str] = ()
    ) -> None:
        self.evidence, self.arm, self.plan = context.evidence, context.arm, SimpleNamespace(arms=context.plan.arms)
        self._files = {name: context.get_file(name) for name in files}
        self._base_directory = context.base_directory if before else None
        self._change = None
        if after:
            directory, entries = context.change
            self._change = [bind_content(entry, f"{directory}/{entry.path}") for entry in entries]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Build the listings in the checker, which caches the base's."""
        vars(self).update(state)
        if self._base_directory:
            self.before = get_listing(self._base_directory)
        if self._change is not None:
            self.after = apply_change_to_listing(self.before, self._change)

    def get_file(self, name: str) -> Path | None:
        return self._files[name]


def bind_content(entry: Entry, content_path: str) -> Entry:
    """Return a picklable copy of `entry` that reads `content_path`."""
    return replace(entry, open=partial(_open_binary, content_path))


def _open_binary(path: str) -> IO[bytes]:
    return open(path, "rb")


class StaticGrader(Grader):
    @abstractmethod
    def check(self, context: GradingContext) -> Verdict:
        """Grade the snapshot that `fetch` returned. Raising `UnreadableError` is a fail."""

    def fetch(self, context: GradingContext) -> ContextSnapshot:
        """Download what `check` reads, since the checker has no access to the store."""
        return ContextSnapshot(context)

    def grade(self, context: GradingContext) -> Verdict:
        snapshot = cast(GradingContext, self.fetch(context))
        return run_check(self.check, snapshot, context.plan.options.verify_timeout, context.check_stop)
