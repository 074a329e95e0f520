"""Translation of a `RowsRequest` to the draft of its plan."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.producer.api.requests import Paths, RowsRequest, format_flag_name
lazy from evalfleet.llm.wire import Sampling
lazy from evalfleet.masking import validate_variable_name
lazy from evalfleet.network.hosts import normalize_host
lazy from evalfleet.producer.api.arms import list_arm_requests
lazy from evalfleet.producer.dispatch.dispatcher import Dispatcher
lazy from evalfleet.producer.planning import rows_options
lazy from evalfleet.producer.planning.arguments import (
    ArmError,
    attribute_errors_to_arm,
    get_argv_directory,
    parse_argv,
    parse_names,
    parse_timeout,
    require_exactly_one,
    require_prerequisite,
    split_names,
)
lazy from evalfleet.producer.planning.datasets import RowSelection
lazy from evalfleet.producer.planning.rows_plan import ArmDraft, RowsDraft
lazy from evalfleet.records.plan import GRADING_VERSION, RowsPlan, RunOptions, Subject, Verifier
lazy from evalfleet.rows.columns import ColumnOptions
lazy from evalfleet.rows.inputs import InputOptions
lazy from evalfleet.rows.qrels import BEIR_QUERIES, find_qrels

# A reasoning model can think for minutes. This is also the default of both providers' SDKs.
_MODEL_TIMEOUT_SECONDS = 600
_PROGRAM_TIMEOUT_SECONDS = 120
# The parameters that go with each kind of subject.
_SUBJECT_PARAMETERS = {
    "model": ("prompt", "max_tokens", "temperature", "reasoning_effort", "param"),
    "cmd": ("include", "pass_env", "allow_host", "allow_net", "on_exit"),
    "mcp": ("mcp_tool", "mcp_arg"),
}


def list_models(request: RowsRequest) -> list[str]:
    """Return the values of --model unparsed, since importing the parser would delay the prefetch of their rates."""
    given = [request.model, *(arm.get("model") for arm in request.arms or ())]
    values = (value for item in given for value in (item if isinstance(item, list | tuple) else [item]))
    return [model.strip() for value in values if isinstance(value, str) for model in value.split(",")]


def _check_subject(request: RowsRequest) -> None:
    supplied = request.output_field if request.outputs is None else request.outputs
    require_exactly_one({"--model": request.model, "--cmd": request.cmd, "--mcp": request.mcp, "--outputs": supplied})
    for kind, names in _SUBJECT_PARAMETERS.items():
        given = {format_flag_name(name): getattr(request, name) for name in names}
        require_prerequisite(f"--{kind}", getattr(request, kind), given)


def check_options(request: RowsRequest) -> None:
    supplied = request.outputs or request.output_field
    if not request.arms:
        _check_subject(request)
    require_prerequisite(
        "a subject that is run; in --outputs, give each line an `arm`", not supplied, {"`arms`": request.arms}
    )
    prerequisite = "a subject that is run; in --outputs, repeat an id"
    require_prerequisite(prerequisite, not supplied, {"--trials": request.trials > 1})
    prerequisite = "--outputs or --output-field, since a label is the verdict on an existing output"
    require_prerequisite(prerequisite, supplied, {"--label-field": request.label_field})
    require_prerequisite("--sample", request.sample, {"--sample-seed": request.sample_seed})
    require_prerequisite("--match rank", request.match == "rank", {"--qrels": request.qrels})
    if request.qrels and request.expected_field:
        raise UsageError("give --qrels or --expected-field, not both")


def create_draft(dispatcher: Dispatcher, request: RowsRequest, verifier: Verifier) -> RowsDraft:
    arms = _create_listed_arms(dispatcher, request) if request.arms else list(_iter_arms(dispatcher, request))
    calls_model = verifier.model or any(arm.subject.model for arm in arms)
    default_timeout = _MODEL_TIMEOUT_SECONDS if calls_model else _PROGRAM_TIMEOUT_SECONDS
    return RowsDraft(
        inputs=_create_input_options(request),
        selection=RowSelection(limit=request.limit, sample=request.sample, seed=request.sample_seed),
        outputs=None if request.outputs is None else Path(request.outputs),
        rows=RowsPlan(
            subject=arms[0].subject,
            verifier=verifier,
            grading_version=GRADING_VERSION,
            in_flight=request.jobs,
            per_minute=request.rpm,
            timeout=parse_timeout("--timeout", request.timeout, default_timeout),
        ),
        arms=arms,
        repeats=request.trials,
        k=request.k,
        max_cost=request.max_cost,
    )


def _create_input_options(request: RowsRequest) -> InputOptions:
    path = Path(request.inputs)
    path = path / BEIR_QUERIES if (path / BEIR_QUERIES).is_file() else path
    qrels = None if request.qrels is None else Path(request.qrels)
    if qrels is None and request.match == "rank" and not request.expected_field:
        qrels = find_qrels(path)
    columns = ColumnOptions(
        id=request.id_field,
        input=request.input_field,
        expected=request.expected_field,
        output=request.output_field,
        label=request.label_field,
    )
    return InputOptions(path=path, columns=columns, table=request.table, qrels=qrels)


def _list_paths(paths: Paths) -> list[Path]:
    return list(dict.fromkeys(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths or [])))


def _create_listed_arms(dispatcher: Dispatcher, request: RowsRequest) -> list[ArmDraft]:
    arms: list[ArmDraft] = []
    for index, ((name, arm_request), keys) in enumerate(
        zip(list_arm_requests(request), request.arms or (), strict=True)
    ):
        with attribute_errors_to_arm(index):
            # An arm that names its subject inherits no parameter of another kind of subject.
            kinds = _SUBJECT_PARAMETERS.keys() & keys.keys() or _SUBJECT_PARAMETERS.keys()
            foreign = {
                key for kind, names in _SUBJECT_PARAMETERS.items() if kind not in kinds for key in (kind, *names)
            }
            defaults: dict[str, Any] = {key: getattr(RowsRequest, key) for key in foreign - keys.keys()}
            _check_subject(arm_request := replace(arm_request, **defaults))
            arm, *others = _iter_arms(dispatcher, arm_request)
            if others:
                raise UsageError("an arm has one model and one prompt; list each combination as an arm")
        prompt_name = Path(arm.subject.prompt.path or "").name if arm.subject.prompt else None
        name = name or " ".join(filter(None, [arm.subject.model or arm.subject.kind, prompt_name]))
        if any(earlier.name == name for earlier in arms):
            raise ArmError(index, f"an earlier arm is also called '{name}'; give each arm its own `name`")
        arms.append(replace(arm, name=name))
    return arms


def _iter_arms(dispatcher: Dispatcher, request: RowsRequest) -> Iterator[ArmDraft]:
    pass_env = parse_names("--pass-env", request.pass_env, validate_variable_name)
    options, includes = RunOptions(pass_env=pass_env, allow_net=request.allow_net), _list_paths(request.include)
    if request.model is None:
        subject = _create_subject(request, on_fleet=bool(dispatcher.registry))
        yield ArmDraft(subject=subject, options=options, includes=includes, directory=get_argv_directory(request.cmd))
        return
    models, prompts = split_names(request.model), _list_paths(request.prompt)
    sampling = Sampling(
        temperature=request.temperature or 0, max_tokens=request.max_tokens, reasoning_effort=request.reasoning_effort
    )
    parameters = rows_options.parse_parameters(request.param)
    has_unique_names = len({path.name for path in prompts}) == len(prompts)
    for model, prompt in product(models, list[Path | None](prompts) or [None]):
        subject = rows_options.create_model_subject(model, prompt, sampling, parameters, dispatcher.settings.limits)
        name = model if len(models) > 1 else None
        if prompt and len(prompts) > 1:
            name = f"{model} {prompt.name if has_unique_names else prompt}"
        yield ArmDraft(name=name, subject=subject, options=options, includes=includes)


def _create_subject(request: RowsRequest, *, on_fleet: bool) -> Subject:
    if request.cmd is not None:
        argv, hosts = parse_argv("--cmd", request.cmd), parse_names("--allow-host", request.allow_host, normalize_host)
        return rows_options.create_command_subject(
            argv, get_argv_directory(request.cmd), hosts, request.on_exit or "error", on_fleet=on_fleet
        )
    if request.mcp is not None:
        return rows_options.create_mcp_subject(request.mcp, request.mcp_tool, request.mcp_arg, on_fleet=on_fleet)
    return Subject(kind="outputs")
