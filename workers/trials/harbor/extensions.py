"""Giving an agent the skills and MCP servers that a Harbor task declares, without changing the workspace."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry, prepend_ancestors
from evalfleet.graders.harbor.variables import expand_variables, is_provider_key, read_granted_variables
from evalfleet.records.harbor import HarborTask, McpServer, Template, list_required_variables
from evalfleet.sandbox.base import ImageSandbox
from evalfleet.workers.agents.base import Attempt

_CONFIG_PATH = "/run/mcp.json"
SKILL_DIRECTORIES = {
    "claude": ".claude/skills",
    "codex": ".agents/skills",
    "copilot": ".copilot/skills",
    "gemini": ".gemini/skills",
    "opencode": ".config/opencode/skills",
}
"""Relative to HOME."""


@dataclass
class _McpSettings:
    config: dict[str, Any] | None = None
    """The JSON document at `_CONFIG_PATH`."""
    arguments: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    home_path: str | None = None
    """Where in HOME `config` must be instead."""


def _describe_server(server: McpServer) -> dict[str, Any]:
    """Return the server's entry in the `mcpServers` format that most CLIs share."""
    if server.transport == "stdio":
        return {"type": "stdio", "command": server.command, "args": server.args}
    return {"type": "sse" if server.transport == "sse" else "http", "url": server.url, "headers": server.headers}


def _build_config(servers: list[McpServer], **extra_keys: Any) -> dict[str, Any]:
    return {"mcpServers": {server.name: _describe_server(server) | extra_keys for server in servers}}


def _configure_codex(servers: list[McpServer]) -> _McpSettings:
    def format_toml(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{format_toml(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    def describe(server: McpServer) -> dict[str, Any]:
        if server.transport == "stdio":
            return {"command": server.command, "args": server.args, "required": True}
        return {"url": server.url, "http_headers": server.headers, "required": True}

    return _McpSettings(arguments=["-c", f"mcp_servers={format_toml({item.name: describe(item) for item in servers})}"])


def _configure_opencode(servers: list[McpServer]) -> _McpSettings:
    def describe(server: McpServer) -> dict[str, Any]:
        if server.transport == "stdio":
            return {"type": "local", "command": [server.command, *server.args]}
        return {"type": "remote", "url": server.url, "headers": server.headers, "oauth": False}

    return _McpSettings({"mcp": {item.name: describe(item) for item in servers}}, env={"OPENCODE_CONFIG": _CONFIG_PATH})


MCP_CONFIGURERS: dict[str, Callable[[list[McpServer]], _McpSettings]] = {
    "claude": lambda servers: _McpSettings(_build_config(servers), [f"--mcp-config={_CONFIG_PATH}"]),
    "codex": _configure_codex,
    "command": lambda servers: _McpSettings(_build_config(servers), env={"MCP_CONFIG": _CONFIG_PATH}),
    "copilot": lambda servers: _McpSettings(
        _build_config(servers, tools=["*"]), [f"--additional-mcp-config=@{_CONFIG_PATH}"]
    ),
    "gemini": lambda servers: _McpSettings(
        {"name": "task", "version": "1.0.0", **_build_config(servers)},
        home_path=".gemini/extensions/task/gemini-extension.json",
    ),
    "opencode": _configure_opencode,
}


def list_unsupported_extensions(harbor: HarborTask, agent: str) -> list[str]:
    """Return what the live `agent` could not be given."""
    unsupported = []
    if harbor.skills_directory and agent not in (*SKILL_DIRECTORIES, "command"):
        unsupported.append("skills")
    if harbor.mcp_servers and agent not in MCP_CONFIGURERS:
        unsupported.append("MCP servers")
    if agent == "codex" and any(server.transport == "sse" for server in harbor.mcp_servers):
        unsupported.append("MCP servers over SSE")
    headers = (Template.parse_header(value) for server in harbor.mcp_servers for value in server.headers.values())
    if any(map(is_provider_key, list_required_variables(headers))):
        unsupported.append("a model provider's key in an MCP header")
    return unsupported


def install_extensions(attempt: Attempt, harbor: HarborTask, sandbox: ImageSandbox) -> list[str]:
    """Return the arguments to add to the agent's command line."""
    if harbor.skills_directory:
        _install_skills(attempt.arm.agent, harbor.skills_directory, sandbox)
    if not harbor.mcp_servers:
        return []
    granted = read_granted_variables(name for name in attempt.options.pass_env if not is_provider_key(name))
    settings = MCP_CONFIGURERS[attempt.arm.agent]([_expand_headers(server, granted) for server in harbor.mcp_servers])
    if settings.home_path:
        sandbox.write_home_file(settings.home_path, json.dumps(settings.config).encode())
    elif settings.config:
        (path := sandbox.spec.scratch / "mcp.json").write_text(json.dumps(settings.config))
        path.chmod(0o644)
        sandbox.mount_path(path, _CONFIG_PATH)
    sandbox.env |= settings.env
    return settings.arguments


def _expand_headers(server: McpServer, granted: Mapping[str, str]) -> McpServer:
    templates = {name: Template.parse_header(value) for name, value in server.headers.items()}
    return server.model_copy(update={"headers": expand_variables(templates, granted)})


def _install_skills(agent: str, directory: str, sandbox: ImageSandbox) -> None:
    entries = sandbox.read_entries(directory.rstrip("/"))
    if (root := next(entries, None)) is None or root.kind != "directory":
        raise HarnessError(f"the task's skills_dir, {directory}, is not a directory of its image")
    if agent == "command":
        sandbox.env["SKILLS_DIR"] = directory
        return
    target = SKILL_DIRECTORIES[agent]
    if directory.rstrip("/") != f"{sandbox.home_path}/{target}":
        moved = [
            replace(entry, path=target + entry.path.removeprefix(root.path), owner=None, hard_link="")
            for entry in entries
        ]
        sandbox.home.apply_entries([*prepend_ancestors(Entry(target, "directory", 0o755)), *moved])
