"""The system-call filter of image sandboxes, compiled by the system's libseccomp."""

import ctypes
import errno
import os
import socket
import struct
from functools import cache

from evalfleet.errors import HarnessError
from evalfleet.sandbox import linux

# Kernel interfaces that are not namespaced, or that an unprivileged user has often exploited.
_DENIED_CALLS = (
    "acct add_key bpf clock_settime clock_settime64 delete_module fanotify_init finit_module fsconfig fsmount fsopen "
    "fspick init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl kcmp kexec_file_load kexec_load "
    "keyctl lookup_dcookie migrate_pages mount mount_setattr move_mount move_pages nfsservctl open_by_handle_at "
    "open_tree open_tree_attr perf_event_open pivot_root quotactl quotactl_fd reboot request_key setns settimeofday "
    "swapoff swapon sysfs syslog umount umount2 uselib userfaultfd ustat vhangup vm86 vm86old"
).split()
# vsock, for one, reaches the hypervisor from any network namespace.
_ALLOWED_FAMILIES = socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16  # AF_NETLINK
_COMPATIBLE_ARCHITECTURES = {"x86_64": (b"x86", b"x32"), "aarch64": (b"arm",)}
_ACTION_ALLOW, _ACTION_ERRNO = 0x7FFF_0000, 0x0005_0000
_COMPARE_EQUAL, _COMPARE_GREATER, _COMPARE_MASKED = 4, 6, 7
_UNKNOWN_CALL = -1


@cache
def compile_filter() -> bytes:
    """Return the filter as a BPF program. Raise `HarnessError` if libseccomp is not installed."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise HarnessError("images need libseccomp; install libseccomp2 (libseccomp on Fedora)") from None
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(_ACTION_ALLOW)))

    def check_result(result: int, subject: str) -> None:
        if result < 0:
            raise HarnessError(f"libseccomp rejected {subject}: {os.strerror(-result)}")

    def deny_call(name: str, error_number: int, *comparison: int) -> None:
        """`comparison` is an operator and its two operands, for the call's first argument."""
        if (number := library.seccomp_syscall_resolve_name(name.encode())) != _UNKNOWN_CALL:
            condition = struct.pack("IIQQ", 0, *comparison) if comparison else None
            action = _ACTION_ERRNO | error_number
            check_result(library.seccomp_rule_add_array(context, action, number, bool(comparison), condition), name)

    try:
        for name in _COMPATIBLE_ARCHITECTURES.get(os.uname().machine, ()):
            check_result(library.seccomp_arch_add(context, library.seccomp_arch_resolve_name(name)), name.decode())
        for call in _DENIED_CALLS:
            deny_call(call, errno.EPERM)
        # Creating any other namespace needs a capability that only a new user namespace would give.
        for call in ("clone", "unshare"):
            deny_call(call, errno.EPERM, _COMPARE_MASKED, os.CLONE_NEWUSER, os.CLONE_NEWUSER)
        deny_call("clone3", errno.ENOSYS)  # a filter cannot read its flags; the C library falls back to clone
        for family in set(range(max(_ALLOWED_FAMILIES))).difference(_ALLOWED_FAMILIES):
            deny_call("socket", errno.EAFNOSUPPORT, _COMPARE_EQUAL, family, 0)
        deny_call("socket", errno.EAFNOSUPPORT, _COMPARE_GREATER, max(_ALLOWED_FAMILIES), 0)
        with open(linux.create_memory_file("filter"), "rb") as file:
            check_result(library.seccomp_export_bpf(context, file.fileno()), "the filter")
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)
