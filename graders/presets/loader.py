"""Loading of built-in and suite-defined presets."""

from pathlib import Path

from pydantic import BaseModel, ValidationInfo

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.graders.base import get_suite_directory, get_task_directory
from evalfleet.suites.yaml_file import YamlFile

_PRESET_DIRECTORY = Path(__file__).parent


def load_preset[T: BaseModel](grader: str, name: str, model: type[T], info: ValidationInfo) -> T:
    """Load `name` from presets/<grader>/, or else as a YAML path relative to the task or suite directory."""
    built_in = {path.stem: path for path in (_PRESET_DIRECTORY / grader).glob("*.yaml")}
    candidates = (directory / name for directory in (get_task_directory(info), get_suite_directory(info)))
    in_suite = (
        path for path in candidates if path.is_file() and path.resolve().is_relative_to(get_suite_directory(info))
    )
    path = built_in.get(name) or next(in_suite, None)
    if path is None:
        raise ValueError(
            f"{format_unknown_name_error('preset', name, built_in)} (or give the path of a YAML file in the suite)"
        )
    try:
        return YamlFile(path).parse(model)
    except UsageError as error:
        raise ValueError(str(error)) from None
