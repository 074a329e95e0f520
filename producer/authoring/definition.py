"""Writing the task.yaml of a generated task."""

import shutil
from pathlib import Path
from typing import Any, override

import yaml

from evalfleet.errors import UsageError
from evalfleet.producer.authoring.installation import HEADER
from evalfleet.producer.authoring.selection import TestSelection
from evalfleet.records.task import SuiteFile, TaskFile
from evalfleet.suites.base import has_file
from evalfleet.suites.yaml_file import YamlFile
from evalfleet.text import pluralize

# Defaults that a generated task overrides.
_OWN_KEYS = {"name", "prompt", "prompt_file", "graders"}
# Defaults that refer to other files of the suite, or would replace the parent commit.
_UNSUPPORTED_KEYS = {"repo", "repo_setup", "expect_fail", "dockerfile"}


class _BlockDumper(yaml.SafeDumper):
    """Writes a string of several lines as a literal block, where YAML allows it."""

    @override
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # PyYAML folds Unicode line breaks in other styles, and ends the document after a block's trailing blank line.
        if not value.replace("\n", "").isprintable() or f"\n{value}".endswith("\n\n"):
            return super().represent_scalar(tag, value, '"')
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def format_yaml(value: object, indent: int = 0) -> str:
    text: str = yaml.dump(value, Dumper=_BlockDumper, sort_keys=False, allow_unicode=True, width=1 << 30)
    return "".join(f"{' ' * indent}{line}\n" if line else "\n" for line in text.split("\n")[:-1])


def read_suite_defaults(suite: Path) -> dict[str, Any]:
    """Return the keys that a new task in `suite` would inherit, in a form that is valid in any directory."""
    if not has_file(suite, "suite.yaml"):
        return {}
    file = YamlFile(suite / "suite.yaml")
    defaults: TaskFile = file.parse(SuiteFile).defaults
    if unsupported := sorted(defaults.model_fields_set & _UNSUPPORTED_KEYS):
        problem = "a task made from a commit cannot inherit this key; move it to the tasks that use it"
        raise file.create_error(["defaults", unsupported[0]], problem)
    for include in defaults.include:
        candidates = (directory / Path(include.source).expanduser() for directory in (suite / "task", suite))
        if not (source := next((path.resolve() for path in candidates if path.resolve().exists()), None)):
            raise UsageError(f"include: {include.source} does not exist; build it first, or correct `from`")
        include.name, include.source = include.name or Path(include.source).name, str(source)
    return defaults.model_dump(mode="json", by_alias=True, include=defaults.model_fields_set - _OWN_KEYS)


def create_history_keys(defaults: dict[str, Any]) -> dict[str, bool]:
    """Pruning needs git in the sandbox, which an image may lack. Only an include could hold later history."""
    return {"keep_git_history": True} if "image" in defaults and "include" not in defaults else {}


def format_definition(
    sha: str, prompt: str, setup: str | None, defaults: dict[str, Any], selection: TestSelection
) -> str:
    parts = [
        f"{HEADER}{sha}.\n",
        "# Files in repo/ and hidden/ may be hard links to other tasks' files. To edit one, replace it.\n\n",
        "# A draft, from the commit message. Describe the problem, not the fix, and any new name that tests use.\n",
        format_yaml({"prompt": prompt}),
    ]
    inherited = defaults.get("requires", [])
    if "image" not in defaults and (programs := [p for p in selection.script.programs if shutil.which(p)]):
        parts.append(format_yaml({"requires": list(dict.fromkeys([*inherited, *programs]))}))
    if setup:
        parts.append(format_yaml({"setup": setup}))
    if history_keys := create_history_keys(defaults):
        parts += ["# repo/ has no later history to prune, so the image needs no git.\n", format_yaml(history_keys)]
    if "cache_setup" not in defaults:
        parts.append(
            "# Later runs reuse the base, with the package versions that it has. --rebuild runs setup again.\n"
        )
        parts.append("cache_setup: true\n")
    parts += ["graders:\n", format_yaml([selection.grader_keys], 2), "    must_run:\n"]
    groups = {"Fail before the fix": selection.fail_to_pass, "Pass before the fix too": selection.pass_to_pass}
    for description, tests in groups.items():
        parts += [f"      # {description}.\n", format_yaml(tests, 6)] if tests else []
    if selection.flaky or selection.failing:
        parts.append(
            f"# Left out, after {pluralize(selection.round_count, 'run')} each before and after the fix: "
            f"{len(selection.flaky):,} flaky, and {len(selection.failing):,} that fail or are skipped after it.\n"
        )
    return "".join(parts)
