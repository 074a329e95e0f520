"""Grader type lookup. `protected-files` is the `Grader` subclass in types/protected_files.py, imported on first use."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from evalfleet.errors import format_unknown_name_error
from evalfleet.graders.base import Grader
from evalfleet.records.task import GraderSpec
from evalfleet.suites.yaml_file import KeyPath, explain_validation_error


@cache
def list_grader_types() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules([str(Path(__file__).with_name("types"))])]


@cache
def load_grader_type(name: str) -> type[Grader]:
    module = importlib.import_module(f"{__package__}.types.{name.replace('-', '_')}")
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Grader))
    return next(grader_class for grader_class in classes if grader_class.__module__ == module.__name__)


def build_grader(spec: GraderSpec, task: Path, suite: Path) -> Grader:
    return load_grader_type(spec.type).model_validate(spec.model_dump(), context={"task": task, "suite": suite})


def check_grader(spec: GraderSpec, task: Path, suite: Path) -> tuple[KeyPath, str] | None:
    if spec.type not in list_grader_types():
        return ["type"], format_unknown_name_error("grader type", spec.type, list_grader_types())
    try:
        build_grader(spec, task, suite)
    except ValidationError as error:
        return explain_validation_error(error, load_grader_type(spec.type))
    return None
