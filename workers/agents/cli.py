"""The base class of agent CLI adapters. A subclass builds the invocation; this runs it and reads the result."""

import re
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar

from evalfleet.errors import HarnessError, UsageError, format_unknown_name_error
from evalfleet.llm.providers import Provider
from evalfleet.records.evidence import AgentReport
from evalfleet.records.plan import RunOptions
from evalfleet.sandbox.base import Command, TruncatingBuffer
from evalfleet.transcripts.events import TranscriptSummary
from evalfleet.workers.agents.base import Agent, Attempt
from evalfleet.workers.agents.mcp import McpServers
from evalfleet.workers.agents.monitor import AgentError, TranscriptMonitor
from evalfleet.workers.agents.report import complete_report

NO_KEY = "none"
"""A placeholder for a CLI that requires a key, when a local model needs none."""
_VERSION_TIMEOUT_SECONDS = 30
_version_cache: dict[tuple[str, ...], str | None] = {}


@dataclass
class CliInvocation:
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)
    uses_stdin: bool = True


def build_flag(name: str, value: str | int | None) -> list[str]:
    return [] if value is None else [name, str(value)]


def build_env(name: str, value: int | None) -> dict[str, str]:
    return {} if value is None else {name: str(value)}


class CliAgent(Agent):
    """`name` is also the name of the program and of the transcript format."""

    providers: ClassVar[dict[str, Provider]]
    """By `--provider` value. The first is the default."""

    @abstractmethod
    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation: ...

    def read_mcp_servers(self, attempt: Attempt) -> McpServers:
        """Return the servers of the task's .mcp.json that this CLI must start."""
        return McpServers()

    def get_program(self, attempt: Attempt) -> str:
        return (attempt.options.agent_bin or self.name).replace("{include}", attempt.sandbox.env.get("INCLUDE", ""))

    def get_provider_name(self, options: RunOptions, model: str | None) -> str:
        return options.provider or next(iter(self.providers))

    def get_provider(self, attempt: Attempt) -> Provider:
        return self.providers[self.get_provider_name(attempt.options, attempt.arm.model)]

    def check_model(self, options: RunOptions, model: str | None) -> None:
        if (name := self.get_provider_name(options, model)) not in self.providers:
            raise UsageError(f"--agent {self.name}: {format_unknown_name_error('provider', name, self.providers)}")

    def get_requirements(self, options: RunOptions, model: str | None = None) -> list[str]:
        if options.agent_bin:  # a custom build may need no key
            return [] if "{include}" in options.agent_bin else [options.agent_bin]
        provider = self.providers[self.get_provider_name(options, model)]
        return [self.name, " or ".join(f"${name}" for name in (*provider.keys, provider.url_variable))]

    def run_attempt(self, attempt: Attempt) -> AgentReport:
        provider = self.get_provider(attempt)
        with attempt.open_model_access(
            provider.read_variables() | attempt.passed_variables, provider, self.name
        ) as access:
            variables = {name: attempt.sandbox.env[name] for name in access.variable_names}
            program, invocation = self.get_program(attempt), self.build_invocation(attempt, provider.bind(variables))
            attempt.sandbox.env |= invocation.env
            servers = self.read_mcp_servers(attempt)
            if harbor := attempt.task.harbor:
                servers = replace(servers, names=servers.names.union(server.name for server in harbor.mcp_servers))
            monitor = TranscriptMonitor(self.name, access.gateway, servers)
            stdin = attempt.prompt_file if invocation.uses_stdin else None
            argv = [attempt.sandbox.mount_program(program), *invocation.arguments, *attempt.options.agent_args]
            report = attempt.run(argv, access.network, monitor, stdin)
        complete_report(report, monitor, attempt.arm.model, attempt.masker)
        if _is_startup_crash(attempt, report, monitor.summary):
            message = f"`{self.name}` exited with {report.exit_code} before calling the model: {report.detail}"
            raise AgentError(message, report)
        report.version = report.version or _get_version(attempt, program, self.name)
        return report


def _is_startup_crash(attempt: Attempt, report: AgentReport, summary: TranscriptSummary) -> bool:
    """Return whether the CLI crashed before calling the model, as with an unknown flag or an outdated Node.js."""
    has_crashed = report.ending == "exit_code" and bool(report.detail) and not (summary.has_replied or report.usage)
    return has_crashed and not any(attempt.sandbox.workspace.iter_changes())


def _get_version(attempt: Attempt, program: str, name: str) -> str | None:
    """Run `program --version` once per run, in a separate sandbox with no key and no network."""
    key = (attempt.context.plan.run, program, *(item.digest for item in attempt.task.shipped))
    if key not in _version_cache:
        if len(_version_cache) > 1000:
            _version_cache.clear()
        output = bytearray()
        timeout = min(_VERSION_TIMEOUT_SECONDS, attempt.task.timeout or attempt.options.timeout)
        command = Command(
            [program, "--version"], timeout, output.extend, TruncatingBuffer(), is_finished=lambda: b"\n" in output
        )
        with suppress(HarnessError, OSError), attempt.context.open_sandbox(attempt.task, None) as sandbox:
            command.argv[0] = sandbox.mount_program(program)
            sandbox.run(command)
        line = output[:200].decode(errors="replace").partition("\n")[0].strip()
        # A build from source may print a word or a commit in place of a number.
        number = re.match(r"[^{]*?(\d+\.\d+(?:[.+-]\w+)*)", line)
        match = number or re.fullmatch(rf"{name} (?:version )?([\w ()+.-]+)", line)
        _version_cache[key] = match[1] if match else None
    return _version_cache[key]
