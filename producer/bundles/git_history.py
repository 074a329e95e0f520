"""Separating git history from the other files that are uploaded.

History may hold a task's answer, so it goes in blobs that only the builder of a base unpacks. An agent's code can
read $INCLUDE, and also $SUITE when a grader runs it.
"""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from evalfleet.filesystem.repositories import find_repositories, is_under
from evalfleet.filesystem.trees import Entry, list_ancestors
from evalfleet.producer.bundles.self_contained import is_self_contained, list_self_contained
from evalfleet.records.task import Task
from evalfleet.suites.loader import Suite

_BUNDLE_SIGNATURES = (b"# v2 git bundle\n", b"# v3 git bundle\n")


@dataclass(frozen=True)
class SuiteListing:
    files: list[Entry]
    history: list[Entry]
    """The self-contained git directories of the chosen tasks' starting directories, with their parents."""
    fingerprinted: list[Entry]
    """What tasks' digests cover: the suite as it is on disk, with each gitfile represented by its HEAD."""


def is_git_pointer(entry: Entry) -> bool:
    """Return whether `entry` is a `.git` file or symlink, whose target would not exist on a worker."""
    return entry.kind != "directory" and posixpath.basename(entry.path) == ".git"


def find_history_roots(entries: list[Entry]) -> set[str]:
    """Return the paths of the git directories and git bundles among `entries`."""
    return {entry.path for entry in (*find_repositories(entries), *filter(_is_bundle, entries))}


def split_history(entries: list[Entry], roots: set[str]) -> tuple[list[Entry], list[Entry]]:
    """Return the `entries` outside `roots`, and those under `roots` together with their parent directories."""
    ancestors = {parent for root in roots for parent in list_ancestors(root)}
    files = [entry for entry in entries if not is_under(entry.path, roots)]
    return files, [entry for entry in entries if entry.path in ancestors or is_under(entry.path, roots)]


def split_suite(suite: Suite, tasks: list[Task], entries: list[Entry]) -> SuiteListing:
    """Split the `entries` of `suite`. Only the history that `tasks` start from is kept."""
    on_disk = [entry for entry in entries if not is_git_pointer(entry)]
    roots = find_history_roots(entries)
    if not roots:
        return SuiteListing(on_disk, [], on_disk)
    sources = [Path(include.source) for includes in suite.includes.values() for include in includes]
    # Any other repository, such as one in hidden/, is a grader's own fixture.
    owners = _get_start_paths(suite, suite.tasks) | _get_suite_paths(suite, sources)
    files, _ = split_history(on_disk, {root for root in roots if is_under(root, owners)})
    starts = _get_start_paths(suite, tasks)
    roots = {root for root in roots if is_under(root, starts)}
    _, history = split_history(on_disk, roots)

    dot_gits = [root for root in sorted(roots) if root.endswith("/.git") and not is_self_contained(suite.root / root)]
    converted = {path: list_self_contained(suite.root, path) for path in dot_gits}
    superseded = {*converted, *_get_suite_paths(suite, [item.git_directory for item in converted.values()])}
    history = [entry for entry in history if not is_under(entry.path, superseded)]
    history += [entry for repository in converted.values() for entry in repository.entries]
    # The files on disk already describe a repository whose git directory is among them.
    heads = [
        Entry(path, "link", target=repository.head)
        for path, repository in converted.items()
        if not any(is_under(inner, starts) for inner in _get_suite_paths(suite, [repository.git_directory]))
    ]
    return SuiteListing(files, history, [*on_disk, *heads])


def _get_start_paths(suite: Suite, tasks: list[Task]) -> set[str]:
    starts = {start for task in tasks for start in (task.repo, task.starting_files_path) if start}
    return _get_suite_paths(suite, [suite.root / start for start in starts])


def _get_suite_paths(suite: Suite, locations: list[Path]) -> set[str]:
    """Return the `locations` that resolve to a path inside `suite`, relative to its root."""
    resolved = (location.resolve() for location in locations)
    return {str(path.relative_to(suite.root)) for path in resolved if path.is_relative_to(suite.root)}


def _is_bundle(entry: Entry) -> bool:
    if entry.kind != "file" or not entry.path.endswith(".bundle"):
        return False
    try:
        with entry.open() as file:
            return file.read(len(_BUNDLE_SIGNATURES[0])) in _BUNDLE_SIGNATURES
    except PermissionError:  # reported when the file is packed
        return False
