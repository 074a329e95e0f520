"""The user namespace in which the slot of an ordinary user can create namespaces and mounts.

If the user has subordinate ids, the slot is root there and the range follows from id 1, so the code for images is the
same as under the real root. Otherwise the slot keeps its ids, which is enough for the worker's own toolchain.
"""

import os
import shutil
import subprocess
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from evalfleet.errors import HarnessError
from evalfleet.filesystem.scratch import get_worker_uid
from evalfleet.images.user_namespace import ID_COUNT, get_id_map, get_namespace_descriptor
from evalfleet.processes import can_fork, run_probe, start_process
from evalfleet.sandbox import linux

_DENIED_MESSAGE = (
    "images need user namespaces, and this user may not use them ({}); on Ubuntu 24.04 and later, install the "
    "AppArmor profile deploy/apparmor/evalfleet, and in a container use the options of deploy/compose.images.yaml"
)


class SlotPrivileges(NamedTuple):
    can_create_namespaces: bool
    image_error: str | None = None
    """Why the slot cannot run images."""


def enter_slot_namespace() -> SlotPrivileges:
    """Enter the most capable namespace that works."""
    if os.geteuid() == 0:
        return SlotPrivileges(True)
    if not can_fork():
        return SlotPrivileges(False, "images need a slot process that starts with one thread")
    try:
        get_id_map()
        problem = _probe_namespace(map_range=True)
    except HarnessError as error:
        problem = str(error)
    if problem and _probe_namespace(map_range=False):
        return SlotPrivileges(False, problem)
    _enter_namespace(map_range=not problem)
    return SlotPrivileges(True, problem)


def _probe_namespace(*, map_range: bool) -> str | None:
    """Try it in a child, since AppArmor can grant a user namespace and then irreversibly deny its use."""
    return run_probe(partial(_send_probe_result, map_range), killed_message="a child process was killed")


def _send_probe_result(map_range: bool, parent: Connection) -> None:
    try:
        _enter_namespace(map_range=map_range)
        os.unshare(os.CLONE_NEWNET)
        linux.enable_loopback()
        parent.send(None)
    except HarnessError as error:
        parent.send(str(error))
    except OSError as error:
        parent.send(_DENIED_MESSAGE.format(error.strerror))


def _enter_namespace(*, map_range: bool) -> None:
    user, group = get_worker_uid(), os.getegid()
    if not map_range:
        os.unshare(os.CLONE_NEWUSER)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        return
    os.environ.setdefault("HOME", os.path.expanduser("~"))  # afterwards, the default would be root's
    helper = start_process(_map_parent_ids)  # newuidmap is setuid only outside the namespace
    try:
        os.unshare(os.CLONE_NEWUSER)
        helper.connection.send(None)
        if problem := helper.connection.recv():
            raise HarnessError(problem)
    finally:
        helper.kill()
    get_id_map.cache_clear()
    get_namespace_descriptor.cache_clear()


def _map_parent_ids(parent: Connection) -> None:
    parent.recv()
    id_map = get_id_map()
    for name, own_id, start in (("newuidmap", os.geteuid(), id_map.uid), ("newgidmap", os.getegid(), id_map.gid)):
        if not (program := shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/bin")):
            return parent.send(f"images need {name}; install the uidmap package (shadow-utils on Fedora)")
        arguments = map(str, (os.getppid(), 0, own_id, 1, 1, start, ID_COUNT))
        if (result := subprocess.run([program, *arguments], capture_output=True, text=True)).returncode:
            fix = f"{program} must be setuid root, and not be limited by no_new_privs or a capability bounding set"
            return parent.send(f"{result.stderr.strip()}; {fix}; see deploy/systemd/images.conf")
    return parent.send(None)
