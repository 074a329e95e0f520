"""The schema of Harbor's task.toml, version 1.4. As in Harbor, every key is optional and unknown keys are ignored."""

import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt, ValidationError, field_validator, model_validator

from evalfleet.base_models import Model
from evalfleet.errors import UsageError
from evalfleet.records.harbor import (
    MAIN_REWARD,
    Artifact,
    CollectHook,
    HealthCheck,
    McpServer,
    NetworkMode,
    NetworkRule,
    Seconds,
    UserName,
)
from evalfleet.records.task import AbsolutePath, VariableName
from evalfleet.suites.yaml_file import KeyPath

_MEGABYTES_PER_UNIT = {"G": 1024, "M": 1, "K": 1 / 1024}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([GMK])")
Variables = dict[VariableName, str]


class _NetworkKeys(Model):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[str] | None = None

    @model_validator(mode="after")
    def _check_allowed_hosts(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('`allowed_hosts` needs network_mode = "allowlist"')
        return self

    @property
    def network(self) -> NetworkRule | None:
        """None if the table inherits its rule."""
        return NetworkRule(mode=self.network_mode, hosts=self.allowed_hosts or []) if self.network_mode else None


class EnvironmentTable(_NetworkKeys):
    network_mode: NetworkMode = "public"
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda name: str(name).lower())] = "linux"
    workdir: AbsolutePath | None = None
    env: Variables = Field(default_factory=dict)
    skills_dir: str | None = None
    mcp_servers: list[McpServer] = Field(default_factory=list)
    healthcheck: HealthCheck | None = None
    cpus: Annotated[FiniteFloat, Field(gt=0)] | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    gpus: int | None = None
    tpu: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_legacy_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        converted: dict[str, Any] = {}
        if "allow_internet" in table:
            if not isinstance(table["allow_internet"], bool):
                raise ValueError("`allow_internet` must be true or false, without quotes")
            converted["network_mode"] = "public" if table["allow_internet"] else "no-network"
        for key in ("memory", "storage"):
            if isinstance(size := table.get(key), str):
                if not (match := _SIZE.fullmatch(size.strip().upper())):
                    raise ValueError(f"`{key}` is '{size}'; write a size such as 2G or 512M")
                megabytes = converted[f"{key}_mb"] = int(float(match[1]) * _MEGABYTES_PER_UNIT[match[2]])
                if table.get(f"{key}_mb", megabytes) != megabytes:
                    raise ValueError(f"`{key}` and `{key}_mb` differ; remove one")
        return converted | table


class AgentTable(_NetworkKeys):
    timeout_sec: Seconds | None = None
    user: UserName | None = None


class VerifierTable(_NetworkKeys):
    timeout_sec: Seconds = 600
    user: UserName | None = None
    env: Variables = Field(default_factory=dict)
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectHook] = Field(default_factory=list)

    @model_validator(mode="after")
    def _resolve_mode(self) -> Self:
        if self.environment is not None:
            if self.environment_mode == "shared":
                raise ValueError('a verifier with its own `environment` cannot have environment_mode = "shared"')
            self.environment_mode = "separate"
        return self


class StepTable(Model):
    name: str
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    min_reward: dict[str, FiniteFloat] = Field(default_factory=dict)
    healthcheck: HealthCheck | None = None
    artifacts: list[Artifact] = Field(default_factory=list)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            raise ValueError(f"'{name}' is not the name of a directory in steps/")
        return name

    @field_validator("min_reward", mode="before")
    @classmethod
    def _name_reward(cls, minimum: Any) -> Any:
        return minimum if isinstance(minimum, dict) else {MAIN_REWARD: minimum}


class PackageTable(Model):
    name: str
    keywords: list[str] = Field(default_factory=list)


class SolutionTable(Model):
    env: Variables = Field(default_factory=dict)


class TaskToml(Model):
    task: PackageTable | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    solution: SolutionTable = Field(default_factory=SolutionTable)
    artifacts: list[Artifact] = Field(default_factory=list)
    steps: list[StepTable] = Field(default_factory=list)
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @field_validator("steps")
    @classmethod
    def _check_step_names(cls, steps: list[StepTable]) -> list[StepTable]:
        for name, count in Counter(step.name.casefold() for step in steps).items():
            if count > 1:
                raise ValueError(f"{count} steps have the name '{name}'")
        return steps


def read_utf8_text(path: Path) -> str:
    """Return the text of `path` with LF line endings and no byte-order mark. Raise `UsageError` if it is not text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path}: contains a NUL character; save it as UTF-8 text")
    return text


def create_key_error(path: Path, keys: KeyPath, message: str) -> UsageError:
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    return UsageError(f"{path}: {name}{': ' if name else ''}{message}")


def parse_task_toml(path: Path) -> TaskToml:
    try:
        return TaskToml.model_validate(tomllib.loads(read_utf8_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: invalid TOML: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        message = "expected a table" if problem["type"] == "model_type" else problem["msg"]
        keys = [key for key in problem["loc"] if key != "[key]"]
        raise create_key_error(path, keys, message.removeprefix("Value error, ")) from None
