"""`command`: any program, given as a JSON argv. Its stdout is the transcript."""

import re
from functools import partial

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.llm.providers import PROVIDERS
from evalfleet.records.evidence import AgentReport
from evalfleet.records.plan import RunOptions
from evalfleet.records.task import Task
from evalfleet.sandbox.base import Sandbox
from evalfleet.transcripts import TEXT, list_formats
from evalfleet.workers.agents.base import Agent, Attempt
from evalfleet.workers.agents.launch_probe import find_launch_failure
from evalfleet.workers.agents.mcp import McpServers, read_server_names
from evalfleet.workers.agents.monitor import AgentError, TranscriptMonitor
from evalfleet.workers.agents.report import complete_report

_PLACEHOLDER = re.compile(r"\{(prompt|prompt_file|dir|model|include)\}")
_SIGNAL_EXIT_CODE = 128
_PROVIDER_BY_FORMAT = {"claude": "anthropic", "codex": "openai", "gemini": "google"}


class CommandAgent(Agent):
    supported_options = ("agent_cmd", "agent_dir", "transcript_format")

    def validate_options(self, options: RunOptions, tasks: list[Task]) -> None:
        if not options.agent_cmd:
            raise UsageError("""--agent command needs --agent-cmd, such as '["my-agent", "{prompt}"]'""")
        if any("\0" in word for word in options.agent_cmd):
            raise UsageError("--agent-cmd: an argument cannot contain a NUL character; remove it")
        if options.transcript_format not in (None, *list_formats()):
            message = format_unknown_name_error("format", options.transcript_format or "", list_formats())
            raise UsageError(f"--transcript-format: {message}")

    def get_requirements(self, options: RunOptions, model: str | None = None) -> list[str]:
        program = (options.agent_cmd or [""])[0]
        return [program] if re.fullmatch(r"[\w.+-]+", program) else []

    def can_report_cost(self, options: RunOptions) -> bool:
        return options.transcript_format not in (None, TEXT) or bool(options.pass_env)

    def run_attempt(self, attempt: Attempt) -> AgentReport:
        argv = _build_argv(attempt, attempt.sandbox)
        transcript_format = attempt.options.transcript_format or TEXT
        provider = PROVIDERS.get(_PROVIDER_BY_FORMAT.get(transcript_format, ""))
        with attempt.open_model_access(attempt.passed_variables, provider, transcript_format) as access:
            monitor = None
            if transcript_format != TEXT or access.gateway:
                mcp_servers = McpServers(read_server_names(attempt.sandbox.spec.base))
                monitor = TranscriptMonitor(transcript_format, access.gateway, mcp_servers)
            report = attempt.run(argv, access.network, monitor)
        if monitor:
            complete_report(report, monitor, attempt.arm.model, attempt.masker)
        access.check_tunnelled_hosts(report)
        has_connected = bool(access.network and access.network.latest_decisions)
        exited_with_error = report.ending == "exit_code" and (report.exit_code or 0) < _SIGNAL_EXIT_CODE
        needs_probe = exited_with_error and not has_connected and not any(attempt.sandbox.workspace.iter_changes())
        if needs_probe and (failure := find_launch_failure(attempt, report, partial(_build_argv, attempt))):
            if attempt.options.shipped and not attempt.options.agent_dir:
                summary, newline, details = failure.partition("\n")
                failure = f"{summary} (to upload its whole directory, give --agent-dir){newline}{details}"
            raise AgentError(attempt.masker.mask_text(f"the agent `{argv[0]}` could not be started: {failure}"), report)
        return report


def _build_argv(attempt: Attempt, sandbox: Sandbox) -> list[str]:
    def get_value(placeholder: re.Match[str]) -> str:
        if placeholder[1] == "prompt_file":
            return sandbox.mount_path(attempt.prompt_file, "/run/prompt.txt")
        values = {"prompt": attempt.prompt, "dir": sandbox.workspace_path, "model": attempt.arm.model or ""}
        return values.get(placeholder[1], sandbox.env.get("INCLUDE", ""))

    # One pass, so that a prompt that contains {dir} is unchanged.
    argv = [*(attempt.options.agent_cmd or []), *attempt.options.agent_args]
    program, *arguments = (_PLACEHOLDER.sub(get_value, word) for word in argv)
    return [sandbox.mount_program(program, prefer_image=True), *arguments]


AGENT = CommandAgent
