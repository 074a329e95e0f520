"""The user namespace in which images are unpacked, built and run.

Ids 0 to 65535 of an image map to a range of unprivileged host ids, which never includes the worker's own. The
maintenance namespace also maps the worker, as `WORKER_ID`, so that its capabilities cover both sets of files. Code from
an image must never run there: it belongs in a child namespace (`IDENTITY_MAP`) or in one from `write_id_maps`.
"""

import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import remove_path
from evalfleet.processes import ChildProcess, start_process

ID_COUNT = 65536
WORKER_ID = ID_COUNT
IDENTITY_MAP = f"0 0 {ID_COUNT}\n"
"""The uid_map and gid_map of a child of the maintenance namespace that excludes the worker."""

# Above the ranges that useradd and systemd allocate, and below 2**31, which some programs read as negative.
_ROOT_RANGE_START = 0x7000_0000
_STOP_CHECK_SECONDS = 0.1
_HOLDER_PROGRAM = """
import os
try:
    os.unshare(os.CLONE_NEWUSER)
except OSError as error:
    print(error.strerror, end="")
os.close(1)
os.read(0, 1)
"""


class IdMap(NamedTuple):
    """The host ids of an image's root. Its id N is the host's `uid + N` or `gid + N`."""

    uid: int
    gid: int

    def translate_to_parent(self) -> IdMap:
        """Return these ids as they are outside this process's own user namespace, which a slot may have."""
        ids = [
            next(outer + own - inner for inner, outer, count in _read_extents(kind) if 0 <= own - inner < count)
            for kind, own in (("uid", self.uid), ("gid", self.gid))
        ]
        return IdMap(*ids)


def _read_extents(kind: str) -> list[list[int]]:
    return [list(map(int, line.split())) for line in Path(f"/proc/self/{kind}_map").read_text().splitlines()]


@cache
def get_id_map() -> IdMap:
    """Return this user's range. Raise `HarnessError`, naming the fix, if it has none."""
    if sys.platform != "linux":
        raise HarnessError("images need Linux; run the worker in a Linux VM")
    if os.geteuid() == 0:
        return IdMap(_select_root_range("uid"), _select_root_range("gid"))
    return IdMap(_find_subordinate_range("uid"), _find_subordinate_range("gid"))


def _select_root_range(kind: str) -> int:
    """Return the fixed range, or another if this process is itself in a user namespace that lacks it."""
    ranges = [range(max(start, 1), start + count) for start, _, count in _read_extents(kind)]
    if any(_ROOT_RANGE_START in ids and _ROOT_RANGE_START + ID_COUNT - 1 in ids for ids in ranges):
        return _ROOT_RANGE_START
    if starts := [ids.stop - ID_COUNT for ids in ranges if len(ids) >= ID_COUNT]:
        return max(starts)
    raise HarnessError(
        f"images need {ID_COUNT} {kind}s besides root, and this container has fewer; give it a larger {kind} range"
    )


def _find_subordinate_range(kind: str) -> int:
    user = str(os.geteuid())
    with suppress(KeyError):
        user = pwd.getpwuid(os.geteuid()).pw_name
    end = 100_000
    with suppress(FileNotFoundError):
        for line in Path(f"/etc/sub{kind}").read_text(errors="replace").splitlines():
            with suppress(ValueError):
                owner, start, count = line.strip().split(":")
                if owner in (user, str(os.geteuid())) and int(count) >= ID_COUNT:
                    return int(start)
                end = max(end, int(start) + int(count))
    free = f"{end}-{end + ID_COUNT - 1}"
    raise HarnessError(
        f"images need root, or a range of {ID_COUNT} ids for {user} in /etc/subuid and /etc/subgid; "
        f"run `sudo usermod --add-subuids {free} --add-subgids {free} {user}` and install the uidmap package"
    )


def write_id_maps(pid: int, *, map_worker: bool = False) -> None:
    """Map the image's ids in the new user namespace of the process `pid`. Call it from outside that namespace."""
    id_map = get_id_map()
    for kind, start, own_id in (("uid", id_map.uid, os.geteuid()), ("gid", id_map.gid, os.getegid())):
        extents = [f"0 {start} {ID_COUNT}", *([f"{WORKER_ID} {own_id} 1"] if map_worker else [])]
        if os.geteuid() == 0:
            try:
                Path(f"/proc/{pid}/{kind}_map").write_text("\n".join(extents))
            except OSError as error:
                raise HarnessError(
                    f"cannot write a {kind}_map ({error.strerror}); root needs CAP_SETUID, CAP_SETGID and CAP_SETFCAP"
                ) from None
            continue
        if not (program := shutil.which(f"new{kind}map", path=f"{os.environ.get('PATH', '')}:/usr/bin")):
            raise HarnessError(f"images need new{kind}map; install the uidmap package (shadow-utils on Fedora)")
        result = subprocess.run([program, str(pid), *" ".join(extents).split()], capture_output=True, text=True)
        if result.returncode != 0:
            raise HarnessError(
                f"{result.stderr.strip()}; {program} must be setuid root, and the worker must not run with "
                "no_new_privs (systemd's NoNewPrivileges, Docker's no-new-privileges)"
            )


@cache
def get_namespace_descriptor() -> int:
    """Return a descriptor of the maintenance namespace, which is created once and inherited by forked children."""
    get_id_map()
    argv = [sys.executable, "-IS", "-c", _HOLDER_PROGRAM]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0) as holder:
        assert holder.stdout
        if reason := holder.stdout.read():
            raise HarnessError(
                f"cannot create a user namespace ({reason}); set the sysctl user.max_user_namespaces above 0, and in "
                "a container use the security options of deploy/compose.yaml"
            )
        write_id_maps(holder.pid, map_worker=True)
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


def describe_missing_support() -> str | None:
    """Return why this machine cannot run images and how to fix it, or None if it can."""
    try:
        get_namespace_descriptor()
    except HarnessError as error:
        return str(error)
    return None


def start_in_namespace(function: Callable[[Connection], object]) -> ChildProcess:
    """`start_process` in the maintenance namespace.

    The child has every capability there but keeps the worker's ids, so the files that it creates are the worker's.
    It must call `become_root` to keep its capabilities across an exec.
    """
    get_namespace_descriptor()  # raises here, not in the child
    return start_process(partial(_enter_namespace, function))


def _enter_namespace(function: Callable[[Connection], object], connection: Connection) -> None:
    os.setns(get_namespace_descriptor(), os.CLONE_NEWUSER)
    function(connection)


def become_root() -> None:
    """Take the ids of the image's root. The caller must be in a namespace that maps them."""
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def run_in_namespace[Result](function: Callable[[], Result], check_stop: Callable[[], None] = lambda: None) -> Result:
    """Call `function` as `start_in_namespace` does, and return its result or raise its exception.

    All three must be picklable. `check_stop` kills the child by raising.
    """
    child = start_in_namespace(partial(_send_outcome, function))
    try:
        while not child.connection.poll(_STOP_CHECK_SECONDS):
            check_stop()
        result: Result
        result, error = child.connection.recv()
    except EOFError:
        raise HarnessError(f"a process in the user namespace exited with {child.wait()}", temporary=True) from None
    except BaseException:
        child.kill()
        raise
    child.wait()
    if error:
        raise error
    return result


def _send_outcome(function: Callable[[], object], connection: Connection) -> None:
    try:
        connection.send((function(), None))
    except Exception as error:
        connection.send((None, error))


def remove_mapped_path(path: Path) -> None:
    """Remove a tree that may hold files of an image's users."""
    if os.geteuid() == 0:
        remove_path(path)
    elif os.path.lexists(path):
        run_in_namespace(partial(_remove_as_root, path))


def _remove_as_root(path: Path) -> None:
    become_root()  # remove_path may exec `rm`
    remove_path(path)
