"""Loading and validating a suite directory."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.records.task import DEFAULT_LAYOUT, FULL, Ablation, Include, SuiteFile, Task
from evalfleet.suites import formats
from evalfleet.suites.ablations import BUILT_IN_ABLATIONS
from evalfleet.suites.base import VERIFY as VERIFY
from evalfleet.suites.base import GraderCheck, SuiteContext, TaskLoader, has_file
from evalfleet.suites.yaml_file import YamlFile


@dataclass
class Suite:
    root: Path
    name: str
    tasks: list[Task]
    ablations: dict[str, Ablation]
    includes: dict[str, list[Include]]
    """By task name."""


def load_suite(directory: Path, check_grader: GraderCheck) -> Suite:
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory; give the directory that contains the tasks")
    suite_yaml = YamlFile(directory / "suite.yaml") if has_file(directory, "suite.yaml") else None
    definition = suite_yaml.parse(SuiteFile) if suite_yaml else SuiteFile()
    root = directory.resolve()
    suite = Suite(root, definition.name or root.name, [], BUILT_IN_ABLATIONS | definition.ablations, {})
    if suite_yaml:
        _check_ablations(suite_yaml, definition, root)
    context = SuiteContext(root, suite_yaml, definition.defaults, check_grader)
    directories_by_name: dict[str, Path] = {}
    for task_directory, loader in _find_tasks(directory).items():
        task, includes, create_error = loader.load_task(task_directory, context)
        if (other := directories_by_name.setdefault(task.name, task_directory)) != task_directory:
            raise create_error(["name"], f"'{task.name}' is also the name of {other}; rename one")
        if task.layout == DEFAULT_LAYOUT:
            task.layout = loader.layout
        suite.includes[task.name] = includes
        suite.tasks.append(task)
    suite.tasks.sort(key=lambda task: task.name)
    return suite


@cache
def _list_loaders() -> list[TaskLoader]:
    modules = pkgutil.iter_modules(formats.__path__, f"{formats.__name__}.")
    return [importlib.import_module(module.name).LOADER for module in modules]


def _find_loader(directory: Path) -> TaskLoader | None:
    return next((loader for loader in _list_loaders() if directory.is_dir() and loader.is_task(directory)), None)


def list_task_directories(directory: Path) -> list[Path]:
    return list(_find_tasks(directory))


def _find_tasks(directory: Path) -> dict[Path, TaskLoader]:
    """Return `directory` if it is a task, or else each task in it or in its tasks/, with the format's loader."""
    for candidate in _list_loaders():
        if candidate.allows_single_task and candidate.is_task(directory):
            return {directory: candidate}
    loaders: dict[Path, TaskLoader] = {}
    for parent in (directory, directory / "tasks"):
        children = sorted(parent.iterdir()) if parent.is_dir() and parent not in loaders else []
        loaders |= {child: loader for child in children if (loader := _find_loader(child))}
    if loaders:
        return loaders
    if _find_loader(directory):
        parent = directory.resolve().parent
        raise UsageError(f"{directory} is one task; give its suite, {parent}, and choose with --task")
    names = " or ".join(loader.layout.definition for loader in _list_loaders())
    raise UsageError(f"{directory} has no tasks: no subdirectory has a {names}. `evalfleet init DIR` creates a suite.")


def _check_ablations(file: YamlFile, definition: SuiteFile, root: Path) -> None:
    for name, ablation in definition.ablations.items():
        if name == FULL:
            raise file.create_error(["ablations", name], "`full` is the unchanged workspace; choose another name")
        if not ablation.remove and not ablation.replace:
            raise file.create_error(["ablations", name], "changes nothing; give `remove` or `replace`")
        for index, pattern in enumerate(ablation.remove):
            if pattern.startswith("!") or "\\" in pattern:
                problem = f"'{pattern}': list only what to remove, with '/' between directories"
                raise file.create_error(["ablations", name, "remove", index], problem)
        for target, source in ablation.replace.items():
            if not (root / source).is_file() or not (root / source).resolve().is_relative_to(root):
                raise file.create_error(["ablations", name, "replace", target], f"{source} is not a file in the suite")
