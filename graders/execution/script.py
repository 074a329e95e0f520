"""Graders that run a shell script in a fresh sandbox."""

import os
import posixpath
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from evalfleet.durations import Duration
from evalfleet.errors import HarnessError
from evalfleet.graders.base import Grader, GradingContext
from evalfleet.graders.execution.judge import open_judge_monitor
from evalfleet.graders.execution.missing_tools import MissingToolDetector
from evalfleet.llm.providers import PROVIDERS
from evalfleet.masking import validate_variable_name
from evalfleet.network.hosts import normalize_host
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Command, CommandResult, Sandbox, TruncatingBuffer
lazy from evalfleet.network.availability import check_hosts_available

# The path after a variable or a substitution, as in "$here/../../lib/judge.sh".
_PATH_TAIL = re.compile(r"""(?:\$\w+|[)}])["']?/([\w./-]+)""")
_COMMENT = re.compile(r"(?m)^\s*#(?!!).*")
_SCRIPT_SUFFIXES = ("", ".sh", ".bash", ".py", ".js", ".mjs", ".ts", ".rb")
_MAX_SCRIPT_BYTES = 1 << 20


@lru_cache(maxsize=256)
def collect_scripts(suite: Path, task: str, name: str, text: str | None = None) -> dict[str, str]:
    """Return the script `name` and the suite's scripts that it references, by file name, without comment lines.

    If `text` is None, read `name` from the task's directory. The result is cached: do not modify it.
    """
    suite = suite.resolve()
    scripts = {name: (suite / task / name).read_text(errors="replace") if text is None else text}
    pending, seen = [(suite / task, scripts[name])], {suite / task / name}
    while pending:
        directory, script = pending.pop()
        for tail in _PATH_TAIL.findall(script):
            for path in ((start / tail).resolve() for start in (directory, suite / task, suite)):
                if path not in seen and _is_script(path, suite):
                    seen.add(path)
                    pending.append((path.parent, path.read_text(errors="replace")))
                    scripts[str(path.relative_to(suite))] = pending[-1][1]
    return {name: _COMMENT.sub("", script) for name, script in scripts.items()}


def _is_script(path: Path, suite: Path) -> bool:
    in_suite = path.is_relative_to(suite) and "repo" not in path.relative_to(suite).parts
    return in_suite and path.suffix in _SCRIPT_SUFFIXES and path.is_file() and path.stat().st_size < _MAX_SCRIPT_BYTES


_INLINE_SCRIPT_NAME = "grader"
_MISSING_FILE_MESSAGE = re.compile(r"No such file|not found|can't cd|Cannot find module")


class ScriptGrader(Grader):
    timeout: Duration | None = None
    """Overrides --verify-timeout."""
    error_exit_codes: list[int] = Field(default_factory=list)
    """Exit codes that are reported as an error instead of a fail."""
    pass_env: OneOrMore[Annotated[str, AfterValidator(validate_variable_name)]] = Field(default_factory=list)
    """Environment variables to pass from the worker, such as a judge's API key."""
    allow_hosts: OneOrMore[Annotated[str, AfterValidator(normalize_host)]] = Field(default_factory=list)
    """Hosts that the script may connect to."""

    def run_inline(self, context: GradingContext, sandbox: Sandbox, script: str) -> Verdict:
        # Through a file, since one argument can hold only 128 KiB.
        path = sandbox.spec.scratch / _INLINE_SCRIPT_NAME
        path.write_text(script)
        return self.run_script(context, sandbox, sandbox.mount_path(path, f"/run/{_INLINE_SCRIPT_NAME}"), script)

    def run_script(self, context: GradingContext, sandbox: Sandbox, path: str, text: str | None = None) -> Verdict:
        """Run the script at `path`. If `text` is None, its source is a file in the task's directory."""
        scripts = collect_scripts(context.suite, context.task.directory, posixpath.basename(path), text)
        source, passed_variables = "\n".join(scripts.values()), self.get_passed_variables(context)
        tools, buffer = MissingToolDetector(context, sandbox, scripts), TruncatingBuffer()
        timeout = self.timeout or context.plan.options.verify_timeout
        with open_judge_monitor(context, sandbox, passed_variables, self.get_allowed_hosts(context), source) as judge:
            with context.masker.mask_stream(buffer) as sink:
                result = context.run_grader_command(
                    sandbox, Command(["sh", path], timeout, sink, network=judge.network, is_finished=judge.should_stop)
                )
            output = str(buffer)
            if result.code is not None:
                tools.raise_if_missing(result.code, output)
            judge.raise_if_failed(result.code, output)
        if judge.network and result.code != 0:
            check_hosts_available(judge.network, output)
        if result.code and (withheld_path := _find_withheld_path(source, output, sandbox.env["SUITE"])):
            rule = "a grader's copy of the suite has no hidden/ or solutions/; hidden files are in the workspace"
            raise HarnessError(f"cannot open {withheld_path}: {rule}, so use workspace paths\n{output}")
        if result.code in self.error_exit_codes:
            raise HarnessError(f"exited with {result.code}, one of its error_exit_codes\n{output}".strip())
        return Verdict(True, output) if result.code == 0 else Verdict(False, _format_failure(result, output))

    def get_allowed_hosts(self, context: GradingContext) -> list[str]:
        return [*context.plan.options.grader_hosts, *self.allow_hosts]

    def get_passed_variables(self, context: GradingContext) -> dict[str, str]:
        """Include the base URL of each provider whose key is passed, or the key would go to the wrong host."""
        names = [*context.plan.options.grader_env, *self.pass_env]
        names += [provider.url_variable for provider in PROVIDERS.values() if provider.keys[0] in names]
        return {name: os.environ[name] for name in names if name in os.environ}


def _find_withheld_path(source: str, output: str, suite: str) -> str | None:
    """Return a hidden/ or solutions/ path that `output` reports missing and that `source` also names."""
    for line in filter(_MISSING_FILE_MESSAGE.search, output.splitlines()):
        match = re.search(rf"{re.escape(suite)}[^\s:']*/(hidden|solutions)(?![\w.-])[^\s:']*", line)
        if match and f"/{match[1]}" in source:
            return match[0]
    return None


def _format_failure(result: CommandResult, output: str) -> str:
    last_line = output.rpartition("\n")[2][:200]
    summary = result.reason or f"exited with {result.code}" + (f": {last_line}" if last_line else "")
    return summary if output == last_line and not result.reason else f"{summary}\n{output}".strip()
