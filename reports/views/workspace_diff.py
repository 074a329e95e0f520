"""Per-file unified diffs of the changes that a trial made to its workspace."""

import hashlib
import os
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from evalfleet.filesystem.archive import read_archive
from evalfleet.filesystem.patches import iter_patch_lines
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.filesystem.trees import ROOT, Entry, EntryKind
from evalfleet.text import sanitize_text

_MAX_FILE_BYTES = 1 << 20
_GENERATED_DIRECTORIES = {".git", "node_modules", "__pycache__", ".venv", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


@dataclass
class FileChange:
    path: str
    change: Literal["added", "modified", "deleted"]
    note: str = ""
    """A change that `patch` does not show, or the reason that it is empty."""
    added: int = 0
    removed: int = 0
    patch: str = ""


class _FileVersion(NamedTuple):
    kind: EntryKind
    mode: int
    size: int
    content: bytes
    """The link target or the file content, or a digest of content larger than `_MAX_FILE_BYTES`."""


def _read_version(entry: Entry) -> _FileVersion:
    content = os.fsencode(entry.target)
    if entry.kind == "file" and entry.size <= _MAX_FILE_BYTES:
        content = entry.read()
    elif entry.kind == "file":
        digest = hashlib.sha256()
        for offset, chunk in entry.read_chunks():
            digest.update(b"%d %b" % (offset, chunk))
        content = digest.digest()
    return _FileVersion(entry.kind, entry.mode, entry.size, content)


class BaseFiles:
    """Random access to the files of a base snapshot, decompressed once into a temporary file."""

    def __init__(self, archive: Path) -> None:
        self._spool = tempfile.TemporaryFile(dir=get_scratch_root(None))  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._index: dict[str, tuple[EntryKind, int, int, int, int]] = {}
        for entry in read_archive(archive):
            if entry.hard_link:
                self._index[entry.path] = self._index[entry.hard_link]
            elif entry.kind != "directory":
                offset, length = self._spool.tell(), self._spool.write(_read_version(entry).content)
                self._index[entry.path] = entry.kind, entry.mode, entry.size, length, offset
        self._spool.flush()
        self.paths = sorted(self._index)

    def get(self, path: str) -> _FileVersion | None:
        if path not in self._index:
            return None
        kind, mode, size, length, offset = self._index[path]
        return _FileVersion(kind, mode, size, os.pread(self._spool.fileno(), length, offset))

    def list_descendants(self, directory: str) -> list[str]:
        # "0" is the character after "/".
        return self.paths[bisect_left(self.paths, f"{directory}/") : bisect_left(self.paths, f"{directory}0")]


def iter_file_changes(archive: Path, load_base: Callable[[], BaseFiles]) -> Iterator[FileChange]:
    """Yield the changes in `archive`. Generated directories come last, so that the agent's edits are listed first."""
    for generated in (False, True):
        for entry in read_archive(archive):
            if _is_generated(entry.path) != generated:
                continue
            if entry.path == ROOT:
                yield FileChange(ROOT, "modified", f"mode {entry.mode:o}")
                continue
            base_files = load_base()
            old = base_files.get(entry.path)
            new = None if entry.kind in ("deleted", "directory") else _read_version(entry)
            if old != new:
                yield _compare_versions(entry.path, old, new)
            if entry.kind != "directory":
                for path in base_files.list_descendants(entry.path):
                    yield _compare_versions(path, base_files.get(path), None)


def iter_base_changes(old: BaseFiles, new: BaseFiles) -> Iterator[FileChange]:
    """Yield the differences between two snapshots, outside their git directories."""
    for path in sorted({*old.paths, *new.paths}):
        if ".git" not in path.split("/") and (before := old.get(path)) != (after := new.get(path)):
            yield _compare_versions(path, before, after)


def _is_generated(path: str) -> bool:
    return not _GENERATED_DIRECTORIES.isdisjoint(path.split("/"))


def _compare_versions(path: str, old: _FileVersion | None, new: _FileVersion | None) -> FileChange:
    change = FileChange(sanitize_text(path), "modified" if old and new else "added" if new else "deleted")
    versions = [version for version in (old, new) if version]
    notes = [f"mode {old.mode:o} to {new.mode:o}"] if old and new and old.mode != new.mode else []
    if kinds := [version.kind for version in versions if version.kind != "file"]:
        notes.append(f"{old.kind} to {new.kind}" if old and new and old.kind != new.kind else kinds[0])
    if any(version.size > _MAX_FILE_BYTES for version in versions):
        notes.append(f"too large to show, {versions[-1].size:,} bytes")
    elif any(b"\0" in version.content for version in versions):
        notes.append(f"binary, {versions[-1].size:,} bytes")
    elif _is_generated(path) and change.change != "modified":
        notes.append(f"generated, {versions[-1].size:,} bytes")
    else:
        lines = list(iter_patch_lines(old.content if old else b"", new.content if new else b""))
        change.added, change.removed = (sum(line[0] == sign for line in lines) for sign in "+-")
        change.patch = "\n".join(lines)
        before, after = (_describe_line_endings(version.content) if version else None for version in (old, new))
        if before and after and before != after:
            notes.append(f"line endings {before} to {after}")
    change.note = "; ".join(notes)
    return change


def _describe_line_endings(content: bytes) -> str | None:
    if not (line_count := content.count(b"\n")):
        return None
    return {0: "LF", line_count: "CRLF"}.get(content.count(b"\r\n"), "mixed")
