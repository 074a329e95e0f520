"""Installing the peers, each at the version that docs/performance.md names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.tools import TOOLS, ensure_conda_bin

VERSIONS = {"promptfoo": "0.126.0", "inspect-ai": "0.3.299", "harbor": "0.26.0"}
NO_TELEMETRY_VARIABLES = {
    "NO_COLOR": "1",
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PROMPTFOO_DISABLE_TELEMETRY": "1",
    "PROMPTFOO_DISABLE_UPDATE": "1",
    "PROMPTFOO_DISABLE_SHARING": "1",
    "PROMPTFOO_DISABLE_REMOTE_GENERATION": "1",
}


def install_promptfoo() -> Path:
    prefix, node = TOOLS / f"promptfoo-{VERSIONS['promptfoo']}", ensure_conda_bin("node")
    program = prefix / "node_modules/.bin/promptfoo"
    if not program.exists():
        env = os.environ | NO_TELEMETRY_VARIABLES | {"PATH": f"{node}:{os.environ['PATH']}"}
        install = ["install", "--prefix", str(prefix), "--ignore-scripts", f"promptfoo@{VERSIONS['promptfoo']}"]
        subprocess.run([node / "npm", *install], env=env, check=True)
    return program


def install_python_peer(package: str, program: str, *also: str) -> Path:
    venv, uv = TOOLS / f"{package}-{VERSIONS[package]}", shutil.which("uv", path=str(Path(sys.executable).parent))
    assert uv
    if not (venv / "bin" / program).exists():
        python = ensure_conda_bin("python=3.12") / "python"
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", python, venv], check=True)
        install = ["pip", "install", "--quiet", "--no-config", "--compile-bytecode", "--python", str(venv)]
        subprocess.run([uv, *install, f"{package}=={VERSIONS[package]}", *also], check=True)
    return venv / "bin" / program
