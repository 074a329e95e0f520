"""The requirements that a trial has of the machine that runs it."""

import shutil
from collections.abc import Iterable

from evalfleet.errors import HarnessError
from evalfleet.records.plan import Plan, Trial
from evalfleet.runs.arms import add_arm_includes
from evalfleet.workers.agents import get_agent
from evalfleet.workers.runtime.machine import Machine, Requirement
from evalfleet.workers.runtime.versions import SANDBOX_TYPE, VERSION_ARGUMENTS
from evalfleet.workers.trials.secrets import get_granted_names
lazy from evalfleet.llm.endpoint import get_endpoint_requirement

# Not pinned: the run pins the image that it builds.
_BUILDER = Requirement("program", ("buildah",))


def list_requirements(plan: Plan, trial: Trial, *, include_agent: bool = True) -> list[Requirement]:
    """Return the requirements of grading `trial` and, if `include_agent`, of running its agent."""
    requirements = set(map(Requirement.parse, trial.task.requires))
    if trial.task.has_image:
        requirements.add(Requirement("images"))
    if trial.task.dockerfile and not trial.task.image and include_agent and plan.regrade_of is None:
        requirements.add(_BUILDER)
    variables = [name for grader in trial.task.graders for name in get_granted_names(grader)]
    judge_models = filter(None, (grader.judge_model for grader in trial.task.graders))
    requirements.update(Requirement.parse(get_endpoint_requirement(model)) for model in judge_models)
    arm = plan.arms[trial.arm]
    if include_agent and plan.regrade_of is None:
        agent, options = get_agent(arm.agent), plan.get_options(arm)
        if not (trial.task.has_image and options.agent_cmd):  # the image may have the command's program
            requirements.update(map(Requirement.parse, agent.get_requirements(options, arm.model)))
        if agent.is_live:
            requirements.add(Requirement("isolation"))
        if agent.is_live or trial.task.harbor:
            variables += options.pass_env
    requirements.update(Requirement("variable", (name,)) for name in (*variables, *plan.options.grader_env))
    for include in add_arm_includes(trial.task, arm).shipped:
        if include.on_path:  # the run supplies these programs
            requirements -= {Requirement("program", (n,)) for n in (include.name.rpartition("/")[2], *include.programs)}
    return sorted(requirements, key=str)


def check_requirements(machine: Machine, requirements: list[Requirement]) -> None:
    missing = [requirement for requirement in requirements if not machine.is_satisfied(requirement)]
    if Requirement("images") in missing:
        raise HarnessError(f"this machine cannot run the task's image: {machine.backend.image_error}")
    if Requirement("isolation") in missing:
        raise HarnessError(machine.describe_missing_isolation())
    if missing:
        names = ", ".join(str(Requirement(item.kind, item.names[:1])) for item in missing)
        fixes = (f"install `{r}` on PATH" if r.kind == "program" else f"set {' or '.join(r.names)}" for r in missing)
        raise HarnessError(f"this machine lacks {names}; {', '.join(fixes)}, then resume the run")


def list_environment_items(requirements: Iterable[Requirement]) -> list[str]:
    """Return the items that a run pins for a trial with `requirements`."""
    programs = (item.names[0] for item in requirements if item.kind == "program" and item != _BUILDER)
    return [SANDBOX_TYPE, *programs]


def choose_version_arguments(plan: Plan, trial: Trial, item: str) -> tuple[str, ...]:
    """Return the arguments that are safe to pass to the program `item` to query its version."""
    if (argv := plan.get_options(plan.arms[trial.arm]).agent_cmd) and item == argv[0]:
        with open(shutil.which(item) or item, "rb") as file:
            if file.read(2) == b"#!":
                return ()  # a user's agent script may ignore its arguments and start the agent
    # An agent would interpret `version` as a prompt.
    return VERSION_ARGUMENTS if item in trial.task.requires else ("--version",)
