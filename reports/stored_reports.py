"""The report files that are stored with a run's results.json."""

from collections.abc import Collection, Iterable, Iterator

from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.dashboard.report import render_dashboard_files
from evalfleet.reports.formats.document import Block
from evalfleet.reports.formats.junit import render_junit
from evalfleet.reports.formats.markdown import render_markdown
from evalfleet.reports.views.calibration import build_calibration_report, check_solutions, convert_to_outcomes
from evalfleet.reports.views.full_report import build_full_report
from evalfleet.store import Store

REPORT_FILE_NAMES = ("RESULTS.md", "junit.xml", "report.html")


def render_report_files(
    store: Store, plan: Plan, results: Results, outcomes: Collection[Outcome], changes: Iterable[Block] = ()
) -> Iterator[tuple[str, Iterable[bytes]]]:
    """Yield the name and the content chunks of each report file."""
    if plan.kind == "calibration":
        checks = check_solutions(store, plan)
        blocks, junit = (
            list(build_calibration_report(checks, results)),
            render_junit(results, convert_to_outcomes(checks, outcomes)),
        )
    else:
        blocks = build_full_report(store, plan, results, outcomes, changes).to_page_blocks(store.url)
        junit = render_junit(results, outcomes)
    yield "RESULTS.md", [render_markdown(blocks).encode()]
    yield "junit.xml", junit
    yield from ((name, [data]) for name, data in render_dashboard_files(store, plan, results, outcomes))
