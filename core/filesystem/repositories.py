"""Finding git repositories in a listing of files, without running git."""

import posixpath
from collections.abc import Iterable

from evalfleet.filesystem.trees import Entry, list_ancestors

# Package managers keep clones in these directories, and rely on their refs.
_DEPENDENCY_DIRECTORIES = frozenset(
    "node_modules bower_components site-packages dist-packages .venv .tox .nox .cargo .terraform .build _deps".split()
)


def is_dependency_directory(entry: Entry) -> bool:
    return posixpath.basename(entry.path) in _DEPENDENCY_DIRECTORIES or entry.path.endswith("/bundler/gems")


def find_repositories(entries: Iterable[Entry]) -> list[Entry]:
    """Return each git directory, and each `.git` file or symlink, that is not inside an installed dependency."""
    by_path = {entry.path: entry for entry in entries}

    def is_repository(entry: Entry) -> bool:
        is_dot_git = posixpath.basename(entry.path) == ".git"
        if entry.kind != "directory":
            return is_dot_git
        has_objects, has_head, has_refs = (f"{entry.path}/{name}" in by_path for name in ("objects", "HEAD", "refs"))
        return has_objects and (is_dot_git or (has_head and has_refs))

    def is_dependency(entry: Entry) -> bool:
        ancestors = (by_path[path] for path in list_ancestors(entry.path))
        return any(is_dependency_directory(item) or f"{item.path}/pyvenv.cfg" in by_path for item in ancestors)

    return [entry for entry in by_path.values() if is_repository(entry) and not is_dependency(entry)]


def is_under(path: str, roots: set[str]) -> bool:
    """Return whether `path` is one of `roots` or a descendant of one."""
    return bool(roots) and (path in roots or not roots.isdisjoint(list_ancestors(path)))
