"""Reading the docker-compose.yaml of a Harbor task. Only a single service, `main`, can run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from evalfleet.base_models import Model
from evalfleet.records.harbor import MAIN_SERVICE
from evalfleet.records.task import AbsolutePath
from evalfleet.suites.yaml_file import YamlFile

COMPOSE_FILE = "docker-compose.yaml"
# These have no effect on what the commands of a single container can do.
_IGNORED_KEYS = frozenset(
    "container_name deploy expose init labels logging networks ports pull_policy restart stdin_open "
    "stop_grace_period tty".split()
)
# Harbor's own definition of the service, which converted tasks repeat.
_DEFAULT_VALUES: dict[str, list[Any]] = {
    "build": [".", "${CONTEXT_DIR}", {"context": "."}, {"context": "${CONTEXT_DIR}"}],
    "command": ["sleep infinity", ["sleep", "infinity"], ["sh", "-c", "sleep infinity"]],
    "volumes": [[]],
}
_DEFAULT_IMAGES = ("${MAIN_IMAGE_NAME}", "${PREBUILT_IMAGE_NAME}")
_DEFAULT_VARIABLES = {"${TEST_DIR}": "/tests"}


class _Service(Model):
    model_config = ConfigDict(extra="allow")

    image: str | None = None
    working_dir: AbsolutePath | None = None
    environment: dict[str, str | None] = Field(default_factory=dict)

    @field_validator("environment", mode="before")
    @classmethod
    def _parse_assignments(cls, variables: Any) -> Any:
        if not isinstance(variables, list):
            return variables
        assignments = (str(item).partition("=") for item in variables)
        return {name: value if separator else None for name, separator, value in assignments}


class _Document(Model):
    services: dict[str, _Service | None] = Field(default_factory=dict)


@dataclass
class MainService:
    image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    unsupported: list[str] = field(default_factory=list)


def read_main_service(directory: Path) -> MainService:
    """Return the settings in the Compose file of `directory`, which are empty if it has none."""
    if not (directory / COMPOSE_FILE).is_file():
        return MainService()
    services = YamlFile(directory / COMPOSE_FILE).parse(_Document).services
    if others := sorted(services.keys() - {MAIN_SERVICE}):
        return MainService(unsupported=[f"several Compose services ({', '.join([MAIN_SERVICE, *others])})"])
    service = services.get(MAIN_SERVICE) or _Service()
    settings = service.model_extra or {}
    keys = [key for key, value in settings.items() if value not in _DEFAULT_VALUES.get(key, [None])]
    unsupported = [f"the Compose key `{key}`" for key in keys if key not in _IGNORED_KEYS and not key.startswith("x-")]
    if "devices" in str(settings.get("deploy")):
        unsupported.append("GPUs")
    env = {
        name: f"${{{name}:-}}" if value is None else _DEFAULT_VARIABLES.get(value, value)
        for name, value in service.environment.items()
    }
    is_built = service.image in _DEFAULT_IMAGES or "build" in settings  # then `image` only names the result
    return MainService(None if is_built else service.image, service.working_dir, env, unsupported)
