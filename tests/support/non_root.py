"""Execution of a command as an unprivileged user when the tests run as root."""

import os
import stat
import sys
from pathlib import Path

from scripts.tools import TOOLS, ensure_conda_bin
from tests.support.cli import ROOT

NOBODY = 65534


def build_non_root_prefix(directory, readable=()):
    """Return an argv prefix. `directory` is chowned recursively to that user, so call this after writing to it."""
    if os.geteuid() != 0:
        return []
    for path in [directory, *directory.rglob("*")]:
        os.lchown(path, NOBODY, NOBODY)
    # Python and the checkout may be under directories that only root can enter. A private mount
    # namespace covers those with a tmpfs, and binds only the required paths back.
    required = {Path(path).absolute() for path in (sys.base_prefix, sys.prefix, ROOT, TOOLS, directory, *readable)}
    required |= {path.resolve() for path in required}  # a venv may name its Python through a symlink
    inaccessible = {parent for path in required for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH}
    mounts = [word for parent in sorted(inaccessible) for word in ("--tmpfs", parent)]
    for path in sorted(required):
        if any(parent in inaccessible for parent in path.parents):
            mounts += [word for parent in reversed(path.parents[:-1]) for word in ("--dir", parent)]
            mounts += ["--bind", path, path]
    drop_privileges = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
    argv = [
        ensure_conda_bin("bubblewrap") / "bwrap",
        "--dev-bind",
        "/",
        "/",
        *mounts,
        "--cap-add",
        "ALL",
        *drop_privileges,
    ]
    return list(map(str, argv))
