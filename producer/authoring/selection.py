"""Choosing the tests that grade a task, from repeated runs before and after its fix."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from evalfleet.graders.types.command import CommandGrader
from evalfleet.producer.authoring.commits import CommitRefusedError
from evalfleet.producer.authoring.execution import TestRun, run_tests
from evalfleet.producer.authoring.reporters import TestScript, detect_test_script
from evalfleet.text import pluralize
from evalfleet.workers.trials.grade import StoredTrial

logger = logging.getLogger(__name__)
# Tests run more slowly on a busy worker, and a timeout is a fail.
_TIMEOUT_FACTOR, _MIN_TIMEOUT_MINUTES = 10, 2
# A test that passes half of the time is kept with probability 2 / 4**N after N rounds: 3% at 3, and 0.2% at 5.
_MIN_ROUNDS, _MAX_ROUNDS = 3, 10
_EXTRA_ROUNDS_BUDGET_SECONDS = 15


@dataclass(frozen=True)
class TestSelection:
    script: TestScript
    fail_to_pass: list[str]
    """Passed in no run before the fix, and in every run after it."""
    pass_to_pass: list[str]
    flaky: list[str]
    """Passed in only some of the runs before the fix, or in only some after it."""
    failing: list[str]
    """Failed, or were skipped, in every run after the fix."""
    round_count: int
    timeout_minutes: int

    @property
    def grader_keys(self) -> dict[str, Any]:
        """The keys of the task's grader, except `must_run`."""
        return {
            "id": "tests",
            "type": "command",
            "run": self.script.text,
            "timeout": f"{self.timeout_minutes}m",
            "hidden": True,
            "junit": self.script.report_globs,
            "must_run_only": True,
        }


def select_tests(
    before: StoredTrial, after: StoredTrial, *, command: str, round_count: int | None, first_timeout: float
) -> TestSelection:
    """Run `command` in both trials `round_count` times. Raise `CommitRefusedError` if no test distinguishes them."""
    script, first_run = detect_test_script(after, command, first_timeout)
    # Later runs have the grader's timeout, so that a test that hangs here does so in a trial too.
    timeout_minutes = max(_MIN_TIMEOUT_MINUTES, math.ceil(first_run.seconds * _TIMEOUT_FACTOR / 60))
    runs_before: list[TestRun] = []
    runs_after = [first_run]
    while True:
        runs_before.append(run_tests(before, script.text, timeout_minutes * 60))
        if not runs_before[-1].reports and len(runs_before) == 1:
            reason = runs_before[-1].output.partition("\n")[0]
            logger.warning("Before the fix, the tests wrote no report (%s), so all count as failing.", reason)
        selection = _classify_tests(script, timeout_minutes, runs_before, runs_after)
        if not selection.fail_to_pass:
            raise CommitRefusedError(_explain_refusal(selection, runs_after[-1]))
        seconds = sum(run.seconds for run in (*runs_before, *runs_after))
        default_count = _MAX_ROUNDS if seconds < _EXTRA_ROUNDS_BUDGET_SECONDS else _MIN_ROUNDS
        if selection.round_count >= (round_count or default_count):
            _verify_grader(after, selection)
            return selection
        runs_after.append(run_tests(after, script.text, timeout_minutes * 60))


def _verify_grader(reference: StoredTrial, selection: TestSelection) -> None:
    """Grade the fix as `calibrate` will. `noop` needs no check, since it never passed `fail_to_pass`."""
    must_run = [*selection.fail_to_pass, *selection.pass_to_pass]
    verdict = CommandGrader(**selection.grader_keys, must_run=must_run).grade(reference)
    if not verdict.passed:
        raise CommitRefusedError(
            f"the generated grader failed the fix itself; if a test is flaky, raise --trials\n{verdict.detail}"
        )


def _classify_tests(
    script: TestScript, timeout_minutes: int, runs_before: list[TestRun], runs_after: list[TestRun]
) -> TestSelection:
    def count_passes(runs: list[TestRun]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for run in runs:
            for test_id, has_passed in script.get_results(run).items():
                counts[test_id] += has_passed
        return counts

    before, after, round_count = count_passes(runs_before), count_passes(runs_after), len(runs_after)
    selection = TestSelection(script, [], [], [], [], round_count, timeout_minutes)
    stable = {(0, round_count): selection.fail_to_pass, (round_count, round_count): selection.pass_to_pass}
    for test_id, pass_count in sorted(after.items()):
        unstable = selection.flaky if pass_count else selection.failing
        stable.get((before[test_id], pass_count), unstable).append(test_id)
    return selection


def _explain_refusal(selection: TestSelection, last_run: TestRun) -> str:
    message = (
        "no test distinguishes it from its parent: none fails before it and passes after it "
        f"({pluralize(len(selection.pass_to_pass), 'test')} passed both times, {len(selection.flaky):,} flaky, "
        f"{len(selection.failing):,} failed or skipped after it)"
    )
    if selection.pass_to_pass and not last_run.output.startswith("exited"):
        return message
    return f"{message}. The output with the fix applied:\n{last_run.output_excerpt}"
