"""Directory trees as streams of entries: walking, extracting and removing them without following symlinks."""

import errno
import os
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Literal

from evalfleet.errors import LimitError, StoreError

EntryKind = Literal["file", "directory", "link", "fifo", "deleted"]
READ_PERMISSIONS: dict[EntryKind, int] = {"file": 0o400, "directory": 0o500}
ROOT = "."
"""The path of the entry that holds the mode of a tree's own directory."""
ROOT_MODE = 0o755
type Extents = list[tuple[int, int]]
type Owner = tuple[int, int]
# An explicit buffer size saves `open` a system call.
_BUFFER_BYTES = 8192
_CHUNK_BYTES = 1 << 20
# time_t is 64 bits wide, and a float near its maximum rounds past it.
_MAX_MTIME = 1 << 62
# Leaves room under the kernel's limit of 4096 for the path of the target directory.
_MAX_PATH_BYTES = 3072
_KINDS: dict[int, EntryKind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
}


def _raise_no_content() -> IO[bytes]:
    raise ValueError("only a file has content")


@dataclass(slots=True)
class Entry:
    """A file system entry. In any stream of entries, a directory precedes its contents."""

    path: str
    kind: EntryKind
    mode: int = 0o644
    mtime: float | None = None
    size: int = 0
    target: str = ""
    open: Callable[[], IO[bytes]] = _raise_no_content

    hard_link: str = ""
    """The path of an earlier file entry that has the same inode."""
    extents: Extents | None = None
    """The offset and length of each data region, if the file is sparse."""
    owner: Owner | None = None
    """The uid and gid. Only the files of an image have an owner and `xattrs`."""
    xattrs: dict[str, bytes] | None = None

    @property
    def data_size(self) -> int:
        """The bytes that this entry adds to its tree: none for a hard link or a hole."""
        return 0 if self.hard_link else sum(length for _, length in self.get_extents())

    def get_extents(self) -> Extents:
        return [(0, self.size)] if self.extents is None else self.extents

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield each chunk of the content with its offset, skipping holes."""
        with self.open() as file:
            if self.extents is None:
                offset = 0
                while chunk := file.read(min(_CHUNK_BYTES, self.size + _BUFFER_BYTES)):
                    yield offset, chunk
                    offset += len(chunk)
            for start, length in self.extents or ():
                file.seek(start)
                for offset in range(start, start + length, _CHUNK_BYTES):
                    yield offset, file.read(min(_CHUNK_BYTES, start + length - offset))


def read_entry(location: str, path: str, unlock: bool = False) -> Entry | None:
    """Return the entry `path` for the file at `location`, or None for a socket or a device."""
    return create_entry(location, path, os.lstat(location), unlock)


def create_entry(location: str, path: str, status: os.stat_result, unlock: bool) -> Entry | None:
    if len(path) > _MAX_PATH_BYTES // 4 and len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise LimitError(f"the path {path[:60]!r}... is too long to store ({_MAX_PATH_BYTES} bytes at most)")
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return None
    entry = Entry(path, kind, stat.S_IMODE(status.st_mode), status.st_mtime)
    required_bits = READ_PERMISSIONS.get(kind, 0)
    if unlock and entry.mode & required_bits != required_bits:
        os.chmod(location, entry.mode | required_bits)
    if kind == "link":
        entry.target = os.readlink(location)
    elif kind == "file":
        entry.size, entry.open = status.st_size, partial(_open_file, location)
        if status.st_size - status.st_blocks * 512 > _CHUNK_BYTES:
            entry.extents = _find_extents(entry)
    return entry


def _open_file(location: str) -> IO[bytes]:
    """A live process may have replaced the file with a symlink or a FIFO since it was listed."""
    return open(os.open(location, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", _BUFFER_BYTES)


def _find_extents(entry: Entry) -> Extents:
    extents, end = [], 0
    with entry.open() as file:
        try:
            while end < entry.size:
                start = os.lseek(file.fileno(), end, os.SEEK_DATA)
                end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                extents.append((start, end - start))
        except OSError as error:
            if error.errno != errno.ENXIO:  # the rest of the file is a hole
                raise
    return extents


class HardLinks:
    """Links each file entry to the first one that had the same inode."""

    def __init__(self) -> None:
        self._by_inode: dict[tuple[int, int], tuple[str, int]] = {}

    def resolve(self, entry: Entry, status: os.stat_result) -> None:
        if entry.kind == "file" and status.st_nlink > 1:
            # Unlocking the first path may have changed the mode that the later ones show.
            first, entry.mode = self._by_inode.setdefault((status.st_dev, status.st_ino), (entry.path, entry.mode))
            entry.hard_link = "" if first == entry.path else first


def walk_tree(root: Path, skip: Callable[[Entry], bool] | None = None, *, unlock: bool = False) -> Iterator[Entry]:
    """Yield everything under `root`, in the order of `get_sort_key`.

    `unlock` gives the owner read access where it is missing; the entry records the original mode.
    """
    if unlock:
        add_mode(root, 0o700)
    pending, hard_links = sorted(os.listdir(root), reverse=True), HardLinks()
    while pending:
        path = pending.pop()
        location = f"{root}/{path}"
        status = os.lstat(location)
        entry = create_entry(location, path, status, unlock)
        if entry is None or (skip and skip(entry)):
            continue
        hard_links.resolve(entry, status)
        yield entry
        if entry.kind == "directory":
            pending += [f"{path}/{name}" for name in sorted(os.listdir(location), reverse=True)]


def get_sort_key(path: str) -> list[str]:
    return path.split("/")


def add_mode(path: Path, bits: int) -> int:
    """Set the permission `bits` on `path`. Return its previous mode."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & bits != bits:
        os.chmod(path, mode | bits)
    return mode


def list_ancestors(path: str) -> list[str]:
    """Return the ancestors of `path`, outermost first."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]


def prepend_ancestors(entry: Entry) -> list[Entry]:
    return [*(Entry(path, "directory", 0o755) for path in list_ancestors(entry.path)), entry]


def extract_entries(entries: Iterable[Entry], root: Path, *, default_owner: Owner | None = None) -> None:
    """Extract `entries` over `root`. Directories merge; everything else replaces.

    Owners and extended attributes are set only with `default_owner`, which owns each new path that has no owner.
    """
    directories: dict[str, Entry] = {}
    files: set[str] = set()
    root_mode = add_mode(root, 0o700)
    for entry in entries:
        if entry.path == ROOT and entry.kind == "directory":
            root_mode = entry.mode
            continue
        parent, slash, name = entry.path.rpartition("/")
        # Only a directory that this call created or checked is entered, so no link can lead outside.
        replaces_parent = entry.path in directories and entry.kind != "directory"
        if name in ("", ".", "..") or (slash and parent not in directories) or replaces_parent:
            raise StoreError(f"a snapshot contains the unsafe path {entry.path!r}")
        location = f"{root}/{entry.path}"
        try:
            existing_mode = os.lstat(location).st_mode
        except FileNotFoundError:
            existing_mode = 0
        if default_owner is None and entry.owner:
            entry = replace(entry, owner=None, xattrs=None)
        elif default_owner and not entry.owner:
            is_merged = entry.kind == "directory" and stat.S_ISDIR(existing_mode)
            entry = replace(entry, owner=directories.get(entry.path, entry).owner if is_merged else default_owner)
        if entry.kind == "directory":
            directories[entry.path] = entry
            if stat.S_ISDIR(existing_mode):
                os.chmod(location, 0o700)
                continue
        if existing_mode:
            remove_path(location)
            files.discard(entry.path)
        if entry.hard_link in files:
            os.link(f"{root}/{entry.hard_link}", location)
        else:
            _extract_entry(entry, location)
        if entry.kind == "file":
            files.add(entry.path)
    for entry in reversed(directories.values()):
        _set_metadata(entry, f"{root}/{entry.path}")
    os.chmod(root, root_mode)


def _extract_entry(entry: Entry, location: str) -> None:
    match entry.kind:
        case "directory":
            os.mkdir(location, 0o700)
        case "file":
            with open(location, "xb", _BUFFER_BYTES) as file:
                for offset, chunk in entry.read_chunks():
                    if entry.extents:
                        file.seek(offset)
                    file.write(chunk)
                file.flush()
                if entry.extents is not None:
                    file.truncate(entry.size)
                _set_metadata(entry, file.fileno())
        case "link":
            os.symlink(entry.target, location)
            if entry.owner:
                os.lchown(location, *entry.owner)
        case "fifo":
            os.mkfifo(location)
            _set_metadata(entry, location)


def _set_metadata(entry: Entry, location: str | int) -> None:
    if entry.owner:  # first, since it clears the setuid bit and file capabilities
        os.chown(location, *entry.owner)
    os.chmod(location, entry.mode)
    for name, value in (entry.xattrs or {}).items():
        os.setxattr(location, name, value)
    if entry.mtime is not None:
        mtime = max(-_MAX_MTIME, min(entry.mtime, _MAX_MTIME))
        os.utime(location, (mtime, mtime))


def remove_path(path: str | Path) -> None:
    """Remove a file, symlink or directory tree, regardless of its permissions and depth."""
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            _remove_directory(str(path))
        else:
            os.unlink(path)
    except OSError, RecursionError:
        if os.path.lexists(path):
            argv = ["sh", "-c", 'chmod -R u+rwx "$1" 2>&-; rm -rf "$1"', "sh", str(path)]
            if (result := subprocess.run(argv, capture_output=True, text=True, errors="replace")).returncode:
                raise OSError(f"cannot remove {path}: {result.stderr[:500].strip()}") from None


def _remove_directory(directory: str) -> None:
    with suppress(OSError):  # most are empty
        os.rmdir(directory)
        return
    os.chmod(directory, 0o700)
    for child in list(os.scandir(directory)):
        if child.is_dir(follow_symlinks=False):
            _remove_directory(child.path)
        else:
            os.unlink(child.path)
    os.rmdir(directory)


def measure_disk_usage(root: str | Path) -> int:
    """Return the bytes allocated under `root`, which may be changing concurrently."""
    total, pending = 0, [str(root)]
    while pending:
        try:
            for child in list(os.scandir(pending.pop())):
                status = child.stat(follow_symlinks=False)
                if is_directory := stat.S_ISDIR(status.st_mode):
                    pending.append(child.path)
                total += max(status.st_blocks * 512 // (1 if is_directory else status.st_nlink or 1), 1024)
        except OSError:
            continue
    return total
