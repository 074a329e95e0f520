"""Attributing files to the agent or to the suite."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath

from evalfleet.filesystem.trees import Entry, list_ancestors
from evalfleet.graders.base import GradingContext, RevertPredicate
from evalfleet.graders.files.contents import is_unchanged, read_text_or_empty
from evalfleet.graders.observer.events import Frame
from evalfleet.sandbox.base import Sandbox

_PACKAGE_DIRECTORIES = {"site-packages", "node_modules"}


class Ownership:
    """Methods take a workspace-relative path, as `normalize_path` returns it."""

    def __init__(self, context: GradingContext, undo: RevertPredicate, *, has_hidden_files: bool) -> None:
        self._context, self._undo, self._has_hidden_files = context, undo, has_hidden_files
        self._changed_paths: set[str] = set()
        self._prefixes: dict[str, str] = {}

    def record_change(self, entry: Entry) -> bool:
        """The `undo` of the sandbox. Recording the change here avoids listing the base for most trials."""
        is_undone = self._undo(entry)
        if not is_undone and entry.kind != "directory":
            self._changed_paths.add(entry.path)
        return is_undone

    def register_sandbox(self, sandbox: Sandbox) -> None:
        for directory, replacement in (sandbox.workspace_path, ""), (sandbox.env["SUITE"], "$SUITE/"):
            self._prefixes |= dict.fromkeys([f"{directory}/", f"{os.path.realpath(directory)}/"], replacement)

    def normalize_path(self, file: str) -> str:
        """Return `file` relative to the workspace or to `$SUITE`, or unchanged if it is in neither."""
        for prefix, replacement in self._prefixes.items():
            if file.startswith(prefix):
                return replacement + file.removeprefix(prefix)
        return file

    @cached_property
    def hidden_files(self) -> dict[str, Entry]:
        return self._context.hidden if self._has_hidden_files else {}

    def is_project_file(self, path: str) -> bool:
        """Whether `path` is in the workspace or the suite, and is not an installed package."""
        is_external = not path or path.startswith(("/", "<", "node:", "["))
        return not is_external and _PACKAGE_DIRECTORIES.isdisjoint(path.split("/"))

    def is_agent_file(self, path: str) -> bool:
        if self._changed_paths.isdisjoint([path, *list_ancestors(path)]) or path in self.hidden_files:
            return False
        entry = self._context.after.get(path)
        return entry is None or not is_unchanged(self._context.before.get(path), entry)

    def is_suite_file(self, path: str) -> bool:
        return self.is_project_file(path) and not self.is_agent_file(path)

    def is_in_base(self, path: str) -> bool:
        return path in self._context.before

    def find_agent_caller(self, stack: Sequence[Frame]) -> Frame | None:
        """Return the innermost project frame of `stack`, if its file is the agent's."""
        caller = next((frame for frame in stack if self.is_project_file(frame.file)), None)
        return caller if caller and self.is_agent_file(caller.file) else None

    def is_line_in_base(self, frame: Frame) -> bool:
        """Whether the base's version of the agent's file contains the line that `frame` is executing."""
        base_lines, lines = (
            read_text_or_empty(listing.get(frame.file)).split("\n")
            for listing in (self._context.before, self._context.after)
        )
        return 0 < frame.line <= len(lines) and lines[frame.line - 1].strip() in map(str.strip, base_lines)

    def list_pytest_files(self) -> list[str]:
        """Return the suite's files that pytest's default `python_files` matches."""
        paths = map(PurePosixPath, {*self.hidden_files, *self._context.before})
        matches = (str(path) for path in paths if path.match("test_*.py") or path.match("*_test.py"))
        return sorted(filter(self.is_suite_file, matches))

    def read_suite_source(self, path: str) -> str:
        if path.startswith("$SUITE/"):
            file = (self._context.suite / path.removeprefix("$SUITE/")).resolve()
            is_readable = file.is_relative_to(self._context.suite.resolve()) and file.is_file()
            return file.read_text(errors="replace") if is_readable else ""
        return read_text_or_empty(self.hidden_files.get(path) or self._context.before.get(path))
