"""`opencode`: OpenCode. Its model is PROVIDER/NAME, or a name with --provider."""

import json
from typing import Any

from evalfleet.llm.providers import PROVIDERS, Provider
from evalfleet.records.plan import RunOptions
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.cli import NO_KEY, CliAgent, CliInvocation, build_env, build_flag

_DISABLED_FEATURES = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
# OpenCode's clients need a version in these base URLs, unlike the providers' own SDKs.
_API_VERSIONS = {"anthropic": "/v1", "google": "/v1beta"}


class OpenCode(CliAgent):
    supported_options = ("provider", "max_tokens", "agent_bin")
    providers = PROVIDERS

    def get_provider_name(self, options: RunOptions, model: str | None) -> str:
        prefix, slash, _ = (model or "").partition("/")
        if slash and not options.provider:
            # The names of a local server's models often contain a slash.
            return "openai" if prefix not in PROVIDERS and PROVIDERS["openai"].is_redirected else prefix
        return options.provider or ("anthropic" if prefix.startswith("claude") else "openai")

    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation:
        name = self.get_provider_name(attempt.options, attempt.arm.model)
        model = (attempt.arm.model or "").removeprefix(f"{name}/")
        endpoint: dict[str, Any] = {"options": {"apiKey": f"{{env:{provider.keys[0]}}}"}}
        if model:
            endpoint["models"] = {model: {}}
        if provider.is_redirected:
            version = _API_VERSIONS.get(name, "")
            endpoint["options"]["baseURL"] = provider.url.removesuffix(version) + version
            if name == "openai" and model:  # most compatible servers implement only Chat Completions
                name, endpoint["npm"] = "compatible", "@ai-sdk/openai-compatible"
        env = {f"OPENCODE_DISABLE_{feature}": "1" for feature in _DISABLED_FEATURES}
        env |= {
            provider.keys[0]: provider.key or NO_KEY,
            "OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {name: endpoint}, "enabled_providers": [name]}),
        }
        env |= build_env("OPENCODE_EXPERIMENTAL_OUTPUT_TOKEN_MAX", attempt.options.max_tokens)
        # Without a title, it would make a billed request to generate one.
        arguments = ["run", "--format", "json", "--auto", "--title", "Session"]
        return CliInvocation([*arguments, *build_flag("-m", f"{name}/{model}" if model else None)], env)


AGENT = OpenCode
