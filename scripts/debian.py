"""Debian packages that conda-forge lacks, unpacked beside the other tools. It needs no root and installs nothing."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from scripts.tools import ensure_installed


def ensure_package(package: str) -> Path:
    """Return a directory with the files of `package` and of its dependencies that are not installed."""
    return ensure_installed(f"debian-{package}", lambda prefix: _extract_package(package, prefix))


def ensure_program(name: str, package: str) -> str:
    """Return the path of the installed program `name`, or else of a wrapper for the one in `package`."""
    if path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        return path
    root = ensure_package(package).resolve()
    # A program with its own directory has, in usr/bin, only a script that looks for it under /usr.
    directories = (f"usr/lib/{name}", "usr/bin", "bin", "usr/sbin", "sbin")
    executable = next(path for directory in directories if (path := root / directory / name).is_file())
    libraries = ":".join(sorted({str(library.parent) for library in root.rglob("*.so*")}))

    def write_script(directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        fonts = f"XDG_DATA_HOME={root}/usr/share"
        command = shlex.join(["env", f"LD_LIBRARY_PATH={libraries}", fonts, str(executable)])
        (directory / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (directory / name).chmod(0o755)

    # The wrapper holds absolute paths, so one that was written before the tools moved must not be reused.
    location = hashlib.sha256(os.fsencode(root)).hexdigest()[:8]
    return str(ensure_installed(f"debian-{package}-{name}-{location}", write_script) / name)


def _extract_package(package: str, prefix: Path) -> None:
    if not shutil.which("apt-get"):
        raise RuntimeError(f"this needs Debian's {package}, and there is no apt-get to fetch it with")
    with tempfile.TemporaryDirectory() as scratch:
        for directory in ("lists/partial", "archives/partial"):
            Path(scratch, directory).mkdir(parents=True)
        settings = [f"Dir::State::Lists={scratch}/lists", f"Dir::Cache={scratch}", "Debug::NoLocking=1"]
        apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
        subprocess.run([*apt, "update"], check=False)  # one broken source fails it, and the package may be in another
        download_arguments = ["install", "--download-only", "--reinstall", "--no-install-recommends", package]
        subprocess.run([*apt, *download_arguments], check=True)
        for archive in Path(scratch).glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, prefix], check=True)
