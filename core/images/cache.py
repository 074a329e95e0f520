"""A machine's unpacked layers and downloaded archives, which outlast a run and are shared by all of a user's workers.

NAME/          a complete entry. Its mtime is its last use, and each user holds a shared lock on it.
NAME/content   the layer's directory, or the archive
NAME/size      its bytes on disk
NAME/intact    never read, and older than the content, so a cleaner of /var/tmp deletes it before any other file
NAME.partial/  an entry being created or removed
NAME.lock      held to change NAME or NAME.partial
"""

import ctypes
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from evalfleet.filesystem.scratch import ensure_private_directory, get_scratch_root, hold_file_lock, wait_for_lock
from evalfleet.images.user_namespace import get_id_map, remove_mapped_path
from evalfleet.settings import Settings

_TRY_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB


def open_image_cache(settings: Settings) -> ImageCache:
    id_map = get_id_map().translate_to_parent()  # the owners of the files depend on it
    root = ensure_private_directory(get_scratch_root(settings.scratch)) / f"l-{id_map.uid:x}-{id_map.gid:x}"
    return ImageCache(root, settings.max_cache)


class ImageCache:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root, self._max_bytes = root, max_bytes

    def acquire_existing(self, name: str, stack: ExitStack) -> Path | None:
        """Return the content of the entry `name`, protected from eviction until `stack` closes, or None."""
        directory = f"{self.root}/{name}"
        try:
            descriptor = os.open(directory, os.O_RDONLY)
        except FileNotFoundError:
            return None
        with ExitStack() as attempt, suppress(FileNotFoundError):
            attempt.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            # The paths differ if the entry was evicted before the lock was granted.
            if os.path.samestat(os.stat("intact", dir_fd=descriptor), os.stat(f"{directory}/intact")):
                os.utime(descriptor)
                stack.enter_context(attempt.pop_all())
                return Path(directory, "content")
        return None

    def acquire_entry(
        self, name: str, stack: ExitStack, create: Callable[[Path], int], check_stop: Callable[[], None]
    ) -> Path:
        """`acquire_existing`, but one process calls `create` with the path of missing content and gets its size."""
        if content := self.acquire_existing(name, stack):
            return content
        with self.open_staging_directory(name, check_stop) as staging:
            if content := self.acquire_existing(name, stack):
                return content
            with suppress(FileNotFoundError):
                (self.root / name).rename(staging / "damaged")
            (entry := staging / "entry").mkdir()
            (entry / "intact").touch()
            (entry / "size").write_text(str(create(entry / "content")))
            _sync_file_system(entry)  # or a power failure could leave a complete entry with empty files
            stack.enter_context(hold_file_lock(entry, fcntl.LOCK_SH))
            os.utime(entry)
            entry.rename(self.root / name)
        self.evict_entries()
        return self.root / name / "content"

    @contextmanager
    def open_staging_directory(self, name: str, check_stop: Callable[[], None]) -> Iterator[Path]:
        """Hold the lock of `name`, and yield an empty directory that is removed on exit or after a crash."""
        staging = self.root / f"{name}.partial"
        with self.hold_lock(name, check_stop):
            remove_mapped_path(staging)
            staging.mkdir()
            try:
                yield staging
            finally:
                remove_mapped_path(staging)

    @contextmanager
    def hold_lock(self, name: str, check_stop: Callable[[], None]) -> Iterator[None]:
        for directory in (self.root.parent, self.root):
            directory.mkdir(mode=0o700, exist_ok=True)
        (lock := self.root / f"{name}.lock").touch()
        with wait_for_lock(lock, check_stop):
            yield

    def evict_entries(self) -> None:
        """Remove what killed processes left, then the least recently used entries that exceed the bound."""
        entries = []
        for path in list(self.root.iterdir()):
            with suppress(BlockingIOError, FileNotFoundError):
                if path.suffix == ".partial":
                    with hold_file_lock(path.with_suffix(".lock"), _TRY_EXCLUSIVE, create=True):
                        remove_mapped_path(path)
                elif not path.suffix:
                    entries.append((path.stat().st_mtime, path, int((path / "size").read_text())))
        total_bytes = sum(size for _, _, size in entries)
        for _, path, size in sorted(entries):
            if total_bytes <= self._max_bytes:
                break
            with suppress(BlockingIOError), hold_file_lock(path.with_suffix(".lock"), _TRY_EXCLUSIVE, create=True):
                remove_mapped_path(staging := path.with_suffix(".partial"))
                with suppress(FileNotFoundError), hold_file_lock(path, _TRY_EXCLUSIVE):
                    path.rename(staging)
                remove_mapped_path(staging)
                total_bytes -= size


def _sync_file_system(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    finally:
        os.close(descriptor)
