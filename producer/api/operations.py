"""The operations that start, regrade, resume and cancel runs."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.producer.api import DEFAULT_STORE, rows_draft
from evalfleet.producer.api.requests import (
    CalibrationRequest,
    CancelRequest,
    DispatchOptions,
    ExperimentOptions,
    GraderOptions,
    PoolOptions,
    RegradeRequest,
    ResumeRequest,
    RowsRequest,
    SuiteRequest,
    VerifierOptions,
    accept_request,
)
from evalfleet.producer.dispatch.start_lock import acquire_start_lock, open_start_scope
from evalfleet.producer.planning.rates import prefetch_rates
lazy from evalfleet.masking import validate_variable_name
lazy from evalfleet.network.hosts import normalize_host
lazy from evalfleet.producer.api.arms import create_suite_arms
lazy from evalfleet.producer.api.dry_run import DryRun, DryRunDispatcher
lazy from evalfleet.producer.api.run import Run, RunInterrupted, get_broker_url, get_run_name, get_store_url
lazy from evalfleet.producer.dispatch.dispatcher import Dispatcher
lazy from evalfleet.producer.dispatch.following import check_not_running
lazy from evalfleet.producer.planning import agent_options, comparison, regrade, rows_options, rows_plan, suite_plan
lazy from evalfleet.producer.planning.arguments import (
    parse_names,
    parse_timeout,
    require_prerequisite,
    split_names,
)
lazy from evalfleet.producer.planning.calibration import create_calibration_arms
lazy from evalfleet.producer.planning.early_stop import limit_to_source, plan_early_stop
lazy from evalfleet.producer.planning.floors import parse_floors
lazy from evalfleet.records.plan import Gate, Plan, RunOptions
lazy from evalfleet.records.results import Results
lazy from evalfleet.runs.lookup import find_run
lazy from evalfleet.settings import Settings, load_settings
lazy from evalfleet.store import layout

logger = logging.getLogger(__name__)


@accept_request(SuiteRequest)
@open_start_scope()
def run_suite(request: SuiteRequest) -> Run:
    """Run a suite's tasks with one or more agents, and return the run once it ends."""
    suite = suite_plan.read_suite(Path(request.suite))
    tasks = suite_plan.select_tasks(suite, split_names(request.task), split_names(request.tag))
    suite = suite_plan.add_includes(suite, agent_options.parse_includes(request.include))
    created = create_suite_arms(suite, request, _create_agent_options)
    options, dispatcher = _apply_grader_options(created.options, request), _open_dispatcher(request)
    draft = suite_plan.draft_plan(suite, tasks, created.arms, options, dispatcher.settings.limits)
    acquire_start_lock(dispatcher.store)
    plan = suite_plan.upload_suite(
        dispatcher.store,
        suite,
        draft.replace(repeats=request.trials, k=request.k or request.trials, rebuild=request.rebuild, rpm=request.rpm),
        created.includes,
    )
    plan = _apply_experiment_options(dispatcher, plan, request)
    return _execute(dispatcher, dispatcher.start_run, plan, keep=request.keep)


@accept_request(CalibrationRequest)
@open_start_scope()
def calibrate_suite(request: CalibrationRequest) -> Run:
    """Run `noop` and every solution. The run's `exit_code` is 0 if each got the verdict that its task declares."""
    suite = suite_plan.read_suite(Path(request.suite))
    tasks = suite_plan.select_tasks(suite, split_names(request.task), split_names(request.tag))
    arms, options = create_calibration_arms(tasks), _apply_grader_options(RunOptions(), request)
    dispatcher = _open_dispatcher(request)
    draft = suite_plan.draft_plan(suite, tasks, arms, options, dispatcher.settings.limits)
    acquire_start_lock(dispatcher.store)
    plan = suite_plan.upload_suite(dispatcher.store, suite, draft.replace(kind="calibration", rebuild=request.rebuild))
    return _execute(dispatcher, dispatcher.start_run, plan, keep=request.keep)


@accept_request(RowsRequest)
@open_start_scope()
def run_rows(request: RowsRequest) -> Run:
    """Run a model, a program or an MCP tool over rows of data, or grade given outputs. Return the run once it ends."""
    with prefetch_rates([*rows_draft.list_models(request), request.verifier_model]) as get_rates:
        rows_draft.check_options(request)
        dispatcher = _open_dispatcher(request)
        verifier = rows_options.create_verifier(*_get_verifier_options(request), dispatcher.settings.limits)
        draft = rows_draft.create_draft(dispatcher, request, verifier)
        acquire_start_lock(dispatcher.store)
        plan = rows_plan.upload_rows(dispatcher, draft, get_rates)
    plan = _apply_experiment_options(dispatcher, plan, request)
    dispatcher.check_plan(plan)
    return _execute(dispatcher, dispatcher.start_run, rows_plan.track_edits(dispatcher.store, plan, draft))


@accept_request(RegradeRequest)
@open_start_scope()
def regrade_run(request: RegradeRequest) -> Run:
    """Grade a stored run again, as a new run. No agent runs, and the outputs of rows are reused."""
    if request.suite and request.stored:
        raise UsageError("give --suite or --stored, not both")
    dispatcher = _open_dispatcher(request, request.run)
    store, name = dispatcher.store, get_run_name(request.run)
    original = None
    with suppress(UsageError):  # `latest` is a calibration only if the store holds nothing else
        original = find_run(store, name, skip_calibrations=True)
    original = original or find_run(store, name)
    plan = limit_to_source(store, regrade.draft_regrade(original, request.fail_under), original)
    verifier = {"--verifier-model": request.verifier_model, "--verifier": request.verifier, "--match": request.match}
    require_prerequisite("a run of rows", plan.rows, verifier)
    task_options = {"--suite": request.suite, "--grader-env": request.grader_env, "--grader-host": request.grader_host}
    require_prerequisite("a run of tasks", not plan.rows, task_options)
    if request.stored and any(verifier.values()):
        raise UsageError("give --stored or another verifier, not both")
    acquire_start_lock(store, plan.regrade_of)
    if plan.rows:
        timeout = parse_timeout("--verify-timeout", request.verify_timeout, plan.rows.timeout)
        plan = plan.replace(rows=plan.rows.replace(in_flight=request.jobs or plan.rows.in_flight, timeout=timeout))
        if not request.stored:
            plan = regrade.replace_verifier(store, plan, *_get_verifier_options(request))
    else:
        plan = plan.replace(options=_apply_grader_options(plan.options, request))
        if not request.stored:
            plan = regrade.replace_graders(store, plan, Path(request.suite) if request.suite else None)
    plan = plan.replace(
        gate=plan.gate.replace(floors=plan.gate.floors | parse_floors(split_names(request.floor), plan))
    )
    return _execute(dispatcher, dispatcher.start_run, plan, keep=request.keep)


@accept_request(ResumeRequest)
@open_start_scope()
def resume_run(request: ResumeRequest) -> Run:
    """Run the trials that a run lacks, and retry its errors. A pass or a fail is never repeated."""
    dispatcher = _open_dispatcher(request, request.run)
    plan = original = find_run(dispatcher.store, get_run_name(request.run))
    check_not_running(dispatcher.store, plan, fleet=bool(dispatcher.registry))
    dispatcher.check_plan(plan)
    acquire_start_lock(dispatcher.store, plan.run)
    if request.max_cost is not None:
        plan = plan.replace(max_cost=request.max_cost)
    if plan.rows and request.jobs:
        plan = plan.replace(rows=plan.rows.replace(in_flight=request.jobs))
    if plan is not original:
        dispatcher.store.put(layout.get_run_key(plan.run, layout.PLAN), plan.encode())
    return _execute(dispatcher, dispatcher.resume_run, plan, keep=request.keep)


@accept_request(CancelRequest)
def cancel_run(request: CancelRequest) -> Run:
    """Stop a run's queued and running trials. Finished trials are kept."""
    dispatcher = Dispatcher(get_store_url(request.store, request.run), get_broker_url(request.broker, request.run))
    plan = find_run(dispatcher.store, get_run_name(request.run))
    dispatcher.cancel_run(plan)
    return Run(dispatcher, plan)


def _open_dispatcher(request: DispatchOptions, run: object = None) -> Dispatcher:
    """Connect to the broker and the store, so that a wrong address is reported before any work is done."""
    broker, pool = get_broker_url(request.broker, run), request if isinstance(request, PoolOptions) else PoolOptions()
    if request.detach and not broker:
        raise UsageError("--detach needs --broker: without a fleet, this process does the work")
    if pool.keep and broker:
        raise UsageError("--keep is for local runs; after a fleet run, use `evalfleet pull`")
    store_url = get_store_url(request.store, run)
    dispatcher_type = DryRunDispatcher if isinstance(request, ExperimentOptions) and request.dry_run else Dispatcher
    dispatcher = dispatcher_type(store_url, broker, request.detach, pool.jobs, pool.sandbox_ack, request.on_progress)
    _ = dispatcher.registry, dispatcher.store
    return dispatcher


def _execute(dispatcher: Dispatcher, start: Callable[[Plan], Results | None], plan: Plan, *, keep: bool = False) -> Run:
    if keep and plan.rows:
        raise UsageError("--keep is for a run of tasks; rows have no workspaces")
    if isinstance(dispatcher, DryRunDispatcher):
        return DryRun(dispatcher, plan)
    try:
        run = Run(dispatcher, plan, start(plan))
    except KeyboardInterrupt:
        if dispatcher.store.exists(layout.get_run_key(plan.run, layout.PLAN)):
            raise RunInterrupted(Run(dispatcher, plan)) from None
        raise
    if keep:
        run.pull(target := Path(DEFAULT_STORE if "://" in run.store.url else run.store.url, "kept", run.id))
        logger.info("Workspaces are in %s/trials", target)
    return run


def _create_agent_options(request: SuiteRequest) -> RunOptions:
    pass_env = parse_names("--pass-env", request.pass_env, validate_variable_name)
    return RunOptions(
        timeout=parse_timeout("--timeout", request.timeout, RunOptions().timeout),
        provider=request.provider,
        max_turns=request.max_turns,
        max_tokens=request.max_tokens,
        max_trial_cost=request.max_trial_cost,
        agent_bin=None if request.agent_bin is None else _format_program_path(request.agent_bin),
        agent_cmd=None if request.agent_cmd is None else agent_options.parse_agent_command(request.agent_cmd),
        agent_dir=None if request.agent_dir is None else os.fspath(request.agent_dir),
        transcript_format=request.transcript_format,
        pass_env=pass_env,
        agent_args=agent_options.parse_agent_arguments(request.agent_args),
        env=agent_options.parse_variables(request.env, pass_env),
        prompt_template=agent_options.parse_prompt_template(request.prompt_template, load_settings(Settings).limits),
        allow_net=request.allow_net,
    )


def _apply_grader_options(options: RunOptions, request: GraderOptions) -> RunOptions:
    return options.replace(
        verify_timeout=parse_timeout("--verify-timeout", request.verify_timeout, options.verify_timeout),
        grader_env=parse_names("--grader-env", request.grader_env, validate_variable_name) or options.grader_env,
        grader_hosts=parse_names("--grader-host", request.grader_host, normalize_host) or options.grader_hosts,
    )


def _apply_experiment_options(dispatcher: Dispatcher, plan: Plan, request: ExperimentOptions) -> Plan:
    require_prerequisite("--baseline", request.baseline, {"--max-reruns": request.max_reruns is not None})
    baseline = None
    if (source := request.baseline) is not None:
        results = (
            comparison.load_comparable(source.store, source.plan)
            if isinstance(source, Run)
            else comparison.resolve_results(source, lambda: dispatcher.store)
        )
        baseline = comparison.upload_baseline(dispatcher.store, plan, results, allow_mismatch=request.allow_mismatch)
    gate = Gate(
        fail_under=request.fail_under,
        floors=parse_floors(split_names(request.floor), plan),
        baseline=baseline,
        max_reruns=request.max_reruns,
    )
    plan = plan.replace(gate=gate, max_cost=request.max_cost)
    return plan_early_stop(dispatcher.store, plan) if request.early_stop else plan


def _format_program_path(program: str | os.PathLike[str]) -> str:
    """A string without a slash is looked up on PATH. A `Path` drops its leading `./`, so it is made absolute."""
    return program if isinstance(program, str) else os.path.abspath(program)


def _get_verifier_options(request: VerifierOptions) -> tuple[str | None, Path | None, str | None]:
    return request.verifier_model, None if request.verifier is None else Path(request.verifier), request.match
