"""The parameters of each operation. These records declare both the API's keywords and the command line's flags."""

import math
import os
from annotationlib import Format, get_annotations
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from functools import wraps
from inspect import signature
from typing import Annotated, Any, cast

lazy from pydantic import ConfigDict, TypeAdapter, ValidationError

from evalfleet.errors import UsageError
lazy from evalfleet.producer.api.run import Run
lazy from evalfleet.producer.dispatch.status import ProgressCallback
lazy from evalfleet.producer.planning.arguments import list_keywords, split_names
lazy from evalfleet.producer.planning.config_file import apply_config

type Names = str | Sequence[str] | None
"""A list, or one comma-separated string."""
type Time = str | float | None
"""A duration such as "5m", or seconds."""
type Argv = str | Sequence[str] | None
"""A list, or its JSON."""
type RequestParameters = str | Sequence[str] | Mapping[str, Any] | None
"""NAME=JSON items, or a mapping."""
type PathName = str | os.PathLike[str]
type OptionalPath = PathName | None
type Paths = PathName | Sequence[PathName] | None
type Program = PathName | None
"""A path, or the name of a program on PATH."""
type Template = PathName | None
"""A text with a placeholder, or the path of a file that holds one."""
type Words = Sequence[str] | None
type Variables = Mapping[str, str] | Sequence[str] | str | None
"""A mapping, or NAME=VALUE strings."""
type Includes = PathName | Sequence[PathName | Mapping[str, Any]] | None
"""Paths, or mappings with the keys of a task's `include`."""
type Arms = Sequence[Mapping[str, Any]] | None
"""For each arm, its `name` and the parameters that it overrides. The first is the control."""
type RunName = str | Run
type Location = PathName | None
type Baseline = PathName | Run | None
type Callback = ProgressCallback | None


@dataclass(frozen=True)
class Flag:
    """How a field appears on the command line, and its valid range."""

    metavar: str | None
    help: str
    _: KW_ONLY
    names: tuple[str, ...] = ()
    min: int | None = None
    max: int | None = None
    allow_empty: bool = True
    """False where an unset shell variable would silently select a default, such as every task."""
    per_arm: bool = False
    """Whether an item of `arms` may override it."""


_SUITE = Flag("SUITE", "A directory of tasks, or one Harbor task.")
_RUN = Flag("RUN", "A run's id, a unique prefix of it, or `latest`.")


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store: Annotated[
        Location,
        Flag("DIR|s3://BUCKET/PREFIX", "Where runs are stored. [default: $EVALFLEET_STORE, else evalfleet-results]"),
    ] = None
    broker: Annotated[str | None, Flag("redis://HOST:PORT", "The fleet's Redis. [default: $EVALFLEET_BROKER]")] = None


@dataclass(frozen=True, kw_only=True)
class DispatchOptions(StoreOptions):
    detach: Annotated[bool, Flag(None, "Return once the run is enqueued. Needs --broker.")] = False
    on_progress: Callback = None


@dataclass(frozen=True, kw_only=True)
class PoolOptions(DispatchOptions):
    jobs: Annotated[
        int | None,
        Flag(
            "N",
            "Concurrent local trials. [default: by memory for live agents, else the CPU count]",
            names=("-j", "--jobs"),
            min=1,
            max=256,
        ),
    ] = None
    keep: Annotated[bool, Flag(None, "Write a local run's workspaces as plain directories.")] = False
    sandbox_ack: Annotated[bool, Flag(None, "Let live agents run on this machine even without bubblewrap.")] = False


@dataclass(frozen=True, kw_only=True)
class TaskSelection:
    task: Annotated[Names, Flag("IDS", "Only these tasks: names, globs or !exclusions.", allow_empty=False)] = None
    tag: Annotated[Names, Flag("TAG", "Only tasks with one of these tags.", allow_empty=False)] = None


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    rebuild: Annotated[bool, Flag(None, "Ignore cached images and bases, and replace them.")] = False


@dataclass(frozen=True, kw_only=True)
class GraderOptions:
    verify_timeout: Annotated[Time, Flag("TIME", "The timeout of a grader. [default: 3m]")] = None
    grader_env: Annotated[Names, Flag("NAME", "Pass this variable of the worker to graders.")] = None
    grader_host: Annotated[Names, Flag("HOST", "Let graders reach a host.")] = None


@dataclass(frozen=True, kw_only=True)
class VerifierOptions:
    verifier_model: Annotated[str | None, Flag("PROVIDER/NAME", "The model that judges each row.")] = None
    verifier: Annotated[OptionalPath, Flag("FILE", "That model's system prompt. [default: built in]")] = None
    match: Annotated[
        str | None, Flag("HOW", "Grade rows with no model: exact, contains, regex, number, math, json or rank.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    fail_under: Annotated[float | None, Flag("RATE", "Fail only if pass@1 is lower.", min=0, max=1)] = None
    floor: Annotated[Names, Flag("METRIC=VALUE", "Fail only if this is lower, such as score=0.8 or mrr=0.8.")] = None


@dataclass(frozen=True, kw_only=True)
class BudgetOptions:
    max_cost: Annotated[float | None, Flag("USD", "Make no more model calls once this is spent.", min=0)] = None


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions(GateOptions, BudgetOptions):
    trials: Annotated[int, Flag("N", "Trials of each case by each arm.", min=1)] = 1
    k: Annotated[int | None, Flag("K", "The k of pass@k and pass^k. [default: --trials]", min=1)] = None
    baseline: Annotated[Baseline, Flag("RUN|FILE", "Fail only on a regression from this run.")] = None
    max_reruns: Annotated[
        int | None,
        Flag("N", "Reruns of each arm to confirm regressions. [default: its trial count, from 60 to 10,000]", min=0),
    ] = None
    early_stop: Annotated[bool, Flag(None, "Start no more trials once every comparison is decided.")] = False
    allow_mismatch: Annotated[bool, Flag(None, "Compare runs even though their inputs or graders differ.")] = False
    config: Annotated[OptionalPath, Flag("FILE", "Read these flags, and arms, from a YAML file.")] = None
    arms: Arms = None
    dry_run: Annotated[bool, Flag(None, "Print the plan with its expected cost and time, and store nothing.")] = False


@dataclass(frozen=True)
class SuiteRequest(TaskSelection, BuildOptions, ExperimentOptions, GraderOptions, PoolOptions):
    suite: Annotated[PathName, _SUITE]
    _: KW_ONLY
    agent: Annotated[
        Names,
        Flag(
            "A[,B]",
            "claude, codex, copilot, gemini, opencode, octo, command, reference, solution:NAME or noop.",
            per_arm=True,
        ),
    ] = None
    model: Annotated[Names, Flag("M[,N]", "The agent's model.", allow_empty=False, per_arm=True)] = None
    provider: Annotated[
        str | None, Flag("P", "The model's provider, for agents that support several.", per_arm=True)
    ] = None
    ablation: Annotated[
        Names, Flag("a,b", "full, no-agents-md, no-skill, bare, or the suite's own.", allow_empty=False, per_arm=True)
    ] = None
    timeout: Annotated[
        Time, Flag("TIME", "The agent's timeout, unless its task sets one. [default: 20m]", per_arm=True)
    ] = None
    max_turns: Annotated[int | None, Flag("N", "The agent's turn limit.", min=1, per_arm=True)] = None
    max_tokens: Annotated[int | None, Flag("N", "The token limit of each reply.", min=1, per_arm=True)] = None
    max_trial_cost: Annotated[
        float | None, Flag("USD", "End a trial, and grade it, once it has spent this.", min=0, per_arm=True)
    ] = None
    rpm: Annotated[float | None, Flag("N", "Model requests a minute, over the whole fleet.", min=0.001)] = None
    agent_bin: Annotated[Program, Flag("PATH", "A build of the agent to upload and run.", per_arm=True)] = None
    agent_cmd: Annotated[
        Argv, Flag("JSON", "The argv of `command`, with {prompt}, {prompt_file}, {dir} and {model}.", per_arm=True)
    ] = None
    agent_dir: Annotated[
        OptionalPath, Flag("PATH", "Upload a directory for `command`, as {agent_dir} in its argv.", per_arm=True)
    ] = None
    agent_args: Annotated[
        Words, Flag("ARG", "Append an argument to the agent's command.", names=("--agent-arg",), per_arm=True)
    ] = None
    env: Annotated[
        Variables, Flag("NAME=VALUE", "Set a variable for the agent. It is stored: no secrets.", per_arm=True)
    ] = None
    include: Annotated[
        Includes, Flag("PATH", "Upload a file or directory as an include of every task.", per_arm=True)
    ] = None
    prompt_template: Annotated[
        Template, Flag("TEXT|FILE", "The agent's prompt, with {prompt} for the task's.", per_arm=True)
    ] = None
    transcript_format: Annotated[
        str | None, Flag("AGENT", "Parse the output of `command` as this agent's.", per_arm=True)
    ] = None
    pass_env: Annotated[Names, Flag("NAME", "Pass this variable of the worker to the agent.", per_arm=True)] = None
    allow_net: Annotated[bool, Flag(None, "Let the agent reach the public internet.", per_arm=True)] = False


@dataclass(frozen=True)
class CalibrationRequest(TaskSelection, BuildOptions, GraderOptions, PoolOptions):
    suite: Annotated[PathName, _SUITE]


@dataclass(frozen=True)
class RowsRequest(VerifierOptions, ExperimentOptions, DispatchOptions):
    inputs: Annotated[PathName, Flag("INPUTS", "A JSONL, JSON, CSV, TSV, YAML, Parquet or xlsx file of rows.")]
    _: KW_ONLY
    input_field: Annotated[
        str | None, Flag("NAME", "The input's column. [default: a usual name]", allow_empty=False)
    ] = None
    expected_field: Annotated[
        str | None, Flag("NAME", "The expected value's column, or `none`. [default: a usual name]", allow_empty=False)
    ] = None
    id_field: Annotated[
        str | None,
        Flag("NAME", "The id's column, or `none`. [default: id, else a digest of the row]", allow_empty=False),
    ] = None
    table: Annotated[str | None, Flag("NAME", "The worksheet, or the JSON key that holds the rows.")] = None
    qrels: Annotated[OptionalPath, Flag("FILE", "Relevance judgements for --match rank, in BEIR or TREC layout.")] = (
        None
    )
    limit: Annotated[int | None, Flag("N", "Only the first N rows.", min=1)] = None
    sample: Annotated[int | None, Flag("N", "Only a seeded sample of N rows.", min=1)] = None
    sample_seed: Annotated[int, Flag("N", "The seed of --sample.", min=0)] = 0
    model: Annotated[
        Names,
        Flag(
            "PROVIDER/NAME",
            "Test a model: openai/NAME or anthropic/NAME. Repeat it to compare.",
            allow_empty=False,
            per_arm=True,
        ),
    ] = None
    prompt: Annotated[
        Paths, Flag("FILE", "The model's prompt, which may use {{field}}. Repeat it to compare.", per_arm=True)
    ] = None
    temperature: Annotated[
        float | None, Flag("T", "Above 0, each repeat has its own seed. [default: 0]", min=0, per_arm=True)
    ] = None
    reasoning_effort: Annotated[
        str | None, Flag("LEVEL", "Such as low, medium or high.", allow_empty=False, per_arm=True)
    ] = None
    param: Annotated[
        RequestParameters, Flag("NAME=JSON", "Another request parameter, such as top_p=0.9.", per_arm=True)
    ] = None
    max_tokens: Annotated[int | None, Flag("N", "The token limit of the model's reply.", min=1, per_arm=True)] = None
    cmd: Annotated[Argv, Flag("JSON", "Test a program: the input on stdin, the output on stdout.", per_arm=True)] = None
    on_exit: Annotated[
        str | None,
        Flag("error|fail|grade", "The result when --cmd exits non-zero or is killed. [default: error]", per_arm=True),
    ] = None
    mcp: Annotated[Argv, Flag("TARGET", "Test an MCP server's tool: its URL, or its command.", per_arm=True)] = None
    mcp_tool: Annotated[str | None, Flag("NAME", "The tool. [default: search_docs]", per_arm=True)] = None
    mcp_arg: Annotated[
        str | None, Flag("NAME", "Its argument for the input. [default: from its schema]", per_arm=True)
    ] = None
    outputs: Annotated[OptionalPath, Flag("FILE", "Grade existing outputs. A repeated id is a repeated trial.")] = None
    output_field: Annotated[
        str | None, Flag("NAME", "Grade this column of INPUTS, or of --outputs.", allow_empty=False)
    ] = None
    label_field: Annotated[
        str | None, Flag("NAME", "Report agreement with the reference verdicts in this column.", allow_empty=False)
    ] = None
    jobs: Annotated[
        int, Flag("N", "Concurrent calls, over the whole fleet.", names=("-j", "--jobs"), min=1, max=256)
    ] = 16
    rpm: Annotated[
        int | None, Flag("N", "Calls a minute, over the whole fleet.", names=("--rpm", "--requests-per-minute"), min=1)
    ] = None
    timeout: Annotated[Time, Flag("TIME", "The timeout of one call. [default: 10m with a model, else 2m]")] = None
    include: Annotated[Paths, Flag("PATH", "On a fleet, upload this file or directory with --cmd.", per_arm=True)] = (
        None
    )
    pass_env: Annotated[Names, Flag("NAME", "On a fleet, pass this variable of the worker to --cmd.", per_arm=True)] = (
        None
    )
    allow_host: Annotated[Names, Flag("HOST", "On a fleet, let --cmd reach a host.", per_arm=True)] = None
    allow_net: Annotated[bool, Flag(None, "On a fleet, let --cmd reach the public internet.", per_arm=True)] = False


@dataclass(frozen=True)
class RegradeRequest(VerifierOptions, GateOptions, GraderOptions, PoolOptions):
    run: Annotated[RunName, _RUN]
    _: KW_ONLY
    suite: Annotated[OptionalPath, Flag("DIR", "Take the graders from here. [default: the run's suite directory]")] = (
        None
    )
    stored: Annotated[bool, Flag(None, "Use the graders that were stored with the run.")] = False


@dataclass(frozen=True)
class ResumeRequest(BudgetOptions, PoolOptions):
    run: Annotated[RunName, _RUN]


@dataclass(frozen=True)
class CancelRequest(StoreOptions):
    run: Annotated[RunName, _RUN]


@dataclass(frozen=True)
class AddTaskRequest:
    suite: Annotated[PathName, Flag("SUITE", "The suite's directory. It is created if necessary.")]
    _: KW_ONLY
    repo: Annotated[PathName, Flag("PATH", "A git repository. It is only read.")]
    commit: Annotated[Names, Flag("SHA[,SHA]", "Commits that fix a bug, or a range A..B.", allow_empty=False)]
    test_command: Annotated[str, Flag("CMD", "Runs the tests: pytest, Node's runner, or any that writes JUnit XML.")]
    setup: Annotated[str | None, Flag("CMD", "Installs the dependencies, in the parent commit.")] = None
    test_files: Annotated[Names, Flag("GLOB", "Files to hide as tests. Repeatable. [default: by their names]")] = None
    trials: Annotated[
        int | None, Flag("N", "Test runs before and after the fix. [default: 3, or up to 10 if quick]", min=2)
    ] = None
    timeout: Annotated[Time, Flag("TIME", "The timeout of the first test run. [default: 10m]")] = None
    store: Annotated[Location, Flag("DIR", "Accepted like any command's, and unused.")] = None
    broker: Annotated[str | None, Flag("URL", "Accepted like any command's, and unused.")] = None


class _SignatureError(UsageError, TypeError):
    """A keyword is unknown or missing."""


def accept_request[**Parameters, Request, Result](
    request_type: Callable[Parameters, Request],
) -> Callable[[Callable[[Request], Result]], Callable[Parameters, Result]]:
    """Give an operation the signature of `request_type`, and validate each request before the operation gets it."""

    def decorate(operation: Callable[[Request], Result]) -> Callable[Parameters, Result]:
        @wraps(operation)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                given = dict(
                    signature(request_type).bind_partial(*args, **normalize_keywords(request_type, kwargs)).arguments
                )
            except TypeError as error:
                raise _SignatureError(f"{operation.__name__}() {error}") from None
            with merge_config(request_type, given) as parameters:
                try:
                    request = cast("Callable[..., Request]", request_type)(**parameters)
                except TypeError as error:
                    raise _SignatureError(f"{operation.__name__}() {str(error).partition(' ')[2]}") from None
                validate_request(request)
                return operation(request)

        result_type = get_annotations(operation, format=Format.STRING)["return"]
        call.__signature__ = signature(request_type).replace(return_annotation=result_type)  # type: ignore[attr-defined]
        return call

    return decorate


def merge_config(request_type: Any, given: dict[str, Any]) -> AbstractContextManager[dict[str, Any]]:
    """Return a context manager that yields `given`, completed with the keys of its `config` file if it has one."""
    return (
        apply_config(request_type, given) if isinstance(given.get("config"), str | os.PathLike) else nullcontext(given)
    )


def normalize_keywords(request_type: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Rename each keyword that is another spelling of a flag, such as `agent_arg`, to its field."""
    names = {keyword: field.name for field in fields(request_type) for keyword in list_keywords(field)}
    normalized = {names.get(keyword, keyword): value for keyword, value in keywords.items()}
    if len(normalized) < len(keywords):
        raise UsageError(f"two of {', '.join(keywords)} are the same parameter; remove one")
    return normalized


def format_flag_name(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def validate_request(request: Any) -> None:
    for field in fields(request):
        value, name = getattr(request, field.name), format_flag_name(field.name)
        if value is field.default:
            continue
        annotation: Any = field.type
        flag = next(iter(getattr(annotation, "__metadata__", ())), Flag(None, ""))
        try:
            TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value, strict=True)
        except ValidationError as error:
            raise UsageError(f"{field.name}: {error.errors()[0]['msg']}, not {type(value).__name__}") from None
        if flag.min is not None and not (math.isfinite(value) and flag.min <= value <= (flag.max or math.inf)):
            limits = f"from {flag.min} to {flag.max}" if flag.max else f"of at least {flag.min}"
            raise UsageError(f"{name}: give a number {limits}, not {value}")
        if not flag.allow_empty and not split_names(value):
            raise UsageError(f"{name} names nothing; give a value, or omit it")
