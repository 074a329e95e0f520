"""Files of Harbor tasks for tests, and Harbor's own models."""

import json
import subprocess
import sys
from pathlib import Path

from scripts.tools import ensure_installed

HARBOR_VERSION = "0.32.0"
# What `harbor.models.task` imports. Harbor's other dependencies take minutes to install.
_MODEL_DEPENDENCIES = ("pydantic", "toml", "pathspec", "shortuuid", "semver", "packaging")


def build_task_files(toml="", *, name="t", **files):
    """Return a minimal task for `write_files`. `files` override its own, and None omits one."""
    own = {
        "task.toml": toml,
        "instruction.md": "Do it.\n",
        "environment/Dockerfile": "FROM debian:13-slim\n",
        "tests/test.sh": "echo 0 >/logs/verifier/reward.txt\n",
        "solution/solve.sh": "true\n",
    }
    return {f"{name}/{path}": content for path, content in (own | files).items() if content is not None}


def query_harbor_models(script, *arguments):
    """Run the Python `script` where Harbor's models can be imported, and return the JSON that it prints."""

    def install(prefix):
        command = [Path(sys.executable).with_name("uv"), "pip", "install", "-q", "--python", sys.executable]
        subprocess.check_call([*command, "--target", prefix, "--no-deps", f"harbor=={HARBOR_VERSION}"])
        subprocess.check_call([*command, "--target", prefix, *_MODEL_DEPENDENCIES])

    packages = ensure_installed(f"harbor-models-{HARBOR_VERSION}-{sys.implementation.cache_tag}", install)
    env = {"PYTHONPATH": str(packages), "HARBOR_TELEMETRY": "0", "PYTHONWARNINGS": "ignore"}
    return json.loads(subprocess.check_output([sys.executable, "-S", "-c", script, *map(str, arguments)], env=env))
