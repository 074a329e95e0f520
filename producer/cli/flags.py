"""Typer parameters: those that several commands share, and those derived from the API's request records."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from evalfleet.producer.api import DEFAULT_STORE as DEFAULT_STORE
from evalfleet.producer.api import requests
from evalfleet.producer.cli import completion

_CLI_TYPES: dict[object, object] = {
    **dict.fromkeys((requests.Names, requests.Words, requests.Variables, requests.Includes), list[str] | None),
    requests.RequestParameters: list[str] | None,
    requests.Paths: list[Path] | None,
    requests.PathName: Path,
    requests.OptionalPath: Path | None,
    requests.RunName: str,
    **dict.fromkeys((requests.Time, requests.Argv, requests.Location, requests.Baseline), str | None),
    **dict.fromkeys((requests.Program, requests.Template), str | None),
}
_COMPLETIONS: dict[str, Callable[..., list[str]]] = {
    "run": completion.complete_run,
    "baseline": completion.complete_run,
    "agent": completion.complete_agent,
    "task": completion.complete_task,
    "tag": completion.complete_tag,
    "ablation": completion.complete_ablation,
}


def _annotate_field(field: Field[Any]) -> Any:
    """Return the Typer annotation of a request's field."""
    annotation: Any = field.type
    cli_type, flag = _CLI_TYPES.get(annotation.__origin__, annotation.__origin__), annotation.__metadata__[0]
    settings: dict[str, Any] = {
        "metavar": flag.metavar,
        "help": flag.help,
        "autocompletion": _COMPLETIONS.get(field.name),
    }
    if not field.kw_only:
        return Annotated[cli_type, Argument(**settings)]
    settings |= {"min": flag.min, "max": flag.max, "callback": None if flag.allow_empty else _reject_empty}
    return Annotated[cli_type, Option(*flag.names or [requests.format_flag_name(field.name)], **settings)]


def _reject_empty[Values: (str, list[str] | None)](values: Values) -> Values:
    if values is not None and values != [] and not "".join(values).strip(", "):
        raise BadParameter("it names nothing; give a value, or omit it")
    return values


def _get_parameter(request_type: Any, name: str) -> Any:
    return _annotate_field(next(field for field in fields(request_type) if field.name == name)).__metadata__[0]


def accept_flags(request_type: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a parameter for each flag of `request_type`, and `as_json`.

    It receives them as keywords. One that was not given has its value from the --config file, or else its default.
    """
    by_name, keyword = {field.name: field for field in fields(request_type)}, inspect.Parameter.KEYWORD_ONLY
    flag_fields = [
        field
        for base in request_type.__mro__  # the command's own flags first
        for name in inspect.get_annotations(base)
        if (field := by_name.get(name)) and hasattr(field.type, "__metadata__")
    ]
    defaults = {field.name: field.default for field in flag_fields if field.default is not MISSING}
    # The file may hold an argument that is otherwise required.
    argument_default = None if "config" in by_name else inspect.Parameter.empty
    parameters = [
        inspect.Parameter("context", keyword, annotation=Context),
        *(
            inspect.Parameter(
                field.name,
                keyword,
                annotation=_annotate_field(field),
                default=defaults.get(field.name, argument_default),
            )
            for field in flag_fields
        ),
        inspect.Parameter("as_json", keyword, annotation=Json, default=False),
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def call(*, context: Context, as_json: bool, **options: Any) -> None:
            given = {name: value for name, value in options.items() if _is_given(context, name)}
            with requests.merge_config(request_type, given) as merged:
                if missing := options.keys() - defaults.keys() - merged.keys():
                    context.fail(f"Missing argument '{min(missing).upper()}'.")
                command(**defaults | merged, as_json=as_json)

        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _is_given(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


SuitePath = Annotated[Path, _get_parameter(requests.SuiteRequest, "suite")]
RunName = Annotated[str, _get_parameter(requests.ResumeRequest, "run")]
TaskIds = Annotated[list[str] | None, _get_parameter(requests.TaskSelection, "task")]
Tags = Annotated[list[str] | None, _get_parameter(requests.TaskSelection, "tag")]
SandboxAck = Annotated[bool, _get_parameter(requests.PoolOptions, "sandbox_ack")]
AllowMismatch = Annotated[bool, _get_parameter(requests.ExperimentOptions, "allow_mismatch")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and nothing else.")]
StoreUrl = Annotated[
    str,
    Option(
        "--store",
        envvar="EVALFLEET_STORE",
        callback=_reject_empty,
        metavar="DIR|s3://BUCKET/PREFIX",
        help="Where runs are stored.",
    ),
]
_BROKER = Option("--broker", envvar="EVALFLEET_BROKER", metavar="redis://HOST:PORT", help="The fleet's Redis.")
Broker = Annotated[str | None, _BROKER]
RequiredBroker = Annotated[str, _BROKER]
# Scripts pass the same --store and --broker to every command, so commands that need neither accept them.
UnusedStore = Annotated[str | None, Option("--store", hidden=True)]
UnusedBroker = Annotated[str | None, Option("--broker", hidden=True)]
