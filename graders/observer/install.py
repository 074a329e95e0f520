"""Making every Python and Node process of a sandbox load the hooks.

Node reads NODE_OPTIONS. Python reads PYTHONPATH, which scripts often overwrite, so it has three more routes: a .pth
file in the user site, one in each workspace venv, and a PATH wrapper for a venv on the worker, which is read-only.
"""

import importlib.util
import json
import marshal
import os
import shlex
import sys
from functools import cache, partial
from io import BytesIO
from pathlib import Path

from evalfleet.filesystem.trees import Entry, prepend_ancestors
from evalfleet.sandbox.base import Sandbox

_HOOKS_DIRECTORY = Path(__file__).with_name("hooks")
_PTH_NAME = "000-evalfleet.pth"
_PYTHON_VERSIONS = [f"3.{minor}" for minor in range(9, sys.version_info.minor + 2)]
_VENV_PROGRAMS = ("python", "python3", "python3.*[0-9]", "pytest", "py.test", "coverage")
_UNCHECKED_PYC_HEADER = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


def install_hooks(sandbox: Sandbox) -> Path:
    """Install the hooks in `sandbox`, and return the host path of its event log."""
    directory, log_path = sandbox.spec.scratch / "observer", sandbox.spec.scratch / "observer-events"
    (directory / "__pycache__").mkdir(parents=True)
    for name, content in _load_hook_files().items():
        (directory / name).write_bytes(content)
    log_path.touch()
    hooks_path = sandbox.mount_path(directory, "/run/observer")
    sandbox.env["EVALFLEET_EVENTS"] = sandbox.mount_path(log_path, "/run/observer-events", writable=True)
    preload = json.dumps(f"{hooks_path}/evalfleet_node.cjs", ensure_ascii=False)
    sandbox.env["NODE_OPTIONS"] = f"--require {preload} {sandbox.env.get('NODE_OPTIONS', '')}".strip()
    sandbox.env["PYTHONPATH"] = ":".join(filter(None, [hooks_path, sandbox.env.get("PYTHONPATH")]))
    _write_pth_files(sandbox, hooks_path)
    _wrap_host_venvs(sandbox, directory, hooks_path)
    return log_path


@cache
def _load_hook_files() -> dict[str, bytes]:
    """Include bytecode, since the read-only directory would make each process compile the sources again."""
    files = {path.name: path.read_bytes() for path in _HOOKS_DIRECTORY.glob("[a-z]*.*")}
    for name in [name for name in files if name.endswith(".py")]:
        code = compile(files[name], name, "exec", dont_inherit=True)
        cache_name = f"__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc"
        files[cache_name] = _UNCHECKED_PYC_HEADER + marshal.dumps(code)
    return files


def _write_pth_files(sandbox: Sandbox, hooks_path: str) -> None:
    source = (
        f"try:\n sys.path.append({hooks_path!r}); import evalfleet_startup; evalfleet_startup.install_hooks()\n"
        "except Exception: pass"
    )
    content = f"import sys; exec({source!a}, {{'sys': sys}})\n".encode()
    for version in _PYTHON_VERSIONS:
        sandbox.write_home_file(f".local/lib/python{version}/site-packages/{_PTH_NAME}", content)
    for site_directory in _find_workspace_sites(sandbox):
        entry = Entry(f"{site_directory}/{_PTH_NAME}", "file", size=len(content), open=partial(BytesIO, content))
        sandbox.workspace.apply_entries(prepend_ancestors(entry))


def _find_workspace_sites(sandbox: Sandbox) -> set[str]:
    """Return the site-packages of each venv in the top two levels of the workspace, without following symlinks."""
    sites = set()
    for root in filter(None, [sandbox.spec.base, sandbox.workspace.root]):
        for marker in [*root.glob("*/pyvenv.cfg"), *root.glob("*/*/pyvenv.cfg")]:
            for site in marker.parent.glob("lib/python3*/site-packages"):
                if site.resolve() == root.resolve() / site.relative_to(root):
                    sites.add(str(site.relative_to(root)))
    return sites


def _wrap_host_venvs(sandbox: Sandbox, directory: Path, hooks_path: str) -> None:
    """Put a directory of wrappers directly before each venv on PATH, so that the lookup order is unchanged."""
    search_path = []
    for index, entry in enumerate(sandbox.env["PATH"].split(":")):
        if entry in os.get_exec_path() and os.path.isfile(f"{entry}/../pyvenv.cfg"):
            wrappers = directory / f"bin{index}"
            wrappers.mkdir()
            for program in (program for pattern in _VENV_PROGRAMS for program in Path(entry).glob(pattern)):
                (wrappers / program.name).write_text(_format_wrapper(program, hooks_path, wrappers.name))
                (wrappers / program.name).chmod(0o755)
            search_path.append(f"{hooks_path}/{wrappers.name}")
        search_path.append(entry)
    sandbox.env["PATH"] = ":".join(search_path)


def _format_wrapper(program: Path, hooks_path: str, directory_name: str) -> str:
    """If the sandbox cannot execute `program`, the wrapper continues the PATH lookup, as the shell would have."""
    hooks = shlex.quote(hooks_path)
    return (
        "#!/bin/sh\n"
        f"case $PYTHONPATH in {hooks}*) ;; *) export PYTHONPATH={hooks}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac\n"
        f'set -- {shlex.quote(str(program))} "$@"\n'
        '[ -x "$1" ] && exec "$@"\n'
        "shift\n"
        f'exec "$(PATH=${{PATH#*{hooks}/{directory_name}:}}; command -v {shlex.quote(program.name)})" "$@"\n'
    )
