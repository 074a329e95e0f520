"""Creating the subject, the verifier and the floors of a rows run from its parameters."""

import hashlib
import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, get_args
from urllib.parse import urlsplit

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.llm.wire import Sampling, get_wire_format
from evalfleet.producer.bundles.provenance import describe_source
from evalfleet.producer.planning.arguments import (
    get_argv_directory,
    parse_argv,
    require_exactly_one,
    require_prerequisite,
)
from evalfleet.records.plan import Match, OnExit, Prompt, Subject, Verifier
from evalfleet.rows.formats.streams import read_text
from evalfleet.rows.templates import is_template
from evalfleet.rows.verifier import DEFAULT_PROMPT, parse_reply_options, strip_front_matter
from evalfleet.settings import Limits

# evalfleet sets these from the row, or cannot read the reply that they would cause.
_RESERVED_PARAMETERS = ("model", "messages", "input", "system", "instructions", "stream", "background", "n")


def _create_prompt(text: str, path: Path | None) -> Prompt:
    if not text.strip():
        raise UsageError(f"{path} holds no prompt")
    digest = hashlib.sha256(text.encode()).hexdigest()
    if path is None:
        return Prompt(text=text, digest=digest)
    return Prompt(text=text, is_template=is_template(text), **describe_source(path, digest).model_dump())


def parse_parameters(values: str | Sequence[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    """Parse --param. A value is JSON if it parses as JSON, and otherwise text."""
    parameters = dict(values) if isinstance(values, Mapping) else {}
    for item in () if isinstance(values, Mapping) else [values] if isinstance(values, str) else values or ():
        name, separator, text = item.partition("=")
        if not separator or not name.strip():
            raise UsageError(f"--param {item}: write NAME=VALUE, such as top_p=0.9")
        parameters[name.strip()] = text
        with suppress(ValueError):
            parameters[name.strip()] = json.loads(text)
    if reserved := [name for name in parameters if name in _RESERVED_PARAMETERS]:
        raise UsageError(f"--param cannot set `{reserved[0]}`")
    try:
        json.dumps(parameters, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"--param: {error}") from None
    return parameters


def create_model_subject(
    model: str, prompt_path: Path | None, sampling: Sampling, parameters: dict[str, Any], limits: Limits
) -> Subject:
    """`parameters` override the settings from `sampling`, and one that is None removes its setting."""
    merged = get_wire_format(model).build_settings(sampling) | parameters
    settings = {name: value for name, value in merged.items() if value is not None}
    prompt = _create_prompt(read_text(prompt_path, limits), prompt_path) if prompt_path else None
    return Subject(kind="model", model=model, settings=settings, prompt=prompt)


def create_command_subject(
    argv: list[str], directory: Path, hosts: list[str], on_exit: str, *, on_fleet: bool
) -> Subject:
    if on_exit not in get_args(OnExit):
        raise UsageError(f"--on-exit: {format_unknown_name_error('result', on_exit, get_args(OnExit))}")
    cwd = None if on_fleet else _get_local_cwd("--cmd", argv, directory)
    return Subject(kind="cmd", argv=argv, cwd=cwd, allow_hosts=hosts, on_exit=cast(OnExit, on_exit))


def create_mcp_subject(
    target: str | Sequence[str], tool: str | None, argument: str | None, *, on_fleet: bool
) -> Subject:
    subject = Subject(kind="mcp", tool=tool or "search_docs", argument=argument)
    try:
        if isinstance(target, str) and target.startswith(("http://", "https://")):
            if urlsplit(target).password:
                raise UsageError("--mcp: the URL is stored with the run, so give a secret in MCP_BEARER_TOKEN")
            return subject.replace(url=target)
        is_shell_line = isinstance(target, str) and not target.lstrip().startswith("[")
        argv = shlex.split(str(target)) if is_shell_line else parse_argv("--mcp", target)
    except ValueError as error:
        raise UsageError(f"--mcp: {error}") from None
    if on_fleet:
        raise UsageError("on a fleet, --mcp takes a URL that the workers can reach; for stdio, leave out --broker")
    return subject.replace(argv=argv, cwd=_get_local_cwd("--mcp", argv or [""], get_argv_directory(target)))


def _get_local_cwd(flag: str, argv: list[str], directory: Path) -> str:
    """Return `directory`, after checking that `argv` can start there."""
    if not shutil.which(directory / argv[0] if "/" in argv[0] else argv[0]):
        raise UsageError(f"{flag}: '{argv[0]}' is not on PATH, and is not the path of an executable file")
    return str(directory)


def create_verifier(model: str | None, prompt: Path | None, match: str | None, limits: Limits) -> Verifier:
    require_exactly_one({"--verifier-model": model, "--match": match})
    require_prerequisite("--verifier-model", model, {"--verifier": prompt})
    if model is not None:
        get_wire_format(model)
        if prompt is None:
            return Verifier(model=model, prompt=_create_prompt(DEFAULT_PROMPT, None))
        try:
            is_scored, criteria = parse_reply_options(text := read_text(prompt, limits))
        except ValueError as error:
            raise UsageError(f"{prompt}: {error}") from None
        system_prompt = _create_prompt(strip_front_matter(text), prompt)
        return Verifier(model=model, prompt=system_prompt, is_scored=is_scored, criteria=criteria)
    if match not in get_args(Match):
        raise UsageError(f"--match: {format_unknown_name_error('match', match or '', get_args(Match))}")
    return Verifier(match=cast(Match, match))
