"""`octo`: the octo agent."""

import json
from typing import ClassVar

from evalfleet.environments import host
from evalfleet.llm.providers import PROVIDERS, Provider
from evalfleet.sandbox.base import Sandbox
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.cli import NO_KEY, CliAgent, CliInvocation, build_flag

# Strict mode denies every tool that has no rule. octo's own defaults allow its search, task and subagent tools.
_ALLOWED_TOOLS = ("terminal", "terminal_input", "kill_shell", "workflow", "workflow_status", "workflow_kill")
_PERMISSIONS = {
    **{tool: [{"allow": {"pattern": ""}}] for tool in _ALLOWED_TOOLS},
    **{f"{verb}_file": [{"allow": {"path": ["**"]}}] for verb in ("read", "write", "edit")},
}


class Octo(CliAgent):
    supported_options = ("provider", "max_turns", "max_tokens", "agent_bin")
    providers: ClassVar = {name: PROVIDERS[name] for name in PROVIDERS if name != "google"}

    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation:
        options = attempt.options
        attempt.sandbox.write_home_file(".octo/permissions.yml", json.dumps(_PERMISSIONS).encode())
        arguments = ["--tools", "--permission-mode", "strict", "--no-save", "--plain"]
        arguments += ["--prompt-file", attempt.sandbox.mount_path(attempt.prompt_file, "/run/prompt.txt")]
        # Use octo's sandbox only without bubblewrap, inside which it would just block allow_hosts.
        if attempt.context.machine.backend.name == "process" and not (options.allow_net or attempt.task.allow_hosts):
            arguments += _build_sandbox_arguments(attempt.sandbox)
        arguments += [*build_flag("--max-turns", options.max_turns), *build_flag("--max-tokens", options.max_tokens)]
        arguments += [*build_flag("--model", attempt.arm.model), *build_flag("--provider", options.provider)]
        # It would otherwise retry a truncated reply with a higher limit.
        env = {"OCTO_MAX_TOKENS_ESCALATE": "0"} if options.max_tokens else {}
        if provider.read_variables().keys() == {provider.url_variable}:
            env[provider.keys[0]] = NO_KEY
        return CliInvocation(arguments, env, uses_stdin=False)


def _build_sandbox_arguments(sandbox: Sandbox) -> list[str]:
    """By default, octo's sandbox hides all but the workspace, TMPDIR and the system's directories."""
    # Build caches are in HOME, and the shims write to a pipe in the sandbox's scratch directory.
    write_roots = [sandbox.home_path, sandbox.mount_path(sandbox.spec.scratch, "/run/scratch")]
    read_roots = [str(path) for path in host.find_toolchains(sandbox.env) if path.is_dir()]
    read_roots += [sandbox.env["INCLUDE"]] if "INCLUDE" in sandbox.env else []
    write_flags = [*build_flag("--sandbox-write", root) for root in write_roots]
    return ["--sandbox", *write_flags, *(*build_flag("--sandbox-read", root) for root in read_roots)]


AGENT = Octo
