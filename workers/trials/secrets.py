"""The variables of this machine that a run passes into sandboxes."""

import os
from typing import Any

from evalfleet.llm.providers import PROVIDERS
from evalfleet.network.mirrors import read_mirror_variables
from evalfleet.records.plan import Plan
from evalfleet.records.task import GraderSpec
from evalfleet.workers.agents import get_agent
lazy from evalfleet.llm.wire import get_wire_format

# One entry: listing the names visits every task, and consecutive jobs share a plan.
_cached_variables: list[Any] = [None, ()]


def get_run_variables(plan: Plan) -> dict[str, str]:
    """Return the value of each variable that an agent, a grader or `setup` of `plan` receives."""
    if _cached_variables[0] is not plan:
        mirrors = read_mirror_variables() if any(task.setup or task.repo_setup for task in plan.tasks) else {}
        values = {name: os.environ.get(name, "").strip() for name in _list_variable_names(plan)}
        _cached_variables[:] = plan, mirrors | {name: value for name, value in values.items() if value}
    return dict(_cached_variables[1])


def get_granted_names(grader: GraderSpec) -> list[str]:
    granted = getattr(grader, "pass_env", [])
    return [granted] if isinstance(granted, str) else granted


def _list_variable_names(plan: Plan) -> set[str]:
    names = {*plan.options.pass_env, *plan.options.grader_env}
    names.update(name for task in plan.tasks for grader in task.graders for name in get_granted_names(grader))
    judge_models = {grader.judge_model for task in plan.tasks for grader in task.graders}
    names.update(f"{get_wire_format(model).prefix}_API_KEY" for model in judge_models if model)
    for arm in plan.arms if plan.rows is None else ():
        names.update(plan.get_options(arm).pass_env)
        if providers := getattr(agent := get_agent(arm.agent), "providers", None):
            provider = providers[agent.get_provider_name(plan.get_options(arm), arm.model)]  # type: ignore[attr-defined]
            names.update(provider.keys, provider.settings, [provider.url_variable])
    return names | {provider.url_variable for provider in PROVIDERS.values() if provider.keys[0] in names}
