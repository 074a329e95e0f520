"""Install the programs that tests and benchmarks need from conda-forge: tools.py NAME prints its bin directory."""

import fcntl
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

TOOLS = Path(os.environ.get("EVALFLEET_DEV_TOOLS") or Path(__file__).resolve().parents[1] / ".tools").resolve()
PINNED_SPECS = {
    "actionlint": "actionlint=1.7",
    "bubblewrap": "bubblewrap=0.11",
    "buildah": "buildah=1.43",
    "curl": "curl=8",
    "docker-compose": "docker-compose=5",
    "go": "go-nocgo=1.26",
    "minio": "minio-server=2025.01",
    "node": "nodejs=26",
    "pkill": "procps-ng=4",
    "redis": "redis-server=8",
    "shellcheck": "shellcheck=0.11",
}


def ensure_installed(name: str, install: Callable[[Path], object]) -> Path:
    """Return a directory under TOOLS, populated by `install` on first use."""
    prefix = TOOLS / re.sub(r"[^\w.]+", "-", name)
    if not (prefix / ".complete").exists():
        TOOLS.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / ".complete").exists():
                install(prefix)
                (prefix / ".complete").touch()
    return prefix


def ensure_conda_bin(name: str) -> Path:
    """Return the bin directory of a pinned tool, or of any conda-forge spec, installed on first use."""
    spec = PINNED_SPECS.get(name, name)
    installer = [sys.executable, str(Path(__file__).with_name("conda_install.py")), spec]
    return ensure_installed(spec, lambda prefix: subprocess.check_call([*installer, prefix])) / "bin"


if __name__ == "__main__":
    print(ensure_conda_bin(sys.argv[1]))
