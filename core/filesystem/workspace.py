"""A private, writable copy of a base, and the change that turns the base into it.

A workspace is a plain directory, so every file system operation works in it. Copying a base is slow, so a pool keeps
used workspaces and reverts only the paths that changed.
"""

import filecmp
import mmap
import os
import secrets
import stat
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path

from evalfleet.errors import LimitError
from evalfleet.filesystem.trees import (
    ROOT,
    ROOT_MODE,
    Entry,
    HardLinks,
    add_mode,
    create_entry,
    extract_entries,
    get_sort_key,
    list_ancestors,
    remove_path,
    walk_tree,
)

# The limits of one process's pool, not counting the workspace and HOME that it used last.
_MAX_POOLED_COUNT, _MAX_POOLED_BYTES = 32, 256 << 20
_BLOCK_BYTES = 4096
_get_metadata = attrgetter("kind", "mode", "size", "target", "extents")


@dataclass
class _Difference:
    modified: dict[str, Entry] = field(default_factory=dict)
    stats: dict[str, os.stat_result] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    """Sockets and devices, which are not stored."""
    original_modes: dict[int, int] = field(default_factory=dict)
    """By inode. Making one path of a file readable changes the mode that its hard links show."""
    root_mode: int = ROOT_MODE


class WritableTree(ABC):
    """A directory that a sandbox's commands modify, as the worker sees it."""

    root: Path

    @abstractmethod
    def apply_entries(self, entries: Iterable[Entry]) -> None: ...

    def copy_directory(self, directory: Path) -> None:
        """Copy a directory over the tree. Its files get the current mtime, so build tools see them as new."""
        self.apply_entries(replace(entry, mtime=None) for entry in walk_tree(directory))

    def prepare_for_command(self) -> None:  # noqa: B027
        """Call this before another process modifies the tree."""

    @abstractmethod
    def iter_changes(self) -> Iterator[Entry]:
        """Yield the entries that turn the base into this tree."""

    @abstractmethod
    def reset(self) -> bool:
        """Revert to the base. Return False if that cannot be done exactly."""


class Workspace(WritableTree):
    def __init__(self, base: Path | None, root: Path, *, compare_contents: bool = True) -> None:
        """`root` must not exist yet. `compare_contents` is for file systems whose ctime can miss a write."""
        self.base, self.root, self._compare_contents = base, root, compare_contents
        self._entries = get_listing(base) if base else {}
        self._root_mode = stat.S_IMODE(base.stat().st_mode) if base else ROOT_MODE
        self._signatures: dict[str, dict[str, tuple[int, int]]] = {}
        """By directory prefix and name, the inode and ctime of each unmodified path. No process can forge a ctime."""
        self._difference: _Difference | None = None
        root.mkdir()
        self._restore(list(self._entries.values()))

    @cached_property
    def base_bytes(self) -> int:
        """An upper estimate of the disk space that the copy of the base uses."""
        return sum(entry.data_size + _BLOCK_BYTES for entry in self._entries.values())

    def apply_entries(self, entries: Iterable[Entry]) -> None:
        self._difference = None
        extract_entries(entries, self.root)

    def prepare_for_command(self) -> None:
        self._difference = None
        add_mode(self.root, 0o100)  # a command must be able to start in it

    def iter_changes(self) -> Iterator[Entry]:
        difference = self._find_difference()
        if difference.root_mode != self._root_mode:
            yield Entry(ROOT, "directory", difference.root_mode)
        entries = {path: Entry(path, "deleted") for path in difference.deleted}
        for path, entry in difference.modified.items():
            is_linked = entry.kind == "file" and (difference.stats[path].st_nlink > 1 or path in self._link_groups)
            if is_linked or self._differs_from_base(entry):
                entries[path] = entry
        hard_links = HardLinks()
        for path in _sort_with_parents(entries):
            entry = replace(entries.get(path) or difference.modified.get(path) or self._entries[path])
            if path in difference.stats:
                hard_links.resolve(entry, difference.stats[path])
            yield entry

    def reset(self) -> bool:
        difference = self._find_difference()
        directories = [ROOT, *(path for path, entry in difference.modified.items() if entry.kind == "directory")]
        if any(_has_extended_attributes(f"{self.root}/{path}") for path in directories if self._is_directory(path)):
            return False
        touched = [*difference.modified, *difference.deleted, *difference.unsupported]
        stale = {path for path in touched if self._is_directory(path.rpartition("/")[0] or ROOT)}
        for path in list(stale):
            if path not in difference.modified or difference.modified[path].kind != "directory":
                stale.update(self._list_descendants(path))
        stale.update([member for path in stale for member in self._link_groups.get(path, ())])
        self._restore([self._entries.get(path) or Entry(path, "deleted") for path in _sort_with_parents(stale)])
        return True

    def _restore(self, entries: list[Entry]) -> None:
        self.apply_entries([Entry(ROOT, "directory", self._root_mode), *entries])
        latest_ctime = 0
        for entry in entries:
            if entry.kind != "deleted":
                status, (parent, slash, name) = os.lstat(f"{self.root}/{entry.path}"), entry.path.rpartition("/")
                self._signatures.setdefault(parent + slash, {})[name] = status.st_ino, status.st_ctime_ns
                latest_ctime = max(latest_ctime, status.st_ctime_ns)
        if latest_ctime:
            _wait_for_clock_tick(self.root, latest_ctime)

    def _find_difference(self) -> _Difference:
        if self._difference:
            return self._difference
        difference, pending = _Difference(root_mode=add_mode(self.root, 0o700)), [""]
        unmodified_links: dict[str, os.stat_result] = {}
        while pending:
            prefix = pending.pop()
            directory, expected = f"{self.root}/{prefix}", self._signatures.get(prefix, {})
            names = os.listdir(directory)
            difference.deleted += [prefix + name for name in expected.keys() - names]
            for name in names:
                status = os.lstat(directory + name)
                is_modified = (status.st_ino, status.st_ctime_ns) != expected.get(name)
                if self._compare_contents and not is_modified and stat.S_ISREG(status.st_mode):
                    is_modified = not self._has_base_content(prefix + name)
                if is_modified:
                    self._record(difference, prefix + name, status)
                elif status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                    unmodified_links[prefix + name] = status
                if stat.S_ISDIR(status.st_mode):
                    pending.append(f"{prefix}{name}/")
        # Renaming a directory moves one path of a hard-linked file without changing the ctime that its others see.
        inodes = {status.st_ino for status in difference.stats.values()}
        for path, status in unmodified_links.items():
            if status.st_ino in inodes:
                self._record(difference, path, status)
        self._difference = difference
        return difference

    def _record(self, difference: _Difference, path: str, status: os.stat_result) -> None:
        if entry := create_entry(f"{self.root}/{path}", path, status, unlock=True):
            entry.mode = stat.S_IMODE(difference.original_modes.setdefault(status.st_ino, status.st_mode))
            difference.modified[path], difference.stats[path] = entry, status
        else:
            (difference.deleted if path in self._entries else difference.unsupported).append(path)

    def _differs_from_base(self, entry: Entry) -> bool:
        original = self._entries.get(entry.path)
        if original is None or _get_metadata(original) != _get_metadata(entry):
            return True
        if entry.kind != "file":
            return False
        return abs((original.mtime or 0) - (entry.mtime or 0)) > 1e-5 or not self._has_base_content(entry.path)

    def _has_base_content(self, path: str) -> bool:
        filecmp.clear_cache()
        return filecmp.cmp(f"{self.base}/{path}", f"{self.root}/{path}", shallow=False)

    def _is_directory(self, path: str) -> bool:
        """Return whether `path` is a directory in the base."""
        return path == ROOT or (path in self._entries and self._entries[path].kind == "directory")

    def _list_descendants(self, path: str) -> Iterator[str]:
        pending = [path]
        while pending:
            prefix = f"{pending.pop()}/"
            children = [prefix + name for name in self._signatures.get(prefix, ())]
            yield from children
            pending += children

    @cached_property
    def _link_groups(self) -> dict[str, list[str]]:
        """For each hard-linked file of the base, all of its paths."""
        groups: dict[str, list[str]] = {}
        for entry in self._entries.values():
            if entry.hard_link:
                groups[entry.path] = groups.setdefault(entry.hard_link, [entry.hard_link])
                groups[entry.path].append(entry.path)
        return groups


class WorkspacePool:
    """The clean workspaces of one process, by base, least recently used first."""

    def __init__(self, directory: Path) -> None:
        self._compare_contents = not _records_mapped_writes(directory)
        self._idle: dict[Path, Workspace] = {}

    def acquire(self, base: Path | None, root: Path) -> Workspace:
        if base and (workspace := self._idle.pop(base, None)):
            workspace.root = workspace.root.rename(root)
            return workspace
        return Workspace(base, root, compare_contents=self._compare_contents)

    def release(self, workspace: Workspace, directory: Path) -> None:
        """Move `workspace` into `directory`. One that cannot be reused stays where it is, for the caller to remove."""
        with suppress(OSError, LimitError):
            if workspace.base and workspace.base not in self._idle and workspace.reset():
                workspace.root = workspace.root.rename(directory / f"idle-{secrets.token_hex(6)}")
                self._idle[workspace.base] = workspace
        older = list(self._idle.items())[:-2]
        while len(older) > _MAX_POOLED_COUNT or sum(idle.base_bytes for _, idle in older) > _MAX_POOLED_BYTES:
            remove_path(self._idle.pop(older.pop(0)[0]).root)


def _sort_with_parents(paths: Iterable[str]) -> list[str]:
    return sorted({ancestor for path in paths for ancestor in (path, *list_ancestors(path))}, key=get_sort_key)


def _has_extended_attributes(path: str) -> bool:
    return hasattr(os, "listxattr") and any(not name.startswith("security.") for name in os.listxattr(path))


def _wait_for_clock_tick(path: Path | str, ctime_ns: int) -> None:
    """Return once a write would get a ctime other than `ctime_ns`. File system clocks can be milliseconds coarse."""
    for attempt in range(5000):
        os.utime(path)
        if os.stat(path).st_ctime_ns != ctime_ns:
            return
        time.sleep(0.0005 * bool(attempt))


def _records_mapped_writes(directory: Path) -> bool:
    """Return whether a write through mmap updates ctime. On tmpfs it does not, once the page has been read."""
    with tempfile.NamedTemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"0")
        ctime_ns = os.stat(file.name).st_ctime_ns
        _wait_for_clock_tick(directory, ctime_ns)
        with mmap.mmap(file.fileno(), 1) as mapped:
            mapped[0] += 1
        return os.stat(file.name).st_ctime_ns != ctime_ns


@lru_cache(maxsize=2)
def get_listing(base: Path) -> dict[str, Entry]:
    """Return every entry of `base` by path. Bases are immutable, so the result is shared: do not modify it."""
    return {entry.path: entry for entry in walk_tree(base)}


def apply_change_to_listing(before: dict[str, Entry], change: Iterable[Entry]) -> dict[str, Entry]:
    """Return the listing that results from applying `change` to `before`."""
    changed = {entry.path: entry for entry in change if entry.path != ROOT}
    replaced_paths = {path for path, entry in changed.items() if entry.kind != "directory"}
    after = {}
    for path, entry in before.items():
        if path.rpartition("/")[0] in replaced_paths:
            replaced_paths.add(path)
        elif path not in replaced_paths:
            after[path] = entry
    return after | {path: entry for path, entry in changed.items() if entry.kind != "deleted"}
