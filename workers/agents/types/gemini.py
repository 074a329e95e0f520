"""`gemini`: Google's Gemini CLI."""

import json
from typing import Any, ClassVar

from evalfleet.llm.providers import PROVIDERS, Provider
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.cli import NO_KEY, CliAgent, CliInvocation, build_flag


class Gemini(CliAgent):
    supported_options = ("provider", "max_turns", "agent_bin")
    providers: ClassVar = {"google": PROVIDERS["google"]}

    def build_invocation(self, attempt: Attempt, provider: Provider) -> CliInvocation:
        settings: dict[str, Any] = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "model": {"maxSessionTurns": attempt.options.max_turns or -1},
        }
        attempt.sandbox.write_home_file(".gemini/settings.json", json.dumps(settings).encode())
        arguments = ["--output-format", "stream-json", "--skip-trust", "--yolo", *build_flag("-m", attempt.arm.model)]
        return CliInvocation(arguments, {"GEMINI_API_KEY": provider.key or NO_KEY})


AGENT = Gemini
