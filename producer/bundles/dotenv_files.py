"""Finding the dotenv files that git ignores. They hold a developer's own secrets, so they are not uploaded."""

import os
import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.producer.bundles.provenance import GitError, run_git


def is_dotenv_name(path: str) -> bool:
    name = posixpath.basename(path).lower()
    return name == ".envrc" or name.startswith(".env.") or name.endswith(".env")


def find_ignored_files(paths: Iterable[Path], root: Path) -> set[Path]:
    """Return the `paths` that some enclosing repository ignores and none tracks.

    `root` is an ancestor of all `paths`. If it is in no repository, its `.gitignore` files still apply.
    """
    is_in_repository = any(map(_is_work_tree, (root, *root.parents)))
    by_work_tree: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        for parent in path.parents:
            if _is_work_tree(parent) or (parent == root and not is_in_repository):
                by_work_tree[parent].append(path)
    ignored: set[Path] = set()
    tracked: set[Path] = set()
    for work_tree, candidates in by_work_tree.items():
        try:
            ignored_here, tracked_here = _classify_files(work_tree, candidates)
        except GitError as error:
            directories = {parent for path in candidates for parent in path.parents if parent.is_relative_to(work_tree)}
            if _is_work_tree(work_tree) or any((directory / ".gitignore").exists() for directory in directories):
                raise UsageError(f"cannot check whether git ignores {candidates[0]}: {error}") from None
        else:
            ignored |= ignored_here
            tracked |= tracked_here
    return ignored - tracked


def _is_work_tree(directory: Path) -> bool:
    return os.path.lexists(directory / ".git")


def _classify_files(work_tree: Path, paths: list[Path]) -> tuple[set[Path], set[Path]]:
    """Return the `paths` that match the ignore rules of `work_tree`, and those in its index."""
    names = {f"./{path.relative_to(work_tree)}": path for path in paths}
    with tempfile.TemporaryDirectory() as empty_repository:
        git_directory = run_git(work_tree, "rev-parse", "--resolve-git-dir", ".git", allowed_codes=(0, 128))[:-1]
        if not git_directory:  # git reads ignore rules only on behalf of a repository
            run_git(work_tree, "init", "--quiet", "--bare", "--template=", git_directory := empty_repository)
        location = f"--git-dir={git_directory}", "--work-tree=."
        check_ignore = "check-ignore", "--no-index", "-z", "--stdin"
        ignored = run_git(work_tree, *location, *check_ignore, stdin="\0".join(names), allowed_codes=(0, 1))
        index = {f"./{name}" for name in run_git(work_tree, *location, "ls-files", "-z").split("\0")}
    return {names[name] for name in ignored.split("\0")[:-1]}, {names[name] for name in names.keys() & index}
