"""The MCP servers that a task declares, and detection of those that failed to start."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.llm.json_object import JsonObject, parse_object

CONFIG_FILE = ".mcp.json"
_FAILED_STATUSES = ("failed", "needs-auth")
_NOT_LOADED = "not loaded"


@dataclass(frozen=True)
class McpServers:
    names: frozenset[str] = frozenset()
    must_be_listed: bool = False
    """Whether the CLI is known to load CONFIG_FILE, so that a server absent from its report has an invalid entry."""

    def find_failures(self, statuses: Mapping[str, str]) -> list[str]:
        """Return "name (status)" for each server that did not start, given the CLI's `statuses` by name."""
        failed_statuses = (*_FAILED_STATUSES, _NOT_LOADED) if self.must_be_listed else _FAILED_STATUSES
        declared = {name: statuses.get(name, _NOT_LOADED) for name in sorted(self.names)}
        return [f"`{name}` ({status})" for name, status in declared.items() if status in failed_statuses]


def read_base_json(base: Path | None, name: str) -> JsonObject:
    """Return the JSON object in the file `name` of `base`. It is empty if the file is absent or invalid."""
    return parse_object(_read_base_file(base, name))


def _read_base_file(base: Path | None, name: str) -> bytes:
    return (base / name).read_bytes() if base and (base / name).is_file() else b""


def read_server_names(base: Path | None, *, strict: bool = False) -> frozenset[str]:
    """Return the servers that `base` declares. With `strict`, raise HarnessError if CONFIG_FILE is invalid."""
    config = read_base_json(base, CONFIG_FILE)
    if strict and not config and b"".join(_read_base_file(base, CONFIG_FILE).split()) not in (b"", b"{}"):
        raise HarnessError(f"the task's {CONFIG_FILE} is not a JSON object, so its MCP servers cannot start")
    return frozenset(config.get_dict("mcpServers"))
