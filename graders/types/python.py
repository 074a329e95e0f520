"""`python`: a function from the suite, called in the sandbox by python_runner.py."""

import ast
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, StrictBool, ValidationError, ValidationInfo, model_validator

from evalfleet.base_models import StrictModel
from evalfleet.durations import Duration
from evalfleet.errors import HarnessError
from evalfleet.graders.answers import get_final_answer, read_transcript
from evalfleet.graders.base import GradingContext, get_suite_directory, get_task_directory
from evalfleet.graders.dependencies.tampering import DependencyAwareGrader, TamperingFilter
from evalfleet.graders.files.contents import is_unchanged
from evalfleet.graders.files.globs import Globs
from evalfleet.records.base import Signals
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Command, Sandbox, TruncatingBuffer
from evalfleet.store import layout

_RUNNER = (Path(__file__).parents[1] / "execution/python_runner.py").resolve()


class _RunnerReply(StrictModel):
    passed: StrictBool = False
    detail: str = ""
    signals: Signals = Field(default_factory=dict)
    score: float | None = Field(None, ge=0, le=1, strict=True)
    error: str | None = None


class PythonGrader(DependencyAwareGrader):
    file: str
    """Relative to the task's directory, or else to the suite's."""
    function: str = "grade"
    hidden: bool = False
    timeout: Duration | None = None
    settings: dict[str, Any] = Field(default_factory=dict, alias="with")
    """Passed to the function as `trial.settings`."""
    _relative_path: Path = PrivateAttr()

    @model_validator(mode="after")
    def _validate_function(self, info: ValidationInfo) -> Self:
        suite = get_suite_directory(info).resolve()
        candidates = ((directory / self.file).resolve() for directory in (get_task_directory(info), suite))
        path = next((path for path in candidates if path.is_file() and path.is_relative_to(suite)), None)
        if path is None:
            raise ValueError(f"{self.file} is not a file in the task's directory or the suite's")
        self._relative_path = path.relative_to(suite)
        if {"hidden", "solutions"} & set(self._relative_path.parts):
            raise ValueError(f"graders cannot see a hidden/ or solutions/ directory; move {self.file} beside task.yaml")
        try:
            module = ast.parse(path.read_bytes(), self.file)
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"{self.file} does not parse: {error}") from None
        if self.function not in (node.name for node in module.body if isinstance(node, ast.FunctionDef)):
            raise ValueError(f"{self.file} has no `def {self.function}(trial)`")
        return self

    def grade(self, context: GradingContext) -> Verdict:
        tampering, reply, output = TamperingFilter(context, self.dependencies), bytearray(), TruncatingBuffer()
        with context.open_sandbox(hidden=self.hidden, undo=tampering) as sandbox:
            # -I keeps the agent's files from shadowing modules.
            runner, grader = (
                sandbox.mount_path(_RUNNER, "/run/grader.py"),
                f"{sandbox.env['SUITE']}/{self._relative_path}",
            )
            argv = [sandbox.mount_program(sys.executable), "-I", "-B", runner, grader, self.function]
            timeout = self.timeout or context.plan.options.verify_timeout
            with context.masker.mask_stream(output) as stderr:
                stdin = self._write_trial(context, sandbox)
                result = context.run_grader_command(sandbox, Command(argv, timeout, reply.extend, stderr, stdin=stdin))
        if result.code != 0 or not reply:
            reason = result.reason or f"exited with {result.code} before {self.function}() returned"
            return tampering.annotate_verdict(Verdict(False, f"{reason}\n{output}".strip(), score=0))
        try:
            parsed = _RunnerReply.model_validate(json.loads(reply))
        except (ValidationError, ValueError) as error:
            raise HarnessError(f"{self.file} returned an unreadable verdict: {error}") from None
        if parsed.error is not None:
            raise HarnessError(f"{self.file}: {parsed.error}\n{output}".strip())
        detail = parsed.detail or ("" if parsed.passed else f"{self.function}() in {self.file} returned False")
        verdict = Verdict(parsed.passed, f"{detail}\n{output}".strip(), parsed.signals, parsed.score)
        return tampering.annotate_verdict(verdict)

    def _write_trial(self, context: GradingContext, sandbox: Sandbox) -> Path:
        """Write the runner's input files, and return the one to use as its stdin."""
        logs = sandbox.spec.scratch / "trial"
        logs.mkdir()
        with (logs / "events").open("w") as events:
            events.writelines(f"{json.dumps(asdict(event))}\n" for event in read_transcript(context))
        calls = context.get_file(layout.CLI_LOG)
        shutil.copyfile(calls, logs / "calls") if calls else (logs / "calls").touch()
        assert sandbox.spec.base is not None
        old, new = map(Globs(["**"]).select, (context.before, context.after))
        trial = {
            "task": context.task.name,
            "prompt": context.evidence.prompt,
            "answer": get_final_answer(context).text,
            "settings": self.settings,
            "changed": sorted(path for path in old | new if not is_unchanged(old.get(path), new.get(path))),
            "workspace": sandbox.workspace_path,
            "before": sandbox.mount_path(sandbox.spec.base, "/run/before"),
            "_logs": sandbox.mount_path(logs, "/run/trial"),
        }
        (logs / "trial.json").write_text(json.dumps(trial))
        return logs / "trial.json"
