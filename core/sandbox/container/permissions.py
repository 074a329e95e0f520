"""Giving an image's users access to the worker's files, none of which they own."""

import os
import shutil
import stat
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from evalfleet.filesystem.trees import Owner


def _iter_statuses(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    pending = [str(root)]
    while pending:
        status = os.lstat(path := pending.pop())
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            pending += [f"{path}/{name}" for name in os.listdir(path)]


def _is_readable(mode: int) -> bool:
    """Return whether others have the owner's permissions to read and to execute."""
    return not (mode >> 6) & ~mode & 0o5


def share_permissions(root: Path) -> None:
    """Let every user read and execute what the owner can under `root`, and write to its FIFOs."""
    for path, status in _iter_statuses(root):
        shared = (status.st_mode >> 6) & (0o7 if stat.S_ISFIFO(status.st_mode) else 0o5)
        if not stat.S_ISLNK(status.st_mode) and shared & ~status.st_mode:
            os.chmod(path, stat.S_IMODE(status.st_mode) | shared * 0o11)


def transfer_ownership(root: Path, owner: Owner) -> None:
    """Give the tree `root` to `owner`, and let every user write to `root` itself."""
    share_permissions(root)
    for path, _ in _iter_statuses(root):
        os.lchown(path, *owner)
    os.chmod(root, stat.S_IMODE(root.stat().st_mode) | 0o666)


@lru_cache(maxsize=256)
def is_tree_readable(root: Path, revision: int) -> bool:
    """`revision` changes when the tree is replaced."""
    return all(_is_readable(status.st_mode) for _, status in _iter_statuses(root))


def is_root_readable(root: Path) -> bool:
    return _is_readable(root.stat().st_mode)


def create_readable_copy(source: Path, directory: Path) -> None:
    target = directory / source.name
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target)
    share_permissions(target)
