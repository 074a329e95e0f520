"""Listing a repository that depends on files elsewhere as one self-contained `.git` directory.

That covers a linked worktree, a submodule, --separate-git-dir and alternates. The source is only read.
"""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.filesystem.trees import Entry, read_entry, walk_tree
from evalfleet.producer.bundles.provenance import GitError, run_git

# What a linked worktree uses of its main repository, besides refs, objects and config.
_SHARED = ("description", "hooks", "info", "lfs", "logs", "rr-cache", "shallow")
# Generated here, or meaningful only at the source. Each submodule is listed as a repository of its own.
_NOT_COPIED = frozenset(
    "HEAD refs packed-refs reftable objects config config.worktree commondir gitdir locked modules worktrees".split()
)
_LOCATION_KEYS = ("core.worktree", "extensions.worktreeConfig", "extensions.refStorage", "extensions.relativeWorktrees")


@dataclass(frozen=True)
class Repository:
    entries: list[Entry]
    git_directory: Path
    """The source's git directory."""
    head: str
    """The branch and the commit of HEAD, each if there is one."""


def is_self_contained(dot_git: Path) -> bool:
    has_symlinks = any(path.is_symlink() for path in (dot_git, dot_git / "objects", dot_git / "refs"))
    return dot_git.is_dir() and not has_symlinks and not (dot_git / "objects/info/alternates").exists()


def list_self_contained(root: Path, path: str) -> Repository:
    """List the repository whose `.git` is at `path` under `root`. Raise `InputError` if git cannot read it."""
    try:
        return _list_repository(root / path, path)
    except GitError as error:
        raise UsageError(f"cannot upload the repository of {root / path}: {error}. Restore or remove it") from None


def _list_repository(dot_git: Path, path: str) -> Repository:
    def query(*arguments: str, allowed_codes: tuple[int, ...] = (0,)) -> str:
        location = f"--git-dir={dot_git}", f"--work-tree={dot_git.parent}"
        return run_git(dot_git.parent, *location, *arguments, allowed_codes=allowed_codes).removesuffix("\n")

    git_directory, common = (
        Path(query("rev-parse", "--path-format=absolute", option)) for option in ("--git-dir", "--git-common-dir")
    )
    branch = query("symbolic-ref", "-q", "HEAD", allowed_codes=(0, 1))
    commit = query("rev-parse", "-q", "--verify", "HEAD", allowed_codes=(0, 1))
    if commit:  # fails if an alternate has been deleted
        query("rev-list", "--objects", "--quiet", "--missing=allow-promisor", commit, "--")
    statistics = query("-c", "core.quotePath=false", "count-objects", "-v").split("\n")
    alternates = [Path(line.removeprefix("alternate: ")) for line in statistics if line.startswith("alternate: ")]

    entries = [Entry(name, "directory", 0o755) for name in ("refs", "refs/heads", "refs/tags")]
    for name in _SHARED if common != git_directory else ():
        entries += (item for item in _list_tree(common / name, name) if not _is_per_worktree(item))
    for name in set(os.listdir(git_directory)) - _NOT_COPIED:
        entries += _list_tree(git_directory / name, name)
    for objects in (*alternates, common / "objects"):
        entries += (item for item in _list_tree(objects, "objects") if not _is_object_store_metadata(item))
    refs = query("for-each-ref", "--format=%(objectname) %(refname)")
    entries += [
        _create_file_entry("HEAD", os.fsencode(f"ref: {branch}\n" if branch else f"{commit}\n")),
        _create_file_entry("packed-refs", os.fsencode(f"{refs}\n" if refs else "")),
        _create_file_entry("config", _merge_config(common / "config", git_directory / "config.worktree")),
    ]
    by_path = {entry.path: replace(entry, path=f"{path}/{entry.path}") for entry in entries}
    listing = [Entry(path, "directory", 0o755), *(by_path[name] for name in sorted(by_path))]
    return Repository(listing, git_directory, f"{branch} {commit}")


def _list_tree(location: Path, path: str) -> Iterator[Entry]:
    if location.exists() and (top := read_entry(str(location.resolve()), path)):
        yield top
        if top.kind == "directory":
            yield from (replace(entry, path=f"{path}/{entry.path}") for entry in walk_tree(location))


def _is_per_worktree(entry: Entry) -> bool:
    return entry.path in ("logs/HEAD", "info/sparse-checkout")


def _is_object_store_metadata(entry: Entry) -> bool:
    """Return whether `entry` describes one object store, and so would be wrong for the union of several."""
    return entry.path.startswith("objects/info/") or posixpath.basename(entry.path).startswith("multi-pack-index")


def _create_file_entry(path: str, content: bytes) -> Entry:
    return Entry(path, "file", size=len(content), open=partial(BytesIO, content))


def _merge_config(*sources: Path) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "config")
        config.write_bytes(b"\n".join(source.read_bytes() for source in sources if source.exists()))
        for key in _LOCATION_KEYS:
            run_git(config.parent, "config", "--file=config", "--unset-all", key, allowed_codes=(0, 5))  # 5: not set
        run_git(config.parent, "config", "--file=config", "--replace-all", "core.bare", "false")
        return config.read_bytes()
