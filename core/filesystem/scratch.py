"""Scratch directories that are removed at exit, or by the next process if this one is killed."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from evalfleet.errors import HarnessError, UsageError
from evalfleet.filesystem.trees import remove_path

# A margin, because a write that fails for lack of space can leave a few blocks free.
_MIN_FREE_BYTES, _MIN_FREE_INODES = 16 << 20, 64


def get_scratch_root(configured: Path | None) -> Path:
    """Return `configured`, or the default directory for large files: /var/tmp, since /tmp is often in memory."""
    if configured:
        return configured.expanduser().resolve()
    use_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if use_var_tmp else tempfile.gettempdir()).resolve()


@cache
def get_worker_uid() -> int:
    """Return the uid that this process had when first asked, which precedes entering a user namespace."""
    return os.getuid()


def ensure_private_directory(parent: Path) -> Path:
    # A sandbox's mount table shows this path, so its name must not reveal an evaluation.
    directory = parent / f"sbx-{get_worker_uid()}"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise UsageError(f"{directory} is not private to this user; remove it, or set EVALFLEET_SCRATCH")
    return directory


@contextmanager
def hold_file_lock(path: Path | str, mode: int = fcntl.LOCK_EX, *, create: bool = False) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o600)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def wait_for_lock(path: Path, check_stop: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive lock on `path`. `check_stop` interrupts the wait by raising."""
    with ExitStack() as stack:
        delay = 0.002
        while True:
            with suppress(BlockingIOError):
                stack.enter_context(hold_file_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                break
            check_stop()
            time.sleep(delay := min(delay * 1.5, 0.05))
        yield


@contextmanager
def open_session_directory(parent: Path, remove: Callable[[Path], None] = remove_path) -> Iterator[Path]:
    """Yield a new directory, which is locked while this process or a forked child is alive."""
    sessions_root = ensure_private_directory(parent)
    with hold_file_lock(sessions_root):
        _remove_abandoned_sessions(sessions_root, remove)
        directory = Path(tempfile.mkdtemp(prefix="s-", dir=sessions_root))
        descriptor = os.open(directory, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    try:
        yield directory
    finally:
        remove(directory)
        os.close(descriptor)
        with suppress(FileNotFoundError), hold_file_lock(sessions_root):
            _remove_abandoned_sessions(sessions_root, remove)


def _remove_abandoned_sessions(sessions_root: Path, remove: Callable[[Path], None]) -> None:
    for directory in sessions_root.glob("s-*"):
        # If an exiting process still writes to it, removal fails and the next session retries.
        with suppress(OSError, HarnessError), hold_file_lock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
            remove(directory)


def describe_full_disk(path: Path) -> str | None:
    """Return a message if the file system of `path` has almost no free blocks or inodes."""
    status = os.statvfs(path)
    free_bytes, total_bytes = status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize
    if free_bytes < min(_MIN_FREE_BYTES, total_bytes // 50):
        return f"the scratch disk at {path} is full ({free_bytes:,} bytes free); free space or set EVALFLEET_SCRATCH"
    if status.f_favail < min(_MIN_FREE_INODES, status.f_files // 50):
        return f"the scratch disk at {path} is full (no free inodes); remove files or set EVALFLEET_SCRATCH"
    return None
