"""Parsing what an arm may change about its agent: arguments, variables, includes and the prompt."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalfleet.errors import UsageError
from evalfleet.llm.providers import PROVIDERS
from evalfleet.masking import is_credential
from evalfleet.producer.planning.arguments import RelativeArgv, parse_argv
from evalfleet.records.task import Include
from evalfleet.runs.arms import PROMPT_PLACEHOLDER
from evalfleet.settings import Limits
from evalfleet.suites.yaml_file import explain_validation_error
from evalfleet.workers.agents.launch_probe import find_script_index
lazy from evalfleet.rows.formats.streams import read_text

# A shorter value under a name such as USE_AUTH or CACHE_KEY is a setting.
_MIN_SECRET_LENGTH = 8


def parse_agent_command(value: str | Sequence[str]) -> list[str]:
    """Return the argv of --agent-cmd. The program and the script of a --config file's become absolute paths."""
    argv = parse_argv("--agent-cmd", value)
    if isinstance(value, RelativeArgv):
        script_index = find_script_index(argv)
        for index in ([0] if "/" in argv[0] else []) + ([script_index] if script_index else []):
            if os.path.isfile(path := value.directory / argv[index]):
                argv[index] = os.path.normpath(path)
            elif os.path.isfile(argv[index]):  # it would be uploaded in place of the missing file
                raise UsageError(f"--agent-cmd: {path} does not exist; paths are relative to the --config file")
    return argv


def parse_agent_arguments(arguments: Sequence[str] | None) -> list[str]:
    for argument in arguments or ():
        if "\0" in argument:
            raise UsageError("--agent-arg: an argument cannot contain a NUL character; remove it")
        if is_credential("", argument) or is_credential("", argument.partition("=")[2]):
            raise UsageError("--agent-arg: one looks like a credential, and arguments are stored; use `pass_env`")
    return list(arguments or ())


def split_variables(value: Mapping[str, str] | Sequence[str] | str | None) -> dict[str, str]:
    """Return the variables of a mapping, or of NAME=VALUE strings."""
    if isinstance(value, Mapping):
        return dict(value)
    variables: dict[str, str] = {}
    for assignment in [value] if isinstance(value, str) else value or ():
        name, separator, text = assignment.partition("=")
        if not separator:
            raise UsageError("--env: write NAME=VALUE, or pass a variable of the worker with --pass-env NAME")
        if variables.setdefault(name, text) != text:
            raise UsageError(f"--env: {name} is given two values; to compare them, use `arms` in a --config file")
    return variables


def parse_variables(value: Mapping[str, str] | Sequence[str] | str | None, passed_names: list[str]) -> dict[str, str]:
    """Return the variables of --env. Raise `UsageError` for a secret, or for one that another source would override."""
    variables, providers = split_variables(value), PROVIDERS.values()
    for name, text in variables.items():
        if not (name.isascii() and name.isidentifier()) or "\0" in text:
            raise UsageError("--env: a name has only letters, digits and underscores, and a value has no NUL character")
        is_key = any(name in provider.keys for provider in providers)
        if is_key or (len(text) >= _MIN_SECRET_LENGTH and is_credential(name, text)):
            raise UsageError(
                f"--env: {name} looks like a credential, and these values are stored with the run; "
                f"set it where the trials run, and name it in `pass_env` (--pass-env {name})"
            )
        if any(name == provider.url_variable for provider in providers):
            raise UsageError(f"--env: {name} is read with its key; set it where the trials run")
        if name in passed_names:
            raise UsageError(f"--env: {name} is also in `pass_env`; remove one")
    return variables


def parse_prompt_template(value: str | os.PathLike[str] | None, limits: Limits) -> str | None:
    """Return the template that `value` is, or that the file at `value` holds."""
    if value is None or (isinstance(value, str) and PROMPT_PLACEHOLDER.search(value)):
        return value
    if not os.path.isfile(value):
        raise UsageError(f"--prompt-template: {os.fspath(value)!r:.200} is neither a file nor a text with {{prompt}}")
    if not PROMPT_PLACEHOLDER.search(template := read_text(Path(value), limits)):
        raise UsageError(f"--prompt-template: {value} lacks {{prompt}}, which stands for the task's prompt")
    return template


def parse_includes(value: Any) -> list[Include]:
    """Return the includes of --include, each a path or the keys of a task's `include`, with absolute paths."""
    includes: dict[str, Include] = {}
    for item in [value] if isinstance(value, str | os.PathLike) else value or ():
        try:
            include = Include.model_validate(item if isinstance(item, Mapping) else {"from": os.fspath(item)})
        except ValidationError as error:
            keys, problem = explain_validation_error(error, Include)
            raise UsageError(f"--include: {'.'.join(map(str, keys))}: {problem}") from None
        if not include.source or not os.path.exists(source := os.path.abspath(os.path.expanduser(include.source))):
            raise UsageError(f"--include: '{include.source}' does not exist")
        if not (name := include.name or os.path.basename(source)) or name in includes:
            raise UsageError(f"--include: '{name}' is a duplicate or invalid name; set `as` in a --config file")
        includes[name] = include.model_copy(update={"source": source, "name": name})
    return list(includes.values())
