"""`command`: a shell command in the workspace. Exit 0 passes; with `junit`, the report must agree."""

import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from evalfleet.filesystem.trees import Entry, prepend_ancestors, walk_tree
from evalfleet.graders.base import GradingContext
from evalfleet.graders.dependencies.tampering import WorkspaceScriptGrader
from evalfleet.graders.execution.checker import run_check
from evalfleet.graders.execution.junit import find_cases, read_cases
from evalfleet.graders.execution.static import ContextSnapshot
from evalfleet.graders.files.contents import is_unchanged
from evalfleet.graders.files.globs import GlobList, Globs
from evalfleet.graders.observer.runner import run_observed
from evalfleet.masking import Masker
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Sandbox
from evalfleet.text import pluralize

_TEST_FILE = re.compile(r"[._-](test|spec)\.\w+$")


class CommandGrader(WorkspaceScriptGrader):
    run: str = Field(pattern=r"\S")
    hidden: bool = False
    """Copy the task's hidden/ directory into the workspace first."""
    junit: GlobList = Field(default_factory=list)
    """The report that the command writes in the workspace."""
    must_run: OneOrMore[str] = Field(default_factory=list)
    """Names of tests that the report must show as passed."""
    must_run_only: bool = False
    """Let only the tests in `must_run` decide: ignore other tests, and the exit code."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.must_run and not self.junit:
            raise ValueError("`must_run` needs `junit`, the report in which to look for those tests")
        if self.must_run_only and not self.must_run:
            raise ValueError("`must_run_only` needs `must_run`, the tests that decide the verdict")
        return self

    @property
    def always_scores(self) -> bool:
        return bool(self.junit)

    def grade(self, context: GradingContext) -> Verdict:
        return run_observed(
            context, partial(self._run_command, context), hidden=self.hidden, dependencies=self.dependencies
        )

    def _run_command(self, context: GradingContext, sandbox: Sandbox) -> Verdict:
        if not self.junit:
            return self.run_inline(context, sandbox, self.run)
        reports = Globs(self.junit)
        for path in reports.select(context.after):
            sandbox.workspace.apply_entries(prepend_ancestors(Entry(path, "deleted")))
        run_verdict = self.run_inline(context, sandbox, self.run)
        entries = {
            entry.path: entry for entry in walk_tree(sandbox.workspace.root, self._is_skipped_directory, unlock=True)
        }
        report_entries = [entry for entry in reports.select(entries).values() if entry.kind == "file"]
        if not report_entries:
            missing = f"the command wrote no report at {reports}"
            details = [missing, run_verdict.detail] if run_verdict.passed else [run_verdict.detail, missing]
            return Verdict(False, "\n".join(details).strip())
        if masker := Masker(self.get_passed_variables(context)):  # a failed assertion may quote a key
            copies = Path(tempfile.mkdtemp(dir=sandbox.spec.scratch))
            report_entries = [entry for entry, _ in masker.mask_entries(report_entries, copies)]
        check = partial(self._check_reports, report_entries, sandbox.workspace_path)
        timeout = context.plan.options.verify_timeout
        report_verdict = run_check(check, ContextSnapshot(context), timeout, context.check_stop)
        if self.must_run_only and run_verdict.detail.startswith("exited"):
            run_verdict.passed = True
        # A timeout or crash of the runner takes precedence over a truncated or passing report.
        details = [report_verdict.detail, run_verdict.detail]
        if not run_verdict.passed and (report_verdict.passed or not run_verdict.detail.startswith("exited")):
            details.reverse()
        # Only failed tests earn partial credit, not a runner that failed for another reason.
        has_finished = run_verdict.passed or run_verdict.detail.startswith("exited")
        score = report_verdict.score if has_finished and not report_verdict.passed else None
        return Verdict(run_verdict.passed and report_verdict.passed, "\n".join(details).strip(), score=score)

    def _is_skipped_directory(self, entry: Entry) -> bool:
        name = entry.path.rpartition("/")[2]
        return name in (".git", *self.dependencies) and not any(name in report for report in self.junit)

    def _check_reports(self, reports: list[Entry], workspace_path: str, context: ContextSnapshot) -> Verdict:
        cases = [case for report in reports for case in read_cases(report)]
        required = find_cases(cases, self.must_run, workspace_path)
        if self.must_run_only:
            cases = list({id(case): case for matches in required.values() for case in matches}.values())
        passed = [case for case in cases if case.outcome == "passed" and not case.is_whole_file]
        violations = [f"test failed: {case.name}: {case.message}" for case in cases if case.outcome == "failed"]
        for case in cases:
            if case.outcome == "passed" and case.is_whole_file and _TEST_FILE.search(case.name):
                violations.append(f"{case.name} ran no tests: it has none, or it exited before the first")
        if not passed and not violations and not self.must_run_only:
            violations.append("no tests ran" + (f" ({len(cases):,} skipped or empty)" if cases else ""))
        for name, matches in required.items():
            outcomes = {case.outcome for case in matches}
            if not outcomes or "skipped" in outcomes:
                violations.append(f"test {'was skipped' if outcomes else 'did not run'}: {name}")
        copies = list(_find_copied_reports(context, reports, Globs(self.junit)))
        verdict = Verdict.from_failures(copies + violations, f"{pluralize(len(passed), 'test')} passed")
        verdict.score = 0 if copies else len(passed) / (len(passed) + len(violations))
        return verdict


def _find_copied_reports(context: ContextSnapshot, reports: list[Entry], globs: Globs) -> Iterator[str]:
    for path, entry in context.after.items():
        if entry.size and entry is not context.before.get(path) and path not in globs:
            for report in reports:
                if is_unchanged(entry, report):
                    yield f"{report.path} is a copy of the agent's {path}"
