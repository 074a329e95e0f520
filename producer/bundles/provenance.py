"""Running git on the producer's machine, and recording which commit a suite or prompt came from."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from evalfleet.records.plan import Source


class GitError(Exception):
    """Git is not installed, or a git command failed."""


def run_git(directory: Path, *arguments: str, stdin: str = "", allowed_codes: tuple[int, ...] = (0,)) -> str:
    """Return the stdout of git, run in `directory`. Raise `GitError` if its exit code is not in `allowed_codes`."""
    if not shutil.which("git"):
        raise GitError("git is not on PATH")
    # Inside a git hook, variables such as GIT_INDEX_FILE name the caller's repository.
    env = {name: value for name, value in os.environ.items() if name[:4] != "GIT_" or name.startswith("GIT_CONFIG_")}
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    result = subprocess.run(command, cwd=directory, env=env, input=os.fsencode(stdin), capture_output=True, check=False)
    if result.returncode not in allowed_codes:
        raise GitError(result.stderr.decode(errors="replace").strip())
    return os.fsdecode(result.stdout)


def describe_source(path: Path, digest: str) -> Source:
    """Return the record of `path`, with its git commit if it has one."""
    source = Source(path=str(path.resolve()), digest=digest)
    directory, name = (path, ".") if path.is_dir() else (path.resolve().parent, path.resolve().name)

    def list_status(*arguments: str) -> list[str]:
        return run_git(directory, "status", "--porcelain=v2", "--branch", *arguments).splitlines()

    with suppress(GitError):
        if "(initial)" not in (lines := list_status("--", name))[0]:
            lines += list_status("--untracked-files=no") if path.is_file() else []  # a prompt is tested with its code
            is_dirty = any(not line.startswith("#") for line in lines)
            return source.replace(git_sha=lines[0].removeprefix("# branch.oid "), git_dirty=is_dirty)
    return source
