"""`codex`: OpenAI's Codex CLI."""

import json
from typing import ClassVar

from evalfleet.llm.providers import PROVIDERS, Provider
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.cli import NO_KEY, CliAgent, CliInvocation, build_flag

# Its login shell would reset PATH, dropping the shims and the includes.
_DISABLED = ("allow_login_shell", "analytics.enabled", "feedback.enabled", "check_for_update_on_startup")


class Codex(CliAgent):
    supported_options = ("provider", "agent_bin")
    providers: ClassVar = {name: PROVIDERS[name] for name in ("openai", "openrouter")}

    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation:
        settings: dict[str, str | bool] = dict.fromkeys([*_DISABLED, "features.plugins", "features.apps"], False)
        key = "CODEX_API_KEY"
        if provider.url != PROVIDERS["openai"].default_url:
            key, settings["model_provider"] = provider.keys[0], "api"
            endpoint = {"name": "API", "base_url": provider.url, "env_key": key, "wire_api": "responses"}
            settings |= {f"model_providers.api.{name}": value for name, value in endpoint.items()}
        arguments = ["exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        # Flags preserve a config.toml that the task's setup wrote.
        arguments += [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
        return CliInvocation([*arguments, *build_flag("-m", attempt.arm.model), "-"], {key: provider.key or NO_KEY})


AGENT = Codex
