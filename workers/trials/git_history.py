"""Removing from a base's git repositories all that is not reachable from HEAD or the index.

Git obeys a repository's own config, so it runs in the sandbox. The commands are in prune_history.sh.
"""

import os
import shlex
from collections import defaultdict
from importlib.resources import files
from itertools import batched
from pathlib import Path, PurePosixPath

from evalfleet.errors import HarnessError
from evalfleet.filesystem.repositories import find_repositories, is_dependency_directory, is_under
from evalfleet.filesystem.trees import Entry, walk_tree
from evalfleet.sandbox.base import Command, ImageSandbox, Sandbox, TruncatingBuffer
from evalfleet.workers.runtime.context import JobContext

_TIMEOUT_SECONDS = 1800


class PruningError(HarnessError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"cannot prune the base's git history: {cause}. Set `keep_git_history: true` to keep it all")


def list_repositories(root: Path, *, unlock: bool = False) -> list[Entry]:
    return find_repositories(walk_tree(root, is_dependency_directory, unlock=unlock))


def prune_history(context: JobContext, sandbox: Sandbox, repositories: list[Entry]) -> None:
    """Prune `repositories` in `sandbox`, that of `setup`, where the absolute paths that git recorded resolve."""
    sandbox.env = {name: value for name, value in sandbox.env.items() if not name.startswith("GIT_")}
    sandbox.env["PATH"] = f"{context.machine.backend.env['PATH']}:{sandbox.env['PATH']}"
    if not sandbox.has_program("git"):
        if isinstance(sandbox, ImageSandbox):
            raise PruningError("the task's image lacks git; install it there or in `setup`")
        raise PruningError("this machine lacks git; install `git` on PATH, then resume the run")
    with context.cache.open_temporary_directory() as staging:
        sandbox.env["staging"] = sandbox.mount_path(staging, "/run/staging", writable=True)
        checkouts, unused_directories = _group_checkouts(sandbox, repositories)
        groups = [[str(index), common, *sorted(used)] for index, (common, used) in enumerate(checkouts.items())]
        # Every export precedes every import, because one repository may be another's alternate.
        commands = [[function, *group] for function in ("export_reachable", "import_reachable") for group in groups]
        _run_commands(sandbox, [*commands, *(["rm", "-rf", path] for path in unused_directories)])


def _group_checkouts(sandbox: Sandbox, repositories: list[Entry]) -> tuple[dict[str, set[str]], list[str]]:
    """Return the git directories in use by their common directory, and those of submodules with no checkout."""
    output = _run_commands(sandbox, [["locate_repositories", *(f"./{entry.path}" for entry in repositories)]])
    workspace, home, *fields = output.split("\0")[:-1]
    git_directories = {entry.path for entry in repositories if entry.kind == "directory"}
    checkouts: dict[str, set[str]] = defaultdict(set)
    others: dict[str, str] = {}
    for entry, (directory, common, is_tracked) in zip(repositories, batched(fields, 3, strict=True), strict=True):
        path = PurePosixPath(entry.path)
        if is_tracked or (not directory and entry.kind != "directory"):  # a project's test data, or a dangling gitfile
            continue
        if not directory:
            raise PruningError(f"git cannot open {path}")
        if not any(PurePosixPath(common).is_relative_to(root) for root in (workspace, home)):
            raise PruningError(f"{path} refers to {common}, which is outside the workspace and HOME")
        if path.name == ".git":
            checkouts[common].add(directory)
        else:
            others[common] = str(path.parent)
    unused_directories = []
    for common in sorted(others.keys() - checkouts.keys()):
        if not is_under(others[common], git_directories):
            checkouts[common].add(common)  # a bare repository
        elif not any(PurePosixPath(used).is_relative_to(common) for used in checkouts):
            unused_directories.append(common)
    return checkouts, unused_directories


def _run_commands(sandbox: Sandbox, commands: list[list[str]]) -> str:
    """Run `commands` with the functions of prune_history.sh defined, and return their stdout."""
    functions = files(__package__).joinpath("prune_history.sh").read_text()
    script = "\n".join([functions, *map(shlex.join, commands)])
    stdout, stderr = bytearray(), TruncatingBuffer()
    result = sandbox.run(Command(["sh", "-ec", script], _TIMEOUT_SECONDS, stdout.extend, stderr))
    if result.code != 0:
        raise PruningError(result.reason or str(stderr))
    return os.fsdecode(bytes(stdout))
