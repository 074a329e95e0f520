"""Model providers: their hosts, and the environment variables for their keys and base URLs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

BASE_URL_VARIABLE = re.compile(r"\w*(BASE_?URL|API_BASE|API_URL|ENDPOINT)|OLLAMA_HOST")
UNGRANTED_URL = "http://judge.invalid"
"""The base URL of a judge whose own was not granted. The gateway records calls to it, and forwards none."""


@dataclass(frozen=True)
class Provider:
    keys: tuple[str, ...]
    """Alternative variables, of which the first that is set is used. `keys[0]` is the plain API key."""
    url_variable: str
    default_url: str
    other_hosts: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    """Additional variables to pass to the agent."""
    other_keys: tuple[str, ...] = ()
    """Variables that only some clients read a key from."""
    account_paths: str = ""
    """Paths, separated by spaces, that the provider's CLI must GET with its key before it can call a model."""
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, compare=False, repr=False)
    """The source of the key and the base URL."""

    def bind(self, env: Mapping[str, str]) -> Provider:
        return replace(self, env=env)

    @property
    def key_names(self) -> list[str]:
        return list(dict.fromkeys(self.keys + self.other_keys))

    @property
    def key(self) -> str:
        return self.env.get(self.keys[0], "").strip()

    @property
    def url(self) -> str:
        return (self.env.get(self.url_variable, "").strip() or self.default_url).rstrip("/")

    @property
    def is_redirected(self) -> bool:
        return self.url != self.default_url

    def read_variables(self) -> dict[str, str]:
        """Return the provider's variables that are set."""
        values = {name: self.env.get(name, "").strip() for name in (*self.keys, self.url_variable, *self.settings)}
        keys = [name for name in self.keys if values[name]]
        return {name: values[name] for name in (*keys[:1], self.url_variable, *self.settings) if values[name]}


PROVIDERS = {
    "anthropic": Provider(
        ("ANTHROPIC_API_KEY",),
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        other_keys=("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    ),
    "openai": Provider(
        ("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1", other_keys=("CODEX_API_KEY",)
    ),
    "google": Provider(("GEMINI_API_KEY",), "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"),
    "openrouter": Provider(("OPENROUTER_API_KEY",), "OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1"),
    "deepseek": Provider(("DEEPSEEK_API_KEY",), "DEEPSEEK_BASE_URL", "https://api.deepseek.com"),
}
