"""`Run`: a handle on a stored run."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.errors import UsageError, mask_passwords
from evalfleet.producer.api import DEFAULT_STORE
from evalfleet.producer.dispatch.dispatcher import Dispatcher
from evalfleet.producer.dispatch.following import follow_fleet, follow_store, get_results, get_status
from evalfleet.producer.dispatch.status import ProgressCallback, RunStatus
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.formats.document import Block
from evalfleet.reports.views.full_report import build_full_report
from evalfleet.runs.lookup import find_run, iter_aggregated_outcomes, load_progress
from evalfleet.store import Store, layout
from evalfleet.workers.aggregate import compute_results, describe_regrade_changes
from evalfleet.workers.jobs import load_outcomes
lazy from evalfleet.producer.api.export import PullCallback, export_run
lazy from evalfleet.producer.planning.calibration import evaluate_calibration
lazy from evalfleet.reports.formats.spreadsheet import iter_trial_records
lazy from evalfleet.reports.views.groups import GroupsView, build_groups
lazy from evalfleet.reports.views.preview import RunPreview
lazy from evalfleet.runs.case_fields import CaseFields
lazy from evalfleet.workers.fleet.broker import BrokerUnusableError
lazy from evalfleet.workers.fleet.registry import JobRegistry

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RenderedReport:
    terminal: list[Block]
    page: list[Block]
    exit_code: int


class Run:
    """Get one from `load_run`, or from an operation that starts a run."""

    preview: RunPreview | None = None
    """The plan and its estimates, if the run was made with `dry_run`."""

    def __init__(self, dispatcher: Dispatcher, plan: Plan, results: Results | None = None) -> None:
        self._dispatcher, self.plan, self._results = dispatcher, plan, results

    def __repr__(self) -> str:
        return f"Run({self.id!r}, store={self.store.url!r})"

    @property
    def id(self) -> str:
        return self.plan.run

    @property
    def store(self) -> Store:
        return self._dispatcher.store

    @property
    def broker(self) -> str | None:
        return self._dispatcher.broker_url

    @property
    def results(self) -> Results:
        """results.json. While the run is in progress, each access summarizes the grades so far."""
        if self._results is None or self._results.state == "running":
            self._results = get_results(self.store, self.plan)
        return self._results

    @property
    def exit_code(self) -> int:
        """0 if the gate passed, 1 if it failed, and 3 if errors remain or the run has not finished."""
        return self.render_report().exit_code

    def get_status(self) -> RunStatus:
        return get_status(self.store, self.plan, self._get_registry())

    def wait(self, on_progress: ProgressCallback | None = None) -> Results:
        """Block until the run ends, and return its results."""
        progress, registry = load_progress(self.store, self.id), self._get_registry()
        is_on_fleet = progress is not None and progress.fleet and progress.state == "running"
        if is_on_fleet and registry:
            self._results = follow_fleet(self.store, self.plan, registry, None, on_progress)
        elif is_on_fleet and self.broker:  # it is unusable, so the run cannot advance
            self._results = get_results(self.store, self.plan)
        else:
            self._results = follow_store(self.store, self.plan, on_progress)
        return self._results

    def iter_trials(self) -> Iterator[dict[str, Any]]:
        """Yield a flat record of each finished trial, with the columns of `evalfleet report --csv`."""
        return iter_trial_records(*self.load_outcomes(), CaseFields(self.store, self.plan))

    def compute_groups(self, by: str) -> GroupsView:
        """Return each arm's pass rate for each value of `by`, which is `tag` or a row's field."""
        return build_groups(self.results, CaseFields(self.store, self.plan), by)

    def pull(
        self,
        directory: str | os.PathLike[str],
        *,
        trial: str | Sequence[str] | None = None,
        on_progress: PullCallback | None = None,
    ) -> None:
        """Write the run's reports, and each trial's workspace, logs and grade, to a new or empty `directory`."""
        target, plan_file = Path(directory), Path(directory, layout.PLAN)
        if target.is_file() or (target.is_dir() and any(target.iterdir())):
            is_same_run = plan_file.is_file() and self.id.encode() in plan_file.read_bytes()[:100]
            if not is_same_run or target.resolve().is_relative_to(f"{self.store.url}/runs"):
                raise UsageError(f"{target} already holds other files; give a new or empty directory")
        export_run(self.store, self.plan, target, trial, on_progress)

    def load_outcomes(self) -> tuple[Results, Collection[Outcome]]:
        results = self.results
        outcomes: Collection[Outcome] = CompressedSequence(Outcome, self._iter_outcomes(results))
        if len(outcomes) < results.passed + results.failed + results.errors:  # trials.jsonl is missing or truncated
            return compute_results(self.store, self.plan, incomplete_state="incomplete")
        return results, outcomes

    def render_report(self) -> RenderedReport:
        store, plan, results = self.store, self.plan, self.results
        if plan.kind == "calibration":
            blocks, exit_code = evaluate_calibration(store, plan, results)
            return RenderedReport(blocks, blocks, exit_code)
        changes = describe_regrade_changes(store, plan, self._iter_outcomes(results))
        report = build_full_report(store, plan, results, self._iter_outcomes(results), changes)
        default_url = get_store_url(None)
        is_default = store.url in (default_url.rstrip("/"), str(Path(default_url).resolve()))
        terminal = report.to_terminal_blocks(None if is_default else store.url)
        return RenderedReport(terminal, report.to_page_blocks(store.url), report.gate_result.exit_code)

    def _iter_outcomes(self, results: Results) -> Iterator[Outcome]:
        """A finished run's outcomes are in one file. Any other may have grades that no aggregation has seen."""
        progress = load_progress(self.store, self.id)
        is_finished = results.state == "finished" and progress and progress.state == "finished"
        if is_finished and self.store.exists(layout.get_run_key(self.id, layout.TRIALS)):
            yield from iter_aggregated_outcomes(self.store, self.id)
        else:
            yield from load_outcomes(self.store, self.plan)

    def _get_registry(self) -> JobRegistry | None:
        try:
            return self._dispatcher.registry
        except BrokerUnusableError as error:
            logger.warning("%s. Showing what the store has.", mask_passwords(str(error)))
            return None


class RunInterrupted(KeyboardInterrupt):
    """Ctrl-C during a run. A local `run` has stopped and can be resumed; one on a fleet continues."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"run {run.id} was interrupted")
        self.run = run


def get_store_url(store: str | os.PathLike[str] | None, run: object = None) -> str:
    """Return `store`, else the store of `run` if that is a `Run`, else the default."""
    if store is None:
        return run.store.url if isinstance(run, Run) else os.environ.get("EVALFLEET_STORE") or DEFAULT_STORE
    if not os.fspath(store).strip():
        raise UsageError("--store names nothing; give a directory or s3://bucket/prefix, or omit it")
    return os.fspath(store)


def get_broker_url(broker: str | None, run: object = None) -> str | None:
    if broker is None:
        return run.broker if isinstance(run, Run) else os.environ.get("EVALFLEET_BROKER")
    return broker


def get_run_name(run: str | Run) -> str:
    if not isinstance(run, Run) and not (isinstance(run, str) and run.strip(".")):
        raise UsageError(f"{run!r} is not a run; give a run's id, a unique prefix of it, or `latest`")
    return run.id if isinstance(run, Run) else run


def load_run(run: str = "latest", *, store: str | os.PathLike[str] | None = None, broker: str | None = None) -> Run:
    """Return the run that `run` names: an id, a unique prefix of one, or `latest`."""
    dispatcher = Dispatcher(get_store_url(store), get_broker_url(broker))
    return Run(dispatcher, find_run(dispatcher.store, get_run_name(run)))
