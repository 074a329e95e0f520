"""The parts of a Harbor task that have no general task key, with all inheritance resolved.

Paths of files are relative to the task's directory. Models that task.toml contains unchanged keep its key names.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from evalfleet.base_models import Model

NetworkMode = Literal["public", "no-network", "allowlist"]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Interval = Annotated[float, Field(ge=0, allow_inf_nan=False)]
UserName = Annotated[
    str,
    Field(pattern=r"^[^\s:]+(:[^\s:]+)?$"),
    BeforeValidator(lambda user: str(user) if type(user) is int else user),
]
Rewards = dict[str, float]

MAIN_SERVICE = "main"
MAIN_REWARD = "reward"
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_WHOLE_REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class Template(Model):
    """A value that may contain host variables, written `${NAME}` or `${NAME:-default}`."""

    parts: list[str | tuple[str, str | None]]
    """Literal text, or a variable's name and default."""

    @classmethod
    def parse_value(cls, text: str) -> Self:
        """Parse a value of an `env` table, which is either one reference or literal text."""
        return cls(parts=[(match[1], match[2]) if (match := _WHOLE_REFERENCE.fullmatch(text)) else text])

    @classmethod
    def parse_header(cls, text: str) -> Self:
        """Parse an HTTP header's value, in which references may be embedded."""
        literal, *fields = _REFERENCE.split(text)
        parts: list[str | tuple[str, str | None]] = [literal]
        for name, default, following in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            parts += [(name, default), following]
        return cls(parts=parts)

    @property
    def references(self) -> list[tuple[str, str | None]]:
        return [part for part in self.parts if not isinstance(part, str)]

    def expand(self, granted: Mapping[str, str]) -> str:
        """Raise `KeyError` for a variable that has no default and is not in `granted`."""

        def get_value(name: str, default: str | None) -> str:
            return granted[name] if default is None else granted.get(name, default)

        return "".join(part if isinstance(part, str) else get_value(*part) for part in self.parts)


def list_required_variables(templates: Iterable[Template]) -> list[str]:
    return sorted({name for template in templates for name, default in template.references if default is None})


class NetworkRule(Model):
    mode: NetworkMode = "public"
    hosts: list[str] = Field(default_factory=list)


class HealthCheck(Model):
    command: str
    interval_sec: Interval = 5
    timeout_sec: Seconds = 30
    start_period_sec: Interval = 0
    """Failures in this period do not count towards `retries`."""
    start_interval_sec: Interval = 5
    retries: int = 3


class McpServer(Model):
    name: str
    transport: Literal["stdio", "sse", "streamable-http"] = "sse"
    url: str | None = None
    command: str | None = None
    args: list[str] = Field(default_factory=list)
    headers: dict[str, str] = Field(default_factory=dict)

    @field_validator("transport", mode="before")
    @classmethod
    def _resolve_alias(cls, transport: Any) -> Any:
        return "streamable-http" if transport == "http" else transport

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        key = "command" if self.transport == "stdio" else "url"
        if not getattr(self, key):
            raise ValueError(f"the transport '{self.transport}' needs `{key}`")
        return self


class Artifact(Model):
    """A path in the agent's sandbox that a separate verifier receives."""

    source: str
    exclude: list[str] = Field(default_factory=list)
    service: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if ".." in source.split("/") or not source.strip("/"):
            raise ValueError(f"'{source}' must name a file or directory, with no '..'")
        return source


class CollectHook(Model):
    """A command that runs after the agent, to write a service's state to an artifact."""

    command: str
    service: str = MAIN_SERVICE
    timeout_sec: Seconds = 60
    user: UserName | None = None


class Container(Model):
    """The settings of a sandbox, other than its image."""

    env: dict[str, Template] = Field(default_factory=dict)
    network: NetworkRule = Field(default_factory=NetworkRule)
    healthcheck: HealthCheck | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None


class SeparateVerifier(Container):
    image: str | None = None
    dockerfile: str | None = None
    """With neither this nor `image`, the verifier uses the task's image."""
    workdir: str | None = None
    artifacts: list[Artifact] = Field(default_factory=list)


class StepVerifier(Model):
    timeout: float
    user: str | None = None
    env: dict[str, Template] = Field(default_factory=dict)
    network: NetworkRule = Field(default_factory=NetworkRule)
    test_directories: list[str] = Field(default_factory=list)
    """Copied to /tests in this order. Empty if the verifier's own image holds the tests."""
    separate: SeparateVerifier | None = None

    @property
    def source_directories(self) -> list[str]:
        """The directories whose files decide the reward."""
        dockerfile = self.separate.dockerfile if self.separate else None
        return [posixpath.dirname(dockerfile)] if dockerfile else self.test_directories


class Step(Model):
    name: str = ""
    """Empty for a task without `steps`."""
    prompt: str | None = None
    """None for a task without `steps`."""
    timeout: float | None = None
    user: str | None = None
    network: NetworkRule = Field(default_factory=NetworkRule)
    files: str | None = None
    """A directory that is copied to the working directory before the step. Its setup.sh then runs."""
    healthcheck: HealthCheck | None = None
    solution: str | None = None
    """The directory that holds solve.sh."""
    collect: list[CollectHook] = Field(default_factory=list)
    verifier: StepVerifier
    min_rewards: Rewards = Field(default_factory=dict)

    def allows_next_step(self, rewards: Rewards) -> bool:
        return all(name in rewards and rewards[name] >= minimum for name, minimum in self.min_rewards.items())


class HarborTask(Model):
    container: Container = Field(default_factory=Container)
    steps: list[Step]
    """A task without `steps` has one."""
    reward_strategy: Literal["mean", "final"] = "mean"
    solution_env: dict[str, Template] = Field(default_factory=dict)
    skills_directory: str | None = None
    """A path in the image."""
    mcp_servers: list[McpServer] = Field(default_factory=list)
    unsupported: list[str] = Field(default_factory=list)
    """The features for which evalfleet refuses to run the task."""


class StepResult(Model):
    name: str
    prompt: str
    line_offsets: dict[str, int] = Field(default_factory=dict)
    """The number of lines that earlier steps wrote to each transcript file."""
    rewards: Rewards | None = None
    """Set if the step's verifier ran before the evidence was committed, to decide whether the next step runs."""
    verifier_digest: str = ""
    """Of the step's verifier and tests. `rewards` are valid only while it is unchanged."""
    next_step_error: str = ""
    """Why the setup or the health check of the next step failed."""


def get_verifier_log_name(index: int) -> str:
    """Return the name of the evidence file that holds the output of the verifier of the step at `index`."""
    return f"step-{index + 1}.verifier.log"
