"""`verify`: the task's verify.sh, with its hidden files. Exit 0 passes."""

from pydantic import ValidationInfo, model_validator

from evalfleet.graders.base import GradingContext, get_task_directory
from evalfleet.graders.dependencies.tampering import WorkspaceScriptGrader
from evalfleet.graders.observer.runner import run_observed
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Sandbox
from evalfleet.suites.loader import VERIFY


class VerifyGrader(WorkspaceScriptGrader):
    @model_validator(mode="after")
    def _validate_script(self, info: ValidationInfo) -> VerifyGrader:
        if not (get_task_directory(info) / VERIFY).is_file():
            raise ValueError(f"the task has no {VERIFY}")
        return self

    def grade(self, context: GradingContext) -> Verdict:
        def run_verify_script(sandbox: Sandbox) -> Verdict:
            return self.run_script(context, sandbox, f"{sandbox.env['TASK']}/{VERIFY}")

        return run_observed(context, run_verify_script, hidden=True, dependencies=self.dependencies)
