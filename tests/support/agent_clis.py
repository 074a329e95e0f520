"""The real agent CLIs, at the versions that the adapters were checked against."""

import fcntl
import os
import subprocess

from scripts.tools import TOOLS, ensure_conda_bin

PINNED_PACKAGES = {
    "claude": ("@anthropic-ai/claude-code", "2.1.358"),
    "codex": ("@openai/codex", "0.177.4"),
    "copilot": ("@github/copilot", "1.0.102"),
    "gemini": ("@google/gemini-cli", "0.72.0"),
    "opencode": ("opencode-ai", "1.19.5"),
}
MODELS = {
    "claude": "claude-sonnet-4-5",
    "codex": "gpt-5.5",
    "copilot": "gpt-4.1",
    "gemini": "gemini-2.5-pro",
    "opencode": "openai/gpt-4.1",
}


def install_agent(agent):
    """Return the directory that contains an agent's program, installed from npm on first use."""
    package, version = PINNED_PACKAGES[agent]
    prefix, node = TOOLS / f"{agent}-{version}", ensure_conda_bin("node")
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            prefix.mkdir(exist_ok=True)
            (prefix / "package.json").write_text(f'{{"allowScripts": {{"{package}": true}}}}')
            install = [node / "npm", "install", "--no-audit", "--no-fund", "--save-exact", f"{package}@{version}"]
            env = os.environ | {"PATH": f"{node}:{os.environ['PATH']}", "DO_NOT_TRACK": "1"}
            subprocess.run(install, cwd=prefix, env=env, check=True)
            (prefix / ".complete").touch()
    return prefix / "node_modules/.bin"


def configure_agent(cli, agent, server):
    """Add `agent` to the PATH of `cli` and point it at `server`. Return the arguments that select it."""
    cli.add_to_path(ensure_conda_bin("node"))
    cli.add_to_path(install_agent(agent))
    cli.env |= server.build_env(agent)
    return "--agent", agent, "--model", MODELS[agent]
