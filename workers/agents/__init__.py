"""The agent registry. The agent NAME is the `AGENT` class of types/NAME.py, imported on first use."""

import importlib
import pkgutil
from functools import cache

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.records.plan import Arm, Plan, RunOptions
from evalfleet.workers.agents import types
from evalfleet.workers.agents.base import Agent

# These affect a comparison, so every live agent in a run must support them.
_SHARED_OPTIONS = ("provider", "max_turns", "max_tokens")
# These describe one agent's program.
PROGRAM_OPTIONS = ("agent_bin", "agent_cmd", "agent_dir", "transcript_format")


def list_agent_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(types.__path__)]


@cache
def get_agent(name: str) -> Agent:
    kind, _, solution = name.partition(":")
    if kind not in list_agent_names() or bool(solution) != (kind == "solution"):
        choices = ["solution:NAME" if known == "solution" else known for known in list_agent_names()]
        raise UsageError(f"--agent: {format_unknown_name_error('agent', name, choices)}")
    return _load_class(kind)(name)


def calls_models(plan: Plan) -> bool:
    """Return whether `plan` runs an agent that may call a model."""
    return not plan.regrade_of and any(get_agent(arm.agent).can_report_cost(plan.get_options(arm)) for arm in plan.arms)


def check_options(arms: list[Arm], options: RunOptions) -> None:
    """Raise `UsageError` for an option that an agent in `arms` would ignore."""
    live = {arm.agent: agent for arm in arms if (agent := get_agent(arm.agent)).is_live}
    for option in (name for name in (*_SHARED_OPTIONS, *PROGRAM_OPTIONS) if getattr(options, name) is not None):
        flag = f"--{option.replace('_', '-')}"
        accepting = [name for name, agent in live.items() if option in agent.supported_options]
        if live and (len(accepting) < len(live) if option in _SHARED_OPTIONS else not accepting):
            supported = [name for name in list_agent_names() if option in _load_class(name).supported_options]
            unsupported = " and ".join(name for name in live if name not in accepting)
            raise UsageError(f"--agent {unsupported} does not support {flag}, which applies to: {', '.join(supported)}")
        if option in PROGRAM_OPTIONS and len(accepting) > 1:
            raise UsageError(f"{flag} names one program, but {' and '.join(accepting)} both use it; start two runs")
    for arm in arms:
        get_agent(arm.agent).check_model(options, arm.model)


def _load_class(name: str) -> type[Agent]:
    agent_class: type[Agent] = importlib.import_module(f"{types.__name__}.{name}").AGENT
    return agent_class
