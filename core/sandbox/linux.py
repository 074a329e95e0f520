"""Linux system calls that Python, or a portable build of it, does not wrap.

The numbers from 424 up are the same on all architectures.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterable

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_BIND, MS_REC = 1, 2, 4, 8, 1 << 12, 1 << 14
MS_PRIVATE, MS_SLAVE = 1 << 18, 1 << 19
CLONE_NEWCGROUP, P_PIDFD = 1 << 25, 3
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSYMFOLLOW = 1, 2, 4, 1 << 21

_PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER = 4, 15, 22, 24, 36
_SECCOMP_MODE_FILTER, _BPF_INSTRUCTION_BYTES = 2, 8
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = 428, 429, 442
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_SYS_PIVOT_ROOT = {"x86_64": 155, "ppc64le": 203, "s390x": 217}.get(os.uname().machine, 41)
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_EMPTY_PATHS, _MNT_DETACH = 1, 0x44, 2
_SIOCSIFFLAGS, _IFF_UP, _MFD_CLOEXEC = 0x8914, 1, 1
_ARGUMENT_RANGE_FIELDS = slice(45, 47)
_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int, operation: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{operation}: {os.strerror(ctypes.get_errno())}")
    return result


def adopt_orphans() -> None:
    """Become a child subreaper, so that orphaned descendants are reparented to this process."""
    _check_result(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")


def set_dumpable(is_dumpable: bool) -> None:
    """A process that is not dumpable can be traced, or inspected through /proc, only from the namespace of its exec."""
    _check_result(_libc.prctl(_PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0), "prctl")


def set_process_title(title: str) -> None:
    """Overwrite this process's name and command line. `title` must be shorter than the command line."""
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b") ")[2].split()[_ARGUMENT_RANGE_FIELDS])
    ctypes.memmove(start, title.encode().ljust(end - start, b"\0"), end - start)
    _check_result(_libc.prctl(_PR_SET_NAME, title.encode(), 0, 0, 0), "prctl")


def limit_capabilities(allowed: Iterable[int]) -> None:
    """Reduce the bounding set to `allowed`, which limits the capabilities after every later exec."""
    for capability in set(range(64)).difference(allowed):
        if _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) != 0 and ctypes.get_errno() != errno.EINVAL:
            _check_result(-1, "prctl")


def install_seccomp_filter(program: bytes) -> None:
    """Install the BPF `program`. With CAP_SYS_ADMIN this needs no `no_new_privs`, so setuid programs still work."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _BPF_INSTRUCTION_BYTES, ctypes.addressof(instructions))
    _check_result(_libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0), "seccomp")


def create_memory_file(name: str) -> int:
    return _check_result(_libc.memfd_create(name.encode(), _MFD_CLOEXEC), "memfd_create")


def open_pidfd(pid: int) -> int:
    return _check_result(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0), "pidfd_open")


def signal_pidfd(pidfd: int, signal_number: int) -> None:
    _check_result(_libc.syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, None, 0), "pidfd_send_signal")


def enable_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    _check_result(_libc.mount(*arguments), f"mount {kind or source} on {target}")


def detach_mount(path: str) -> None:
    _check_result(_libc.umount2(os.fsencode(path), _MNT_DETACH), f"umount {path}")


def clone_mount(source: str | int, attributes: int = 0) -> int:
    """Return a descriptor of a detached, recursive bind mount of `source`, a path or a descriptor."""
    directory, path = (source, b"") if isinstance(source, int) else (_AT_FDCWD, os.fsencode(source))
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE | _AT_EMPTY_PATH
    descriptor = _check_result(_libc.syscall(_SYS_OPEN_TREE, directory, path, flags), f"open_tree {source}")
    try:
        _set_attributes(descriptor, b"", attributes, 0, MS_PRIVATE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def attach_mount(mount_fd: int, target_fd: int) -> None:
    _check_result(_libc.syscall(_SYS_MOVE_MOUNT, mount_fd, b"", target_fd, b"", _MOVE_MOUNT_EMPTY_PATHS), "move_mount")


def pivot_to_working_directory() -> None:
    """Make the working directory the root of this mount namespace, and detach the previous root."""
    _check_result(_libc.syscall(_SYS_PIVOT_ROOT, b".", b"."), "pivot_root")
    detach_mount(".")
    os.chdir("/")


def set_read_only(path: str, read_only: bool) -> None:
    """Change the mount at `path` recursively. Device nodes stay usable. Requires Linux 5.12."""
    _set_attributes(_AT_FDCWD, os.fsencode(path), *((MOUNT_ATTR_RDONLY, 0) if read_only else (0, MOUNT_ATTR_RDONLY)), 0)


def _set_attributes(directory: int, path: bytes, added: int, removed: int, propagation: int) -> None:
    attributes = struct.pack("4Q", added, removed, propagation, 0)
    arguments = directory, path, _AT_RECURSIVE | _AT_EMPTY_PATH, attributes, ctypes.c_size_t(len(attributes))
    _check_result(_libc.syscall(_SYS_MOUNT_SETATTR, *arguments), "mount_setattr")
