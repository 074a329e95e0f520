"""Copying a task's artifacts from the agent's sandbox to a separate verifier's."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain, takewhile

from evalfleet.filesystem.trees import Entry
from evalfleet.records.harbor import Artifact
from evalfleet.sandbox.base import ImageSandbox

_IMPLICIT_ARTIFACT = Artifact.model_construct(source="/logs/artifacts", exclude=[])


def copy_artifacts(source: ImageSandbox, target: ImageSandbox, artifacts: list[Artifact]) -> None:
    """Copy each artifact that exists to the same path, where it replaces what the verifier's image has."""
    for artifact in (_IMPLICIT_ARTIFACT, *artifacts):
        path = posixpath.normpath(posixpath.join(source.workspace_path, artifact.source))
        entries = _sanitize_entries(source.read_entries(path), artifact.exclude)
        if first := next(entries, None):
            target.write_entries(posixpath.dirname(path), chain([Entry(first.path, "deleted"), first], entries))


def _sanitize_entries(entries: Iterable[Entry], exclude: list[str]) -> Iterator[Entry]:
    skipped: set[str] = set()
    for entry in entries:
        is_unsafe = entry.kind == "fifo" or (entry.kind == "link" and _leaves_artifact(entry))
        if is_unsafe or posixpath.dirname(entry.path) in skipped or _is_excluded(entry.path, exclude):
            skipped.add(entry.path)
        else:
            mode = 0o777 if entry.kind == "directory" else entry.mode & 0o755 | 0o644  # for any verifier's user
            yield replace(entry, mode=mode, owner=None, xattrs=None)


def _leaves_artifact(link: Entry) -> bool:
    """Return whether `link` could lead outside its artifact, such as to the verifier's expected output."""
    parts = link.target.split("/")
    parent_count = len(list(takewhile("..".__eq__, parts)))
    # A later `..` could follow another symlink.
    return not parts[0] or ".." in parts[parent_count:] or parent_count >= link.path.count("/")


def _is_excluded(path: str, patterns: list[str]) -> bool:
    """As with `tar --exclude`, a pattern matches any trailing components of a path below the artifact."""
    parts = [".", *path.split("/")[1:]]
    suffixes = ["/".join(parts[index:]) for index in range(len(parts))] if patterns and len(parts) > 1 else []
    return any(fnmatchcase(suffix, pattern.rstrip("/")) for suffix in suffixes for pattern in patterns)
