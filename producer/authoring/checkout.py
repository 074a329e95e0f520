"""Writing a task's starting files, hidden tests and reference patch."""

import os
from pathlib import Path

from evalfleet.filesystem.trees import remove_path
from evalfleet.producer.authoring.commits import Fix, SourceRepository
from evalfleet.producer.bundles.provenance import run_git
from evalfleet.records.task import DEFAULT_LAYOUT

# Enough for `git log` to show the project's conventions. Every base stores its own copy of this history.
_HISTORY_DEPTH = 10
_MIN_LOOSE_OBJECT_BYTES = 8192
# The user's configuration must not change the files, or run a hook.
_CONFIG = {
    "core.autocrlf": "false",
    "core.eol": "lf",
    "core.hooksPath": os.devnull,
    "core.attributesFile": os.devnull,
    "core.logAllRefUpdates": "false",
    "filter.lfs.process": "",
    "filter.lfs.smudge": "",
    "filter.lfs.required": "false",
    "protocol.version": "2",
    "protocol.file.allow": "always",
    "maintenance.auto": "false",
    # Loose objects are named by their content, so tasks can share them. A pack differs for each task.
    "fetch.unpackLimit": str(1 << 30),
}


def write_task_files(source: SourceRepository, sha: str, fix: Fix, task_directory: Path) -> None:
    """Create `task_directory` with everything except its definition."""
    repo = task_directory / DEFAULT_LAYOUT.starting_files
    _fetch_commit(source, fix.parent, repo, _HISTORY_DEPTH)
    _run_git(repo, "checkout", "--quiet", "-B", "main", fix.parent)
    _pack_small_objects(repo)

    # A second repository, so that no object of the fix is ever in the first.
    fixed = task_directory / "fixed"
    _fetch_commit(source, sha, fixed, 1)
    _run_git(fixed, "read-tree", sha)
    (hidden := task_directory / DEFAULT_LAYOUT.hidden_files).mkdir()
    # Unchanged tests are included, so that grading restores any that the agent weakened.
    paths = "".join(f"{path}\0" for path in (*fix.changed_tests, *fix.unchanged_tests))
    _run_git(fixed, "checkout-index", f"--prefix={hidden}/", "-z", "--stdin", stdin=paths)
    remove_path(fixed)

    (solutions := task_directory / DEFAULT_LAYOUT.solutions).mkdir()
    (solutions / "reference.patch").write_bytes(os.fsencode(fix.patch))


def _fetch_commit(source: SourceRepository, sha: str, target: Path, depth: int) -> None:
    """Create a repository in `target` with `sha` and its ancestors up to `depth`, and no link to `source`."""
    target.mkdir(parents=True)
    _run_git(
        target, "init", "--quiet", "--template=", "--initial-branch=main", f"--object-format={source.object_format}"
    )
    options = "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", f"--depth={depth}"
    _run_git(target, "fetch", *options, str(source.git_directory), sha)


def _pack_small_objects(repo: Path) -> None:
    """Small objects are most of a task's files, each of which every run reads. Large ones stay loose, to be shared."""
    paths = sorted(path for path in repo.glob(".git/objects/??/*") if path.stat().st_size < _MIN_LOOSE_OBJECT_BYTES)
    names = "".join(f"{path.parent.name}{path.name}\n" for path in paths)
    _run_git(repo, "pack-objects", "--quiet", ".git/objects/pack/pack", stdin=names)
    _run_git(repo, "prune-packed", "--quiet")


def _run_git(directory: Path, *arguments: str, stdin: str = "") -> str:
    options = (option for name, value in _CONFIG.items() for option in ("-c", f"{name}={value}"))
    return run_git(directory, *options, *arguments, stdin=stdin)
