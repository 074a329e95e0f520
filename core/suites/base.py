"""The interface of a task format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from evalfleet.errors import UsageError
from evalfleet.records.task import GraderSpec, Include, Task, TaskFile, TaskLayout
from evalfleet.suites.yaml_file import KeyPath, YamlFile

VERIFY = "verify.sh"
type GraderCheck = Callable[[GraderSpec, Path, Path], tuple[KeyPath, str] | None]
"""Takes a grader, its task's directory and the suite's. Returns the key path and message of its first error."""


class SuiteContext(NamedTuple):
    root: Path
    suite_yaml: YamlFile | None
    defaults: TaskFile
    check_grader: GraderCheck


class LoadedTask(NamedTuple):
    task: Task
    includes: list[Include]
    """Each has an absolute source and a name."""
    create_error: Callable[[KeyPath, str], UsageError]
    """Locates a message at a key of the task's definition."""


class TaskLoader(Protocol):
    layout: TaskLayout
    """The layout of a task for which `load_task` sets none."""
    allows_single_task: bool
    """Whether a task's own directory is a suite. It is not if the task may depend on files of its suite."""

    def is_task(self, directory: Path) -> bool: ...

    def load_task(self, directory: Path, context: SuiteContext) -> LoadedTask:
        """Raise `UsageError` if the task is invalid."""


def has_file(directory: Path, name: str) -> bool:
    """Return whether `directory` contains `name`. Raise `UsageError` for a misspelling, which would be ignored."""
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    for other in () if name in names else names:
        if other.lower() in (name, name.replace(".yaml", ".yml"), f"{name}.txt"):
            raise UsageError(f"{directory / other}: rename it to {name}")
    return name in names
