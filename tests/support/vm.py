"""A simulated VM: real systemd as PID 1 of a Debian root, with no network and no privileges on the host."""

import os
import secrets
import stat
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from scripts.fresh_debian import build_root_command
from tests.support.cli import write_files
from tests.support.servers import wait_until

_BASE_UID = 1_000_000
# Only these units and the installed ones exist, so that none configures hardware or the kernel.
_BOOT_SCRIPT = """
mount -t cgroup2 cgroup2 /sys/fs/cgroup
export container=test SYSTEMD_UNIT_PATH=/etc/systemd/system SYSTEMD_LOG_TARGET=null
exec /usr/lib/systemd/systemd --unit=sysinit.target
"""


class Vm:
    def __init__(self, root, init):
        self.root, self._init = root, init

    def __call__(self, script, check=True):
        argv = ["nsenter", "--all", f"--target={self._init.pid}", "sh", "-ec", script]
        result = subprocess.run(argv, env={"PATH": "/usr/sbin:/usr/bin"}, capture_output=True, text=True, timeout=120)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout.strip()


@contextmanager
def boot_vm(root):
    write_files(root, {"etc/systemd/system/sysinit.target": "[Unit]\n"})
    for path in [root, *root.rglob("*")]:
        status = path.lstat()
        os.lchown(path, status.st_uid % _BASE_UID + _BASE_UID, status.st_gid % _BASE_UID + _BASE_UID)
        if stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_ISUID:  # which chown has cleared
            path.chmod(status.st_mode)
    with ExitStack() as stack:
        group, namespace_pid = stack.enter_context(_create_cgroup()), stack.enter_context(_create_user_namespace())
        prefix = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group]
        prefix += ["nsenter", "--user", f"--target={namespace_pid}"]
        argv = [*prefix, *build_root_command(root, "sh", "-ec", _BOOT_SCRIPT, extra_namespaces=("net", "cgroup"))]
        launcher = stack.enter_context(subprocess.Popen(argv))
        (init,) = wait_until(psutil.Process(launcher.pid).children)
        stack.callback(init.kill)
        wait_until(lambda: init.name() == "systemd")
        vm = Vm(root, init)
        wait_until(lambda: vm("systemctl is-active sysinit.target", check=False) == "active")
        yield vm


@contextmanager
def _create_user_namespace():
    argv = ["unshare", "--user", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {_BASE_UID} {_BASE_UID}")
        yield holder.pid


@contextmanager
def _create_cgroup():
    mount_point = next(mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2")
    group = Path(mount_point, f"evalfleet-test-{secrets.token_hex(4)}")
    group.mkdir()
    try:
        for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            os.chown(group / name, _BASE_UID, _BASE_UID)
        yield group
    finally:
        for directory, _, _ in os.walk(group, topdown=False):
            os.rmdir(directory)
