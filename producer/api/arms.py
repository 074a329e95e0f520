"""Turning the `arms` of a request, or else its combinations of agents, models and ablations, into a plan's arms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.producer.api.requests import (
    ExperimentOptions,
    SuiteRequest,
    format_flag_name,
    normalize_keywords,
    validate_request,
)
from evalfleet.producer.planning.arguments import ArmError, attribute_errors_to_arm, split_names
from evalfleet.records.plan import Arm, RunOptions
from evalfleet.text import sanitize_text
lazy from evalfleet.producer.planning.agent_options import parse_includes, split_variables
lazy from evalfleet.producer.planning.suite_plan import create_arms
lazy from evalfleet.records.task import Include
lazy from evalfleet.suites.loader import Suite
lazy from evalfleet.workers.agents import PROGRAM_OPTIONS, get_agent

_MAX_ARMS, _MAX_NAME_LENGTH = 100, 60


def _get_arm_defaults(request: ExperimentOptions) -> dict[str, Any]:
    """Return the default of each parameter that an arm may override."""
    return {
        parameter.name: parameter.default
        for parameter in fields(request)
        if any(flag.per_arm for flag in getattr(parameter.type, "__metadata__", ()))
    }


def list_arm_requests[Request: ExperimentOptions](request: Request) -> list[tuple[str | None, Request]]:
    """Return the name of each item of `request.arms`, and `request` with that item's keys."""
    defaults, arms = _get_arm_defaults(request), []
    if not request.arms or len(request.arms) > _MAX_ARMS:
        raise UsageError(f"`arms` must list from 1 to {_MAX_ARMS} arms")
    for index, item in enumerate(request.arms):
        with attribute_errors_to_arm(index):
            keys = normalize_keywords(type(request), item)
            name = _validate_name(keys.pop("name", None))
            if unknown := keys.keys() - defaults.keys():
                raise UsageError(format_unknown_name_error("key", min(unknown), ["name", *defaults]))
            overrides = {key: defaults[key] if value is None else value for key, value in keys.items()}
            validate_request(arm_request := replace(request, **overrides))
            arms.append((name, arm_request))
    return arms


def _validate_name(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str) or not 0 < len(name := " ".join(name.split())) <= _MAX_NAME_LENGTH:
        raise UsageError(f"`name` must be a text of 1 to {_MAX_NAME_LENGTH} characters")
    if sanitize_text(name) != name:
        raise UsageError("`name` cannot contain a control character")
    return name


def check_distinct_labels(arms: list[Arm]) -> None:
    labels = [arm.label for arm in arms]
    for index, label in enumerate(labels):
        if label in labels[:index]:
            raise ArmError(index, f"an earlier arm is also called '{label}'; give each arm its own `name`")


@dataclass
class SuiteArms:
    arms: list[Arm]
    options: RunOptions
    """The options of the run."""
    includes: dict[int, list[Include]] = field(default_factory=dict)
    """The includes that only one arm has, by its index. They are not yet uploaded."""


def create_suite_arms(
    suite: Suite, request: SuiteRequest, create_options: Callable[[SuiteRequest], RunOptions]
) -> SuiteArms:
    if request.arms is None:
        return SuiteArms(_create_combinations(suite, request), create_options(request))
    create_options(request)  # so that an invalid inherited value is not attributed to an arm
    created = SuiteArms([], create_options(replace(request, **_get_arm_defaults(request))))
    arm_requests = list_arm_requests(request)
    for index, ((name, arm_request), keys) in enumerate(zip(arm_requests, request.arms, strict=True)):
        with attribute_errors_to_arm(index):
            arm, *others = _create_combinations(suite, arm_request)
            if others:
                raise UsageError("an arm has one agent, one model and one ablation; list each combination as an arm")
            env = split_variables(request.env) | split_variables(arm_request.env)
            options = create_options(replace(arm_request, env=env, **_list_unsupported(arm, keys)))
            created.includes[index] = parse_includes(keys.get("include"))
        created.arms.append(arm.replace(name=name, control=0, options=None if options == created.options else options))
    for option in PROGRAM_OPTIONS:
        if getattr(request, option) and not any(arm.options and getattr(arm.options, option) for arm in created.arms):
            raise UsageError(f"{format_flag_name(option)}: no arm's agent supports it")
    check_distinct_labels(created.arms)
    return created


def _create_combinations(suite: Suite, request: SuiteRequest) -> list[Arm]:
    return create_arms(suite, *map(split_names, (request.agent, request.model, request.ablation)))


def _list_unsupported(arm: Arm, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return None for each option of another agent's program, which `arm` would otherwise inherit."""
    supported = get_agent(arm.agent).supported_options
    return dict.fromkeys(option for option in PROGRAM_OPTIONS if option not in keys and option not in supported)
