"""A container's file system as the worker reads and writes it, and the change that its upper directory holds."""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path

from evalfleet.filesystem.trees import (
    ROOT,
    ROOT_MODE,
    Entry,
    HardLinks,
    Owner,
    create_entry,
    extract_entries,
    remove_path,
)
from evalfleet.filesystem.workspace import WritableTree
from evalfleet.sandbox.container.container import Container
from evalfleet.sandbox.container.overlay import WORKER_ACCESS, clone_host_path, create_overlay
from evalfleet.sandbox.container.ownership import get_host_owner, map_to_host, read_ownership

_MAX_SYMLINK_COUNT = 40
_MAX_TEXT_BYTES = 4 << 20
_ABSENT_ERRORS = errno.ENOENT, errno.ENOTDIR, errno.ELOOP
_get_metadata = attrgetter("kind", "mode", "size", "target", "owner", "xattrs")


class ImageFileSystem:
    """An overlay. Each `path` is absolute in the image; a `location` is the worker's path for it."""

    def __init__(self, layers: Sequence[Path], upper: Path) -> None:
        """`upper` is an empty directory, which receives every change."""
        self._layers, self._upper_directory, self._cleanup = layers, upper, ExitStack()
        self.mount_points: set[str] = set()
        """The paths that exist only to be mounted on, which are not part of the change."""
        os.chown(upper, *get_host_owner(0, 0))
        os.chmod(upper, ROOT_MODE)
        self.root_fd, merged_fd = create_overlay(layers, upper, [0, WORKER_ACCESS])
        self._cleanup.callback(os.close, self.root_fd)
        self._merged = self._keep_open(merged_fd)

    def close(self) -> None:
        self._cleanup.close()

    def _keep_open(self, mount_fd: int) -> str:
        self._cleanup.callback(os.close, mount_fd)
        return f"/proc/{os.getpid()}/fd/{mount_fd}"

    @cached_property
    def _upper(self) -> str:
        return self._keep_open(clone_host_path(self._upper_directory, WORKER_ACCESS))

    @cached_property
    def _lower(self) -> str:
        return self._keep_open(*create_overlay(self._layers, None, [WORKER_ACCESS]))

    def get_location(self, path: str) -> Path:
        """`path` must be resolved."""
        return Path(self._merged + path)

    def resolve_path(self, path: str) -> str:
        """Return `path` without symlinks, resolving them inside the image. It need not exist."""
        return self._resolve_in(self._merged, path)

    def resolve_mount_point(self, path: str) -> str:
        """`resolve_path`, following only the layers' own symlinks. The others could lead anywhere."""
        return path if self.resolve_path(path) == path else self._resolve_in(self._lower, path)

    @staticmethod
    def _resolve_in(root: str, path: str) -> str:
        resolved, pending, link_count = "", path.split("/")[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                resolved = resolved.rpartition("/")[0]
            elif name not in ("", "."):
                if link_count < _MAX_SYMLINK_COUNT and os.path.islink(location := f"{root}{resolved}/{name}"):
                    target, link_count = os.readlink(location), link_count + 1
                    resolved, pending = "" if target.startswith("/") else resolved, pending + target.split("/")[::-1]
                else:
                    resolved += f"/{name}"
        return resolved or "/"

    def stat_path(self, path: str) -> os.stat_result | None:
        """Return the status of `path`, following symlinks, or None if it does not exist."""
        with suppress(OSError):
            return os.stat(self._merged + self.resolve_path(path))
        return None

    def read_text(self, path: str) -> str:
        """Return the head of the regular file `path`, or "" if there is none."""
        with suppress(OSError):
            entry = _read_entry(self._merged + self.resolve_path(path), path)
            if entry and entry.kind == "file":
                with entry.open() as file:
                    return os.fsdecode(file.read(_MAX_TEXT_BYTES))
        return ""

    def ensure_directory(self, path: str, owner: Owner) -> str:
        """Make `path` a directory, and return it resolved. If it is created, `owner` owns it, and root its parents."""
        path, prefix = self.resolve_path(path), ""
        for name in filter(None, path.split("/")):
            prefix += f"/{name}"
            if not os.path.isdir(location := self._merged + prefix):
                remove_path(location)
                os.mkdir(location)
                os.chown(location, *get_host_owner(*(owner if prefix == path else (0, 0))))
                os.chmod(location, ROOT_MODE)
        return path

    def write_entries(self, directory: str, entries: Iterable[Entry], default_owner: Owner) -> None:
        location = self.get_location(self.ensure_directory(directory, default_owner))
        extract_entries(map(map_to_host, entries), location, default_owner=get_host_owner(*default_owner))

    def read_entries(self, directory: str, names: Sequence[str] | None = None) -> Iterator[Entry]:
        """Yield `names` (by default, all) in the resolved `directory` and their descendants, relative to it."""
        root, hard_links = self._merged + directory, HardLinks()
        pending = sorted(_list_names(root) if names is None else names, reverse=True)
        while pending:
            path = pending.pop()
            if entry := _read_entry(f"{root}/{path}", path, hard_links):
                yield entry
                if entry.kind == "directory":
                    pending += [f"{path}/{name}" for name in sorted(_list_names(f"{root}/{path}"), reverse=True)]

    def iter_changes(self, directory: str, skipped_directory: str | None = None) -> Iterator[Entry]:
        """Yield the entries that turn the layers' resolved `directory` into the current one, relative to it.

        The contents of `skipped_directory` are left out. A deletion is a name that only the layers have, which
        covers whiteouts and opaque directories alike.
        """
        prefix, hard_links = directory.rstrip("/"), HardLinks()
        if current := _read_directory_entry(self._merged + directory):
            original = _read_directory_entry(self._lower + directory)
            if current.mode != (original.mode if original else ROOT_MODE):
                yield Entry(ROOT, "directory", current.mode)
        # Each directory is yielded only before its first changed descendant, unless it has changed itself.
        pending, unreported = self._list_changed_names(prefix, ""), list[Entry]()
        while pending:
            path = pending.pop()
            while unreported and not path.startswith(f"{unreported[-1].path}/"):
                unreported.pop()
            absolute_path = f"{prefix}/{path}"
            entry = _read_entry(self._upper + absolute_path, path, hard_links)
            original = _read_entry(self._lower + absolute_path, path)
            if entry and entry.kind == "directory" and absolute_path != skipped_directory:
                pending += self._list_changed_names(absolute_path, f"{path}/")
            if entry is None:  # a whiteout, a socket, or a name under an opaque directory
                entry = original and Entry(path, "deleted")
            elif absolute_path in self.mount_points or self._is_unchanged(entry, original, absolute_path):
                unreported += [entry] if entry.kind == "directory" else []
                continue
            if entry:
                yield from (*unreported, entry)
                unreported.clear()

    def _list_changed_names(self, directory: str, prefix: str) -> list[str]:
        names = _list_names(f"{self._upper}{directory}/")
        if original_names := _list_names(f"{self._lower}{directory}/"):
            names |= original_names - _list_names(f"{self._merged}{directory}/")
        return [prefix + name for name in sorted(names, reverse=True)]

    def _is_unchanged(self, entry: Entry, original: Entry | None, path: str) -> bool:
        """Return whether `entry` was only copied up, as by opening it for writing."""
        if original is None or _get_metadata(entry) != _get_metadata(original):
            return False
        if entry.kind != "file":
            return True
        if entry.mtime != original.mtime or os.lstat(self._upper + path).st_nlink > 1:
            return False
        return all(first == second for first, second in zip_longest(entry.read_chunks(), original.read_chunks()))

    def discard_changes(self) -> None:
        """Free the change's disk space. The container must run no further command."""
        for name in _list_names(f"{self._upper}/"):
            remove_path(f"{self._upper}/{name}")


class ImageTree(WritableTree):
    """A directory of a container."""

    def __init__(self, files: ImageFileSystem, path: str, owner: Owner, container: Container) -> None:
        self._files, self._owner, self._container = files, owner, container
        self.path = files.ensure_directory(path, owner)
        """Its resolved path when the container was created."""

    @property
    def root(self) -> Path:  # type: ignore[override]
        return self._files.get_location(self._files.ensure_directory(self.path, self._owner))

    def apply_entries(self, entries: Iterable[Entry]) -> None:
        self._files.write_entries(self.path, entries, self._owner)

    def iter_changes(self) -> Iterator[Entry]:
        self._container.pause_processes()
        return self._files.iter_changes(self.path)

    def reset(self) -> bool:
        self._container.kill_processes()
        self._files.discard_changes()
        return False


def _list_names(location: str) -> set[str]:
    """Return an empty set unless `location` is a directory that is reached without a symlink."""
    try:
        return set(os.listdir(location))
    except OSError as error:
        if error.errno not in _ABSENT_ERRORS:
            raise
        return set()


def _read_entry(location: str, path: str, hard_links: HardLinks | None = None) -> Entry | None:
    try:
        status = os.lstat(location)
    except OSError as error:
        if error.errno not in _ABSENT_ERRORS:
            raise
        return None
    if entry := create_entry(location, path, status, unlock=False):
        read_ownership(entry, location, status)
        if hard_links:
            hard_links.resolve(entry, status)
    return entry


def _read_directory_entry(location: str) -> Entry | None:
    entry = _read_entry(location, ROOT)
    return entry if entry and entry.kind == "directory" else None
