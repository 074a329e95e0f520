"""Detection of a `command` agent that could not start, by running it again without a model.

The start-up hooks in hooks/ append each uncaught import error to a file, so a printed traceback is ignored.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from evalfleet.filesystem.trees import walk_tree
from evalfleet.llm.json_object import JsonObject, parse_object
from evalfleet.records.evidence import AgentReport
from evalfleet.sandbox.base import Command, Sandbox, TruncatingBuffer
from evalfleet.workers.agents.base import Attempt

_INTERPRETER = re.compile(r"python[\d.]*|sh|bash|node|ruby|perl")
_FIRST_COMMAND = re.compile(r"\s*(?:exec +)?([\w./+][\w./+-]*)(?=\s|;|$)(?!\s*\()")


def find_script_index(argv: list[str]) -> int | None:
    """Return the index of an interpreter's script, module or inline code, as in `env A=1 python3 -u agent.py`."""
    indices = [index for index, word in enumerate(argv) if not re.match(r"-|\w+=|(.*/)?env$", word)]
    return indices[1] if len(indices) > 1 and _INTERPRETER.fullmatch(os.path.basename(argv[indices[0]])) else None


def build_existence_check(argv: list[str], exit_code: int) -> tuple[str, list[str]] | None:
    """Return the script or first shell command of `argv`, and a command that exits non-zero if it is missing."""
    if (index := find_script_index(argv)) is None:
        return None
    previous = os.path.basename(argv[index - 1])
    is_shell = any(os.path.basename(word) in ("sh", "bash") for word in argv[:index])
    if is_shell and re.fullmatch(r"-[a-z]*c", previous):
        command = _FIRST_COMMAND.match(argv[index])
        if command and exit_code == 127:  # the same shell and flags, for the same builtins and PATH
            return command[1], [*argv[:index], f"command -v {command[1]}"]
    elif _INTERPRETER.fullmatch(previous) or (is_shell and re.fullmatch(r"-[eux]+", previous)):
        return argv[index], ["/bin/sh", "-c", 'test -e "$1" || command -v "$1"', "sh", argv[index]]
    return None


_HOOK_DIRECTORY = Path(__file__).with_name("hooks")
_REPORT_FILE = "reports.jsonl"
_MAX_REPORT_BYTES = 1 << 20
_TIMEOUT_MARGIN_SECONDS = 30
# A failed exec has no channel but the launcher's stderr.
_EXEC_FAILURE = re.compile(r"(sandbox|bwrap|(/usr/bin/)?env): [^\n]*")
_SEARCH_PATH_VARIABLE = re.compile(r"(PYTHON|NODE_|LD_LIBRARY_)PATH|PYTHONHOME|NODE_OPTIONS")


def find_launch_failure(
    attempt: Attempt, report: AgentReport, build_argv: Callable[[Sandbox], list[str]]
) -> str | None:
    """Return why the agent's program cannot start, or None. The probe's sandbox has no network and no keys."""
    timeout = 2 * report.seconds + _TIMEOUT_MARGIN_SECONDS
    with attempt.context.open_sandbox(attempt.task, attempt.base) as sandbox:
        for name, value in attempt.passed_variables.items():
            sandbox.env[name] = value if _SEARCH_PATH_VARIABLE.fullmatch(name) else attempt.masker.mask_text(value)
        argv = build_argv(sandbox)
        if check := build_existence_check(argv, report.exit_code or 0):
            name, check_argv = check
            if sandbox.run(Command(check_argv, timeout, TruncatingBuffer())).code:
                return f"{name} was not found"
        hook_directory, output = sandbox.spec.scratch / "probe", TruncatingBuffer()
        argv = _install_hooks(sandbox, hook_directory, argv)
        exit_code = sandbox.run(Command(argv, timeout, output)).code
        if exit_code != report.exit_code:  # not the same failure
            return None
        if exit_code in (126, 127) and _EXEC_FAILURE.fullmatch(str(output)):
            return str(output)
        for failure in _read_reports(hook_directory):
            if _is_in_agent_code(failure, sandbox):
                return failure.get_str("message")
    return None


def _install_hooks(sandbox: Sandbox, hook_directory: Path, argv: list[str]) -> list[str]:
    """Return `argv`, changed so that a PYTHONPATH that it assigns keeps the hook."""
    hook_directory.mkdir()
    shutil.copyfile(_HOOK_DIRECTORY / "sitecustomize.py.txt", hook_directory / "sitecustomize.py")
    shutil.copyfile(_HOOK_DIRECTORY / "preload.js", hook_directory / "preload.cjs")
    shared_path = sandbox.mount_path(hook_directory, "/run/probe", writable=True)
    sandbox.env["PYTHONPATH"] = ":".join(filter(None, [shared_path, sandbox.env.get("PYTHONPATH")]))
    sandbox.env["NODE_OPTIONS"] = f'--require "{shared_path}/preload.cjs" {sandbox.env.get("NODE_OPTIONS", "")}'
    return [re.sub(r"\bPYTHONPATH=", lambda match: f"{match[0]}{shared_path}:", word) for word in argv]


def _read_reports(hook_directory: Path) -> Iterator[JsonObject]:
    for entry in walk_tree(hook_directory, lambda entry: entry.path != _REPORT_FILE, unlock=True):
        if entry.kind == "file" and entry.size < _MAX_REPORT_BYTES:
            yield from filter(None, map(parse_object, entry.read().splitlines()))


def _is_in_agent_code(failure: JsonObject, sandbox: Sandbox) -> bool:
    """Return whether the import involves no workspace file and, in a child interpreter, an uploaded file."""
    files = [PurePosixPath(name) for name in failure.get_strs("files")]
    if any(file.is_relative_to(sandbox.workspace_path) for file in files):
        return False
    include_directory = sandbox.env.get("INCLUDE")
    is_uploaded = include_directory is not None and any(file.is_relative_to(include_directory) for file in files)
    return is_uploaded or not failure.get_bool("nested")
