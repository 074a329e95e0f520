"""Moving a finished task into its suite, with hard links to the identical files of other generated tasks."""

import filecmp
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from evalfleet.filesystem.trees import remove_path
from evalfleet.records.task import DEFAULT_LAYOUT

HEADER = "# Made by `evalfleet add-task` from commit "
"""The start of a generated task's definition. The commit follows it."""
# Bounds the comparisons for one file. The latest tasks are the likeliest to be from neighbouring commits.
_MAX_LINK_SOURCES = 20


def find_generated_tasks(suite: Path) -> dict[str, Path]:
    """Return the directories of the generated tasks in `suite` by commit, the latest last."""
    tasks = {}
    definitions = (
        path for parent in (suite, suite / "tasks") for path in parent.glob(f"*/{DEFAULT_LAYOUT.definition}")
    )
    for path in sorted(definitions, key=os.path.getmtime):
        with path.open(errors="replace") as file:
            if (line := file.readline()).startswith(HEADER):
                tasks[line.removeprefix(HEADER).strip().removesuffix(".")] = path.parent
    return tasks


def install_task(draft: Path, target: Path, other_tasks: list[Path]) -> None:
    """Copy the task `draft` to `target`, which appears whole or not at all."""
    sources = other_tasks[::-1][:_MAX_LINK_SOURCES]

    def link_or_copy(source: str, destination: str) -> None:
        path = Path(source).relative_to(draft)
        for task in sources if _is_shareable(draft, path) else ():
            if _is_identical(draft / path, task / path) and _is_shareable(task, path):
                with suppress(OSError):  # the file system has no hard links, or the file has too many
                    os.link(task / path, destination)
                    return
        shutil.copy(source, destination)

    def ignore_definition(directory: str, names: list[str]) -> list[str]:
        return [DEFAULT_LAYOUT.definition] if Path(directory) == draft else []

    partial = target.with_name(f".partial-{secrets.token_hex(4)}")
    try:
        # Without a definition, a copy that a killed process leaves is not a task.
        shutil.copytree(draft, partial, symlinks=True, ignore=ignore_definition, copy_function=link_or_copy)
        shutil.copy(draft / DEFAULT_LAYOUT.definition, partial)
        partial.rename(target)
    finally:
        remove_path(partial)


def _is_shareable(task: Path, path: Path) -> bool:
    """Files that git rewrites in place, or that an author is likely to edit, are private to their task."""
    directory, *parts = path.parts
    if directory == DEFAULT_LAYOUT.hidden_files:
        return _is_identical(task / path, task.joinpath(DEFAULT_LAYOUT.starting_files, *parts))
    return directory == DEFAULT_LAYOUT.starting_files and (parts[0] != ".git" or parts[1] == "objects")


def _is_identical(first: Path, second: Path) -> bool:
    try:
        return first.lstat().st_mode == second.lstat().st_mode and filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
