"""`copilot`: GitHub Copilot CLI, on GitHub's models or on a provider's own API."""

from typing import ClassVar

from evalfleet.errors import UsageError
from evalfleet.llm.providers import PROVIDERS, Provider
from evalfleet.records.plan import RunOptions
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.cli import CliAgent, CliInvocation, build_flag
from evalfleet.workers.agents.mcp import McpServers, read_server_names

_GITHUB = Provider(
    ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"),
    "COPILOT_PROVIDER_BASE_URL",
    "https://api.githubcopilot.com",
    other_hosts=("api.github.com:443", "*.githubcopilot.com:443"),
    account_paths="/models /user /copilot_internal/user",
)
_CUSTOM = Provider(
    ("COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN"),
    _GITHUB.url_variable,
    "",
    settings=("COPILOT_PROVIDER_TYPE", "COPILOT_PROVIDER_WIRE_API"),
)


class Copilot(CliAgent):
    supported_options = ("provider", "agent_bin")
    providers: ClassVar = {"github": _GITHUB, **{name: PROVIDERS[name] for name in PROVIDERS if name != "google"}}

    def check_model(self, options: RunOptions, model: str | None) -> None:
        super().check_model(options, model)
        if model is None and options.provider not in (None, "github"):
            raise UsageError(f"--agent copilot needs --model with --provider {options.provider}")

    def get_provider(self, attempt: Attempt) -> Provider:
        provider = super().get_provider(attempt)
        return _CUSTOM if provider is _GITHUB and _CUSTOM.is_redirected else provider

    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation:
        arguments = ["--output-format", "json", "--allow-all", "--no-ask-user", "--no-auto-update"]
        arguments += build_flag("--model", attempt.arm.model)
        # It emits its result only as it exits, so it must not wait indefinitely for a background server.
        env = {"COPILOT_TASK_WAIT_TIMEOUT_SECONDS": "5"}
        env["GITHUB_COPILOT_PROMPT_MODE_WORKSPACE_MCP"] = "true"  # otherwise it ignores .mcp.json
        if provider not in (_GITHUB, _CUSTOM):
            env["COPILOT_PROVIDER_TYPE"] = "anthropic" if provider == PROVIDERS["anthropic"] else "openai"
            env |= {"COPILOT_PROVIDER_BASE_URL": provider.url, "COPILOT_PROVIDER_API_KEY": provider.key}
        if provider != _GITHUB:
            env["COPILOT_OFFLINE"] = "true"
        return CliInvocation(arguments, env)

    def read_mcp_servers(self, attempt: Attempt) -> McpServers:
        return McpServers(read_server_names(attempt.sandbox.spec.base, strict=True), must_be_listed=True)


AGENT = Copilot
