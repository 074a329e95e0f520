"""Execution of a command as an ordinary user who has subordinate ids, when the tests run as root.

`non_root.py` uses bubblewrap, whose no_new_privs would disable newuidmap. This changes only a private mount namespace.
"""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

from evalfleet.sandbox import linux

NOBODY = 65534


def build_subordinate_user_prefix(directory, readable):
    """Return an argv prefix. `directory` is chowned recursively to that user, so call this after writing to it."""
    from scripts.debian import ensure_package  # not importable when this file runs as the prefix

    if os.geteuid() != 0:
        return []
    (directory / "subids").write_text(f"{NOBODY}:300000:65536\n")
    for path in [directory, *directory.rglob("*")]:
        os.lchown(path, NOBODY, NOBODY)
    required = {str(Path(path).resolve()) for path in (sys.base_prefix, sys.prefix, directory, *readable)}
    package = None if shutil.which("newuidmap") else str(ensure_package("uidmap"))
    return [sys.executable, "-P", __file__, json.dumps([str(directory), [sys.base_prefix, *sorted(required)], package])]


def main(settings, *argv):
    directory, required, package = json.loads(settings)
    os.unshare(os.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    if package:
        linux.mount("overlay", "/usr", "overlay", options=f"lowerdir={package}/usr:/usr")
    for name in ("subuid", "subgid"):
        linux.mount(f"{directory}/subids", f"/etc/{name}", flags=linux.MS_BIND)
    sources = {path: os.open(path, os.O_PATH) for path in required}
    inaccessible = {
        parent for path in required for parent in Path(path).parents if not parent.stat().st_mode & stat.S_IXOTH
    }
    for parent in sorted(inaccessible):
        if parent.exists():
            linux.mount("tmpfs", str(parent), "tmpfs", options="mode=755")
    for path, descriptor in sources.items():
        if not os.path.exists(path):
            os.makedirs(path)
            linux.mount(f"/proc/self/fd/{descriptor}", path, flags=linux.MS_BIND | linux.MS_REC)
    os.chdir(os.getcwd())
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
