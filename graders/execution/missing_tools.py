"""Distinguishing a tool that the worker lacks (an error) from one that the agent failed to provide (a fail).

The agent's code can print anything, so a tool counts only if the suite's scripts call it and it is verified absent.
"""

import posixpath
import re
import shlex
import shutil
from collections.abc import Iterator
from functools import lru_cache

from evalfleet.errors import HarnessError
from evalfleet.graders.base import GradingContext
from evalfleet.sandbox.base import Command, Sandbox, TruncatingBuffer
lazy from evalfleet.graders.shell import extract_commands

_EXEC_FAILURE_CODES = (126, 127)
_SHELL_ERROR = re.compile(r"not found|No such file|bad interpreter|error while loading shared libraries")
# asdf, mise, pyenv and its forks, rustup, Volta.
_VERSION_MANAGER_ERROR = re.compile(
    r"No (preset )?version (is set|installed)|env: version .* is not installed|rustup could not choose|Volta error"
)
_INSTALLED_PROGRAM = re.compile(r"(\./)?([\w.-]+/)*(node_modules/\.bin|\.?venv/bin)/[\w.-]+")
_PROBE_TIMEOUT_SECONDS = 60


def _find_broken_tool(context: GradingContext, sandbox: Sandbox, programs: list[str], output: str) -> str | None:
    """Return an error for the first of `programs` that starts neither on the base nor in `sandbox`."""
    if suspects := list(_list_suspects(context, sandbox, programs, output)):
        with context.open_sandbox(undo=lambda _: True) as base:
            broken = [program for program in suspects if _get_startup_error(base, program)]
        for program in broken:
            if reason := _get_startup_error(sandbox, program):
                return f"`{program}` cannot start on this machine: {reason}"
    return None


def _list_suspects(context: GradingContext, sandbox: Sandbox, programs: list[str], output: str) -> Iterator[str]:
    for program in programs:
        if program.startswith("/"):
            yield program
        elif "/" in program:
            if _INSTALLED_PROGRAM.fullmatch(program) and program.removeprefix("./") in context.before:
                yield program
        elif sandbox.has_program(program):
            location = shutil.which(program, path=sandbox.env["PATH"]) or ""
            if not location.startswith(("/usr/bin/", "/bin/")) or f"{program}: " in output:
                yield program


def _run_probe(sandbox: Sandbox, script: str) -> tuple[int | None, str]:
    output = TruncatingBuffer()
    return sandbox.run(Command(["sh", "-c", script], _PROBE_TIMEOUT_SECONDS, output)).code, str(output)


def _get_startup_error(sandbox: Sandbox, program: str) -> str | None:
    """Return the error of `program --version` and its `#!` line, since a shell omits a missing interpreter's name."""
    name = shlex.quote(program)
    probe = f'{name} --version; code=$?; head -c 200 "$(command -v {name})" 2>&- | grep -a -m 1 "^#!"; exit $code'
    code, message = _run_probe(sandbox, probe)
    if "--version" in message:  # it started, and tried to run its argument
        return None
    return message if code in _EXEC_FAILURE_CODES or (code and _VERSION_MANAGER_ERROR.search(message)) else None


_NAME = r"[\w+][\w.+-]*"
# dash, busybox and bash, then wrapper programs.
_NOT_FOUND = re.compile(
    rf"(?m)(?:\d: (?:exec: )?|(?:env|timeout|xargs|nohup|nice): (?:failed to run command )?\W?)({_NAME})\W?: "
    r"(?:(?:command )?not found|No such file or directory)$"
)
_PYTHON_TOOL = re.compile(r"(?<![^\s;&|(])(?!/workspace)([\w~/.$-]*python[\d.]*) -m (pytest|mypy|ruff|coverage)\b")
_PROBE = r"(?:command -v|which|type|hash)\s+"
_TOOL_TEST = rf"{_PROBE}({_NAME})[^\n;|&]*(?:&\d[^\n;|&]*)?"
_THEN_EXIT = r"(?:(?!\b(?:fi|else|elif)\b)[^}]){0,300}?\bexit [1-9]"
# A script tests for a tool, and exits if it is absent.
_GUARD = re.compile(
    rf"(?m)^{_TOOL_TEST}\|\|\s*(?:exit [1-9]|\{{{_THEN_EXIT})|^if ! {_TOOL_TEST}[;\n]\s*then\b{_THEN_EXIT}"
)
_SETS_PATH = re.compile(r"\bPATH=[^\s;]+")
_NOT_A_FALLBACK = r"""(?:\{|(?:exit|return|echo|printf|false|fail\w*|die)\b|\w+=)"""
# A script that sources the agent's files or puts the workspace on PATH may expect a command from the agent.
_TRUSTS_WORKSPACE = re.compile(
    r"""(?mx)
    (?:^|[;&|(])\s*(?:\.|source)\s+["']?(?:[\w.]|\$\{?PWD|/workspace)
    | \bPATH=\S*(?:PWD|pwd|/workspace|HOME|~)
    | \bPATH=(?:\S*:)?["']?[\w.]
    """
)
_COMMON_TOOLS = set("python python3 node npm npx go cargo java make jq curl git".split())
_SHELL_BUILTINS = set(
    "alias bg break cd command continue declare disown echo eval exec exit export false fg getopts hash jobs kill let "
    "local mapfile popd printf pushd pwd read readarray readonly return set shift shopt source test times trap true "
    "type typeset ulimit umask unalias unset wait".split()
)
# The stub defers to a tool in a directory that the script later appends to PATH.
_STUB_SCRIPT = """#!/bin/sh
PATH=${{PATH#*'{directory}'}}; PATH=${{PATH#:}}
[ -n "$PATH" ] && command -v {tool} >/dev/null && exec {tool} "$@"
echo "sh: 1: {tool}: not found" >&2; : >"$0.called"; exit 127
"""


class MissingToolDetector:
    """Create before a script runs; call `raise_if_missing` afterwards."""

    def __init__(self, context: GradingContext, sandbox: Sandbox, scripts: dict[str, str]) -> None:
        self._context, self._sandbox, self._scripts, self._text = context, sandbox, scripts, "\n".join(scripts.values())
        self._shell_texts = tuple(
            text for name, text in scripts.items() if posixpath.splitext(name)[1] in ("", ".sh", ".bash")
        )
        self._stub_directory = sandbox.spec.scratch / "absent"
        # A script that discards stderr does not report a missing tool, so stubs record the calls.
        self._discards_stderr = "2>" in self._text or "&>" in self._text
        self._absent = list(filter(self._is_missing, self._list_called_tools())) if self._discards_stderr else []
        if self._absent:
            self._stub_directory.mkdir(exist_ok=True)
            directory = sandbox.mount_path(self._stub_directory, "/run/absent", writable=True)
            sandbox.env["PATH"] += f":{directory}"
            for tool in self._absent:
                (self._stub_directory / tool).write_text(_STUB_SCRIPT.format(directory=directory, tool=tool))
                (self._stub_directory / tool).chmod(0o755)

    def raise_if_missing(self, code: int, output: str) -> None:
        """Raise `HarnessError` for a missing or broken tool, even if `code` is 0, as it is for `! rg TODO`."""
        if self._context.task.has_image and code != 0:
            return  # the agent can install and remove any tool of an image
        if tool := next(self._find_missing_tools(code, output), None):
            fix = "install it on the worker and list it under `requires`, or have `setup` install it"
            fix = "install it in the image" if self._context.task.has_image else fix
            raise HarnessError(f"cannot find `{tool}` on PATH; {fix}\n{output}".strip())
        has_error = _SHELL_ERROR.search(output) or _VERSION_MANAGER_ERROR.search(output)
        if self._context.task.has_image or (not has_error and not (self._discards_stderr and code != 0)):
            return
        if error := _find_broken_tool(self._context, self._sandbox, self._list_required_programs(output), output):
            raise HarnessError(f"{error}\nRepair it on the worker, then resume the run.")

    def _list_called_tools(self) -> list[str]:
        return [word for word in _list_programs(self._shell_texts) if re.fullmatch(_NAME, word)]

    def _list_required_programs(self, output: str) -> list[str]:
        """Return the programs with no fallback, and the interpreter of each script that `output` names in an error."""
        programs = [word for word in _list_programs(self._shell_texts) if word[0] != "/" and word not in self._absent]
        programs = [word for word in programs if not self._is_optional(word)]
        failed_scripts = (text for name, text in self._scripts.items() if f"/{name}: " in output)
        return programs + [match[1] for text in failed_scripts if (match := re.match(r"#!\s*(/\S+)", text))]

    def _find_missing_tools(self, code: int, output: str) -> Iterator[str]:
        if "not found" in output or "No such file" in output:
            for tool in dict.fromkeys(_NOT_FOUND.findall(output)):
                if tool in self._absent or (tool in self._list_called_tools() and self._is_missing(tool)):
                    yield tool
        if code == 0:
            return
        yield from (tool for tool in self._absent if (self._stub_directory / f"{tool}.called").exists())
        guarded = (first or second for text in self._shell_texts for first, second in _GUARD.findall(text))
        yield from (tool for tool in guarded if self._is_absent(tool) and not self._is_on_script_path(tool))
        if "No module named" in output and not self._trusts_workspace:
            for python, module in dict.fromkeys(_PYTHON_TOOL.findall(self._text)):
                probe = f"cd / && {python} -c 'import {module}'"
                if f"No module named {module}" in output and _run_probe(self._sandbox, probe)[0] == 1:
                    yield f"{python} -m {module}"

    def _is_on_script_path(self, tool: str) -> bool:
        probe = "\n".join([*_SETS_PATH.findall(self._text), f"command -v {tool}"])
        return "PATH=" in probe and _run_probe(self._sandbox, probe)[0] == 0

    @property
    def _trusts_workspace(self) -> bool:
        return bool(_TRUSTS_WORKSPACE.search(f"{self._text}\nPATH={self._context.task.env.get('PATH', '')}"))

    def _is_missing(self, tool: str) -> bool:
        probe = rf"{_PROBE}{re.escape(tool)}(?![\w.-])"
        return self._is_absent(tool) and not self._is_optional(tool) and not re.search(probe, self._text)

    def _is_optional(self, tool: str) -> bool:
        """Whether every use of `tool` has a fallback."""
        uses = re.findall(rf"(?m)(?<![\w./$-]){re.escape(tool)}(?![\w./=-]).*", self._text)
        return bool(uses) and all(re.search(rf"\|\|\s*+(?!{_NOT_A_FALLBACK})", use) for use in uses)

    def _is_absent(self, tool: str) -> bool:
        definition = rf"(?<![\w.-]){re.escape(tool)}\s*\(\)|function {re.escape(tool)}\b"
        if self._sandbox.has_program(tool) or re.search(definition, self._text):
            return False
        if not self._trusts_workspace:
            return True
        in_workspace = (path.endswith(f"/{tool}") for path in (*self._context.before, *self._context.after))
        return tool in _COMMON_TOOLS and not any(in_workspace)


@lru_cache(maxsize=256)
def _list_programs(scripts: tuple[str, ...]) -> list[str]:
    # Also parse them concatenated, libraries first, to resolve functions that are defined in another script.
    combined = ["\n".join(reversed(scripts))] if len(scripts) > 1 else []
    words = [command.words[0] for script in (*scripts, *combined) for command in extract_commands(script)]
    words += re.findall(rf"(?m)^#!\s*/usr/bin/env\s+({_NAME})", "\n".join(scripts[1:]))
    return [word for word in dict.fromkeys(words) if word and word not in _SHELL_BUILTINS]
