"""Refusing Harbor tasks that cannot run, before a run starts."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from evalfleet.errors import UsageError
from evalfleet.records.harbor import HarborTask, Template, list_required_variables
from evalfleet.records.plan import Arm, RunOptions
from evalfleet.records.task import Task
from evalfleet.text import pluralize
from evalfleet.workers.agents import get_agent
lazy from evalfleet.workers.trials.harbor.extensions import list_unsupported_extensions

_MAX_LISTED_TASKS = 10


def list_unsupported_features(task: Task) -> list[str]:
    return task.harbor.unsupported if task.harbor else []


def check_harbor_tasks(tasks: list[Task], arm: Arm, options: RunOptions) -> None:
    """Raise `UsageError` if `arm` cannot run one of `tasks` as its task.toml declares."""
    _check_features(tasks, arm.agent)
    _check_solutions(tasks, arm.agent)
    check_verifier_grants(tasks, options)
    ungranted = defaultdict(list)
    for task in tasks:
        for name in list_required_variables(_iter_agent_templates(task.harbor, arm.agent) if task.harbor else ()):
            if name not in options.pass_env:
                ungranted[name].append(task.name)
    _raise_if_ungranted(ungranted, "--pass-env")


def check_verifier_grants(tasks: list[Task], options: RunOptions) -> None:
    ungranted = defaultdict(list)
    for task in tasks:
        for name in list_required_variables(_iter_verifier_templates(task.harbor) if task.harbor else ()):
            if name not in options.grader_env:
                ungranted[name].append(task.name)
    _raise_if_ungranted(ungranted, "--grader-env")


def _check_features(tasks: list[Task], agent: str) -> None:
    problems = {}
    for task in tasks:
        features = list_unsupported_features(task)
        if task.harbor and get_agent(agent).is_live:
            features = features + [f"{name} for {agent}" for name in list_unsupported_extensions(task.harbor, agent)]
        if features:
            problems[task.name] = ", ".join(features)
    _refuse_tasks(problems, "cannot run, because evalfleet does not support these features")


def _check_solutions(tasks: list[Task], agent: str) -> None:
    if agent == "reference":
        names = [task.name for task in tasks if task.harbor and not task.solutions]
        _refuse_tasks(dict.fromkeys(names, "no solution/solve.sh"), "cannot run with --agent reference")


def _refuse_tasks(problems: dict[str, str], summary: str) -> None:
    if problems:
        lines = [f"  {name}: {problem}" for name, problem in islice(problems.items(), _MAX_LISTED_TASKS)]
        selection = shlex.quote(",".join(f"!{name}" for name in islice(problems, _MAX_LISTED_TASKS)))
        if len(problems) > len(lines):
            lines.append(f"  and {len(problems) - len(lines):,} more")
        heading = f"{pluralize(len(problems), 'task')} {summary}:"
        raise UsageError("\n".join([heading, *lines, f"To leave those out, add --task {selection}"]))


def _iter_agent_templates(harbor: HarborTask, agent: str) -> Iterator[Template]:
    yield from harbor.container.env.values()
    if get_agent(agent).is_live:
        yield from (Template.parse_header(value) for server in harbor.mcp_servers for value in server.headers.values())
    elif agent != "noop":
        yield from harbor.solution_env.values()


def _iter_verifier_templates(harbor: HarborTask) -> Iterator[Template]:
    for step in harbor.steps:
        yield from step.verifier.env.values()
        # The task's own variables are granted with --pass-env, and reach a verifier that inherits them.
        if separate := step.verifier.separate:
            yield from (value for name, value in separate.env.items() if harbor.container.env.get(name) != value)


def _raise_if_ungranted(tasks_by_variable: dict[str, list[str]], flag: str) -> None:
    if tasks_by_variable:
        uses = "; ".join(f"{tasks[0]} reads ${{{name}}}" for name, tasks in tasks_by_variable.items())
        raise UsageError(
            f"a task receives a variable of this machine only if it is granted ({uses}); "
            f"add {flag} {','.join(tasks_by_variable)}"
        )
