"""`http`: build the finished app, start it, and check its pages and their links."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field, model_validator

from evalfleet.base_models import StrictModel
from evalfleet.durations import Duration
from evalfleet.errors import HarnessError
from evalfleet.graders.base import GradingContext
from evalfleet.graders.dependencies.tampering import TamperingFilter, WorkspaceScriptGrader
from evalfleet.graders.dev_loop.preset import format_port_variable
from evalfleet.graders.execution.judge import open_judge_monitor
from evalfleet.graders.execution.missing_tools import MissingToolDetector
from evalfleet.graders.types.dev_loop import find_preset
from evalfleet.network.ports import LOOPBACK_ADDRESS, choose_port
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Command, Sandbox, TruncatingBuffer
lazy from evalfleet.network.availability import check_hosts_available

_PROBE_SCRIPT = Path(__file__).parents[1] / "execution/http_probe.py"
UrlPath = Annotated[str, Field(pattern=r"^/")]


class Page(StrictModel):
    path: UrlPath
    status: int = 200
    """The expected status, after redirects within the app."""
    contains: OneOrMore[str] = Field(default_factory=list)
    """Required visible text. In HTML, comments, scripts, styles and the title do not count."""
    links: OneOrMore[UrlPath] = Field(default_factory=list)
    """Paths that the page must link to. Each must load."""


class HttpGrader(WorkspaceScriptGrader):
    build: str | None = None
    start: str | None = None
    """Serves the app on $PORT. Default, with `build`: the `serve` of the task's dev-loop preset."""
    pages: list[Page] = Field(default_factory=lambda: [Page(path="/")], min_length=1)
    start_timeout: Duration = 30.0
    """The time allowed for the app to open its port."""

    @model_validator(mode="after")
    def _validate_keys(self) -> HttpGrader:
        if self.gating and not self.start:
            raise ValueError("a gating http grader needs `start`, the command that serves the app on $PORT")
        return self

    def grade(self, context: GradingContext) -> Verdict:
        preset, port = find_preset(context.task, context.suite), choose_port(context.task.env)
        scripts = {"build": self.build, "start": self.start}
        if not self.start:
            if preset is None or preset.serve is None:
                raise HarnessError("give this grader `start`, the command that serves the app on $PORT")
            scripts = {"build": self.build or preset.serve.build, "start": preset.serve.start}
        tampering = TamperingFilter(context, self.dependencies)
        with context.open_sandbox(undo=tampering) as sandbox:
            sandbox.env["PORT"] = format_port_variable(preset, port)
            verdict = self._run_probe(context, sandbox, port, {name: text or "" for name, text in scripts.items()})
        return tampering.annotate_verdict(verdict)

    def _run_probe(self, context: GradingContext, sandbox: Sandbox, port: int, scripts: dict[str, str]) -> Verdict:
        """The app's loopback is private to its sandbox, so the client runs there too."""
        directory = sandbox.spec.scratch / "http"
        directory.mkdir()
        job = {"host": LOOPBACK_ADDRESS, "port": port, **self.model_dump(include={"pages", "start_timeout"})}
        for name, text in {**scripts, "job.json": json.dumps(job), "probe.py": _PROBE_SCRIPT.read_text()}.items():
            (directory / name).write_text(text, encoding="utf-8")
        job_path, report, output = sandbox.mount_path(directory, "/run/http"), bytearray(), TruncatingBuffer()
        argv = [sandbox.mount_program(os.path.realpath(sys.executable)), "-I", "-S", f"{job_path}/probe.py"]
        tools = MissingToolDetector(context, sandbox, scripts)
        masker, timeout = context.masker, self.timeout or context.plan.options.verify_timeout
        variables, hosts = self.get_passed_variables(context), self.get_allowed_hosts(context)
        with open_judge_monitor(context, sandbox, variables, hosts) as judge:
            with masker.mask_stream(report.extend) as stdout, masker.mask_stream(output) as stderr:
                probe = context.run_grader_command(
                    sandbox, Command(argv, timeout, stdout, stderr, network=judge.network)
                )
            judge.raise_if_failed(probe.code, str(output))
        if probe.code is None or probe.code > 128:
            return Verdict(False, f"{probe.reason or 'the app terminated the page check'}\n{output}".strip())
        if probe.code:
            raise HarnessError(f"the page check could not run\n{output}")
        result = json.loads(report.splitlines()[-1])
        if result["code"] and result["code"] in self.error_exit_codes:
            raise HarnessError(f"{result['step']} exited with {result['code']}, one of its error_exit_codes\n{output}")
        if result["step"] in scripts:
            tools.raise_if_missing(result["code"] or 1, str(output))
        if not result["failures"]:
            return Verdict(True, f"served {', '.join(page.path for page in self.pages)}")
        if judge.network:
            check_hosts_available(judge.network, str(output))
        return Verdict(False, "\n".join([*result["failures"], str(output)]).strip())
