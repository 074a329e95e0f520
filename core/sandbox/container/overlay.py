"""Detached mounts of overlays and host paths, which the worker creates and passes to a container.

A detached mount is in no mount table and disappears with its last descriptor, so a killed worker leaves none.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.sandbox import linux

# The worker reads and writes a container's files through mounts that never follow a symlink. Following one would
# resolve it against the worker's own root, and a live process can replace any path between two system calls.
WORKER_ACCESS = linux.MOUNT_ATTR_NOSYMFOLLOW | linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV
_MAX_OPTION_BYTES = 4095


def _enter_private_namespace() -> None:
    os.unshare(os.CLONE_FS | os.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)


@cache
def _get_executor(owner_pid: int) -> ThreadPoolExecutor:
    """Return the thread of the process `owner_pid` that has its own mount namespace."""
    executor = ThreadPoolExecutor(max_workers=1)
    try:
        executor.submit(_enter_private_namespace).result()
    except OSError as error:
        executor.shutdown()
        raise HarnessError(
            f"cannot create a mount namespace ({error.strerror}); run `evalfleet doctor` for the fix"
        ) from None
    return executor


def _run_in_mount_thread[Result](function: Callable[[], Result]) -> Result:
    return _get_executor(os.getpid()).submit(function).result()


def clone_host_path(path: Path, attributes: int) -> int:
    return _run_in_mount_thread(lambda: linux.clone_mount(str(path), attributes))


def create_overlay(layers: Sequence[Path], upper: Path | None, attributes: Sequence[int]) -> list[int]:
    """Return a mount of `layers`, lowest first, for each of `attributes`. Without `upper`, it is read-only."""

    def mount_overlay() -> list[int]:
        with ExitStack() as stack:

            def get_short_path(directory: Path) -> str:
                """Mount options are limited to a page, and cannot hold every character of a path."""
                stack.callback(os.close, descriptor := os.open(directory, os.O_PATH))
                return f"/proc/self/fd/{descriptor}"

            options = f"userxattr,lowerdir={':'.join(map(get_short_path, reversed(layers)))}"
            if upper:
                (work := upper.with_suffix(".work")).mkdir()
                # Without `volatile`, unmounting syncs the worker's whole disk.
                options += f",volatile,index=off,upperdir={get_short_path(upper)},workdir={get_short_path(work)}"
            if len(options) > _MAX_OPTION_BYTES:
                raise HarnessError(f"the image has {len(layers)} layers, which is more than an overlay can mount")
            target = str(upper or layers[-1].parent)
            try:
                linux.mount("overlay", target, "overlay", linux.MS_NODEV, options)
            except OSError as error:
                raise HarnessError(
                    f"cannot mount an image ({os.strerror(error.errno or 0)}); this needs Linux 5.14 or later, and "
                    "EVALFLEET_SCRATCH on ext4, XFS or Btrfs (in a container, on a volume)"
                ) from None
            stack.callback(linux.detach_mount, target)
            return [linux.clone_mount(target, flags) for flags in attributes]

    return _run_in_mount_thread(mount_overlay)
