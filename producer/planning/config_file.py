"""--config: a YAML file that holds a request's parameters. Its model is generated from the request's fields."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field as RequestField
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    create_model,
)

from evalfleet.base_models import StrictModel
from evalfleet.durations import parse_duration
from evalfleet.errors import UsageError
from evalfleet.producer.planning.arguments import ArmError, RelativeArgv, list_keywords
from evalfleet.records.task import Include, OneOrMore, VariableName
from evalfleet.suites.yaml_file import YamlFile

_MAX_CONFIG_BYTES = 1 << 20


def _get_directory(info: ValidationInfo) -> Path:
    assert info.context is not None
    return Path(info.context)


def _resolve_path(path: str, info: ValidationInfo) -> str:
    if not path.strip():
        raise ValueError("names nothing; give a path, or omit the key")
    return os.path.normpath(_get_directory(info) / os.path.expanduser(path))


def _resolve_location(location: str, info: ValidationInfo) -> str:
    return location if "://" in location else _resolve_path(location, info)


def _resolve_path_or_name(name: str, info: ValidationInfo) -> str:
    """Resolve a value that is either a path or a name, of a run or of a program on PATH."""
    path = _resolve_path(name, info)
    return path if "/" in name or (name != "latest" and os.path.exists(path)) else name


def _resolve_text_or_path(text: str, info: ValidationInfo) -> str:
    return text if "{" in text else _resolve_path(text, info)


def _resolve_include(include: Include, info: ValidationInfo) -> dict[str, Any]:
    return include.model_dump() | {"from": _resolve_path(include.source, info)}


def _validate_argv(value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if isinstance(value, str) and "://" in value.partition(" ")[0]:  # the URL of an MCP server
        return value
    return RelativeArgv(validate(value), _get_directory(info))


def _validate_duration(text: str) -> str:
    parse_duration(text)
    return text


_Path = Annotated[str, AfterValidator(_resolve_path)]
_PathOrName = Annotated[str, AfterValidator(_resolve_path_or_name)]
_Include = Annotated[
    Include,
    BeforeValidator(lambda value: {"from": value} if isinstance(value, str) else value),
    AfterValidator(_resolve_include),
]
# By the name of each type alias of producer/api/requests.py.
_CONFIG_TYPES: dict[str, Any] = {
    "Names": OneOrMore[str],
    "RequestParameters": OneOrMore[str],
    "Words": list[str],
    "Time": Annotated[str, AfterValidator(_validate_duration)],
    "Argv": Annotated[
        list[str],
        WrapValidator(_validate_argv),
        WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number", "boolean"]}}),
    ],
    "PathName": _Path,
    "OptionalPath": _Path,
    "Paths": OneOrMore[_Path],
    "Location": Annotated[str, AfterValidator(_resolve_location)],
    "Program": _PathOrName,
    "Baseline": _PathOrName,
    "Template": Annotated[str, AfterValidator(_resolve_text_or_path)],
    "Variables": dict[VariableName, str],
    "Includes": OneOrMore[_Include],
}


def _convert_field(field: RequestField[Any]) -> Any:
    """Return the pydantic definition of a request's `field`. An empty value selects the default."""
    annotation: Any = field.type
    flag, value_type = annotation.__metadata__[0], annotation.__origin__
    value_type = _CONFIG_TYPES.get(getattr(value_type, "__name__", ""), value_type)
    constrained = Annotated[value_type, Field(ge=flag.min, le=flag.max)]  # type: ignore[valid-type]
    return constrained | None, Field(None, description=flag.help, validation_alias=AliasChoices(*list_keywords(field)))


@cache
def build_config_model(request_type: Any) -> type[BaseModel]:
    flags = {
        field: field.type.__metadata__[0]
        for field in fields(request_type)
        if hasattr(field.type, "__metadata__") and field.name != "config"
    }
    prefix = request_type.__name__.removesuffix("Request")
    arm_model = create_model(
        f"{prefix}Arm",
        __base__=StrictModel,
        name=(str | None, Field(None, description="The arm's label, and its part of each trial id.")),
        **{field.name: _convert_field(field) for field, flag in flags.items() if flag.per_arm},
    )
    arms = Field(None, min_length=1, description="The first is the control. Each overrides the keys that it sets.")
    return create_model(
        f"{prefix}Config",
        __base__=StrictModel,
        arms=(list[arm_model] | None, arms),
        **{field.name: _convert_field(field) for field in flags},
    )


def _list_set_keys(parsed: BaseModel) -> dict[str, Any]:
    return {name: value for name, value in parsed if name in parsed.model_fields_set}


@contextmanager
def apply_config(request_type: Any, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the keys of the file `given["config"]`, overridden by the other parameters in `given`.

    A `UsageError` in the block that is about an arm or a key of the file gets the file's name and line.
    """
    path = Path(given["config"]).expanduser()
    if path.is_file() and path.stat().st_size > _MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is larger than the limit of a --config file, {_MAX_CONFIG_BYTES:,} bytes")
    file = YamlFile(path)
    parsed = _list_set_keys(
        file.parse(build_config_model(request_type), context=os.path.dirname(os.path.abspath(path)))
    )
    overrides = {name: value for name, value in given.items() if value is not None and name != "config"}
    keys = {name: value for name, value in parsed.items() if value is not None and name not in overrides}
    if "arms" in keys:
        keys["arms"] = list(map(_list_set_keys, keys["arms"]))
    try:
        if "arms" in keys:
            _check_flags_apply(overrides, keys["arms"], path)
        yield keys | overrides
    except ArmError as error:
        raise (file.create_error(["arms", error.index], error.problem) if "arms" in keys else error) from None
    except UsageError as error:
        flag, _, problem = str(error).partition(": ")
        keyword = flag.removeprefix("--").replace("-", "_") if flag.startswith("--") else None
        for keywords in map(list_keywords, fields(request_type)):
            if keyword in keywords and keywords[0] in keys:
                raise file.create_error([next(key for key in keywords if key in file.data)], problem) from None
        raise


def _check_flags_apply(overrides: Mapping[str, Any], arms: list[dict[str, Any]], path: Path) -> None:
    for name in sorted(overrides.keys() - {"env", "include"}):  # an arm's own values are added to these two
        if all(name in arm for arm in arms):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} would have no effect, because every arm in {path} sets its own `{name}`")
