"""A container's mounts, as its PID 1 creates them."""

import os
import stat
from contextlib import ExitStack, suppress

from evalfleet.sandbox import linux

_RESTRICTED = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
_DEVICES = "null zero full random urandom tty".split()
_DEVICE_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd"} | {
    name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))
}
_MASKED_PATHS = (
    "proc/acpi proc/asound proc/interrupts proc/kcore proc/keys proc/latency_stats proc/sched_debug proc/scsi "
    "proc/timer_list sys/firmware sys/devices/virtual/dmi sys/devices/virtual/powercap"
).split()
_READ_ONLY_PATHS = "proc/bus proc/fs proc/irq proc/sys proc/sysrq-trigger".split()
# The agent's capabilities do not apply to the network namespace, which its parent user namespace owns.
_NETWORK_SETTINGS = {"ip_unprivileged_port_start": "0", "ping_group_range": "0 65535"}


def _open_location(stack: ExitStack, path: str, directory_fd: int | None = None) -> int:
    """Return an O_PATH descriptor of `path`, which `stack` closes. A final symlink is not followed."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory_fd)
    stack.callback(os.close, descriptor)
    return descriptor


class RootFileSystem:
    def __init__(self, root_fd: int) -> None:
        """Make the detached mount `root_fd` the root of this mount namespace."""
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        with ExitStack() as stack:
            linux.attach_mount(root_fd, _open_location(stack, "/"))
            os.fchdir(root_fd)
            # A second mount of the root, which /proc covers. See `pin_path`.
            self._covered_root = linux.clone_mount(".")
            linux.attach_mount(self._covered_root, _open_location(stack, "proc"))
        _mount_kernel_directories()
        _mount_devices()
        linux.pivot_to_working_directory()
        self._pinned_paths: set[str] = set()

    def pin_path(self, path: str, is_directory: bool) -> list[str]:
        """Create `path`, and prevent this mount namespace from renaming or removing it or an ancestor.

        The kernel protects a mount point only in the namespace of the mount, so an agent could otherwise move a
        verifier's mount aside and put its own files there. Return the paths that were created.
        """
        created, parent_fd, prefix = [], self._covered_root, ""
        names = path.strip("/").split("/")
        with ExitStack() as stack:
            for depth, name in enumerate(names, 1):
                prefix += f"/{name}"
                if _ensure_entry(name, parent_fd, is_directory or depth < len(names)):
                    created.append(prefix)
                descriptor = _open_location(stack, name, parent_fd)
                if prefix not in self._pinned_paths:
                    stack.callback(os.close, bind_fd := linux.clone_mount(descriptor))
                    linux.attach_mount(bind_fd, descriptor)
                    status = os.fstat(descriptor)
                    if stat.S_ISLNK(status.st_mode) or not os.path.samestat(status, os.lstat(name, dir_fd=parent_fd)):
                        raise OSError(f"{prefix} was replaced while it was being mounted")
                    self._pinned_paths.add(prefix)
                    descriptor = bind_fd
                parent_fd = descriptor
        return created


def attach_at_path(mount_fd: int, path: str, is_directory: bool) -> list[str]:
    """Attach a detached mount at `path`, which is created if necessary. Return the paths that were created."""
    created, prefix, names = [], "", path.strip("/").split("/")
    with ExitStack() as stack:
        parent_fd = _open_location(stack, "/")
        for depth, name in enumerate(names, 1):
            prefix += f"/{name}"
            if _ensure_entry(name, parent_fd, is_directory or depth < len(names)):
                created.append(prefix)
            parent_fd = _open_location(stack, name, parent_fd)
        linux.attach_mount(mount_fd, parent_fd)
    return created


def _ensure_entry(name: str, parent_fd: int, is_directory: bool) -> bool:
    """Make `name` a directory or a file, moving aside anything else. Return whether it was created."""
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=parent_fd).st_mode
        if stat.S_ISDIR(mode) if is_directory else stat.S_ISREG(mode):
            return False
        os.rename(name, f".{name}.{os.urandom(4).hex()}", src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
    if is_directory:
        os.mkdir(name, 0o755, dir_fd=parent_fd)
    else:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent_fd))
    return True


def _mount_kernel_directories() -> None:
    linux.mount("proc", "proc", "proc", _RESTRICTED)
    for name, value in _NETWORK_SETTINGS.items():
        with open(f"proc/sys/net/ipv4/{name}", "w") as file:
            file.write(value)
    with suppress(PermissionError):  # the worker's own /sys is partly masked
        linux.mount("sysfs", "sys", "sysfs", _RESTRICTED | linux.MS_RDONLY)
    for path in filter(os.path.exists, _MASKED_PATHS):
        if os.path.isdir(path):
            linux.mount("tmpfs", path, "tmpfs", linux.MS_RDONLY)
        else:
            linux.mount("/dev/null", path, flags=linux.MS_BIND)
    for path in filter(os.path.exists, _READ_ONLY_PATHS):
        linux.mount(path, path, flags=linux.MS_BIND | linux.MS_REC)
        linux.set_read_only(path, True)


def _mount_devices() -> None:
    linux.mount("tmpfs", "dev", "tmpfs", linux.MS_NOSUID, "mode=755,size=1m,nr_inodes=1024")
    for name in filter(lambda name: os.path.exists(f"/dev/{name}"), _DEVICES):
        os.mknod(f"dev/{name}")
        linux.mount(f"/dev/{name}", f"dev/{name}", flags=linux.MS_BIND)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"dev/{name}")
    os.mkdir("dev/pts")
    os.mkdir("dev/shm")
    options = "newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"
    linux.mount("devpts", "dev/pts", "devpts", linux.MS_NOSUID | linux.MS_NOEXEC, options)
    linux.mount("shm", "dev/shm", "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=1777")
