"""Planning a run of rows."""

import hashlib
import importlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalfleet.errors import UsageError
from evalfleet.producer.bundles.provenance import describe_source
from evalfleet.producer.dispatch.dispatcher import Dispatcher
from evalfleet.producer.planning.arguments import check_run_size
from evalfleet.producer.planning.datasets import RowSelection, ValidatedDataset, compute_batch_size
from evalfleet.producer.planning.rates import Rates
from evalfleet.records.base import Record, load_record
from evalfleet.records.plan import Arm, Plan, Prompt, RowsPlan, RunOptions, Subject
from evalfleet.rows.formats.base import format_columns
from evalfleet.rows.formats.streams import strip_compression_suffix
from evalfleet.rows.inputs import InputOptions, OutputReader, RowReader
from evalfleet.runs.arms import assign_slugs
from evalfleet.store import Store
from evalfleet.store.blobs import put_blob
lazy from evalfleet.environments import host
lazy from evalfleet.masking import find_credentials
lazy from evalfleet.producer.bundles.uploader import BundleUploader
lazy from evalfleet.producer.planning.suite_plan import upload_agent
lazy from evalfleet.records.task import Include

logger = logging.getLogger(__name__)
_ASSUMED_WORKER_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class ArmDraft:
    name: str | None = None
    subject: Subject
    options: RunOptions
    includes: list[Path]
    directory: Path = field(default_factory=Path.cwd)
    """The directory that the paths in its command are relative to."""


@dataclass(frozen=True, kw_only=True)
class RowsDraft:
    inputs: InputOptions
    selection: RowSelection
    outputs: Path | None
    rows: RowsPlan
    arms: list[ArmDraft]
    repeats: int
    k: int | None
    max_cost: float | None


class _LastRun(Record):
    run: str
    rows_digest: str


def upload_rows(dispatcher: Dispatcher, draft: RowsDraft, get_rates: Callable[[], Rates]) -> Plan:
    """Validate and upload the files of `draft`, and return the plan that refers to them."""
    store, limits, rows, path = dispatcher.store, dispatcher.settings.limits, draft.rows, draft.inputs.path
    fields = draft.inputs.columns
    inputs = replace(draft.inputs, columns=replace(fields, output=None)) if draft.outputs else draft.inputs
    reader = RowReader(inputs, limits, rows.verifier, [arm.subject.prompt for arm in draft.arms])
    dataset, drafts = ValidatedDataset(reader, draft.selection, len(draft.arms), draft.repeats, limits), draft.arms
    _log_columns(reader)
    if draft.outputs:
        dataset.add_outputs(outputs := OutputReader(draft.outputs, limits, fields, reader.columns.id))
        drafts = [_apply_header(drafts[0], name, outputs.header) for name in dataset.output_arms]
    k = draft.k or dataset.repeats
    check_run_size(dataset.trial_count, dataset.repeats, k, limits)
    arms = [_create_arm(dispatcher, arm) for arm in drafts]
    worker_count = len(dispatcher.registry.list_workers()) if dispatcher.registry else None
    size = compute_batch_size(dataset.trial_count, rows.in_flight, worker_count)
    if draft.max_cost is not None:
        # A worker learns what others have spent only between batches, so together they hold at most -j rows.
        size = min(
            size, max(1, rows.in_flight // (1 if worker_count is None else worker_count or _ASSUMED_WORKER_COUNT))
        )
    batches = dataset.store_batches(store, size)
    if fields.label and not dataset.has_labels:
        raise UsageError(f"--label-field: no row or output has a value in the column `{fields.label}`")
    plan = Plan(
        kind="rows",
        name=strip_compression_suffix(path).stem,
        source=describe_source(path, put_blob(store, path)),
        arms=assign_slugs(arms) if len(arms) > 1 else [arms[0].replace(subject=None, options=None)],
        repeats=dataset.repeats,
        k=k,
        rows=rows.replace(
            subject=drafts[0].subject,
            columns=reader.columns,
            has_labels=dataset.has_labels,
            cases=dataset.case_count,
            trials=dataset.trial_count,
            digest=dataset.digest,
            batches=batches,
        ),
        options=arms[0].options if len(arms) == 1 and arms[0].options else RunOptions(),
        limits=limits,
    )
    if plan.called_models and not dispatcher.registry:
        importlib.import_module("evalfleet.llm.client")  # needed next, and free while the rates load
    rates = get_rates()
    if draft.max_cost is not None and not plan.called_models:
        raise UsageError("--max-cost counts only the calls of --model and --verifier-model, and this run has neither")
    if draft.max_cost is not None and (unpriced := set(plan.called_models) - set(rates)):
        raise UsageError(f"--max-cost cannot be enforced, since {min(unpriced)} has no known price")
    return plan.replace(rows=plan.rows_plan.replace(rates=rates))


def _log_columns(reader: RowReader) -> None:
    columns, unsent = reader.columns, reader.list_unsent_columns()
    roles = {"input": columns.input, "expected": columns.expected}
    if renamed := [f"`{column}` as `{role}`" for role, column in roles.items() if column not in (role, None)]:
        logger.info("Reading %s.%s", " and ".join(renamed), f" Not sent: {format_columns(unsent)}." if unsent else "")


def _create_arm(dispatcher: Dispatcher, draft: ArmDraft) -> Arm:
    """On a fleet, this uploads the arm's command."""
    subject, options, store = draft.subject, draft.options, dispatcher.store
    if dispatcher.registry and subject.kind == "cmd":
        credentials = find_credentials({name: os.environ.get(name, "") for name in options.pass_env})
        with (uploader := BundleUploader(store, dispatcher.settings.limits, credentials)).defer_uploads():
            names = _name_includes(draft.includes, draft.directory, store)
            options = _upload_command(uploader, subject.argv or [], draft.directory, names, options)
    return Arm(agent=subject.kind, model=subject.model, name=draft.name, subject=subject, options=options)


def track_edits(store: Store, plan: Plan, draft: RowsDraft) -> Plan:
    """Record this run of the inputs file. Return `plan`, with the previous run's id if the rows have changed."""
    # Other flags select other rows from the same file, which is not an edit.
    flags = draft.inputs, draft.selection
    suffix = "" if flags == (InputOptions(path=draft.inputs.path), RowSelection()) else repr(flags)
    key = f"inputs/{hashlib.sha256(os.fsencode(plan.source.path + suffix)).hexdigest()}.json"
    if (previous := load_record(store, key, _LastRun)) and previous.rows_digest != plan.rows_plan.digest:
        plan = plan.replace(rows=plan.rows_plan.replace(edited_since=previous.run))
    store.put(key, _LastRun(run=plan.run, rows_digest=plan.rows_plan.digest).encode())
    return plan


def _apply_header(arm: ArmDraft, name: str | None, header: dict[str, Any]) -> ArmDraft:
    """Take the model, settings and prompt from the header of --outputs. Another tool's header may hold anything."""
    subject, arms = arm.subject, header.get("arms")
    header = arms[name] if isinstance(arms, dict) and isinstance(arms.get(name), dict) else header
    if isinstance(model := header.get("model"), str):
        subject = subject.replace(model=model)
    if isinstance(settings := header.get("settings"), dict):
        scalars = {
            key: value
            for key, value in settings.items()
            if isinstance(value, str) or (isinstance(value, int | float) and abs(value) < inf)
        }
        subject = subject.replace(settings=scalars)
    if header.get("prompt_digest") or header.get("git_sha"):
        with suppress(ValidationError):
            git = {name: header.get(name) for name in ("git_sha", "git_dirty")}
            prompt = Prompt.model_validate({"text": "", "digest": header.get("prompt_digest") or "", **git})
            subject = subject.replace(prompt=prompt)
    return replace(arm, name=name, subject=subject)


def _upload_command(
    uploader: BundleUploader, argv: list[str], cwd: Path, names: dict[Path, str], options: RunOptions
) -> RunOptions:
    """Upload --cmd and the includes in `names`, so that the same command line works on a fleet."""
    rewritten = list(argv)
    for index, word in enumerate(argv):
        if not (os.path.exists(cwd / word) if "/" in word else index == 1 and os.path.isfile(cwd / word)):
            continue
        path = Path(os.path.abspath(cwd / word))
        include = next((included for included in names if path.is_relative_to(included)), None)
        is_local_file = index < 2 and path.is_file() and path.is_relative_to(cwd)
        if include is None and is_local_file and not host.find_toolchain_root(path.parent):
            include, names[path] = path, str(path.relative_to(cwd))
        if include:
            rewritten[index] = str(Path("{include}", names[include], path.relative_to(include)))
    if len(set(names.values())) < len(names):
        raise UsageError("--include: two of these have the same name; include a directory that holds both")
    includes = [
        uploader.upload_include(Include.model_validate({"from": str(path), "as": name})) for path, name in names.items()
    ]
    return upload_agent(uploader, options.replace(agent_cmd=rewritten, shipped=includes))


def _name_includes(includes: list[Path], cwd: Path, store: Store) -> dict[Path, str]:
    """An include keeps its path relative to `cwd`, or its base name if it lies outside."""
    names: dict[Path, str] = {}
    for path in (Path(os.path.abspath(path)) for path in includes):
        if path == cwd:
            names |= {child: child.name for child in cwd.iterdir() if child.name != ".git" and str(child) != store.url}
        else:
            names[path] = str(path.relative_to(cwd)) if path.is_relative_to(cwd) else path.name
    return names
