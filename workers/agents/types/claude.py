"""`claude`: Claude Code."""

from dataclasses import replace
from typing import ClassVar

from evalfleet.llm.providers import PROVIDERS, Provider
from evalfleet.records.evidence import AgentReport
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.cli import NO_KEY, CliAgent, CliInvocation, build_env, build_flag
from evalfleet.workers.agents.mcp import McpServers, read_base_json, read_server_names
from evalfleet.workers.agents.monitor import AgentError

_ANTHROPIC = replace(
    PROVIDERS["anthropic"],
    keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    settings=("ANTHROPIC_AUTH_TOKEN",),  # a gateway may require it in addition to the key
)


class Claude(CliAgent):
    supported_options = ("provider", "max_turns", "max_tokens", "agent_bin")
    providers: ClassVar = {"anthropic": _ANTHROPIC}

    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation:
        arguments = ["-p", "--output-format", "stream-json", "--verbose", "--dangerously-skip-permissions"]
        arguments += [*build_flag("--model", attempt.arm.model), *build_flag("--max-turns", attempt.options.max_turns)]
        env = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        # Allows --dangerously-skip-permissions as root, the default user in many containers.
        env["IS_SANDBOX"] = "1"
        # Otherwise it calls the model while slow servers are `pending`. A server times out after 30 s.
        env["CLAUDE_CODE_MCP_STARTUP_WAIT_MS"] = "600000"
        if provider.read_variables().keys() == {provider.url_variable}:
            env["ANTHROPIC_API_KEY"] = NO_KEY
        return CliInvocation(arguments, env | build_env("CLAUDE_CODE_MAX_OUTPUT_TOKENS", attempt.options.max_tokens))

    def read_mcp_servers(self, attempt: Attempt) -> McpServers:
        base = attempt.sandbox.spec.base
        settings = [read_base_json(base, f".claude/{name}.json") for name in ("settings", "settings.local")]
        disabled = {name for file in settings for name in file.get_strs("disabledMcpjsonServers")}
        return McpServers(read_server_names(base, strict=True) - disabled, must_be_listed=True)

    def run_attempt(self, attempt: Attempt) -> AgentReport:
        report = super().run_attempt(attempt)
        if (
            attempt.prompt.lstrip().startswith("/")
            and report.ending == "finished"
            and not (report.usage or report.models)
        ):
            message = f"`claude` ran `{attempt.prompt.split()[0]}` as a slash command and never called the model"
            raise AgentError(f"{message}; start the prompt with another word", report)
        return report


AGENT = Claude
