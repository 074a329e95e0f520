"""--dry-run: planning a run in full, against a store that discards every write."""

from functools import cached_property
from typing import override

from evalfleet.errors import UsageError
from evalfleet.producer.api.run import RenderedReport, Run
from evalfleet.producer.dispatch.dispatcher import Dispatcher
from evalfleet.producer.dispatch.status import ProgressCallback
from evalfleet.records.plan import Plan
from evalfleet.records.results import Results
from evalfleet.reports.analysis.gate import EXIT_PASSED
from evalfleet.reports.views.preview import build_preview, build_preview_report
from evalfleet.store import Store, open_store
lazy from evalfleet.store.overlay import OverlayStore


class DryRunDispatcher(Dispatcher):
    @cached_property
    @override
    def store(self) -> Store:
        return OverlayStore(open_store(self.store_url, self.settings.store_retry_timeout))

    def get_concurrency(self, plan: Plan) -> int | None:
        """Return the number of trials that would run at once, or None for a fleet without workers."""
        if plan.rows:
            return plan.rows.in_flight
        if self.registry:
            return sum(worker.slots for worker in self.registry.list_workers()) or None
        return self.get_slot_count(plan)


class DryRun(Run):
    """A run that was planned but not started or stored."""

    def __init__(self, dispatcher: DryRunDispatcher, plan: Plan) -> None:
        super().__init__(dispatcher, plan)
        dispatcher.check_plan(plan)
        self._preview = self.preview = build_preview(dispatcher.store, plan, dispatcher.get_concurrency(plan))

    @override
    def render_report(self) -> RenderedReport:
        blocks = build_preview_report(self._preview)
        return RenderedReport(blocks, blocks, EXIT_PASSED)

    @override
    def wait(self, on_progress: ProgressCallback | None = None) -> Results:
        raise UsageError("a dry run never starts, so it cannot be waited for; read its `preview`")
