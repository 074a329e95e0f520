"""The schemas of task.yaml and suite.yaml, and a task as it is stored in a plan."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from evalfleet.base_models import StrictModel
from evalfleet.durations import Duration
from evalfleet.network.hosts import normalize_host
from evalfleet.records.harbor import HarborTask

FULL = "full"
# A `type` statement would add a named definition to the published JSON Schemas.
Item = TypeVar("Item")


def _validate_relative_path(path: str) -> str:
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or ".." in parsed.parts or not parsed.parts:
        raise ValueError(f"'{path}' must be a relative path with no '..'")
    return str(parsed)


def _validate_absolute_path(path: str) -> str:
    parsed = PurePosixPath(path)
    if not parsed.is_absolute() or ".." in parsed.parts or "\0" in path:
        raise ValueError(f"'{path}' must be an absolute path with no '..'")
    return "/" + "/".join(parsed.parts[1:])


def _is_none(value: object) -> bool:
    return value is None


def _create_pattern_validator(pattern: str, description: str) -> AfterValidator:
    def validate(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"'{text}' is not {description}")
        return text

    return AfterValidator(validate)


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]
AbsolutePath = Annotated[str, AfterValidator(_validate_absolute_path)]
UserName = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) is int else value, json_schema_input_type=str | int),
    _create_pattern_validator(r"[^\s:]+(:[^\s:]+)?", "USER or USER:GROUP"),
]
OneOrMore = Annotated[list[Item], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
HostName = Annotated[str, AfterValidator(normalize_host)]
_PROGRAM_PATTERN = r"^[\w+][\w.+-]*$"
Program = Annotated[
    str,
    _create_pattern_validator(_PROGRAM_PATTERN, "one program's name; write several as [a, b]"),
    WithJsonSchema({"type": "string", "pattern": _PROGRAM_PATTERN}),
]
Tag = Annotated[str, _create_pattern_validator("[^,]+", "one tag; write several as [a, b]")]
VariableName = Annotated[str, _create_pattern_validator(r"[^=\0]+", "a variable's name; write NAME: value")]
Weight = Annotated[float, Field(ge=0, le=1e6)]


class Include(StrictModel):
    """A file or directory that is uploaded from the producer's machine and mounted read-only under $INCLUDE."""

    source: str = Field(alias="from")
    name: RelativePath | None = Field(None, alias="as")
    """Its path under $INCLUDE. Default: its own name."""
    on_path: bool = False
    """Put it first on PATH."""


class UploadedInclude(StrictModel):
    """An include that has been uploaded to the store."""

    name: str
    digest: str
    on_path: bool = False
    programs: list[str] = Field(default_factory=list)
    """The programs that a directory adds to PATH."""
    history_digest: str | None = None
    """The blob of its git directories and bundles, which only setup sees."""


def get_program_directory(include: Path) -> Path:
    """Return the directory that `include` adds to PATH."""
    if not include.is_dir():
        return include.parent
    return include / "bin" if (include / "bin").is_dir() else include


class GraderSpec(StrictModel):
    """One entry of `graders`. Its other keys belong to its type, which checks them."""

    model_config = ConfigDict(extra="allow")

    type: str
    id: str = ""
    gating: bool = True
    weight: Weight | None = Field(None, exclude_if=lambda weight: weight is None)  # keeps fingerprints unchanged
    """Its weight in the trial's score. Default: 1 if it gives partial credit, else 0."""

    @model_validator(mode="after")
    def _set_defaults(self) -> GraderSpec:
        self.id = self.id or self.type
        if self.judge_model and "gating" not in self.model_fields_set:
            self.gating = False
        return self

    @property
    def judge_model(self) -> str | None:
        """The model that the worker itself calls for this grader."""
        return getattr(self, "model", None) if self.type == "rubric" else None


class TaskKeys(StrictModel):
    name: str = ""
    """Default: the directory's name."""
    prompt: str = ""
    """The agent's instructions. {url} becomes an address on a free port."""
    timeout: Duration | None = None
    """The agent's time limit. Overrides --timeout."""
    tags: OneOrMore[Tag] = Field(default_factory=list)
    image: str | None = Field(None, exclude_if=_is_none)
    """A registry reference. The task runs on this image instead of the worker's toolchain."""
    dockerfile: str | None = Field(None, exclude_if=_is_none)
    """A Dockerfile that builds the image, relative to the task's directory. Its directory is the build context."""
    workdir: AbsolutePath | None = Field(None, exclude_if=_is_none)
    """The workspace's path in the image. Default: the image's, else /workspace."""
    user: UserName | None = Field(None, exclude_if=_is_none)
    """`USER[:GROUP]` in the image, by name or number. Default: the image's."""
    repo: str | None = None
    """A shared starting directory in the suite. The task's own repo/ is copied over it."""
    repo_setup: str | None = None
    """A shell command run on `repo` alone, once per run for all the tasks that share it, such as `npm ci`."""
    setup: str | None = None
    """A shell command that builds the base, once per run."""
    setup_timeout: Duration = 1800.0
    cache_setup: bool = False
    """Reuse an earlier run's base if the inputs of setup are unchanged, even if what it downloads has changed."""
    keep_git_history: bool = False
    """Let the agent see all git history, not only what is reachable from HEAD and the index."""
    requires: OneOrMore[Program] = Field(default_factory=list)
    """Programs that a worker must have."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Variables for setup, the agent and the graders. They are stored: no secrets."""
    allow_hosts: OneOrMore[HostName] = Field(default_factory=list)
    """Hosts that the agent may reach besides its model's."""
    shims: OneOrMore[Program] = Field(default_factory=list)
    """Programs whose calls are logged in cli.log."""
    keep_home: OneOrMore[RelativePath] = Field(default_factory=list)
    """Paths under HOME whose changes are stored and shown to the graders."""
    graders: list[GraderSpec] = Field(default_factory=list)
    """Default: verify.sh alone, with the id `verify`."""
    expect_fail: dict[str, OneOrMore[str]] = Field(default_factory=dict)
    """Deliberately invalid solutions, and the graders that must fail each."""


class _YamlDocument(StrictModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, keys: Any) -> Any:
        if isinstance(keys, dict):
            return {key: value for key, value in keys.items() if value not in (None, "")}
        return keys


class TaskFile(TaskKeys, _YamlDocument):
    """task.yaml."""

    prompt_file: str | None = None
    """A file that holds the prompt."""
    include: list[Include] = Field(default_factory=list)


@dataclass(frozen=True)
class TaskLayout:
    """The names, in a task's directory, of its definition file and of the subdirectories that workers use."""

    definition: str = "task.yaml"
    starting_files: str = "repo"
    hidden_files: str = "hidden"
    solutions: str = "solutions"


DEFAULT_LAYOUT = TaskLayout()


class Task(TaskKeys):
    """A task with its defaults applied. Paths are relative to the suite."""

    model_config = ConfigDict(validate_by_name=True)

    directory: str = Field(validation_alias="folder", serialization_alias="folder")
    solutions: list[str] = Field(default_factory=list)
    shipped: list[UploadedInclude] = Field(default_factory=list)
    history_digest: str | None = None
    """The blob of the git directories of `repo` and repo/. It is separate from the suite, which graders can read."""
    digests: dict[str, str] = Field(default_factory=dict)
    """Of its `input`, `instructions` and `graders`, by which `diff` detects changes."""
    layout: TaskLayout = Field(DEFAULT_LAYOUT, exclude_if=DEFAULT_LAYOUT.__eq__)
    """Set by the task's loader. Omitted for the task.yaml format."""
    harbor: HarborTask | None = Field(None, exclude_if=lambda harbor: harbor is None)
    """What a Harbor task defines beyond the general keys."""

    @property
    def has_image(self) -> bool:
        return bool(self.image or self.dockerfile)

    @property
    def definition_path(self) -> str:
        return f"{self.directory}/{self.layout.definition}"

    @property
    def starting_files_path(self) -> str:
        return f"{self.directory}/{self.layout.starting_files}"

    @property
    def hidden_files_path(self) -> str:
        return f"{self.directory}/{self.layout.hidden_files}"

    @property
    def solutions_path(self) -> str:
        return f"{self.directory}/{self.layout.solutions}"

    def model_post_init(self, context: Any) -> None:
        self.model_fields_set.clear()  # unused, and half of a task's memory in every process that holds the plan


class Ablation(StrictModel):
    remove: OneOrMore[RelativePath] = Field(default_factory=list)
    """Paths or globs to remove from the workspace."""
    replace: dict[RelativePath, str] = Field(default_factory=dict)
    """Maps a workspace path to the suite file that replaces it."""


class SuiteFile(_YamlDocument):
    """suite.yaml."""

    name: str = ""
    """Default: the directory's name."""
    defaults: TaskFile = Field(default_factory=TaskFile)
    """Values for any task key that a task omits."""
    ablations: dict[str, Ablation] = Field(default_factory=dict)
