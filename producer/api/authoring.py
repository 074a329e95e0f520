"""The operation that turns commits into tasks."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from evalfleet.errors import UsageError
from evalfleet.producer.api.requests import AddTaskRequest, accept_request
lazy from evalfleet.producer.authoring.builder import TaskBuilder
lazy from evalfleet.producer.authoring.commits import Commit, CommitRefusedError, SourceRepository, create_test_matcher
lazy from evalfleet.producer.authoring.definition import read_suite_defaults
lazy from evalfleet.producer.authoring.installation import find_generated_tasks
lazy from evalfleet.producer.bundles.provenance import GitError
lazy from evalfleet.producer.planning.arguments import parse_timeout, split_names
lazy from evalfleet.records.task import DEFAULT_LAYOUT
lazy from evalfleet.settings import Settings, load_settings
lazy from evalfleet.text import sanitize_text

logger = logging.getLogger(__name__)
_TEST_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class CommitResult:
    """What `add_tasks` did with one commit."""

    commit: str
    status: Literal["added", "exists", "refused", "skipped"]
    """`skipped` is the refusal of a commit that was only part of a range."""
    directory: Path | None = None
    reason: str = ""
    fail_to_pass: list[str] = field(default_factory=list)
    pass_to_pass: list[str] = field(default_factory=list)
    flaky: list[str] = field(default_factory=list)


@accept_request(AddTaskRequest)
def add_tasks(request: AddTaskRequest) -> list[CommitResult]:
    """Add a task to a suite for each commit that a test distinguishes from its parent. Return a result for each."""
    suite, source = Path(request.suite), SourceRepository(Path(request.repo))
    if suite.is_file() or (suite / DEFAULT_LAYOUT.definition).exists():
        raise UsageError(f"{suite} is not a suite; give a directory of tasks, or a new one")
    if not request.test_command.strip():
        raise UsageError("--test-command is empty; give a command such as `python -m pytest`")
    commits = source.resolve_commits(split_names(request.commit))
    patterns = [request.test_files] if isinstance(request.test_files, str) else list(request.test_files or [])
    builder = TaskBuilder(
        source=source,
        suite=suite,
        suite_defaults=read_suite_defaults(suite),
        setup=request.setup,
        test_command=request.test_command,
        is_test_file=create_test_matcher(patterns),
        round_count=request.trials,
        timeout=parse_timeout("--timeout", request.timeout, _TEST_TIMEOUT_SECONDS),
        settings=load_settings(Settings),
    )
    tasks, results = find_generated_tasks(suite), []
    for number, commit in enumerate(commits, 1):
        logger.info("[%d/%d] %s %s", number, len(commits), commit.sha[:7], commit.subject)
        results.append(result := _add_task(builder, commit, tasks))
        if result.directory:
            tasks[commit.sha] = result.directory
        else:
            logger.info("%s %s: %s", commit.sha[:7], result.status, result.reason)
    return results


def _add_task(builder: TaskBuilder, commit: Commit, tasks: dict[str, Path]) -> CommitResult:
    if commit.sha in tasks:
        return CommitResult(commit.sha, "exists", tasks[commit.sha])
    try:
        directory, tests = builder.build_task(commit, list(tasks.values()))
    except (CommitRefusedError, GitError, UsageError) as error:
        return CommitResult(
            commit.sha, "skipped" if commit.is_from_range else "refused", None, sanitize_text(str(error))
        )
    return CommitResult(commit.sha, "added", directory, "", tests.fail_to_pass, tests.pass_to_pass, tests.flaky)
