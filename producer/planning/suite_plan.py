"""Planning a run of a suite."""

import fnmatch
import logging
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from evalfleet.environments import host
from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.graders.registry import check_grader
from evalfleet.masking import find_credentials
from evalfleet.producer.bundles.credential_scan import check_content
from evalfleet.producer.bundles.uploader import BundleUploader
from evalfleet.producer.planning.agent_directory import upload_agent_directory
from evalfleet.producer.planning.arguments import attribute_errors_to_arm, check_run_size
from evalfleet.records.plan import Arm, Plan, RunOptions, Source
from evalfleet.records.task import FULL, Include, Task
from evalfleet.runs.arms import assign_slugs
from evalfleet.settings import Limits
from evalfleet.store import Store
from evalfleet.suites.loader import Suite, load_suite
from evalfleet.workers.agents import check_options, get_agent
from evalfleet.workers.agents.launch_probe import find_script_index
from evalfleet.workers.trials.harbor.checks import check_harbor_tasks
from evalfleet.workers.trials.secrets import get_run_variables

logger = logging.getLogger(__name__)
_ABSOLUTE_PATH = re.compile(r"(?<![\w}./])/[\w./+-]+")


def read_suite(directory: Path) -> Suite:
    return load_suite(directory, check_grader)


def select_tasks(suite: Suite, ids: list[str], tags: list[str]) -> list[Task]:
    """Each of `ids` is a task's name, the name of its directory, or a glob over names. `!` before one excludes it."""
    names = {task.name: task.name for task in suite.tasks}
    aliases = {Path(task.directory).name: task.name for task in suite.tasks} | names
    included: set[str] = set()
    excluded: set[str] = set()
    for text in ids:
        pattern = text if text in aliases else text.removeprefix("!")
        if not (matches := [aliases[pattern]] if pattern in aliases else fnmatch.filter(names, pattern)):
            raise UsageError(f"--task: {format_unknown_name_error('task', pattern, names)}")
        (included if pattern == text else excluded).update(matches)
    selected = (included or set(names)) - excluded
    known_tags = {tag for task in suite.tasks for tag in task.tags}
    for tag in tags:
        if tag not in known_tags:
            raise UsageError(f"--tag: {format_unknown_name_error('tag', tag, known_tags)}")
    tasks = [task for task in suite.tasks if task.name in selected and (not tags or set(tags) & set(task.tags))]
    if not tasks:
        raise UsageError("no task matches both --task and --tag; `evalfleet list` shows the tasks and their tags")
    return tasks


def create_arms(suite: Suite, agents: list[str], models: list[str], ablations: list[str]) -> list[Arm]:
    """Return an arm for each combination."""
    if not agents:
        raise UsageError("no agent is named; give --agent, or `agent` in a --config file")
    for ablation in ablations:
        if ablation not in suite.ablations:
            raise UsageError(f"--ablation: {format_unknown_name_error('ablation', ablation, suite.ablations)}")
    return [
        Arm(agent=agent, model=model, ablation=ablation)
        for agent in agents
        for model in (models if models and get_agent(agent).is_live else [None])
        for ablation in ablations or [FULL]
    ]


def draft_plan(suite: Suite, tasks: list[Task], arms: list[Arm], options: RunOptions, limits: Limits) -> Plan:
    """Return a checked plan that does not yet refer to any stored file."""
    _check_arms(tasks, [arm for arm in arms if arm.options is None], options)
    for index, arm in enumerate(arms):
        if arm.options:
            with attribute_errors_to_arm(index):
                _check_arms(tasks, [arm], arm.options)
    source = Source(path=str(suite.root), digest="")
    ablations = {arm.ablation: suite.ablations[arm.ablation] for arm in arms}
    return Plan(
        name=suite.name,
        source=source,
        tasks=tasks,
        arms=assign_slugs(arms),
        ablations=ablations,
        options=options,
        limits=limits,
    )


def _check_arms(tasks: list[Task], arms: list[Arm], options: RunOptions) -> None:
    check_options(arms, options)
    if options.agent_args and len(agents := {arm.agent for arm in arms if get_agent(arm.agent).is_live}) > 1:
        names = " and ".join(sorted(agents))
        raise UsageError(f"--agent-arg would go to {names}; give each its own, with `arms` in a --config file")
    for arm in arms:
        arm_tasks = [task for task in tasks if arm.only is None or task.name in arm.only]
        check_harbor_tasks(arm_tasks, arm, options)
        get_agent(arm.agent).validate_options(options, arm_tasks)


def add_includes(suite: Suite, includes: list[Include]) -> Suite:
    """Return `suite` with `includes` in every task. Each replaces the task's include of the same name."""
    names = {include.name for include in includes}
    merged = {
        task: [*includes, *(include for include in own if include.name not in names)]
        for task, own in suite.includes.items()
    }
    return replace(suite, includes=merged)


def upload_suite(
    store: Store, suite: Suite, draft: Plan, arm_includes: Mapping[int, list[Include]] | None = None
) -> Plan:
    """Upload the files that `draft` needs, and return the plan that refers to them. Dispatching stores the plan."""
    check_run_size(draft.trial_count, draft.repeats, draft.k, draft.limits)
    credentials = find_credentials(get_run_variables(draft))
    for arm in draft.arms if credentials else ():
        own = draft.get_options(arm)
        texts = [*own.agent_args, *own.env.values(), own.prompt_template or ""]
        check_content(os.fsencode("\n".join(texts)), f"an option of the arm {arm.label}", credentials)
    uploader = BundleUploader(store, draft.limits, credentials)
    with uploader.defer_uploads():
        options, arms = _upload_options(uploader, suite, draft.options, []), list(draft.arms)
        for index, arm in enumerate(arms):
            if (includes := (arm_includes or {}).get(index, [])) or arm.options:
                with attribute_errors_to_arm(index):
                    arms[index] = arm.replace(
                        options=_upload_options(uploader, suite, draft.get_options(arm), includes)
                    )
        source, tasks = uploader.upload_suite(suite, draft.tasks)
    return draft.replace(source=source, tasks=tasks, options=options, arms=arms)


def _upload_options(uploader: BundleUploader, suite: Suite, options: RunOptions, includes: list[Include]) -> RunOptions:
    uploaded = [uploader.upload_include(include, keep_git_history=False) for include in includes]
    options = upload_agent(uploader, upload_agent_directory(uploader, options.replace(shipped=uploaded), suite.root))
    _warn_of_invisible_files([*(options.agent_cmd or []), *options.agent_args])
    return options


def upload_agent(uploader: BundleUploader, options: RunOptions) -> RunOptions:
    """Upload the agent's own program, which a sandbox cannot see and a worker does not have."""
    includes, agent_bin, argv = list(options.shipped), options.agent_bin, list(options.agent_cmd or [])

    def upload_program(name: str, *, is_executable: bool) -> str:
        path = Path(name).absolute()
        if is_executable and host.is_installed(path):  # it needs the rest of its installation
            return str(path)
        if is_executable and not shutil.which(path):
            raise UsageError(f"{path} is not executable; run chmod +x on it")
        includes.append(uploader.upload_include(Include.model_validate({"from": str(path), "as": f".bin/{path.name}"})))
        return f"{{include}}/.bin/{path.name}"

    if agent_bin and "/" in agent_bin:
        if not os.path.isfile(agent_bin):
            raise UsageError(f"--agent-bin {agent_bin} is not a file")
        agent_bin = upload_program(agent_bin, is_executable=True)
    if argv and "/" in argv[0] and os.path.isfile(argv[0]):
        argv[0] = upload_program(argv[0], is_executable=True)
    if argv and (index := find_script_index(argv)) and "-c" not in argv[:index] and os.path.isfile(argv[index]):
        argv[index] = upload_program(argv[index], is_executable=False)
    return options.replace(shipped=includes, agent_bin=agent_bin, agent_cmd=argv or None)


def _warn_of_invisible_files(argv: list[str]) -> None:
    for name in dict.fromkeys(_ABSOLUTE_PATH.findall(" ".join(argv))):
        is_visible = host.is_installed(Path(name)) or os.path.dirname(name) in os.get_exec_path()
        if os.path.isfile(name) and not is_visible and not name.startswith(("/proc/", "/etc/")):
            logger.warning("the agent's command names %s, which a sandbox cannot see; upload it with --include.", name)
