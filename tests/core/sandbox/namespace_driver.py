"""namespace_driver.py SCRIPTS_JSON SERVER: run scripts with and without a namespace pool, and print the results."""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.filesystem.scratch import get_scratch_root, open_session_directory
from evalfleet.sandbox.base import Command, SandboxBackend, SandboxSpec, TruncatingBuffer
from evalfleet.sandbox.selection import open_sandbox_backend
from evalfleet.settings import Settings


def run_command(backend: SandboxBackend, argv, shared_path="/bin/sh", writable=False):
    sandbox, output = (
        backend.create_sandbox(SandboxSpec(Path(tempfile.mkdtemp(dir=backend.scratch)))),
        TruncatingBuffer(),
    )
    sandbox.mount_path(Path(shared_path), "/run/shared", writable=writable)
    try:
        return sandbox.run(Command(argv, 60, output)).code, str(output)
    except HarnessError as error:
        return type(error).__name__


def run_scripts(backend, scripts):
    results = {name: run_command(backend, ["sh", "-c", script]) for name, script in scripts.items()}
    results["missing mount"] = run_command(backend, ["true"], "/no/such")
    return results | {"missing program": run_command(backend, ["no-such-program"])}


def main(scripts_json, server):
    scripts = json.loads(scripts_json)
    with (
        open_session_directory(get_scratch_root(None)) as scratch,
        open_sandbox_backend(Settings(sandbox="bubblewrap"), scratch) as backend,
    ):
        report = {"standalone": run_scripts(backend, scripts)}
        backend.initialize_process()
        assert backend.namespace_pool
        report["pooled"] = run_scripts(backend, scripts)
        argv, shared_path = ["python3", "-ISc", server], tempfile.mkdtemp(dir=scratch)
        with ThreadPoolExecutor(3) as pool:
            report["concurrent"] = list(pool.map(lambda _: run_command(backend, argv, shared_path, True), range(3)))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
