"""Unpacked suites, includes and bases, shared by a worker's slots and bounded in size."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from evalfleet.filesystem.scratch import hold_file_lock, open_session_directory, wait_for_lock
from evalfleet.filesystem.trees import measure_disk_usage, remove_path


@contextmanager
def open_subdirectory(parent: Path) -> Iterator[Path]:
    """Yield a new empty directory in `parent`, and remove it on exit."""
    (directory := parent / secrets.token_hex(6)).mkdir()
    try:
        yield directory
    finally:
        remove_path(directory)


class Cache:
    """Each directory has a `.use` file: its content is the size, its mtime the last use, and its lock a user."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root, self._max_bytes = root, max_bytes
        self._session_directories: dict[int, Path] = {}
        self._process_cleanup = ExitStack()
        root.mkdir()

    @contextmanager
    def open_directory(
        self, name: str, populate: Callable[[Path], object], check_stop: Callable[[], None]
    ) -> Iterator[Path]:
        """Yield the directory `name`, protected from eviction. If it is absent, one process calls `populate`."""
        directory, use_file = self.root / name, f"{self.root}/{name}.use"
        with hold_file_lock(use_file, fcntl.LOCK_SH, create=True):
            os.utime(use_file)
            if not directory.exists():
                with self.hold_lock(name, check_stop):
                    if not directory.exists():
                        with self.open_temporary_directory() as staging:
                            (staging / name).mkdir()
                            populate(staging / name)
                            (staging / name).rename(directory)
                        self._record_size(Path(use_file), measure_disk_usage(directory))
            yield directory

    @contextmanager
    def hold_lock(self, name: str, check_stop: Callable[[], None]) -> Iterator[None]:
        """Hold the lock `name`, which excludes the machine's other slots."""
        lock = self.root / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.lock"
        lock.touch()
        with wait_for_lock(lock, check_stop):
            yield

    def open_temporary_directory(self) -> AbstractContextManager[Path]:
        """Open a temporary directory on the cache's disk. If this process is killed, the next one removes it."""
        if (pid := os.getpid()) not in self._session_directories:
            self._session_directories[pid] = self._process_cleanup.enter_context(open_session_directory(self.root))
        return open_subdirectory(self._session_directories[pid])

    def _record_size(self, use_file: Path, size: int) -> None:
        """Add `size` to the total. If it exceeds `max_bytes`, evict the least recently used directories."""
        use_file.write_text(str(size))
        total_file = self.root / "total"
        with hold_file_lock(self.root):
            total = size + (int(total_file.read_text()) if total_file.exists() else 0)
            candidates = self.root.glob("*.use") if total > self._max_bytes else []
            for candidate in sorted(candidates, key=os.path.getmtime):
                if total <= self._max_bytes * 0.8:
                    break
                with suppress(BlockingIOError), hold_file_lock(candidate, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    total -= int(candidate.read_text() or 0)
                    candidate.write_text("")
                    remove_path(candidate.with_suffix(""))
            total_file.write_text(str(total))
