"""Naming a run's arms, finding their controls, and applying an arm's options to a task."""

import re
from collections import Counter
from collections.abc import Sequence

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.records.plan import Arm, RunOptions, create_unique_slugs, list_arm_slugs
from evalfleet.records.results import ArmResult
from evalfleet.records.task import FULL, Task

SCRIPTED_AGENTS = ("noop", "reference", "solution")
PROMPT_PLACEHOLDER = re.compile(r"\{\{prompt\}\}|\{prompt\}")


def assign_slugs(arms: Sequence[Arm]) -> list[Arm]:
    """Return `arms` with their slugs. A slug includes the model only where that tells two arms apart."""
    short_labels = [arm.replace(model=None).label for arm in arms]
    counts = Counter(short_labels)
    labels = [label if counts[label] == 1 else arm.label for arm, label in zip(arms, short_labels, strict=True)]
    return [arm.replace(slug=slug) for arm, slug in zip(arms, create_unique_slugs(labels), strict=True)]


def list_control_indices(arms: Sequence[Arm]) -> list[int | None]:
    """Return the index of each arm's control, or None for the arm that has no control.

    Unless an arm sets `control`, an ablated arm's is its `full` arm, and any other arm's is the first such other arm.
    """
    full_indices = {(arm.agent, arm.model): index for index, arm in enumerate(arms) if arm.ablation == FULL}
    controls = [
        full_indices.get((arm.agent, arm.model)) if arm.control is None and arm.ablation != FULL else arm.control
        for arm in arms
    ]
    default = controls.index(None) if None in controls else 0
    resolved = (default if control is None else control for control in controls)
    return [None if control == index else control for index, control in enumerate(resolved)]


def find_arm_indices(arms: Sequence[Arm | ArmResult], name: str | int, flag: str) -> list[int]:
    """Return the index of each arm that `name` can mean. Raise `UsageError`, naming `flag`, if there is none.

    In order of precedence, `name` is a label, a slug, a number from 1, or an agent, a model or an ablation.
    """
    slugs = list_arm_slugs([Arm(agent=arm.agent, ablation=arm.ablation, name=arm.name, slug=arm.slug) for arm in arms])
    numbers = range(1, len(arms) + 1)
    tiers: list[list[tuple[str | None, ...]]] = [
        [(arm.label,) for arm in arms],
        [(slug,) for slug in slugs],
        [(str(number),) for number in numbers],
        [(arm.agent, arm.model, arm.ablation) for arm in arms],
    ]
    for tier in tiers[2:3] if isinstance(name, int) else tiers:
        if matches := [index for index, names in enumerate(tier) if str(name) in names]:
            return matches
    raise UsageError(f"{flag}: {format_unknown_name_error('arm', str(name), (arm.label for arm in arms))}")


def add_arm_includes(task: Task, arm: Arm) -> Task:
    """Return `task` with the includes that only `arm` has. Each replaces the task's include of the same name."""
    if arm.options is None or not arm.options.shipped:
        return task
    names = {include.name for include in arm.options.shipped}
    kept = [include for include in task.shipped if include.name not in names]
    return task.model_copy(update={"shipped": [*arm.options.shipped, *kept]})


def build_agent_task(task: Task, arm: Arm, options: RunOptions) -> Task:
    """Return `task` as the agent of `arm` receives it: with the arm's includes, variables and prompt template."""
    task = add_arm_includes(task, arm)
    if not options.env and options.prompt_template is None:
        return task
    prompt = apply_prompt_template(task.prompt, options)
    return task.model_copy(update={"env": task.env | options.env, "prompt": prompt})


def apply_prompt_template(prompt: str, options: RunOptions) -> str:
    return prompt.join(PROMPT_PLACEHOLDER.split(options.prompt_template or "{prompt}"))
