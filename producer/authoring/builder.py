"""Building one task from one commit: check out, run the tests, verify the grader, and install."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evalfleet.filesystem.scratch import get_scratch_root, open_session_directory
from evalfleet.producer.authoring.checkout import write_task_files
from evalfleet.producer.authoring.commits import Commit, CommitRefusedError, SourceRepository
from evalfleet.producer.authoring.definition import create_history_keys, format_definition, format_yaml
from evalfleet.producer.authoring.execution import call_with_trials
from evalfleet.producer.authoring.installation import install_task
from evalfleet.producer.authoring.prompt import draft_prompt
from evalfleet.producer.authoring.selection import TestSelection, select_tests
from evalfleet.records.task import DEFAULT_LAYOUT
from evalfleet.settings import Settings
from evalfleet.text import slugify

logger = logging.getLogger(__name__)
_MAX_SLUG_WORDS = 5
_FALLBACK_PROMPT = "Find and fix the bug in this repository, and keep its existing tests passing.\n"


@dataclass(frozen=True)
class TaskBuilder:
    source: SourceRepository
    suite: Path
    suite_defaults: dict[str, Any]
    setup: str | None
    test_command: str
    is_test_file: Callable[[str], bool]
    round_count: int | None
    timeout: float
    settings: Settings

    def build_task(self, commit: Commit, other_tasks: list[Path]) -> tuple[Path, TestSelection]:
        """Add the task for `commit` to the suite, and return its directory. If this raises, the suite is unchanged."""
        fix = self.source.read_fix(commit.sha, self.is_test_file)
        target = self._choose_directory(commit.sha, fix.message.partition("\n")[0])
        if commit.is_from_range and not fix.changed_tests:
            raise CommitRefusedError("it changes no test file; to run the existing tests on it, name it in --commit")
        with open_session_directory(get_scratch_root(self.settings.scratch)) as scratch:
            draft = scratch / "suite" / target.name
            write_task_files(self.source, commit.sha, fix, draft)
            definition = draft / DEFAULT_LAYOUT.definition
            definition.write_text(format_yaml(self._create_draft_keys()), "utf-8")
            select = partial(
                select_tests, command=self.test_command, round_count=self.round_count, first_timeout=self.timeout
            )
            selection = call_with_trials(draft.parent, self.settings, select)
            prompt = draft_prompt(fix.message, fix.patch, _list_function_names(selection.fail_to_pass))
            if prompt is None:
                logger.warning("%s: its commit message only gives the fix away; write its prompt.", target.name)
            text = format_definition(commit.sha, prompt or _FALLBACK_PROMPT, self.setup, self.suite_defaults, selection)
            definition.write_text(text, "utf-8")
            install_task(draft, target, other_tasks)
        return target, selection

    def _create_draft_keys(self) -> dict[str, Any]:
        """Return a definition that builds the same base as the final one. Its prompt and grader are never used."""
        keys = {"prompt": _FALLBACK_PROMPT, "graders": [{"type": "command", "run": "false"}], "cache_setup": False}
        setup = {"setup": self.setup} if self.setup else {}
        return self.suite_defaults | create_history_keys(self.suite_defaults) | keys | setup

    def _choose_directory(self, sha: str, subject: str) -> Path:
        words = slugify(subject).lower().split("-")[:_MAX_SLUG_WORDS]
        has_tasks_directory = any(self.suite.glob(f"tasks/*/{DEFAULT_LAYOUT.definition}"))
        target = (self.suite / "tasks" if has_tasks_directory else self.suite) / "-".join([*words, sha[:7]])
        if target.exists():
            raise CommitRefusedError(f"{target} exists; remove it to generate it again")
        return target


def _list_function_names(test_ids: list[str]) -> set[str]:
    """Return the names of the test functions and modules in `test_ids`."""
    return {name for test_id in test_ids for name in re.findall(r"\btest_\w+", test_id)}
