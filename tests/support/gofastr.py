"""Installation of the GoFastr stand-in and the real Go toolchain."""

import fcntl
import shutil
import subprocess
from pathlib import Path

from scripts.tools import TOOLS, ensure_conda_bin


def install_gofastr(cli):
    """Add `gofastr`, `go`, `curl` and `pkill` to the PATH of `cli`, compiling the shared Go build cache once."""
    for program in ("curl", "pkill"):
        if not shutil.which(program, path=cli.env["PATH"]):
            cli.add_to_path(ensure_conda_bin(program))
    go, script = ensure_conda_bin("go"), Path(__file__).with_suffix(".sh")
    directory = TOOLS / f"gofastr-{go.parent.name}"
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / ".complete").exists():
            directory.mkdir(exist_ok=True)
            env = {"PATH": f"{go}:/usr/bin:/bin", "HOME": cli.env["HOME"], "GOCACHE": str(directory / "go-build")}
            subprocess.run([go / "go", "build", "log", "net/http"], cwd=directory, env=env, check=True)
            (directory / ".complete").touch()
        Path(shutil.copy(script, directory / "new")).replace(directory / "gofastr")
    cli.add_to_path(go)
    cli.add_to_path(directory)
