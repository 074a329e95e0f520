"""Linters shared by several test modules."""

import subprocess

from scripts.tools import ensure_conda_bin


def run_shellcheck(script):
    """Return shellcheck's output for a POSIX `script`. SC1091 is excluded: sourced files exist only on a VM."""
    argv = [ensure_conda_bin("shellcheck") / "shellcheck", "--shell=sh", "--exclude=SC1091", "-"]
    return subprocess.run(argv, input=script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
